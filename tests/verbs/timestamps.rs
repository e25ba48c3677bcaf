//! Each device is asked for the timestamps that it has, and both kinds tell the same time.

use std::time::SystemTime;

use ringbell::verbs::CompletionOptions;
use ringbell::{Clock, Cycles, RC};
use ringbell_sim::Profile;

use crate::Rig;

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

#[test]
fn a_device_with_or_without_real_time_stamps_tells_the_time_of_day() {
    for real_time_timestamps in [true, false] {
        let before = now();
        let rig = Rig::new(Profile {
            real_time_timestamps,
            ..Profile::INFINIBAND
        });
        let options = CompletionOptions {
            timestamps: true,
            ..Default::default()
        };
        let mut cq = rig.device.completion_queue_with(256, &options).unwrap();
        let (mut qp, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp.batch().nop().signal(1).push().unwrap();
        let stamp = rig.settle(&mut cq)[0].unwrap().timestamp();

        let mut plain = rig.device.completion_queue(256).unwrap();
        let mixed = rig.device.queue_pair::<RC>().receive_cq(&mut cq);
        crate::assert_says(mixed.create(&mut plain), "timestamps on both");

        let clock = cq.clock().unwrap();
        assert_eq!(clock == Clock::RealTime, real_time_timestamps);
        assert!((before..=now()).contains(&clock.nanoseconds(stamp)));
    }
}

#[test]
fn one_instant_decodes_alike_on_either_side_of_a_clock_wrap() {
    const SECONDS: u64 = 1_700_000_000;
    const MASK: u64 = (1 << 41) - 1;
    // A cycle takes 2 ns. The clock is read just before its counter wraps, or just after.
    for last_cycles in [MASK - 9, 10] {
        let cycles = Clock::FreeRunning(Cycles {
            nanoseconds: SECONDS * 1_000_000_000,
            last_cycles,
            multiplier: 2 << 23,
            shift: 23,
            mask: MASK,
            ..Default::default()
        });
        for (ahead, real_time) in [
            (50, SECONDS << 32 | 100),
            (-50, (SECONDS - 1) << 32 | 999_999_900),
        ] {
            let stamp = last_cycles.wrapping_add_signed(ahead) & MASK;
            assert_eq!(
                cycles.nanoseconds(stamp),
                Clock::RealTime.nanoseconds(real_time)
            );
        }
    }
}
