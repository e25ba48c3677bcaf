//! The stock libefa and ringbell get the same requests and CQEs, and must agree on every byte.
//!
//! No device runs: the test reads each side's rings and writes its completions. It covers what the
//! libefa that is loaded has, and `make test-efa-conda` loads version 65. Each known difference is
//! named, where it is allowed for, by a comment that starts with "Difference".

use ringbell::efa::{Cause, Destination, NO_RECEIVE};
use ringbell::verbs::sys::*;
use ringbell::verbs::{Datapath, efa, internal};
use ringbell::{Access, CompletionError, DeviceMemory, Inline, InlineGather, LocalKey, Operation};
use ringbell::{Region, Registration, RemoteKey, RemoteRegion, Status};
use ringbell_sim::{Efa, Srd};

use crate::device::{CqRing, Cqe, WorkRing, drain, number};
use crate::{attach_receive, attach_send, opened, seeded};

const DEPTH: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Payload {
    Slices(usize),
    Inline(usize),
    /// Of so many bytes, in two pieces.
    Gather(usize),
}

#[derive(Clone, Copy, Debug)]
struct Shape(Operation, Payload, Option<u32>);

/// Every request that a QP with these limits takes.
fn shapes(offered: &efa::Capabilities, max_inline: usize, wide: bool) -> Vec<Shape> {
    let inline = || (0..=max_inline).flat_map(|len| [Payload::Inline(len), Payload::Gather(len)]);
    let slices = |most| (0..=most).map(Payload::Slices);
    let sends = slices(2).chain(inline()).map(|it| (Operation::Send, it));
    let writes = slices(1)
        .chain(inline().filter(|_| wide))
        .map(|it| (Operation::Write, it));
    let messages = sends.chain(writes.filter(|_| offered.max_write != 0));
    (messages.flat_map(|(op, payload)| [None, Some(0)].map(|value| Shape(op, payload, value))))
        .chain(slices(1).map(|payload| Shape(Operation::Read, payload, None)))
        .collect()
}

macro_rules! wr {
    ($qp:ident.$call:ident($($argument:expr),*)) => {
        (*$qp).$call.unwrap()($qp $(, $argument)*)
    };
}

/// Two queues of each kind. Fields drop in order.
struct Twins {
    ours: crate::Rig,
    extended: *mut ibv_qp_ex,
    handle: (*mut ibv_ah, u16),
    rings: Srd,
    qp: efa::QueuePair,
    cq: efa::CompletionQueue,
    rig: opened::Rig,
    random: fastrand::Rng,
    /// The entries of the send ring, and of the receive ring, that have been compared.
    compared: [u32; 2],
}

/// A buffer anywhere, in ringbell's terms and in libefa's.
fn any_buffer(random: &mut fastrand::Rng, most: u32) -> (Region<'static, DeviceMemory>, ibv_sge) {
    let (addr, length, lkey) = (
        random.u64(..u64::MAX << 32),
        random.u32(1..=most),
        random.u32(..),
    );
    let (local_key, remote_key, access) = (LocalKey(lkey), RemoteKey(0), Access::all());
    let registration = Registration {
        address: addr,
        len: length as usize,
        local_key,
        remote_key,
        access,
    };
    // SAFETY: no device runs.
    (
        unsafe { Region::device(registration) }.unwrap(),
        ibv_sge { addr, length, lkey },
    )
}

impl Twins {
    fn new(wide: bool) -> Self {
        // On this datapath libefa keeps the rings, and the test makes its calls.
        let rig = opened::Rig::new(Efa::DEFAULT, Some(Datapath::Verbs));
        let (mut cq, max_inline) = (
            rig.device.completion_queue(128).unwrap(),
            if wide { 80 } else { 32 },
        );
        let builder = rig
            .device
            .queue_pair()
            .send_depth(DEPTH)
            .receive_depth(DEPTH);
        let builder = builder
            .send_slices(2)
            .receive_slices(3)
            .max_inline(max_inline);
        let (qp, _) = builder.inline_writes(wide).create(&mut cq).unwrap();
        let rings = rig.nic.sim().srd(qp.qp_number()).unwrap();
        let mut request = ibv_ah_attr {
            is_global: 1,
            port_num: 1,
            ..Default::default()
        };
        request.grh.dgid.raw = qp.address().gid.octets();
        let (api, libefa) = (
            internal::libraries().unwrap().0,
            efa::sys::library().unwrap(),
        );
        // SAFETY: the domain and the QP are live.
        let (extended, handle) = unsafe {
            let handle = api.ibv_create_ah(rig.device.as_raw(), &mut request);
            let number = efa::sys::ask("efadv_query_ah", libefa.query_ah, handle)
                .unwrap()
                .ahn;
            (api.ibv_qp_to_qp_ex(qp.as_raw()), (handle, number))
        };

        let [send_ring, receive_ring] =
            [rings.sq, rings.rq].map(|it| WorkRing::new(rings.qpn as u16, it.count, it.stride));
        let (cq_ring, mut receives) = (CqRing::new(256), receive_ring.for_receives(3));
        let mut core = cq_ring.attach();
        receives.depth = DEPTH;
        let ours = crate::Rig {
            sends: attach_send(&mut core, &send_ring.for_sends()),
            receives: attach_receive(&mut core, &receives),
            cq: core,
            send_ring,
            receive_ring,
            cq_ring,
        };
        Self {
            ours,
            extended,
            handle,
            rings,
            qp,
            cq,
            rig,
            random: seeded(),
            compared: [0; 2],
        }
    }

