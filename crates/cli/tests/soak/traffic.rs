//! Verified traffic on one long-lived completion queue, while QPs fail and peers are killed.

use std::time::{Duration, Instant};

use ringbell::verbs::{CompletionQueue, Device};
use ringbell::{CompletionError, Status};

use crate::lane::{DEPTH, Lane};
use crate::memory::{Footprint, without_allocating};

const LANES: usize = 3;

#[derive(Default)]
struct Tally {
    succeeded: u64,
    failed: u64,
    injected: u64,
    cut: u64,
    killed: u64,
}

/// Replaces each lane that ends until `time` is up, and then lets them all end.
fn run(device: &Device, cq: &mut CompletionQueue, time: Duration, tally: &mut Tally) {
    let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(tally.succeeded));
    let mut lanes: Vec<(Lane, Option<Instant>)> = Vec::new();
    loop {
        let goes_on = start.elapsed() < time || tally.injected == 0 || tally.killed == 0;
        while goes_on && lanes.len() < LANES {
            let lane = Lane::open(device, cq);
            let doom = Instant::now() + Duration::from_micros(random.u64(..200_000));
            lanes.push((lane, random.bool().then_some(doom)));
        }
        if lanes.is_empty() {
            return;
        }
        let polled = without_allocating(|| {
            lanes.iter_mut().for_each(|(lane, _)| lane.post().unwrap());
            cq.poll(usize::MAX, |outcome| {
                let number = match outcome {
                    Err(CompletionError::Failed(failure)) => failure.qp_number,
                    other => other.unwrap().qp_number(),
                };
                let owner = lanes.iter_mut().find(|(lane, _)| lane.number() == number);
                owner.expect("an outcome of no QP").0.take(outcome);
            })
        });
        for (lane, doom) in &mut lanes {
            if doom.take_if(|when| *when < Instant::now()).is_some() {
                lane.kill_peer();
            }
        }
        for (lane, _) in lanes.extract_if(.., |(lane, _)| lane.has_ended()) {
            // Unread ones would be kept for us, up to a limit.
            while device.next_event().unwrap().is_some() {}
            let ending = lane.close();
            cq.reap(|outcome| panic!("a second outcome: {outcome:?}"));
            tally.succeeded += ending.succeeded;
            tally.failed += ending.failed;
            match ending.status {
                Status::RemoteAccess => tally.injected += 1,
                Status::RetryExceeded if ending.killed => tally.killed += 1,
                Status::RetryExceeded => tally.cut += 1,
                other => panic!("no fault explains this: {other}"),
            }
        }
        if polled == 0 {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

pub fn lead(seconds: u64) {
    println!("traffic with faults:");
    let device = Device::open().unwrap();
    // A credit that leaked would soon leave no room for a lane.
    let mut cq = device.completion_queue(LANES as u32 * (DEPTH + 1)).unwrap();
    let (mut tally, start) = (Tally::default(), Instant::now());
    let time = Duration::from_secs(seconds);
    run(&device, &mut cq, time / 10, &mut tally);
    let footprint = Footprint::now();
    run(&device, &mut cq, time * 9 / 10, &mut tally);
    let Tally {
        succeeded,
        failed,
        injected,
        cut,
        killed,
    } = tally;
    println!(
        "  {succeeded} requests succeeded and {failed} failed in {:.1?}",
        start.elapsed()
    );
    println!(
        "  QPs lost: {injected} to injected errors, {cut} to cut links, {killed} to peers killed"
    );
    footprint.check_flat();
}
