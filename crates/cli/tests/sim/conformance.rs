//! The verbs behave as their man pages say, on libmlx5 and on ringbell's verbs calls. Each
//! case is a C function in `verbs/`.

use crate::rig::{Network, Outcome, Running, launcher, sim};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Who serves the program's posts and polls.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Stock,
    Run,
    Header,
}

const HEADERS: &str = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../../include");
const LIBRARY: &str = concat!(env!("OUT_DIR"), "/libringbell.so");

fn build(name: &str, options: &[&str]) -> PathBuf {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sim/verbs");
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    // Test processes that run side by side each build it, and swap it in whole.
    let fresh = program.with_extension(std::process::id().to_string());
    let files = sources.read_dir().unwrap().map(|file| file.unwrap().path());
    let mut cc = Command::new("cc");
    cc.args("-Wall -Wextra -Wno-missing-field-initializers -Werror -rdynamic -o".split(' '));
    cc.arg(&fresh)
        .args(files.filter(|file| file.extension().is_some_and(|it| it == "c")));
    cc.args(options)
        .args(["-libverbs", "-lmlx5", "-ldl", "-pthread"]);
    assert!(
        cc.status().expect("cannot run cc").success(),
        "the tests need libibverbs-dev and ibverbs-providers"
    );
    std::fs::rename(fresh, &program).unwrap();
    program
}

fn run(case: &str, way: Way, options: &str) -> Outcome {
    static PLAIN: LazyLock<PathBuf> = LazyLock::new(|| build("verbs-cases", &[]));
    static PORTED: LazyLock<PathBuf> = LazyLock::new(|| {
        build(
            "ported-cases",
            &["-DRINGBELL_REPLACE_VERBS", HEADERS, LIBRARY],
        )
    });
    let program = if way == Way::Header { &PORTED } else { &PLAIN };
    run_program(program, case, way, options)
}

fn run_program(program: &Path, case: &str, way: Way, options: &str) -> Outcome {
    eprintln!("{way:?} {options}");
    let options = format!("--fabric test-{}-{case:.30} {options}", std::process::id());
    let mut command = launcher(&options, way == Way::Run);
    command.arg(program).arg(case);
    Running::start(command)
        .finish()
        .succeeded()
        .says("case passed")
}

#[test]
fn a_small_message_reaches_a_region_with_an_iova() {
    for way in [Way::Run, Way::Header] {
        run("a_small_message_reaches_a_region_with_an_iova", way, "").clean();
    }
}

#[test]
fn devx_connections_mapped_dma_bufs_and_multicast_keep_working() {
    let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/libbeyond_the_sim.so");
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sim/programs"));
    cc.args("-Wall -Wextra -Werror -shared -fPIC beyond_the_sim.c".split(' '));
    cc.args(["-Wl,--version-script=beyond_the_sim.map", "-o", library]);
    assert!(cc.status().unwrap().success());
    let program = build("beyond-cases", &[library]);
    for case in [
        "a_qp_that_devx_connected_posts",
        "a_small_message_reaches_a_mapped_dma_buf",
        "a_qp_in_a_multicast_group_works_on_after_a_refused_destroy",
    ] {
        run_program(&program, case, Way::Stock, "").clean();
        let swapped = run_program(&program, case, Way::Run, "").clean();
        assert_eq!(swapped.through_ringbell(), Some([1, 1, 2]));
    }
    let case = "a_small_message_spares_other_memory_at_the_iova";
    run_program(&program, case, Way::Run, "").clean();
}

/// AddressSanitizer ends a program that asks the allocator about anything but a whole block.
#[test]
fn attaching_an_srq_stays_within_its_allocation() {
    let program = build(
        "sanitized-cases",
        &["-fsanitize=address", "-static-libasan"],
    );
    let case = "a_closed_qp_leaves_no_completion_and_keeps_no_shared_receive";
    run_program(&program, case, Way::Run, "");
}

#[test]
fn the_stats_count_exactly_and_say_what_stayed() {
    let stats = |case| run(case, Way::Run, "");
    assert_eq!(
        stats("threads_share_qps_registers_and_a_cq").through_ringbell(),
        Some([8000, 0, 8000])
    );
    assert_eq!(
        stats("events_follow_polls_and_resizes").through_ringbell(),
        Some([300, 0, 300])
    );
    assert_eq!(
        stats("an_aborted_or_refused_batch_posts_nothing").through_ringbell(),
        Some([1, 0, 1])
    );
    stats("dc_joins_a_cq_and_an_srq_that_rc_uses")
        .says("through ringbell: 300 sends, 602 receives, 900 completions")
        .says("300 completions that shared a CQ")
        .says("its transport is not RC, UC or UD");
}

