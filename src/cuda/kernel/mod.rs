//! QPs that CUDA kernels post to, through `ringbell_device.cuh`.

mod error;
pub(crate) mod layout;
mod lent;
mod operands;
mod ringer;
mod shown;

use core::fmt;
use core::ptr::slice_from_raw_parts_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;
use std::format;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::string::{String, ToString};
use std::time::Instant;

use cudarc::driver::sys::CUresult;

pub use error::{Awaited, KernelError};
pub use layout::KernelHandle;
pub use operands::{KernelRegion, KernelRemote};
pub use ringer::Ringer;

use super::context::Context;
use super::driver::{self, call};
use super::memory::Allocation;
use super::{Error, Flush, Gpu};
use crate::mlx5::wqe::{self, MAX_RING_ENTRIES};
use crate::region::registration::Access;
use crate::verbs::cpu_access::Host;
use crate::verbs::cpu_access::driver::{GpuMemory, Stream};
use crate::verbs::error::{ensure_match, in_range};
use crate::verbs::{self, Address, Device, Path, QpState};
use layout::{LEAST_DEPTH, STOPPED, flag, state};
use lent::LentQueuePair;
use ringer::Watch;
use shown::{Kind, Shown};

/// The settings of a [`KernelQueuePair`]. Fill it in with `..Default::default()`.
#[derive(Clone, Copy, Debug)]
pub struct KernelOptions {
    /// The most WQEs in flight: a power of two from 128 to 32,768, and 1,024 by default. A post waits
    /// for room.
    pub depth: u32,
    /// How long one call in a kernel may wait, from 1 ms to a year. The default is a minute. Keep it
    /// above the time that the [`Path`] takes to report a dead peer, which is the clearer error.
    pub timeout: Duration,
    /// Forces a ringer, as `RINGBELL_RINGER=gpu` or `cpu` does. By default the GPU rings if it can.
    pub ringer: Option<Ringer>,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl Default for KernelOptions {
    fn default() -> Self {
        Self {
            depth: 1024,
            timeout: Duration::from_secs(60),
            ringer: None,
            _more: crate::non_exhaustive::NonExhaustive,
        }
    }
}

impl KernelOptions {
    fn check(&self) -> Result<(), verbs::Error> {
        const YEAR: u64 = 365 * 24 * 3600 * 1000;
        let milliseconds = u64::try_from(self.timeout.as_millis()).unwrap_or(u64::MAX);
        in_range("`timeout`, in milliseconds,", milliseconds, 1, YEAR)?;
        in_range(
            "depth",
            self.depth,
            LEAST_DEPTH.into(),
            MAX_RING_ENTRIES.into(),
        )?;
        ensure_match(
            self.depth.is_power_of_two(),
            "`depth` must be a power of two",
        )
    }
}

/// Offsets in a QP's host page. Each has a cache line, since the NIC and the GPU write them.
const SINK_AT: usize = 0;
const REPORT_AT: usize = 128;
const MAILBOX_AT: usize = 256;

/// The way from a kernel to the NIC's register.
enum Way {
    Gpu { record: Shown, register: Shown },
    Cpu { _watch: Watch },
}

/// All that a kernel may touch. Fields drop in order: each before what it depends on.
struct Parts {
    way: Way,
    /// The ring, the CQ and the host page.
    shown: [Shown; 3],
    lent: LentQueuePair,
    page: verbs::Region,
    state: Allocation,
    context: Context,
}

/// An RC QP that the kernels of one GPU post to, in its primary context. Its peer may be any RC QP,
/// and may WRITE, READ and aim atomics through it. It receives no SENDs or immediates.
///
/// Dropping it [stops](Self::stop) it, waits for every kernel of the context, and abandons the
/// requests that are left. [`close`](Self::close) lets them finish.
pub struct KernelQueuePair {
    /// Absent only while it drops.
    parts: Option<Parts>,
    reason: String,
    timeout: Duration,
    needs_flush: bool,
    is_stopped: AtomicBool,
}

// SAFETY: its shared methods never ring, and reach the rest by atomics or through thread-safe calls.
unsafe impl Sync for KernelQueuePair {}
static_assertions::assert_impl_all!(KernelQueuePair: Send, Sync);

fn require_functions() -> Result<(), Error> {
    let needed = [
        "cuCtxSynchronize",
        "cuMemHostRegister_v2",
        "cuMemHostGetDevicePointer_v2",
        "cuMemHostUnregister",
    ];
    // SAFETY: a `Gpu` has been opened, so libcuda is present.
    let missing = needed
        .into_iter()
        .find(|name| !unsafe { driver::has(name) });
    missing.map_or(Ok(()), |name| {
        Err(Error::NoDriver(format!("libcuda lacks {name}")))
    })
}

/// A QP that the GPU rings, or why it cannot. Lanes of a warp that ring different QPs must not store
/// to one address, or some GPUs merge the stores. So it has a register to itself.
fn rung_by_gpu(
    device: &Device,
    gpu: &Gpu,
    depth: u32,
) -> Result<Result<(Way, LentQueuePair), String>, Error> {
    let lent = match LentQueuePair::new(device, depth, true) {
        Err(verbs::Error::NoRegister(cause)) => {
            return Ok(Err(format!(
                "the QP can get no doorbell register of its own: {cause}"
            )));
        }
        made => made?,
    };
    // SAFETY: the QP keeps both, and drops after them.
    let show =
        |start, len, kind| unsafe { Shown::new(gpu, slice_from_raw_parts_mut(start, len), kind) };
    let register = match show(lent.register, 8, Kind::Registers) {
        Ok(register) => register,
        Err(error) if error.is(CUresult::CUDA_ERROR_NOT_PERMITTED) => {
            return Ok(Err(format!(
                "the driver does not let the GPU reach the NIC's register, until the nvidia module is \
                 loaded with NVreg_RegistryDwords=\"PeerMappingOverride=1;\" ({error})"
            )));
        }
        Err(error) => {
            return Ok(Err(format!(
                "the GPU cannot reach the NIC's register ({error})"
            )));
        }
    };
    let record = show(lent.record.cast(), 4, Kind::Memory)?;
    Ok(Ok((Way::Gpu { record, register }, lent)))
}

impl Device {
    /// Creates an RC QP for the kernels of `gpu`, with a completion queue of its own. It needs the
    /// direct datapath.
    pub fn kernel_queue_pair(
        &self,
        gpu: &Gpu,
        options: &KernelOptions,
    ) -> Result<KernelQueuePair, Error> {
        options.check()?;
        let forced = Ringer::forced(options.ringer)?;
        self.direct(lent::FEATURE)?;
        require_functions()?;
        let context = Context::primary(gpu.device)?;
        let state = Allocation::new(gpu, state::BYTES as usize)?;
        let page = self.allocate(MAILBOX_AT + 4, Access::LOCAL_WRITE)?;

        let attempt = match forced {
            Some((Ringer::Cpu, asked)) => Err(asked.to_string()),
            _ => rung_by_gpu(self, gpu, options.depth)?,
        };
        // Locals drop in reverse, and on a failure the way must go before its QP.
        let (lent, way, reason);
        match (attempt, forced) {
            (Ok(made), _) => {
                let allowed = "the driver lets the GPU reach the NIC's register";
                (way, lent) = made;
                reason = forced.map_or(allowed, |(_, asked)| asked).into();
            }
            (Err(why_not), Some((Ringer::Gpu, _))) => return Err(Error::GpuCannotRing(why_not)),
            (Err(why_not), _) => {
                lent = LentQueuePair::new(self, options.depth, false)?;
                // SAFETY: the QP is new, the page is zeros, and both drop after the way.
                let _watch = unsafe { Watch::new(&lent, page.as_ptr().add(MAILBOX_AT).cast()) }?;
                (way, reason) = (Way::Cpu { _watch }, why_not);
            }
        }
        // SAFETY: the QP and the page drop after these.
        let show = |bytes| unsafe { Shown::new(gpu, bytes, Kind::Memory) };
        let words = slice_from_raw_parts_mut(page.as_ptr(), page.len());
        let shown = [show(lent.ring)?, show(lent.completions)?, show(words)?];
        Ok(KernelQueuePair {
            parts: Some(Parts {
                way,
                shown,
                lent,
                page,
                state,
                context,
            }),
            reason,
            timeout: options.timeout,
            needs_flush: gpu.flush_method() != Flush::NotNeeded,
            is_stopped: AtomicBool::new(false),
        })
    }
}

impl Parts {
    /// Copies a word of the state, and waits for no kernel.
    fn copy_state(&self, at: u32, host: Host<'_>) -> Result<(), Error> {
        let address = self.state.pointer + u64::from(at);
        // SAFETY: the word is in the allocation.
        let copy = |memory: GpuMemory| unsafe { memory.copy(address, host, Stream::Own) };
        (GpuMemory::enter(address).and_then(copy)).map_err(|error| Error::of_driver(error, address))
    }

