//! Pages of one length, named by two arrays of indices: the shape of a KV-cache transfer.

use core::mem::MaybeUninit;

use crate::arch;
use crate::bulk::simd::largest;
use crate::bulk::vector::{Run, Vectors};
use crate::bulk::writer::{Call, Series, Transfer};
use crate::error::PostError;
use crate::mlx5::wqe::{Control, MAX_MESSAGE, opcode};
use crate::queue::ledger::SignalledFor;
use crate::queue::send::batch::Batch;
use crate::queue::transport::{Connected, RC};
use crate::region::local::Region;
use crate::region::registration::{Registration, within};
use crate::region::remote::RemoteRegion;

/// Where pages lie in a region: page `i` starts at `offset + indices[i] * stride`.
#[derive(Clone, Copy, Debug)]
pub struct PageList<'p> {
    /// The offset of index 0 in the region.
    pub offset: u64,
    /// The bytes from one index to the next.
    pub stride: u32,
    /// The index of each page, in the order of posting.
    pub indices: &'p [u32],
}

impl PageList<'_> {
    #[inline(always)]
    fn start_of(&self, index: u32) -> u64 {
        (self.offset).saturating_add(u64::from(index) * u64::from(self.stride))
    }
}

/// Which pages of a WRITE carry an immediate. Each that does consumes one of the peer's receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageImmediate {
    /// None does.
    #[default]
    None,
    /// The last page, which tells an RC peer that all have arrived.
    Last(u32),
    /// Every page.
    Each(u32),
}

/// A checked transfer of pages, and how much of it has been pushed.
///
/// Page `i` has the id `first_id + i`, and only the last page's completion is reported.
///
/// ```
/// use ringbell::{PageImmediate, PageList, Pages, PostError};
/// # fn send(
/// #     queue: &mut ringbell::SendQueue, cq: &mut ringbell::CompletionQueue,
/// #     cache: &ringbell::Region, peer: &ringbell::RemoteRegion, ours: &[u32], theirs: &[u32],
/// # ) -> Result<(), PostError> {
/// let list = |indices| PageList { offset: 0, stride: 4096, indices };
/// let mut pages = Pages::new(cache, list(ours), peer, list(theirs), 4096, 0)?;
/// while pages.remaining() != 0 {
///     match queue.batch().write_pages(&mut pages, PageImmediate::Last(7)) {
///         Ok(_) | Err(PostError::Full) => {}
///         Err(refusal) => return Err(refusal),
///     }
///     cq.poll(16, |outcome| println!("{outcome:?}"));
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[repr(C)]
pub struct Pages<'p> {
    local: &'p Registration,
    /// Where a `Result` keeps its error. A field here would be stored in pieces, and stall its load.
    _gap: MaybeUninit<u32>,
    page_len: u32,
    pushed: usize,
    remote: RemoteRegion,
    lists: [PageList<'p>; 2],
    first_id: u64,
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
        let require = |holds, otherwise| arch::usually(holds).then_some(()).ok_or(otherwise);
        let count = local_pages.indices.len();
        require(count == remote_pages.indices.len(), PostError::BadPages)?;
        require(count != 0 && page_len != 0, PostError::BadPages)?;
        require(page_len <= MAX_MESSAGE, PostError::MessageTooLong)?;

        let [ours, theirs] = largest([local_pages.indices, remote_pages.indices]);
        let fits = |start, limit| within(start, page_len.into(), limit);
        let in_local = fits(local_pages.start_of(ours), local.len() as u64);
        require(in_local, PostError::OutOfBounds)?;
        let in_remote = fits(remote_pages.start_of(theirs), remote.len);
        require(in_remote, PostError::RemoteOutOfBounds)?;
        Ok(Self {
            local: local.registration(),
            remote: *remote,
            lists: [local_pages, remote_pages],
            page_len,
            first_id,
            pushed: 0,
            _gap: MaybeUninit::uninit(),
        })
    }

    /// The pages that have not been pushed yet.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        self.lists[0].indices.len() - self.pushed
    }

    /// The id of the completion that says that every page is done.
    #[inline(always)]
    pub fn last_id(&self) -> u64 {
        (self.first_id).wrapping_add(self.lists[0].indices.len() as u64 - 1)
    }

    /// The page that has been pushed with this id, if one has.
    ///
    /// A QP works in order. So for the first failure among the pages, this is also how many of them
    /// finished. That page and later ones may have moved any part of their bytes, or none.
    #[inline(always)]
    pub fn page_of(&self, id: u64) -> Option<usize> {
        let page = id.wrapping_sub(self.first_id) as usize;
        (page < self.pushed).then_some(page)
    }
}

