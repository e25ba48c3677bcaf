//! What one more object costs when there are few, and when there are many.
//!
//! The times include libibverbs, libmlx5 and the sim, and no real kernel or firmware. So only the
//! ratio means anything, and it should be near 1. Closing any object but the newest also finds it
//! out of the cache.

use std::time::{Duration, Instant};

use ringbell::verbs::{
    Access, CompletionQueue, Device, DeviceOptions, RC, SharedOptions, WindowType,
};
use ringbell_sim::Profile;

ringbell_sim::libc_hooks!();

const COUNTS: [usize; 2] = [10, 10_000];
const SAMPLES: usize = 501;

/// A device with objects on it. Fields drop in order.
struct Population<T> {
    objects: Vec<T>,
    cq: CompletionQueue,
    device: Device,
    _nic: ringbell_sim::verbs::Device,
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn measure<T>(name: &str, create: impl Fn(&Device, &mut CompletionQueue) -> T) {
    let mut populations = COUNTS.map(|count| {
        let nic = ringbell_sim::verbs::Device::attach(Profile::INFINIBAND).unwrap();
        let options = DeviceOptions {
            name: Some(nic.name().into()),
            ..Default::default()
        };
        let device = Device::open_with(&options).unwrap();
        let mut cq = device.completion_queue(1 << 17).unwrap();
        let objects = (1..count).map(|_| create(&device, &mut cq)).collect();
        Population {
            objects,
            cq,
            device,
            _nic: nic,
        }
    });
    let mut times = [(); 3].map(|()| [vec![], vec![]]);
    // They take turns, so that a busy host slows both alike.
    for _ in 0..SAMPLES {
        for (
            nth,
            Population {
                objects,
                cq,
                device,
                ..
            },
        ) in populations.iter_mut().enumerate()
        {
            let start = Instant::now();
            objects.push(create(device, cq));
            times[0][nth].push(start.elapsed());

            let start = Instant::now();
            objects.pop();
            cq.reap(drop);
            times[1][nth].push(start.elapsed());

            objects.push(create(device, cq));
            let (any, start) = (fastrand::usize(..objects.len()), Instant::now());
            objects.swap_remove(any);
            cq.reap(drop);
            times[2][nth].push(start.elapsed());
        }
    }
    for (step, times) in ["create", "close newest", "close any"]
        .into_iter()
        .zip(times)
    {
        let [few, many] = times.map(median);
        println!(
            "{name:<24}{step:<14}{few:>10.1}{many:>14.1}{:>8.2}",
            many / few
        );
    }
}

fn main() {
    println!(
        "{:<38}{:>10}{:>14}{:>8}",
        "", "10th, us", "10,000th, us", "ratio"
    );
    let shallow = SharedOptions {
        depth: 4,
        ..Default::default()
    };
    measure("connected QP", |device, cq| {
        let builder = device.queue_pair::<RC>().send_depth(4).receive_depth(4);
        let (mut qp, _) = builder.create(cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp
    });
    measure("QP and an SRQ for it", |device, cq| {
        let shared = device.shared_receive_queue(&shallow).unwrap();
        device
            .queue_pair::<RC>()
            .send_depth(4)
            .create_on(&shared, cq)
            .unwrap()
    });
    measure("completion queue", |device, _| {
        device.completion_queue(4).unwrap()
    });
    measure("region", |device, _| {
        device.allocate(4096, Access::all()).unwrap()
    });
    measure("window", |device, _| {
        device.window(WindowType::Two).unwrap()
    });
}
