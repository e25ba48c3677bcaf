//! Attaching send queues and their doorbells, and all that is done to them apart from posting.

use core::borrow::Borrow;
use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::num::NonZeroU32;
use core::ptr::NonNull;

use super::boundary::{
    Growable, Refusal, call, known_flags, non_null, read_sized, set_up, write_sized,
};
use super::cq::ringbell_cq;
use super::cursor::SendCursors;
use super::poll::{reporter, ringbell_report_fn};
use super::result::ringbell_result::{self, *};
use super::storage;
use crate::arch::simd::Simd;
use crate::queue::doorbell::Doorbell;
use crate::queue::send::credits::Signalling;
use crate::queue::send::queue::SendQueue;
use crate::queue::send::ring::{AtomicOrder, SendRing};
use crate::queue::transport::{RC, Transport, UC, UD};
use crate::untyped::c_queue::CQueue;

/// Reliable connection: every operation. The transports have the values of `ibv_qp_type`.
pub const RINGBELL_RC: u32 = 2;
/// Unreliable connection: SEND and WRITE.
pub const RINGBELL_UC: u32 = 3;
/// Unreliable datagram: SEND of one MTU at most, to any destination.
pub const RINGBELL_UD: u32 = 4;

/// Raw Ethernet, for `ringbell_send_frame`. Like the next two, it only sends, and the freestanding
/// library lacks it.
#[cfg_attr(not(feature = "capi-all"), allow(dead_code))]
pub const RINGBELL_ETHERNET: u32 = 8;
/// The sending end of an extended reliable connection: the operations of RC, by `ringbell_post`.
pub const RINGBELL_XRC: u32 = 9;
/// A dynamically connected initiator: the operations of RC to any target, by `ringbell_post`.
pub const RINGBELL_DC: u32 = 255;

#[inline(always)]
pub(super) fn connected(transport: u32) -> bool {
    transport <= RINGBELL_UC
}

/// The queue refuses atomics.
pub const RINGBELL_ATOMICS_NONE: u32 = 0;
/// Atomics give the old value in the CPU's byte order, as under `IBV_ATOMIC_HCA`.
pub const RINGBELL_ATOMICS_HOST_ORDER: u32 = 1;
/// Atomics give the old value big-endian.
pub const RINGBELL_ATOMICS_BIG_ENDIAN: u32 = 2;

/// A flag of a send ring: the NIC may put the results of READs and atomics in their CQEs, as it
/// does under `sq_sig_all`. ringbell then signals each of them, or the result would be lost.
pub const RINGBELL_SQ_RESULTS_IN_CQE: u32 = 1;
/// A flag of a send ring: bulk calls use no vector instructions. They write the same bytes.
pub const RINGBELL_SQ_NO_SIMD: u32 = 2;
/// A flag of a send ring: the device has memory windows. Binding them also takes 4 blocks or more.
pub const RINGBELL_SQ_WINDOWS: u32 = 4;

/// The default signalling: about one request in each half ring is signalled so that space comes
/// back, and is not reported unless it fails.
pub const RINGBELL_SIGNALLING_KEEP_ALIVE: u32 = 0;
/// Only the caller signals. A ring that is filled without a signal cannot even drain.
pub const RINGBELL_SIGNALLING_MANUAL: u32 = 0xffff_ffff;

/// A doorbell register. It and all the send queues that ring it belong to one thread at a time.
pub struct ringbell_doorbell(pub(super) Doorbell);

/// The posting side of a QP's send ring. One thread may post while another polls.
// In this form cbindgen does not see it, and the type stays opaque.
#[cfg_attr(true, repr(C))]
pub struct ringbell_sq {
    pub(super) cursors: SendCursors,
    pub(super) sender: CQueue,
    pub(super) transport: u32,
    queue: NonNull<dyn AnyQueue>,
    /// `queue` again, if it is in the caller's storage and not part of a QP.
    attached: Option<NonNull<Untyped>>,
}

type Untyped = SendQueue<'static, RC, &'static Doorbell>;

/// What a send queue of any type can do away from the fast path.
trait AnyQueue {
    fn drain(&mut self) -> bool;
    fn set_signalling(&mut self, signalling: Signalling);
    fn set_ready(&mut self, ready: bool);
    fn describe(&self, transport: u32, max_blocks: u32) -> ringbell_sq_info;
}

