//! Asking the device for compressed CQEs.

use ringbell::verbs::{CompletionOptions, CompletionQueue, sys};
use ringbell::{Capacity, RC, Wake};
use ringbell_sim::{Compression, Config, Log, Profile};

use crate::{Rig, assert_says};

fn options() -> CompletionOptions {
    CompletionOptions {
        compression: true,
        ..Default::default()
    }
}

fn logging(profile: Profile) -> Rig {
    Rig::new(Config {
        log: Log::Keep,
        ..profile.into()
    })
}

fn has_compressed(rig: &Rig, what: &str) -> bool {
    let log = rig.nic.sim().take_log();
    log.iter()
        .any(|line| line.contains("compresses") && line.ends_with(what))
}

/// Whether the NIC compressed any of several laps of completions.
fn run_laps(rig: &Rig, cq: &mut CompletionQueue) -> bool {
    let (mut qp, _) = rig.device.queue_pair::<RC>().create(cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    for first in (0..2000).step_by(50) {
        (first..first + 50).for_each(|id| qp.batch().nop().signal(id).push().unwrap());
        assert_eq!(rig.succeeded(cq), Vec::from_iter(first..first + 50));
    }
    has_compressed(rig, "requests")
}

#[test]
fn only_a_queue_that_asks_is_compressed() {
    let rig = logging(Profile::INFINIBAND);
    assert!(!run_laps(
        &rig,
        &mut rig.device.completion_queue(511).unwrap()
    ));
    assert!(run_laps(
        &rig,
        &mut rig.device.completion_queue_with(511, &options()).unwrap()
    ));
}

#[test]
fn an_adopted_queue_is_expanded() {
    let rig = logging(Profile::INFINIBAND);
    let mut request = sys::ibv_cq_init_attr_ex {
        cqe: 511,
        ..Default::default()
    };
    let mut mlx5 = sys::mlx5dv_cq_init_attr {
        comp_mask: (sys::MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE
            | sys::MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE)
            .into(),
        cqe_comp_res_format: 2,
        cqe_size: 128,
        ..Default::default()
    };
    // SAFETY: the context is open. The queue is new, goes with the device, and has no other poller.
    let mut cq = unsafe {
        let api = sys::Mlx5::new("libmlx5.so.1").unwrap();
        let theirs = api.mlx5dv_create_cq((*rig.device.as_raw()).context, &mut request, &mut mlx5);
        (rig.device
            .adopt_compressed_completion_queue(theirs.cast(), Capacity::Reserved))
        .unwrap()
    };
    assert!(run_laps(&rig, &mut cq));
}

#[test]
fn a_run_raises_an_event_and_forbids_sleep_until_it_is_polled() {
    let rig = logging(Profile::INFINIBAND);
    let options = CompletionOptions {
        events: true,
        ..options()
    };
    let mut cq = rig.device.completion_queue_with(511, &options).unwrap();
    let (mut qp, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    assert!(cq.arm(Wake::Any).unwrap());
    (0..40).for_each(|id| qp.batch().nop().signal(id).push().unwrap());
    rig.nic.sim().run();
    let log = rig.nic.sim().take_log().join("\n");
    assert!(
        log.contains("compresses") && log.contains("event Completion"),
        "{log}"
    );
    for id in 0..40 {
        assert!(!cq.arm(Wake::Any).unwrap());
        assert_eq!(cq.poll_one().unwrap().unwrap().id(), id);
    }
    assert!(cq.arm(Wake::Any).unwrap());
}

#[test]
fn it_is_refused_with_timestamps() {
    let rig = Rig::new(Profile::INFINIBAND);
    let options = CompletionOptions {
        timestamps: true,
        ..options()
    };
    assert_says(
        rig.device.completion_queue_with(511, &options),
        "have no timestamps",
    );
}

#[test]
fn a_device_that_lacks_it_says_so() {
    let rig = Rig::new(Profile {
        compression: Compression::Never,
        ..Profile::INFINIBAND
    });
    assert_says(
        rig.device.completion_queue_with(511, &options()),
        "CQE compression",
    );
    // SAFETY: a null queue is allowed.
    let adopted = unsafe {
        (rig.device).adopt_compressed_completion_queue(std::ptr::null_mut(), Capacity::Reserved)
    };
    assert_says(adopted, "CQE compression");
}

#[cfg(feature = "ethernet")]
#[test]
fn frames_arrive_whole_on_plain_and_striding_queues() {
    use ringbell::verbs::FrameOptions;
    use ringbell::{Access, Ethernet};

    for (buffers, strides, stride_bytes) in [(64, 1, 2048), (4, 512, 64)] {
        let rig = logging(Profile::ROCE);
        let options = FrameOptions {
            buffers,
            strides,
            stride_bytes,
            compression: true,
            ..Default::default()
        };
        let inbox = (rig
            .device
            .allocate(options.region_len(), Access::LOCAL_WRITE))
        .unwrap();
        let outbox = rig.device.allocate(4096, Access::empty()).unwrap();
        let sent = Vec::from_iter((0..4096).map(|at| (at % 251) as u8));
        outbox.write(0, &sent).unwrap();
        let mut frames = rig.device.frame_queue(&inbox, &options).unwrap();
        assert_says(frames.clock(), "have no timestamps");
        let mut cq = rig.device.completion_queue(512).unwrap();
        let mut qp = (rig.device.queue_pair::<Ethernet>().create_sender(&mut cq)).unwrap();
        let range = |nth: usize| nth % 999..nth % 999 + 60 + nth * 37 % 900;
        for first in (0..4400).step_by(40) {
            for nth in first..first + 40 {
                let frame = outbox.slice(range(nth)).unwrap();
                qp.batch().send_whole_frame(frame).signal(0).push().unwrap();
            }
            assert_eq!(rig.succeeded(&mut cq).len(), 40);
            for nth in first..first + 40 {
                let frame = frames.poll().unwrap().unwrap();
                let mut bytes = vec![0; frame.range().len()];
                inbox.read(frame.range().start, &mut bytes).unwrap();
                assert_eq!(bytes, sent[range(nth)]);
                frames.release(frame).unwrap();
            }
            assert!(frames.poll().unwrap().is_none());
        }
        assert!(has_compressed(&rig, "receives"));
    }
}
