/*
 * ringbell: an RDMA datapath for mlx5 (NVIDIA ConnectX).
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * - Set up with ringbell_device_open and the _create calls, with the _adopt calls on verbs objects
 *   of your own, or with the _attach calls on plain rings. Only the last allocate nothing.
 * - Storage for an _attach call stays where it is, untouched, for as long as the handle is used.
 * - A pointer that is not null is aligned, and points to a live object of its type. A null one is
 *   refused, unless the call says what it means.
 * - A handle is used by one thread at a time, unless its type says otherwise. So one thread may
 *   post to a queue while another polls. Calls that post, slice or poll take no lock, allocate
 *   nothing and make no system call. Only a bind of a window that the library made may do so.
 * - A struct that starts with `size` may grow. Zero it, and set `size` to its sizeof.
 * - The usual posts, slices and remote addresses are inlined by macros of the same names, unless
 *   RINGBELL_NO_INLINE is defined. They do just what the exported functions do.
 * - A call that fails has changed nothing, unless it says so. A refused post rings for earlier ones.
 */

#ifndef RINGBELL_H
#define RINGBELL_H

// Generated from src/capi by `make header`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct ibv_cq;
struct ibv_mr;
struct ibv_pd;
struct ibv_qp;
struct ibv_srq;

#define RINGBELL_ALIGNED(bytes) __attribute__((aligned(bytes)))

// A call goes straight through the GOT, which spares it the jump of a PLT entry.
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 6
#define RINGBELL_API __attribute__((noplt))
#else
#define RINGBELL_API
#endif

// The flags of a SEND or a WRITE that carries a 32-bit value for the peer.
#define RINGBELL_IMMEDIATE(value) (RINGBELL_HAS_IMMEDIATE | (uint64_t)(uint32_t)(value) << 32)

// This header's version: major * 1000000 + minor * 1000 + patch.
#define RINGBELL_VERSION 1000

// Receives, READs and atomics may put their results in the region. The four `RINGBELL_ACCESS_`
// values are those of `ibv_access_flags`.
#define RINGBELL_ACCESS_LOCAL_WRITE 1

// Peers may WRITE to the region.
#define RINGBELL_ACCESS_REMOTE_WRITE 2

// Peers may READ from the region.
#define RINGBELL_ACCESS_REMOTE_READ 4

// Peers may aim atomics at the region.
#define RINGBELL_ACCESS_REMOTE_ATOMIC 8

// An option of a new region: `IBV_ACCESS_RELAXED_ORDERING`, which some hosts need for line rate. A
// completion still follows its data. But a flag that a peer WRITEs may land before the data that it
// stands for, so do not poll such memory.
#define RINGBELL_ACCESS_RELAXED_ORDERING 1048576

// An option of a new region: the NIC knows it by its pointer, as after `ibv_reg_mr`, and not by an
// address that is never used again. An old handle can then reach a later region. Among the rights
// of a binding: peers use the region's own addresses, with the same risk.
#define RINGBELL_ACCESS_VIRTUAL_ADDRESS 1073741824

// In `ringbell_registration::flags`: only the NIC may touch the memory, as with a GPU's.
#define RINGBELL_REGION_DEVICE_MEMORY 1

// The bytes at the start of a received datagram's buffer, which are kept for a routing header.
#define RINGBELL_DATAGRAM_HEADER 40

// The length of a `ringbell_remote_region` on the wire.
#define RINGBELL_REMOTE_REGION_BYTES 24

// A flag of a completion queue: the caller keeps it from overrunning, as with verbs. Without it,
// each queue reserves its whole depth when it is attached.
#define RINGBELL_CQ_UNCHECKED 1

// A flag of a completion queue: the NIC may compress its entries, in the basic layout. Those of one
// run have the timestamp of its first. Frame queues and the freestanding library refuse it.
#define RINGBELL_CQ_COMPRESSED 8

// Reliable connection: every operation. The transports have the values of `ibv_qp_type`.
#define RINGBELL_RC 2

// Unreliable connection: SEND and WRITE.
#define RINGBELL_UC 3

// Unreliable datagram: SEND of one MTU at most, to any destination.
#define RINGBELL_UD 4

// Raw Ethernet, for `ringbell_send_frame`. Like the next two, it only sends, and the freestanding
// library lacks it.
#define RINGBELL_ETHERNET 8

// The sending end of an extended reliable connection: the operations of RC, by `ringbell_post`.
#define RINGBELL_XRC 9

// A dynamically connected initiator: the operations of RC to any target, by `ringbell_post`.
#define RINGBELL_DC 255

// The queue refuses atomics.
#define RINGBELL_ATOMICS_NONE 0

// Atomics give the old value in the CPU's byte order, as under `IBV_ATOMIC_HCA`.
#define RINGBELL_ATOMICS_HOST_ORDER 1

// Atomics give the old value big-endian.
#define RINGBELL_ATOMICS_BIG_ENDIAN 2

// A flag of a send ring: the NIC may put the results of READs and atomics in their CQEs, as it
// does under `sq_sig_all`. ringbell then signals each of them, or the result would be lost.
#define RINGBELL_SQ_RESULTS_IN_CQE 1

// A flag of a send ring: bulk calls use no vector instructions. They write the same bytes.
#define RINGBELL_SQ_NO_SIMD 2

// A flag of a send ring: the device has memory windows. Binding them also takes 4 blocks or more.
#define RINGBELL_SQ_WINDOWS 4

// The default signalling: about one request in each half ring is signalled so that space comes
// back, and is not reported unless it fails.
#define RINGBELL_SIGNALLING_KEEP_ALIVE 0

// Only the caller signals. A ring that is filled without a signal cannot even drain.
#define RINGBELL_SIGNALLING_MANUAL 4294967295

// A flag of a shared receive queue: its QPs may complete on different completion queues. That
// costs an atomic add a receive.
#define RINGBELL_SRQ_SEVERAL_CQS 1

// More requests follow, so this one does not ring. A later post without this flag, a refused one
// or `ringbell_ring` tells the NIC about them all, with one doorbell.
#define RINGBELL_MORE 1

// Wakes a receiver that waits only for solicited messages.
#define RINGBELL_SOLICIT 2

// The upper 32 bits of the flags are a value for the peer. Use `RINGBELL_IMMEDIATE(value)`.
#define RINGBELL_HAS_IMMEDIATE 4

// Asks for a completion, which also means that all earlier requests are done. An unsignalled
// request's id is reported only if it fails.
#define RINGBELL_SIGNAL 8

// Holds the request until all earlier READs and atomics have their results.
#define RINGBELL_FENCE 128

// A request that does nothing. Signalled, it reports that all before it have completed.
#define RINGBELL_OP_NOP 1

// A SEND. Completions give this for datagrams too.
#define RINGBELL_OP_SEND 2

// A datagram.
#define RINGBELL_OP_SEND_TO 3

// An RDMA WRITE.
#define RINGBELL_OP_WRITE 4

// An RDMA READ.
#define RINGBELL_OP_READ 5

// An atomic fetch-and-add.
#define RINGBELL_OP_FETCH_ADD 6

// An atomic compare-and-swap.
#define RINGBELL_OP_COMPARE_SWAP 7

// In completions only: a receive.
#define RINGBELL_OP_RECEIVE 8

// In completions only: a receive that a WRITE with immediate consumed. Its buffers are untouched.
#define RINGBELL_OP_RECEIVE_WRITE 9

// In completions only: a raw request of another opcode.
#define RINGBELL_OP_OTHER 10

// The binding of a memory window. The next request waits for it.
#define RINGBELL_OP_BIND 11

// Closes a window of kind 2 that this QP bound. The next request waits for it.
#define RINGBELL_OP_INVALIDATE 12

// A SEND that also closes the peer's window of kind 2. Completions give `RINGBELL_OP_SEND`.
#define RINGBELL_OP_SEND_INVALIDATE 13

// The most non-empty pieces in one request. No queue allows as many slices.
#define RINGBELL_MAX_PIECES 64

// With `RINGBELL_IMMEDIATE(value)`: every page carries the value, and not only the last.
#define RINGBELL_EACH_PAGE 16

// The id of each receive that `ringbell_refill` posts.
#define RINGBELL_BUFFERLESS 18446744073709551615ull

// In a completion's flags: `immediate` is the peer's value.
#define RINGBELL_WITH_IMMEDIATE 1

// In a completion's flags: `immediate` is the key that a SEND with invalidate revoked.
#define RINGBELL_WITH_INVALIDATE 2

// In a completion's flags: the sender marked the message as solicited.
#define RINGBELL_WITH_SOLICIT 4

// In a completion's flags: `origin` is set. It is meant for datagrams.
#define RINGBELL_WITH_ORIGIN 8

// In a completion's flags: a datagram's first 40 bytes hold a routing header.
#define RINGBELL_WITH_GRH 16

// A right of a region: memory windows may be bound to it.
#define RINGBELL_ACCESS_WINDOWS 16

// Among the rights of a binding: peers name its first byte as 0, and an old handle can reach the
// binding that has its key, 256 later.
#define RINGBELL_ACCESS_ZERO_BASED 32

// The `RINGBELL_WIRE_` values, the cursors, the ledger and the slot are for `ringbell_inline.h`,
// and not for a program to use. This is an opcode.
#define RINGBELL_WIRE_WRITE 8

// An opcode.
#define RINGBELL_WIRE_SEND 10

// An opcode.
#define RINGBELL_WIRE_READ 16

// An opcode.
#define RINGBELL_WIRE_COMPARE_SWAP 17

// An opcode.
#define RINGBELL_WIRE_FETCH_ADD 18

// Added to the opcode of a SEND or a WRITE.
#define RINGBELL_WIRE_WITH_IMMEDIATE 1

// Marks a byte count as that of inline data.
#define RINGBELL_WIRE_INLINE 2147483648

// The key that ends a receive's list.
#define RINGBELL_WIRE_INVALID_KEY 256

// The longest slice.
#define RINGBELL_WIRE_MAX_MESSAGE 1073741824

// No request holds more inline bytes.
#define RINGBELL_WIRE_MAX_INLINE 988

// The rights that a remote address keeps.
#define RINGBELL_WIRE_RIGHTS 31

// A flag of `ringbell_send_frame`: the NIC fills in the IPv4 checksum, and that of TCP or UDP.
#define RINGBELL_CHECKSUMS 256

// The bytes of a frame's inline header.
#define RINGBELL_FRAME_HEADER 18

// In a frame's flags: it is TCP or UDP over IP, and the NIC found its checksums right.
#define RINGBELL_FRAME_CHECKSUMS_OK 1

// A flag of a device: `gid_index` is set.
#define RINGBELL_DEVICE_GID_INDEX 1

// A flag of a device: it has ringbell's own datapath, as a ConnectX does by default. As an option it
// forces that, as `RINGBELL_DATAPATH=direct` does.
#define RINGBELL_DEVICE_DIRECT 2

// A flag of a device: its provider carries the requests, as by default on any other. As an option it
// forces that, as `RINGBELL_DATAPATH=verbs` does.
#define RINGBELL_DEVICE_PLAIN_VERBS 4

// Only in `ringbell_device_info`: it speaks iWARP, on which only rdma_cm can connect QPs.
#define RINGBELL_DEVICE_IWARP 8

// Only in `ringbell_device_info`: a request with an immediate would fail its QP.
#define RINGBELL_DEVICE_NO_IMMEDIATES 16

// The port has no link. The states have the values of `ibv_port_state`.
#define RINGBELL_PORT_STATE_DOWN 1

// It has a link, and waits for a subnet manager.
#define RINGBELL_PORT_STATE_INIT 2

// A subnet manager is bringing it up.
#define RINGBELL_PORT_STATE_ARMED 3

// It carries traffic.
#define RINGBELL_PORT_STATE_ACTIVE 4

// The port's network is neither of the next two, as with EFA. The values are those of verbs.
#define RINGBELL_LINK_LAYER_UNSPECIFIED 0

// InfiniBand.
#define RINGBELL_LINK_LAYER_INFINIBAND 1

// Ethernet.
#define RINGBELL_LINK_LAYER_ETHERNET 2

// No distance was asked for, or sysfs does not show it. Of the other distances, nearer is less.
#define RINGBELL_DISTANCE_UNKNOWN 0

// Data crosses one PCIe switch: `PIX` in `nvidia-smi topo -m`.
#define RINGBELL_DISTANCE_SWITCH 10

// It crosses several PCIe switches: `PXB`.
#define RINGBELL_DISTANCE_SWITCHES 20

// It crosses the CPU's host bridge: `PHB`.
#define RINGBELL_DISTANCE_HOST_BRIDGE 30

// It crosses two host bridges of one NUMA node: `NODE`.
#define RINGBELL_DISTANCE_NUMA_NODE 40

// It crosses the link between NUMA nodes: `SYS`.
#define RINGBELL_DISTANCE_SOCKETS 50

// A way for the NIC to reach GPU memory: through a dma-buf.
#define RINGBELL_ROUTE_DMA_BUF 1

// A way for the NIC to reach GPU memory: through nvidia-peermem.
#define RINGBELL_ROUTE_PEER_MEMORY 2

// The GPU orders the NIC's writes itself, so `ringbell_region_flush` returns at once.
#define RINGBELL_FLUSH_NOT_NEEDED 0

// `ringbell_region_flush` calls `cuFlushGPUDirectRDMAWrites`.
#define RINGBELL_FLUSH_DRIVER 1

// `ringbell_region_flush` has the NIC read the memory.
#define RINGBELL_FLUSH_NIC_READ 2

// The CPU's copies reach device memory through a mapping of a dma-buf.
#define RINGBELL_CPU_ROUTE_DMA_BUF 1

// The CPU's copies reach device memory through a mapping that GDRCopy makes.
#define RINGBELL_CPU_ROUTE_GDRCOPY 2

// The CUDA driver makes the CPU's copies.
#define RINGBELL_CPU_ROUTE_DRIVER 3

// The NIC makes the CPU's copies, on a QP that is connected to itself.
#define RINGBELL_CPU_ROUTE_NIC 4

// A flag of `ringbell_cq_create`: the queue gets a descriptor to sleep on.
#define RINGBELL_CQ_EVENTS 2

// A flag of `ringbell_cq_create`: timestamps, in real time if the device offers that.
#define RINGBELL_CQ_TIMESTAMPS 4

// A flag of a new QP: it takes no doorbell register of its own, and does without BlueFlame.
#define RINGBELL_QP_NO_BLUEFLAME 1

// A flag of a new QP: the NIC never puts a small received message inside its CQE. That is the
// default once the device has writable device memory, which the NIC writes sooner than a poll can.
#define RINGBELL_QP_NO_SCATTER_TO_CQE 2

// A flag of a new QP: the NIC may do so even then, and a poll copies the message to its buffer.
#define RINGBELL_QP_SCATTER_TO_CQE 4

// A flag of an adopted QP: nothing else rings its register, so lone requests go by BlueFlame.
#define RINGBELL_QP_OWN_REGISTER 8

// A flag of an adopted QP: it was created with `MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE`.
#define RINGBELL_QP_RESULTS_IN_CQE 16

// The QP does nothing. The states have the values of `ibv_qp_state`.
#define RINGBELL_QP_STATE_RESET 0

// It takes receives, and is not connected.
#define RINGBELL_QP_STATE_INIT 1

// It receives, and cannot send yet.
#define RINGBELL_QP_STATE_RTR 2

// It sends and receives.
#define RINGBELL_QP_STATE_RTS 3

// It takes requests, and holds them back.
#define RINGBELL_QP_STATE_SQD 4

// An unreliable QP's send has failed. It flushes its sends, and still receives.
#define RINGBELL_QP_STATE_SQE 5

// It has failed, and flushes every request.
#define RINGBELL_QP_STATE_ERROR 6

// Lone requests go by BlueFlame. The other kinds of doorbell write 8 bytes, and say why.
#define RINGBELL_DOORBELL_BLUEFLAME 0

// The QP was created or adopted without BlueFlame.
#define RINGBELL_DOORBELL_NOT_ASKED 1

// The machine has no write combining, as on many guests, or the device has no BlueFlame.
#define RINGBELL_DOORBELL_NO_WRITE_COMBINING 2

// `MLX5_SHUT_UP_BF` or `MLX5_POST_SEND_PREFER_BF=0` has turned BlueFlame off.
#define RINGBELL_DOORBELL_TURNED_OFF 3

// Other QPs have the device's `max_registers`.
#define RINGBELL_DOORBELL_REGISTER_LIMIT 4

// The NIC has no more registers, for any process.
#define RINGBELL_DOORBELL_REGISTERS_USED_UP 5

// The device has the plain-verbs datapath, and its provider rings.
#define RINGBELL_DOORBELL_PROVIDER 6

// No event is waiting.
#define RINGBELL_EVENT_NONE 0

// The link of the port `subject` is up.
#define RINGBELL_EVENT_PORT_ACTIVE 1

// Its link is down. Requests fail if that outlasts their retries.
#define RINGBELL_EVENT_PORT_DOWN 2

// Its GID table has changed. New connections follow the address; make destinations again.
#define RINGBELL_EVENT_GID_CHANGED 3

// It has another LID, which new QPs' addresses have.
#define RINGBELL_EVENT_LID_CHANGED 4

// Its P_Key table has changed.
#define RINGBELL_EVENT_PKEY_CHANGED 5

// The device was reset or has failed, and no more completions will come. Destroy the QPs and reap
// them for their outcomes, and open it again.
#define RINGBELL_EVENT_DEVICE_FATAL 6

// The completion queue whose `ringbell_cq_id` is `subject` has overrun, and is dead.
#define RINGBELL_EVENT_CQ_OVERRUN 7

// The QP whose number is `subject` has failed.
#define RINGBELL_EVENT_QP_FATAL 8

// It has failed on a peer's invalid request.
#define RINGBELL_EVENT_QP_INVALID_REQUEST 9