    fn wait_for_kernels(&self) -> Result<(), Error> {
        // SAFETY: the driver has the function, and a context is current.
        self.context.enter(|| unsafe { call!(cuCtxSynchronize()) })
    }
}

impl KernelQueuePair {
    fn parts(&self) -> &Parts {
        self.parts.as_ref().expect("only `drop` takes them")
    }

    fn qp(&mut self) -> &mut verbs::QueuePair {
        &mut self.parts.as_mut().expect("only `drop` takes them").lent.qp
    }

    /// What to tell the peer.
    pub fn address(&self) -> Address {
        self.parts().lent.qp.address()
    }

    /// Connects to `peer` on the default path. Post only once the peer has connected too.
    pub fn connect(&mut self, peer: &Address) -> Result<(), Error> {
        self.connect_with(peer, &Path::default())
    }

    /// Connects to `peer` on `path`.
    pub fn connect_with(&mut self, peer: &Address, path: &Path) -> Result<(), Error> {
        Ok(self.qp().connect_with(peer, path)?)
    }

    /// As [`QueuePair::connect_over`](verbs::QueuePair::connect_over), which the peer may use too.
    pub fn connect_over(&mut self, stream: &mut (impl Read + Write)) -> Result<(), Error> {
        self.connect_over_with(stream, &Path::default())
    }

