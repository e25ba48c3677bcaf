//! Raw Ethernet.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::boundary::{Growable, call, known_flags, non_null, read_sized, set_up};
use super::cq::ringbell_completion_ring;
use super::poll::describe;
use super::post::{RINGBELL_MORE, RINGBELL_SIGNAL};
use super::region::{ringbell_region, ringbell_slice};
use super::request::{posting, require};
use super::result::ringbell_result::{self, *};
use super::sq::{RINGBELL_ETHERNET, ringbell_sq};
use super::storage;
use crate::ext::ethernet::Ethernet;
use crate::ext::frames::{Frame, FrameQueue, FrameRing};

/// A flag of `ringbell_send_frame`: the NIC fills in the IPv4 checksum, and that of TCP or UDP.
pub const RINGBELL_CHECKSUMS: u64 = 0x100;
/// The bytes of a frame's inline header.
pub const RINGBELL_FRAME_HEADER: usize = 18;

/// Receives Ethernet frames into a region, host or device, and keeps its buffers posted.
pub struct ringbell_frame_queue {
    pub(super) core: NonNull<FrameQueue<'static>>,
    #[cfg(feature = "capi-all")]
    pub(super) verbs: Option<NonNull<crate::verbs::FrameQueue>>,
}

impl ringbell_frame_queue {
    fn core(&mut self) -> &mut FrameQueue<'static> {
        // SAFETY: the queue lives as long as its handle, which is its only user.
        unsafe { self.core.as_mut() }
    }
}

/// What lies in the caller's storage.
struct Attached {
    handle: MaybeUninit<ringbell_frame_queue>,
    queue: FrameQueue<'static>,
}

/// A cyclic Ethernet receive ring, in plain addresses and sizes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_frame_ring {
    /// `sizeof` this struct.
    pub size: usize,
    /// The ring (`mlx5dv_rwq::buf`), aligned to 16 bytes.
    pub buffer: *mut c_void,
    /// The receive word of the doorbell record (`&dbrec[0]`).
    pub record: *mut u32,
    /// Its size in entries (`wqe_cnt`): a power of two, at most 32768. Each has one buffer.
    pub entries: u32,
    /// The bytes in an entry (`stride`): a power of two from 16, or if it is striding from 32.
    pub entry_bytes: u32,
    /// 1 if each buffer takes one frame. Otherwise the ring is striding, with no two-byte shift.
    pub strides: u32,
    /// The bytes in a stride, or in a buffer that takes one frame.
    pub stride_bytes: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_frame_ring {
    const FIRST_SIZE: usize = 40;
}

/// In a frame's flags: it is TCP or UDP over IP, and the NIC found its checksums right.
pub const RINGBELL_FRAME_CHECKSUMS_OK: u32 = 1;

/// A received frame. Its bytes stay in place until `ringbell_frame_release`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_frame {
    /// Where it starts in the queue's region.
    pub offset: u64,
    /// When it arrived, for `ringbell_clock_nanoseconds`.
    pub timestamp: u64,
    /// Its bytes, or 0 if no frame has arrived.
    pub length: u32,
    /// `RINGBELL_FRAME_CHECKSUMS_OK`, or 0. Later versions add flags.
    pub flags: u32,
    /// 0. Later fields go here, each with a flag.
    pub reserved: [u64; 2],
    /// The library's.
    pub opaque: [u64; 2],
}

/// Sends the `RINGBELL_FRAME_HEADER` bytes at `header`, which are copied, and then `rest`. With a
/// null `header`, `rest` is the whole frame: a ConnectX-4 fails that, and so does a port that is set
/// to require inline headers. The flags are `RINGBELL_SIGNAL`, `_MORE` and `_CHECKSUMS`.
///
/// # Safety
/// `header` has `RINGBELL_FRAME_HEADER` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_send_frame(
    sq: Option<&mut ringbell_sq>,
    header: *const c_void,
    rest: Option<&ringbell_slice>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    macro_rules! finish {
        ($request:expr) => {{
            let request = $request.id(id).flags((flags & RINGBELL_SIGNAL) as u8);
            match flags & RINGBELL_CHECKSUMS {
                0 => request,
                _ => request.checksums(),
            }
            .push()
        }};
    }
    posting(sq, |sq| {
        require(sq.transport == RINGBELL_ETHERNET, RINGBELL_WRONG_TRANSPORT)?;
        let known = RINGBELL_SIGNAL | RINGBELL_MORE | RINGBELL_CHECKSUMS;
        require(flags & !known == 0, RINGBELL_BAD_ARGUMENT)?;
        // SAFETY: `header` is null or has `RINGBELL_FRAME_HEADER` bytes.
        let header = unsafe { header.cast::<[u8; RINGBELL_FRAME_HEADER]>().as_ref() };
        let rest = non_null(rest)?.get();
        sq.sender.push::<Ethernet, _>(|batch| match header {
            Some(header) => finish!(batch.send_frame(header, rest)),
            None => finish!(batch.send_whole_frame(rest)),
        })?;
        Ok(flags)
    })
}