// It has failed on a peer's bad key, range or right.
#define RINGBELL_EVENT_QP_ACCESS_ERROR 10

// It has failed, and takes no more receives from its shared queue.
#define RINGBELL_EVENT_QP_LAST_WQE_REACHED 11

// The queue whose `ringbell_srq_id` is `subject` is below its `ringbell_srq_set_limit`.
#define RINGBELL_EVENT_SRQ_LIMIT_REACHED 12

// That queue has failed.
#define RINGBELL_EVENT_SRQ_FATAL 13

// `subject` events came while 65,536 were unread, and are gone.
#define RINGBELL_EVENT_MISSED 14

// Any other event. `subject` is its `ibv_event_type`.
#define RINGBELL_EVENT_OTHER 15

// Who rings the doorbell of a kernel's QP: the thread that posts.
#define RINGBELL_RINGER_GPU 1

// Who rings the doorbell of a kernel's QP: one thread of the process, which needs no privilege.
#define RINGBELL_RINGER_CPU 2

// The length of an SRD QP's address, which may be sent to a peer as it is.
#define RINGBELL_SRD_ADDRESS_BYTES 40

// A flag of an SRD QP: a WRITE may have inline data, which doubles the size of every WQE.
#define RINGBELL_SRD_INLINE_WRITES 1

// A flag of an SRD QP: `receiver_retries` is set.
#define RINGBELL_SRD_RECEIVER_RETRIES 2

// The id in the completion of an unsolicited WRITE, which took no receive.
#define RINGBELL_SRD_NO_RECEIVE 18446744073709551615ull

// What a call did, or from 400 up what became of a request. Unless its own text says otherwise, a
// call that fails has changed nothing.
//
// A number never changes its meaning, and later versions add more.
typedef enum ringbell_result {
  // Success.
  RINGBELL_OK = 0,
  // The queue has no room now. This alone goes away by polling and trying again.
  RINGBELL_FULL = 1,
  // A pointer that the call needs is null.
  RINGBELL_NULL_POINTER = 10,
  // A flag or constant is unknown, or does not suit the call.
  RINGBELL_BAD_ARGUMENT = 11,
  // A struct's `size` is too small, or it sets fields that this library does not know.
  RINGBELL_BAD_SIZE = 12,
  // The storage is shorter than the library asked for.
  RINGBELL_STORAGE_TOO_SMALL = 13,
  // The storage is not aligned to `ringbell_storage_alignment()`.
  RINGBELL_STORAGE_MISALIGNED = 14,
  // The QP is not ready to send.
  RINGBELL_NOT_READY = 100,
  // The list has more non-empty slices than the queue allows.
  RINGBELL_TOO_MANY_SLICES = 101,
  // The inline data is longer than the queue allows.
  RINGBELL_TOO_MUCH_INLINE = 102,
  // The message is longer than 1 GiB, or a datagram than the MTU of either end.
  RINGBELL_MESSAGE_TOO_LONG = 103,
  // The range does not lie within the local region.
  RINGBELL_OUT_OF_BOUNDS = 104,
  // The range does not lie within the remote region.
  RINGBELL_REMOTE_OUT_OF_BOUNDS = 105,
  // The local region lacks `RINGBELL_ACCESS_LOCAL_WRITE`.
  RINGBELL_NOT_WRITABLE = 106,
  // The remote region does not allow the operation.
  RINGBELL_REMOTE_ACCESS_DENIED = 107,
  // The result buffer of an atomic is not 8 bytes long.
  RINGBELL_ATOMIC_LENGTH = 108,
  // The target of an atomic is not aligned to 8 bytes.
  RINGBELL_ATOMIC_ALIGNMENT = 109,
  // The device does not offer atomics on this queue.
  RINGBELL_ATOMICS_UNSUPPORTED = 110,
  // The receive queue has never been filled to its depth.
  RINGBELL_NOTHING_TO_REARM = 111,
  // The queue's transport lacks the operation.
  RINGBELL_WRONG_TRANSPORT = 112,
  // A raw request has no segments, or more than were reserved or than the queue allows.
  RINGBELL_BAD_RAW_SIZE = 113,
  // No blocks are reserved, or another request has taken them since.
  RINGBELL_NOT_RESERVED = 114,
  // Two lists of pages differ in length or are empty, or a page has no bytes.
  RINGBELL_BAD_PAGES = 115,
  // The device does not offer memory windows, or the ring is too small for a bind.
  RINGBELL_WINDOWS_UNSUPPORTED = 120,
  // The range of a window is longer than 2 GiB.
  RINGBELL_WINDOW_TOO_LONG = 121,
  // The region was registered without `RINGBELL_ACCESS_WINDOWS`.
  RINGBELL_NOT_BINDABLE = 122,
  // An Ethernet frame is shorter than its header.
  RINGBELL_FRAME_TOO_SHORT = 123,
  // The frame is another queue's, or has been released already.
  RINGBELL_FRAME_NOT_HELD = 124,
  // The process has given its windows every address that it may, and never uses one twice.
  RINGBELL_OUT_OF_ADDRESSES = 125,
  // The window was closed for good, because it was destroyed or a region that it held was released.
  RINGBELL_WINDOW_CLOSED = 126,
  // The EFA lacks READ or WRITE, or the QP was not created for inline WRITEs.
  RINGBELL_OPERATION_UNSUPPORTED = 140,
  // Of two SRD QPs, only one takes WRITEs with immediate unsolicited.
  RINGBELL_UNSOLICITED_MISMATCH = 141,
  // The request has no buffer, and an EFA needs one.
  RINGBELL_NO_BUFFER = 142,
  // A description breaks one of its rules.
  RINGBELL_BAD_GEOMETRY = 200,
  // The queue has been posted to or polled by other code.
  RINGBELL_ALREADY_USED = 201,
  // The completion queue could overrun if this queue's requests were all flushed.
  RINGBELL_CQ_TOO_SMALL = 202,
  // The completion queue's storage holds no more queues.
  RINGBELL_TOO_MANY_QUEUES = 203,
  // The region table holds no more regions.
  RINGBELL_TOO_MANY_REGIONS = 204,
  // A queue of this kind with this QP number is attached already.
  RINGBELL_DUPLICATE_QUEUE = 205,
  // The queue is not attached to this completion queue.
  RINGBELL_NOT_ATTACHED = 206,
  // The shared receive queue already completes on another completion queue.
  RINGBELL_SHARED_QUEUE_TAKEN = 207,
  // A library of rdma-core could not be loaded, or the kernel has no rdma_cm.
  RINGBELL_LIBRARY_MISSING = 300,
  // There is no RDMA device, or none of that name.
  RINGBELL_NO_DEVICE = 301,
  // Another driver runs the device.
  RINGBELL_NOT_MLX5 = 302,
  // The port is not active.
  RINGBELL_PORT_DOWN = 303,
  // The port has no usable GID.
  RINGBELL_NO_GID = 304,
  // Memory could not be pinned within the limit on locked memory.
  RINGBELL_MEMORY_LOCK = 305,
  // A size or number is outside what the device allows.
  RINGBELL_OUT_OF_RANGE = 306,
  // The device has run out of doorbell registers.
  RINGBELL_NO_REGISTER = 307,
  // The objects or settings do not go together.
  RINGBELL_MISMATCH = 308,
  // Addresses could not be exchanged with the peer.
  RINGBELL_EXCHANGE_FAILED = 309,
  // A call to rdma-core or the system failed.
  RINGBELL_CALL_FAILED = 310,
  // rdma-core, the kernel or the device cannot register dma-bufs.
  RINGBELL_NO_DMA_BUF = 311,
  // Never returned: device memory and QPs may be set up in any order.
  RINGBELL_SCATTER_TO_CQE = 312,
  // The device, its kernel driver or the process's rights lack a feature.
  RINGBELL_UNSUPPORTED = 313,
  // The device or the process has reached a limit, which `ringbell_last_error` names.
  RINGBELL_EXHAUSTED = 314,
  // The port is no member of the partition.
  RINGBELL_NO_PKEY = 315,
  // The device refused to deregister a region, so the NIC can still reach its memory.
  RINGBELL_STILL_REGISTERED = 316,
  // An rdma_cm port could not be bound.
  RINGBELL_CM_CANNOT_LISTEN = 330,
  // No RDMA device has a route to the address.
  RINGBELL_CM_NO_ROUTE = 331,
  // The host answered that nothing listens on the port.
  RINGBELL_CM_NO_LISTENER = 332,
  // The server turned the request down. The connection's private data is what it said.
  RINGBELL_CM_REJECTED = 333,
  // The peer did not answer in time.
  RINGBELL_CM_TIMED_OUT = 334,
  // rdma_cm made no connection for another reason, such as that one side left.
  RINGBELL_CM_FAILED = 335,
  // libcuda is missing, too old, a stub, or unlike the kernel's module.
  RINGBELL_NO_GPU_DRIVER = 350,
  // There is no GPU, or none of that number.
  RINGBELL_NO_GPU = 351,
  // The memory is managed, so it can move while the NIC uses it.
  RINGBELL_MANAGED_MEMORY = 352,
  // The address or region is not GPU memory.
  RINGBELL_NOT_GPU_MEMORY = 353,
  // The GPU has too little free memory.
  RINGBELL_OUT_OF_GPU_MEMORY = 354,
  // Neither dma-buf nor nvidia-peermem could register the memory.
  RINGBELL_NO_GPU_ROUTE = 355,
  // The allocation is of a kind that no NIC may reach.
  RINGBELL_NOT_RDMA_CAPABLE = 356,
  // Any other call to libcuda failed.
  RINGBELL_CUDA_FAILED = 357,
  // In a kernel: a signal is not an aligned word of GPU memory without relaxed ordering.
  RINGBELL_KERNEL_BAD_SIGNAL = 370,
  // In a kernel: the request is not complete yet.
  RINGBELL_KERNEL_PENDING = 371,
  // In a kernel: a request has failed, and `ringbell_kernel_qp_status` says which and why.
  RINGBELL_KERNEL_FAILED = 372,
  // A wait on a kernel's QP has outlasted its timeout.
  RINGBELL_KERNEL_TIMED_OUT = 373,
  // The host has stopped a kernel's QP.
  RINGBELL_KERNEL_STOPPED = 374,
  // A request failed with `IBV_WC_LOC_LEN_ERR`.
  RINGBELL_FAILED_LOCAL_LENGTH = 400,
  // A request failed with `IBV_WC_LOC_QP_OP_ERR`.
  RINGBELL_FAILED_LOCAL_QP_OPERATION = 401,
  // A request failed with `IBV_WC_LOC_PROT_ERR`.
  RINGBELL_FAILED_LOCAL_PROTECTION = 402,
  // A request failed with `IBV_WC_WR_FLUSH_ERR`.
  RINGBELL_FAILED_FLUSHED = 403,
  // A request failed with `IBV_WC_MW_BIND_ERR`.
  RINGBELL_FAILED_WINDOW_BIND = 404,
  // A request failed with `IBV_WC_BAD_RESP_ERR`.
  RINGBELL_FAILED_BAD_RESPONSE = 405,
  // A request failed with `IBV_WC_LOC_ACCESS_ERR`.
  RINGBELL_FAILED_LOCAL_ACCESS = 406,
  // A request failed with `IBV_WC_REM_INV_REQ_ERR`.
  RINGBELL_FAILED_REMOTE_INVALID_REQUEST = 407,
  // A request failed with `IBV_WC_REM_ACCESS_ERR`.
  RINGBELL_FAILED_REMOTE_ACCESS = 408,
  // A request failed with `IBV_WC_REM_OP_ERR`.
  RINGBELL_FAILED_REMOTE_OPERATION = 409,
  // A request failed with `IBV_WC_RETRY_EXC_ERR`.
  RINGBELL_FAILED_RETRY_EXCEEDED = 410,
  // A request failed with `IBV_WC_RNR_RETRY_EXC_ERR`.
  RINGBELL_FAILED_RECEIVER_NOT_READY = 411,
  // A request failed with `IBV_WC_REM_ABORT_ERR`.
  RINGBELL_FAILED_REMOTE_ABORTED = 412,
  // A request failed with `IBV_WC_GENERAL_ERR`.
  RINGBELL_FAILED_GENERAL = 413,
  // The queue was detached or reset before the NIC reported on the request.
  RINGBELL_FAILED_ABANDONED = 414,
  // A request succeeded, but its data is in the completion's `payload` instead of its buffers.
  RINGBELL_UNDELIVERED = 450,
  // A CQE names a QP that is not attached.
  RINGBELL_BAD_ENTRY_UNKNOWN_QP = 500,
  // A CQE names no request that is rung and unfinished.
  RINGBELL_BAD_ENTRY_NOT_OUTSTANDING = 501,
  // A CQE has an opcode with no published meaning.
  RINGBELL_BAD_ENTRY_UNKNOWN_OPCODE = 502,
  // A CQE claims more payload than it has room for.
  RINGBELL_BAD_ENTRY_PAYLOAD_TOO_LONG = 503,
  // A CQE is compressed.
  RINGBELL_BAD_ENTRY_COMPRESSED = 504,
  // A CQE marks a resize.
  RINGBELL_BAD_ENTRY_RESIZE = 505,
  // A CQE belongs to tag matching.
  RINGBELL_BAD_ENTRY_TAG_MATCHING = 506,
  // A CQE reports a signature error.
  RINGBELL_BAD_ENTRY_SIGNATURE = 507,
} ringbell_result;

// One side of an rdma_cm connection, from its first step to its end. It does not own its QP, so one
// thread may keep it while another posts and polls.
//
// Its calls take a timeout in milliseconds: 0 does not wait, and a negative one waits for ever.
typedef struct ringbell_connection ringbell_connection;

// Creates QPs for a completion queue while another thread polls it. The poller learns of each by
// itself, and makes no system call for that. Any number of threads may use it at once.
//
// Destroy such a QP on any thread. `ringbell_cq_reap` then gives its outcomes, and while a connector
// exists leaves the freeing to that.
typedef struct ringbell_connector ringbell_connector;

// A completion queue. Every QP that completes on it must be attached to it.
typedef struct ringbell_cq ringbell_cq;

// An open device, with one protection domain and one port. Any number of threads may use it
// at once.
typedef struct ringbell_device ringbell_device;

// A doorbell register. It and all the send queues that ring it belong to one thread at a time.
typedef struct ringbell_doorbell ringbell_doorbell;

// An open AWS EFA. Its transport, SRD, is reliable and keeps NO ORDER: requests run, land and
// complete in any order, and a peer's refusal fails only one. Any number of threads may use it at once.
typedef struct ringbell_efa ringbell_efa;

// Receives Ethernet frames into a region, host or device, and keeps its buffers posted.
typedef struct ringbell_frame_queue ringbell_frame_queue;

// `ringbell_qp_connect_over` in steps that never wait for the peer, which may use either form.
typedef struct ringbell_handshake ringbell_handshake;

// An RC QP that the kernels of one GPU post to, through `ringbell_device.cuh`. Its peer may be any
// RC QP. Once it is connected, any number of threads may use it at once, until one closes it.
typedef struct ringbell_kernel_qp ringbell_kernel_qp;

// An rdma_cm port that takes connection requests. Any number of threads may wait on it at once.
typedef struct ringbell_listener ringbell_listener;

// A memory window, a DC target, an XRC domain or an XRC target, until `ringbell_object_destroy`.
typedef struct ringbell_object ringbell_object;

// A QP, with its send queue and perhaps a receive queue. Its calls count as uses of the first.
typedef struct ringbell_qp ringbell_qp;

// Registered memory. Any number of threads may use it at once.
typedef struct ringbell_region ringbell_region;

// The writable host regions of one device. Any number of threads may use it at once.
//
// The NIC may put a small payload inside its completion and leave the copy to the CPU. A poll
// copies only into regions that are listed here, so it never touches GPU or released memory.
typedef struct ringbell_region_table ringbell_region_table;

// The posting side of a receive ring, a QP's own or a shared one. One thread may post while
// another polls.
typedef struct ringbell_rq ringbell_rq;

// The posting side of a QP's send ring. One thread may post while another polls.
typedef struct ringbell_sq ringbell_sq;

// A completion queue of SRD QPs.
typedef struct ringbell_srd_cq ringbell_srd_cq;

// A peer's SRD QP, for requests of any QP of the EFA that made it. Any number of threads may use it
// at once.
typedef struct ringbell_srd_destination ringbell_srd_destination;

// The receiving half of an SRD QP.
typedef struct ringbell_srd_rq ringbell_srd_rq;

// The sending half of an SRD QP, which reaches any number of peers.
typedef struct ringbell_srd_sq ringbell_srd_sq;

// One BlueFlame register for many QPs. It and their send queues belong to one thread at a time.
typedef struct ringbell_thread_domain ringbell_thread_domain;

// What registering memory with the NIC gave.
typedef struct ringbell_registration {
  // `sizeof` this struct.
  size_t size;
  // The CPU's address of the first byte. Null for device memory.
  void *host;
  // The address by which the NIC knows the first byte: after `ibv_reg_mr`, the same.
  // For a region from `ringbell_region_allocate_gpu` or `_register_gpu` it is the device pointer,
  // and `ringbell_region_remote` gives the NIC's.
  uint64_t address;
  // The length in bytes.
  size_t length;
  // `ibv_mr::lkey`.
  uint32_t local_key;
  // `ibv_mr::rkey`.
  uint32_t remote_key;
  // The `RINGBELL_ACCESS_` rights and options that it was registered with. Other bits are ignored.
  uint32_t access;
  // `RINGBELL_REGION_DEVICE_MEMORY`, or 0.
  uint32_t flags;
} ringbell_registration;