impl<T: Connected> Batch<'_, T> {
    /// Pushes a WRITE for as many of the remaining pages as fit, and returns how many.
    ///
    /// It fails only if it took none of them. To resume, poll and call it again.
    #[inline(always)]
    pub fn write_pages(
        &mut self,
        pages: &mut Pages<'_>,
        immediate: PageImmediate,
    ) -> Result<usize, PostError> {
        let (opcode, each) = match immediate {
            PageImmediate::Each(value) => (opcode::RDMA_WRITE_IMM, value),
            _ => (opcode::RDMA_WRITE, 0),
        };
        let taken = self.push_pages(pages, opcode, each)?;
        if let PageImmediate::Last(immediate) = immediate
            && taken != 0
            && pages.remaining() == 0
        {
            let with_immediate = Control {
                opcode: opcode::RDMA_WRITE_IMM,
                imm: immediate,
                ..Control::default()
            };
            self.add_to_control(self.last, with_immediate);
        }
        Ok(taken)
    }

    #[inline(always)]
    fn push_pages(
        &mut self,
        pages: &mut Pages<'_>,
        opcode: u8,
        immediate: u32,
    ) -> Result<usize, PostError> {
        if pages.remaining() == 0 {
            return Ok(0);
        }
        let (start, next_id) = (
            self.head.position,
            pages.first_id.wrapping_add(pages.pushed as u64),
        );
        let mut call = Call::new(pages.local, &pages.remote, opcode, next_id);
        call.immediate = immediate;
        let taken = self.push_series(call, &*pages)?;
        pages.pushed += taken;
        if pages.remaining() == 0 {
            self.signal_last(SignalledFor::Caller);
            return Ok(taken);
        }

        // Space comes back from the middle too, or the NIC would run dry before each refill.
        if taken as u32 > self.poster.encoder.ledger.header().depth / 2 {
            let middle = start.after_each(taken as u32 / 2);
            self.signal(middle, middle.after(1), SignalledFor::Queue);
        }
        self.signal_last(SignalledFor::Queue);
        Ok(taken)
    }
}

impl Batch<'_, RC> {
    /// Pushes READs into the local pages, just as [`write_pages`](Self::write_pages) pushes WRITEs.
    #[inline(always)]
    pub fn read_pages(&mut self, pages: &mut Pages<'_>) -> Result<usize, PostError> {
        self.push_pages(pages, opcode::RDMA_READ, 0)
    }
}

/// The pages that remain.
impl Series for &Pages<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        self.remaining()
    }

    #[inline(always)]
    fn get(self, nth: usize) -> Option<Transfer> {
        let start = |list: PageList<'_>| Some(list.start_of(*list.indices.get(self.pushed + nth)?));
        Some(Transfer {
            local: start(self.lists[0])?,
            remote: start(self.lists[1])?,
            len: self.page_len.into(),
        })
    }

    /// # Safety
    /// As for [`Vectors`].
    #[inline(always)]
    unsafe fn write_run<V: Vectors>(self, _: &Call<'_>, mut run: Run, first: usize) -> bool {
        run.bases = [0, 1].map(|side| run.bases[side].wrapping_add(self.lists[side].offset));
        let indices =
            (self.lists).map(|list| list.indices.as_ptr().wrapping_add(self.pushed + first));
        // SAFETY: the lists are equally long. They have an index for each page of the run,
        // whose blocks are free, and the CPU has the instructions.
        unsafe {
            V::pages(
                run,
                indices,
                self.lists.map(|list| list.stride),
                self.page_len,
            )
        };
        true
    }
}