#[test]
fn qps_are_made_and_served_on_any_machine() {
    let case = "forty_qps_all_get_a_doorbell";
    for profile in ["no-write-combining", "few-registers", "no-blueflame"] {
        let options = format!("--profile {profile}");
        run(case, Way::Header, &options);
        let counts = run(case, Way::Run, &options).through_ringbell();
        assert_eq!(counts, Some([40, 0, 40]));
    }
}

#[test]
fn the_blueflame_variables_leave_qps_with_ringbell() {
    let outcome = run("the_blueflame_variables_are_obeyed", Way::Run, "");
    assert_eq!(outcome.through_ringbell(), Some([24, 0, 24]));
}

#[test]
fn an_srq_stays_ringbells_whatever_cqs_come_later() {
    run("an_srq_in_use_takes_qps_on_any_cq", Way::Run, "")
        .says("through ringbell: 0 sends, 51 receives, 50 completions");
}

#[test]
fn raw_ethernet_shares_a_cq() {
    for case in [
        "a_flow_tag_is_not_taken_for_a_qp_number",
        "an_entry_that_is_half_written_survives_the_first_poll",
    ] {
        ways(case).for_each(|way| _ = run(case, way, "--profile roce").clean());
    }
}

#[test]
fn a_qp_with_a_flow_is_busy_and_not_reset() {
    run(
        "a_qp_with_a_flow_is_busy_and_not_reset",
        Way::Run,
        "--profile roce",
    );
}

#[test]
fn the_header_swap_attaches_the_qps_of_rdma_cm() {
    let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/endpoints");
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sim/programs"));
    cc.args("-Wall -Wextra -Werror endpoints.c -lrdmacm -libverbs -pthread".split(' '));
    cc.args([HEADERS, LIBRARY, "-o", program]);
    assert!(cc.status().unwrap().success());
    for options in ["", "--profile roce,no-write-combining"] {
        let mut command = sim(options);
        command.arg(program);
        let outcome = Network::new().start(command).finish().succeeded();
        outcome.says("all endpoints were attached");
    }
}

fn ways(case: &str) -> impl Iterator<Item = Way> {
    // These write requests into the ring of a QP that ringbell would have taken.
    let count = match case {
        "the_request_after_a_bind_needs_the_small_fence" => 1,
        "a_malformed_wqe_is_named" => 2,
        _ => 3,
    };
    [Way::Stock, Way::Run, Way::Header].into_iter().take(count)
}

/// Each case runs each way, on InfiniBand and on RoCE. The sim must say the listed things, or else
/// nothing.
macro_rules! cases {
    ($($case:ident $(with $options:literal)? $(says $($message:literal),+)?;)*) => {$(
        #[test]
        fn $case() {
            for (way, link) in ways(stringify!($case)).flat_map(|way| [(way, "infiniband"), (way, "roce")]) {
                let outcome = run(stringify!($case), way, &format!(concat!("--profile {} ", $($options)?), link));
                match &[$($($message),+)?] as &[&str] {
                    [] => outcome.clean(),
                    messages => messages.iter().fold(outcome, |outcome, message| outcome.says(message)),
                };
            }
        }
    )*};
}