    /// As [`connect_over`](Self::connect_over), on `path`.
    pub fn connect_over_with(
        &mut self,
        stream: &mut (impl Read + Write),
        path: &Path,
    ) -> Result<(), Error> {
        Ok(self.qp().connect_over_with(stream, path)?)
    }

    /// As [`QueuePair::connect_within`](verbs::QueuePair::connect_within).
    pub fn connect_within(
        &mut self,
        stream: &mut (impl Read + Write + AsFd),
        path: &Path,
        limit: Duration,
    ) -> Result<(), Error> {
        Ok(self.qp().connect_within(stream, path, limit)?)
    }

    /// What to pass to kernels, once it is connected. Any number of them may use copies at once, but
    /// none may be launched after the QP has been closed or dropped.
    pub fn handle(&self) -> Result<KernelHandle, Error> {
        let Parts {
            way,
            shown: [ring, cq, words],
            lent,
            page,
            state,
            ..
        } = self.parts();
        ensure_match(
            !matches!(
                lent.qp.state()?,
                QpState::Reset | QpState::Init | QpState::ReadyToReceive
            ),
            "the QP is not connected: connect it before handing it to a kernel",
        )?;
        let (record, doorbell) = match way {
            Way::Gpu { record, register } => (record.pointer, register.pointer),
            Way::Cpu { .. } => (words.pointer + MAILBOX_AT as u64, 0),
        };
        Ok(KernelHandle {
            ring: ring.pointer,
            cq: cq.pointer,
            record,
            doorbell,
            state: state.pointer,
            report: words.pointer + REPORT_AT as u64,
            sink_address: page.registration().address + SINK_AT as u64,
            timeout: self.timeout.as_nanos() as u64,
            sink_key: page.registration().local_key.0,
            qp_word: (wqe::control_qp(lent.qp.qp_number())[0] >> 32) as u32,
            depth: lent.depth,
            flags: u32::from(lent.has_atomics) * flag::HAS_ATOMICS
                + u32::from(self.needs_flush) * flag::NEEDS_FLUSH,
            reserved: [0; 2],
        })
    }