impl<T: Transport, D: Borrow<Doorbell>> AnyQueue for SendQueue<'_, T, D> {
    fn drain(&mut self) -> bool {
        self.drain()
    }

    fn set_signalling(&mut self, signalling: Signalling) {
        self.set_signalling(signalling);
    }

    fn set_ready(&mut self, ready: bool) {
        self.set_ready(ready);
    }

    fn describe(&self, transport: u32, max_blocks: u32) -> ringbell_sq_info {
        ringbell_sq_info {
            size: 0,
            qp_number: self.qp_number(),
            transport,
            depth: self.depth(),
            outstanding: self.outstanding(),
            max_slices: self.max_slices(),
            max_inline: self.max_inline(),
            max_blocks,
            atomics: match self.atomics() {
                None => RINGBELL_ATOMICS_NONE,
                Some(AtomicOrder::Host) => RINGBELL_ATOMICS_HOST_ORDER,
                Some(AtomicOrder::BigEndian) => RINGBELL_ATOMICS_BIG_ENDIAN,
            },
            blueflame: self.doorbell().has_blueflame().into(),
            simd: (self.simd() != Simd::Portable).into(),
        }
    }
}

impl ringbell_sq {
    /// # Safety
    /// `queue` is of that transport, stays where it is, and is posted to only through the result.
    pub(super) unsafe fn new<T: Transport, D: Borrow<Doorbell> + 'static>(
        queue: NonNull<SendQueue<'static, T, D>>,
        transport: u32,
    ) -> Self {
        // SAFETY: the queue stays in place while this handle lives, and only this handle borrows it.
        let (atomics, sender) = unsafe { (queue.as_ref().atomics(), CQueue::new(queue)) };
        Self {
            cursors: SendCursors::new(sender.poster, transport, atomics.is_some()),
            sender,
            transport,
            queue,
            attached: None,
        }
    }

    fn queue(&mut self) -> &mut dyn AnyQueue {
        // SAFETY: the queue lives as long as its handle, and the sender is not at work.
        unsafe { self.queue.as_mut() }
    }

    fn attached(&self) -> Result<NonNull<Untyped>, Refusal> {
        let text = "this call needs a queue from ringbell_sq_attach, not that of a ringbell_qp";
        (self.attached).ok_or_else(|| Refusal::new(RINGBELL_MISMATCH, &text))
    }
}

/// What lies in the caller's storage.
struct Attached {
    handle: MaybeUninit<ringbell_sq>,
    queue: Untyped,
}

/// A QP's send ring, in plain addresses and sizes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_send_ring {
    /// `sizeof` this struct.
    pub size: usize,
    /// The ring (`mlx5dv_qp::sq.buf`), aligned to 64 bytes.
    pub buffer: *mut c_void,
    /// The send word of the doorbell record (`&dbrec[1]`).
    pub record: *mut u32,
    /// The QP's number.
    pub qp_number: u32,
    /// `RINGBELL_RC` or another transport.
    pub transport: u32,
    /// Its size in 64-byte blocks (`sq.wqe_cnt`): a power of two, at most 32768.
    pub blocks: u32,
    /// The most requests outstanding at once (`max_send_wr`), from 1 to `blocks`.
    pub depth: u32,
    /// The most slices in one request (`max_send_sge`), at least 1.
    pub max_slices: u32,
    /// The most inline bytes in one request (`max_inline_data`).
    pub max_inline: u32,
    /// The port's MTU in bytes. Only UD needs it, and Ethernet, where it is the longest frame.
    pub mtu: u32,
    /// A `RINGBELL_ATOMICS_` value.
    pub atomics: u32,
    /// The index of the next block that the NIC expects: 0 on a new QP.
    pub first_index: u32,
    /// `RINGBELL_SQ_` flags.
    pub flags: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_send_ring {
    const FIRST_SIZE: usize = 64;
}

/// A send queue's limits and state.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_sq_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// The QP's number.
    pub qp_number: u32,
    /// `RINGBELL_RC` or another transport.
    pub transport: u32,
    /// The most requests outstanding at once.
    pub depth: u32,
    /// Requests that have been posted and not yet retired by a poll.
    pub outstanding: u32,
    /// The most slices in one request.
    pub max_slices: u32,
    /// The most inline bytes in one request.
    pub max_inline: u32,
    /// The most blocks that `ringbell_reserve` gives.
    pub max_blocks: u32,
    /// A `RINGBELL_ATOMICS_` value.
    pub atomics: u32,
    /// 1 if lone requests go by BlueFlame.
    pub blueflame: u32,
    /// 1 if bulk calls use vector instructions.
    pub simd: u32,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for ringbell_sq_info {
    const FIRST_SIZE: usize = 48;
}

/// The storage for one doorbell.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_doorbell_storage_size() -> usize {
    storage::size_for::<ringbell_doorbell>(0)
}

