//! Transfers of pages, and counting their arrival.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;

use super::boundary::{array, call, non_null};
use super::cq::ringbell_cq;
use super::poll::{negated, reporter, ringbell_report_fn};
use super::post::{RINGBELL_HAS_IMMEDIATE, RINGBELL_MORE};
use super::region::{hide, ringbell_region, ringbell_remote_region};
use super::request::{posting, require};
use super::result::ringbell_result::{self, *};
use super::rq::{Queue, ringbell_rq};
use super::sq::{RINGBELL_RC, ringbell_sq};
use crate::bulk::pages::{PageImmediate, PageList, Pages};
use crate::queue::srq::SharedReceiveQueue;
use crate::queue::transport::RC;

/// With `RINGBELL_IMMEDIATE(value)`: every page carries the value, and not only the last.
pub const RINGBELL_EACH_PAGE: u64 = 0x10;

/// The id of each receive that `ringbell_refill` posts.
pub const RINGBELL_BUFFERLESS: u64 = 0xffff_ffff_ffff_ffff;
const _: () = assert!(RINGBELL_BUFFERLESS == SharedReceiveQueue::BUFFERLESS);

/// Where pages lie in a region: page `i` starts at `offset + indices[i] * stride`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_page_list {
    /// The offset of index 0 in the region.
    pub offset: u64,
    /// The index of each page, in the order of posting.
    pub indices: *const u32,
    /// The bytes from one index to the next.
    pub stride: u32,
}

/// A checked transfer of pages, and how much of it has been posted.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct ringbell_pages {
    opaque: [u64; 24],
}

impl ringbell_pages {
    #[inline(always)]
    fn get(&mut self) -> Result<&mut Pages<'static>, ringbell_result> {
        require(self.opaque[0] != 0, RINGBELL_BAD_PAGES)?;
        // SAFETY: C has these only as zeros or from `ringbell_pages_init`, which puts a reference
        // first.
        Ok(unsafe { &mut *core::ptr::from_mut(self).cast() })
    }
}

/// # Safety
/// The list's `indices` is null, or has `count` elements that last for `'i`.
pub(super) unsafe fn page_list<'i>(
    list: Option<&ringbell_page_list>,
    count: usize,
) -> Result<PageList<'i>, ringbell_result> {
    let list = non_null(list)?;
    Ok(PageList {
        offset: list.offset,
        stride: list.stride,
        // SAFETY: the caller promises the same.
        indices: unsafe { array(list.indices, count) }?,
    })
}

/// Pairs `count` pages of `page_length` bytes, and checks that each lies within its region. The
/// local region and both arrays of indices must stay as they are while `pages` is posted.
///
/// Page `i` has the id `first_id + i`, and only the last page's completion is reported. A QP works
/// in order, so the id of the first failure also says how many pages finished.
///
/// # Safety
/// Both lists have `count` indices. They and the local region outlive the transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_pages_init(
    local: Option<&ringbell_region>,
    local_pages: Option<&ringbell_page_list>,
    remote: Option<&ringbell_remote_region>,
    remote_pages: Option<&ringbell_page_list>,
    count: usize,
    page_length: u32,
    first_id: u64,
    pages: Option<&mut MaybeUninit<ringbell_pages>>,
) -> ringbell_result {
    call(|| {
        // SAFETY: both lists have `count` indices.
        let list = |list| unsafe { page_list(list, count) };
        let (local, remote, pages) = (
            &non_null(local)?.view,
            non_null(remote)?.into(),
            non_null(pages)?,
        );
        let (ours, theirs) = (list(local_pages)?, list(remote_pages)?);
        let checked = Pages::new(local, ours, &remote, theirs, page_length, first_id)?;
        hide(checked, pages);
        Ok(())
    })
}

