//! What `ringbell bench` prints, and how it fails. These need rdma-core, UCX and valgrind.

use serde_json::Value;
use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Output};

const CLASSIC: [&str; 2] = ["libmlx5-classic", "libmlx5-classic-lockless"];
const EXTENDED: [&str; 2] = ["libmlx5-ex", "libmlx5-ex-lockless"];
const NO_LIBRARY: &str = "--libmlx5 libmlx5-absent.so --ucx libuct-absent.so";

/// The command, set to take one sample.
fn bench(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringbell"));
    command.arg("bench");
    if !arguments.contains("--seconds") {
        command.arg("--seconds=0");
    }
    command.args(arguments.split_whitespace());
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

/// The first cell of `path`.
#[track_caller]
fn cell<'a>(report: &'a Value, path: &str) -> &'a Value {
    let found = cells(report).iter().find(|cell| cell["path"] == path);
    found.expect(path)
}

#[track_caller]
fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().expect(key)
}

#[track_caller]
fn number(object: &Value, key: &str) -> f64 {
    object[key].as_f64().expect(key)
}

fn keys(report: &Value) -> BTreeSet<(&str, u64, &str)> {
    let keys = cells(report).iter().map(|cell| {
        let batch = cell["batch"].as_u64().unwrap();
        (text(cell, "case"), batch, text(cell, "path"))
    });
    let keys: BTreeSet<_> = keys.collect();
    assert_eq!(keys.len(), cells(report).len(), "a cell is repeated");
    keys
}

/// Each row's cases, their batch sizes, and whether UCT has calls for them.
type Rows<'a> = &'a [(&'a str, &'a [u64], bool)];

/// Runs `rows`, and expects ringbell and each peer that has calls for them. Other paths may be there.
#[track_caller]
fn run_rows(rows: Rows) -> Value {
    let mut expected = BTreeSet::new();
    for &(cases, batches, on_ucx) in rows {
        for case in cases.split(' ') {
            let mut paths = [&["ringbell"][..], &CLASSIC].concat();
            if !matches!(case, "recv" | "srq-recv") {
                paths.extend(EXTENDED);
            }
            paths.extend(on_ucx.then_some("ucx"));
            for path in paths {
                expected.extend(batches.iter().map(|&batch| (case, batch, path)));
            }
        }
    }
    let cases: Vec<_> = rows.iter().map(|row| row.0.replace(' ', ",")).collect();
    let report = json(&mut bench(&format!("--case {}", cases.join(","))));
    let mut found = keys(&report);
    found.retain(|key| !key.2.starts_with("ringbell-"));
    assert_eq!(found, expected);
    for cell in cells(&report) {
        let [best, median, slow] = ["ns", "median_ns", "p90_ns"].map(|key| number(cell, key));
        assert!(best <= median && median <= slow, "{cell}");
        assert!(cell.get("instructions").is_none(), "{cell}");
        let levels: &[_] = match (text(cell, "path"), text(cell, "case")) {
            (path, _) if !path.starts_with("ringbell") => &[None],
            (_, "write-bulk" | "write-pages") => &["portable", "avx2", "avx512", "neon"].map(Some),
            _ => &[Some("portable")],
        };
        assert!(levels.contains(&cell["simd"].as_str()), "{cell}");
    }
    report
}

#[test]
fn every_hot_case_runs_on_every_path_that_has_calls_for_it() {
    let report = run_rows(&[
        ("write", &[1], true),
        ("write", &[16, 64], false),
        ("inline8 inline64 inline-varied", &[1], true),
        ("send read fetch-add poll-empty", &[1], true),
        ("ud-send", &[1], false),
        ("write-sliced recv srq-recv", &[16], false),
        ("write-bulk", &[64], false),
        ("poll-send", &[1, 16], true),
        ("poll-send-mixed", &[16], true),
        ("poll-recv poll-recv-small", &[1, 16], false),
    ]);
    assert!(text(&report, "libmlx5").starts_with("libmlx5.so.1"));
    assert!(text(&report, "ucx").starts_with("1."));
    assert!(text(&report, "notice").contains("CPU costs on a software NIC"));
}

#[test]
fn completions_come_from_another_core_or_the_run_says_why_not() {
    let mut alone = Command::new("taskset");
    let cpu = rustix::thread::sched_getcpu().to_string();
    alone.args(["--cpu-list", &cpu, env!("CARGO_BIN_EXE_ringbell")]);
    let [_, error] = run(alone.args(["bench", "--case=poll-send-other-core"]), false);
    assert!(error.contains("need two cores"), "{error}");

    let probe = bench("--case poll-send-other-core --no-peers").output();
    if String::from_utf8_lossy(&probe.unwrap().stderr).contains("need two cores") {
        // Two hardware threads may be one core.
        assert!(std::thread::available_parallelism().unwrap().get() <= 2);
        let notice = b"NOT TESTED: the other-core rows, since this machine has one core\n";
        return std::io::stderr().write_all(notice).unwrap();
    }
    let report = run_rows(&[
        ("poll-send-other-core", &[1, 16], true),
        ("poll-recv-other-core", &[16], false),
    ]);
    assert_ne!(number(&report, "pinned_to"), number(&report, "other_cpu"));
}

