//! A side's buffers: an outbox and an inbox, each with a window of slots for every QP.

use super::message::DriverKind;
use super::options::{Connection, Measure, Operation};
use super::test::{Pages, Test, Tuning};
use anyhow::{Context, Result, bail};
use memmap2::{MmapOptions, MmapRaw};
use ringbell::verbs::{Device, Region};
use ringbell::{Access, Registration, RemoteRegion, Slice, cuda};
use std::cell::Cell;
use std::ops::Range;

/// perftest spreads a QP's small messages over this much, which spares the NIC contention for a line.
const CYCLE: usize = 4096;

pub enum Buffer {
    Host {
        region: Region,
        /// The region drops first.
        _pages: Option<MmapRaw>,
    },
    Gpu(cuda::Region),
}

macro_rules! either {
    ($buffer:expr, $region:ident => $body:expr) => {
        match $buffer {
            Buffer::Host {
                region: $region, ..
            } => $body,
            Buffer::Gpu($region) => $body,
        }
    };
}

impl Buffer {
    fn new(device: &Device, tuning: &Tuning, len: usize, access: Access) -> Result<Self> {
        let Some(gpu) = tuning.gpu else {
            return Self::on_host(device, tuning.pages, len, access);
        };
        let region = device.allocate_gpu(&cuda::Gpu::open(gpu)?, len, access)?;
        if let (true, cuda::Route::PeerMemory { dma_buf, .. }) = (tuning.dma_buf, region.route()) {
            bail!("--use_cuda_dmabuf cannot be had: {dma_buf}");
        }
        region.write(0, &vec![0; len])?;
        Ok(Self::Gpu(region))
    }

    fn on_host(device: &Device, pages: Pages, len: usize, access: Access) -> Result<Self> {
        const NONE_FREE: &str = "--use_hugepages finds too few free: raise vm.nr_hugepages";
        let mut options = MmapOptions::new();
        let pages = MmapRaw::from(match pages {
            Pages::Allocated => {
                let region = device.allocate(len, access)?;
                return Ok(Self::Host {
                    region,
                    _pages: None,
                });
            }
            Pages::Plain => (options.len(len).map_anon()).context("cannot map the buffers")?,
            // The size is 2 to this power, as in perftest.
            Pages::Reserved => (options.len(len.next_multiple_of(1 << 21)).huge(Some(21)))
                .map_anon()
                .context(NONE_FREE)?,
        });
        Ok(Self::Host {
            // SAFETY: the pages are zeroed and writable, outlive the region, and are reached only through it.
            region: unsafe { device.register_raw(pages.as_mut_ptr(), len, access) }?,
            _pages: Some(pages),
        })
    }

    pub fn registration(&self) -> &Registration {
        either!(self, region => region.registration())
    }

    pub fn remote(&self) -> RemoteRegion {
        either!(self, region => region.remote())
    }

    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Slice<'_>, ringbell::PostError> {
        either!(self, region => region.slice(range))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        either!(self, region => Ok(region.write(offset, bytes)?))
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if let Self::Gpu(region) = self {
            region.flush()?;
        }
        either!(self, region => Ok(region.read(offset, bytes)?))
    }
}

pub struct Memory {
    pub outbox: Buffer,
    pub inbox: Buffer,
    /// Slots for each QP, a power of two. Only `--verify` needs more than one.
    pub window: u64,
    pub stride: usize,
    /// Where a message starts in its slot of the inbox.
    pub header: usize,
    /// The bytes of each QP.
    share: usize,
    /// Whether small messages go round [`CYCLE`] bytes.
    cycles: bool,
    /// The mask of a message's number, and the step, that place the messages of this round.
    layout: Cell<(u64, usize)>,
    receive_mask: u64,
}

