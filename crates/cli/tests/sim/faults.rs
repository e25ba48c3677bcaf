//! Faults, traces and fabrics, as a stock program meets them.

use crate::rig::{Network, Outcome};

/// What a pingpong client with these options leaves, against a server with no faults.
fn client(options: &str, line: &str) -> Outcome {
    let network = Network::new();
    let [_server, client] = network.start_pair(["", options], line);
    client.finish()
}

fn requests(outcome: &Outcome) -> usize {
    outcome
        .text
        .lines()
        .filter(|line| line.contains("WQE qp"))
        .count()
}

#[test]
fn the_nth_request_fails_with_the_given_status() {
    let outcome = client("--trace --fault fail:5:rem_access_err", "ibv_rc_pingpong")
        .says("remote access error");
    assert_eq!(requests(&outcome), 5);
}

#[test]
fn the_seed_decides_which_request_fails() {
    let failing = |seed| {
        requests(
            &client(
                &format!("--trace --fault flaky:40:0x14 --seed {seed}"),
                "ibv_rc_pingpong",
            )
            .says("remote operation error"),
        )
    };
    let first = failing(1);
    assert_eq!(failing(1), first);
    assert_ne!(failing(2), first);
}

#[test]
fn a_cut_link_exhausts_the_retries_and_a_short_cut_is_ridden_out() {
    client("--fault cut:3", "ibv_rc_pingpong").says("transport retry counter exceeded");
    client("--trace --fault cut:3:100ms", "ibv_rc_pingpong -n 10")
        .succeeded()
        .says("PortDown")
        .says("PortUp");
}

#[test]
fn delays_and_stalls_hold_requests_back() {
    for fault in ["delay:30ms:40ms", "stall:2:300ms"] {
        let outcome = client(&format!("--fault {fault}"), "ibv_rc_pingpong -n 10").clean();
        let seconds = outcome
            .text
            .split("10 iters in ")
            .nth(1)
            .and_then(|rest| rest.split(' ').next())
            .unwrap();
        assert!(seconds.parse::<f64>().unwrap() >= 0.3, "{}", outcome.text);
    }
}

#[test]
fn the_trace_decodes_wqes_and_cqes() {
    client("--trace", "ibv_rc_pingpong -n 2 -s 3000")
        .succeeded()
        .says("index 1 SEND ds 2 signalled data[3000 bytes at 0x")
        .says("counter 1 completed SEND 3000 bytes")
        .says("counter 0 received SEND 3000 bytes from qp 0x");
}

#[test]
fn another_fabric_is_out_of_reach() {
    client("--fabric elsewhere", "ibv_rc_pingpong").says("transport retry counter exceeded");
}

#[test]
fn a_connected_qp_outlives_the_move_of_its_gid() {
    let network = Network::new();
    let options = [
        "--profile roce",
        "--profile roce --trace --fault move-gid:3",
    ];
    let [_server, client] = network.start_pair(options, "ibv_rc_pingpong -g 3 -n 10");
    client.finish().succeeded().says("GidChange");
}

#[test]
fn a_device_that_was_reset_answers_no_peer() {
    // Each side sends of its own accord, and the server never gets past its first request.
    let network = Network::new();
    let options = ["--fault reset:1", "--fault delay:1ms"];
    let [_server, client] = network.start_pair(options, "ib_write_bw -b -t 1 -s 8 -n 1000000 -F");
    client.finish().says("Failed status 12");
}

#[test]
fn limited_members_of_a_partition_do_not_meet() {
    let network = Network::new();
    let [_server, client] = network.start_pair(["--profile partitions"; 2], "ibv_rc_pingpong");
    client.finish().says("transport retry counter exceeded");
}