// A region as its owner describes it to a peer. The peer's NIC enforces the true bounds and
// rights, by failing the connection. This copy lets a mistake be refused here instead.
typedef struct ringbell_remote_region {
  // The address by which the owner's NIC knows the first byte.
  uint64_t address;
  // The length in bytes.
  uint64_t length;
  // The remote key.
  uint32_t key;
  // The `RINGBELL_ACCESS_` rights.
  uint32_t access;
} ringbell_remote_region;

// A checked range of a region, from `ringbell_region_slice`. Copy and reuse it freely. All zeros
// is an empty slice.
typedef struct RINGBELL_ALIGNED(16) ringbell_slice {
  uint64_t opaque[4];
} ringbell_slice;

// A checked place in a peer's region, from `ringbell_remote_at`. Copy and reuse it freely. All
// zeros allows no access.
typedef struct RINGBELL_ALIGNED(16) ringbell_remote_address {
  uint64_t opaque[4];
} ringbell_remote_address;

// Where a datagram goes, from `ringbell_destination_init` or `ringbell_qp_destination`. Copy and
// reuse it freely.
typedef struct RINGBELL_ALIGNED(16) ringbell_destination {
  uint64_t opaque[6];
} ringbell_destination;

// A completion ring, in plain addresses and sizes.
typedef struct ringbell_completion_ring {
  // `sizeof` this struct.
  size_t size;
  // The ring (`mlx5dv_cq::buf`), aligned to 64 bytes, with the invalid opcode in every entry.
  void *buffer;
  // The consumer word of the doorbell record (`&dbrec[0]`).
  uint32_t *record;
  // Its size in entries (`cqe_cnt`): a power of two from 2 to 2^23. It holds one fewer.
  uint32_t entries;
  // The bytes in an entry (`cqe_size`): 64 or 128.
  uint32_t entry_bytes;
  // The index of the next entry that the NIC will write: 0 on a new queue.
  uint32_t first_index;
  // `RINGBELL_CQ_UNCHECKED` and `RINGBELL_CQ_COMPRESSED`.
  uint32_t flags;
  // Its UAR page (`cq_uar`), or null if it is never armed. Arming also writes the word after
  // `record`.
  void *uar;
  // Its number (`cqn`). Only arming needs it.
  uint32_t cq_number;
  // 0.
  uint32_t reserved;
} ringbell_completion_ring;

// A QP's send ring, in plain addresses and sizes.
typedef struct ringbell_send_ring {
  // `sizeof` this struct.
  size_t size;
  // The ring (`mlx5dv_qp::sq.buf`), aligned to 64 bytes.
  void *buffer;
  // The send word of the doorbell record (`&dbrec[1]`).
  uint32_t *record;
  // The QP's number.
  uint32_t qp_number;
  // `RINGBELL_RC` or another transport.
  uint32_t transport;
  // Its size in 64-byte blocks (`sq.wqe_cnt`): a power of two, at most 32768.
  uint32_t blocks;
  // The most requests outstanding at once (`max_send_wr`), from 1 to `blocks`.
  uint32_t depth;
  // The most slices in one request (`max_send_sge`), at least 1.
  uint32_t max_slices;
  // The most inline bytes in one request (`max_inline_data`).
  uint32_t max_inline;
  // The port's MTU in bytes. Only UD needs it, and Ethernet, where it is the longest frame.
  uint32_t mtu;
  // A `RINGBELL_ATOMICS_` value.
  uint32_t atomics;
  // The index of the next block that the NIC expects: 0 on a new QP.
  uint32_t first_index;
  // `RINGBELL_SQ_` flags.
  uint32_t flags;
} ringbell_send_ring;

// The sender of a datagram.
typedef struct ringbell_origin {
  // Its QP.
  uint32_t qp_number;
  // Its LID, on InfiniBand.
  uint16_t lid;
  // The service level on InfiniBand, or the packet type on RoCE.
  uint8_t service_level;
  // The path bits of the LID that it sent to.
  uint8_t path_bits;
} ringbell_origin;

// What the NIC wrote in a CQE that was no success. Its vendor's support will ask for these.
typedef struct ringbell_fault {
  // For a failure: the code that the result is decoded from.
  uint8_t syndrome;
  // For a failure: `ibv_wc::vendor_err`.
  uint8_t vendor_syndrome;
  // For a failure: the hardware syndrome.
  uint8_t hardware_syndrome;
  // For a failure: the hardware syndrome's type.
  uint8_t hardware_syndrome_type;
  // For a bad entry: the WQE that it names.
  uint16_t counter;
  // For a bad entry: its opcode.
  uint8_t opcode;
  // 0.
  uint8_t reserved;
} ringbell_fault;

// What became of one request. On a send queue, all those before it succeeded or have been
// reported.
//
// A QP's first failure is the cause. It then fails every other request, signalled or not, with
// `RINGBELL_FAILED_FLUSHED`. A `RINGBELL_BAD_ENTRY_` result ends no request, and has an id of 0.
typedef struct ringbell_completion {
  // The id that the request was posted with.
  uint64_t id;
  // `RINGBELL_OK`, or a result from 400 up.
  enum ringbell_result result;
  // `RINGBELL_WITH_` flags.
  uint32_t flags;
  // A `RINGBELL_OP_` value, or 0 for a bad entry.
  uint32_t operation;
  // The local QP.
  uint32_t qp_number;
  // The bytes that arrived, for a receive, a READ or an atomic; otherwise 0. A datagram's count
  // includes the 40-byte header area at the start of its buffer.
  uint32_t bytes;
  // Set only as `flags` says, in the CPU's byte order.
  uint32_t immediate;
  // Set only with `RINGBELL_WITH_ORIGIN`.
  struct ringbell_origin origin;
  // Set only for a `RINGBELL_FAILED_` or `RINGBELL_BAD_ENTRY_` result.
  struct ringbell_fault fault;
  // For a success: when the NIC wrote it, for `ringbell_clock_nanoseconds`.
  uint64_t timestamp;
  // Not set. A later field goes here, with a flag.
  uint64_t reserved;
  // Set only for `RINGBELL_UNDELIVERED`: the `bytes` that belong in the request's buffers.
  uint8_t payload[64];
} ringbell_completion;

// Gets a completion, which lasts until it returns. It must not use the queues that it is told
// about. Null discards completions.
typedef void (*ringbell_report_fn)(const struct ringbell_completion *completion, void *context);

// A send queue's limits and state.
typedef struct ringbell_sq_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // The QP's number.
  uint32_t qp_number;
  // `RINGBELL_RC` or another transport.
  uint32_t transport;
  // The most requests outstanding at once.
  uint32_t depth;
  // Requests that have been posted and not yet retired by a poll.
  uint32_t outstanding;
  // The most slices in one request.
  uint32_t max_slices;
  // The most inline bytes in one request.
  uint32_t max_inline;
  // The most blocks that `ringbell_reserve` gives.
  uint32_t max_blocks;
  // A `RINGBELL_ATOMICS_` value.
  uint32_t atomics;
  // 1 if lone requests go by BlueFlame.
  uint32_t blueflame;
  // 1 if bulk calls use vector instructions.
  uint32_t simd;
} ringbell_sq_info;

// A QP's receive ring, in plain addresses and sizes.
typedef struct ringbell_receive_ring {
  // `sizeof` this struct.
  size_t size;
  // The ring (`mlx5dv_qp::rq.buf`), aligned to 16 bytes.
  void *buffer;
  // The receive word of the doorbell record (`&dbrec[0]`).
  uint32_t *record;
  // The QP's number.
  uint32_t qp_number;
  // Its size in entries (`rq.wqe_cnt`): a power of two, at most 32768.
  uint32_t entries;
  // The bytes in an entry (`rq.stride`): a power of two from 16 to 512, at 16 for each slice.
  uint32_t entry_bytes;
  // The most receives outstanding at once (`max_recv_wr`), from 1 to `entries`.
  uint32_t depth;
  // The index of the next entry that the NIC expects: 0 on a new QP.
  uint32_t first_index;
  // 0.
  uint32_t flags;
} ringbell_receive_ring;

// A shared receive ring of the linked-list kind, in plain addresses and sizes.
typedef struct ringbell_shared_ring {
  // `sizeof` this struct.
  size_t size;
  // The ring (`mlx5dv_srq::buf`), aligned to 16 bytes. The NIC starts at its first entry.
  void *buffer;
  // The doorbell record (`dbrec`).
  uint32_t *record;
  // Its size in entries (`tail + 1` on a new queue): a power of two, at most 32768.
  uint32_t entries;
  // The bytes in an entry (`stride`): a power of two from 32 to 512, at 16 for the link and 16
  // for each slice.
  uint32_t entry_bytes;
  // The most receives outstanding at once: fewer than `entries`.
  uint32_t depth;
  // The count in the doorbell record: 0 on a new queue.
  uint32_t first_index;
  // `RINGBELL_SRQ_SEVERAL_CQS`, or 0.
  uint32_t flags;
  // 0.
  uint32_t reserved;
} ringbell_shared_ring;

// A receive queue's limits and state.
typedef struct ringbell_rq_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // The most receives outstanding at once.
  uint32_t depth;
  // Receives that have been posted and not yet retired by a poll.
  uint32_t outstanding;
  // The most slices in one receive.
  uint32_t max_slices;
  // 1 for a shared receive queue.
  uint32_t shared;
} ringbell_rq_info;

// One element of `ringbell_receive_bulk`.
typedef struct RINGBELL_ALIGNED(16) ringbell_buffer {
  // Where the message goes.
  struct ringbell_slice slice;
  // The id for its completion.
  uint64_t id;
} ringbell_buffer;

// Bytes that are copied into a request.
typedef struct ringbell_piece {
  // The first byte.
  const void *data;
  // How many there are.
  size_t length;
} ringbell_piece;

// A checked range for a window to open, from `ringbell_window_binding`.
typedef struct RINGBELL_ALIGNED(16) ringbell_binding {
  uint64_t opaque[8];
} ringbell_binding;

// Any send request, for `ringbell_post`. Operands that its operation lacks are never read, but
// `piece_count` must be 0 unless it sends inline data.
typedef struct ringbell_request {
  // `sizeof` this struct.
  size_t size;
  // A `RINGBELL_OP_` value.
  uint32_t operation;
  // The key that an invalidation revokes.
  uint32_t key;
  // The id for its completion.
  uint64_t id;
  // `RINGBELL_SIGNAL` and the other flags of a post.
  uint64_t flags;
  // The data to send, or the buffers to fill. An atomic takes exactly one.
  const struct ringbell_slice *slices;
  // How many slices there are. Empty ones are left out of the request.
  size_t slice_count;
  // For a SEND or a WRITE with no slices: bytes that are copied, end to end, before the call
  // returns.
  const struct ringbell_piece *pieces;
  // How many pieces there are.
  size_t piece_count;
  // The peer's memory, for a WRITE, a READ or an atomic.
  const struct ringbell_remote_address *remote;
  // Where a datagram goes, or a request of DC or XRC.
  const struct ringbell_destination *destination;
  // What a fetch-and-add adds, or what a compare-and-swap stores.
  uint64_t value;
  // What a compare-and-swap compares with.
  uint64_t expected;
  // What a bind opens.
  const struct ringbell_binding *binding;
} ringbell_request;

// One element of a bulk call. The offsets count from the starts of the call's two regions.
typedef struct ringbell_transfer {
  // The offset in the local region.
  uint64_t local;
  // The offset in the remote region.
  uint64_t remote;
  // The length in bytes, at most 1 GiB.
  uint64_t length;
} ringbell_transfer;

// One datagram of a burst.
typedef struct ringbell_datagram {
  // Its data.
  struct ringbell_slice data;
  // Where it goes.
  const struct ringbell_destination *to;
} ringbell_datagram;

// Where pages lie in a region: page `i` starts at `offset + indices[i] * stride`.
typedef struct ringbell_page_list {
  // The offset of index 0 in the region.
  uint64_t offset;
  // The index of each page, in the order of posting.
  const uint32_t *indices;
  // The bytes from one index to the next.
  uint32_t stride;
} ringbell_page_list;

// A checked transfer of pages, and how much of it has been posted.
typedef struct RINGBELL_ALIGNED(16) ringbell_pages {
  uint64_t opaque[24];
} ringbell_pages;

// Reserved 64-byte blocks of a send ring. They may wrap around its end.
typedef struct ringbell_blocks {
  // The first block, which starts with the control segment.
  void *first;
  // Where the blocks go on after the first `contiguous`: the ring's start.
  void *rest;
  // How many of the blocks lie at `first`.
  uint32_t contiguous;
  // The 16-bit index that the request will have.
  uint32_t index;
} ringbell_blocks;

// The part of a completion that costs nothing to decode.
typedef struct ringbell_brief {
  // The id that the request was posted with.
  uint64_t id;
  // The bytes that a receive got; otherwise 0.
  uint32_t bytes;
  // `RINGBELL_OK`, or a result from 400 up.
  enum ringbell_result result;
} ringbell_brief;

// A memory window that the device has allocated, by `ibv_alloc_mw` or `ringbell_window_create`.
typedef struct ringbell_window {
  // Its key: at first `ibv_mw::rkey`, and then that of its latest binding.
  uint32_t key;
  // 1 if it is open through every QP until it is bound again. 2 if it is open through the QP that
  // bound it, until that QP or its peer invalidates it.
  uint32_t kind;
} ringbell_window;

// The clock behind one queue's timestamps: the fields of `mlx5dv_clock_info`, or all zeros if the
// device keeps the time of day. The former are good within a few seconds of when they were read.
typedef struct ringbell_clock {
  // The time at `last_cycles`.
  uint64_t nanoseconds;
  // A recent count.
  uint64_t last_cycles;
  // The part of a nanosecond after `nanoseconds`, in units of 2^-`shift`.
  uint64_t fraction;
  // The length of a cycle, in the same units.
  uint32_t multiplier;
  // Below 64.
  uint32_t shift;
  // The bits that the counter has.
  uint64_t mask;
} ringbell_clock;

// A cyclic Ethernet receive ring, in plain addresses and sizes.
typedef struct ringbell_frame_ring {
  // `sizeof` this struct.
  size_t size;
  // The ring (`mlx5dv_rwq::buf`), aligned to 16 bytes.
  void *buffer;
  // The receive word of the doorbell record (`&dbrec[0]`).
  uint32_t *record;
  // Its size in entries (`wqe_cnt`): a power of two, at most 32768. Each has one buffer.
  uint32_t entries;
  // The bytes in an entry (`stride`): a power of two from 16, or if it is striding from 32.
  uint32_t entry_bytes;
  // 1 if each buffer takes one frame. Otherwise the ring is striding, with no two-byte shift.
  uint32_t strides;
  // The bytes in a stride, or in a buffer that takes one frame.
  uint32_t stride_bytes;
} ringbell_frame_ring;

// A received frame. Its bytes stay in place until `ringbell_frame_release`.
typedef struct ringbell_frame {
  // Where it starts in the queue's region.
  uint64_t offset;
  // When it arrived, for `ringbell_clock_nanoseconds`.
  uint64_t timestamp;
  // Its bytes, or 0 if no frame has arrived.
  uint32_t length;
  // `RINGBELL_FRAME_CHECKSUMS_OK`, or 0. Later versions add flags.
  uint32_t flags;
  // 0. Later fields go here, each with a flag.
  uint64_t reserved[2];
  // The library's.
  uint64_t opaque[2];
} ringbell_frame;

// Which device and port to use. Null, or 0 in a field, gives the default.
typedef struct ringbell_device_options {
  // `sizeof` this struct.
  size_t size;
  // The device, such as `mlx5_0`. The default is the first whose port is active, with any
  // ConnectX before the others.
  const char *name;
  // The port, 1 by default.
  uint32_t port;
  // With `RINGBELL_DEVICE_GID_INDEX`, the GID to send from. On RoCE the default is the most
  // routable RoCE v2 address. On InfiniBand, naming one puts a routing header on every packet.
  uint32_t gid_index;
  // How many writable host regions may exist at once, 16,384 by default.
  uint32_t max_regions;
  // `RINGBELL_DEVICE_GID_INDEX`, and at most one of `RINGBELL_DEVICE_DIRECT` and
  // `RINGBELL_DEVICE_PLAIN_VERBS`.
  uint32_t flags;
  // The InfiniBand partition, such as 0x8001. Without the top bit, limited membership will do. The
  // default is a full member: of the first entry's partition, of the default one, or of any.
  uint32_t pkey;
  // How many QPs at once get a BlueFlame register of their own, 16 by default. Later ones share
  // registers, without BlueFlame.
  uint32_t max_registers;
} ringbell_device_options;

// A device, and its port as it was when opened.
typedef struct ringbell_device_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // The protection domain, for verbs calls that ringbell does not wrap.
  struct ibv_pd *pd;
  // The device's name, terminated.
  char name[64];
  // The GID that it sends from.
  uint8_t gid[16];
  // That GID's place in its table.
  uint32_t gid_index;
  // The port's number, from 1.
  uint32_t port;
  // Its LID, on InfiniBand.
  uint32_t lid;
  // Its active MTU in bytes.
  uint32_t mtu;
  // 1 on Ethernet (RoCE), and 0 on InfiniBand.
  uint32_t ethernet;
  // 1 if every packet carries a routing header.
  uint32_t global;
  // The P_Key of its QPs.
  uint16_t pkey;
  // That P_Key's place in its table.
  uint16_t pkey_index;
  // The GID's RoCE version, 1 or 2. It is 0 on InfiniBand.
  uint32_t roce_version;
  // Why it has its datapath, in words. Never freed.
  const char *datapath_reason;
  // `RINGBELL_DEVICE_DIRECT` or `RINGBELL_DEVICE_PLAIN_VERBS`, and what it lacks.
  uint32_t flags;
  // 0.
  uint32_t reserved;
} ringbell_device_info;

