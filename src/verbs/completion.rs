//! Completion queues that own their storage, and keep their QPs' rings alive.

use core::fmt;
use core::sync::atomic::Ordering::SeqCst;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::channel::Channel;
use super::error::{ensure_match, in_range};
use super::exposed;
use super::handle::{Handle, Lines};
use super::plain::PlainCq;
use super::roster::{Core, Roster};
use super::seats::Seats;
use super::timestamps::Timestamps;
use super::{Datapath, Device, Error, SharedReceiveQueue, sys};
use crate::clock::Clock;
use crate::ext::arm::Wake;
use crate::queue::cq::hook::Hook;
use crate::queue::cq::outcome::Outcome;
use crate::queue::cq::ring::{Capacity, CompletionRing};

/// Fields drop in order: each before what it depends on.
pub(super) struct CqParts {
    pub handle: Handle<sys::ibv_cq>,
    channel: Option<Channel>,
    pub timestamps: Option<Timestamps>,
    pub device: Device,
}

impl Drop for CqParts {
    fn drop(&mut self) {
        self.device.0.keep_events();
    }
}

/// What a completion queue offers besides polling. Fill it in with `..Default::default()`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CompletionOptions {
    /// A descriptor of its own to sleep on: see [`CompletionQueue::arm`].
    pub events: bool,
    /// Timestamps, in real time if the device offers that: see [`CompletionQueue::clock`].
    pub timestamps: bool,
    /// Let the NIC compress runs of like completions, which spares PCIe and costs CPU time. They
    /// have no timestamps of their own, so it is refused together with `timestamps`.
    pub compression: bool,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

/// `MLX5DV_CQE_RES_FORMAT_HASH` and `MLX5DV_CQE_RES_FORMAT_CSUM`.
const MINI_FORMATS: [u8; 2] = [1, 2];

/// A kind of mini that the device has. Any serves, since only its byte count is read.
fn mini_format(device: &Device) -> Result<u8, Error> {
    let offered = (device.mlx5_attributes(sys::MLX5DV_CONTEXT_MASK_CQE_COMPRESION)?).cqe_comp_caps;
    (MINI_FORMATS.into_iter())
        .find(|&format| offered.max_num != 0 && offered.supported_format & u32::from(format) != 0)
        .ok_or(Error::Unsupported("CQE compression"))
}

pub(super) const NO_MORE_CQS: &str =
    "the device has reached its `max_cq`, or memory is short: share completion queues";

pub(super) fn create_cq(
    device: &Device,
    capacity: u32,
    channel: Option<&Channel>,
    timestamps: Option<Timestamps>,
    compression: bool,
) -> Result<Handle<sys::ibv_cq>, Error> {
    let (api, most) = (device.0.api, device.0.limits.max_cqe as u64);
    in_range("a completion queue's capacity", capacity, 1, most)?;
    if device.datapath() == Datapath::Verbs && !compression {
        return PlainCq::create(device, capacity, channel);
    }
    let direct = device.direct("CQE compression")?;
    let mut request = sys::ibv_cq_init_attr_ex {
        cqe: capacity,
        channel: channel.map_or(core::ptr::null_mut(), |open| open.handle.raw()),
        wc_flags: timestamps.map_or(0, Timestamps::completion_flags),
        ..Default::default()
    };
    let mut mlx5 = sys::mlx5dv_cq_init_attr::default();
    if compression {
        mlx5.comp_mask = sys::MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE.into();
        mlx5.cqe_comp_res_format = mini_format(device)?;
    }
    // SAFETY: the context is open, an extended CQ starts with a classic one, and it is ours alone.
    let handle = unsafe {
        let cq = direct.mlx5dv_create_cq(device.0.handle.raw(), &mut request, &mut mlx5);
        Handle::own(cq.cast(), api.ibv_destroy_cq)
    };
    handle.ok_or_else(|| match Error::last_pinning("ibv_create_cq", NO_MORE_CQS) {
        // Linux asks a further capability of these (`create_cq_user`).
        error if compression && error.errno() == Some(libc::EOPNOTSUPP) => {
            Error::Unsupported("compression of 128-byte CQEs: unset MLX5_CQE_SIZE")
        }
        error => error,
    })
}

/// This also stops libmlx5 from removing a QP's entries when that is reset or destroyed.
///
/// # Safety
/// The queue is a live one of libmlx5.
pub(crate) unsafe fn ring_of(
    cq: *mut sys::ibv_cq,
    capacity: Capacity,
) -> Result<CompletionRing, Error> {
    // SAFETY: the queue is live.
    let exposed = unsafe { exposed::cq(cq) }?;
    Ok(CompletionRing {
        buffer: exposed.buf.cast(),
        entries: exposed.cqe_cnt,
        entry_bytes: exposed.cqe_size,
        record: exposed.dbrec,
        capacity,
        first_index: 0,
        uar: exposed.cq_uar.cast(),
        cq_number: exposed.cqn,
        ..Default::default()
    })
}

/// A completion queue.
pub struct CompletionQueue {
    pub(super) core: Core,
    pub(super) roster: Arc<Roster>,
    pub(super) parts: Arc<CqParts>,
}

