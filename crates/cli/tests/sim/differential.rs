//! Random verbs programs see the same under `ringbell run` as on libmlx5: each result, completion,
//! event and byte. The program is in `differential/`.
//!
//! `RINGBELL_SEED` gives the first seed, and `RINGBELL_PROGRAMS` the number of programs.

use crate::rig::{Outcome, Running, launcher};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

const STEPS: &str = "2000";

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        (text.parse()).unwrap_or_else(|_| panic!("{name} must be a decimal number"))
    })
}

fn build(directory: &Path) -> PathBuf {
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/sim/differential"
    ));
    cc.args("-O1 -Wall -Wextra -Werror main.c objects.c polls.c posts.c".split(' '));
    let program = directory.join("random-verbs");
    cc.args(["-libverbs", "-lmlx5", "-o"]).arg(&program);
    assert!(
        cc.status().expect("cannot run cc").success(),
        "the tests need libibverbs-dev and ibverbs-providers"
    );
    program
}

fn run(program: &Path, seed: u64, swapped: bool) -> Outcome {
    let link = ["infiniband", "roce"][seed as usize % 2];
    let options = format!("--fabric random-{} --profile {link}", std::process::id());
    let mut command = launcher(&options, swapped);
    command.arg(program).args([&seed.to_string(), STEPS]);
    Running::start(command).finish()
}

/// The lines of standard output, and if the program did not reach its end those of standard error.
fn steps(outcome: &Outcome) -> Vec<&str> {
    let mut lines: Vec<_> = outcome.text.lines().collect();
    let end = lines.iter().position(|line| line.starts_with("the end"));
    lines.truncate(end.map_or(lines.len(), |end| end + 1));
    lines
}

/// The numbers of the hardware rules that the sim saw broken.
fn broken_rules(outcome: &Outcome) -> BTreeSet<&str> {
    let after = outcome.text.split("]: rule ").skip(1);
    after.filter_map(|rest| rest.split(' ').next()).collect()
}

/// Returns the number of sends that went through ringbell.
fn compare(program: &Path, seed: u64) -> u64 {
    let [stock, swapped] = [false, true].map(|swapped| run(program, seed, swapped));
    let (expected, got) = (steps(&stock), steps(&swapped));
    let again = format!("RINGBELL_SEED={seed} RINGBELL_PROGRAMS=1");
    assert!(
        stock.status.success(),
        "{}\n{again} fails on libmlx5: {}",
        stock.text,
        stock.status
    );
    let same = (expected.iter().zip(&got)).take_while(|(one, other)| one == other);
    let same = same.count();
    let next = |lines: &[&str]| lines[same..lines.len().min(same + 6)].join("\n");
    assert!(
        expected == got && swapped.status.success(),
        "{}\n\n--- then on libmlx5:\n{}\n--- but under ringbell run ({}):\n{}\n\n{again} repeats it",
        expected[..same].join("\n"),
        next(&expected),
        swapped.status,
        next(&got),
    );
    let only_ours = &broken_rules(&swapped) - &broken_rules(&stock);
    assert!(only_ours.is_empty(), "{again} breaks rules {only_ours:?}");

    let end = expected[same - 1];
    let made: Vec<u64> = end.split(' ').flat_map(str::parse).collect();
    let served = swapped.through_ringbell().expect("there is no report");
    if end.contains("plain") {
        assert_eq!(served[..], made, "{again}: ringbell did not serve it all");
    }
    served[0]
}

#[test]
fn random_programs_see_no_difference() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = build(directory.path());
    let (first, count) = (
        setting("RINGBELL_SEED", 1),
        setting("RINGBELL_PROGRAMS", 16),
    );
    let seeds = (0..count).map(|index| first.wrapping_add(index));
    let sends: u64 = seeds.map(|seed| compare(&program, seed)).sum();
    // A lone program may have mostly queues that stay with libmlx5.
    assert!(sends >= 200 * (count - 1), "only {sends} sends");
}