// A debug build is too slow for thousands of QPs. `make test-instructions` runs those.
#[test]
fn many_qps_take_turns_and_their_bookkeeping_is_told() {
    let report = run_rows(&[
        ("write-qps1 write-qps64", &[1], true),
        ("poll-send-qps1 poll-send-qps64", &[16], true),
    ]);
    for cell in cells(&report) {
        assert!(text(cell, "case").ends_with(&format!("qps{}", cell["qps"])));
    }
    let kept = report["bookkeeping"].as_array().unwrap();
    for path in CLASSIC.iter().chain(&EXTENDED).chain(&["ringbell"]) {
        let entry = kept.iter().find(|it| it["path"] == *path).expect(path);
        // Each send needs its id, and none needs a whole block.
        let per_send = number(entry, "bytes_per_qp") / number(entry, "send_depth");
        assert!((8.0..64.0).contains(&per_send), "{entry}");
    }
}

#[test]
fn speedups_are_against_the_fastest_libmlx5_and_against_ucx() {
    let report = json(&mut bench("--case send"));
    let ns = |path| number(cell(&report, path), "ns");
    let libmlx5 = CLASSIC.into_iter().chain(EXTENDED);
    let fastest = libmlx5.clone().map(ns).fold(f64::INFINITY, f64::min);
    for (path, key, peer) in [
        ("ringbell", "speedup", fastest),
        ("ringbell", "speedup_ucx", ns("ucx")),
        ("ucx", "speedup", fastest),
    ] {
        assert!((number(cell(&report, path), key) - peer / ns(path)).abs() < 0.001);
    }
    for path in libmlx5 {
        assert!(cell(&report, path).get("speedup").is_none());
    }
}

#[test]
fn the_parts_add_up_to_a_lone_write_and_to_a_batch() {
    let arguments = "--case write,poll-send --batch 1,64 --path ringbell --instructions";
    let report = json(&mut bench(arguments));
    let ([lone, long, poll], [build, doorbell, polled]) = (
        cells(&report).as_array().unwrap(),
        report["parts"].as_array().unwrap().as_array().unwrap(),
    );
    let names = [build, doorbell, polled].map(|part| text(part, "case"));
    assert_eq!(names, ["build", "doorbell", "poll"]);
    for key in ["ns", "instructions"] {
        let of = |cell| number(cell, key);
        assert!((of(build) + of(doorbell) - of(lone)).abs() < 0.01);
        assert!((of(build) + of(doorbell) / 64.0 - of(long)).abs() < 0.01);
        assert_eq!(of(polled), of(poll));
    }
}

#[test]
fn the_table_has_a_row_for_each_case_and_says_what_it_measures() {
    let paths = [&["ringbell", "ucx"][..], &CLASSIC, &EXTENDED].concat();
    let arguments = format!("--case send,recv --path {}", paths.join(","));
    let [table, _] = run(&mut bench(&arguments), true);
    for phrase in [
        "CPU:",
        "libmlx5.so.1",
        "UCX:",
        "ex-lockless",
        "CPU costs on a software NIC",
    ] {
        assert!(table.contains(phrase), "no `{phrase}` in\n{table}");
    }
    // The numbers of spreads, gaps and ratios.
    for (start, expected) in [
        ("send 1 portable ", [6, 0, 2]),
        ("recv 16 portable ", [3, 4, 1]),
    ] {
        let mut rows = (table.lines()).map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|words| words.join(" ").starts_with(start));
        let row = row.expect(&table);
        let count = |end| row.iter().filter(|word| word.ends_with(end)).count();
        assert_eq!(['%', '-', 'x'].map(count), expected, "{table}");
    }
}

#[test]
fn csv_has_a_line_for_each_cell() {
    let [csv, _] = run(&mut bench("--case send --path ringbell,ucx --csv"), true);
    let lines: Vec<Vec<_>> = csv.lines().map(|it| it.split(',').collect()).collect();
    let [header, ours, theirs] = lines.as_array().expect(&csv);
    assert_eq!(header[..5], ["case", "batch", "path", "qps", "ns"]);
    for (line, path) in [(ours, "ringbell"), (theirs, "ucx")] {
        assert_eq!(
            (&line[..3], line.len()),
            (&["send", "1", path][..], header.len())
        );
        assert!(line[4].parse::<f64>().is_ok(), "{csv}");
    }
}