// One port of an RDMA device, as it was when listed.
typedef struct ringbell_port_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // The device's name, terminated.
  char device[64];
  // The device's PCI address, terminated. It is empty for a device that is software.
  char pci_address[32];
  // The port's number, from 1.
  uint32_t port;
  // A `RINGBELL_PORT_STATE_` value.
  uint32_t state;
  // A `RINGBELL_LINK_LAYER_` value.
  uint32_t link_layer;
  // The rate of all its lanes in Mb/s, or 0 with no link.
  uint32_t rate_mbps;
  // The device's NUMA node, or -1 if the firmware does not say.
  int32_t numa_node;
  // A `RINGBELL_DISTANCE_` value.
  uint32_t distance;
} ringbell_port_info;

// A GPU, and what it can do with a NIC.
typedef struct ringbell_gpu_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // Its model, terminated.
  char name[128];
  // Its PCI address as sysfs spells it, terminated.
  char pci_address[32];
  // The `RINGBELL_ROUTE_` bits that it and its driver support. The kernel may lack either.
  uint32_t routes;
  // One `RINGBELL_FLUSH_` value.
  uint32_t flush;
} ringbell_gpu_info;

// Where a GPU region is, and how the NIC reaches it.
typedef struct ringbell_gpu_region_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // Why dma-buf was not used, or empty if it was. It is tried first, unless the region has
  // `RINGBELL_ACCESS_WINDOWS`. The text lasts as long as the region.
  const char *why_not_dma_buf;
  // The GPU's number.
  uint32_t gpu;
  // One `RINGBELL_ROUTE_` value.
  uint32_t route;
} ringbell_gpu_region_info;

// How packets reach a peer, and how long a reliable connection keeps trying. Start from
// `ringbell_path_init`, since 0 is a setting of each field.
//
// UC and UD never retry, and refuse the last four settings unless they are 0 or the default.
typedef struct ringbell_path {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // The InfiniBand service level, or the Ethernet priority. 0 by default.
  uint8_t service_level;
  // The routing header's traffic class: on RoCE v2, the DSCP and ECN bits. 0 by default. On
  // InfiniBand, setting this or `hop_limit` puts a routing header on every packet.
  uint8_t traffic_class;
  // The routing header's hop limit, 64 by default.
  uint8_t hop_limit;
  // An acknowledgement is awaited for 4.096 us times 2 to this power, or for ever if it is 0.
  // The default is 18, which is 1.07 s.
  uint8_t timeout;
  // Retries after a timeout, at most and by default 7.
  uint8_t retries;
  // Retries while the peer has no receive posted. 7, the default, means for ever.
  uint8_t receiver_retries;
  // The `min_rnr_timer` code for how long the peer waits before such a retry, 12 by default.
  uint8_t receiver_delay;
  // 0.
  uint8_t reserved;
} ringbell_path;

// The settings of a new QP. Null, or 0 in a field, gives the default.
typedef struct ringbell_qp_options {
  // `sizeof` this struct.
  size_t size;
  // Where receives complete, if not with the sends.
  struct ringbell_cq *receive_cq;
  // A shared receive queue, in place of one of the QP's own. Not for UC.
  const struct ringbell_rq *srq;
  // A register to share, in place of one of the QP's own.
  const struct ringbell_thread_domain *thread_domain;
  // `RINGBELL_RC`, which is the default, or another transport.
  uint32_t transport;
  // The most send requests outstanding at once, 128 by default.
  uint32_t send_depth;
  // The most receives outstanding at once, 128 by default.
  uint32_t receive_depth;
  // The most slices in one send request, 1 by default.
  uint32_t send_slices;
  // The most slices in one receive, 1 by default.
  uint32_t receive_slices;
  // The inline bytes that one request must be able to carry, 64 by default.
  uint32_t max_inline;
  // For UD, the key that datagrams to the QP must carry: below 2^31, 0x11111111 by default.
  uint32_t queue_key;
  // The `RINGBELL_QP_` flags of a new QP.
  uint32_t flags;
  // For DC, the service level, timeout and retries of all its requests.
  const struct ringbell_path *path;
  // The most payload bytes in a packet: a power of two from 256 to the port's MTU, the default.
  uint32_t mtu;
  // How many READs and atomics it answers at once, or on DC has in flight: a power of two, and by
  // default all that the device allows.
  uint32_t max_reads;
} ringbell_qp_options;

// What an adopted QP was created with, and who else rings its register. Null is all zeros.
//
// With no `doorbell` and no `RINGBELL_QP_OWN_REGISTER` it is rung by 8-byte stores. Other adopted
// QPs may then share the register, but no QP that libmlx5 posts to.
typedef struct ringbell_adoption {
  // `sizeof` this struct.
  size_t size;
  // Its receive completion queue, if that is another one.
  struct ringbell_cq *receive_cq;
  // Its shared receive queue, if it has one.
  const struct ringbell_rq *srq;
  // The doorbell of its thread domain's register, which must outlive it.
  const struct ringbell_doorbell *doorbell;
  // The `RINGBELL_QP_` flags of an adopted QP.
  uint32_t flags;
  // 0.
  uint32_t reserved;
} ringbell_adoption;

// All that a peer needs in order to reach a QP, ready to be sent as it is.
typedef struct ringbell_address {
  // The same on every CPU, and the same as the Rust crate's.
  uint8_t bytes[40];
} ringbell_address;

// A connection's ends, and what its peer said.
typedef struct ringbell_connection_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // What the peer sent with its request, acceptance or rejection. It lasts until the next call
  // that waits, or destroys the connection.
  const void *private_data;
  // Its length. InfiniBand and RoCE pad those three with zeros to 56, 196 and 148 bytes.
  size_t private_data_length;
  // The device that the QP must be on, terminated. It is empty until there is a route.
  char device[64];
  // This side's IP address and port as text, terminated. It is empty until there is a route.
  char local[64];
  // The peer's.
  char peer[64];
  // The device's port that the QP must be on.
  uint32_t device_port;
  // A descriptor that is readable when a wait that said "not yet" is worth repeating. Never read
  // or close it.
  int fd;
} ringbell_connection_info;

// A QP's state, and the doorbell that it got.
typedef struct ringbell_qp_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // `doorbell` in words. Never freed.
  const char *doorbell_text;
  // A `RINGBELL_DOORBELL_` value.
  uint32_t doorbell;
  // A `RINGBELL_QP_STATE_` value.
  uint32_t state;
} ringbell_qp_info;

// What happens to a port, a device or a queue and brings no completion.
typedef struct ringbell_event {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // A `RINGBELL_EVENT_` value.
  uint32_t kind;
  // What it is about, as its kind says.
  uint32_t subject;
  // The same in words, terminated.
  char text[64];
} ringbell_event;

// How a DC target answers. Null, or 0 in a field, gives the default.
typedef struct ringbell_dc_target_options {
  // `sizeof` this struct.
  size_t size;
  // Its `traffic_class`, `hop_limit` and `receiver_delay` are those of the target's answers. The
  // rest is each initiator's, so the two can be given the same path.
  const struct ringbell_path *path;
  // The MTU that its initiators must have, if that is not the port's.
  uint32_t mtu;
  // 0.
  uint32_t reserved;
} ringbell_dc_target_options;

// The shape of a frame queue, and which frames it gets. Null, or 0 in a field, gives the default.
typedef struct ringbell_frame_options {
  // `sizeof` this struct.
  size_t size;
  // The 6 bytes of an address whose frames to take from the kernel. The default is a copy of every
  // frame that the port sends or receives.
  const uint8_t *destination;
  // How many buffers there are: a power of two, 256 by default.
  uint32_t buffers;
  // 1, the default, gives each frame a buffer. A higher power of two makes the queue striding.
  uint32_t strides;
  // The bytes in a stride, or in a buffer that takes one frame. 2048 by default.
  uint32_t stride_bytes;
  // 0.
  uint32_t reserved;
} ringbell_frame_options;

// The settings of a kernel's QP. Null, or 0 in a field, gives the default.
typedef struct ringbell_kernel_options {
  // `sizeof` this struct.
  size_t size;
  // How long one call in a kernel may wait, at most a year. The default is a minute.
  uint64_t timeout_ms;
  // The most WQEs in flight: a power of two from 128 to 32,768, and 1,024 by default.
  uint32_t depth;
  // A `RINGBELL_RINGER_` value forces that, as `RINGBELL_RINGER=gpu` or `cpu` in the environment
  // does. By default the GPU rings if it can.
  uint32_t ringer;
} ringbell_kernel_options;

// A QP as a kernel takes it, by value. It converts to a `ringbell::queue`.
typedef struct ringbell_kernel_handle {
  // For `ringbell_device.cuh`.
  uint64_t opaque[12];
} ringbell_kernel_handle;

// A region as a kernel takes it, by value. It converts to a `ringbell::region`.
typedef struct ringbell_kernel_region {
  // For `ringbell_device.cuh`.
  uint64_t opaque[4];
} ringbell_kernel_region;

// Who rings the doorbell of a kernel's QP.
typedef struct ringbell_kernel_qp_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // Why it has that ringer. The text lasts as long as the QP.
  const char *ringer_reason;
  // A `RINGBELL_RINGER_` value.
  uint32_t ringer;
  // The QP's number.
  uint32_t qp_number;
} ringbell_kernel_qp_info;

// What an EFA offers through the libefa that was loaded.
typedef struct ringbell_efa_info {
  // `sizeof` this struct, set by the caller.
  size_t size;
  // Why `direct` is what it is, in words. Never freed.
  const char *datapath_reason;
  // 1 if ringbell drives the rings, and 0 if the same calls go through libefa.
  uint32_t direct;
  // The longest SEND, which is one packet.
  uint32_t max_send;
  // The longest READ, or 0 if it has none.
  uint32_t max_read;
  // The longest WRITE, or 0 if it has none.
  uint32_t max_write;
  // The most inline bytes.
  uint32_t max_inline;
  // 1 if a WRITE can have inline data.
  uint32_t inline_writes;
  // 1 if a WRITE with immediate can do without a receive.
  uint32_t unsolicited_writes;
  // 0.
  uint32_t reserved;
} ringbell_efa_info;

// The settings of an SRD QP. Null, or 0 in a field, gives the default.
typedef struct ringbell_srd_options {
  // `sizeof` this struct.
  size_t size;
  // Where receives complete, if not with the sends.
  struct ringbell_srd_cq *receive_cq;
  // The most send requests outstanding at once, 128 by default.
  uint32_t send_depth;
  // The most receives outstanding at once, 128 by default.
  uint32_t receive_depth;
  // The most slices in one SEND, 1 by default and at most 2. A READ or WRITE has one.
  uint32_t send_slices;
  // The most slices in one receive, 1 by default.
  uint32_t receive_slices;
  // The most inline bytes in one request, 32 by default. More double the size of every WQE.
  uint32_t max_inline;
  // Above 0, takes WRITEs with immediate without a receive, and reserves so many completions for
  // them. Both ends must choose alike. If peers send more between two polls, completions are lost.
  uint32_t unsolicited_writes;
  // The key that requests to this QP must carry, below 2^31. The default is 0x11111111.
  uint32_t queue_key;
  // With `RINGBELL_SRD_RECEIVER_RETRIES`, how often a request is sent again to a peer that has no
  // receive. 7, the default, is for ever.
  uint32_t receiver_retries;
  // `RINGBELL_SRD_INLINE_WRITES` and `RINGBELL_SRD_RECEIVER_RETRIES`.
  uint64_t flags;
} ringbell_srd_options;

// A checked transfer of pages over SRD, and how far it has come. Its counts are for reading.
typedef struct RINGBELL_ALIGNED(16) ringbell_srd_pages {
  // The pages that have not been posted yet.
  size_t unposted;
  // Those that have not been counted yet. The transfer is done when this is 0, and no sooner.
  size_t unfinished;
  // Those that have failed. Each may have moved any part of its bytes, and stops no other.
  size_t failed;
  uint64_t opaque[25];
} ringbell_srd_pages;

// What a queue's poster shares with its poller. A slot for each ring entry follows it.
typedef struct ringbell_ledger {
  uint64_t before[8];
  uint64_t published;
  uint64_t after[7];
} ringbell_ledger;

// Room for a request that ends at or before `index`, if fewer than `requests` have gone before it.
typedef struct ringbell_send_bound {
  uint32_t index;
  uint32_t requests;
} ringbell_send_bound;

// A send ring. It has room from the low half of `head` up to a stop, or else within a bound. The
// second of each is for a request that is signalled.
typedef struct ringbell_send_cursor {
  void *ring;
  uint32_t mask;
  uint32_t unused_0;
  struct ringbell_ledger *ledger;
  uint64_t control;
  uint64_t head;
  uint32_t *record;
  uint32_t stops[2];
  uint32_t unused_1;
  uint32_t max_inline;
  uint32_t max_message;
  uint8_t unused_2;
  bool results_in_cqe;
  struct ringbell_send_bound bounds[2];
} ringbell_send_cursor;

// A doorbell register.
typedef struct ringbell_doorbell_cursor {
  size_t next_half;
  size_t half_bytes;
  const void *lock;
  bool may_move;
} ringbell_doorbell_cursor;

// The start of a `ringbell_sq`. A kind of request that the queue lacks has a cursor with no room.
// The fields after the four cursors are used only once one of those has had room.
typedef struct ringbell_sq_cursors {
  struct ringbell_send_cursor *connected;
  struct ringbell_send_cursor *reliable;
  struct ringbell_send_cursor *atomic;
  struct ringbell_send_cursor *datagram;
  size_t unused;
  struct ringbell_doorbell_cursor *doorbell;
} ringbell_sq_cursors;

// A request's id, and for a send request the position where it ends.
typedef struct ringbell_slot {
  uint64_t id;
  uint64_t state;
} ringbell_slot;

// A QP's receive ring. It has room from `slot` up to `end_slot`.
typedef struct ringbell_receive_cursor {
  struct ringbell_ledger *ledger;
  uint64_t unused_0[2];
  uint32_t *record;
  struct ringbell_slot *slot;
  void *entry;
  struct ringbell_slot *end_slot;
  uint64_t end;
  size_t entry_bytes;
  size_t after_one;
} ringbell_receive_cursor;

// A shared receive ring. It has room from `posted` up to `stop`.
typedef struct ringbell_shared_cursor {
  struct ringbell_ledger *ledger;
  void *ring;
  uint32_t mask;
  uint32_t stride;
  uint32_t *record;
  uint64_t posted;
  uint64_t stop;
} ringbell_shared_cursor;

// The start of a `ringbell_rq`. At most one of the two has room.
typedef struct ringbell_rq_cursors {
  struct ringbell_receive_cursor *own;
  struct ringbell_shared_cursor *shared;
} ringbell_rq_cursors;

// The start of a `ringbell_region`, which never changes. With a `length` of 0 it has no room.
typedef struct ringbell_region_cursor {
  uint64_t address;
  uint64_t length;
  // The first word of a data segment of no bytes.
  uint64_t key;
  // All ones if the NIC may write the region, and otherwise 0.
  uint64_t writable;
} ringbell_region_cursor;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The cursors of a null queue, which have no room.
//
// Each inlined call refers to this symbol, so a library that lacks these cursors fails to load.
extern const struct ringbell_sq_cursors ringbell_no_cursors;

// The cause of a `ringbell_result`, and the cure where there is one. It may be negated, as a poll
// returns it. Never null, never freed.
RINGBELL_API const char *ringbell_strerror(int result);

// The `RINGBELL_VERSION` of the library that is loaded.
RINGBELL_API uint32_t ringbell_version(void);

// The full cause of this thread's last failed set-up call, with the names and numbers that
// `ringbell_strerror` cannot know. Calls that slice, post or poll do not set it.
//
// Never null. The next such failure on this thread overwrites it.
RINGBELL_API const char *ringbell_last_error(void);

// The alignment of all storage, in bytes. Every storage size is a multiple of it, so both suit
// `aligned_alloc`.
RINGBELL_API size_t ringbell_storage_alignment(void);

// The storage for a table of this many writable host regions.
RINGBELL_API size_t ringbell_region_table_storage_size(uint32_t regions);

// Makes an empty table. It must outlive its regions and completion queues.
//
// # Safety
// `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_region_table_init(void *storage,
                                                size_t storage_size,
                                                struct ringbell_region_table **table);

// The storage for one region.
RINGBELL_API size_t ringbell_region_storage_size(void);

// Wraps memory that is registered already. `table` is the one of the device's completion queues.
//
// Release the region before the memory is deregistered or freed.
//
// # Safety
// The registration is true, and its memory outlives the region. `storage` has `storage_size` bytes,
// which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_region_attach(const struct ringbell_region_table *table,
                                            const struct ringbell_registration *registration,
                                            void *storage,
                                            size_t storage_size,
                                            struct ringbell_region **region);

// Ends a region however it was made, and undoes what that call did. No poll touches its memory
// afterwards. If the library registered it, a request or a peer that still names it fails, and a
// window that keeps the device from letting go is closed. Null is ignored.
//
// # Safety
// `region` is not used again.
RINGBELL_API void ringbell_region_release(struct ringbell_region *region);

// The CPU's address of a region's first byte. Null for device memory, or for a null region.
RINGBELL_API void *ringbell_region_data(const struct ringbell_region *region);

// Fills in a region's address, length, keys and rights. Set `registration->size` first.
//
// # Safety
// `registration` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_region_query(const struct ringbell_region *region,
                                           struct ringbell_registration *registration);

// What a peer needs in order to reach a region.
RINGBELL_API
enum ringbell_result ringbell_region_remote(const struct ringbell_region *region,
                                            struct ringbell_remote_region *remote);

// Checks a range of at most 1 GiB once, for any number of requests.
RINGBELL_API
enum ringbell_result ringbell_region_slice(const struct ringbell_region *region,
                                           size_t offset,
                                           size_t length,
                                           struct ringbell_slice *slice);

