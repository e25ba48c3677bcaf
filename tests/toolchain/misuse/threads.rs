use ringbell::*;

fn moves<T: Send>() {}

pub fn across_threads() {
    moves::<(Doorbell, SendQueue, ReceiveQueue, SharedReceiveQueue, CompletionQueue)>();
    moves::<(Region, &Region, Slice, RemoteAddress, &RegionTable)>();

    moves::<&Doorbell>(); //~ E0277 cannot be shared between threads
    moves::<std::sync::Arc<Doorbell>>(); //~ E0277 cannot be shared between threads
    moves::<SendQueue<RC, &Doorbell>>(); //~ E0277 cannot be shared between threads
    moves::<&SendQueue>(); //~ E0277 cannot be shared between threads
    moves::<Batch>(); //~ E0277 between threads
}
