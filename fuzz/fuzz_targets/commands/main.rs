//! A program that gives the sim's kernel front any commands at all, and posts on what they make.
//! Handles are unique, a destroyed object is gone, and closing the device frees everything.
#![no_main]

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../../../crates/sim/src/verbs/kernel_bindings.rs"]
mod abi;
mod arena;
mod file;
mod objects;
mod traffic;

use std::sync::LazyLock;

use arena::{Arena, DATA};
use objects::Program;
use ringbell_fuzz::Input;
use ringbell_sim::{Profile, verbs::Device};

ringbell_sim::libc_hooks!();

/// Each one's place is its minor number.
static DEVICES: LazyLock<[Device; 2]> =
    LazyLock::new(|| [Profile::INFINIBAND, Profile::ROCE].map(|it| Device::attach(it).unwrap()));

/// A leak of any descriptor moves it.
fn free_descriptors() -> [i32; 8] {
    use std::os::fd::AsRawFd;
    let files = [(); 8].map(|()| std::fs::File::open("/dev/null").unwrap());
    files.each_ref().map(AsRawFd::as_raw_fd)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let input = &mut Input::new(data);
    let minor = input.below(2);
    let (device, mut arena) = (&DEVICES[minor], Arena::new());
    let (sim, descriptors) = (device.sim(), free_descriptors());
    device.set_memlock_limit(1 << 20);

    let mut program = Program::open(minor, sim, &mut arena);
    while !input.is_empty() {
        match input.below(32) {
            choice @ 0..20 => program.command(choice, input),
            20..23 => program.connect(input),
            23..27 => program.send(input),
            27..30 => program.receive(input),
            _ => _ = sim.run(),
        }
    }
    sim.run();
    let qps: Vec<_> = program.qps.iter().map(|qp| qp.number).collect();
    let device_memory = program.device_memory.clone();
    drop(program);

    for address in device_memory {
        sim.free_device_memory(address).unwrap();
    }
    assert!(qps.iter().all(|&number| sim.qp_state(number).is_err()));
    assert_eq!(free_descriptors(), descriptors);
    // This fits only if every page that was pinned has been given back.
    device.set_memlock_limit(DATA as u64);
    assert!(!Program::open(minor, sim, &mut arena).world.keys.is_empty());
    drop((sim.take_violations(), sim.take_events()));
});