impl Device {
    /// Creates a completion queue that holds at least `capacity` completions.
    ///
    /// Each QP reserves its send and receive depths in it.
    #[doc(alias = "ibv_create_cq")]
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue, Error> {
        self.completion_queue_with(capacity, &CompletionOptions::default())
    }

    /// As [`completion_queue`](Self::completion_queue), with events, timestamps or compression.
    pub fn completion_queue_with(
        &self,
        capacity: u32,
        options: &CompletionOptions,
    ) -> Result<CompletionQueue, Error> {
        let compression = options.compression;
        ensure_match(
            !(compression && options.timestamps),
            "compressed completions have no timestamps: ask for compression or for timestamps",
        )?;
        let channel = options.events.then(|| Channel::open(self)).transpose()?;
        let timestamps = options
            .timestamps
            .then(|| Timestamps::of(self))
            .transpose()?;
        let handle = create_cq(self, capacity, channel.as_ref(), timestamps, compression)?;
        let parts = CqParts {
            handle,
            channel,
            timestamps,
            device: self.clone(),
        };
        // SAFETY: the queue is new and ours alone.
        unsafe { CompletionQueue::new(parts, (capacity, Capacity::Reserved), compression) }
    }

    /// Takes over polling a new completion queue that was made elsewhere. It is not destroyed.
    ///
    /// Every QP that completes on it must be adopted too. Adopting cannot be undone: even if it
    /// fails, libmlx5 stops removing a QP's entries when that is reset or destroyed.
    ///
    /// # Safety
    /// `cq` is null, or outlives the result and each QP adopted onto it. Nothing else polls, arms
    /// or resizes it from now on, and none of its QPs has work outstanding.
    pub unsafe fn adopt_completion_queue(
        &self,
        cq: *mut sys::ibv_cq,
        capacity: Capacity,
    ) -> Result<CompletionQueue, Error> {
        // SAFETY: the caller promises the same.
        unsafe { self.adopt_cq(cq, capacity, false) }
    }

    /// As [`adopt_completion_queue`](Self::adopt_completion_queue), for a queue that was created
    /// with `MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE`, which no query reveals.
    ///
    /// # Safety
    /// As for [`adopt_completion_queue`](Self::adopt_completion_queue).
    pub unsafe fn adopt_compressed_completion_queue(
        &self,
        cq: *mut sys::ibv_cq,
        capacity: Capacity,
    ) -> Result<CompletionQueue, Error> {
        mini_format(self)?;
        // SAFETY: the caller promises the same.
        unsafe { self.adopt_cq(cq, capacity, true) }
    }

    /// # Safety
    /// As for [`adopt_completion_queue`](Self::adopt_completion_queue).
    unsafe fn adopt_cq(
        &self,
        cq: *mut sys::ibv_cq,
        capacity: Capacity,
        compressed: bool,
    ) -> Result<CompletionQueue, Error> {
        self.direct("adopting a queue")?;
        let handle = Handle::foreign(cq)?;
        // SAFETY: the queue is live and new, outlives the result, and is used by nothing else.
        unsafe {
            self.require_own((*cq).context)?;
            let parts = CqParts {
                handle,
                channel: None,
                timestamps: None,
                device: self.clone(),
            };
            CompletionQueue::new(parts, (0, capacity), compressed)
        }
    }
}

impl CompletionQueue {
    /// `promised` is the capacity that the program asked for.
    ///
    /// # Safety
    /// The queue is a live one of its device, and is as `adopt_completion_queue` requires.
    unsafe fn new(
        parts: CqParts,
        (promised, capacity): (u32, Capacity),
        compressed: bool,
    ) -> Result<Self, Error> {
        let cq = parts.handle.raw();
        // SAFETY: the caller gives a live queue of this device. `parts` keeps it, and the handle and
        // each QP keep those.
        let (plain, mut ring, limit) = unsafe {
            match parts.device.datapath() {
                Datapath::Verbs => PlainCq::new(cq, promised, parts.channel.as_ref())
                    .map(|(plain, ring, limit)| (Some(plain), ring, limit)),
                // The seats keep the accounts, and not the core.
                Datapath::Direct => {
                    ring_of(cq, Capacity::Unchecked).map(|it| (None, it, it.entries - 1))
                }
            }
        }?;
        ring.compressed = compressed;
        let room = 8;
        let storage = Lines::new(CompletionRing::lines(room));
        // SAFETY: its maker described the ring. It, the table, the storage and the roster are all kept
        // with the core, which is never given out.
        let (core, roster) = unsafe {
            let regions = parts.device.0.regions_unbounded();
            let mut core = Core::attach(&ring, regions, storage.lend())?;
            let seats = Seats::new(limit, promised, capacity);
            let roster = Arc::new(Roster::new(seats, (storage, room), plain));
            core.reader.hook = Hook::new(&*roster, false);
            core.guards.closed = &*core::ptr::from_ref(&roster.counts);
            (core, roster)
        };
        roster.plain.iter().for_each(|plain| plain.start());
        let parts = Arc::new(parts);
        Ok(Self {
            core,
            roster,
            parts,
        })
    }

