//! Unmodified programs run to completion, also under `ringbell run`, and the sim finds no fault with them.

use crate::rig::{Network, Outcome, Running, pairs, sim};

#[test]
fn devinfo_describes_each_profile() {
    let devinfo = |options| {
        let mut command = sim(options);
        command.args(["ibv_devinfo", "-v"]);
        Running::start(command)
            .finish()
            .clean()
            .says("mlx5_0")
            .says("PORT_ACTIVE")
    };
    assert!(
        !devinfo("")
            .says("link_layer:\t\tInfiniBand")
            .text
            .contains("mlx5_1")
    );
    devinfo("--profile roce")
        .says("link_layer:\t\tEthernet")
        .says("::ffff:192.0.2.1, RoCE v2");
    devinfo("--profile two-devices")
        .says("mlx5_1")
        .says("port_lid:\t\t2");
    devinfo("--profile unequal-limits")
        .says("active_mtu:\t\t1024")
        .says("max_qp_rd_atom:\t\t\t4");
}

/// `RDMA_PREFIX` would prove nothing if the system's libraries were loaded after all.
#[test]
fn the_libraries_come_from_the_chosen_installation() {
    let prefix = std::env::var_os("RDMA_PREFIX").map(|path| std::fs::canonicalize(path).unwrap());
    for (line, libraries) in [
        ("ibv_devinfo", &["libibverbs", "libmlx5"][..]),
        (
            "ib_write_bw --version",
            &["libibverbs", "libmlx5", "librdmacm"],
        ),
        ("fi_pingpong -h", &["libfabric"]),
        ("ucx_info -d", &["libibverbs", "libmlx5", "libuct_ib"]),
    ] {
        let mut command = sim("");
        command.args(["env", "LD_DEBUG=libs"]).args(line.split(' '));
        let log = Network::new().start(command).finish().text;
        for library in libraries {
            let loaded: Vec<_> = log
                .lines()
                .filter_map(|line| line.split_once("calling init: "))
                .filter_map(|(_, path)| std::fs::canonicalize(path).ok())
                .filter(|path| path.to_string_lossy().contains(&format!("/{library}.so")))
                .collect();
            println!("{line}: {loaded:?}");
            assert!(
                matches!(&loaded[..], [only] if prefix.iter().all(|prefix| only.starts_with(prefix))),
                "{line} loaded {loaded:?} as {library}"
            );
        }
    }
}

#[test]
fn pingpongs() {
    for line in [
        "ibv_rc_pingpong",
        "ibv_rc_pingpong -c",
        "ibv_rc_pingpong -e",
        "ibv_rc_pingpong -N",
        "ibv_rc_pingpong -t",
        "ibv_uc_pingpong",
        "ibv_ud_pingpong",
        "ibv_srq_pingpong",
    ] {
        pairs("", line, |client| {
            let client = client.says("1000 iters in");
            assert!(!client.text.contains("invalid data"), "{}", client.text);
            assert!(
                client
                    .through_ringbell()
                    .is_none_or(|[sends, _, done]| sends >= 1000 && done >= 2000)
            );
        });
    }
}

#[test]
fn pingpongs_on_other_profiles() {
    for (options, line) in [
        ("--profile roce", "ibv_rc_pingpong -g 1"),
        ("--profile roce", "ibv_ud_pingpong -g 3"),
        ("--profile no-blueflame,no-real-time", "ibv_rc_pingpong -t"),
        ("--profile no-write-combining", "ibv_rc_pingpong -N"),
        ("--profile no-write-combining", "ibv_ud_pingpong"),
        ("--profile two-devices", "ibv_rc_pingpong -d mlx5_1"),
    ] {
        pairs(options, line, |client| _ = client.says("1000 iters in"));
    }
}

/// Runs a perftest program for 64 iterations.
pub fn perftest(line: &str) {
    // -F: a changing CPU frequency is no reason to withhold the report.
    pairs("", &format!("{line} -n 64 -F"), |client| {
        // The rates go unchecked: on a busy machine perftest fails to time its clock, and prints zeros.
        let rows = client.rows(5);
        assert!(
            !rows.is_empty() && rows.iter().all(|row| row[1] >= 64.0),
            "{}",
            client.text
        );
        if line.ends_with(" -a") {
            assert_eq!(rows[rows.len() - 1][0], 8_388_608.0);
        }
    });
}

#[test]
fn perftest_with_both_posting_apis() {
    for operation in ["write", "read", "send", "atomic"] {
        for measure in ["bw", "lat"] {
            for api in ["", "--use_old_post_send"] {
                perftest(&format!("ib_{operation}_{measure} {api}"));
            }
        }
    }
}

#[test]
fn dci_streams_are_refused_by_name() {
    let network = Network::new();
    let [_server, client] = network.start_pair([""; 2], "ib_write_bw -c DC --log_dci_streams=2 -F");
    client.finish().says("the sim has no DCI streams");
}

#[test]
fn perftest_latency_on_events() {
    for program in ["send_lat", "send_lat -c UD", "read_lat", "atomic_lat"] {
        perftest(&format!("ib_{program} -e"));
    }
}

