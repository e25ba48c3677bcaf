//! Ring space and automatic signalling, folded into a few numbers for the fast path.

use core::num::NonZeroU32;

use crate::error::PostError;
use crate::mlx5::wqe::{self, flag};
use crate::queue::ledger::{Ledger, Position, SignalledFor};

/// Which requests are signalled although the caller did not ask.
///
/// Ring space comes back only with a completion, so a ring full of unsignalled work would stall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "sq_sig_all")]
#[non_exhaustive]
pub enum Signalling {
    /// About one in each half ring. These free space, and are not reported unless they fail.
    #[default]
    KeepAlive,
    /// As `KeepAlive`, and every Nth request is signalled and reported with its id. A bulk or
    /// paged call signals its own last request instead. Those and bursts start the count again.
    Every(NonZeroU32),
    /// None: the caller signals often enough. A ring filled without a signal cannot even drain.
    Manual,
}

pub(crate) struct Credits {
    pub ring_blocks: u32,
    depth: u32,
    /// The longest unsignalled run that is sure to leave room for a request that can be signalled.
    pub quiet_blocks: u32,
    quiet_requests: u32,
    pub ready: bool,
    signalling: Signalling,
    /// The poller's position when last read. Reading it costs a cache miss if it is another thread.
    pub retired: Position,
    /// The end of the last request known to be signalled. The fast path does not report its own.
    pub last_signal: Position,
    pub period_start: Position,
}

impl Credits {
    pub fn new(ring_blocks: u32, depth: u32, largest_request: u32, start: Position) -> Self {
        Self {
            ring_blocks,
            depth,
            quiet_blocks: (ring_blocks / 2).min(ring_blocks - largest_request),
            quiet_requests: (depth - 1) / 2,
            ready: true,
            signalling: Signalling::default(),
            retired: start,
            last_signal: start,
            period_start: start,
        }
    }

    pub fn set_signalling(&mut self, signalling: Signalling, ledger: Ledger, head: Position) {
        self.signalling = signalling;
        self.last_signal = ledger.retired();
        self.period_start = head;
    }

    /// Free blocks and free requests.
    #[inline(always)]
    pub fn free(&self, head: Position) -> (u32, u32) {
        (
            self.ring_blocks - head.entries_since(self.retired),
            self.depth - head.requests_since(self.retired),
        )
    }

    /// Finds room for a request of `blocks`.
    #[inline(always)]
    pub fn fit(&mut self, ledger: Ledger, head: Position, blocks: u32) -> Result<(), PostError> {
        if !self.ready {
            return Err(PostError::NotReady);
        }
        let fits = |(free_blocks, requests): (u32, u32)| blocks <= free_blocks && requests != 0;
        if !fits(self.free(head)) {
            self.retired = ledger.retired();
            if !fits(self.free(head)) {
                return Err(PostError::Full);
            }
        }
        Ok(())
    }

    /// Finds room for a request of `blocks`, and says who needs its completion if anyone does.
    #[inline]
    pub fn admit(
        &mut self,
        ledger: Ledger,
        head: Position,
        blocks: u32,
        asked: Option<SignalledFor>,
    ) -> Result<Option<SignalledFor>, PostError> {
        self.fit(ledger, head, blocks)?;
        let end = head.after(blocks);
        let mut signalled_for = asked;
        if asked == Some(SignalledFor::Drain) {
            self.period_start = end;
        } else if let Signalling::Every(period) = self.signalling
            && end.requests_since(self.period_start) >= period.get()
        {
            self.period_start = end;
            signalled_for = Some(SignalledFor::Caller);
        }
        let overdue = end.entries_since(self.last_signal) > self.quiet_blocks
            || end.requests_since(self.last_signal) > self.quiet_requests;
        if overdue && self.signalling != Signalling::Manual {
            signalled_for = signalled_for.or(Some(SignalledFor::Queue));
        }
        if signalled_for.is_some() {
            self.last_signal = end;
        }
        Ok(signalled_for)
    }

    /// How far requests may go after `head`, within `run` blocks.
    #[inline]
    pub fn stops(&self, head: Position, run: u32) -> (Stops<u32>, Stops<Bound>) {
        if head.index() > u32::MAX - run - wqe::MAX_BLOCKS {
            return Default::default();
        }
        let (blocks, mut requests) = self.free(head);
        if let Signalling::Every(period) = self.signalling {
            let since = head.requests_since(self.period_start);
            requests = requests.min((period.get() - 1).saturating_sub(since));
        }
        let signalled @ (mut blocks, mut requests) = (blocks.min(run), requests);
        if self.signalling != Signalling::Manual {
            let since = self.last_signal;
            blocks = blocks.min(self.quiet_blocks.saturating_sub(head.entries_since(since)));
            requests =
                requests.min((self.quiet_requests).saturating_sub(head.requests_since(since)));
        }
        let room = [(blocks, requests), signalled];
        let stops = room.map(|(blocks, requests)| head.index() + blocks.min(requests));
        let bounds = room.map(|(blocks, requests)| Bound {
            index: head.index() + blocks,
            requests: head.requests().wrapping_add(requests),
        });
        (Stops(stops), Stops(bounds))
    }
}

/// How far requests need no look at the [`Credits`]. The first stop is for any request. The second is
/// for one that is signalled, and so keeps the queue alive itself.
///
/// They are closed, as by default, while the index is about to wrap. So a plain comparison will do.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Stops<S>(pub [S; 2]);

impl<S> Stops<S> {
    #[inline(always)]
    pub fn for_flags(&self, flags: u8) -> &S {
        &self.0[usize::from(flags & flag::CQ_UPDATE != 0)]
    }
}

/// A stop that counts blocks and requests apart. One index can count both only by taking each block
/// for a request, which stops longer requests early.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Bound {
    pub index: u32,
    pub requests: u32,
}

impl Bound {
    /// `last` is the index of the request's last block.
    #[inline(always)]
    pub fn allows(&self, start: Position, last: u32) -> bool {
        last < self.index && (start.requests().wrapping_sub(self.requests) as i32) < 0
    }
}