/// Wraps a doorbell register (`mlx5dv_qp::bf.reg`), for one send queue or for several to share.
///
/// With the size of its BlueFlame halves (`bf.size`), lone requests are copied to it whole, and
/// nothing else may write it: a thread domain's register can be had that way. With 0 it is rung by
/// 8-byte stores, and other doorbells may do the same from any thread, but none may use BlueFlame.
/// Each such store takes a spin lock, since the register may be write-combining.
///
/// # Safety
/// The register stays mapped while the handle lives, and nothing else copies a request to it by
/// BlueFlame. `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_doorbell_attach(
    address: *mut c_void,
    blueflame_bytes: usize,
    storage: *mut c_void,
    storage_size: usize,
    doorbell: Option<&mut MaybeUninit<*mut ringbell_doorbell>>,
) -> ringbell_result {
    set_up(|| {
        let doorbell = non_null(doorbell)?;
        // SAFETY: the caller gives up the storage, and vouches for the register.
        let ((place, _), register) = unsafe {
            let storage = storage::split(storage, storage_size)?;
            (
                storage,
                match blueflame_bytes {
                    0 => Doorbell::plain(address.cast())?,
                    half_bytes => Doorbell::blueflame(address.cast(), half_bytes)?,
                },
            )
        };
        doorbell.write(place.write(ringbell_doorbell(register)));
        Ok(())
    })
}

/// Says whether only the calling thread rings from now on. If so no fence follows a BlueFlame copy,
/// as under UCX's `UCS_THREAD_MODE_SINGLE`. At first it is not set.
///
/// # Safety
/// While it is set no other thread rings the register, not even under a lock. The thread that set
/// it is the one to clear it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_doorbell_set_one_thread(
    doorbell: Option<&ringbell_doorbell>,
    one_thread: bool,
) -> ringbell_result {
    // SAFETY: the caller keeps other threads from the register.
    call(|| non_null(doorbell).map(|doorbell| unsafe { doorbell.0.set_one_thread(one_thread) }))
}

/// The storage for a send ring of this many blocks.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_sq_storage_size(blocks: u32) -> usize {
    storage::size_for::<Attached>(SendRing::lines(blocks))
}

/// Takes over the send ring of a new QP whose sends complete on `cq`. Nothing else may post to it.
///
/// `doorbell` is a register of the QP's UAR page. Post only once the QP is in RTS.
///
/// # Safety
/// `ring` is true, its memory outlives the handle, and nothing else posts to it. The doorbell is a
/// register of the QP's UAR page. `storage` has `storage_size` bytes, which nothing else uses while
/// the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_sq_attach(
    cq: Option<&mut ringbell_cq>,
    ring: *const ringbell_send_ring,
    doorbell: Option<&'static ringbell_doorbell>,
    storage: *mut c_void,
    storage_size: usize,
    sq: Option<&mut MaybeUninit<*mut ringbell_sq>>,
) -> ringbell_result {
    set_up(|| {
        let (cq, doorbell, sq) = (
            non_null(cq)?.attached()?,
            &non_null(doorbell)?.0,
            non_null(sq)?,
        );
        // SAFETY: the description is null or as long as its `size` says, and the storage is ours from
        // now on.
        let (given, (place, lines)) =
            unsafe { (read_sized(ring)?, storage::split(storage, storage_size)?) };
        let has = known_flags(
            given.flags,
            RINGBELL_SQ_RESULTS_IN_CQE | RINGBELL_SQ_NO_SIMD | RINGBELL_SQ_WINDOWS,
        )?;
        let ring = SendRing {
            qp_number: given.qp_number,
            buffer: given.buffer.cast(),
            blocks: given.blocks,
            record: given.record,
            depth: given.depth,
            max_slices: given.max_slices,
            max_inline: given.max_inline,
            mtu: given.mtu,
            atomics: match given.atomics {
                RINGBELL_ATOMICS_NONE => None,
                RINGBELL_ATOMICS_HOST_ORDER => Some(AtomicOrder::Host),
                RINGBELL_ATOMICS_BIG_ENDIAN => Some(AtomicOrder::BigEndian),
                _ => return Err(RINGBELL_BAD_ARGUMENT.into()),
            },
            results_in_cqe: has(RINGBELL_SQ_RESULTS_IN_CQE),
            windows: has(RINGBELL_SQ_WINDOWS),
            first_index: given.first_index,
            ..Default::default()
        };
        // SAFETY: the header requires a true ring of that transport, a register of its UAR page, and
        // that nothing else posts to it.
        let mut queue = unsafe {
            match given.transport {
                RINGBELL_RC => cq.attach_send::<RC, _>(&ring, doorbell, lines)?,
                RINGBELL_UC => (cq.attach_send::<UC, _>(&ring, doorbell, lines)?).into_untyped(),
                RINGBELL_UD => (cq.attach_send::<UD, _>(&ring, doorbell, lines)?).into_untyped(),
                #[cfg(feature = "capi-all")]
                RINGBELL_ETHERNET => (cq
                    .attach_send::<crate::ext::ethernet::Ethernet, _>(&ring, doorbell, lines)?)
                .into_untyped(),
                #[cfg(feature = "capi-all")]
                RINGBELL_XRC => (cq
                    .attach_send::<crate::ext::xrc::XRC, _>(&ring, doorbell, lines)?)
                .into_untyped(),
                #[cfg(feature = "capi-all")]
                RINGBELL_DC => (cq.attach_send::<crate::ext::dc::DC, _>(&ring, doorbell, lines)?)
                    .into_untyped(),
                _ => return Err(RINGBELL_BAD_ARGUMENT.into()),
            }
        };
        if has(RINGBELL_SQ_NO_SIMD) {
            let _always_there = queue.set_simd(crate::arch::simd::Simd::Portable);
        }
        let handle = MaybeUninit::uninit();
        let Attached { handle, queue } = place.write(Attached { handle, queue });
        let queue = NonNull::from(queue);
        sq.write(handle.write(ringbell_sq {
            attached: Some(queue),
            // SAFETY: the queue stays in the storage, beside its only handle.
            ..unsafe { ringbell_sq::new(queue, given.transport) }
        }));
        Ok(())
    })
}

