//! How fast and how quiet `ringbell sim` is on two cores, alone and beside two spinning threads.

#[allow(dead_code)]
#[path = "../tests/sim/rig.rs"]
mod rig;

use rig::{Network, Outcome, Running, sim};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

const RUNS: usize = 5;

/// Runs a server and its client to a clean end, and returns what the client left.
fn pair(options: &str, line: &str) -> Outcome {
    let network = Network::new();
    let [server, client] = network.start_pair([options; 2], line);
    let client = client.finish().clean();
    server.finish().clean();
    client
}

/// Threads and children inherit the choice.
fn keep_to_two_cores() -> usize {
    let (allowed, mut two) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .take(2)
        .for_each(|cpu| two.set(cpu));
    sched_setaffinity(None, &two).unwrap();
    two.count() as usize
}

fn beside_spinners(count: usize, work: impl FnOnce() + Send) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let result = scope.spawn(work).join();
        done.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}

fn report(what: &str, unit: &str, measure: impl Fn() -> f64) {
    let mut values = [(); RUNS].map(|()| measure());
    values.sort_by(f64::total_cmp);
    let [least, .., most] = values;
    println!(
        "  {what}: {:.2} {unit} (median of {RUNS}; {least:.2} to {most:.2})",
        values[RUNS / 2]
    );
}

fn bandwidth() -> f64 {
    pair("", "ib_write_bw -s 65536 -n 20000 -F --report_gbits").rows(5)[0][3] / 8.0
}

fn latency_run() -> f64 {
    let start = Instant::now();
    pair("", "ib_send_lat -n 1000 -F");
    start.elapsed().as_secs_f64()
}

/// The program that a `ringbell sim` runs. The janitor, its other child, came first.
fn program(launcher: &Running) -> u32 {
    let pid = launcher.child.id();
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.split_whitespace().last().unwrap().parse().unwrap()
}

fn cpu_seconds(pid: u32) -> f64 {
    // SAFETY: both calls get valid pointers to plain data.
    let time = unsafe {
        let (mut clock, mut time) = (0, std::mem::zeroed());
        assert_eq!(libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock), 0);
        assert_eq!(libc::clock_gettime(clock, &mut time), 0);
        time
    };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// A server that has made its QPs and waits for a client.
fn idle_percent(qps: u32) -> f64 {
    let (network, mut command) = (Network::new(), sim(""));
    command.args(["ibv_srq_pingpong", "-q", &qps.to_string()]);
    let server = network.serve(command);
    let pid = program(&server);
    let (start, before) = (Instant::now(), cpu_seconds(pid));
    thread::sleep(Duration::from_secs(2));
    100.0 * (cpu_seconds(pid) - before) / start.elapsed().as_secs_f64()
}

fn resident_mib(launcher: &Running) -> f64 {
    let statm = fs::read_to_string(format!("/proc/{}/statm", program(launcher))).unwrap();
    let pages: f64 = statm.split(' ').nth(1).unwrap().parse().unwrap();
    pages * rustix::param::page_size() as f64 / f64::from(1 << 20)
}

fn memory_over_a_long_run() {
    let network = Network::new();
    let [server, client] = network.start_pair(["", ""], "ib_send_bw -s 4096 -D 64 -f 1 -F");
    for nth in 1..=4 {
        thread::sleep(Duration::from_secs(15));
        println!(
            "  after {} s: client {:.1} MiB, server {:.1} MiB",
            15 * nth,
            resident_mib(&client),
            resident_mib(&server)
        );
    }
    println!(
        "  {} messages of 4 KiB",
        client.finish().clean().rows(5)[0][1]
    );
    server.finish().clean();
}

fn main() {
    println!(
        "software ConnectX on {} cores; load at the start: {}",
        keep_to_two_cores(),
        fs::read_to_string("/proc/loadavg").unwrap().trim()
    );
    for spinners in [0, 2] {
        println!("with {spinners} spinning threads besides the programs themselves");
        beside_spinners(spinners, || {
            report("ib_write_bw at 64 KiB", "GB/s", bandwidth);
            report("ib_send_lat -n 1000, start to end", "s", latency_run);
            report("idle with 1 QP", "% of a core", || idle_percent(1));
            report("idle with 250 QPs", "% of a core", || idle_percent(250));
        });
    }
    println!("resident memory during ib_send_bw");
    memory_over_a_long_run();
}
