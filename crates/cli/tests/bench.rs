//! What `ringbell bench` prints, and how it fails. These need rdma-core and valgrind.

use serde_json::Value;
use std::collections::BTreeSet;
use std::process::{Command, Output};

const CLASSIC: [&str; 2] = ["libmlx5-classic", "libmlx5-classic-lockless"];
const EXTENDED: [&str; 2] = ["libmlx5-ex", "libmlx5-ex-lockless"];
const NO_LIBRARY: &str = "--libmlx5 libmlx5-absent.so";

/// The command, set to take one sample.
fn bench(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringbell"));
    command.arg("bench").args(arguments.split_whitespace());
    if !arguments.contains("--seconds") {
        command.arg("--seconds=0");
    }
    command
}

/// Standard output and standard error, of a run that must end as `succeeds` says.
#[track_caller]
fn run(command: &mut Command, succeeds: bool) -> [String; 2] {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.success(), succeeds, "{status}\n{stdout}{stderr}");
    assert!(succeeds || stdout.is_empty(), "{stdout}");
    assert!(!stderr.contains("panicked"), "{stderr}");
    [stdout, stderr]
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&run(command.arg("--json"), true)[0]).unwrap()
}

fn cells(report: &Value) -> &[Value] {
    report["cases"].as_array().unwrap()
}

fn keys(report: &Value) -> BTreeSet<(&str, u64, &str)> {
    let keys = cells(report).iter().map(|cell| {
        let text = |field: &str| cell[field].as_str().unwrap();
        (text("case"), cell["batch"].as_u64().unwrap(), text("path"))
    });
    let keys: BTreeSet<_> = keys.collect();
    assert_eq!(keys.len(), cells(report).len(), "a cell is repeated");
    keys
}

#[test]
fn every_case_runs_on_every_path_that_has_calls_for_it() {
    let rows: [(&[u64], &str); _] = [
        (
            &[1],
            "inline8 inline64 inline-varied send read fetch-add ud-send poll-empty",
        ),
        (&[16], "write-sliced recv srq-recv poll-send-mixed"),
        (&[64], "write-bulk"),
        (&[1, 16], "poll-send poll-recv poll-recv-small"),
        (&[1, 16, 64], "write"),
    ];
    let mut expected = BTreeSet::new();
    for (batches, cases) in rows {
        for case in cases.split(' ') {
            let extended = EXTENDED
                .iter()
                .filter(|_| !matches!(case, "recv" | "srq-recv"));
            for path in extended.chain(&CLASSIC).chain(&["ringbell"]) {
                expected.extend(batches.iter().map(|&batch| (case, batch, *path)));
            }
        }
    }
    let report = json(&mut bench(""));
    assert_eq!(keys(&report), expected);
    for cell in cells(&report) {
        assert!(cell["ns"].is_f64() && cell["median_ns"].is_f64(), "{cell}");
        assert!(cell.get("instructions").is_none(), "{cell}");
    }
    assert!(
        report["libmlx5"]
            .as_str()
            .unwrap()
            .starts_with("libmlx5.so.1")
    );
    assert!(
        report["notice"]
            .as_str()
            .unwrap()
            .contains("CPU costs on a software NIC")
    );
    assert!(["portable", "avx2", "avx512", "neon"].contains(&report["simd"].as_str().unwrap()));
}

#[test]
fn the_speedup_is_against_the_fastest_libmlx5() {
    let report = json(&mut bench("--case send"));
    let ns = |cell: &Value| cell["ns"].as_f64().unwrap();
    let [ours, peers @ ..] = cells(&report) else {
        panic!("no cells")
    };
    assert_eq!((ours["path"].as_str(), peers.len()), (Some("ringbell"), 4));
    let fastest = peers.iter().map(ns).fold(f64::INFINITY, f64::min);
    assert!((ours["speedup"].as_f64().unwrap() - fastest / ns(ours)).abs() < 0.001);
    assert!(peers.iter().all(|peer| peer.get("speedup").is_none()));
}

