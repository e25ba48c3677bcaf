//! Stock programs on the sim as an EFA, through the stock libefa.

mod commands;
mod run;

use crate::rig::{Network, Outcome, Running, sim};

/// Runs a server and its client to a clean end, and returns what the client left.
fn pair(profile: &str, line: &str) -> Outcome {
    let options = format!("--profile {profile}");
    eprintln!("ringbell sim {options} -- {line}");
    let network = Network::new();
    let [server, client] = network.start_pair([&options; 2], line);
    let client = client.finish().clean();
    server.finish().clean();
    client
}

fn alone(profile: &str, program: &str) -> Outcome {
    let mut command = sim(&format!("--profile {profile}"));
    command.arg(program);
    Running::start(command).finish()
}

fn perftest(profile: &str, program: &str, size: u32, flags: &str) {
    let line = format!("{program} -c SRD -x 0 -F -n 300 -s {size} {flags}");
    let rows = pair(profile, &line).rows(5);
    assert_eq!(rows[0][..2], [size.into(), 300.0]);
}

#[test]
fn the_device_is_an_efa() {
    alone("efa", "ibv_devinfo")
        .clean()
        .says("efa_0")
        .says("61345");
    alone("efa0,two-devices", "ibv_devinfo")
        .clean()
        .says("efa_1")
        .says("61344");
}

#[test]
fn traits_of_the_other_device_are_refused() {
    alone("efa,roce", "true").says("an EFA takes only two-devices");
    alone("long-ids", "true").says("need the profile efa");
}

#[test]
fn perftest_runs_over_srd() {
    perftest("efa", "ib_send_bw", 8928, "-l 20 -t 100");
    perftest("efa", "ib_send_lat", 32, "-I 32");
    perftest("efa,cq-doorbells", "ib_read_bw", 200_000, "");
    perftest("efa0", "ib_send_bw", 64, "-q 1 --use_old_post_send");
}

#[test]
fn ud_runs_on_events() {
    pair("efa", "ibv_ud_pingpong -e -g 0 -n 50").says("50 iters");
}

#[test]
fn libfabric_checks_its_data() {
    for endpoint in ["rdm", "dgram"] {
        pair(
            "efa",
            &format!("fi_pingpong -p efa -e {endpoint} -I 20 -S 1024 -c"),
        )
        .says("=20");
    }
}

/// Debian 12's libefa has neither WRITE nor long WQEs, and its UCX has no `srd`.
mod on_recent_packages {
    use super::*;

    #[test]
    #[ignore = "needs `make test-sim-conda`"]
    fn long_wqes_and_ids() {
        perftest("efa,long-ids", "ib_send_bw", 80, "-I 80 -l 20 -t 100");
    }

    #[test]
    #[ignore = "needs `make test-sim-conda`"]
    fn libfabric_drives_its_own_rings() {
        for profile in ["efa", "efa,short-wqes,cq-doorbells", "efa0"] {
            pair(profile, "fi_pingpong -p efa -e rdm -I 10 -S 8000 -c").says("=10");
        }
    }

    #[test]
    #[ignore = "needs `make test-sim-conda`"]
    fn ucx_runs_over_srd() {
        for test in [
            "am_lat",
            "am_bw -D bcopy -s 4000",
            "put_bw -D zcopy -s 100000",
            "get -D zcopy -s 4096",
        ] {
            let rows = pair(
                "efa",
                &format!("ucx_perftest -d efa_0:1 -x srd -n 200 -w 10 -t {test}"),
            )
            .rows(8);
            assert_eq!(rows.last().unwrap()[0], 200.0);
        }
    }
}
