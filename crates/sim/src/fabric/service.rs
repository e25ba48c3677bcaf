//! The thread that runs a launched process's engine.

use super::{Fabric, SLOTS, qpns_of};
use crate::Sim;
use crate::error::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

/// A doorbell is a plain store that wakes nobody, so the thread looks for them: often after work,
/// and less and less often as the quiet lasts.
const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(5);
const QUIET_PER_NAP: u32 = 8;

/// The engine, and the process that it belongs to.
static RUNNING: Mutex<Option<(u32, Sim)>> = Mutex::new(None);

/// Hardware would have sent what a program posts just before it exits.
extern "C" fn finish() {
    let running = RUNNING.try_lock().ok().and_then(|running| running.clone());
    if let Some((_, sim)) = running.filter(|(pid, _)| *pid == std::process::id()) {
        // `exit` may come from a signal handler that interrupted the holder of the lock.
        if let Some(mut state) = sim.lock_within(Duration::from_millis(200)) {
            state.engine.catch_up(None);
        }
    }
}

/// Asks for short time slices, with which Linux 6.12 and later let this thread preempt a program
/// that spins on its CQ. It needs no privilege, and older kernels ignore it.
fn ask_for_prompt_wakeups() {
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
    let size = size_of::<libc::sched_attr>();
    // SAFETY: the struct is plain data, and both calls get its address and size.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

fn serve(sim: &Sim, epoll: &OwnedFd) {
    ask_for_prompt_wakeups();
    let mut last_work = Instant::now();
    loop {
        let (worked, may_sleep) = sim.lock().engine.turn();
        if worked {
            last_work = Instant::now();
        }
        if may_sleep || sim.is_wanted() {
            let nap = (last_work.elapsed() / QUIET_PER_NAP).clamp(SHORTEST_NAP, LONGEST_NAP);
            let nap = Timespec {
                tv_sec: 0,
                tv_nsec: nap.subsec_nanos().into(),
            };
            let _ = poll(&mut [PollFd::new(epoll, PollFlags::IN)], Some(&nap));
        }
    }
}

/// Runs `spawn` with every signal blocked, so that the new thread takes none of the program's.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are plain data, and each call gets valid pointers.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

/// Joins `sim` to a fabric, and runs it for the rest of the process's life.
pub(crate) fn start(sim: &Sim, fabric: &str) -> Result<()> {
    let fabric = match sim.lock().engine.is_efa() {
        // It has fewer QP numbers, and never meets a ConnectX.
        true => Fabric::join(
            &format!("{fabric}+efa"),
            SLOTS.start..crate::engine::efa::SLOTS,
        )?,
        false => Fabric::join(fabric, SLOTS)?,
    };
    let epoll = fabric.epoll.clone();
    sim.lock()
        .engine
        .connect_to(qpns_of(fabric.slot), Box::new(fabric));
    let ours = sim.clone();
    without_signals(|| {
        thread::Builder::new()
            .name("ringbell-sim".into())
            .spawn(move || serve(&ours, &epoll))
    })
    .map_err(|error| Error::os("start the device's thread", error))?;
    if let Ok(mut running) = RUNNING.try_lock() {
        // In a forked child the old value is the parent's engine, whose descriptors are gone.
        mem::forget(running.replace((std::process::id(), sim.clone())));
    }
    // SAFETY: `finish` stays loaded, as this library is never unloaded.
    unsafe { libc::atexit(finish) };
    Ok(())
}