/// Parts with a send queue, which frees its storage. Move the QP to RESET first, and destroy it
/// afterwards.
///
/// `report` gets the queue's completions that have not been polled, and then
/// `RINGBELL_FAILED_ABANDONED` for each request that is left.
///
/// # Safety
/// `sq` is not used again. `report` uses neither queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_sq_detach(
    cq: Option<&mut ringbell_cq>,
    sq: Option<&mut ringbell_sq>,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: the caller gives up the handle. A queue needs no drop, so if it is refused the
        // one in the storage is still good.
        let queue = unsafe { non_null(sq)?.attached()?.read() };
        let detached = non_null(cq)?
            .core()
            .detach_send(queue, reporter(report, context));
        Ok(detached.map(|_| ()).map_err(|_| RINGBELL_NOT_ATTACHED)?)
    })
}

/// Starts a send queue afresh while its QP is in RESET. `report` is as for `ringbell_sq_detach`.
///
/// The queue then refuses requests until `ringbell_sq_set_ready`.
///
/// # Safety
/// The QP is in the RESET state. `report` uses neither queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_sq_reset(
    cq: Option<&mut ringbell_cq>,
    sq: Option<&mut ringbell_sq>,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    set_up(|| {
        let (cq, sq) = (non_null(cq)?.core(), non_null(sq)?);
        // SAFETY: the queue lives as long as its handle, and the caller has reset the QP.
        unsafe { cq.reset_send(sq.attached()?.as_mut(), reporter(report, context)) }?;
        sq.sender.cancel_reservation();
        Ok(())
    })
}

/// Allows requests, or refuses them with `RINGBELL_NOT_READY`. A queue is ready once attached.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_sq_set_ready(
    sq: Option<&mut ringbell_sq>,
    ready: bool,
) -> ringbell_result {
    call(|| non_null(sq).map(|sq| sq.queue().set_ready(ready)))
}

/// Signals and reports every `period`th request from now on, besides keeping the queue alive. A
/// bulk call signals its own last request instead, and starts the count again.
///
/// `period` may also be `RINGBELL_SIGNALLING_KEEP_ALIVE` or `RINGBELL_SIGNALLING_MANUAL`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_sq_set_signalling(
    sq: Option<&mut ringbell_sq>,
    period: u32,
) -> ringbell_result {
    let signalling = match period {
        RINGBELL_SIGNALLING_KEEP_ALIVE => Signalling::KeepAlive,
        RINGBELL_SIGNALLING_MANUAL => Signalling::Manual,
        _ => Signalling::Every(NonZeroU32::MIN.saturating_add(period - 1)),
    };
    call(|| non_null(sq).map(|sq| sq.queue().set_signalling(signalling)))
}

/// Says whether every request has been retired, and if not makes sure that they will be: it rings,
/// and after an unsignalled request posts a no-op that is not reported. Call it in a loop with the
/// poll.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_sq_drain(
    sq: Option<&mut ringbell_sq>,
    drained: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    call(|| {
        let (sq, drained) = (non_null(sq)?, non_null(drained)?);
        drained.write(sq.queue().drain());
        Ok(())
    })
}

/// Fills in a send queue's limits and state. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_sq_query(
    sq: Option<&mut ringbell_sq>,
    info: *mut ringbell_sq_info,
) -> ringbell_result {
    call(|| {
        let sq = non_null(sq)?;
        let (transport, max_blocks) = (sq.transport, sq.sender.max_blocks());
        // SAFETY: `info` is null or as long as its `size` says.
        unsafe { write_sized(info, sq.queue().describe(transport, max_blocks)) }
    })
}
