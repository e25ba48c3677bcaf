//! Sizes, for people.

pub fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let whole = |&(shift, _): &(u32, _)| bytes != 0 && bytes.trailing_zeros() >= shift;
    let (shift, unit) = units.into_iter().find(whole).unwrap_or((0, "bytes"));
    format!("{} {unit}", bytes >> shift)
}