// Checks an offset in a peer's region once, for any number of requests.
RINGBELL_API
enum ringbell_result ringbell_remote_at(const struct ringbell_remote_region *remote,
                                        uint64_t offset,
                                        struct ringbell_remote_address *address);

// Writes `RINGBELL_REMOTE_REGION_BYTES` for a peer: the fields in their order, big-endian.
//
// # Safety
// `bytes` has room for `RINGBELL_REMOTE_REGION_BYTES`.
RINGBELL_API
enum ringbell_result ringbell_remote_encode(const struct ringbell_remote_region *remote,
                                            void *bytes);

// Reads what `ringbell_remote_encode` wrote.
//
// # Safety
// `bytes` has `RINGBELL_REMOTE_REGION_BYTES`.
RINGBELL_API
enum ringbell_result ringbell_remote_decode(const void *bytes,
                                            struct ringbell_remote_region *remote);

// Joins the 48 bytes of an address handle's vector (`mlx5dv_ah::av`) with a QP's number and key.
//
// # Safety
// `address_vector` has 48 bytes.
RINGBELL_API
enum ringbell_result ringbell_destination_init(const void *address_vector,
                                               uint32_t qp_number,
                                               uint32_t queue_key,
                                               struct ringbell_destination *destination);

// The storage for a completion queue that serves this many QPs.
RINGBELL_API size_t ringbell_cq_storage_size(uint32_t qps);

// Takes over a new completion ring. Nothing else may poll, arm or resize it from now on.
//
// To part with it, stop using it and its queues.
//
// # Safety
// `ring` is true, its memory outlives the handle, and nothing else polls, arms or resizes it.
// `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_cq_attach(const struct ringbell_region_table *table,
                                        const struct ringbell_completion_ring *ring,
                                        void *storage,
                                        size_t storage_size,
                                        struct ringbell_cq **cq);

// Makes room for more QPs, in further storage of `ringbell_cq_storage_size`. The handle stays in
// its first storage. Any given to this call before is free again.
//
// # Safety
// `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_cq_grow(struct ringbell_cq *cq,
                                      void *storage,
                                      size_t storage_size);

// The completions that queues attached from now on can reserve, or 0 for a null queue.
RINGBELL_API uint32_t ringbell_cq_unreserved(struct ringbell_cq *cq);

// Asks for one event at the next completion, or with `solicited_only` at the next failure or
// solicited message. `*may_sleep` says whether it is safe to wait for that. If not, completions
// are waiting: poll, and arm again. A wake-up can find the queue empty.
//
// On a queue with `RINGBELL_CQ_EVENTS` this reads all earlier events itself. On any other the
// caller reads them, and must first pass each to `ringbell_cq_count_events`.
RINGBELL_API
enum ringbell_result ringbell_cq_arm(struct ringbell_cq *cq,
                                     bool solicited_only,
                                     bool *may_sleep);

// Says that the caller has read this many more of the queue's events from its channel.
RINGBELL_API enum ringbell_result ringbell_cq_count_events(struct ringbell_cq *cq, uint32_t events);

// The storage for one doorbell.
RINGBELL_API size_t ringbell_doorbell_storage_size(void);

// Wraps a doorbell register (`mlx5dv_qp::bf.reg`), for one send queue or for several to share.
//
// With the size of its BlueFlame halves (`bf.size`), lone requests are copied to it whole, and
// nothing else may write it: a thread domain's register can be had that way. With 0 it is rung by
// 8-byte stores, and other doorbells may do the same from any thread, but none may use BlueFlame.
// Each such store takes a spin lock, since the register may be write-combining.
//
// # Safety
// The register stays mapped while the handle lives, and nothing else copies a request to it by
// BlueFlame. `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_doorbell_attach(void *address,
                                              size_t blueflame_bytes,
                                              void *storage,
                                              size_t storage_size,
                                              struct ringbell_doorbell **doorbell);

// Says whether only the calling thread rings from now on. If so no fence follows a BlueFlame copy,
// as under UCX's `UCS_THREAD_MODE_SINGLE`. At first it is not set.
//
// # Safety
// While it is set no other thread rings the register, not even under a lock. The thread that set
// it is the one to clear it.
RINGBELL_API
enum ringbell_result ringbell_doorbell_set_one_thread(const struct ringbell_doorbell *doorbell,
                                                      bool one_thread);

// The storage for a send ring of this many blocks.
RINGBELL_API size_t ringbell_sq_storage_size(uint32_t blocks);

// Takes over the send ring of a new QP whose sends complete on `cq`. Nothing else may post to it.
//
// `doorbell` is a register of the QP's UAR page. Post only once the QP is in RTS.
//
// # Safety
// `ring` is true, its memory outlives the handle, and nothing else posts to it. The doorbell is a
// register of the QP's UAR page. `storage` has `storage_size` bytes, which nothing else uses while
// the handle lives.
RINGBELL_API
enum ringbell_result ringbell_sq_attach(struct ringbell_cq *cq,
                                        const struct ringbell_send_ring *ring,
                                        const struct ringbell_doorbell *doorbell,
                                        void *storage,
                                        size_t storage_size,
                                        struct ringbell_sq **sq);

// Parts with a send queue, which frees its storage. Move the QP to RESET first, and destroy it
// afterwards.
//
// `report` gets the queue's completions that have not been polled, and then
// `RINGBELL_FAILED_ABANDONED` for each request that is left.
//
// # Safety
// `sq` is not used again. `report` uses neither queue.
RINGBELL_API
enum ringbell_result ringbell_sq_detach(struct ringbell_cq *cq,
                                        struct ringbell_sq *sq,
                                        ringbell_report_fn report,
                                        void *context);

// Starts a send queue afresh while its QP is in RESET. `report` is as for `ringbell_sq_detach`.
//
// The queue then refuses requests until `ringbell_sq_set_ready`.
//
// # Safety
// The QP is in the RESET state. `report` uses neither queue.
RINGBELL_API
enum ringbell_result ringbell_sq_reset(struct ringbell_cq *cq,
                                       struct ringbell_sq *sq,
                                       ringbell_report_fn report,
                                       void *context);

// Allows requests, or refuses them with `RINGBELL_NOT_READY`. A queue is ready once attached.
RINGBELL_API enum ringbell_result ringbell_sq_set_ready(struct ringbell_sq *sq, bool ready);

// Signals and reports every `period`th request from now on, besides keeping the queue alive. A
// bulk call signals its own last request instead, and starts the count again.
//
// `period` may also be `RINGBELL_SIGNALLING_KEEP_ALIVE` or `RINGBELL_SIGNALLING_MANUAL`.
RINGBELL_API
enum ringbell_result ringbell_sq_set_signalling(struct ringbell_sq *sq,
                                                uint32_t period);

// Says whether every request has been retired, and if not makes sure that they will be: it rings,
// and after an unsignalled request posts a no-op that is not reported. Call it in a loop with the
// poll.
RINGBELL_API enum ringbell_result ringbell_sq_drain(struct ringbell_sq *sq, bool *drained);

// Fills in a send queue's limits and state. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_sq_query(struct ringbell_sq *sq,
                                       struct ringbell_sq_info *info);

// The storage for a QP's receive ring of this many entries.
RINGBELL_API size_t ringbell_rq_storage_size(uint32_t entries);

// Takes over the receive ring of a new QP whose receives complete on `cq`. Nothing else may post
// to it. Post only once the QP has left RESET.
//
// # Safety
// `ring` is true, its memory outlives the handle, and nothing else posts to it. `storage` has
// `storage_size` bytes, which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_rq_attach(struct ringbell_cq *cq,
                                        const struct ringbell_receive_ring *ring,
                                        void *storage,
                                        size_t storage_size,
                                        struct ringbell_rq **rq);

// Parts with a QP's receive queue, just as `ringbell_sq_detach` does with its send queue.
//
// # Safety
// `rq` is not used again. `report` uses neither queue.
RINGBELL_API
enum ringbell_result ringbell_rq_detach(struct ringbell_cq *cq,
                                        struct ringbell_rq *rq,
                                        ringbell_report_fn report,
                                        void *context);

// Starts a QP's receive queue afresh while the QP is in RESET. `report` is as for
// `ringbell_sq_detach`.
//
// # Safety
// The QP is in the RESET state. `report` uses neither queue.
RINGBELL_API
enum ringbell_result ringbell_rq_reset(struct ringbell_cq *cq,
                                       struct ringbell_rq *rq,
                                       ringbell_report_fn report,
                                       void *context);

// The storage for a shared receive ring of this many entries.
RINGBELL_API size_t ringbell_srq_storage_size(uint32_t entries);

// Takes over a new shared receive ring. Nothing else may post to it.
//
// Its storage is free again once each of its QPs has left.
//
// # Safety
// `ring` is true, its memory outlives the handle, and nothing else posts to it. `storage` has
// `storage_size` bytes, which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_srq_attach(const struct ringbell_shared_ring *ring,
                                         void *storage,
                                         size_t storage_size,
                                         struct ringbell_rq **srq);

// Says that a QP's receives come from `srq` and complete on `cq`. The first such QP reserves the
// shared queue's depth there. Both queues are from `_attach` calls.
//
// # Safety
// The QP was created on that shared receive queue.
RINGBELL_API
enum ringbell_result ringbell_srq_join(struct ringbell_cq *cq,
                                       const struct ringbell_rq *srq,
                                       uint32_t qp_number);

// Undoes `ringbell_srq_join`. `report` gets the QP's receives that have not been polled.
//
// Move the QP to the error state first, and wait for `IBV_EVENT_QP_LAST_WQE_REACHED`: a receive
// that it has taken and not completed would be lost to the shared queue.
//
// # Safety
// `report` uses neither queue.
RINGBELL_API
enum ringbell_result ringbell_srq_leave(struct ringbell_cq *cq,
                                        uint32_t qp_number,
                                        ringbell_report_fn report,
                                        void *context);

// Fills in a receive queue's limits and state. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_rq_query(struct ringbell_rq *rq,
                                       struct ringbell_rq_info *info);

// Posts one receive that fills `count` slices in order. With none, it is a receive for a WRITE
// with immediate, which needs no buffer.
//
// # Safety
// `slices` has `count` elements.
RINGBELL_API
enum ringbell_result ringbell_receive(struct ringbell_rq *rq,
                                      const struct ringbell_slice *slices,
                                      size_t count,
                                      uint64_t id);

// Posts a receive for each buffer, with one store to the doorbell record.
//
// It stops at the first that is refused, and returns why. Either way `*taken` is how many it
// posted.
//
// # Safety
// `buffers` has `count` elements.
RINGBELL_API
enum ringbell_result ringbell_receive_bulk(struct ringbell_rq *rq,
                                           const struct ringbell_buffer *buffers,
                                           size_t count,
                                           size_t *taken);

// Posts again the `count` receives that completed first, with the same buffers and ids, or none.
//
// Once a queue's depth of receives has been posted, each later post takes the place of the
// earliest completed one: a new receive replaces it, and this keeps it.
RINGBELL_API enum ringbell_result ringbell_rearm(struct ringbell_rq *rq, uint32_t count);

// A SEND, which fills the peer's next receive. RC and UC.
RINGBELL_API
enum ringbell_result ringbell_send(struct ringbell_sq *sq,
                                   const struct ringbell_slice *data,
                                   uint64_t id,
                                   uint64_t flags);

// A SEND of bytes that are copied before the call returns, and need no region. RC and UC.
//
// # Safety
// `data` has `length` bytes.
RINGBELL_API
enum ringbell_result ringbell_send_inline(struct ringbell_sq *sq,
                                          const void *data,
                                          size_t length,
                                          uint64_t id,
                                          uint64_t flags);

// A datagram, which fills the destination's next receive after a 40-byte header area. UD.
RINGBELL_API
enum ringbell_result ringbell_send_to(struct ringbell_sq *sq,
                                      const struct ringbell_slice *data,
                                      const struct ringbell_destination *to,
                                      uint64_t id,
                                      uint64_t flags);

// A datagram of bytes that are copied before the call returns. UD.
//
// # Safety
// `data` has `length` bytes.
RINGBELL_API
enum ringbell_result ringbell_send_to_inline(struct ringbell_sq *sq,
                                             const void *data,
                                             size_t length,
                                             const struct ringbell_destination *to,
                                             uint64_t id,
                                             uint64_t flags);

// A WRITE into the peer's memory. With an immediate it consumes a receive. RC and UC.
RINGBELL_API
enum ringbell_result ringbell_write(struct ringbell_sq *sq,
                                    const struct ringbell_slice *data,
                                    const struct ringbell_remote_address *to,
                                    uint64_t id,
                                    uint64_t flags);

// A WRITE of bytes that are copied before the call returns. RC and UC.
//
// # Safety
// `data` has `length` bytes.
RINGBELL_API
enum ringbell_result ringbell_write_inline(struct ringbell_sq *sq,
                                           const void *data,
                                           size_t length,
                                           const struct ringbell_remote_address *to,
                                           uint64_t id,
                                           uint64_t flags);

// A READ of the peer's memory. A later request that sends those bytes needs `RINGBELL_FENCE`. RC.
RINGBELL_API
enum ringbell_result ringbell_read(struct ringbell_sq *sq,
                                   const struct ringbell_slice *buffer,
                                   const struct ringbell_remote_address *from,
                                   uint64_t id,
                                   uint64_t flags);

// Atomically adds to the peer's 8-byte word. `result` gets the old value, in the byte order that
// `ringbell_sq_info::atomics` gives. RC.
RINGBELL_API
enum ringbell_result ringbell_fetch_add(struct ringbell_sq *sq,
                                        const struct ringbell_slice *result,
                                        const struct ringbell_remote_address *target,
                                        uint64_t addend,
                                        uint64_t id,
                                        uint64_t flags);

// Atomically sets the peer's 8-byte word to `desired` if it equals `expected`. `result` is as for
// `ringbell_fetch_add`. RC.
RINGBELL_API
enum ringbell_result ringbell_compare_swap(struct ringbell_sq *sq,
                                           const struct ringbell_slice *result,
                                           const struct ringbell_remote_address *target,
                                           uint64_t expected,
                                           uint64_t desired,
                                           uint64_t id,
                                           uint64_t flags);

// Tells the NIC about requests that were posted with `RINGBELL_MORE`, if there are any.
RINGBELL_API enum ringbell_result ringbell_ring(struct ringbell_sq *sq);

// Posts any request, including those with several slices or pieces, which no other call takes.
//
// # Safety
// `request` is as long as its `size` says. Each of its lists has as many elements as it says.
RINGBELL_API
enum ringbell_result ringbell_post(struct ringbell_sq *sq,
                                   const struct ringbell_request *request);

// Posts a WRITE for each transfer, and sets `*taken` to how many. RC and UC.
//
// It stops short when the ring fills or at a transfer that is not valid, and fails only if it took
// none. So to resume, call it again with the rest. Transfer `i` has the id `first_id + i`, and only
// the last one taken is signalled. `flags` is `RINGBELL_MORE` or 0.
//
// # Safety
// `transfers` has `count` elements.
RINGBELL_API
enum ringbell_result ringbell_write_bulk(struct ringbell_sq *sq,
                                         const struct ringbell_region *local,
                                         const struct ringbell_remote_region *remote,
                                         const struct ringbell_transfer *transfers,
                                         size_t count,
                                         uint64_t first_id,
                                         uint64_t flags,
                                         size_t *taken);

// Posts a READ for each transfer, just as `ringbell_write_bulk` posts WRITEs. RC.
//
// # Safety
// `transfers` has `count` elements.
RINGBELL_API
enum ringbell_result ringbell_read_bulk(struct ringbell_sq *sq,
                                        const struct ringbell_region *local,
                                        const struct ringbell_remote_region *remote,
                                        const struct ringbell_transfer *transfers,
                                        size_t count,
                                        uint64_t first_id,
                                        uint64_t flags,
                                        size_t *taken);

// Posts each datagram, just as `ringbell_write_bulk` posts WRITEs. UD.
//
// # Safety
// `datagrams` has `count` elements.
RINGBELL_API
enum ringbell_result ringbell_send_burst(struct ringbell_sq *sq,
                                         const struct ringbell_datagram *datagrams,
                                         size_t count,
                                         uint64_t first_id,
                                         uint64_t flags,
                                         size_t *taken);

// As `ringbell_ring` for each queue, with fewer barriers. A queue may be listed twice.
//
// # Safety
// `sqs` has `count` elements.
RINGBELL_API enum ringbell_result ringbell_ring_all(struct ringbell_sq *const *sqs, size_t count);

// Pairs `count` pages of `page_length` bytes, and checks that each lies within its region. The
// local region and both arrays of indices must stay as they are while `pages` is posted.
//
// Page `i` has the id `first_id + i`, and only the last page's completion is reported. A QP works
// in order, so the id of the first failure also says how many pages finished.
//
// # Safety
// Both lists have `count` indices. They and the local region outlive the transfer.
RINGBELL_API
enum ringbell_result ringbell_pages_init(const struct ringbell_region *local,
                                         const struct ringbell_page_list *local_pages,
                                         const struct ringbell_remote_region *remote,
                                         const struct ringbell_page_list *remote_pages,
                                         size_t count,
                                         uint32_t page_length,
                                         uint64_t first_id,
                                         struct ringbell_pages *pages);

// Posts a WRITE for as many of the remaining pages as fit, and sets `*remaining`. It fails only if
// it took none. To resume, poll and call it again. RC and UC.
//
// `flags` may have `RINGBELL_MORE`, `RINGBELL_IMMEDIATE(value)` and `RINGBELL_EACH_PAGE`.
RINGBELL_API
enum ringbell_result ringbell_write_pages(struct ringbell_sq *sq,
                                          struct ringbell_pages *pages,
                                          uint64_t flags,
                                          size_t *remaining);

// As `ringbell_write_pages`, with READs into the local pages. `flags` is `RINGBELL_MORE` or 0. RC.
RINGBELL_API
enum ringbell_result ringbell_read_pages(struct ringbell_sq *sq,
                                         struct ringbell_pages *pages,
                                         uint64_t flags,
                                         size_t *remaining);