fn bandwidth_options(program: &str) {
    perftest(&format!("{program} -a"));
    // Only a message that fits is sent inline, hence the second -I.
    for options in ["-q 4", "-l 16", "-I 220", "-I 220 -s 220", "-b", "-c UC"] {
        perftest(&format!("{program} {options}"));
    }
}

#[test]
fn ib_write_bw_options() {
    bandwidth_options("ib_write_bw");
}

#[test]
fn ib_send_bw_options() {
    bandwidth_options("ib_send_bw");
    for options in ["-e", "--use-srq", "-c UD"] {
        perftest(&format!("ib_send_bw {options}"));
    }
}

#[test]
fn without_write_combining_libmlx5_needs_no_further_page() {
    let network = Network::new();
    let options = ["--profile no-write-combining,few-registers"; 2];
    let [_server, client] = network.start_pair(options, "ib_write_bw -q 16 -n 5 -F");
    assert_eq!(client.finish().clean().rows(5).len(), 1);
}

#[test]
fn too_few_registers_are_named() {
    let network = Network::new();
    let options = ["--profile few-registers"; 2];
    let [_server, client] = network.start_pair(options, "ib_write_bw -q 16 -n 5 -F");
    client
        .finish()
        .says("all 8 of the device's pages are in use");
}

#[test]
fn a_long_datagram_stream_loses_nothing() {
    // The server ends only when it has received them all.
    pairs("", "ib_send_bw -c UD -s 64 -n 20000 -F", |client| {
        assert_eq!(client.rows(5)[0][1], 20_000.0)
    });
}

fn ucx_perftest(line: &str) {
    pairs("", &format!("{line} -n 64 -w 8"), |client| {
        let iterations = client.rows(8).last().map(|row| row[0]);
        assert_eq!(iterations, Some(64.0), "{}", client.text);
    });
}

/// UCX sets up an RC connection over a UD transport, so it needs one of those too.
pub fn ucx(transports: &str) {
    for test in ["tag_lat", "tag_bw", "ucp_put_lat", "ucp_put_bw", "ucp_get"] {
        for size in [8, 40_000] {
            ucx_perftest(&format!(
                "env UCX_TLS={transports} ucx_perftest -t {test} -s {size}"
            ));
        }
    }
}

/// The same transport by name, so that UCX cannot have chosen another.
pub fn uct(transport: &str, tests: &[&str]) {
    for test in tests {
        ucx_perftest(&format!(
            "ucx_perftest -d mlx5_0:1 -x {transport} -t {test}"
        ));
    }
}

pub const RC_TESTS: [&str; 5] = [
    "am_lat",
    "put_lat",
    "put_bw -D zcopy -s 4096",
    "get -D bcopy",
    "fadd",
];

#[test]
fn ucx_rc_verbs() {
    ucx("rc_verbs,ud_verbs:aux");
    uct("rc_verbs", &RC_TESTS);
}

#[test]
fn ucx_ud_verbs() {
    ucx("ud_verbs");
}

#[test]
fn ucx_rc_mlx5() {
    ucx("rc_mlx5,ud_mlx5:aux");
    uct("rc_mlx5", &RC_TESTS);
}

#[test]
fn ucx_ud_mlx5() {
    ucx("ud_mlx5");
}

/// UCX 1.13 decodes the basic layout unasked, and so pins the sim's encoder. Later ones read only
/// the enhanced layout, so this runs the system's even under `RDMA_PREFIX`.
#[test]
fn ucx_decodes_compressed_completions() {
    let ucx = |peer: Option<&str>| {
        let mut command = sim("--profile always-compress --trace");
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env_remove("LD_LIBRARY_PATH");
        // Short rings, for many laps. Each message is signalled, and too long to go inside a CQE.
        command.envs([("UCX_RC_TX_CQ_LEN", "256"), ("UCX_RC_RX_QUEUE_LEN", "256")]);
        let line =
            "ucx_perftest -d mlx5_0:1 -x rc_mlx5 -t am_bw -D zcopy -s 256 -O 64 -w 8 -n 2000";
        command.args(line.split(' ')).args(peer);
        command
    };
    let longest_run = |side: &Outcome, what: &str| {
        let text = &side.text;
        assert!(
            !text.contains("failed") && !text.contains("]: rule "),
            "{text}"
        );
        let length = |line: &str| {
            line.split_once(" compresses ")?
                .1
                .strip_suffix(what)?
                .parse()
                .ok()
        };
        text.lines().filter_map(length).max().unwrap_or(0_u32)
    };
    let network = Network::new();
    let alone = network.start(ucx(Some("-l"))).finish().succeeded();
    // A run above 16 has a third array of minis.
    assert!(longest_run(&alone, " requests") > 16 && longest_run(&alone, " receives") > 16);

    let server = network.serve(ucx(None));
    let client = network.start(ucx(Some("127.0.0.1"))).finish().succeeded();
    let server = server.finish().succeeded();
    assert!(longest_run(&client, " requests") > 1 && longest_run(&server, " receives") > 1);
    for side in [alone, client] {
        assert_eq!(side.rows(8).last().map(|row| row[0]), Some(2000.0));
    }
}
