//! The stock libmlx5 and ringbell get the same random requests and CQEs, and must agree.
//!
//! No NIC runs: the test reads each side's rings and writes its completions. `RINGBELL_SEED` picks
//! another seed, and `LD_LIBRARY_PATH` another rdma-core. Each known difference between the two is
//! named, where it is allowed for, by a comment that starts with "Difference".

#[path = "../rig/mod.rs"]
mod rig;

mod completions;
#[cfg(feature = "ibv-compat")]
mod page_faults;
mod receives;
mod sends;
mod stock;
mod twins;

use ringbell::{RC, UC, UD};
use sends::Post;
use stock::Setup;
use twins::Twins;

ringbell_sim::libc_hooks!();

fn agree<T: Post>() {
    let mut random = rig::seeded();
    for nth in 0..33 {
        let mut setup = Setup::nth::<T>(nth, &mut random);
        // The last run takes the send index past 2^16, which needs long batches to be quick.
        let blocks = if nth == 32 { 66_000 } else { 600 };
        if nth == 32 {
            setup.limits.max_send_wr = 64;
        }
        println!("setup {nth}");
        let mut twins = Twins::<T>::new(&setup, random.fork());
        while twins.sends.head < blocks {
            twins.post_sends();
            twins.post_receives();
            twins.complete_some();
        }
    }
}

#[test]
fn rc_agrees_with_libmlx5() {
    agree::<RC>();
}

#[test]
fn uc_agrees_with_libmlx5() {
    agree::<UC>();
}

#[test]
fn ud_agrees_with_libmlx5() {
    agree::<UD>();
}