// Fills a shared receive queue with receives that have no buffer, for WRITEs with immediate.
// Returns how many it posted, or a `ringbell_result` negated.
RINGBELL_API int ringbell_refill(struct ringbell_rq *srq);

// Takes up to `max` completions, refills `srq`, and returns how many there were, or a
// `ringbell_result` negated.
//
// A WRITE that took a bufferless receive adds one to `counts[immediate]`. Every other completion
// goes to `other`, as does such a WRITE if its immediate is `tags` or more.
//
// # Safety
// `counts` has `tags` elements. `other` touches neither them nor either queue.
RINGBELL_API
int ringbell_poll_immediates(struct ringbell_cq *cq,
                             int max,
                             uint64_t *counts,
                             uint32_t tags,
                             struct ringbell_rq *srq,
                             ringbell_report_fn other,
                             void *context);

// Finds `count` free blocks for one WQE that the caller writes itself, and clears its control
// segment. The other bytes are stale.
//
// Any other post to the queue voids the reservation, and one that is not committed costs nothing.
RINGBELL_API
enum ringbell_result ringbell_reserve(struct ringbell_sq *sq,
                                      uint32_t count,
                                      struct ringbell_blocks *blocks);

// Posts the WQE in the reserved blocks. It takes as many of them as its control segment's size
// says, and then counts, rings and completes like any other request.
//
// ringbell fills in the index and the QP number, and ORs in the bits of `flags` and any signal
// that the queue needs. An immediate goes in the control segment, not in `flags`. Nothing else is
// checked: the WQE must be valid for the QP. Under `RINGBELL_SQ_RESULTS_IN_CQE`, results are
// delivered only for plain READs and atomics.
//
// # Safety
// The reserved blocks hold a request that the NIC may run: ringbell checks none of its keys or
// addresses.
RINGBELL_API
enum ringbell_result ringbell_commit(struct ringbell_sq *sq,
                                     uint64_t id,
                                     uint64_t flags);

// Fills in up to `max` completions, in the NIC's order, and returns how many. Fewer than `max`
// means that the queue was found empty. By then their data is in place, and their queues have
// the space back.
//
// A null pointer or a negative `max` gives a `ringbell_result` negated.
//
// # Safety
// `completions` has room for `max`.
RINGBELL_API
int ringbell_poll(struct ringbell_cq *cq,
                  struct ringbell_completion *completions,
                  int max);

// As `ringbell_poll`, but faster for a caller that needs only ids and lengths.
//
// Where `briefs[i].result` is not `RINGBELL_OK`, `details[i]` is the whole completion. The others
// are left alone.
//
// # Safety
// `briefs` and `details` have room for `max`.
RINGBELL_API
int ringbell_poll_brief(struct ringbell_cq *cq,
                        struct ringbell_brief *briefs,
                        int max,
                        struct ringbell_completion *details);

// Checks a range of at most 2 GiB, and gives it the window's next key. Post `binding` with
// `RINGBELL_OP_BIND`. `remote` is for the peer, and may be sent straight after that on the same QP.
// An empty range closes the window. Each binding has an address that is never used again.
RINGBELL_API
enum ringbell_result ringbell_window_binding(struct ringbell_window *window,
                                             const struct ringbell_region *region,
                                             size_t offset,
                                             size_t length,
                                             uint32_t access,
                                             struct ringbell_binding *binding,
                                             struct ringbell_remote_region *remote);

// The time of a completion's or a frame's `timestamp`, in nanoseconds from the Unix epoch.
RINGBELL_API
enum ringbell_result ringbell_clock_nanoseconds(const struct ringbell_clock *clock,
                                                uint64_t timestamp,
                                                uint64_t *nanoseconds);

// Joins the 48 bytes of an address handle's vector (`mlx5dv_ah::av`) with a DC target's number and
// access key.
//
// # Safety
// `address_vector` has 48 bytes.
RINGBELL_API
enum ringbell_result ringbell_destination_init_dc(const void *address_vector,
                                                  uint32_t target,
                                                  uint64_t access_key,
                                                  struct ringbell_destination *destination);

// Names a peer's XRC receive queue. A WRITE, a READ or an atomic needs one too.
RINGBELL_API
enum ringbell_result ringbell_destination_init_xrc(uint32_t srq_number,
                                                   struct ringbell_destination *destination);

// Says that `srq` is an XRC receive queue that was created on `cq`, and reserves its depth.
// `user_index` is the number in bytes 33 to 35 of its CQEs. A DC target needs `ringbell_srq_join`.
//
// # Safety
// The queue was created on this completion queue, with that index.
RINGBELL_API
enum ringbell_result ringbell_xrc_join(struct ringbell_cq *cq,
                                       const struct ringbell_rq *srq,
                                       uint32_t user_index);

// Parts with an XRC receive queue whose senders have stopped. `report` gets its completions that
// have not been polled.
//
// # Safety
// `report` uses neither queue.
RINGBELL_API
enum ringbell_result ringbell_xrc_leave(struct ringbell_cq *cq,
                                        uint32_t user_index,
                                        ringbell_report_fn report,
                                        void *context);

// Sends the `RINGBELL_FRAME_HEADER` bytes at `header`, which are copied, and then `rest`. With a
// null `header`, `rest` is the whole frame: a ConnectX-4 fails that, and so does a port that is set
// to require inline headers. The flags are `RINGBELL_SIGNAL`, `_MORE` and `_CHECKSUMS`.
//
// # Safety
// `header` has `RINGBELL_FRAME_HEADER` bytes.
RINGBELL_API
enum ringbell_result ringbell_send_frame(struct ringbell_sq *sq,
                                         const void *header,
                                         const struct ringbell_slice *rest,
                                         uint64_t id,
                                         uint64_t flags);

// The storage for a frame ring of this many entries.
RINGBELL_API size_t ringbell_frame_queue_storage_size(uint32_t entries);

// Takes over a new Ethernet receive ring and a completion ring that only it uses, and posts every
// buffer. They lie end to end from the start of `region`, which must outlive the ring.
//
// # Safety
// Both rings are true, their memory outlives the handle, and nothing else uses them. `storage` has
// `storage_size` bytes, which nothing else uses while the handle lives.
RINGBELL_API
enum ringbell_result ringbell_frame_queue_attach(const struct ringbell_frame_ring *ring,
                                                 const struct ringbell_completion_ring *completions,
                                                 const struct ringbell_region *region,
                                                 void *storage,
                                                 size_t storage_size,
                                                 struct ringbell_frame_queue **queue);

// Gives the next frame, or one of length 0. After a `RINGBELL_FAILED_` result the queue receives no
// more.
RINGBELL_API
enum ringbell_result ringbell_frame_poll(struct ringbell_frame_queue *queue,
                                         struct ringbell_frame *frame);

// Gives a frame's bytes back, in any order, and empties `frame`. Never release a copy too.
// A buffer is posted again once the
// NIC has filled it and all its frames, and those of earlier buffers, have been released.
RINGBELL_API
enum ringbell_result ringbell_frame_release(struct ringbell_frame_queue *queue,
                                            struct ringbell_frame *frame);

// Opens a device through rdma-core, which is loaded now. This and all the calls that follow are
// absent from a freestanding build.
//
// The device's asynchronous events come from `ringbell_device_next_event`. To read them through verbs,
// open it with verbs and use `ringbell_device_adopt`.
//
// # Safety
// `options` is null, or as long as its `size` says. Its `name` is null, or a terminated string.
RINGBELL_API
enum ringbell_result ringbell_device_open(const struct ringbell_device_options *options,
                                          struct ringbell_device **device);

// Wraps a protection domain that was made elsewhere, so that its queues can be adopted. It and its
// context must outlive all that is made from the result. `options->name` is not used.
//
// # Safety
// `pd` and its context outlive all that is made from the result. `options` is as for
// `ringbell_device_open`.
RINGBELL_API
enum ringbell_result ringbell_device_adopt(struct ibv_pd *pd,
                                           const struct ringbell_device_options *options,
                                           struct ringbell_device **device);

// Ends the handle. What was made from it keeps the device open, so objects may be ended in any
// order. Null is ignored.
//
// # Safety
// `device` is not used again.
RINGBELL_API void ringbell_device_close(struct ringbell_device *device);

// Fills in a device's name and port. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_device_query(const struct ringbell_device *device,
                                           struct ringbell_device_info *info);

// Lists every port of every RDMA device, of any provider, and opens none. `*count` is how many
// there are, of which the first `capacity` are written. Set `ports[0].size` first. With a capacity
// of 0, `ports` may be null.
//
// If `pci_address` is null, they are in the order of their names. Otherwise it is that of a GPU or
// another device, such as `0000:3b:00.0`, and the best port for that comes first: active, then
// nearest, then fastest. GPUs that have the same best ports each get another one first.
//
// # Safety
// `pci_address` is null, or a terminated string. `ports` has `capacity` structs, each as long as the
// first one's `size` says.
RINGBELL_API
enum ringbell_result ringbell_device_list(const char *pci_address,
                                          struct ringbell_port_info *ports,
                                          size_t capacity,
                                          size_t *count);

// Opens the first device of `ringbell_device_list` for `pci_address` that can be opened with
// `options`, which name no device. `ringbell_gpu_query` gives a GPU's address.
//
// # Safety
// `pci_address` is a terminated string. `options` is as for `ringbell_device_open`.
RINGBELL_API
enum ringbell_result ringbell_device_open_nearest(const char *pci_address,
                                                  const struct ringbell_device_options *options,
                                                  struct ringbell_device **device);

// Counts the GPUs, and fails if there is none. The first call that needs libcuda loads it, and no
// call changes the thread's current CUDA context.
RINGBELL_API enum ringbell_result ringbell_gpu_count(uint32_t *count);

// Describes the GPU that CUDA gives this number, from 0. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API enum ringbell_result ringbell_gpu_query(uint32_t gpu, struct ringbell_gpu_info *info);

// Allocates and registers `length` bytes of zeros on a GPU, in its primary context. The address
// that `ringbell_region_query` gives is the device pointer.
RINGBELL_API
enum ringbell_result ringbell_region_allocate_gpu(const struct ringbell_device *device,
                                                  uint32_t gpu,
                                                  size_t length,
                                                  uint32_t access,
                                                  struct ringbell_region **region);

// Registers any part of an allocation on any GPU, by its device pointer. The memory stays the
// caller's. It and its CUDA context must outlive the region.
//
// # Safety
// The memory and its CUDA context outlive the region.
RINGBELL_API
enum ringbell_result ringbell_region_register_gpu(const struct ringbell_device *device,
                                                  uint64_t pointer,
                                                  size_t length,
                                                  uint32_t access,
                                                  struct ringbell_region **region);

// Registers `length` bytes of any exporter's dma-buf, from `offset` on, with no use of CUDA.
// `address` stands for the first as a pointer does for host memory, and has the same place in a host
// page as `offset`: pass the device pointer, or `offset`. `fd` stays the caller's, and may be closed
// at once. No window can be bound to a dma-buf.
//
// # Safety
// `fd` stays open during the call.
RINGBELL_API
enum ringbell_result ringbell_region_register_dma_buf(const struct ringbell_device *device,
                                                      int fd,
                                                      uint64_t offset,
                                                      size_t length,
                                                      uint64_t address,
                                                      uint32_t access,
                                                      struct ringbell_region **region);

// Tells which GPU holds a region, and how it was registered. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_region_query_gpu(const struct ringbell_region *region,
                                               struct ringbell_gpu_region_info *info);

// Makes the data of every completion polled so far visible to the device that holds the region,
// running kernels included. Host memory needs nothing, and a dma-buf region has the NIC read it.
// Device memory from `ringbell_region_attach` is refused.
RINGBELL_API enum ringbell_result ringbell_region_flush(const struct ringbell_region *region);

// Tells, as a `RINGBELL_CPU_ROUTE_` value, how small copies reach the first bytes of a GPU or dma-buf
// region. It maps them, if that has not been tried yet.
RINGBELL_API
enum ringbell_result ringbell_region_cpu_route(const struct ringbell_region *region,
                                               uint32_t *route);

// Copies host bytes into a GPU or dma-buf region, and returns once they are there.
//
// For a GPU region it first waits for the default stream, like `cudaMemcpy`, so launch a kernel that
// waits for the bytes on a non-blocking one.
//
// # Safety
// `data` has `length` bytes.
RINGBELL_API
enum ringbell_result ringbell_region_copy_to_gpu(const struct ringbell_region *region,
                                                 size_t offset,
                                                 const void *data,
                                                 size_t length);

// Copies bytes of a GPU or dma-buf region to the host, after the same wait. Flush first for received
// data.
//
// # Safety
// `buffer` has room for `length` bytes.
RINGBELL_API
enum ringbell_result ringbell_region_copy_from_gpu(const struct ringbell_region *region,
                                                   size_t offset,
                                                   void *buffer,
                                                   size_t length);

// Allocates and registers `length` bytes of zeros, aligned to a page, with `RINGBELL_ACCESS_`
// rights and options. A remote right to write or to aim atomics brings the local one with it.
RINGBELL_API
enum ringbell_result ringbell_region_allocate(const struct ringbell_device *device,
                                              size_t length,
                                              uint32_t access,
                                              struct ringbell_region **region);

// Registers host memory that stays the caller's, and must outlive the region.
//
// # Safety
// `data` has `length` readable and writable bytes, which outlive the region.
RINGBELL_API
enum ringbell_result ringbell_region_register(const struct ringbell_device *device,
                                              void *data,
                                              size_t length,
                                              uint32_t access,
                                              struct ringbell_region **region);

// Registers the memory of a region from `ringbell_region_allocate` or `_allocate_gpu` with `device`
// too, with rights of its own. It is freed when the last of its regions is released, in any order.
// Memory of your own is refused: register that with each device.
//
// Each region has its own keys and address, for its own device's QPs and their peers. Nothing orders
// the work of two devices, and their atomics are not atomic with each other. A small message that
// came inside a CQE reaches the memory only when its own CQ is polled. `ringbell_region_flush` covers
// only the writes of its region's device.
RINGBELL_API
enum ringbell_result ringbell_region_share_with(const struct ringbell_region *region,
                                                const struct ringbell_device *device,
                                                uint32_t access,
                                                struct ringbell_region **shared);

// As `ringbell_region_release`, but if the device refuses to let go of the memory, this fails and
// the region stays. Use it before freeing memory of your own.
//
// # Safety
// Unless this fails, `region` is not used again.
RINGBELL_API enum ringbell_result ringbell_region_deregister(struct ringbell_region *region);

// Wraps host memory from `ibv_reg_mr`, given the access flags of that call. Release the region
// before deregistering it.
//
// For device memory, or an address other than the CPU's, use `ringbell_region_attach`.
//
// # Safety
// `mr` is of host memory, was registered with `access`, and outlives the region.
RINGBELL_API
enum ringbell_result ringbell_region_adopt(const struct ringbell_device *device,
                                           const struct ibv_mr *mr,
                                           uint32_t access,
                                           struct ringbell_region **region);

// The table to give `ringbell_region_attach`, or null for a null device. Release such regions
// before closing the device.
RINGBELL_API
const struct ringbell_region_table *ringbell_device_table(const struct ringbell_device *device);

// Creates a completion queue that holds at least `capacity` completions. Each QP reserves its send
// and receive depths in it. The flags are `RINGBELL_CQ_EVENTS`, and either `RINGBELL_CQ_TIMESTAMPS`
// or `RINGBELL_CQ_COMPRESSED`.
RINGBELL_API
enum ringbell_result ringbell_cq_create(const struct ringbell_device *device,
                                        uint32_t capacity,
                                        uint32_t flags,
                                        struct ringbell_cq **cq);

// Takes over polling a new completion queue that was made elsewhere, and must outlive the result
// and its QPs. The flags are `RINGBELL_CQ_UNCHECKED`, and `RINGBELL_CQ_COMPRESSED` if it was
// created with compression.
//
// Every QP that completes on it must be adopted too. Adopting cannot be undone: even if it fails,
// libmlx5 stops removing a QP's entries when that is reset or destroyed.
//
// # Safety
// `theirs` outlives the result and its QPs, and nothing else polls, arms or resizes it.
RINGBELL_API
enum ringbell_result ringbell_cq_adopt(const struct ringbell_device *device,
                                       struct ibv_cq *theirs,
                                       uint32_t flags,
                                       struct ringbell_cq **cq);

// Ends a queue from `ringbell_cq_create` or `ringbell_cq_adopt`. The verbs object of the second
// stays. Null is ignored.
//
// # Safety
// Unless this fails, `cq` is not used again.
RINGBELL_API enum ringbell_result ringbell_cq_destroy(struct ringbell_cq *cq);

// The descriptor to sleep on after `ringbell_cq_arm`, for a queue with `RINGBELL_CQ_EVENTS`. Wait
// on it by level or by edge, and never read it.
RINGBELL_API enum ringbell_result ringbell_cq_event_fd(struct ringbell_cq *cq, int *fd);

// Finishes closing the QPs that have been destroyed, which frees them and their reservations.
// `report` is as for `ringbell_sq_detach`.
//
// Nothing is written to their buffers: a message that came inside its CQE is `RINGBELL_UNDELIVERED`.
//
// A call that creates or adopts anything on the queue frees them too, even if the device then refuses
// it, and keeps their outcomes for this call. Polls still report those of a shared receive queue, and
// the oldest of the rest once 65,536 are waiting.
//
// # Safety
// `report` does not use `cq`.
RINGBELL_API
enum ringbell_result ringbell_cq_reap(struct ringbell_cq *cq,
                                      ringbell_report_fn report,
                                      void *context);

