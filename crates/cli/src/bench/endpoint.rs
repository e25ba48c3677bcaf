//! What a path gives the benchmark, and the loop shapes that all paths share.

use super::case::{LAPS, ROUND, SLOT, TABLE};
use super::meter::Meter;
use anyhow::Result;
use ringbell_sim::{Config, Memory, Sim};

/// Posts a round of requests.
pub type Post = Box<dyn FnMut(&mut Meter) -> Result<()>>;

/// A completion queue.
pub trait Poll {
    /// Takes `count` completions, at most a round, with exactly `batch` in each poll.
    fn take(&mut self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>>;

    /// Polls a round's worth of times, and fails if it finds anything.
    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()>;
}

/// What a poll must hand to its caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    pub id: u64,
    /// For receives only.
    pub bytes: u32,
}

/// One path's queues for one case. Each QP is connected to itself.
pub struct Endpoint {
    pub sim: Sim,
    pub local: Memory,
    pub remote: Memory,
    pub post_sends: Post,
    pub post_receives: Post,
    pub send_cq: Box<dyn Poll>,
    pub receive_cq: Box<dyn Poll>,
    /// The first QP's doorbell register, or null if the driver does not say.
    pub register: *const u8,
    /// The vector instructions of the path's bulk calls, if the case makes any.
    pub simd: Option<String>,
    /// Whatever else must live as long as the queues.
    pub _owner: Box<dyn std::any::Any>,
}

pub fn sim_config() -> Config {
    Config {
        // Copying every buffer would only slow the sim: a round's data is compared anyway.
        watch_buffers: false,
        ..Config::default()
    }
}

pub fn buffer(sim: &Sim) -> Result<Memory> {
    Ok(sim.host_memory(TABLE * SLOT)?)
}

/// A count that the compiler can neither see nor unroll, and that takes one register.
#[inline(always)]
fn countdown(count: usize) -> impl Iterator {
    (0..std::hint::black_box(count)).rev()
}

/// Calls `post` for each request of a round.
#[inline(always)]
pub fn each_request<R, E>(table: &[R], post: impl FnMut(&R) -> Result<(), E>) -> Result<(), E> {
    each_lap(table, LAPS, post)
}

/// Calls `post` for each request of each lap.
#[inline(always)]
pub fn each_lap<R, E>(
    table: &[R],
    laps: usize,
    mut post: impl FnMut(&R) -> Result<(), E>,
) -> Result<(), E> {
    for _ in countdown(laps) {
        for request in table {
            post(request)?;
        }
    }
    Ok(())
}

/// Calls `post` for each batch of a round.
#[inline(always)]
pub fn each_batch<R, E>(
    table: &[R],
    batch: usize,
    mut post: impl FnMut(&[R]) -> Result<(), E>,
) -> Result<(), E> {
    assert!(batch != 0);
    for _ in countdown(LAPS) {
        let mut rest = table;
        while let Some((now, later)) = rest.split_at_checked(batch) {
            post(now)?;
            rest = later;
        }
    }
    Ok(())
}

/// Calls `poll` with the place for each batch of completions, until it returns false.
#[inline(always)]
pub fn each_poll<D>(mut out: &mut [D], batch: usize, mut poll: impl FnMut(*mut D) -> bool) -> bool {
    assert!(batch != 0);
    while let Some((now, later)) = out.split_at_mut_checked(batch) {
        if !poll(now.as_mut_ptr()) {
            return false;
        }
        out = later;
    }
    true
}

/// Calls `poll` a round's worth of times, until it returns false.
///
/// Four calls share each count. A count that is kept in memory takes longer than an empty poll.
#[inline(always)]
pub fn each_empty_poll(mut poll: impl FnMut() -> bool) -> bool {
    for _ in countdown(ROUND / 4) {
        if !(poll() && poll() && poll() && poll()) {
            return false;
        }
    }
    true
}
