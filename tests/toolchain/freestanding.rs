//! A program that is linked and never run. Every argument is hidden from the optimiser.
#![no_std]
#![no_main]

#[cfg(adds_an_allocation)]
extern crate alloc;

use core::hint::black_box as keep;

use ringbell::*;

#[link(name = "c")]
unsafe extern "C" {
    safe fn the_datapath_can_panic() -> !;
    safe fn malloc(bytes: usize) -> *mut u8;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    the_datapath_can_panic()
}

/// A value about which nothing is known.
fn any<T>() -> T {
    // SAFETY: the program is never run.
    unsafe { keep(malloc(size_of::<T>())).cast::<T>().read() }
}

/// Pushes `$request` bare and with every option, and ends its batch in each way.
macro_rules! post {
    ($transport:ty, $request:ident, $arguments:tt $(, $immediate:ident)?) => {{
        let queue: &mut SendQueue<$transport> = any();
        keep(&queue.batch().$request $arguments.push());
        let mut batch = queue.batch();
        let request = batch.$request $arguments.fence().solicit().signal(any());
        keep(&request$(.$immediate(any()))?.push());
        batch.ring();
    }};
}

fn messages<P: Source>() {
    post!(RC, send, (any::<P>()), immediate);
    post!(RC, write, (any::<P>(), any()), immediate);
    post!(UC, send, (any::<P>()), immediate);
    post!(UC, write, (any::<P>(), any()), immediate);
    post!(UD, send_to, (any::<P>(), any()), immediate);
}

fn fills<P: Sink>() {
    post!(RC, read, (any::<P>(), any()));
    keep(&any::<&mut ReceiveQueue>().batch().push(any::<P>(), any()));
    keep(
        &any::<&mut SharedReceiveQueue>()
            .batch()
            .push(any::<P>(), any()),
    );
}

fn posts() {
    messages::<Slice>();
    messages::<&[Slice]>();
    messages::<&[Slice; 3]>();
    messages::<Inline>();
    messages::<InlineGather>();
    fills::<Slice>();
    fills::<&[Slice]>();
    fills::<&[Slice; 3]>();
    post!(RC, nop, ());
    post!(RC, fetch_add, (any(), any(), any()));
    post!(RC, compare_swap, (any(), any(), any(), any()));

    post!(RC, bind, (any()));
    post!(RC, invalidate, (any()));
    post!(RC, send_invalidate, (any::<Slice>(), any()));
    let (queue, region): (&mut SendQueue, &Region) = any();
    keep(&Pages::new(region, any(), any(), any(), any(), any()));
    keep(&queue.batch().write_pages(any(), any()));
    keep(&queue.batch().read_pages(any()));
    keep(any::<&mut SharedReceiveQueue>().refill());
    keep(&queue.batch().write_bulk(region, any(), any(), any()));
    keep(&queue.batch().read_bulk(region, any(), any(), any()));
    let datagrams: &mut SendQueue<UD> = any();
    let burst = any::<&[(Slice, &Destination)]>().iter().copied();
    keep(&datagrams.batch().send_burst(burst, any()));
    ring_all(any::<&mut [SendQueue]>().iter_mut().map(SendQueue::batch));
    queue.set_signalling(any());
    keep(queue.drain());
    keep(&any::<&mut ReceiveQueue>().rearm(any()));
    keep(&any::<&mut SharedReceiveQueue>().rearm(any()));
}

fn operands() {
    let region: &Region = any();
    keep(&region.slice(any::<(core::ops::Bound<usize>, core::ops::Bound<usize>)>()));
    keep(&(region.read(any(), any()), region.write(any(), any())));
    keep(&RemoteRegion::from_bytes(any()).at(any()));
    keep(&Destination::new(any(), any(), any()));
    drop(any::<Region>());
}

fn inspect(outcome: Outcome) {
    #[cfg(adds_a_panic)]
    outcome.unwrap();
    #[cfg(adds_an_allocation)]
    keep(alloc::boxed::Box::new(outcome));
    match outcome {
        Ok(done) => {
            keep(&(done.id(), done.qp_number(), done.operation(), done.bytes()));
            keep(&(done.immediate(), done.invalidated(), done.origin()));
        }
        Err(CompletionError::Failed(failure)) => _ = keep(failure.status.message()),
        Err(CompletionError::Undelivered(held)) => _ = keep(held.payload()),
        Err(other) => _ = keep(other),
    }
}

fn polls() {
    let cq: &mut CompletionQueue = any();
    keep(cq.poll(any(), inspect));
    keep(cq.poll_immediates(any(), any(), any(), inspect));
    keep(&cq.arm(any()));
    keep(any::<Clock>().nanoseconds(any()));
    keep(&cq.detach_send(any::<SendQueue>(), inspect));
    keep(&cq.detach_receive(any(), inspect));
    keep(&cq.detach_shared(any(), inspect));
}

fn srd_messages<P: efa::Source>() {
    let mut batch = any::<&mut efa::SendQueue>().batch();
    keep(&batch.send(any::<P>(), any()).immediate(any()).push());
    keep(&batch.write(any::<P>(), any(), any()).id(any()).push());
}

fn srd_fills<P: efa::Sink>() {
    let (sends, receives): (&mut efa::SendQueue, &mut efa::ReceiveQueue) = any();
    keep(&sends.batch().read(any::<P>(), any(), any()).push());
    keep(&receives.batch().push(any::<P>(), any()));
}

fn srd() {
    srd_messages::<Slice>();
    srd_messages::<&[Slice]>();
    srd_messages::<Inline>();
    srd_messages::<InlineGather>();
    srd_fills::<Slice>();
    srd_fills::<&[Slice]>();
    let (queue, cq): (&mut efa::SendQueue, &mut efa::CompletionQueue) = any();
    keep(&queue.batch().write_pages(any(), any(), any()));
    keep(&queue.batch().read_pages(any(), any()));
    keep(any::<&mut efa::Pages>().count(any()));
    keep(cq.poll(any(), inspect));
    keep(&cq.arm());
    keep(&cq.detach_send(any(), inspect));
    keep(&cq.detach_receive(any(), inspect));
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    posts();
    operands();
    polls();
    srd();
    0
}