#[test]
fn the_table_has_a_row_for_each_case_and_says_what_it_measures() {
    let [table, _] = run(&mut bench("--case write-bulk,recv"), true);
    for phrase in [
        "CPU:",
        "libmlx5.so.1",
        "Bulk SIMD:",
        "ex-lockless",
        "CPU costs on a software NIC",
    ] {
        assert!(table.contains(phrase), "no `{phrase}` in\n{table}");
    }
    for (start, spreads, gaps) in [("write-bulk 64 ", 5, 0), ("recv 16 ", 3, 2)] {
        let mut rows = table
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows
            .find(|words| words.join(" ").starts_with(start))
            .expect(&table);
        assert_eq!(
            row.iter().filter(|word| word.ends_with('%')).count(),
            spreads,
            "{table}"
        );
        assert_eq!(
            row.iter().filter(|word| **word == "-").count(),
            gaps,
            "{table}"
        );
        assert!(row.last().unwrap().ends_with('x'), "{table}");
    }
}

#[test]
fn filters_combine() {
    let report = json(&mut bench(
        "--case write --case poll-send,send --batch 16 --path libmlx5-ex",
    ));
    let expected = [("write", 16, "libmlx5-ex"), ("poll-send", 16, "libmlx5-ex")];
    assert_eq!(keys(&report), expected.into());
}

#[test]
fn without_libmlx5_it_measures_ringbell_and_names_the_packages() {
    let arguments = format!("--case send {NO_LIBRARY}");
    let [table, advice] = run(&mut bench(&arguments), true);
    assert!(
        table.contains("ringbell") && !table.contains("libmlx5"),
        "{table}"
    );
    for phrase in [
        "libmlx5-absent.so",
        "libibverbs1",
        "ibverbs-providers",
        "rdma-core",
    ] {
        assert!(advice.contains(phrase), "{advice}");
    }
    let report = json(&mut bench(&arguments));
    assert_eq!(keys(&report), [("send", 1, "ringbell")].into());
    assert!(report["libmlx5"].is_null() && cells(&report)[0].get("speedup").is_none());
}

#[test]
fn instructions_are_counted_alike_whatever_the_environment_tells_libmlx5() {
    let counts = |command: &mut Command| {
        let report = json(command);
        let count = |cell: &Value| cell["instructions"].as_f64().unwrap();
        <[f64; 5]>::try_from(cells(&report).iter().map(count).collect::<Vec<_>>()).unwrap()
    };
    let command = || bench("--case send --instructions");
    let usual = counts(&mut command());
    let [
        ringbell,
        classic,
        extended,
        classic_lockless,
        extended_lockless,
    ] = usual;
    assert!(
        ringbell > 0.0 && classic > classic_lockless && extended > extended_lockless,
        "{usual:?}"
    );
    let settings = [("MLX5_SINGLE_THREADED", "1"), ("MLX5_SHUT_UP_BF", "1")];
    assert_eq!(counts(command().envs(settings)), usual);
}

#[test]
fn instructions_without_valgrind_say_what_to_install() {
    let empty = tempfile::tempdir().unwrap();
    let [_, error] = run(
        bench("--case send --instructions").env("PATH", empty.path()),
        false,
    );
    assert!(error.contains("install the package valgrind"), "{error}");
}

#[test]
fn bad_options_are_refused_with_the_reason() {
    for (arguments, reason) in [
        ("--case wirte", "write-bulk"),
        ("--path ucx", "libmlx5-classic"),
        ("--case send --batch 7", "nothing matches"),
        ("--case recv --path libmlx5-ex", "nothing matches"),
        ("--seconds=-1", "negative"),
        ("--seconds soon", "invalid value 'soon'"),
        (
            &format!("--path ringbell,libmlx5-ex {NO_LIBRARY}"),
            "ibverbs-providers",
        ),
    ] {
        let [_, error] = run(&mut bench(arguments), false);
        assert!(error.contains(reason), "`{arguments}` gave: {error}");
    }
}