impl Memory {
    pub fn new(
        device: &Device,
        (test, tuning): (&Test, &Tuning),
        most_slots: u32,
        driver: DriverKind,
    ) -> Result<Self> {
        const BUDGET: usize = 32 << 20;
        let header = 40 * usize::from(test.connection == Connection::Ud);
        let largest = test.size.last().map_or(0, |size| *size as usize);
        let (stride, qps) = ((header + largest).next_multiple_of(64), test.qp as usize);
        let room = (BUDGET / stride / qps).clamp(1, most_slots as usize);
        let window = if test.verify { 1 << room.ilog2() } else { 1 };
        let share = (stride * window).max(CYCLE);
        let cycles = test.command == Measure::Bw && !test.verify;

        let mut both = Access::empty();
        both.set(Access::RELAXED_ORDERING, tuning.relaxed_ordering);
        // libmlx5 copies a payload out of its CQE to the receive's address, as a pointer.
        both.set(Access::VIRTUAL_ADDRESS, driver == DriverKind::Libmlx5);
        // An EFA refuses the right to an operation that it lacks. iWARP WRITEs a READ's answer.
        let (outbound, inbound) = match test.operation {
            Operation::Send => (Access::empty(), Access::LOCAL_WRITE),
            Operation::Write => (Access::empty(), Access::REMOTE_WRITE),
            Operation::Read if device.is_efa() => (Access::REMOTE_READ, Access::LOCAL_WRITE),
            Operation::Read => (Access::REMOTE_READ, Access::REMOTE_WRITE),
            _ => (Access::REMOTE_ATOMIC, Access::LOCAL_WRITE),
        };
        let buffer = |access| Buffer::new(device, tuning, share * qps, access | both);
        Ok(Self {
            outbox: buffer(outbound)?,
            inbox: buffer(inbound)?,
            window: window as u64,
            stride,
            header,
            share,
            cycles,
            receive_mask: match cycles {
                true => (1 << (share / stride).ilog2()) - 1,
                false => window as u64 - 1,
            },
            layout: Cell::new((window as u64 - 1, stride)),
        })
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.inbox, Buffer::Gpu(_))
    }

    pub fn lay_out(&self, size: u32) {
        let step = (size as usize).next_multiple_of(64);
        if self.cycles {
            let places = 1 << (CYCLE / step).max(1).ilog2();
            self.layout.set((places - 1, step));
        }
    }

    /// Where the `nth` message of a QP lies, in either buffer of either side.
    #[inline]
    pub fn slot(&self, qp: usize, nth: u64) -> usize {
        let (mask, step) = self.layout.get();
        qp * self.share + (nth & mask) as usize * step
    }

    /// As `slot`, for a receive, which is posted before its message's size is known.
    #[inline]
    pub fn receive_slot(&self, queue: usize, nth: u64) -> usize {
        queue * self.share + (nth & self.receive_mask) as usize * self.stride
    }

    /// The word of the peer's outbox that the `nth` atomic of a QP works on.
    #[inline]
    pub fn counter(&self, qp: usize, nth: u64) -> usize {
        self.slot(qp, if self.cycles { nth } else { 0 })
    }

    pub fn fill(&self, qp: usize, nth: u64, size: u32) -> Result<()> {
        (self.outbox).write(self.slot(qp, nth), &pattern(qp, nth, size))
    }

    pub fn check(&self, qp: usize, nth: u64, expected: &[u8]) -> Result<()> {
        let mut found = vec![0; expected.len()];
        (self.inbox).read(self.slot(qp, nth) + self.header, &mut found)?;
        if found == expected {
            return Ok(());
        }
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b);
        let at = at.count();
        bail!(
            "WRONG DATA: byte {at} of {} in message {nth} of QP {qp} is {:#04x}, not {:#04x}",
            expected.len(),
            found[at],
            expected[at]
        )
    }
}

/// The bytes of a message. The two sides may be different builds, so no crate chooses them.
pub fn pattern(qp: usize, nth: u64, size: u32) -> Vec<u8> {
    let word = |index: u64| {
        let mixed = ((qp as u64) << 52 ^ nth << 27 ^ index).wrapping_add(1);
        let mixed = mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29 ^ mixed >> 56).to_le_bytes()
    };
    let words: Vec<_> = (0..u64::from(size.div_ceil(8))).map(word).collect();
    let mut bytes = words.into_flattened();
    bytes.truncate(size as usize);
    bytes
}
