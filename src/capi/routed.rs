//! DC and XRC, whose requests each name their destination.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use super::boundary::{call, non_null, set_up};
use super::cq::ringbell_cq;
use super::poll::{reporter, ringbell_report_fn};
use super::region::{hide, inside, ringbell_destination};
use super::request::*;
use super::result::ringbell_result::{self, *};
use super::rq::ringbell_rq;
use super::sq::ringbell_sq;
use crate::arch::Segment;
use crate::ext::dc::DcDestination;
use crate::ext::routed::Routed;
use crate::ext::xrc::XrcDestination;
use crate::mlx5::MASK_24;
use crate::region::registration::RemoteKey;

/// A destination that C keeps in a `ringbell_destination`.
pub(super) trait Packed {
    fn unpack(packed: &ringbell_destination) -> Self;
}

impl Packed for XrcDestination {
    #[inline(always)]
    fn unpack(packed: &ringbell_destination) -> Self {
        // SAFETY: any bytes are a destination.
        *unsafe { inside(packed) }
    }
}

/// C's struct has room only for the vector, so `is_shallow` lies in a reserved bit of its second
/// segment (`mlx5_wqe_av::reserved0`).
const SHALLOW: u64 = 1;

impl Packed for DcDestination {
    #[inline(always)]
    fn unpack(packed: &ringbell_destination) -> Self {
        let mut vector = *packed.get();
        let [reserved, rest] = vector.segments[1].words();
        vector.segments[1] = Segment::new([reserved & !SHALLOW, rest]);
        let is_shallow = reserved & SHALLOW != 0;
        Self { vector, is_shallow }
    }
}

pub(super) fn pack_dc(destination: DcDestination, packed: &mut MaybeUninit<ringbell_destination>) {
    let DcDestination {
        mut vector,
        is_shallow,
    } = destination;
    let [reserved, rest] = vector.segments[1].words();
    vector.segments[1] = Segment::new([reserved & !SHALLOW | u64::from(is_shallow), rest]);
    hide(vector, packed);
}

/// # Safety
/// As for `dispatch`, and the queue's transport is `T`.
#[inline(never)]
pub(super) unsafe fn push<T: Routed<Destination: Packed>>(
    sq: &mut ringbell_sq,
    request: &ringbell_request,
    data: Data<'_>,
) -> Result<(), ringbell_result> {
    // SAFETY: the request's `destination` is null or points to a live one.
    let to = &T::Destination::unpack(non_null(unsafe { request.destination.as_ref() })?);
    // SAFETY: the request's `remote` is null or points to a live address.
    let remote = || unsafe { request.remote() };
    (sq.sender).push::<T, _>(|batch| push_reliable!(batch.to(to), request, data, remote))
}

/// Joins the 48 bytes of an address handle's vector (`mlx5dv_ah::av`) with a DC target's number and
/// access key.
///
/// # Safety
/// `address_vector` has 48 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_destination_init_dc(
    address_vector: *const c_void,
    target: u32,
    access_key: u64,
    destination: Option<&mut MaybeUninit<ringbell_destination>>,
) -> ringbell_result {
    call(|| {
        // SAFETY: `address_vector` is null or has 48 bytes.
        let vector = *non_null(unsafe { address_vector.cast::<[u8; 48]>().as_ref() })?;
        require(target <= MASK_24, RINGBELL_BAD_ARGUMENT)?;
        pack_dc(
            DcDestination::new(vector, target, access_key),
            non_null(destination)?,
        );
        Ok(())
    })
}

/// Names a peer's XRC receive queue. A WRITE, a READ or an atomic needs one too.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_destination_init_xrc(
    srq_number: u32,
    destination: Option<&mut MaybeUninit<ringbell_destination>>,
) -> ringbell_result {
    call(|| {
        require(srq_number <= MASK_24, RINGBELL_BAD_ARGUMENT)?;
        hide([XrcDestination::new(srq_number); 3], non_null(destination)?);
        Ok(())
    })
}

/// Says that `srq` is an XRC receive queue that was created on `cq`, and reserves its depth.
/// `user_index` is the number in bytes 33 to 35 of its CQEs. A DC target needs `ringbell_srq_join`.
///
/// # Safety
/// The queue was created on this completion queue, with that index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_xrc_join(
    cq: Option<&mut ringbell_cq>,
    srq: Option<&ringbell_rq>,
    user_index: u32,
) -> ringbell_result {
    set_up(|| {
        let (cq, queue) = (non_null(cq)?.attached()?, non_null(srq)?.attached_shared()?);
        // SAFETY: the header requires that the queue was created on this CQ, with that index.
        Ok(unsafe { cq.attach_xrc(user_index, queue) }?)
    })
}

/// Parts with an XRC receive queue whose senders have stopped. `report` gets its completions that
/// have not been polled.
///
/// # Safety
/// `report` uses neither queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_xrc_leave(
    cq: Option<&mut ringbell_cq>,
    user_index: u32,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    set_up(|| Ok((non_null(cq)?.attached()?).detach_xrc(user_index, reporter(report, context))?))
}
