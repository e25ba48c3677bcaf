//! NIC addresses (iovas) that a process never gives out twice.
//!
//! Linux gives a released key to the next region, and a window's key comes round after 256 bindings.
//! So a key alone cannot tell an old handle from a new one. With an address that has been retired
//! too, the NIC refuses the old handle as out of range.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// Addresses lie in spans of this size, far above any pointer. Regions have the second and windows
/// the third, since one kind may inherit a key from the other.
const SPAN: u64 = 1 << 62;

/// Where each span's first address lies in it.
static OFFSET: AtomicU64 = AtomicU64::new(0);

/// Moves the spans' starts, so that a peer's handle from an earlier run of the program names nothing
/// in this one.
pub(crate) fn randomise(random: u64) {
    OFFSET.store(random % (SPAN / 4), Relaxed);
}

/// Takes `len` addresses from the span at `base`, of which `next` has been used. The first has the
/// place of `like` in a block of `alignment`, a power of two.
fn take(next: &AtomicU64, base: u64, like: u64, len: u64, alignment: u64) -> Option<u64> {
    let place = |used: u64| {
        let from = used.max(OFFSET.load(Relaxed));
        from + (like.wrapping_sub(from) & (alignment - 1))
    };
    let mut start = 0;
    let end = |used| {
        start = place(used);
        start.checked_add(len).filter(|&end| end <= SPAN)
    };
    next.fetch_update(Relaxed, Relaxed, end).ok()?;
    Some(base + start)
}

/// The address of a region of `len` bytes at `pointer`.
///
/// The kernel maps a region with pages no larger than those in which its address and its physical
/// one agree (`ib_umem_find_best_pgsz`), nor than its length. So those bits are the pointer's.
#[cfg(any(test, feature = "verbs"))]
pub(crate) fn for_region(pointer: u64, len: u64) -> Option<u64> {
    const HUGE_PAGE: u64 = 2 << 20;
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let alignment = len.checked_next_power_of_two()?.max(HUGE_PAGE);
    take(&NEXT, SPAN, pointer, len, alignment)
}

/// The address of a binding under `key`, of `len` bytes that its region knows as `address`.
pub(super) fn for_window(key: u32, address: u64, len: u64) -> Option<u64> {
    const CACHE_LINE: u64 = 64;
    // Bindings under different keys may overlap. Windows are bound often, and this way the span
    // lasts 256 times as long.
    static NEXT: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];
    take(
        &NEXT[usize::from(key as u8)],
        2 * SPAN,
        address,
        len,
        CACHE_LINE,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_keeps_its_place_in_the_largest_page_that_it_could_fill() {
        let (pointer, mut end) = (0x7f12_3456_789a, 0);
        for (len, page) in [(1, 2 << 20), (5 << 20, 2 << 20), (1 << 30, 1 << 30)] {
            let address = for_region(pointer, len).unwrap();
            assert_eq!(address % page, pointer % page);
            assert!(address >= end && address >= SPAN);
            end = address + len;
        }
    }

    #[test]
    fn a_span_that_is_used_up_refuses_and_does_not_wrap() {
        let next = AtomicU64::new(SPAN - 64);
        assert_eq!(take(&next, SPAN, 0, 65, 64), None);
        assert_eq!(take(&next, SPAN, 0, 64, 64), Some(2 * SPAN - 64));
        assert_eq!(take(&next, SPAN, 0, 1, 64), None);
        assert_eq!(for_region(0, u64::MAX), None);
    }
}