    fn post(&mut self, Shape(operation, payload, immediate): Shape) {
        let (random, qp) = (&mut self.random, self.extended);
        let (id, immediate) = (random.u64(..), immediate.map(|_| random.u32(..)));
        let (to, key) = (random.u16(..), random.u32(..));
        let peer = Destination::new(self.handle.1, to, key);
        let remote = RemoteRegion {
            address: random.u64(..),
            len: 1 << 30,
            key: RemoteKey(random.u32(..)),
            access: Access::all(),
        };
        let most = if operation == Operation::Send {
            4464
        } else {
            1 << 30
        };
        let [(first, a), (second, b)] = [(); 2].map(|()| any_buffer(random, most));
        let (slices, list) = ([&first, &second].map(|it| it.slice(..).unwrap()), [a, b]);
        let data: [u8; 80] = std::array::from_fn(|_| random.u8(..));
        let pieces = match payload {
            Payload::Gather(len) => <[&[u8]; 2]>::from(data[..len].split_at(random.usize(..=len))),
            _ => [&data[..0]; 2],
        };

        let (mut batch, at) = (self.ours.sends.batch(), remote.at(0).unwrap());
        macro_rules! push {
            ($data:expr) => {
                match (operation, immediate) {
                    (Operation::Send, None) => batch.send($data, &peer).id(id).push(),
                    (Operation::Send, Some(it)) => {
                        batch.send($data, &peer).id(id).immediate(it).push()
                    }
                    (_, None) => batch.write($data, &peer, at).id(id).push(),
                    (_, Some(it)) => batch.write($data, &peer, at).id(id).immediate(it).push(),
                }
            };
        }
        match (operation, payload) {
            (Operation::Read, Payload::Slices(count)) => {
                batch.read(&slices[..count], &peer, at).id(id).push()
            }
            (_, Payload::Slices(1)) if id % 2 == 0 => push!(slices[0]),
            (_, Payload::Slices(count)) => push!(&slices[..count]),
            (_, Payload::Inline(len)) => push!(Inline(&data[..len])),
            (_, Payload::Gather(_)) => push!(InlineGather(&pieces)),
        }
        .unwrap();
        batch.ring();

        let (rkey, address) = (remote.key.0, remote.address);
        // SAFETY: the QP and the handle are live, and the QP has each of these calls.
        unsafe {
            wr!(qp.wr_start());
            ((*qp).wr_id, (*qp).wr_flags) = (id, IBV_SEND_SIGNALED);
            match (operation, immediate.map(u32::to_be)) {
                (Operation::Send, None) => wr!(qp.wr_send()),
                (Operation::Send, Some(it)) => wr!(qp.wr_send_imm(it)),
                (Operation::Read, _) => wr!(qp.wr_rdma_read(rkey, address)),
                (_, None) => wr!(qp.wr_rdma_write(rkey, address)),
                (_, Some(it)) => wr!(qp.wr_rdma_write_imm(rkey, address, it)),
            }
            let pieces = pieces.map(|it| ibv_data_buf {
                addr: it.as_ptr() as _,
                length: it.len(),
            });
            match payload {
                // Difference: ringbell gives an empty READ or WRITE a buffer, as libfabric does.
                Payload::Slices(0) | Payload::Inline(0) | Payload::Gather(0)
                    if operation != Operation::Send =>
                {
                    wr!(qp.wr_set_sge(0xdd, 0xd0d0, 0))
                }
                Payload::Slices(count) => wr!(qp.wr_set_sge_list(count, list.as_ptr())),
                Payload::Inline(len) => wr!(qp.wr_set_inline_data(data.as_ptr() as _, len)),
                Payload::Gather(_) => wr!(qp.wr_set_inline_data_list(2, pieces.as_ptr())),
            }
            wr!(qp.wr_set_ud_addr(self.handle.0, to.into(), key));
            assert_eq!(wr!(qp.wr_complete()), 0);
        }
    }