cases! {
    device_port_gid_and_pkey_queries says "there is no port 2";
    transitions_need_their_attributes says "from RESET to INIT needs IBV_QP_PORT", "does not take IBV_QP_SQ_PSN", "not a valid transition";
    a_qp_reports_what_was_set;
    objects_in_use_are_busy says "still uses CQ", "still uses SRQ";
    registration_checks_its_arguments says "need the local write right", "are not all mapped and writable";
    a_region_is_addressed_by_its_iova;
    reregistration_changes_range_rights_and_domain says "lacks the REMOTE_WRITE right", "another protection domain";
    thread_and_parent_domains_carry_traffic;
    a_reply_goes_back_through_an_ah_made_from_the_completion;
    a_failed_datagram_stops_only_the_send_queue says "no region has lkey";
    queues_keep_to_the_limits_of_the_device says "there is no completion vector 8", "a period of 4096 us";
    unsupported_verbs_fail_like_the_kernel says "no on-demand paging", "no multicast";
    churn_leaks_no_descriptor;
    two_devices_reach_each_other with "--profile two-devices";
    fields_that_an_opcode_does_not_use_are_not_read;
    blueflame_is_there;
    blueflame_is_absent with "--profile no-blueflame";
    timestamps_are_real_time;
    timestamps_are_only_free_running with "--profile no-real-time";

    completion_events_are_one_shot;
    solicited_arming_ignores_other_completions;
    destroying_a_queue_withdraws_its_unread_events;
    an_srq_reports_its_limit_and_the_last_wqe says "cannot be resized";
    a_drained_qp_holds_its_sends;
    a_cq_resizes_with_its_completions says "more than the new size";
    a_cq_cannot_shrink_below_what_was_just_posted says "holds 6 completions";
    a_cq_overrun_is_fatal says "rule 14 (CQ overrun)";
    a_cut_link_is_a_port_event with "--fault cut:1";

    small_sends_arrive_inside_the_cqe;
    a_bad_rkey_fails_both_sides says "rule 7 (protection)", "no region has rkey 0xbad", "WRITE 8 bytes remote[";
    a_short_receive_fails_both_sides says "a message of 100 bytes arrived for a receive of 99";
    rnr_retries_run_out;
    endless_rnr_retries_wait_for_the_receive;
    a_wrong_psn_or_address_exhausts_the_retries;
    a_reset_qp_works_again;
    a_malformed_wqe_is_named says "rule 2 (data segment)", "a byte count of 0", "index 0 SEND ds 2 signalled data[0 bytes";

    a_dc_target_outlives_an_initiator_with_the_wrong_key says "not the DC target's access key", "from RTR to ERR is not a valid";
    dc_messages_from_several_processes_arrive_once_and_in_order;
    an_xrc_request_takes_the_cq_and_memory_of_the_srq_that_it_names says "the XRC domain has no SRQ";
    a_type_1_window_opens_its_range_to_any_qp says "outside window", "lacks the REMOTE_READ right", "not bound with that key";
    a_type_2_window_is_bound_to_its_qp_until_invalidated says "is still bound", "not bound to this QP", "is bound to QP";
    a_window_cannot_exceed_its_region says "lie outside lkey", "lacks the LOCAL_WRITE right";
    the_request_after_a_bind_needs_the_small_fence says "rule 4 (fence)";
    a_profile_can_lack_dc_xrc_and_windows with "--profile no-dc,no-xrc,no-windows";
    dc_joins_a_cq_and_an_srq_that_rc_uses;

    a_refused_list_stops_at_its_bad_request;
    inline_data_of_each_length_arrives_alone;
    a_null_region_gives_zeros_and_takes_nothing;
    the_extended_calls_post_and_report_every_operation;
    an_aborted_or_refused_batch_posts_nothing;
    a_datagram_takes_its_address_before_or_after_its_data;
    a_closed_qp_leaves_no_completion_and_keeps_no_shared_receive says "still uses SRQ";
    threads_share_qps_registers_and_a_cq;
    events_follow_polls_and_resizes;
    the_posting_apis_take_turns;
    a_reset_waits_for_a_poll_that_posts;
    a_cq_of_a_thread_domain_keeps_its_lock;
    a_batch_survives_a_move_from_rts_to_rts;
    a_qp_may_be_reset_in_the_middle_of_its_batch;
    a_resize_waits_for_a_poll_that_makes_a_first_post;
    a_reset_waits_for_a_poll_of_libmlx5_that_posts;
    a_cq_of_one_thread_lets_a_qp_go_in_the_middle_of_a_poll;
    receives_keep_their_lock_when_libmlx5_has_their_cq;

    closing_a_qp_touches_no_buffer;
    a_reused_key_names_only_its_new_region;
    an_srq_in_use_takes_qps_on_any_cq;
    a_resize_before_the_first_poll_raises_no_event;
    a_failed_qp_takes_only_what_it_took_before;
    refusals_come_in_the_order_of_libmlx5;
    the_nic_fails_what_a_transport_does_not_have says "rule";
    the_blueflame_variables_are_obeyed;
    a_shared_register_is_rung_by_one_thread_at_a_time;

    threads_poll_resize_and_churn_and_each_id_comes_once;
    threads_race_to_the_first_use_of_a_cq;
    threads_set_up_while_one_forks;

    every_operation_crosses_processes;
    atomics_from_several_processes_add_up;
    a_dead_peer_means_retry_exceeded;
    a_peer_may_exit_as_soon_as_it_has_received;
    a_send_posted_just_before_exit_arrives;
}
