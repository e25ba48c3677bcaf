use ringbell::{Batch, CompletionQueue, Doorbell, ReceiveQueue, SendQueue, SharedReceiveQueue};

pub fn cloned(doorbell: Doorbell) {
    let _ = doorbell.clone(); //~ E0599 no method named `clone`
}

pub fn taken_back(queue: &SendQueue) {
    let _second: Doorbell = *queue.doorbell(); //~ E0507 cannot move out
}

pub fn two_batches(sq: &mut SendQueue, rq: &mut ReceiveQueue, srq: &mut SharedReceiveQueue) {
    let _ = (sq.batch(), rq.batch(), srq.batch());
    let _ = (sq.batch(), sq.batch()); //~ E0499 cannot borrow `*sq` as mutable more than once
    let _ = (rq.batch(), rq.batch()); //~ E0499 cannot borrow `*rq` as mutable more than once
    let _ = (srq.batch(), srq.batch()); //~ E0499 cannot borrow `*srq` as mutable more than once
}

pub fn two_requests(batch: &mut Batch) {
    let _ = (batch.nop(), batch.nop()); //~ E0499 cannot borrow `*batch` as mutable more than once
}

pub fn nested_poll(cq: &mut CompletionQueue) {
    cq.poll(1, |_| _ = cq.poll(1, drop)); //~ E0500 closure requires unique access to `*cq`
}