    fn post_receive(&mut self) {
        // Difference: libefa 44 lets a length above 65,535 wrap.
        let most = if self.is_recent() { 70_000 } else { 0xffff };
        let (count, wr_id) = (self.random.usize(1..=3), self.random.u64(..));
        let (regions, mut list): (Vec<_>, Vec<_>) = (0..count)
            .map(|_| any_buffer(&mut self.random, most))
            .unzip();
        let slices: Vec<_> = regions.iter().map(|it| it.slice(..).unwrap()).collect();
        self.ours.receives.batch().push(&slices[..], wr_id).unwrap();
        let (qp, sg_list, num_sge) = (self.qp.as_raw(), list.as_mut_ptr(), count as i32);
        let mut request = ibv_recv_wr {
            wr_id,
            sg_list,
            num_sge,
            ..Default::default()
        };
        // SAFETY: the QP is live.
        let code = unsafe {
            (*(*qp).context).ops.post_recv.unwrap()(qp, &mut request, &mut std::ptr::null_mut())
        };
        assert_eq!(code, 0);
    }

    fn is_recent(&self) -> bool {
        self.rig.device.capabilities().inline_writes
    }

    /// Compares what has been rung, and gives each request's success on either side.
    fn compare_rings(&mut self) -> Vec<[Cqe; 2]> {
        let Srd {
            qpn,
            sq,
            rq,
            send_doorbell,
            receive_doorbell,
            ..
        } = self.rings;
        let sides = [
            (&mut self.ours.send_ring, sq, send_doorbell),
            (&mut self.ours.receive_ring, rq, receive_doorbell),
        ];
        let read = |address: usize, len: u32| {
            // SAFETY: the sim's rings and doorbells are ordinary memory, and nothing writes them now.
            unsafe {
                std::slice::from_raw_parts(
                    std::ptr::with_exposed_provenance::<u8>(address),
                    len as usize,
                )
            }
        };
        let mut successes = Vec::new();
        for ((ours, ring, doorbell), compared) in sides.into_iter().zip(&mut self.compared) {
            assert_eq!(ours.doorbell.all(), read(doorbell, 4));
            for mut entry in ours.take() {
                let theirs = read(
                    ring.address + (*compared % ring.count * ring.stride) as usize,
                    ring.stride,
                );
                *compared += 1;
                let (at, success): (_, fn(u16, u16) -> Cqe) = match ring.stride {
                    16 => (8..10, Cqe::receive),
                    _ => (0..2, Cqe::send),
                };
                // Difference: each side picks request ids from a pool of its own.
                if ring.stride != 16 || entry[15] & 0x40 != 0 {
                    let operation = if ring.stride == 16 {
                        0
                    } else {
                        (entry[2] & 3) << 4
                    };
                    let ids = [&entry[..], theirs].map(|it| number(&it[at.clone()]) as u16);
                    successes.push(ids.map(|id| success(qpn as u16, id).flagged(operation)));
                    entry[at.clone()].copy_from_slice(&theirs[at]);
                }
                assert_eq!(entry, theirs, "entry {compared}");
            }
        }
        successes
    }