/// The storage for a frame ring of this many entries.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_frame_queue_storage_size(entries: u32) -> usize {
    storage::size_for::<Attached>(FrameRing::lines(entries))
}

/// Takes over a new Ethernet receive ring and a completion ring that only it uses, and posts every
/// buffer. They lie end to end from the start of `region`, which must outlive the ring.
///
/// # Safety
/// Both rings are true, their memory outlives the handle, and nothing else uses them. `storage` has
/// `storage_size` bytes, which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_frame_queue_attach(
    ring: *const ringbell_frame_ring,
    completions: *const ringbell_completion_ring,
    region: Option<&ringbell_region>,
    storage: *mut c_void,
    storage_size: usize,
    queue: Option<&mut MaybeUninit<*mut ringbell_frame_queue>>,
) -> ringbell_result {
    // SAFETY: the header requires true descriptions of rings that outlive the queue and that nothing
    // else uses. The storage is ours from now on.
    set_up(|| unsafe {
        let (region, out, ring) = (non_null(region)?, non_null(queue)?, read_sized(ring)?);
        let completions = read_sized(completions)?;
        let _ = known_flags(completions.flags, 0)?;
        let (place, lines) = storage::split(storage, storage_size)?;
        let ring = FrameRing {
            buffer: ring.buffer.cast(),
            entries: ring.entries,
            entry_bytes: ring.entry_bytes,
            record: ring.record,
            strides: ring.strides,
            stride_bytes: ring.stride_bytes,
            ..Default::default()
        };
        let Attached { handle, queue } = place.write(Attached {
            handle: MaybeUninit::uninit(),
            queue: FrameQueue::attach(&ring, &completions.get()?, &region.view, lines)?,
        });
        out.write(handle.write(ringbell_frame_queue {
            core: queue.into(),
            #[cfg(feature = "capi-all")]
            verbs: None,
        }));
        Ok(())
    })
}

/// Gives the next frame, or one of length 0. After a `RINGBELL_FAILED_` result the queue receives no
/// more.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_frame_poll(
    queue: Option<&mut ringbell_frame_queue>,
    frame: Option<&mut MaybeUninit<ringbell_frame>>,
) -> ringbell_result {
    call(|| {
        let (queue, out) = (non_null(queue)?.core(), non_null(frame)?);
        out.write(
            match queue.poll().map_err(|error| describe(&Err(error)).result)? {
                Some(frame) => ringbell_frame {
                    offset: frame.offset,
                    timestamp: frame.timestamp,
                    length: frame.len,
                    flags: RINGBELL_FRAME_CHECKSUMS_OK * u32::from(frame.checksums_ok()),
                    reserved: [0; 2],
                    opaque: [frame.owner as u64, frame.buffer.into()],
                },
                // SAFETY: it is integers.
                None => unsafe { core::mem::zeroed() },
            },
        );
        Ok(())
    })
}

/// Gives a frame's bytes back, in any order, and empties `frame`. Never release a copy too.
/// A buffer is posted again once the
/// NIC has filled it and all its frames, and those of earlier buffers, have been released.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_frame_release(
    queue: Option<&mut ringbell_frame_queue>,
    frame: Option<&mut ringbell_frame>,
) -> ringbell_result {
    call(|| {
        let (queue, frame) = (non_null(queue)?.core(), non_null(frame)?);
        queue.release(Frame {
            offset: frame.offset,
            timestamp: frame.timestamp,
            owner: frame.opaque[0] as usize,
            len: frame.length,
            buffer: frame.opaque[1] as u16,
            checks: 0,
        })?;
        (frame.length, frame.opaque) = (0, [0; 2]);
        Ok(())
    })
}
