//! `ringbell lat`, `bw` and `selftest`.

use crate::rig::{Network, Outcome, Running, sim, wait_for};
use serde_json::Value;
use std::process::Command;

fn ringbell(options: &str, line: &str) -> Command {
    let mut command = sim(options);
    command
        .arg(env!("CARGO_BIN_EXE_ringbell"))
        .args(line.split(' '));
    command
}

fn alone(options: &str, line: &str) -> Outcome {
    Network::new().start(ringbell(options, line)).finish()
}

fn json(outcome: Outcome) -> Value {
    let text = outcome.clean().text;
    let mut values = serde_json::Deserializer::from_str(&text).into_iter();
    values.next().unwrap().unwrap()
}

#[track_caller]
fn failed(outcome: Outcome, cause: &str) {
    assert_eq!(outcome.says(cause).status.code(), Some(1));
}

fn signal(program: &Running, signal: i32) {
    // SAFETY: the process is a child that has not been waited for.
    assert_eq!(unsafe { libc::kill(program.child.id() as i32, signal) }, 0);
}

#[test]
fn selftest_passes_on_each_profile_and_names_what_is_absent() {
    alone("--profile roce", "selftest")
        .clean()
        .says("30 checks passed, 0 failed, 0 not run");
    let lacking = "no-blueflame,no-real-time,no-dc,no-xrc,no-windows,big-endian-atomics";
    let report = alone(&format!("--profile {lacking}"), "selftest").clean();
    let report = report.says("19 checks passed, 0 failed, 11 not run");
    for absent in [
        "the DC transport",
        "the XRC",
        "memory windows",
        "atomics",
        "raw Ethernet",
    ] {
        assert!(
            report.text.contains(&format!("does not offer {absent}")),
            "{}",
            report.text
        );
    }
}

#[test]
fn default_settings_work_on_every_kind_of_machine() {
    const WRITES: &str = "bw write --loopback --verify -q 20 -n 20 -s 4k";
    for machine in [
        "--profile no-write-combining",
        "--profile few-registers",
        "--profile partitions",
        "--profile unequal-limits",
        "--profile roce --fault move-gid:30",
    ] {
        alone(machine, WRITES).clean();
    }
    // `make test-profiles` runs `selftest` on each profile's first device.
    alone("--profile roce --fault move-gid:30", "selftest").clean();
    alone("--profile unequal-limits", "selftest -d mlx5_1").clean();
    for variable in [("MLX5_SHUT_UP_BF", "1"), ("MLX5_POST_SEND_PREFER_BF", "0")] {
        let with_it = |line| {
            let mut command = ringbell("", line);
            command.envs([variable]);
            Network::new().start(command).finish().clean()
        };
        with_it(WRITES);
        with_it("doctor").says("turns BlueFlame off");
    }
    let doctor = |profile| alone(profile, "doctor").clean();
    doctor("--profile no-write-combining").says("the machine has no write combining");
    doctor("--profile partitions").says("P_Key 0xffff at index 2");
}

#[test]
fn selftest_fails_on_a_fault_and_with_no_nic() {
    failed(
        alone("--fault fail:50:rem_access_err", "selftest"),
        "1 failed",
    );
    let mut bare = Command::new(env!("CARGO_BIN_EXE_ringbell"));
    bare.args(["selftest", "-d", "absent"]);
    failed(Running::start(bare).finish(), "there is no NIC to test");
}

#[test]
fn each_operation_is_measured_through_both_drivers() {
    for command in ["lat", "bw"] {
        for test in [
            "write",
            "send",
            "read",
            "atomic",
            "compare-swap",
            "write -c UC",
            "send -c UD",
        ] {
            for verify in ["", " --verify"] {
                let line = format!("{command} {test} --loopback -n 20 --compare --json{verify}");
                let report = json(alone("", &line));
                let rows = report["sweep"].as_array().unwrap();
                assert_eq!(
                    [&rows[0]["driver"], &rows[1]["driver"]],
                    ["ringbell", "libmlx5"]
                );
                assert!(rows.iter().all(|row| row["n_iterations"] == 20), "{line}");
                assert_eq!(report["results"], rows[0]);
            }
        }
    }
}

#[test]
fn rdma_cm_connects_the_qps_of_two_processes() {
    let (network, line) = (Network::new(), "bw send -R -q 3 -n 20 --verify --json");
    let server = network.serve(ringbell("", line));
    let report = json(
        network
            .start(ringbell("", &format!("{line} 127.0.0.1")))
            .finish(),
    );
    server.finish().clean();
    assert_eq!(report["test_info"]["rdma_cm_QPs"], "ON");
    assert_eq!(report["results"]["n_iterations"], 60);
}