    /// Who rings its doorbell.
    pub fn ringer(&self) -> Ringer {
        match self.parts().way {
            Way::Gpu { .. } => Ringer::Gpu,
            Way::Cpu { .. } => Ringer::Cpu,
        }
    }

    /// Why it has that ringer, in words.
    pub fn ringer_reason(&self) -> &str {
        &self.reason
    }

    /// What has ended it, if anything has. A request's failure comes before a timeout. It reads only
    /// host memory, so any thread may ask while kernels run.
    pub fn status(&self) -> Result<(), KernelError> {
        let Parts { lent, page, .. } = self.parts();
        // SAFETY: the word is in the page, and aligned.
        let report = unsafe { AtomicU32::from_ptr(page.as_ptr().add(REPORT_AT).cast()) };
        let cause = (lent.failure().map(KernelError::Failed))
            .or(Awaited::of_report(report.load(Acquire)).map(KernelError::TimedOut))
            .or(self
                .is_stopped
                .load(Relaxed)
                .then_some(KernelError::Stopped));
        cause.map_or(Ok(()), Err)
    }

    /// Ends it: every post, and every wait that is not over, returns `ringbell::stopped`. It waits for
    /// no kernel. The NIC goes on with what it has been rung for, until the QP is dropped.
    pub fn stop(&self) -> Result<(), Error> {
        (self.parts()).copy_state(state::ERROR_AT, Host::From(&STOPPED.to_ne_bytes()))?;
        self.is_stopped.store(true, Relaxed);
        Ok(())
    }

    /// Waits for every kernel of the context, and for the NIC to finish all that they posted. Then it
    /// drops the QP. `Ok` means that every request that was posted succeeded.
    pub fn close(self) -> Result<(), Error> {
        let (parts, mut ready) = (self.parts(), [0; 8]);
        parts.wait_for_kernels()?;
        parts.copy_state(state::READY_AT, Host::to(&mut ready))?;
        let (last, start) = (u64::from_ne_bytes(ready).checked_sub(1), Instant::now());
        loop {
            self.status()?;
            if last.is_none_or(|last| parts.lent.has_completed(last as u32)) {
                return Ok(());
            }
            if start.elapsed() > self.timeout {
                return Err(KernelError::TimedOut(Awaited::Completion).into());
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Drop for KernelQueuePair {
    fn drop(&mut self) {
        // If this fails, their waits end at the timeout.
        let _ = self.stop();
        let Some(parts) = self.parts.take() else {
            return;
        };
        if parts.wait_for_kernels().is_err() {
            // A kernel may still be running, so all that it can reach must stay.
            parts.lent.halt();
            let Parts {
                way,
                shown,
                lent,
                page,
                state,
                context,
            } = parts;
            let way = matches!(way, Way::Gpu { .. }).then_some(way);
            core::mem::forget((way, shown, lent, page, state, context));
        }
    }
}

impl fmt::Debug for KernelQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelQueuePair")
            .field("qp_number", &self.address().qp_number)
            .field("ringer", &self.ringer())
            .field("status", &self.status())
            .finish_non_exhaustive()
    }
}
