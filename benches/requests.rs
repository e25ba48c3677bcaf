//! How the cost of building a request varies with its shape, on the software ConnectX.
//!
//! `ringbell bench` compares with libmlx5. These compare ringbell's own calls with each other.

#[path = "../tests/rig/mod.rs"]
mod rig;

use std::cell::RefCell;
use std::hint::black_box;

use divan::Bencher;
use rig::{Buffer, Link, Shape};
use ringbell::{Batch, Inline, InlineGather, PostError, Transfer};

/// Requests in the one batch that a sample times.
const REQUESTS: usize = 256;

fn main() {
    divan::main();
}

fn link() -> Link {
    Link::new(Shape::with(|shape| {
        (shape.blocks, shape.depth) = (4 * REQUESTS as u32, REQUESTS as u32);
    }))
}

/// Times `push` and the doorbell. Between samples the sim does the work, which must all succeed.
fn post(
    bencher: Bencher,
    link: Link,
    push: impl Fn(&mut Batch, &Buffer, &Buffer) -> Result<(), PostError>,
) {
    let link = RefCell::new(link);
    let finish = || {
        let Link { a, a_cq, .. } = &mut *link.borrow_mut();
        rig::ids(a_cq.drain(&mut a.sq));
    };
    bencher
        .counter(REQUESTS)
        .with_inputs(finish)
        .bench_local_values(|()| {
            let Link {
                a, local, remote, ..
            } = &mut *link.borrow_mut();
            a.post(|batch| push(batch, local, remote));
        });
    finish();
}

/// Calls `push` with the id of each request of a sample.
#[inline(always)]
fn repeat(push: impl FnMut(u64) -> Result<(), PostError>) -> Result<(), PostError> {
    (0..REQUESTS as u64).try_for_each(push)
}

// A sample is one iteration, because the ring must be emptied between them.
#[divan::bench_group(sample_size = 1, sample_count = 1000)]
mod write {
    use super::*;

    #[divan::bench(args = [8, 28, 64, 128, 220])]
    fn inline(bencher: Bencher, len: usize) {
        let bytes = rig::pattern(0..len);
        post(bencher, link(), |batch, _, remote| {
            let to = remote.at(0);
            repeat(|id| batch.write(Inline(black_box(&bytes)), to).signal(id).push())
        });
    }

    /// 128 bytes in this many pieces.
    #[divan::bench(args = [1, 2, 4, 16])]
    fn inline_pieces(bencher: Bencher, pieces: usize) {
        let bytes = rig::pattern(0..128);
        let pieces: Vec<_> = bytes.chunks(bytes.len() / pieces).collect();
        post(bencher, link(), |batch, _, remote| {
            let to = remote.at(0);
            repeat(|id| {
                batch
                    .write(InlineGather(black_box(&pieces)), to)
                    .signal(id)
                    .push()
            })
        });
    }

    #[divan::bench(args = [1, 2, 6, 14])]
    fn gather(bencher: Bencher, slices: usize) {
        post(bencher, link(), |batch, local, remote| {
            let list: [_; 14] = std::array::from_fn(|index| local.slice(128 * index, 64));
            let (list, to) = (&list[..slices], remote.at(0));
            repeat(|id| batch.write(black_box(list), to).signal(id).push())
        });
    }

    /// With the best SIMD that the CPU has, and without.
    #[divan::bench(args = ["simd", "portable"])]
    fn bulk(bencher: Bencher, code: &str) {
        let mut link = link();
        if code == "portable" {
            assert!(link.a.sq.set_simd(ringbell::Simd::Portable));
        }
        let transfer = |index| Transfer {
            local: 64 * index,
            remote: 128 * index,
            len: 64,
        };
        let transfers: Vec<_> = (0..REQUESTS as u64).map(transfer).collect();
        post(bencher, link, |batch, local, remote| {
            let taken = batch.write_bulk(&local.region, &remote.region.remote(), &transfers, 0)?;
            assert_eq!(taken, REQUESTS);
            Ok(())
        });
    }
}

/// The checks that turn offsets into operands.
mod operands {
    use super::*;

    #[divan::bench]
    fn slice(bencher: Bencher) {
        let link = link();
        bencher.bench_local(|| black_box(&link.local.region).slice(black_box(64..128)));
    }

    #[divan::bench]
    fn remote_address(bencher: Bencher) {
        let remote = link().remote.region.remote();
        bencher.bench_local(|| black_box(&remote).at(black_box(64)));
    }
}
