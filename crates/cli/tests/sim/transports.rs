//! Unmodified programs run on DC and XRC, and the sim finds no fault with them.

use crate::rig::pairs;
use crate::stock::{RC_TESTS, perftest, uct, ucx};

#[test]
fn xsrq_pingpong() {
    for (options, line) in [
        ("", "ibv_xsrq_pingpong -n 100"),
        ("--profile roce", "ibv_xsrq_pingpong -n 100 -g 1"),
    ] {
        pairs(options, line, |client| _ = client.says("success"));
    }
}

#[test]
fn perftest_on_xrc() {
    for program in ["send_bw", "write_bw", "read_bw", "atomic_bw", "send_lat"] {
        perftest(&format!("ib_{program} -c XRC"));
    }
    perftest("ib_send_bw -c XRC --use_old_post_send");
}

#[test]
fn perftest_on_dc() {
    for program in ["write_bw", "send_bw", "read_bw", "atomic_bw", "write_lat"] {
        perftest(&format!("ib_{program} -c DC"));
    }
    perftest("ib_write_bw -c DC -q 4 -s 200000");
    pairs(
        "--profile roce",
        "ib_write_bw -c DC -x 3 -n 64 -F",
        |client| assert_eq!(client.rows(5)[0][1], 64.0),
    );
}

#[test]
fn ucx_dc_mlx5() {
    ucx("dc_mlx5");
    uct("dc_mlx5", &RC_TESTS);
}
