//! The traffic of `ib_send_bw -a -q 4 --use_cuda=0`, which kills libmlx5.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::ptr::null_mut;

use ringbell::cuda::Region;
use ringbell::verbs::{Adoption, CompletionQueue, QueuePair, ReceiveQueue, sys};
use ringbell::{Capacity, Doorbell, Inline, RC};

use crate::rig::{Rig, pattern, rerun, stand_in};

on_both!(our_qps_deliver_every_byte, adopted_qps_deliver_every_byte,);

const QPS: usize = 4;
const SEND_DEPTH: usize = 128;
const RECEIVE_DEPTH: usize = 512;
const SIGNAL_EVERY: usize = 100;
const POLL: usize = 16;
const LARGEST: usize = 8 << 20;
/// For each QP and size: enough to wrap both rings, or as many as fit `LARGEST`.
const MESSAGES: usize = 600;

type Receiver = (QueuePair<RC>, ReceiveQueue);

/// One connection's progress within one size.
#[derive(Clone, Copy, Default)]
struct Progress {
    posted: usize,
    sent: usize,
    acknowledged: usize,
    received: usize,
}

struct Run {
    outbox: Region,
    inbox: Region,
    senders: Vec<QueuePair<RC>>,
    receivers: Vec<Receiver>,
    send_cq: CompletionQueue,
    receive_cq: CompletionQueue,
}

impl Run {
    fn new(
        rig: &Rig,
        mut receive_cq: CompletionQueue,
        receiver: impl Fn(&mut CompletionQueue) -> Receiver,
    ) -> Self {
        let [outbox, inbox] = [(); 2].map(|()| rig.allocate(QPS * LARGEST).unwrap());
        let mut send_cq = rig.device.completion_queue(4096).unwrap();
        let (mut senders, mut receivers) = (Vec::new(), Vec::new());
        for _ in 0..QPS {
            let builder = rig.device.queue_pair::<RC>().send_depth(SEND_DEPTH as u32);
            let (mut near, _) = builder.create(&mut send_cq).unwrap();
            let mut far = receiver(&mut receive_cq);
            near.connect(&far.0.address()).unwrap();
            far.0.connect(&near.address()).unwrap();
            senders.push(near);
            receivers.push(far);
        }
        Self {
            outbox,
            inbox,
            senders,
            receivers,
            send_cq,
            receive_cq,
        }
    }

    /// Sends `count` messages of `size` on each QP, each to a place of its own.
    fn transfer(&mut self, rig: &Rig, size: usize, count: usize) {
        let mut progress = [Progress::default(); QPS];
        let place = |id: usize| id * size..(id + 1) * size;
        rig.until(|| {
            for (qp, now) in progress.iter_mut().enumerate() {
                let mut batch = self.receivers[qp].1.batch();
                while now.posted < count.min(now.received + RECEIVE_DEPTH) {
                    let id = qp * count + now.posted;
                    (batch.push(self.inbox.slice(place(id)).unwrap(), id as u64)).unwrap();
                    now.posted += 1;
                }
                batch.ring();
                while now.sent < now.posted.min(now.acknowledged + SEND_DEPTH) {
                    let id = qp * count + now.sent;
                    now.sent += 1;
                    let mut batch = self.senders[qp].batch();
                    let mut send = batch.send(self.outbox.slice(place(id)).unwrap());
                    if now.sent % SIGNAL_EVERY == 0 || now.sent == count {
                        send = send.signal(id as u64);
                    }
                    send.push().unwrap();
                }
            }
            self.send_cq.poll(POLL, |outcome| {
                let id = outcome.unwrap().id() as usize;
                progress[id / count].acknowledged = id % count + 1;
            });
            self.receive_cq.poll(POLL, |outcome| {
                let done = outcome.unwrap();
                let id = done.id() as usize;
                let now = &mut progress[id / count];
                assert_eq!((id % count, done.bytes() as usize), (now.received, size));
                now.received += 1;
            });
            (progress.iter()).all(|now| (now.acknowledged, now.received) == (count, count))
        });
    }

