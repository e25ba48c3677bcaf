//! `selftest`, `doctor`, `lat` and `bw` on an EFA.

use crate::rig::{Network, Outcome, sim};
use serde_json::{Value, json};

const RINGBELL: &str = env!("CARGO_BIN_EXE_ringbell");

/// Debian 12's libefa has no WRITE, and hides its rings.
fn is_recent() -> bool {
    std::env::var_os("RDMA_PREFIX").is_some()
}

fn ringbell(options: &str, line: &str) -> Outcome {
    let mut command = sim(&format!("--profile {options}"));
    command.arg(RINGBELL).args(line.split(' '));
    Network::new().start(command).finish()
}

#[test]
fn selftest_checks_what_the_part_and_its_libefa_have() {
    let (tally, datapath) = match is_recent() {
        true => ("3 checks passed, 0 failed, 0 not run", "datapath: direct"),
        false => ("2 checks passed, 0 failed, 1 not run", "datapath: verbs"),
    };
    ringbell("efa", "selftest")
        .clean()
        .says("the software EFA")
        .says(tally)
        .says(datapath);
    ringbell("efa0", "selftest")
        .clean()
        .says("1 checks passed, 0 failed, 2 not run");
    ringbell("efa --fault fail:9:0x0f", "selftest")
        .says("1 failed")
        .says("security group");
}

#[test]
fn lat_and_bw_run_between_processes() {
    let writes = ["lat write -s 100000", "bw write -s 64,200k -I 64 -q 2"]
        .map(|it| is_recent().then_some(it));
    let others = [
        "lat send",
        "bw send -s 32,8928 -I 32 -l 20 -q 2",
        "bw read -s 100k",
    ];
    for test in others.into_iter().chain(writes.into_iter().flatten()) {
        let line = format!("{RINGBELL} {test} -c SRD -n 60 --verify");
        let client = super::pair("efa", &line)
            .says("SRD")
            .says("every byte verified");
        assert!(
            client.text.contains(" 60 ") || client.text.contains(" 120 "),
            "{}",
            client.text
        );
    }
}

#[test]
fn what_an_efa_lacks_is_refused_by_name() {
    for (profile, line, cause) in [
        ("efa", "bw send", "efa_0 is an EFA: add -c SRD"),
        ("efa", "bw send -c SRD -s 8929", "at most 8928 bytes"),
        ("efa", "bw send -c SRD -Q 4", "leave out -Q"),
        ("efa", "bw send -c SRD --compare", "leave out --compare"),
        ("efa", "lat atomic -c SRD", "SRD has no fetch-add"),
        ("efa0", "bw read -c SRD", "READ over SRD"),
        ("roce", "bw send -c SRD", "EFA"),
    ] {
        let outcome = ringbell(profile, &format!("{line} --loopback")).says(cause);
        assert_eq!(outcome.status.code(), Some(1));
    }
}

#[test]
fn doctor_gives_the_datapath_and_its_cure() {
    for (profile, is_direct) in [("efa", is_recent()), ("efa0", false)] {
        let report: Value =
            serde_json::from_str(&ringbell(profile, "doctor --json").clean().text).unwrap();
        let problems = report["problems"].as_array().unwrap().iter();
        let of_nic: Vec<_> = problems
            .filter(|it| it["problem"].as_str().unwrap().contains("efa_0"))
            .map(|it| &it["id"])
            .collect();
        let (datapath, expected) = match is_direct {
            true => ("direct", json!([])),
            false => ("verbs", json!(["efa-not-direct"])),
        };
        assert_eq!(
            (&report["nics"][0]["datapath"], json!(of_nic)),
            (&json!(datapath), expected)
        );
    }
    ringbell("efa", "doctor")
        .clean()
        .says("part 0xefa1: send, read");
}
