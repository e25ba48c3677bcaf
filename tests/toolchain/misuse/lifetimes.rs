use ringbell::*;

type Cq = CompletionQueue<'static>;

/// Lets a parameter borrow from locals.
fn shorten<'a>(cq: Cq) -> CompletionQueue<'a> {
    cq
}

pub fn slice_after_its_region(batch: &mut Batch, region: Region) {
    let slice = region.slice(..).unwrap();
    drop(region); //~ E0505 cannot move out of `region`
    let _ = batch.send(slice).push();
}

pub unsafe fn region_after_its_table(registration: Registration, host: *mut u8) {
    let mut lines = [Storage::EMPTY];
    let table = RegionTable::new(&mut lines);
    let _region = unsafe { Region::host(&table, registration, host) };
    drop(table); //~ E0505 cannot move out of `table`
}

pub unsafe fn cq_after_its_storage(ring: &CompletionRing, table: &RegionTable) {
    let mut lines = vec![Storage::EMPTY; 2];
    let mut cq = unsafe { CompletionQueue::attach(ring, table, &mut lines) }.unwrap();
    drop(lines); //~ E0505 cannot move out of `lines`
    cq.poll(1, drop);
}

// The handle is gone, but the poller still reads the queue's storage.
pub unsafe fn cq_after_a_queues_storage(cq: Cq, ring: &SendRing, bell: Doorbell) {
    let mut cq = shorten(cq);
    {
        let mut lines = [Storage::EMPTY; 64];
        let _ = unsafe { cq.attach_send::<RC, _>(ring, bell, &mut lines) }; //~ E0597 `lines`
    }
    cq.poll(1, drop);
}

pub unsafe fn storage_reused_under_a_queue(cq: Cq, ring: &ReceiveRing) {
    let mut cq = shorten(cq);
    let mut lines = [Storage::EMPTY; 64];
    let mut queue = unsafe { cq.attach_receive(ring, &mut lines) }.unwrap();
    RegionTable::new(&mut lines); //~ E0499 cannot borrow `lines` as mutable more than once
    let _ = queue.rearm(1);
}

pub unsafe fn cq_after_a_shared_queues_storage(cq: Cq, ring: &SharedReceiveRing) {
    let mut cq = shorten(cq);
    let mut lines = vec![Storage::EMPTY; 64];
    let queue = unsafe { SharedReceiveQueue::attach(ring, &mut lines) }.unwrap();
    let _ = unsafe { cq.attach_shared(1, &queue) };
    drop(lines); //~ E0505 cannot move out of `lines`
    cq.poll(1, drop);
}

pub fn cq_after_relocated_storage(cq: Cq) {
    let mut cq = shorten(cq);
    let _ = cq.relocate(&mut vec![Storage::EMPTY; 2]); //~ E0716 temporary value dropped
    cq.poll(1, drop);
}

pub fn queue_after_detaching<'a>(cq: &mut CompletionQueue<'a>, mut queue: SendQueue<'a>) {
    let _ = cq.detach_send(queue, drop);
    queue.drain(); //~ E0382 borrow of moved value: `queue`
}

pub unsafe fn queue_after_its_doorbell(cq: Cq, ring: &SendRing, bell: Doorbell) {
    let mut cq = shorten(cq);
    let mut queue = unsafe { cq.attach_send::<RC, _>(ring, &bell, &mut []) }.unwrap();
    drop(bell); //~ E0505 cannot move out of `bell`
    queue.drain();
}