// The verbs object, for calls that ringbell does not wrap, or null if it has none. Do not poll,
// arm or resize it.
RINGBELL_API struct ibv_cq *ringbell_cq_verbs(struct ringbell_cq *cq);

// Creates a shared receive queue. 0 gives a `depth` of 128, and a `max_slices` of 1. `flags` is
// `RINGBELL_SRQ_SEVERAL_CQS` or 0.
RINGBELL_API
enum ringbell_result ringbell_srq_create(const struct ringbell_device *device,
                                         uint32_t depth,
                                         uint32_t max_slices,
                                         uint32_t flags,
                                         struct ringbell_rq **srq);

// Takes over posting to a new basic SRQ that was made elsewhere. It must outlive the result, and
// stay until each of its QPs has been reaped. They must all be adopted too.
//
// # Safety
// `theirs` outlives the result and its QPs, and nothing else posts to it.
RINGBELL_API
enum ringbell_result ringbell_srq_adopt(const struct ringbell_device *device,
                                        struct ibv_srq *theirs,
                                        uint32_t flags,
                                        struct ringbell_rq **srq);

// Ends a queue from `ringbell_srq_create` or `ringbell_srq_adopt`. The verbs object of the second
// stays. Null is ignored.
//
// # Safety
// Unless this fails, `srq` is not used again.
RINGBELL_API enum ringbell_result ringbell_srq_destroy(struct ringbell_rq *srq);

// The verbs object, for calls that ringbell does not wrap, or null if it has none. Do not post to
// it.
RINGBELL_API struct ibv_srq *ringbell_srq_verbs(const struct ringbell_rq *srq);

// Reserves a BlueFlame register for several QPs to share. A device gives only its first QPs one
// each. On a machine without BlueFlame the domain's QPs get what others do.
RINGBELL_API
enum ringbell_result ringbell_thread_domain_create(const struct ringbell_device *device,
                                                   struct ringbell_thread_domain **domain);

// As `ringbell_doorbell_set_one_thread`, for the domain's QPs and those to come. At first it is not
// set.
//
// # Safety
// While it is set only the calling thread uses the domain and its QPs' send queues, even after the
// domain is destroyed.
RINGBELL_API
enum ringbell_result ringbell_thread_domain_set_one_thread(const struct ringbell_thread_domain *domain,
                                                           bool one_thread);

// Ends the handle. Its QPs keep the register. Null is ignored.
//
// # Safety
// `domain` is not used again.
RINGBELL_API void ringbell_thread_domain_destroy(struct ringbell_thread_domain *domain);

// Creates a QP whose sends complete on `cq`. Receives can be posted at once, and so can a datagram
// QP's sends. Any other must first be connected.
//
// # Safety
// `options` and its `path` are each null, or as long as their `size` says. No other thread is
// using the queues that the call names.
RINGBELL_API
enum ringbell_result ringbell_qp_create(const struct ringbell_device *device,
                                        struct ringbell_cq *cq,
                                        const struct ringbell_qp_options *options,
                                        struct ringbell_qp **qp);

// Takes over posting to a new RC, UC or UD QP that was made elsewhere. Nothing else may post to it
// or reset it. Destroy the result and reap its completion queues before `ibv_destroy_qp`.
//
// A QP that has not reached RTS refuses requests until it is connected or refreshed. One made with
// `sq_sig_all` reports every request.
//
// # Safety
// `theirs` stays until it has been reaped, and nothing else posts to it or resets it. `adoption`
// is null, or is true and as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_qp_adopt(const struct ringbell_device *device,
                                       struct ibv_qp *theirs,
                                       struct ringbell_cq *cq,
                                       const struct ringbell_adoption *adoption,
                                       struct ringbell_qp **qp);

// Resets a QP, which stops its work at once, and ends its handles: drain it first to let that
// finish. `ringbell_cq_reap` then frees it. An adopted verbs object stays. Null is ignored.
//
// # Safety
// Neither `qp` nor its send and receive queues are used again.
RINGBELL_API void ringbell_qp_destroy(struct ringbell_qp *qp);

// A QP's send queue, or null for a null QP.
RINGBELL_API struct ringbell_sq *ringbell_qp_sq(const struct ringbell_qp *qp);

// A QP's own receive queue, or null if it has none.
RINGBELL_API struct ringbell_rq *ringbell_qp_rq(const struct ringbell_qp *qp);

// Fills in the default path. Set `path->size` first.
//
// # Safety
// `path` is as long as its `size` says.
RINGBELL_API enum ringbell_result ringbell_path_init(struct ringbell_path *path);

// What to tell the peer.
RINGBELL_API
enum ringbell_result ringbell_qp_address(struct ringbell_qp *qp,
                                         struct ringbell_address *address);

// Connects to `peer` on `path`, or on the default one if that is null. Send only once the peer has
// connected too. RC, UC and XRC.
//
// # Safety
// `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_qp_connect(struct ringbell_qp *qp,
                                         const struct ringbell_address *peer,
                                         const struct ringbell_path *path);

// Allows requests if the QP can send, as after rdma_cm has taken it to RTS, and otherwise refuses
// them. It says which.
RINGBELL_API enum ringbell_result ringbell_qp_refresh(struct ringbell_qp *qp, bool *ready);

// Ends a QP's connection, failed or not, and sets `*done` once the QP is as it was when created.
//
// The first call fails the QP, which flushes its requests. It is reset only once a poll has given
// each its outcome, so call this in a loop with the poll, and post nothing meanwhile. Then post
// receives, and connect: the QP has a new address, and the peer must start afresh too. It counts as a
// use of the QP's own receive queue.
RINGBELL_API
enum ringbell_result ringbell_qp_reset(struct ringbell_qp *qp,
                                       bool *done);

// Prepares to send datagrams to `peer` on `path`, which may be null. The result suits any datagram
// QP of the device, and refuses a datagram above the peer's MTU. UD.
//
// # Safety
// `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_qp_destination(struct ringbell_qp *qp,
                                             const struct ringbell_address *peer,
                                             const struct ringbell_path *path,
                                             struct ringbell_destination *destination);

// Prepares to answer a received datagram. `header` is the first 40 bytes of its buffer, and
// `queue_key` is the sender's. This can take several system calls, so keep the result. UD.
//
// # Safety
// `arrival` is from a poll, and `header` has `RINGBELL_DATAGRAM_HEADER` bytes.
RINGBELL_API
enum ringbell_result ringbell_qp_reply_destination(struct ringbell_qp *qp,
                                                   const struct ringbell_completion *arrival,
                                                   const void *header,
                                                   uint32_t queue_key,
                                                   struct ringbell_destination *destination);

// The verbs object, for calls that ringbell does not wrap, or null for a null QP. Do not post to
// it or reset it.
RINGBELL_API struct ibv_qp *ringbell_qp_verbs(struct ringbell_qp *qp);

// Listens on a host's address, or on every device's IPv4 addresses if `host` is null. Port 0 takes
// a free one. Accepted QPs get the timeout and retries of `path`, which may be null.
//
// # Safety
// `host` is null or terminated. `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_listener_bind(const char *host,
                                            uint16_t port,
                                            const struct ringbell_path *path,
                                            struct ringbell_listener **listener);

// The port that it listens on.
RINGBELL_API
enum ringbell_result ringbell_listener_port(const struct ringbell_listener *listener,
                                            uint16_t *port);

// A descriptor that is readable when a request may be waiting. Never read or close it.
RINGBELL_API
enum ringbell_result ringbell_listener_fd(const struct ringbell_listener *listener,
                                          int *fd);

// Gives the next request, or null if none comes in time. Accept or reject it. Destroying it
// rejects it too.
RINGBELL_API
enum ringbell_result ringbell_listener_wait_request(const struct ringbell_listener *listener,
                                                    int timeout_ms,
                                                    struct ringbell_connection **connection);

// Rejects the requests that it has not given out, and leaves the others alone. Null is ignored.
//
// # Safety
// `listener` is not used again.
RINGBELL_API void ringbell_listener_destroy(struct ringbell_listener *listener);

// Finds the device and the route to a server. The timeout does not cover looking up a host name.
//
// # Safety
// `host` is terminated.
RINGBELL_API
enum ringbell_result ringbell_connection_resolve(const char *host,
                                                 uint16_t port,
                                                 int timeout_ms,
                                                 struct ringbell_connection **connection);

// Starts looking for a route, and blocks only to look up a host name. `source` is null, or the
// local IP address to use in place of the routing table's. The QP gets the traffic class, timeout
// and retries of `path`, which may be null.
//
// # Safety
// `host` is terminated, and `source` null or terminated. `path` is null, or as long as its `size`
// says.
RINGBELL_API
enum ringbell_result ringbell_connection_start_resolve(const char *host,
                                                       uint16_t port,
                                                       const char *source,
                                                       const struct ringbell_path *path,
                                                       struct ringbell_connection **connection);

// Says whether the route is known. A failure ends the connection.
RINGBELL_API
enum ringbell_result ringbell_connection_wait_route(struct ringbell_connection *connection,
                                                    int timeout_ms,
                                                    bool *known);

// Describes a connection, at any stage. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_connection_query(const struct ringbell_connection *connection,
                                               struct ringbell_connection_info *info);

// Connects a new RC QP of the route's device to the server, which gets up to 56 bytes of private
// data, or 251 on iWARP. Post its receives first. On success both sides may send, but on iWARP the
// client must be first.
//
// A `RINGBELL_CM_` result ends the connection. Except on iWARP, the QP can be used again after
// `RINGBELL_CM_NO_LISTENER`, `_REJECTED` and `_TIMED_OUT`.
//
// # Safety
// `private_data` has `length` bytes, and may be null if that is 0.
RINGBELL_API
enum ringbell_result ringbell_connection_connect(struct ringbell_connection *connection,
                                                 struct ringbell_qp *qp,
                                                 const void *private_data,
                                                 size_t length,
                                                 int timeout_ms);

// Connects a new RC QP of the request's device to the client, which gets up to 196 bytes of private
// data, or 251 on iWARP. A `RINGBELL_CM_` result ends the connection, and may fail the QP.
//
// # Safety
// `private_data` has `length` bytes, and may be null if that is 0.
RINGBELL_API
enum ringbell_result ringbell_connection_accept(struct ringbell_connection *connection,
                                                struct ringbell_qp *qp,
                                                const void *private_data,
                                                size_t length,
                                                int timeout_ms);

// The first half of `ringbell_connection_connect`. Only Soft-iWARP blocks here, for TCP's own
// handshake.
//
// # Safety
// `private_data` has `length` bytes, and may be null if that is 0.
RINGBELL_API
enum ringbell_result ringbell_connection_start_connect(struct ringbell_connection *connection,
                                                       struct ringbell_qp *qp,
                                                       const void *private_data,
                                                       size_t length);

// The first half of `ringbell_connection_accept`.
//
// # Safety
// `private_data` has `length` bytes, and may be null if that is 0.
RINGBELL_API
enum ringbell_result ringbell_connection_start_accept(struct ringbell_connection *connection,
                                                      struct ringbell_qp *qp,
                                                      const void *private_data,
                                                      size_t length);

// The second half of both. Once it says so, the QP that it was started with takes requests.
RINGBELL_API
enum ringbell_result ringbell_connection_wait_established(struct ringbell_connection *connection,
                                                          struct ringbell_qp *qp,
                                                          int timeout_ms,
                                                          bool *established);

// Turns a request down. The client gets up to 148 bytes of private data, or 251 on iWARP.
//
// # Safety
// `private_data` has `length` bytes, and may be null if that is 0.
RINGBELL_API
enum ringbell_result ringbell_connection_reject(struct ringbell_connection *connection,
                                                const void *private_data,
                                                size_t length);

// Says whether the connection has ended: the peer has disconnected, exited or been killed, or the
// device has gone. If so this fails the QP, which flushes its requests. A host that loses power or
// its link says nothing.
RINGBELL_API
enum ringbell_result ringbell_connection_wait_closed(struct ringbell_connection *connection,
                                                     int timeout_ms,
                                                     bool *closed);

// Tells the peer, and fails the QP, which flushes its requests: drain it first to let those finish.
// Before the connection is established, this gives it up.
RINGBELL_API
enum ringbell_result ringbell_connection_disconnect(struct ringbell_connection *connection);

// Disconnects, and ends the handle. The QP may be destroyed before or after. Null is ignored.
//
// # Safety
// `connection` is not used again.
RINGBELL_API void ringbell_connection_destroy(struct ringbell_connection *connection);

// Makes a connector whose QPs complete on `cq`. Their receives complete on `receive_cq` and come
// from `srq`, and each of those may be null. The queues lose up to 64 unreserved completions, though
// none of the capacity that they were created with.
//
// # Safety
// No other thread is using the queues that the call names.
RINGBELL_API
enum ringbell_result ringbell_connector_create(struct ringbell_cq *cq,
                                               struct ringbell_cq *receive_cq,
                                               const struct ringbell_rq *srq,
                                               struct ringbell_connector **connector);

// As `ringbell_qp_create`, with the connector's queues. Leave `receive_cq` and `srq` of the options
// null.
//
// # Safety
// `options` and its `path` are each null, or as long as their `size` says.
RINGBELL_API
enum ringbell_result ringbell_connector_create_qp(const struct ringbell_device *device,
                                                  const struct ringbell_connector *connector,
                                                  const struct ringbell_qp_options *options,
                                                  struct ringbell_qp **qp);

// Frees the QPs that the poller has reaped, which gives their room back. Each create does it too.
RINGBELL_API
enum ringbell_result ringbell_connector_free_closed(const struct ringbell_connector *connector);

// Ends a connector. Its QPs stay. Null is ignored.
//
// # Safety
// `connector` is not used again.
RINGBELL_API void ringbell_connector_destroy(struct ringbell_connector *connector);

// Describes a QP. Its state takes a system call and a firmware command. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_qp_query(struct ringbell_qp *qp,
                                       struct ringbell_qp_info *info);

// Exchanges addresses over a blocking stream socket with a peer that does the same, and connects on
// `path`, which may be null. On return the peer is connected too, so it is safe to send. The socket
// stays open. If the peer fails late, the QP may be left connected: reset or destroy it. RC and UC.
//
// # Safety
// `socket` stays open during the call. `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_qp_connect_over(struct ringbell_qp *qp,
                                              int socket,
                                              const struct ringbell_path *path);

// As `ringbell_qp_connect_over`, on a socket that may or may not block. After `timeout_ms` in all it
// gives up with `RINGBELL_EXCHANGE_FAILED`.
//
// # Safety
// `socket` stays open during the call. `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_qp_connect_within(struct ringbell_qp *qp,
                                                int socket,
                                                const struct ringbell_path *path,
                                                uint32_t timeout_ms);

// Starts a handshake that will connect one QP on `path`, which may be null.
//
// # Safety
// `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_handshake_create(const struct ringbell_path *path,
                                               struct ringbell_handshake **handshake);

// Goes as far as a socket that does not block allows. `*events` is then `POLLIN` or `POLLOUT`, to
// wait for before the next step, or 0 once both QPs are connected.
//
// # Safety
// `socket` stays open during the call.
RINGBELL_API
enum ringbell_result ringbell_handshake_step(struct ringbell_handshake *handshake,
                                             struct ringbell_qp *qp,
                                             int socket,
                                             int16_t *events);

// Ends a handshake, finished or not. Null is ignored.
//
// # Safety
// `handshake` is not used again.
RINGBELL_API void ringbell_handshake_destroy(struct ringbell_handshake *handshake);

// Describes a region to a peer that calls `ringbell_remote_receive_over`, on a blocking stream
// socket.
//
// # Safety
// `socket` stays open during the call.
RINGBELL_API
enum ringbell_result ringbell_remote_send_over(const struct ringbell_remote_region *remote,
                                               int socket);

// Waits for the description that a peer gives to `ringbell_remote_send_over`.
//
// # Safety
// `socket` stays open during the call.
RINGBELL_API
enum ringbell_result ringbell_remote_receive_over(int socket,
                                                  struct ringbell_remote_region *remote);

// Takes the next asynchronous event, or gives `RINGBELL_EVENT_NONE`. It never waits, and closing an
// object loses none of its events. Set `event->size` first.
//
// On an adopted device, this call and the next make the library the only reader of the context's
// events from then on.
//
// # Safety
// `event` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_device_next_event(const struct ringbell_device *device,
                                                struct ringbell_event *event);

// A descriptor that is readable while an event is waiting. Wait on it by level or by edge, and
// never read or close it.
RINGBELL_API
enum ringbell_result ringbell_device_event_fd(const struct ringbell_device *device,
                                              int *fd);

// The number by which events name a queue from `ringbell_cq_create` or `ringbell_cq_adopt`.
RINGBELL_API enum ringbell_result ringbell_cq_id(struct ringbell_cq *cq, uint32_t *id);

// The number by which events name a shared receive queue that the library created or adopted.
RINGBELL_API enum ringbell_result ringbell_srq_id(const struct ringbell_rq *srq, uint32_t *id);

// Asks for one `RINGBELL_EVENT_SRQ_LIMIT_REACHED`, when fewer than `receives` are left. 0 withdraws
// the request.
RINGBELL_API
enum ringbell_result ringbell_srq_set_limit(const struct ringbell_rq *srq,
                                            uint32_t receives);

// Ends an object. Null is ignored.
//
// # Safety
// `object` is not used again.
RINGBELL_API void ringbell_object_destroy(struct ringbell_object *object);

// Allocates a memory window of `kind` 1 or 2, which lasts as long as `owner`.
RINGBELL_API
enum ringbell_result ringbell_window_create(const struct ringbell_device *device,
                                            uint32_t kind,
                                            struct ringbell_window *window,
                                            struct ringbell_object **owner);

// The clock of a queue with `RINGBELL_CQ_TIMESTAMPS`. It makes no system call. Get it again at least
// once a second.
RINGBELL_API
enum ringbell_result ringbell_cq_clock(struct ringbell_cq *cq,
                                       struct ringbell_clock *clock);

