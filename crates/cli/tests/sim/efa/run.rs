//! `ringbell run` on an EFA. It takes over from rdma-core 60 on.

use crate::rig::{Network, Outcome, Running, launcher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Runs a server on libefa and its client under `ringbell run`, or the other way round, and returns
/// what the side under `ringbell run` left.
fn half_swapped(profile: &str, side: usize, line: &str) -> Outcome {
    let (network, options) = (Network::new(), format!("--profile {profile}"));
    let [server, mut client] = [0, 1].map(|nth| {
        let mut command = launcher(&options, nth == side);
        command.args(line.split_whitespace());
        command
    });
    client.arg("127.0.0.1");
    let (server, client) = (network.serve(server), network.start(client));
    let (client, server) = (client.finish().clean(), server.finish().clean());
    [server, client].into_iter().nth(side).unwrap()
}

#[test]
fn a_device_that_is_left_works_and_says_why() {
    let cause = match std::env::var_os("RDMA_PREFIX") {
        Some(_) => "1 device (efa_0): libefa shows only one of the rings",
        None => "1 device (efa_0): an EFA's rings can be reached from rdma-core 60 on",
    };
    let client = half_swapped("efa0", 1, "ib_send_bw -c SRD -x 0 -F -n 100 -s 64");
    assert_eq!(client.says(cause).through_ringbell(), Some([0; 3]));
}

#[test]
#[ignore = "needs `make test-sim-conda`"]
fn perftest_is_taken_over() {
    for (profile, side, test, counts) in [
        ("efa", 1, "ib_send_bw -s 4096 -l 20 -t 100", [400, 0, 400]),
        (
            "efa,long-ids",
            1,
            "ib_send_bw -s 80 -I 80 --use_old_post_send",
            [400, 0, 400],
        ),
        ("efa,cq-doorbells", 0, "ib_send_bw -s 64", [0, 400, 400]),
        ("efa", 1, "ib_read_bw -s 100000", [400, 0, 400]),
    ] {
        let outcome = half_swapped(profile, side, &format!("{test} -c SRD -x 0 -F -n 400"));
        assert_eq!(outcome.through_ringbell(), Some(counts), "{}", outcome.text);
    }
}

#[test]
#[ignore = "needs `make test-sim-conda`"]
fn programs_that_post_through_verbs_are_taken_over() {
    for line in [
        "ibv_ud_pingpong -e -g 0 -n 50",
        "ucx_perftest -d efa_0:1 -x srd -n 50 -w 1 -t am_lat",
        "env FI_EFA_USE_DATA_PATH_DIRECT=0 fi_pingpong -p efa -e rdm -I 50 -S 1024 -c",
    ] {
        let counts = half_swapped("efa", 1, line).through_ringbell().unwrap();
        assert!(
            counts.iter().all(|&count| count >= 50),
            "{line}: {counts:?}"
        );
    }
}

#[test]
#[ignore = "needs `make test-sim-conda`"]
fn libfabric_keeps_its_direct_path() {
    let client = half_swapped(
        "efa,cq-doorbells",
        1,
        "fi_pingpong -p efa -e rdm -I 50 -S 1024 -c",
    );
    let client = client.says("=50").says("verbs never posted to it");
    assert_eq!(client.through_ringbell(), Some([0; 3]));
}

fn build(name: &str) -> PathBuf {
    let prefix = std::env::var("RDMA_PREFIX").expect("this needs `make test-sim-conda`");
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread"]);
    cc.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/sim/efa/random.c"
    ));
    cc.args([format!("-I{prefix}/include"), format!("-L{prefix}/lib")]);
    cc.args([
        &format!("-Wl,-rpath-link,{prefix}/lib"),
        "-libverbs",
        "-lefa",
        "-o",
    ]);
    assert!(cc.arg(&program).status().expect("cannot run cc").success());
    program
}

/// The program aims some requests at a wrong key, and breaks no other rule.
fn random(program: &Path, profile: &str, swapped: bool, arguments: [&str; 2]) -> Outcome {
    let options = format!("--fabric efa-{} --profile {profile}", std::process::id());
    let mut command = launcher(&options, swapped);
    command.arg(program).args(arguments);
    let outcome = Running::start(command).finish().succeeded().says("the end");
    let mut broken = outcome
        .text
        .lines()
        .filter(|line| line.contains("]: rule "));
    assert_eq!(
        broken.find(|line| !line.contains("no region has rkey")),
        None
    );
    outcome
}

#[test]
#[ignore = "needs `make test-sim-conda`"]
fn random_programs_see_what_libefa_gives() {
    let program = build("random-efa");
    for seed in 1..=8 {
        let profile = ["efa", "efa,long-ids"][seed % 2];
        let [stock, swapped] =
            [false, true].map(|it| random(&program, profile, it, [&seed.to_string(), "800"]));
        let lines = stock.text.lines().zip(swapped.text.lines());
        let difference = lines
            .take_while(|pair| *pair != ("the end", "the end"))
            .find(|pair| pair.0 != pair.1);
        assert_eq!(difference, None, "seed {seed}");
        assert!(swapped.through_ringbell().unwrap()[0] > 5000);
    }
}

#[test]
#[ignore = "needs `make test-sim-conda`"]
fn threads_share_a_qp_past_the_wrap() {
    let outcome = random(&build("threads-efa"), "efa", true, ["1", "threads"]);
    assert_eq!(outcome.through_ringbell(), Some([69_000, 0, 69_000]));
}

#[test]
#[ignore = "needs `make test-sim-conda`"]
fn a_reset_starts_the_rings_afresh() {
    let program = build("reset-efa");
    for seed in ["1", "2", "3", "4"] {
        assert!(
            random(&program, "efa", true, [seed, "reset"])
                .through_ringbell()
                .unwrap()[0]
                > 200
        );
    }
}