    fn every_size(mut self, rig: &Rig) {
        // Each size takes its bytes from another place, so that stale ones do not pass.
        let bytes = pattern(0, 1_000_003).repeat(QPS * LARGEST / 1_000_000 + 1);
        let sizes = (1..=LARGEST.ilog2()).map(|power| (1 << power, power as usize));
        for (size, shift) in sizes {
            let count = MESSAGES.min((2 << 20) / size).max(1);
            let sent = &bytes[shift..][..QPS * count * size];
            self.outbox.write(0, sent).unwrap();
            self.transfer(rig, size, count);
            self.inbox.flush().unwrap();
            let mut received = vec![0; sent.len()];
            self.inbox.read(0, &mut received).unwrap();
            assert!(received == sent, "messages of {size} bytes differ");
        }
    }
}

fn our_qps_deliver_every_byte(rig: &Rig) {
    let run = Run::new(rig, rig.device.completion_queue(4096).unwrap(), |cq| {
        let builder = rig.device.queue_pair().receive_depth(RECEIVE_DEPTH as u32);
        builder.create(cq).unwrap()
    });
    run.every_size(rig);
}

/// A CQ and its QPs as perftest makes them, with scatter-to-CQE on. They go with the device.
struct Stock {
    api: sys::Api,
    pd: *mut sys::ibv_pd,
    cq: *mut sys::ibv_cq,
}

impl Stock {
    fn new(rig: &Rig) -> Self {
        let pd = rig.device.as_raw();
        // SAFETY: the bindings are this library's, and the device is open.
        unsafe {
            let api = sys::Api::new("libmlx5.so.1").unwrap();
            let cq = api.ibv_create_cq((*pd).context, 4095, null_mut(), null_mut(), 0);
            Self { api, pd, cq }
        }
    }

    fn adopt_cq(&self, rig: &Rig) -> CompletionQueue {
        // SAFETY: the queue is new, and outlives the result.
        unsafe { (rig.device).adopt_completion_queue(self.cq, Capacity::Reserved) }.unwrap()
    }

    fn adopt_qp(&self, rig: &Rig, cq: &mut CompletionQueue) -> Receiver {
        let mut request = sys::ibv_qp_init_attr {
            send_cq: self.cq,
            recv_cq: self.cq,
            qp_type: sys::IBV_QPT_RC,
            ..Default::default()
        };
        let limits = &mut request.cap;
        (limits.max_send_wr, limits.max_recv_wr) = (4, RECEIVE_DEPTH as u32);
        (
            limits.max_send_sge,
            limits.max_recv_sge,
            limits.max_inline_data,
        ) = (1, 1, 8);
        // SAFETY: the QP is new and outlives the result, and only this thread rings its register.
        let adopted = unsafe {
            let qp = self.api.ibv_create_qp(self.pd, &mut request);
            (rig.device).adopt_queue_pair(qp, cq, Adoption::default(), |at, _| Doorbell::plain(at))
        };
        adopted
            .map(|(qp, receives)| (qp, receives.unwrap()))
            .unwrap()
    }
}

fn adopted_qps_deliver_every_byte(rig: &Rig) {
    let stock = Stock::new(rig);
    let run = Run::new(rig, stock.adopt_cq(rig), |cq| stock.adopt_qp(rig, cq));
    run.every_size(rig);
}

/// Shows that this memory and these QPs do provoke the crash.
fn poll_with_libmlx5(rig: &Rig) {
    let (inbox, stock) = (rig.allocate(2).unwrap(), Stock::new(rig));
    let mut cq = stock.adopt_cq(rig);
    let (mut qp, mut receives) = stock.adopt_qp(rig, &mut cq);
    qp.connect(&qp.address()).unwrap();
    receives.batch().push(inbox.slice(..).unwrap(), 1).unwrap();
    qp.batch().send(Inline(b"hi")).push().unwrap();
    eprintln!("polling");
    // SAFETY: it is not safe, and the process is meant to die of it. It leaves no core file.
    rig.until(|| unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        let poll = (*(*stock.cq).context).ops.poll_cq.unwrap();
        poll(stock.cq, 1, &mut sys::ibv_wc::default()) != 0
    });
}

fn assert_crashes(driver: Option<PathBuf>, test: impl FnOnce()) {
    let Some(output) = rerun(driver) else {
        return test();
    };
    assert!(output.stderr.ends_with(b"polling\n"), "{output:?}");
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV), "{output:?}");
}

#[test]
fn libmlx5_dies_in_ibv_poll_cq() {
    assert_crashes(stand_in(), || Rig::with_stand_in("", poll_with_libmlx5));
}

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn real_gpu_kills_libmlx5_in_ibv_poll_cq() {
    assert_crashes(None, || poll_with_libmlx5(&Rig::for_real_gpu()));
}