// Creates a DC target that takes its receives from `srq` and completes them on `cq`. Initiators
// need `address` and `access_key`.
RINGBELL_API
enum ringbell_result ringbell_dc_target_create(const struct ringbell_device *device,
                                               const struct ringbell_rq *srq,
                                               struct ringbell_cq *cq,
                                               uint64_t access_key,
                                               struct ringbell_address *address,
                                               struct ringbell_object **target);

// As `ringbell_dc_target_create`, with a path or an MTU.
//
// # Safety
// `options` and its `path` are each null, or as long as their `size` says.
RINGBELL_API
enum ringbell_result ringbell_dc_target_create_with(const struct ringbell_device *device,
                                                    const struct ringbell_rq *srq,
                                                    struct ringbell_cq *cq,
                                                    uint64_t access_key,
                                                    const struct ringbell_dc_target_options *options,
                                                    struct ringbell_address *address,
                                                    struct ringbell_object **target);

// Prepares to send to a DC target on `path`, which may be null. The result suits any DC initiator
// of the device that was created like this one.
//
// `path` chooses the `traffic_class` and `hop_limit`. Its other settings are those of
// `ringbell_qp_options::path`, and are refused unless they are the same or the default.
//
// # Safety
// `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_qp_dc_destination(struct ringbell_qp *qp,
                                                const struct ringbell_address *target,
                                                uint64_t access_key,
                                                const struct ringbell_path *path,
                                                struct ringbell_destination *destination);

// Opens an XRC domain. Processes whose `fd` is of the same file share one; -1 gives a private one.
//
// # Safety
// `fd` is -1, or stays open during the call.
RINGBELL_API
enum ringbell_result ringbell_xrc_domain_open(const struct ringbell_device *device,
                                              int fd,
                                              struct ringbell_object **domain);

// As `ringbell_srq_create`, for a queue of an XRC domain that completes on `cq`. Senders give
// `number` to `ringbell_destination_init_xrc`. Once it is destroyed, their messages fail.
RINGBELL_API
enum ringbell_result ringbell_xrc_srq_create(const struct ringbell_object *domain,
                                             struct ringbell_cq *cq,
                                             uint32_t depth,
                                             uint32_t max_slices,
                                             uint32_t *number,
                                             struct ringbell_rq **srq);

// Makes the receiving end for the XRC QP at `sender`, which then gives `address` to
// `ringbell_qp_connect`. `path` may be null.
//
// # Safety
// `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_xrc_accept(const struct ringbell_object *domain,
                                         const struct ringbell_address *sender,
                                         const struct ringbell_path *path,
                                         struct ringbell_address *address,
                                         struct ringbell_object **target);

// Starts to receive frames into `region`, which holds `buffers * strides * stride_bytes` bytes. It
// needs `CAP_NET_RAW`. Destroy the queue before releasing the region.
//
// # Safety
// `options` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_frame_queue_create(const struct ringbell_device *device,
                                                 const struct ringbell_region *region,
                                                 const struct ringbell_frame_options *options,
                                                 struct ringbell_frame_queue **queue);

// As `ringbell_cq_clock`, for a queue from `ringbell_frame_queue_create`.
RINGBELL_API
enum ringbell_result ringbell_frame_queue_clock(struct ringbell_frame_queue *queue,
                                                struct ringbell_clock *clock);

// Ends a queue from `ringbell_frame_queue_create`. Null is ignored.
//
// # Safety
// `queue` is not used again.
RINGBELL_API enum ringbell_result ringbell_frame_queue_destroy(struct ringbell_frame_queue *queue);

// Creates a QP for the kernels of a GPU's primary context, with a completion queue of its own. It
// needs the direct datapath.
//
// # Safety
// `options` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_kernel_qp_create(const struct ringbell_device *device,
                                               uint32_t gpu,
                                               const struct ringbell_kernel_options *options,
                                               struct ringbell_kernel_qp **qp);

// What to tell the peer.
RINGBELL_API
enum ringbell_result ringbell_kernel_qp_address(const struct ringbell_kernel_qp *qp,
                                                struct ringbell_address *address);

// As `ringbell_qp_connect`.
//
// # Safety
// `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_kernel_qp_connect(struct ringbell_kernel_qp *qp,
                                                const struct ringbell_address *peer,
                                                const struct ringbell_path *path);

// As `ringbell_qp_connect_over`, which the peer may use too.
//
// # Safety
// `socket` stays open during the call. `path` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_kernel_qp_connect_over(struct ringbell_kernel_qp *qp,
                                                     int socket,
                                                     const struct ringbell_path *path);

// Gives what to pass to kernels, once the QP is connected. Any number of them may use copies at
// once, but none may be launched after the QP has been closed or destroyed.
RINGBELL_API
enum ringbell_result ringbell_kernel_qp_handle(const struct ringbell_kernel_qp *qp,
                                               struct ringbell_kernel_handle *handle);

// Gives a region as kernels take it. They may name any region in requests, and get a pointer to one
// from `ringbell_region_allocate_gpu` or `_register_gpu`.
RINGBELL_API
enum ringbell_result ringbell_region_for_kernel(const struct ringbell_region *region,
                                                struct ringbell_kernel_region *view);

// Tells who rings the doorbell, and why. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_kernel_qp_query(const struct ringbell_kernel_qp *qp,
                                              struct ringbell_kernel_qp_info *info);

// Returns what has ended the QP, if anything has: the `RINGBELL_FAILED_` result of the request that
// failed first, or else `RINGBELL_KERNEL_TIMED_OUT` or `RINGBELL_KERNEL_STOPPED`.
// `ringbell_last_error` then has the details. It may be called while kernels run.
RINGBELL_API enum ringbell_result ringbell_kernel_qp_status(const struct ringbell_kernel_qp *qp);

// Ends the QP: every post, and every wait that is not over, returns `ringbell::stopped`. It waits
// for no kernel. The NIC goes on with what it has been rung for, until the QP is destroyed.
RINGBELL_API enum ringbell_result ringbell_kernel_qp_stop(const struct ringbell_kernel_qp *qp);

// Waits for every kernel of the context, and for the NIC to finish all that they posted. Then it
// destroys the QP, whatever it returns. `RINGBELL_OK` means that all that was posted succeeded.
//
// # Safety
// The QP is not used again.
RINGBELL_API enum ringbell_result ringbell_kernel_qp_close(struct ringbell_kernel_qp *qp);

// Stops the QP, waits for every kernel of the context, and destroys it. The requests that are left
// are abandoned. Null does nothing.
//
// # Safety
// The QP is not used again.
RINGBELL_API void ringbell_kernel_qp_destroy(struct ringbell_kernel_qp *qp);

// Opens the EFA that `options` names, or the first, through libefa, which is loaded now.
//
// # Safety
// `options` is as for `ringbell_device_open`.
RINGBELL_API
enum ringbell_result ringbell_efa_open(const struct ringbell_device_options *options,
                                       struct ringbell_efa **efa);

// The EFA that an open or adopted device is. They share their regions.
RINGBELL_API
enum ringbell_result ringbell_efa_of(const struct ringbell_device *device,
                                     struct ringbell_efa **efa);

// Ends the handle. What was made from it keeps the device open. Null is ignored.
//
// # Safety
// `efa`, and what `ringbell_efa_device` gave, are not used again.
RINGBELL_API void ringbell_efa_close(struct ringbell_efa *efa);

// The same device, for the calls that register memory. Do not close it. Null gives null.
RINGBELL_API const struct ringbell_device *ringbell_efa_device(const struct ringbell_efa *efa);

// Fills in an EFA's datapath and limits. Set `info->size` first.
//
// # Safety
// `info` is as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_efa_query(const struct ringbell_efa *efa,
                                        struct ringbell_efa_info *info);

// Makes the destination of the QP that gave `address` by `ringbell_srd_address`. For READ and WRITE,
// the peer must have made a destination on this EFA too.
//
// # Safety
// `address` has `RINGBELL_SRD_ADDRESS_BYTES`.
RINGBELL_API
enum ringbell_result ringbell_srd_destination_create(const struct ringbell_efa *efa,
                                                     const void *address,
                                                     struct ringbell_srd_destination **destination);

// Ends the handle. Requests that were posted to it still arrive. Null is ignored.
//
// # Safety
// `destination` is not used again.
RINGBELL_API void ringbell_srd_destination_destroy(struct ringbell_srd_destination *destination);

// Whether the message of `completion` came from that QP. Null gives false.
//
// # Safety
// `completion` is null, or is one that a poll has filled in.
RINGBELL_API
bool ringbell_srd_destination_sent(const struct ringbell_srd_destination *destination,
                                   const struct ringbell_completion *completion);

// Destroys the address handles of the devices that no destination names any more, and returns how
// many. First poll every request to them: one that has not run could go to a later peer.
RINGBELL_API size_t ringbell_efa_release_peers(const struct ringbell_efa *efa);

// The name and usual cause of the `fault.vendor_syndrome` of a request that an EFA has failed. It
// says more than the result does. Never null, never freed.
RINGBELL_API const char *ringbell_efa_cause(uint8_t status);

// Creates a completion queue that holds at least `capacity` completions. Each QP reserves its send
// and receive depths in it. `flags` is `RINGBELL_CQ_EVENTS` or 0.
RINGBELL_API
enum ringbell_result ringbell_srd_cq_create(const struct ringbell_efa *efa,
                                            uint32_t capacity,
                                            uint32_t flags,
                                            struct ringbell_srd_cq **cq);

// Ends the handle. Its QPs keep the queue alive. Null is ignored.
//
// # Safety
// `cq` is not used again.
RINGBELL_API void ringbell_srd_cq_destroy(struct ringbell_srd_cq *cq);

// As `ringbell_poll`, but each completion ends one request and says nothing of any other. A peer's
// refusal leaves the QP working. `ringbell_efa_cause` explains a failure. There are no timestamps.
//
// # Safety
// `completions` has room for `max`.
RINGBELL_API
int ringbell_srd_poll(struct ringbell_srd_cq *cq,
                      struct ringbell_completion *completions,
                      int max);

// Asks for the descriptor of a queue with `RINGBELL_CQ_EVENTS` to become readable at the next
// completion. If `*may_sleep` is false, completions are waiting. It reads all earlier events itself.
RINGBELL_API
enum ringbell_result ringbell_srd_cq_arm(struct ringbell_srd_cq *cq,
                                         bool *may_sleep);

// The descriptor to sleep on after `ringbell_srd_cq_arm`. Never read or close it.
RINGBELL_API enum ringbell_result ringbell_srd_cq_event_fd(struct ringbell_srd_cq *cq, int *fd);

// Frees the QPs that have been destroyed. `report` gets their completions that have not been polled,
// and `RINGBELL_FAILED_ABANDONED` for each request that is left.
//
// # Safety
// `report` does not use the queue.
RINGBELL_API
enum ringbell_result ringbell_srd_cq_reap(struct ringbell_srd_cq *cq,
                                          ringbell_report_fn report,
                                          void *context);

// Creates an SRD QP, which can send and receive at once. It is destroyed when both halves are.
//
// # Safety
// `options` is null, or as long as its `size` says.
RINGBELL_API
enum ringbell_result ringbell_srd_create(const struct ringbell_efa *efa,
                                         struct ringbell_srd_cq *cq,
                                         const struct ringbell_srd_options *options,
                                         struct ringbell_srd_sq **sq,
                                         struct ringbell_srd_rq **rq);

// Ends the handles. Either may be null. Once both halves have gone, `ringbell_srd_cq_reap` ends the
// requests that were left.
//
// # Safety
// Neither is used again.
RINGBELL_API void ringbell_srd_destroy(struct ringbell_srd_sq *sq, struct ringbell_srd_rq *rq);

// Writes what a peer gives to `ringbell_srd_destination_create`.
//
// # Safety
// `address` has room for `RINGBELL_SRD_ADDRESS_BYTES`.
RINGBELL_API
enum ringbell_result ringbell_srd_address(const struct ringbell_srd_sq *sq,
                                          void *address);

// Exchanges addresses over a blocking stream socket with a peer that does the same, and makes its
// destination. On return the peer has one for this QP too, so it is safe to READ and WRITE.
//
// # Safety
// `socket` stays open during the call.
RINGBELL_API
enum ringbell_result ringbell_srd_connect_over(const struct ringbell_srd_sq *sq,
                                               int socket,
                                               struct ringbell_srd_destination **destination);

// A SEND of one packet, which fills one of the peer's receives from its first byte.
//
// The `flags` of an SRD request may have `RINGBELL_MORE`, and but for a READ
// `RINGBELL_IMMEDIATE(value)`. Every request has a completion, with or without `RINGBELL_SIGNAL`.
RINGBELL_API
enum ringbell_result ringbell_srd_send(struct ringbell_srd_sq *sq,
                                       const struct ringbell_slice *data,
                                       const struct ringbell_srd_destination *to,
                                       uint64_t id,
                                       uint64_t flags);

// A SEND of `count` slices, end to end.
//
// # Safety
// `list` has `count` slices.
RINGBELL_API
enum ringbell_result ringbell_srd_send_list(struct ringbell_srd_sq *sq,
                                            const struct ringbell_slice *list,
                                            size_t count,
                                            const struct ringbell_srd_destination *to,
                                            uint64_t id,
                                            uint64_t flags);

// A SEND of bytes that are copied before the call returns, and need no region.
//
// # Safety
// `data` has `length` bytes.
RINGBELL_API
enum ringbell_result ringbell_srd_send_inline(struct ringbell_srd_sq *sq,
                                              const void *data,
                                              size_t length,
                                              const struct ringbell_srd_destination *to,
                                              uint64_t id,
                                              uint64_t flags);

// A WRITE into the peer's memory. Its immediate says that these bytes have landed, and nothing of any
// other request's. That takes a receive, unless both QPs have `unsolicited_writes`.
RINGBELL_API
enum ringbell_result ringbell_srd_write(struct ringbell_srd_sq *sq,
                                        const struct ringbell_slice *data,
                                        const struct ringbell_srd_destination *to,
                                        const struct ringbell_remote_address *at,
                                        uint64_t id,
                                        uint64_t flags);

// A WRITE of bytes that are copied before the call returns. It needs `RINGBELL_SRD_INLINE_WRITES`.
//
// # Safety
// `data` has `length` bytes.
RINGBELL_API
enum ringbell_result ringbell_srd_write_inline(struct ringbell_srd_sq *sq,
                                               const void *data,
                                               size_t length,
                                               const struct ringbell_srd_destination *to,
                                               const struct ringbell_remote_address *at,
                                               uint64_t id,
                                               uint64_t flags);

// A READ of the peer's memory that fills `buffer`.
RINGBELL_API
enum ringbell_result ringbell_srd_read(struct ringbell_srd_sq *sq,
                                       const struct ringbell_slice *buffer,
                                       const struct ringbell_srd_destination *from,
                                       const struct ringbell_remote_address *at,
                                       uint64_t id,
                                       uint64_t flags);

// Tells the device about the requests that were posted with `RINGBELL_MORE`.
RINGBELL_API enum ringbell_result ringbell_srd_ring(struct ringbell_srd_sq *sq);

// A receive, which any peer's next message may fill. It needs a buffer, even for the immediate of a
// WRITE. `flags` is `RINGBELL_MORE` or 0.
RINGBELL_API
enum ringbell_result ringbell_srd_receive(struct ringbell_srd_rq *rq,
                                          const struct ringbell_slice *buffer,
                                          uint64_t id,
                                          uint64_t flags);

// A receive into `count` slices, end to end.
//
// # Safety
// `list` has `count` slices.
RINGBELL_API
enum ringbell_result ringbell_srd_receive_list(struct ringbell_srd_rq *rq,
                                               const struct ringbell_slice *list,
                                               size_t count,
                                               uint64_t id,
                                               uint64_t flags);

// Tells the device about the receives that were posted with `RINGBELL_MORE`.
RINGBELL_API enum ringbell_result ringbell_srd_ring_receives(struct ringbell_srd_rq *rq);

// As `ringbell_pages_init`. But page `i`, whose id is `first_id + i`, has a completion of its own,
// and the last page's says nothing of the rest.
//
// # Safety
// Both lists have `count` indices. They and the local region outlive the transfer.
RINGBELL_API
enum ringbell_result ringbell_srd_pages_init(const struct ringbell_region *local,
                                             const struct ringbell_page_list *local_pages,
                                             const struct ringbell_remote_region *remote,
                                             const struct ringbell_page_list *remote_pages,
                                             size_t count,
                                             uint32_t page_length,
                                             uint64_t first_id,
                                             struct ringbell_srd_pages *pages);

// Posts a WRITE for as many of the unposted pages as fit. It fails only if it took none. To resume,
// poll and call it again.
//
// With `RINGBELL_IMMEDIATE(value)` EVERY page carries the value, and the peer knows that all have
// landed by counting them.
RINGBELL_API
enum ringbell_result ringbell_srd_write_pages(struct ringbell_srd_sq *sq,
                                              struct ringbell_srd_pages *pages,
                                              const struct ringbell_srd_destination *to,
                                              uint64_t flags);

// As `ringbell_srd_write_pages`, with READs into the local pages.
RINGBELL_API
enum ringbell_result ringbell_srd_read_pages(struct ringbell_srd_sq *sq,
                                             struct ringbell_srd_pages *pages,
                                             const struct ringbell_srd_destination *from,
                                             uint64_t flags);

// Counts a completion if it is one of these pages', and says whether it was. No other READ or WRITE
// whose completion comes here may have one of their ids. Null gives false.
//
// # Safety
// `completion` is null, or is one that a poll has filled in.
RINGBELL_API
bool ringbell_srd_pages_count(struct ringbell_srd_pages *pages,
                              const struct ringbell_completion *completion);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RINGBELL_H */

#include "ringbell_inline.h"