    /// Gives both sides the same status, flags and fields, and compares what they report.
    fn complete(&mut self, pair: [Cqe; 2], may_be_unsolicited: bool) {
        let (is_recent, is_receive, random) =
            (self.is_recent(), pair[0].0[3] & 4 != 0, &mut self.random);
        let (status, mut rest) = (random.u8(..40).saturating_sub(20), [0; 26]);
        random.fill(&mut rest);
        let mut kinds = vec![0, Cqe::IMMEDIATE];
        kinds.extend(is_recent.then_some(Cqe::WRITE | Cqe::IMMEDIATE));
        let flags = match is_receive {
            true if may_be_unsolicited => Cqe::WRITE | Cqe::IMMEDIATE | Cqe::UNSOLICITED,
            true => random.choice(kinds).unwrap(),
            false => 0,
        };
        let [ours, theirs] = pair.map(|it| it.failed(status).flagged(flags).with(6, &rest));
        self.ours.cq_ring.write(ours);
        let (sim, cq, mut wc) = (self.rig.nic.sim(), self.cq.as_raw(), ibv_wc::default());
        let cqn = sim.cqs_of(self.rings.qpn).unwrap().0;
        sim.inject_cqe(
            cqn,
            &theirs.0[..sim.efa_cq(cqn).unwrap().ring.stride as usize],
        )
        .unwrap();
        // SAFETY: the queue is live, and there is room for one.
        let taken = unsafe { (*(*cq).context).ops.poll_cq.unwrap()(cq, 1, &mut wc) };
        assert_eq!(taken, 1);

        // Difference: libefa gives an unsolicited WRITE the id 0.
        let id = if flags & Cqe::UNSOLICITED != 0 {
            NO_RECEIVE
        } else {
            wc.wr_id
        };
        let operation = match drain(&mut self.ours.cq)[..] {
            [Ok(done)] => {
                assert_eq!(
                    (done.id(), done.qp_number(), wc.status),
                    (id, wc.qp_num, IBV_WC_SUCCESS)
                );
                // SAFETY: both members are plain numbers.
                let immediate = u32::from_be(unsafe { wc.__bindgen_anon_1.imm_data });
                assert_eq!(
                    done.immediate(),
                    (wc.wc_flags & IBV_WC_WITH_IMM != 0).then_some(immediate)
                );
                let received = done.origin().map(|it| (it.qp_number, it.lid, done.bytes()));
                assert_eq!(
                    received,
                    is_receive.then_some((wc.src_qp, wc.slid, wc.byte_len))
                );
                done.operation()
            }
            [Err(CompletionError::Failed(failure))] => {
                assert_eq!((failure.id, failure.qp_number), (id, wc.qp_num));
                assert_eq!(failure.efa_cause(), Some(Cause::of(wc.vendor_err as u8)));
                // Difference: libefa 44 knows fewer statuses.
                if is_recent || wc.status != IBV_WC_GENERAL_ERR {
                    assert_eq!(failure.status, status_of(wc.status), "status {status}");
                }
                failure.operation
            }
            ref other => panic!("{other:?}"),
        };
        let opcode = match operation {
            Operation::Write => IBV_WC_RDMA_WRITE,
            Operation::Receive => IBV_WC_RECV,
            Operation::ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,
            // Difference: libefa reports a READ as a SEND.
            _ => IBV_WC_SEND,
        };
        assert_eq!(opcode, wc.opcode);
    }
}

fn status_of(status: ibv_wc_status) -> Status {
    match status {
        IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        IBV_WC_LOC_QP_OP_ERR => Status::LocalQpOperation,
        IBV_WC_LOC_PROT_ERR => Status::LocalProtection,
        IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        IBV_WC_REM_ABORT_ERR => Status::RemoteAborted,
        IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        IBV_WC_GENERAL_ERR => Status::General,
        // Difference: `Status` has no twins of the second of each pair. `Cause` tells them apart.
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_INV_RD_REQ_ERR => Status::RemoteInvalidRequest,
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => Status::RetryExceeded,
        other => panic!("libefa gave status {other}"),
    }
}

/// Goes through the shapes until the send ring has passed the 16-bit wrap, and returns their number.
fn agree(wide: bool) -> usize {
    let mut twins = Twins::new(wide);
    let all = shapes(
        twins.rig.device.capabilities(),
        twins.qp.max_inline() as usize,
        wide,
    );
    let mut shapes = all.iter().cycle();
    while twins.compared[0] < 66_000 {
        let count = twins.random.usize(1..=DEPTH as usize);
        shapes
            .by_ref()
            .take(count)
            .for_each(|&shape| twins.post(shape));
        (0..count.div_ceil(2)).for_each(|_| twins.post_receive());
        let mut pairs = twins.compare_rings();
        if twins.is_recent() {
            twins.complete(*pairs.last().unwrap(), true);
        }
        twins.random.shuffle(&mut pairs);
        pairs
            .into_iter()
            .for_each(|pair| twins.complete(pair, false));
    }
    assert!(twins.compared[1] > 1 << 16);
    let api = internal::libraries().unwrap().0;
    // SAFETY: the handle is live, and no request needs it.
    assert_eq!(unsafe { api.ibv_destroy_ah(twins.handle.0) }, 0);
    all.len()
}

#[test]
fn narrow_wqes_agree_with_libefa() {
    assert!(agree(false) >= 140);
}

#[test]
#[ignore = "needs libefa 65: make test-efa-conda"]
fn wide_wqes_agree_with_libefa() {
    assert_eq!(agree(true), 660);
}
