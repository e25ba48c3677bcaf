//! Transfers of pages over SRD.

use core::mem::MaybeUninit;

use super::device::ringbell_srd_destination;
use super::post::posting;
use super::queues::ringbell_srd_sq;
use crate::capi::boundary::{call, non_null};
use crate::capi::pages::{page_list, ringbell_page_list};
use crate::capi::poll::ringbell_completion;
use crate::capi::region::{hide, ringbell_region, ringbell_remote_region};
use crate::capi::request::{RINGBELL_OP_READ, RINGBELL_OP_WRITE};
use crate::capi::result::ringbell_result::{self, *};
use crate::efa::Pages;
use crate::efa::wqe::OpType;

/// A checked transfer of pages over SRD, and how far it has come. Its counts are for reading.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct ringbell_srd_pages {
    /// The pages that have not been posted yet.
    pub unposted: usize,
    /// Those that have not been counted yet. The transfer is done when this is 0, and no sooner.
    pub unfinished: usize,
    /// Those that have failed. Each may have moved any part of its bytes, and stops no other.
    pub failed: usize,
    opaque: [u64; 25],
}

/// What `opaque` holds. Zeros are refused.
#[repr(C)]
struct Inside(u64, Pages<'static>);

impl ringbell_srd_pages {
    #[inline(always)]
    fn change<T>(&mut self, change: impl FnOnce(&mut Pages<'static>) -> T) -> Option<T> {
        // SAFETY: C has these only as zeros or from `ringbell_srd_pages_init`.
        let pages = (self.opaque[0] != 0)
            .then(|| unsafe { &mut (*(&raw mut self.opaque).cast::<Inside>()).1 })?;
        let result = change(pages);
        (self.unposted, self.unfinished, self.failed) =
            (pages.remaining(), pages.unfinished(), pages.failed());
        Some(result)
    }
}

/// As `ringbell_pages_init`. But page `i`, whose id is `first_id + i`, has a completion of its own,
/// and the last page's says nothing of the rest.
///
/// # Safety
/// Both lists have `count` indices. They and the local region outlive the transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_pages_init(
    local: Option<&'static ringbell_region>,
    local_pages: Option<&ringbell_page_list>,
    remote: Option<&ringbell_remote_region>,
    remote_pages: Option<&ringbell_page_list>,
    count: usize,
    page_length: u32,
    first_id: u64,
    pages: Option<&mut MaybeUninit<ringbell_srd_pages>>,
) -> ringbell_result {
    call(|| {
        // SAFETY: both lists have `count` indices.
        let list = |list| unsafe { page_list(list, count) };
        let (local, remote, pages) = (
            &non_null(local)?.view,
            non_null(remote)?.into(),
            non_null(pages)?,
        );
        let checked = Pages::new(
            local,
            list(local_pages)?,
            &remote,
            list(remote_pages)?,
            page_length,
            first_id,
        )?;
        let pages = pages.write(ringbell_srd_pages {
            unposted: count,
            unfinished: count,
            failed: 0,
            opaque: [0; 25],
        });
        // SAFETY: C may copy its bytes, padding included, and Rust reads them only as an `Inside`.
        let opaque = unsafe { &mut *(&raw mut pages.opaque).cast::<MaybeUninit<[u64; 25]>>() };
        hide(Inside(1, checked), opaque);
        Ok(())
    })
}

/// Posts a WRITE for as many of the unposted pages as fit. It fails only if it took none. To resume,
/// poll and call it again.
///
/// With `RINGBELL_IMMEDIATE(value)` EVERY page carries the value, and the peer knows that all have
/// landed by counting them.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_write_pages(
    sq: Option<&mut ringbell_srd_sq>,
    pages: Option<&mut ringbell_srd_pages>,
    to: Option<&ringbell_srd_destination>,
    flags: u64,
) -> ringbell_result {
    posting(sq, (OpType::Write, flags), |batch, immediate| {
        let (pages, to) = (non_null(pages)?, &non_null(to)?.0);
        let pushed = pages.change(|pages| batch.write_pages(pages, to, immediate));
        Ok(pushed.ok_or(RINGBELL_BAD_PAGES)?.map(drop)?)
    })
}

/// As `ringbell_srd_write_pages`, with READs into the local pages.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_read_pages(
    sq: Option<&mut ringbell_srd_sq>,
    pages: Option<&mut ringbell_srd_pages>,
    from: Option<&ringbell_srd_destination>,
    flags: u64,
) -> ringbell_result {
    posting(sq, (OpType::Read, flags), |batch, _| {
        let (pages, from) = (non_null(pages)?, &non_null(from)?.0);
        let pushed = pages.change(|pages| batch.read_pages(pages, from));
        Ok(pushed.ok_or(RINGBELL_BAD_PAGES)?.map(drop)?)
    })
}

/// Counts a completion if it is one of these pages', and says whether it was. No other READ or WRITE
/// whose completion comes here may have one of their ids. Null gives false.
///
/// # Safety
/// `completion` is null, or is one that a poll has filled in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_pages_count(
    pages: Option<&mut ringbell_srd_pages>,
    completion: *const ringbell_completion,
) -> bool {
    let (Some(pages), false) = (pages, completion.is_null()) else {
        return false;
    };
    // SAFETY: a poll always sets these.
    let (id, result, operation) = unsafe {
        (
            (*completion).id,
            (*completion).result,
            (*completion).operation,
        )
    };
    let is_transfer = matches!(operation, RINGBELL_OP_READ | RINGBELL_OP_WRITE);
    let page = pages.change(|pages| pages.count_id(id, result != RINGBELL_OK, is_transfer));
    page.flatten().is_some()
}
