//! Pages of one length, named by two arrays of indices: the shape of a KV-cache transfer.

use crate::bulk::pages::{self, PageList};
use crate::efa::payload::{Payload, require};
use crate::efa::request::{Destination, Work};
use crate::efa::send::Batch;
use crate::efa::wqe::{Buffer, OpType};
use crate::error::PostError;
use crate::mlx5::operation::Operation;
use crate::queue::cq::outcome::{CompletionError, Outcome};
use crate::region::local::Region;
use crate::region::registration::Registration;
use crate::region::remote::RemoteRegion;

/// A checked transfer of pages, and how far it has come.
///
/// Page `i` has the id `first_id + i` and an outcome of its own. Pages land in any order, so the
/// transfer is done only when every page is, and the last page's outcome says nothing of the rest.
///
/// ```
/// use ringbell::efa::{CompletionQueue, Destination, Pages, SendQueue};
/// use ringbell::{PageList, PostError};
/// # fn send(
/// #     queue: &mut SendQueue, cq: &mut CompletionQueue, peer: &Destination,
/// #     cache: &ringbell::Region, remote: &ringbell::RemoteRegion, ours: &[u32], theirs: &[u32],
/// # ) -> Result<(), PostError> {
/// let list = |indices| PageList { offset: 0, stride: 4096, indices };
/// let mut pages = Pages::new(cache, list(ours), remote, list(theirs), 4096, 0)?;
/// while !pages.is_done() {
///     match queue.batch().write_pages(&mut pages, peer, Some(7)) {
///         Ok(_) | Err(PostError::Full) => {}
///         Err(refusal) => return Err(refusal),
///     }
///     cq.poll(16, |outcome| _ = pages.count(&outcome));
/// }
/// assert_eq!(pages.failed(), 0);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Pages<'p> {
    lists: [PageList<'p>; 2],
    page_len: u32,
    local: &'p Registration,
    remote: RemoteRegion,
    first_id: u64,
    pushed: usize,
    finished: usize,
    failed: usize,
}

impl<'p> Pages<'p> {
    /// Pairs the pages of the two lists, and checks that each lies within its region.
    #[inline(always)]
    pub fn new<M>(
        local: &'p Region<'_, M>,
        local_pages: PageList<'p>,
        remote: &RemoteRegion,
        remote_pages: PageList<'p>,
        page_len: u32,
        first_id: u64,
    ) -> Result<Self, PostError> {
        pages::Pages::new(local, local_pages, remote, remote_pages, page_len, first_id)?;
        Ok(Self {
            lists: [local_pages, remote_pages],
            page_len,
            local: local.registration(),
            remote: *remote,
            first_id,
            pushed: 0,
            finished: 0,
            failed: 0,
        })
    }

    /// The pages that have not been pushed yet.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        self.lists[0].indices.len() - self.pushed
    }

    /// Counts an outcome if it is one of these pages', and returns which.
    ///
    /// No other READ or WRITE whose outcome comes here may have one of their ids.
    #[inline(always)]
    pub fn count(&mut self, outcome: &Outcome) -> Option<usize> {
        let (id, operation) = match outcome {
            Ok(done) => (done.id(), done.operation()),
            Err(CompletionError::Failed(failure)) => (failure.id, failure.operation),
            Err(_) => return None,
        };
        let is_transfer = matches!(operation, Operation::Read | Operation::Write);
        self.count_id(id, outcome.is_err(), is_transfer)
    }

    #[inline(always)]
    pub(crate) fn count_id(&mut self, id: u64, failed: bool, is_transfer: bool) -> Option<usize> {
        let page = id.wrapping_sub(self.first_id) as usize;
        (is_transfer && page < self.pushed && self.finished < self.pushed).then(|| {
            self.finished += 1;
            self.failed += usize::from(failed);
            page
        })
    }

    /// Whether every page has been pushed and [counted](Self::count). See whether any
    /// [`failed`](Self::failed).
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.finished == self.lists[0].indices.len()
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.lists[0].indices.len() - self.finished
    }

    /// The pages that have failed. Each may have moved any part of its bytes, and stops no other.
    #[inline(always)]
    pub fn failed(&self) -> usize {
        self.failed
    }
}

impl Batch<'_> {
    /// Pushes a WRITE for as many of the remaining pages as fit, and returns how many.
    ///
    /// **Every** page carries `immediate`, and the peer knows that all have landed by counting them.
    /// It fails only if it took no page. To resume, poll and call it again.
    #[inline]
    pub fn write_pages(
        &mut self,
        pages: &mut Pages<'_>,
        to: &Destination,
        immediate: Option<u32>,
    ) -> Result<usize, PostError> {
        self.push_pages(OpType::Write, pages, to, immediate)
    }

    /// Pushes READs into the local pages, just as [`write_pages`](Self::write_pages) pushes WRITEs.
    #[inline]
    pub fn read_pages(
        &mut self,
        pages: &mut Pages<'_>,
        from: &Destination,
    ) -> Result<usize, PostError> {
        self.push_pages(OpType::Read, pages, from, None)
    }

    #[inline(always)]
    fn push_pages(
        &mut self,
        op_type: OpType,
        pages: &mut Pages<'_>,
        to: &Destination,
        immediate: Option<u32>,
    ) -> Result<usize, PostError> {
        let (start, length) = (pages.pushed, pages.page_len);
        let work = Work {
            op_type,
            to,
            remote: Some(pages.remote.at(0)?),
            immediate,
            id: 0,
        };
        // The pages are alike and within their regions, so one check serves for all.
        let sample = pages.local.slice(0, length.into())?;
        work.check(sample.data(), &self.poster.limits)?;

        let [ours, theirs] = pages.lists;
        let sides = [
            (ours, pages.local.address, pages.local.local_key.0),
            (theirs, pages.remote.address, pages.remote.key.0),
        ];
        let [local, remote] = sides.map(|(list, base, key)| {
            let base = base.wrapping_add(list.offset);
            move |index: u32| Buffer {
                length,
                key,
                address: base.wrapping_add(u64::from(index) * u64::from(list.stride)),
            }
        });
        let pairs = ours.indices.iter().zip(theirs.indices).skip(start);
        let (mut id, bare) = (pages.first_id.wrapping_add(start as u64), work.bare());
        for (&ours, &theirs) in pairs {
            if self.poster.reserve(&mut self.cursor).is_err() {
                break;
            }
            let mut wqe = bare;
            wqe.set_remote(remote(theirs));
            wqe.set_buffer(op_type, local(ours));
            // SAFETY: there is room.
            unsafe { self.poster.store(&mut self.cursor, op_type, &wqe, id) };
            id = id.wrapping_add(1);
        }
        pages.pushed = id.wrapping_sub(pages.first_id) as usize;
        require(
            pages.pushed != start || pages.remaining() == 0,
            PostError::Full,
        )?;
        Ok(pages.pushed - start)
    }
}
