//! Follows every path through the release assembly of `posts.rs`, and checks the order: WQE,
//! barrier, record, flush, doorbell, flush. Only a BlueFlame copy may end with no flush, and then
//! it ends with the hint for whole lines.
//!
//! Width tells the stores apart. WQEs have 16-byte ones, and the record has the only 4-byte one.

use std::collections::{BTreeSet, HashSet};
use std::process::Command;

use crate::ROOT;
use crate::assembly::{self, Decoder, Step, steps_of};

/// How far a path has got. A `usize` is the place of barrier A, or the width of the doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Start,
    Written,
    Fenced(usize),
    Recorded,
    Flushed,
    Rung(usize),
    Done,
}

#[derive(Default)]
struct Found {
    /// The places of the barriers that some path relies on.
    barriers: BTreeSet<usize>,
    /// The width of each doorbell's stores, and whether a flush followed.
    endings: BTreeSet<(usize, bool)>,
}

fn advance(stage: Stage, step: Step, at: usize, found: &mut Found) -> Option<Stage> {
    use Stage::*;
    let step = match (stage, step) {
        (Written | Fenced(_), Step::AnyBarrier) => Step::Barrier,
        (_, Step::AnyBarrier) => Step::Flush,
        _ => step,
    };
    Some(match (stage, step) {
        (Start | Written | Fenced(_), Step::Store(16)) => Written,
        (Start | Written | Fenced(_), Step::Call(name)) if name.contains("push_slowly") => Written,
        (Written | Fenced(_), Step::Barrier) => Fenced(at),
        // Hints for branches are empty assembly too, so a barrier counts only within its block.
        (Fenced(_), Step::Label(_) | Step::Branch(_) | Step::Jump(_)) => Written,
        (Fenced(barrier), Step::Store(4)) => {
            found.barriers.insert(barrier);
            Recorded
        }
        (Recorded, Step::Flush) => {
            found.barriers.insert(at);
            Flushed
        }
        (Flushed, Step::Store(width @ 8..)) => Rung(width),
        (Rung(width @ 16..), Step::Store(next)) if next == width => stage,
        (Rung(width), Step::Flush) | (Rung(width @ 16..), Step::WholeLines) => {
            found.barriers.insert(at);
            found.endings.insert((width, step == Step::Flush));
            Done
        }
        (_, Step::Store(4 | 16..) | Step::Flush | Step::WholeLines) => return None,
        (Rung(_), Step::Store(_)) => return None,
        (Recorded | Flushed | Rung(_), Step::Call(_) | Step::Return) => return None,
        _ => stage,
    })
}

fn check(steps: &[Step]) -> Result<Found, String> {
    let (mut found, mut seen) = (Found::default(), HashSet::new());
    let mut paths = vec![(0, Stage::Start)];
    while let Some((at, stage)) = paths.pop() {
        let Some(&step) = steps.get(at).filter(|_| seen.insert((at, stage))) else {
            continue;
        };
        let mut take = |step| {
            advance(stage, step, at, &mut found).ok_or(format!("{step:?} at {at} when {stage:?}"))
        };
        let next = take(step)?;
        if let Step::Branch(label) | Step::Jump(label) = step {
            match steps.iter().position(|it| *it == Step::Label(label)) {
                Some(target) => paths.push((target, next)),
                None => _ = take(Step::Call(label))?,
            }
        }
        if !matches!(step, Step::Jump(_) | Step::Return) {
            paths.push((at + 1, next));
        }
    }
    Ok(found)
}

/// `copy` is the width of each store of a BlueFlame copy.
fn check_each_function(text: &str, decode: Decoder, copy: usize) {
    let every_way = [(8, true), (copy, false), (copy, true)];
    let functions = [
        ("lone_write", &every_way[..]),
        ("long_send", &every_way),
        ("two_writes", &every_way[..1]),
    ];
    for (function, endings) in functions {
        let steps = steps_of(function, text, decode);
        let found = check(&steps).unwrap_or_else(|flaw| panic!("{function}: {flaw}"));
        assert!(
            endings.iter().all(|it| found.endings.contains(it))
                && found.endings.iter().all(|it| every_way.contains(it)),
            "{function}: {:?}",
            found.endings
        );
        assert!(found.barriers.len() >= 3, "{function}");
        for barrier in found.barriers {
            let mut without = steps.clone();
            without[barrier] = Step::Other;
            assert!(
                check(&without).is_err(),
                "{function} passes without step {barrier}"
            );
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn x86_64_rings_in_order_and_needs_each_barrier() {
    let file = concat!(env!("CARGO_TARGET_TMPDIR"), "/posts.s");
    let emit = format!("--emit=asm={file}");
    let options = [
        &emit,
        "-Cllvm-args=-x86-asm-syntax=intel",
        "--crate-type=lib",
        "-O",
    ];
    crate::compile("posts.rs", &options).unwrap_or_else(|errors| panic!("{errors}"));
    check_each_function(
        &std::fs::read_to_string(file).unwrap(),
        assembly::x86_64,
        16,
    );
}

#[test]
fn aarch64_rings_in_order_and_needs_each_barrier() {
    const TARGET: &str = "aarch64-unknown-linux-gnu";
    let cross = |line: &str| {
        let mut script = Command::new(format!("{ROOT}/scripts/cross-aarch64.sh"));
        let output = script.args(line.split_whitespace()).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    cross("");
    let core = format!("target/aarch64/{TARGET}/release");
    let text = cross(&format!(
        "rustc tests/toolchain/posts.rs --edition=2024 --crate-type=lib -O --emit=asm -o - \
         --target={TARGET} -Ldependency={core}/deps --extern=ringbell={core}/libringbell.rlib"
    ));
    check_each_function(&text, assembly::aarch64, 64);
}
