//! Ring space and automatic signalling, folded into two numbers for the fast path.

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
    period_start: Position,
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

    /// Notes that the request that ends at `end` is signalled and reported.
    #[inline(always)]
    pub fn signalled_through(&mut self, end: Position) {
        self.last_signal = end;
        self.period_start = end;
    }

    /// How far requests may go after `head`, within `run` blocks. Each takes at least one, so limits
    /// on requests are met too.
    #[inline]
    pub fn stops(&self, head: Position, run: u32) -> Stops {
        if head.index() > u32::MAX - run - wqe::MAX_BLOCKS {
            return Stops::CLOSED;
        }
        let (blocks, requests) = self.free(head);
        let mut signalled = blocks.min(requests).min(run);
        if let Signalling::Every(period) = self.signalling {
            let before_due = period.get() - 1;
            signalled =
                signalled.min(before_due.saturating_sub(head.requests_since(self.period_start)));
        }
        let mut any = signalled;
        if self.signalling != Signalling::Manual {
            let (quiet_blocks, quiet_requests) = (
                (self.quiet_blocks).saturating_sub(head.entries_since(self.last_signal)),
                (self.quiet_requests).saturating_sub(head.requests_since(self.last_signal)),
            );
            any = any.min(quiet_blocks).min(quiet_requests);
        }
        let [any, signalled] = [any, signalled].map(|blocks| head.index().wrapping_add(blocks));
        Stops { any, signalled }
    }
}

/// The indices up to which requests need no look at the [`Credits`].
///
/// They are closed while the index is about to wrap, so a plain comparison will do.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Stops {
    pub any: u32,
    /// Those that are signalled keep the queue alive themselves, and may take the head past `any`.
    pub signalled: u32,
}

impl Stops {
    pub const CLOSED: Self = Self {
        any: 0,
        signalled: 0,
    };

    #[inline(always)]
    pub fn allow(&self, start: Position, blocks: u32, flags: u8) -> bool {
        let stop = if flags & flag::CQ_UPDATE != 0 {
            self.signalled
        } else {
            self.any
        };
        start.index().wrapping_add(blocks.wrapping_sub(1)) < stop
    }
}
