//! Timestamps as nanoseconds.

use ringbell::{Clock, Cycles};

#[test]
fn a_real_time_stamp_is_seconds_and_nanoseconds() {
    assert_eq!(Clock::RealTime.nanoseconds(3 << 32 | 25), 3_000_000_025);
}

#[test]
fn cycles_count_both_ways_across_the_counters_wrap() {
    // 1.25 ns a cycle, and the last count was at 1,000,000.75 ns.
    for last_cycles in [0, 0x7fff, 0xfffe] {
        let clock = Clock::FreeRunning(Cycles {
            nanoseconds: 1_000_000,
            last_cycles,
            fraction: 3,
            multiplier: 5,
            shift: 2,
            mask: 0xffff,
        });
        let after =
            |cycles: i64| clock.nanoseconds(last_cycles.wrapping_add_signed(cycles) & 0xffff);
        let expected = [1_000_000, 1_000_002, 1_000_125, 1_040_959];
        assert_eq!([0, 1, 100, 0x7fff].map(after), expected);
        assert_eq!(
            [-1, -100, -0x8000].map(after),
            [1_000_000, 999_876, 959_041]
        );
    }
}