    /// Passes up to `max` outcomes to `deliver`, and returns how many: see
    /// [`ringbell::CompletionQueue::poll`](crate::CompletionQueue::poll).
    #[inline(always)]
    pub fn poll(&mut self, max: usize, deliver: impl FnMut(Outcome)) -> usize {
        self.core.poll(max, deliver)
    }

    /// The next outcome, if there is one. It suits code that would leave the closure of
    /// [`poll`](Self::poll) by `?` or `await`. For many outcomes that call costs less.
    #[inline]
    pub fn poll_one(&mut self) -> Option<Outcome> {
        let mut next = None;
        self.core.poll(1, |outcome| next = Some(outcome));
        next
    }

    /// Counts WRITEs by their immediates, and refills `receives`: see
    /// [`ringbell::CompletionQueue::poll_immediates`](crate::CompletionQueue::poll_immediates).
    #[inline(always)]
    pub fn poll_immediates(
        &mut self,
        max: usize,
        counts: &mut [u64],
        receives: &mut SharedReceiveQueue,
        other: impl FnMut(Outcome),
    ) -> usize {
        (self.core).poll_immediates(max, counts, &mut receives.core, other)
    }

    /// Asks for [`event_fd`](Self::event_fd) to become readable at the next completion that `wake`
    /// names, and says whether it is safe to sleep until then. If not, completions are waiting.
    ///
    /// It first reads all earlier events, so the caller never reads the descriptor, and may wait
    /// on it by level or by edge. A wake-up can find the queue empty.
    ///
    /// ```no_run
    /// # use ringbell::{Wake, verbs::{CompletionQueue, Error}};
    /// # fn wait_until_readable(_: std::os::fd::BorrowedFd<'_>) {}
    /// # fn next(cq: &mut CompletionQueue) -> Result<(), Error> {
    /// while cq.poll(16, |outcome| println!("{outcome:?}")) == 0 {
    ///     if cq.arm(Wake::Any)? {
    ///         wait_until_readable(cq.event_fd()?);
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn arm(&mut self, wake: Wake) -> Result<bool, Error> {
        while self.channel()?.take_event()? {
            self.core.count_events(1);
        }
        let Some(plain) = &self.roster.plain else {
            return Ok(self.core.arm(wake)?);
        };
        plain.arm(self.parts.device.0.provider.at_least(wake))?;
        Ok(self.roster.refill(&self.core) == Some(false))
    }

    /// The descriptor to sleep on after [`arm`](Self::arm). Do not read from it.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        let channel = self.channel()?;
        Ok((self
            .roster
            .plain
            .as_ref()
            .and_then(|plain| plain.event_fd()))
        .unwrap_or(channel.fd()))
    }

    /// The clock of this queue's [timestamps](crate::Completion::timestamp). It makes no system
    /// call. Get it again at least once a second, since the kernel steers a free-running one.
    pub fn clock(&self) -> Result<Clock, Error> {
        let missing = "the completion queue has no timestamps: ask for them when creating it";
        (self.parts.timestamps.ok_or(Error::Mismatch(missing))?).clock(&self.parts.device)
    }

    fn channel(&self) -> Result<&Channel, Error> {
        self.parts.channel.as_ref().ok_or(Error::Mismatch(
            "the completion queue has no events: ask `completion_queue_with` for them",
        ))
    }

    /// Finishes closing the QPs that have been dropped, which frees them and their reservations.
    ///
    /// `report` gets their completions that have not been polled, and a failure with
    /// [`Status::Abandoned`](crate::Status::Abandoned) for each request that is left.
    ///
    /// Nothing is written to their buffers: a message that came inside its CQE is
    /// [`Undelivered`](crate::Undelivered).
    ///
    /// Creating a QP here frees them too, and keeps their outcomes for this call. Polls still report
    /// those of a shared receive queue, and the oldest of the rest once 65,536 are waiting.
    ///
    /// While the queue has a [`connector`](Self::connector), that frees the QPs instead, so that this
    /// makes no system call.
    pub fn reap(&mut self, mut report: impl FnMut(Outcome)) {
        self.roster.detach_closed(&mut self.core);
        if self.roster.connectors.load(SeqCst) == 0 {
            self.roster.destroy_departed();
            self.roster.plan(&mut self.core);
        }
        self.roster.abandon_late_receives();
        while let Some(outcome) = self.roster.next_outcome() {
            report(outcome);
        }
    }

    /// Completions that QPs created from now on can reserve.
    pub fn unreserved(&self) -> u32 {
        self.roster.seats.unreserved()
    }

    /// The number by which an [`Event`](super::Event) names it.
    pub fn id(&self) -> u32 {
        // SAFETY: the queue is live, and this field never changes.
        unsafe { (*self.as_raw()).handle }
    }

    /// The verbs object, for calls that ringbell does not wrap. Do not poll, arm or resize it.
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.parts.handle.raw()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.roster.disband(&mut self.core);
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
