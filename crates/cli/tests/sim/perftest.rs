//! perftest's command lines, through perftest and through ringbell under perftest's names.

use crate::rig::{Network, Outcome, sim};
use serde_json::Value;
use std::path::Path;
use std::process::Command;

const RINGBELL: &str = env!("CARGO_BIN_EXE_ringbell");

/// The first word of `line` is a program of perftest's. If `is_ours`, ringbell takes its name.
fn command(place: &Path, is_ours: bool, options: &str, line: &str) -> Command {
    let (name, rest) = line.split_once(' ').unwrap();
    let link = place.join(name);
    if is_ours && !link.exists() {
        std::os::unix::fs::symlink(RINGBELL, &link).unwrap();
    }
    let mut command = sim(options);
    command.arg(if is_ours { &link } else { Path::new(name) });
    command.args(rest.split_whitespace()).current_dir(place);
    command
}

/// The server's outcome, the client's, and the client's JSON file.
fn pair(is_ours: bool, options: &str, [server, client]: [&str; 2]) -> (Outcome, Outcome, String) {
    let (place, network) = (tempfile::tempdir().unwrap(), Network::new());
    let server = network.serve(command(place.path(), is_ours, options, server));
    let client = format!("{client} 127.0.0.1 --out_json");
    let client = network.start(command(place.path(), is_ours, options, &client));
    let (client, server) = (client.finish().clean(), server.finish().clean());
    let file = std::fs::read_to_string(place.path().join("perftest_out.json"));
    (server, client, file.unwrap())
}

fn alone(options: &str, line: &str) -> Outcome {
    let mut command = sim(options);
    command.arg(RINGBELL).args(line.split(' '));
    Network::new().start(command).finish()
}

/// Each key of a JSON file with its value, as scripts read it: line by line. Debian 12's perftest
/// writes no valid JSON.
fn keys(file: &str) -> Vec<(&str, &str)> {
    fn bare(text: &str) -> &str {
        text.trim_matches([' ', '"', ','])
    }
    let pairs = file.lines().filter_map(|line| line.split_once(':'));
    (pairs.map(|(key, value)| (bare(key), bare(value)))).collect()
}

/// Later versions of perftest say MiB where earlier ones say MB.
fn headings(outcome: &Outcome) -> Vec<String> {
    let line = outcome.text.lines().find(|line| line.contains("#bytes"));
    let words = line.unwrap().split_whitespace();
    words.map(|word| word.replace("MiB", "MB")).collect()
}

#[test]
fn the_same_line_gives_the_same_columns_settings_and_counts() {
    const SAME: &str = "test Device Number_of_qps Transport_type Connection_type Using_SRQ Mtu \
        Link_type Max_inline_data Outstand_reads rdma_cm_QPs CQ_Moderation Post_List MsgSize n_iterations";
    for line in [
        "ib_write_bw -F -s 64",
        "ib_write_bw -F -b -q 2 -n 200 -s 16K --report_gbit -m 1024 -u 18 -S 3 --tclass=106",
        "ib_write_bw -c DC -n 200 -s 4096 -l 8 --pkey_index=0 --disable_pcie_relaxed",
        "ib_read_bw -F -o 4 -n 200 -s 0x100 -c XRC",
        "ib_send_bw -F -c UD -n 200",
        "ib_send_bw -e -r 256 --use-srq -n 200 -s 512 -q 2",
        "ib_atomic_bw -A CMP_AND_SWAP -n 200",
        "ib_write_lat -F -n 20 -s 8",
        "ib_send_lat -R -n 20",
        "ib_read_lat -F -D 1",
    ] {
        let [(_, stock, theirs), (server, client, ours)] =
            [false, true].map(|is_ours| pair(is_ours, "", [line; 2]));
        assert_eq!(headings(&client), headings(&stock), "{line}");
        assert_eq!(server.rows(4), client.rows(4), "{line}");
        let ([row], [stock_row]) = (&client.rows(4)[..], &stock.rows(4)[..]) else {
            panic!("{line}: {}\n{}", client.text, stock.text);
        };
        assert_eq!(
            (row.len(), row[0]),
            (stock_row.len(), stock_row[0]),
            "{line}"
        );

        let (ours, theirs) = (keys(&ours), keys(&theirs));
        let results = theirs.iter().skip_while(|(key, _)| *key != "results");
        for (key, _) in results {
            let count = ours.iter().filter(|it| it.0 == *key).count();
            assert_eq!(count, 1, "{line}: {key}");
        }
        // Before version 6, perftest counted the iterations of one QP.
        let varies = |key| key == "n_iterations" && (line.contains("-D") || line.contains("-q"));
        let is_same = |key| SAME.split_whitespace().any(|it| it == key) && !varies(key);
        let same: Vec<_> = theirs.iter().filter(|(key, _)| is_same(*key)).collect();
        assert!(same.len() >= 9, "{theirs:?}");
        for setting in same {
            assert!(ours.contains(setting), "{line}: {setting:?} in {ours:?}");
        }
    }
}

