//! Many requests in one call.

use core::mem::MaybeUninit;

use super::boundary::{array, given};
use super::post::RINGBELL_MORE;
use super::region::{ringbell_region, ringbell_remote_region};
use super::request::{posting, require};
use super::result::ringbell_result::{self, *};
use super::sq::{RINGBELL_RC, RINGBELL_UD, ringbell_sq};
use crate::{Batch, PostError, RC, RemoteRegion, Transfer};

/// One element of a bulk call. The offsets count from the starts of the call's two regions.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_transfer {
    /// The offset in the local region.
    pub local: u64,
    /// The offset in the remote region.
    pub remote: u64,
    /// The length in bytes, at most 1 GiB.
    pub length: u64,
}

const _: () = assert!(size_of::<ringbell_transfer>() == size_of::<Transfer>());

/// # Safety
/// `transfers` is null, or has `count` elements.
#[inline(always)]
unsafe fn bulk(
    (sq, suits): (Option<&mut ringbell_sq>, impl FnOnce(u32) -> bool),
    (transfers, count): (*const ringbell_transfer, usize),
    (flags, taken): (u64, Option<&mut MaybeUninit<usize>>),
    push: impl FnOnce(&mut Batch<'_>, &[Transfer]) -> Result<usize, ringbell_result>,
) -> ringbell_result {
    let taken = taken.map(|taken| taken.write(0));
    posting(sq, |sq| {
        let taken = given(taken)?;
        require(suits(sq.transport), RINGBELL_WRONG_TRANSPORT)?;
        require(flags & !RINGBELL_MORE == 0, RINGBELL_BAD_ARGUMENT)?;
        // SAFETY: the caller vouches for the array, and the two structs have one layout.
        let transfers = unsafe { array(transfers.cast(), count) }?;
        *taken = sq.sender.push::<RC, _>(|batch| push(batch, transfers))?;
        Ok(flags)
    })
}

/// Posts a WRITE for each transfer, and sets `*taken` to how many. RC and UC.
///
/// It stops short when the ring fills or at a transfer that is not valid, and fails only if it took
/// none. So to resume, call it again with the rest. Transfer `i` has the id `first_id + i`, and only
/// the last one taken is signalled. `flags` is `RINGBELL_MORE` or 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_write_bulk(
    sq: Option<&mut ringbell_sq>,
    local: Option<&ringbell_region>,
    remote: Option<&ringbell_remote_region>,
    transfers: *const ringbell_transfer,
    count: usize,
    first_id: u64,
    flags: u64,
    taken: Option<&mut MaybeUninit<usize>>,
) -> ringbell_result {
    let push = |batch: &mut Batch<'_>, transfers: &[Transfer]| {
        let (local, remote) = (&given(local)?.view, RemoteRegion::from(given(remote)?));
        (batch.write_bulk(local, &remote, transfers, first_id)).map_err(PostError::into)
    };
    let sq = (sq, |transport| transport != RINGBELL_UD);
    // SAFETY: the caller vouches for the array.
    unsafe { bulk(sq, (transfers, count), (flags, taken), push) }
}

/// Posts a READ for each transfer, just as `ringbell_write_bulk` posts WRITEs. RC.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_read_bulk(
    sq: Option<&mut ringbell_sq>,
    local: Option<&ringbell_region>,
    remote: Option<&ringbell_remote_region>,
    transfers: *const ringbell_transfer,
    count: usize,
    first_id: u64,
    flags: u64,
    taken: Option<&mut MaybeUninit<usize>>,
) -> ringbell_result {
    let push = |batch: &mut Batch<'_>, transfers: &[Transfer]| {
        let (local, remote) = (&given(local)?.view, RemoteRegion::from(given(remote)?));
        (batch.read_bulk(local, &remote, transfers, first_id)).map_err(PostError::into)
    };
    let sq = (sq, |transport| transport == RINGBELL_RC);
    // SAFETY: the caller vouches for the array.
    unsafe { bulk(sq, (transfers, count), (flags, taken), push) }
}
