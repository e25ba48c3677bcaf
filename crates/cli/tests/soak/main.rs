//! Long runs. `make soak` passes `--full`; without that each takes seconds.

mod counter;
mod lane;
mod memory;
mod peer;
#[allow(dead_code)]
#[path = "../sim/rig.rs"]
mod rig;
mod traffic;

use std::time::{Duration, Instant};

/// Runs this program again on the sim, where it leads the traffic.
fn traffic_on_the_sim(datapath: &str, seconds: u64) {
    let mut faults = "--fault flaky:5000:rem_access_err --fault delay:0ns:1us".to_owned();
    // The QPs ride out the short cuts by sending again, and give up in the long ones.
    for (nth, time) in (1..=64u64).zip(["5ms", "5ms", "5ms", "100ms"].iter().cycle()) {
        faults += &format!(" --fault cut:{}:{time}", 1000 * nth * nth);
    }
    let mut command = rig::sim(&faults);
    command.arg(std::env::current_exe().unwrap());
    command.env("RINGBELL_DATAPATH", datapath);
    command.args(["--lead", &seconds.to_string()]);
    let network = rig::Network::new();
    let (mut leader, start) = (network.start(command), Instant::now());
    while !leader.has_ended() && start.elapsed().as_secs() < seconds {
        std::thread::sleep(Duration::from_millis(100));
    }
    print!(
        "{datapath}: {}",
        leader.finish().clean().says("peers killed").text
    );
}

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let (requests, seconds) = match arguments.get(1).map(String::as_str) {
        Some("--peer") => return peer::serve(),
        Some("--lead") => return traffic::lead(arguments[2].parse().unwrap()),
        Some("--full") => ((1 << 32) + (1 << 24), 300),
        _ => (1 << 18, 2),
    };
    memory::check_that_allocations_are_noticed();
    counter::run(requests);
    traffic_on_the_sim("direct", seconds);
    traffic_on_the_sim("verbs", seconds);
}