#[test]
fn the_plot_shows_each_row_and_its_time() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("costs.svg");
    let report = json(bench("--case send,poll-empty --plot").arg(&file));
    let svg = std::fs::read_to_string(file).unwrap();
    assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"));
    let time = format!("\n{:.1}\n", number(cell(&report, "ringbell"), "ns"));
    for phrase in [
        "send \u{d7}1",
        "poll-empty",
        "libmlx5",
        "software NIC",
        &time,
    ] {
        assert!(svg.contains(phrase), "no `{phrase}` in\n{svg}");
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
fn without_peers_it_measures_ringbell_and_names_the_packages() {
    let arguments = format!("--case send {NO_LIBRARY}");
    let [table, advice] = run(&mut bench(&arguments), true);
    assert!(
        table.contains("ringbell") && !table.contains("  libmlx5"),
        "{table}"
    );
    for phrase in [
        "libmlx5-absent.so",
        "libibverbs1",
        "ibverbs-providers",
        "rdma-core",
        "libuct-absent.so",
        "libucx0",
    ] {
        assert!(advice.contains(phrase), "{advice}");
    }
    let report = json(&mut bench(&arguments));
    assert!(
        keys(&report)
            .iter()
            .all(|key| key.2.starts_with("ringbell"))
    );
    assert!(report["libmlx5"].is_null() && cells(&report)[0].get("speedup").is_none());
}

#[test]
fn instructions_are_counted_alike_whatever_the_environment_tells_the_peers() {
    let counts = |command: &mut Command| {
        let report = json(command);
        let paths = [
            "ringbell",
            CLASSIC[0],
            EXTENDED[0],
            CLASSIC[1],
            EXTENDED[1],
            "ucx",
        ];
        paths.map(|path| number(cell(&report, path), "instructions"))
    };
    let command = || bench("--case send --instructions");
    let usual = counts(&mut command());
    let [
        ringbell,
        classic,
        extended,
        classic_lockless,
        extended_lockless,
        _,
    ] = usual;
    assert!(
        ringbell > 0.0 && classic > classic_lockless && extended > extended_lockless,
        "{usual:?}"
    );
    let settings = [
        ("MLX5_SINGLE_THREADED", "1"),
        ("MLX5_SHUT_UP_BF", "1"),
        ("UCX_RC_MLX5_TX_CQ_MODERATION", "1"),
    ];
    assert_eq!(counts(command().envs(settings)), usual);
}

#[test]
fn fences_are_counted_in_the_program_and_in_each_library() {
    let report = json(&mut bench("--case write --batch 1,16 --instructions"));
    let fences = |path: &str, batch: u64| {
        let mut row = cells(&report).iter().filter(|cell| cell["batch"] == batch);
        number(row.find(|it| it["path"] == path).expect(path), "fences")
    };
    // On Arm the barrier before the record is an instruction too.
    let record = f64::from(cfg!(target_arch = "aarch64"));
    for (path, batch, expected) in [
        ("ringbell", 1, record + 1.0),
        ("ucx", 1, record + 1.0),
        ("ringbell", 16, (record + 2.0) / 16.0),
        ("ringbell-c", 16, (record + 2.0) / 16.0),
        (CLASSIC[1], 1, record + 2.0),
    ] {
        let found = fences(path, batch);
        assert!((found - expected).abs() < 0.01, "{path}, {batch}: {found}");
    }
    assert!(
        fences(CLASSIC[0], 1) > fences(CLASSIC[1], 1),
        "a lock counts"
    );

    let [table, _] = run(
        &mut bench("--case send --path ringbell --instructions"),
        true,
    );
    let (_, rest) = table.split_once("Fences per request").expect(&table);
    assert!(rest.contains(&format!(" {:.2}\n", record + 1.0)), "{table}");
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
        ("--path mpi", "libmlx5-classic"),
        ("--plot costs.png", "must end in .svg"),
        ("--plot absent/costs.svg", "directory does not exist"),
        ("--json --csv", "cannot be used with"),
        ("--path ucx --ucx libuct-absent.so", "libucx0"),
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

#[test]
fn the_srd_rows_verify_on_ringbell_and_libefa() {
    let posts = "srd-send,srd-inline8,srd-write,srd-write-pages,srd-read,srd-recv";
    let cases = format!("--case {posts},srd-poll-send,srd-poll-recv,srd-poll-empty");
    let report = json(&mut bench(&cases));
    let rows = |path| keys(&report).iter().filter(|key| key.2 == path).count();
    assert_eq!((rows("ringbell"), rows("libefa-classic")), (12, 8));
    // Debian 12's libefa has no WRITE.
    assert!(matches!(rows("libefa-ex"), 8 | 11));
    assert!(number(cell(&report, "ringbell"), "speedup") > 0.0);
    assert!(report["libmlx5"].is_null() && text(&report, "libefa").starts_with("libefa.so"));
}
