//! `ringbell selftest --report`.

use crate::rig::{Network, Outcome, sim};

fn report(options: &str, more: &str) -> (Outcome, String) {
    let place = tempfile::tempdir().unwrap();
    let mut command = sim(options);
    command.arg(env!("CARGO_BIN_EXE_ringbell"));
    command.args(["selftest", "--report", "report.md", "--seconds", "0.2"]);
    command.args(more.split_whitespace()).current_dir(&place);
    let outcome = Network::new().start(command).finish();
    let text = std::fs::read_to_string(place.path().join("report.md"));
    (outcome, text.unwrap())
}

#[test]
fn a_report_has_everything_and_identifies_nothing() {
    let (outcome, text) = report("--profile roce", "");
    for part in [
        "**The NIC was the software one",
        " 0 failed, 6 not run.\n",
        "## The machine",
        "datapath: direct",
        "datapath: verbs",
        "lone SENDs from",
        "t_avg[usec]",
        "MsgRate[Mpps]",
        " libmlx5\n",
        "every byte verified",
    ] {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
    // The terminal gets the addresses that the file does not.
    let outcome = outcome.clean();
    let gids = outcome
        .text
        .lines()
        .filter(|it| it.trim().starts_with("GID "));
    let gids = gids.map(|line| line.split([' ', ',']).filter(|it| !it.is_empty()).nth(2));
    let gids: Vec<_> = gids.flatten().collect();
    assert!(gids.len() >= 2, "{}", outcome.text);
    for gid in gids {
        assert!(
            gid.parse::<std::net::IpAddr>().is_ok() && !text.contains(gid),
            "{gid}"
        );
    }
}

#[test]
fn a_check_that_hangs_is_reported_and_the_rest_go_on() {
    let (outcome, text) = report("--profile efa0 --fault stall:1:1000s", "--timeout 2");
    assert_eq!(outcome.status.code(), Some(1));
    let (before, after) = text.split_once("FAILED: HUNG, and was killed").unwrap();
    assert!(before.contains("SRD send, ringbell to ringbell"), "{text}");
    assert!(
        after.contains("SRD read") && after.contains("## Latency"),
        "{text}"
    );
}

#[test]
fn with_no_device_the_report_says_so() {
    let (outcome, text) = report("", "-d absent");
    assert_eq!(outcome.status.code(), Some(1));
    assert!(text.contains("**No device could be opened.**"), "{text}");
    assert!(text.contains("there is no NIC to test"), "{text}");
}
