//! Programs that connect through rdma_cm, libfabric and MPI, plain and under `ringbell run`.

use crate::rig::{Network, Outcome, launcher, pairs, sim};
use std::path::PathBuf;
use std::process::Command;

/// libfabric passes over loopback, so each network gets a veth pair with this address.
const ADDRESS: &str = "192.0.2.1";

fn network() -> Network {
    let (network, mut command) = (Network::new(), Command::new("sh"));
    let script = "PATH=$PATH:/usr/sbin; ip link add rb0 type veth peer name rb1; \
                  ip address add $0/24 dev rb0; ip link set rb0 up; ip link set rb1 up";
    command.args(["-ec", script, ADDRESS]);
    network.start(command).finish().succeeded();
    network
}

pub fn compile(compiler: &str, name: &str, libraries: &[&str]) -> PathBuf {
    let program = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    let source = format!("{}/tests/sim/programs/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let mut command = Command::new(compiler);
    command
        .args(["-Wall", "-Wextra", "-Werror", &source, "-o"])
        .arg(&program);
    assert!(command.args(libraries).status().expect(compiler).success());
    program
}

#[track_caller]
fn took_our_path(outcome: &Outcome, swapped: bool) {
    let busy = outcome
        .through_ringbell()
        .map(|[sends, _, done]| sends.min(done) != 0);
    assert_eq!(busy, swapped.then_some(true), "{}", outcome.text);
    assert!(!outcome.text.contains("is libmlx5's"), "{}", outcome.text);
}

fn both_ways(options: &str, [server, client]: [&str; 2], says: &str) {
    for swapped in [false, true] {
        let network = network();
        let [server, client] = [server, client].map(|line| {
            let mut command = launcher(options, swapped);
            command.args(line.split(' '));
            command
        });
        let server = network.serve(server);
        for side in [network.start(client).finish().says(says), server.finish()] {
            // When it has finished, rping closes its channel under a thread that may yet use it.
            let side = match side.text.contains("rdma_get_cm_event: Bad file descriptor") {
                true => side,
                false => side.clean(),
            };
            took_our_path(&side, swapped);
        }
    }
}

#[test]
fn events_and_errors_are_the_kernels() {
    let program = compile("cc", "manager", &["-lrdmacm", "-libverbs", "-pthread"]);
    for options in ["", "--profile roce"] {
        let mut command = sim(options);
        command.arg(&program);
        let outcome = Network::new().start(command).finish().succeeded();
        outcome
            .says("all events came")
            .says("private data do not fit")
            .says("the sim has no multicast");
    }
}

#[test]
fn rping() {
    for options in ["", "--profile roce"] {
        let client = format!("rping -c -v -V -C 20 -a {ADDRESS}");
        both_ways(options, ["rping -s -V -C 20", &client], "rdma-ping-19");
    }
}

#[test]
fn perftest_connects_through_it() {
    pairs("", "ib_write_bw -R -n 64 -F", |client| {
        assert_eq!(client.rows(5)[0][1], 64.0)
    });
}

#[test]
fn datagram_services_are_found_through_it() {
    for options in ["", "--profile roce"] {
        pairs(options, "ib_send_lat -R -c UD -n 64 -F", |client| {
            assert_eq!(client.rows(5)[0][1], 64.0)
        });
    }
}

#[test]
fn a_roce_ports_own_address_needs_no_interface() {
    let (network, mut server, mut client) =
        (Network::new(), sim("--profile roce"), sim("--profile roce"));
    server.args(["rping", "-s", "-C", "1", "-a", ADDRESS]);
    client.args(["rping", "-c", "-v", "-C", "1", "-a", ADDRESS]);
    let _server = network.serve(server);
    network.start(client).finish().says("rdma-ping-0");
}

#[test]
fn libfabric() {
    // If rxm is preempted between its poll and its look at events, it may see the peer leave and
    // destroy the QP with its last CQEs unread. So it looks less often than the exchange lasts.
    const SELDOM: &str = "FI_OFI_RXM_CM_PROGRESS_INTERVAL=3000000";
    for endpoint in ["-p verbs -e msg", "-p verbs;ofi_rxm -e rdm"] {
        let server = format!("env {SELDOM} fi_pingpong {endpoint} -c -I 5");
        both_ways("", [&server, &format!("{server} {ADDRESS}")], "=5");
    }
}

#[test]
fn four_mpi_ranks() {
    let program = compile("mpicc", "ranks", &[]);
    let options = "--allow-run-as-root --oversubscribe -n 4 --mca pml ucx --mca osc ucx \
                   --mca pml_ucx_tls any -x UCX_TLS=rc_verbs,ud_verbs,self";
    for swapped in [false, true] {
        let mut command = sim("");
        command.arg("mpirun").args(options.split(' '));
        if swapped {
            command.args([env!("CARGO_BIN_EXE_ringbell"), "run", "--stats", "--"]);
        }
        command.arg(&program);
        let outcome = network().start(command).finish().clean();
        assert_eq!(
            outcome.text.matches("of 4 verified").count(),
            4,
            "{}",
            outcome.text
        );
        took_our_path(&outcome, swapped);
    }
}