/// As NVIDIA's ngc_multinode_perf does it.
#[test]
fn a_cluster_script_finds_its_figures() {
    let place = tempfile::tempdir().unwrap();
    let help = command(place.path(), true, "", "ib_read_bw --help");
    let help = Network::new().start(help).finish().clean();
    help.says("--connection=<RC/XRC/DC/SRD>");

    let line = "ib_write_bw -d mlx5_0 -s 65536 -D 1 -p 10000 -F -c RC --report_gbit -b -q 4";
    let (server, _, file) = pair(true, "", [&format!("{line} --output=bandwidth"), line]);
    let results = &serde_json::from_str::<Value>(&file).unwrap()["results"];
    let [average, rate] = ["BW_average", "MsgRate"].map(|key| results[key].as_f64().unwrap());
    assert!(
        (server.rows(1)[0][0] - average).abs() < 1e-5,
        "{}",
        server.text
    );
    assert!(
        (average - rate * 65536.0 * 8.0 / 1e3).abs() < 1e-3,
        "{file}"
    );
    assert_eq!(file.matches("BW_average").count(), 1);

    let line = "ib_send_lat -s 2 -D 1 -F";
    let (server, _, file) = pair(true, "", [&format!("{line} --output=latency"), line]);
    let mean = keys(&file).into_iter().filter(|it| it.0.contains("t_avg"));
    let mean: Vec<f64> = mean.map(|it| it.1.parse().unwrap()).collect();
    assert_eq!(server.rows(1), [mean]);
}

#[test]
fn every_byte_arrives_under_each_option() {
    for test in [
        "bw write -b -q 2 -s 1,5k -l 1,4",
        "bw read -b -o 3 -m 256 -s 3k",
        "bw read -b -s 256k",
        "bw atomic -b -q 2",
        "bw send -b -r 4 -e --send_with_imm -s 9k",
        "bw send -b -c UD -r 8 -m 512 -a",
        "bw write --write_with_imm --use-srq -q 3 -s 100",
        "bw send -c XRC -b -q 3 -s 16,5k",
        "bw write -c XRC -m 1024 -s 5k",
        "bw compare-swap -c XRC -o 1",
        "bw send -c DC -b -q 3 -s 16,5k -S 2 -u 16",
        "bw read -c DC -o 2 -m 2048 -s 5k",
        "bw write -R -x 0 -T 96 -u 17 -o 2 -s 5k",
        "bw write -D 0.2 -f 0.05 -b -s 64",
        "bw send --compare --send_with_imm --use_old_post_send -m 512 -S 1 -s 2k",
        "lat send -c DC -e",
        "lat write -c XRC",
        "lat send --use-srq",
    ] {
        let outcome = alone(
            "--profile roce",
            &format!("{test} --loopback --verify -n 40"),
        );
        outcome.clean().says("every byte verified");
    }
    // Without --verify, all QPs share one SRQ.
    for transport in ["RC --use-srq", "XRC", "DC"] {
        let line = format!("bw send -c {transport} -b -q 5 -r 16 -n 100 -s 8 --loopback --csv");
        alone("", &line).clean().says("\n8,500,");
    }
}

#[test]
fn settings_are_perftests_unless_they_are_chosen() {
    let info = |profile, line: &str| {
        let text = alone(profile, &format!("{line} --loopback --json -n 5"))
            .clean()
            .text;
        serde_json::from_str::<Value>(&text).unwrap()["test_info"].take()
    };
    for (line, order) in [
        ("bw write", "ON"),
        ("lat send", "ON"),
        ("lat write", "OFF"),
        ("bw write --disable_pcie", "OFF"),
    ] {
        assert_eq!(info("", line)["PCIe_relax_order"], order, "{line}");
    }
    let partitions = "--profile partitions";
    assert_eq!(info(partitions, "lat send --pkey_index 1")["pkey_index"], 1);
    let absent = alone(partitions, "lat send --pkey_index 99 --loopback");
    absent.says("no P_Key at --pkey_index 99");
}