#[inline(always)]
fn post_pages(
    sq: Option<&mut ringbell_sq>,
    pages: Option<&mut ringbell_pages>,
    remaining: Option<&mut MaybeUninit<usize>>,
    push: impl FnOnce(&mut ringbell_sq, &mut Pages<'_>) -> Result<u64, ringbell_result>,
) -> ringbell_result {
    posting(sq, |sq| {
        let (pages, remaining) = (non_null(pages)?.get()?, non_null(remaining)?);
        let pushed = push(sq, pages);
        remaining.write(pages.remaining());
        pushed
    })
}

/// Posts a WRITE for as many of the remaining pages as fit, and sets `*remaining`. It fails only if
/// it took none. To resume, poll and call it again. RC and UC.
///
/// `flags` may have `RINGBELL_MORE`, `RINGBELL_IMMEDIATE(value)` and `RINGBELL_EACH_PAGE`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_write_pages(
    sq: Option<&mut ringbell_sq>,
    pages: Option<&mut ringbell_pages>,
    flags: u64,
    remaining: Option<&mut MaybeUninit<usize>>,
) -> ringbell_result {
    const ON_EACH: u64 = RINGBELL_HAS_IMMEDIATE | RINGBELL_EACH_PAGE;
    post_pages(sq, pages, remaining, |sq, pages| {
        let connected = super::sq::connected(sq.transport);
        require(connected, RINGBELL_WRONG_TRANSPORT)?;
        let immediate = match (flags & 0xffff_ffff & !RINGBELL_MORE, (flags >> 32) as u32) {
            (0, 0) => PageImmediate::None,
            (RINGBELL_HAS_IMMEDIATE, value) => PageImmediate::Last(value),
            (ON_EACH, value) => PageImmediate::Each(value),
            _ => return Err(RINGBELL_BAD_ARGUMENT),
        };
        (sq.sender).push::<RC, _>(|batch| batch.write_pages(pages, immediate))?;
        Ok(flags)
    })
}

/// As `ringbell_write_pages`, with READs into the local pages. `flags` is `RINGBELL_MORE` or 0. RC.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_read_pages(
    sq: Option<&mut ringbell_sq>,
    pages: Option<&mut ringbell_pages>,
    flags: u64,
    remaining: Option<&mut MaybeUninit<usize>>,
) -> ringbell_result {
    post_pages(sq, pages, remaining, |sq, pages| {
        require(sq.transport == RINGBELL_RC, RINGBELL_WRONG_TRANSPORT)?;
        require(flags & !RINGBELL_MORE == 0, RINGBELL_BAD_ARGUMENT)?;
        sq.sender.push::<RC, _>(|batch| batch.read_pages(pages))?;
        Ok(flags)
    })
}

fn shared(
    rq: Option<&mut ringbell_rq>,
) -> Result<&mut SharedReceiveQueue<'static>, ringbell_result> {
    match non_null(rq)?.queue {
        // SAFETY: the queue lives as long as its handle, which is its only user.
        Queue::Shared(mut queue) => Ok(unsafe { queue.as_mut() }),
        _ => Err(RINGBELL_MISMATCH),
    }
}

/// Fills a shared receive queue with receives that have no buffer, for WRITEs with immediate.
/// Returns how many it posted, or a `ringbell_result` negated.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_refill(srq: Option<&mut ringbell_rq>) -> c_int {
    shared(srq).map_or_else(|refusal| negated(refusal), |srq| srq.refill() as c_int)
}

/// Takes up to `max` completions, refills `srq`, and returns how many there were, or a
/// `ringbell_result` negated.
///
/// A WRITE that took a bufferless receive adds one to `counts[immediate]`. Every other completion
/// goes to `other`, as does such a WRITE if its immediate is `tags` or more.
///
/// # Safety
/// `counts` has `tags` elements. `other` touches neither them nor either queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_poll_immediates(
    cq: Option<&mut ringbell_cq>,
    max: c_int,
    counts: *mut u64,
    tags: u32,
    srq: Option<&mut ringbell_rq>,
    other: ringbell_report_fn,
    context: *mut c_void,
) -> c_int {
    let poll = || {
        let (cq, srq) = (non_null(cq)?.core(), shared(srq)?);
        let max = usize::try_from(max).map_err(|_| RINGBELL_BAD_ARGUMENT)?;
        require(!counts.is_null(), RINGBELL_NULL_POINTER)?;
        // SAFETY: `counts` is not null, and has `tags` elements that nothing else uses meanwhile.
        let counts = unsafe { core::slice::from_raw_parts_mut(counts, tags as usize) };
        Ok(cq.poll_immediates(max, counts, srq, reporter(other, context)) as c_int)
    };
    poll().unwrap_or_else(|refusal| negated(refusal))
}