#[test]
fn latencies_are_in_order_and_the_histogram_holds_them_all() {
    let stall = "--fault stall:150:300ms";
    let row = &json(alone(stall, "lat read --loopback -n 100 --json"))["results"];
    let times =
        ["t_min", "t_typical", "percentile_99", "t_max"].map(|key| row[key].as_f64().unwrap());
    assert!(times.is_sorted() && times[3] >= 300_000.0, "{row}");
    let steps = row["histogram"].as_array().unwrap().iter();
    assert_eq!(
        steps
            .map(|step| step["count"].as_u64().unwrap())
            .sum::<u64>(),
        100
    );
}

#[test]
fn two_processes_sweep_sizes_and_batches() {
    let directory = tempfile::tempdir().unwrap();
    let plot = directory.path().join("rates.svg");
    let line = "bw send -c UD -a -l 1,16 -q 2 -t 16 -n 50 --verify --csv";
    let network = Network::new();
    let server = network.serve(ringbell(
        "--profile roce",
        &format!("{line} --bind 127.0.0.1"),
    ));
    let client = format!("{line} 127.0.0.1 --plot {}", plot.display());
    let table = network
        .start(ringbell("--profile roce", &client))
        .finish()
        .clean();
    server.finish().clean();
    let table = table
        .says("MsgSize,n_iterations,BW_peak,BW_average,MsgRate")
        .says("\n4096,100,");
    assert_eq!(table.text.matches(",ringbell\n").count(), 2 * 12);
    assert!(
        std::fs::read_to_string(plot)
            .unwrap()
            .contains("requests for each doorbell")
    );
}

#[test]
fn the_server_outlasts_strangers_and_tells_them_nothing() {
    let network = Network::new();
    let server = network.serve(ringbell("", "lat send -n 5"));
    for words in [
        "GET / HTTP/1.0",
        "ringbell/2 {]",
        r#"ringbell/2 "Ready""#,
        "",
    ] {
        let mut stranger = Command::new("bash");
        let script = r#"exec 3<>/dev/tcp/127.0.0.1/18515; [ -z "$0" ] || echo "$0" >&3; cat <&3 2>/dev/null; true"#;
        stranger.args(["-c", script, words]);
        assert_eq!(network.start(stranger).finish().succeeded().text, "");
    }
    let client = network.start(ringbell("", "lat send -n 5 127.0.0.1"));
    client.finish().clean().says("t_typical[usec]");
    let server = server.finish().clean().says("does not speak this version");
    server
        .says("did not start with a greeting")
        .says("no greeting in time");
}

#[test]
fn mismatched_options_end_both_sides_with_the_cause() {
    let network = Network::new();
    let server = network.serve(ringbell("", "bw write -s 4k"));
    let client = network.start(ringbell("", "bw write -s 8KiB 127.0.0.1"));
    failed(client.finish(), "size is [8192] here and [4096] there");
    failed(server.finish(), "size is [4096] here and [8192] there");
}

#[test]
fn bad_options_name_their_cure() {
    for (line, cause) in [
        ("bw read -c UD", "use -c RC"),
        ("lat send -q 2", "are for bw"),
        ("bw write -l 200", "raise -t"),
        ("bw atomic -s 16", "8 bytes"),
        ("bw send -R -c UD", "leave out -c or -R"),
        ("bw send -R --compare", "leave out --compare"),
        ("bw read -I 16", "leave out -I"),
        ("bw send -c UD -s 8k --loopback", "at most the MTU"),
        ("lat send 127.0.0.1", "start the server first"),
    ] {
        failed(alone("", line), cause);
    }
}

#[test]
fn an_interrupt_or_a_dead_peer_ends_the_run() {
    for (sent, cause) in [
        (libc::SIGINT, "interrupted"),
        (libc::SIGHUP, "the peer has gone"),
    ] {
        let network = Network::new();
        let server = network.serve(ringbell("", "bw write -D 1000"));
        let client = network.start(ringbell("", "bw write -D 1000 127.0.0.1"));
        // The server stops listening once it has its client's greeting.
        let listens = |line: &String| line.split_whitespace().nth(3) == Some("0A");
        wait_for("the greeting", || {
            !network.sockets(&["tcp", "tcp6"]).iter().any(listens)
        });
        signal(&client, sent);
        assert_eq!(
            client.finish().status.code(),
            (sent == libc::SIGINT).then_some(130)
        );
        failed(server.finish(), cause);
    }
}

#[test]
fn a_timed_run_ends() {
    let row = &json(alone("", "bw write --loopback -D 0.2 -s 64 -q 3 --json"))["results"];
    assert!(row["n_iterations"].as_u64().unwrap() >= 3);
}
