//! Many requests in one call.

use core::mem::MaybeUninit;

use super::boundary::{array, call, non_null};
use super::post::RINGBELL_MORE;
use super::region::{
    ringbell_destination, ringbell_region, ringbell_remote_region, ringbell_slice,
};
use super::request::{posting, require};
use super::result::ringbell_result::{self, *};
use super::sq::{RINGBELL_RC, RINGBELL_UD, ringbell_sq};
use crate::bulk::writer::Transfer;
use crate::error::PostError;
use crate::queue::send::batch::Batch;
use crate::queue::transport::{RC, UD};
use crate::region::remote::RemoteRegion;
use crate::untyped::c_queue::CQueue;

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
        let taken = non_null(taken)?;
        require(suits(sq.transport), RINGBELL_WRONG_TRANSPORT)?;
        require(flags & !RINGBELL_MORE == 0, RINGBELL_BAD_ARGUMENT)?;
        // SAFETY: `transfers` is null or has `count` elements, and the two structs have one layout.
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
///
/// # Safety
/// `transfers` has `count` elements.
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
        let (local, remote) = (
            &non_null(local)?.view,
            RemoteRegion::from(non_null(remote)?),
        );
        (batch.write_bulk(local, &remote, transfers, first_id)).map_err(PostError::into)
    };
    let sq = (sq, super::sq::connected);
    // SAFETY: `transfers` is null or has `count` elements.
    unsafe { bulk(sq, (transfers, count), (flags, taken), push) }
}

/// Posts a READ for each transfer, just as `ringbell_write_bulk` posts WRITEs. RC.
///
/// # Safety
/// `transfers` has `count` elements.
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
        let (local, remote) = (
            &non_null(local)?.view,
            RemoteRegion::from(non_null(remote)?),
        );
        (batch.read_bulk(local, &remote, transfers, first_id)).map_err(PostError::into)
    };
    let sq = (sq, |transport| transport == RINGBELL_RC);
    // SAFETY: `transfers` is null or has `count` elements.
    unsafe { bulk(sq, (transfers, count), (flags, taken), push) }
}

/// One datagram of a burst.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_datagram {
    /// Its data.
    pub data: ringbell_slice,
    /// Where it goes.
    pub to: *const ringbell_destination,
}

/// Posts each datagram, just as `ringbell_write_bulk` posts WRITEs. UD.
///
/// # Safety
/// `datagrams` has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_send_burst(
    sq: Option<&mut ringbell_sq>,
    datagrams: *const ringbell_datagram,
    count: usize,
    first_id: u64,
    flags: u64,
    taken: Option<&mut MaybeUninit<usize>>,
) -> ringbell_result {
    let taken = taken.map(|taken| taken.write(0));
    posting(sq, |sq| {
        let taken = non_null(taken)?;
        require(sq.transport == RINGBELL_UD, RINGBELL_WRONG_TRANSPORT)?;
        require(flags & !RINGBELL_MORE == 0, RINGBELL_BAD_ARGUMENT)?;
        // SAFETY: `datagrams` is null or has `count` elements, and each destination is null or live.
        let all = unsafe {
            (array(datagrams, count)?.iter())
                .map_while(|one| Some((one.data.get(), one.to.as_ref()?.get())))
        };
        *taken = (sq.sender).push::<UD, _>(|batch| batch.send_burst(all, first_id))?;
        require(*taken != 0 || count == 0, RINGBELL_NULL_POINTER)?;
        Ok(flags)
    })
}

/// As `ringbell_ring` for each queue, with fewer barriers. A queue may be listed twice.
///
/// # Safety
/// `sqs` has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ring_all(
    sqs: *const *mut ringbell_sq,
    count: usize,
) -> ringbell_result {
    call(|| {
        // SAFETY: `sqs` is null or has `count` elements, and an optional reference is a pointer.
        let sqs = unsafe { array(sqs.cast::<Option<&ringbell_sq>>(), count) }?;
        require(sqs.iter().all(Option::is_some), RINGBELL_NULL_POINTER)?;
        CQueue::ring_all(sqs.iter().flatten().map(|sq| &sq.sender));
        Ok(())
    })
}