#[test]
fn huge_pages_are_used_or_asked_for() {
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
    let free = memory
        .lines()
        .find_map(|it| it.strip_prefix("HugePages_Free:"));
    let outcome = alone("", "bw write --loopback --use_hugepages --verify -n 5 -t 4");
    match free.map_or(0, |it| it.trim().parse().unwrap()) {
        0..4 => outcome.says("raise vm.nr_hugepages"),
        _ => outcome.clean(),
    };
}

#[test]
fn an_endless_run_gives_rows_until_it_is_interrupted() {
    let (place, network) = (tempfile::tempdir().unwrap(), Network::new());
    let line = "ib_write_bw --run_inf -D 0.05 -s 64 --loopback --out_json_file=row.json";
    let running = network.start(command(place.path(), true, "", line));
    let mut seen = std::collections::BTreeSet::new();
    crate::rig::wait_for("three rows", || {
        seen.extend(
            std::fs::read(place.path().join("row.json"))
                .ok()
                .filter(|it| !it.is_empty()),
        );
        seen.len() >= 3
    });
    // SAFETY: the process is a child that has not been waited for.
    unsafe { libc::kill(running.child.id() as i32, libc::SIGINT) };
    let outcome = running.finish();
    assert!(outcome.rows(5).len() >= 3, "{}", outcome.text);
    assert_eq!(outcome.status.code(), Some(130));
}

#[test]
fn an_endless_run_ends_with_its_reader() {
    let mut command = sim("");
    let script = "$0 bw write --run_infinitely -D 0.05 -s 64 --loopback | head -n 4";
    command.args(["sh", "-c", script, RINGBELL]);
    let outcome = Network::new().start(command).finish().succeeded();
    outcome.says("Broken pipe");
}

#[test]
fn each_option_that_perftest_lists_works_or_is_refused_by_name() {
    let mut options = std::collections::BTreeSet::new();
    for program in [
        "ib_write_bw",
        "ib_send_bw",
        "ib_atomic_bw",
        "ib_send_lat",
        "ib_read_lat",
    ] {
        let help = Command::new(program).arg("--help").output().unwrap().stdout;
        let help = String::from_utf8(help).unwrap();
        let starts = help
            .lines()
            .filter(|line| line.trim_start().starts_with('-'));
        let words = starts.flat_map(|line| {
            line.split([' ', '=', '\t', ','])
                .filter(|it| !it.is_empty())
                .take(2)
        });
        options.extend(words.filter(|word| word.starts_with('-')).map(String::from));
    }
    assert!(options.len() > 80, "{options:?}");
    for option in options {
        // With no device of this name, an option that works gets no further.
        let line = ["bw", "write", "-d", "absent", &option, "1"];
        let said = Command::new(RINGBELL).args(line).output().unwrap().stderr;
        let said = String::from_utf8(said).unwrap();
        assert!(
            !said.contains("unexpected argument") && !said.contains("ambiguous"),
            "{said}"
        );
    }
    for (line, cause) in [
        (
            "bw write -O",
            "-O, --dualport is not offered: a test has one port",
        ),
        ("bw write --rate_limit=10", "--rate_limit is not offered"),
        ("bw write --use-null", "--use-null-mr is not offered"),
        (
            "bw write --report",
            "--report is ambiguous: it could be --report_gbits, ",
        ),
        ("bw write -e", "add --write_with_imm"),
        ("bw write -m 1500", "choose from [256, "),
        ("bw write --use_cuda_dmabuf", "needs --use_cuda"),
        ("bw write -D 4 -f 2", "less than half of -D"),
        ("bw write --output=latency", "only lat"),
        ("lat write -b", "are for bw"),
        ("bw write -c DC --compare", "run perftest"),
        ("bw write --loopback -n 5 -w 1e9", "below the limit of -w"),
    ] {
        assert!(!alone("", line).says(cause).status.success());
    }
}
