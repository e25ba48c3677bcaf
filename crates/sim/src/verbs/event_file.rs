//! The descriptors from which a program reads completion and asynchronous events.

use crate::Event;
use crate::error::{Error, Result};
use rustix::fs::{Mode, OFlags, open};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

/// A pipe of fixed-size records, each starting with the handle by which the program knows an object.
pub(super) struct EventFile {
    /// Reads and writes without blocking, whatever flags the program sets on its own end.
    pipe: OwnedFd,
    record_bytes: usize,
    written: Mutex<BTreeMap<u64, u32>>,
}

/// The value of `enum ibv_event_type`; none for a completion event.
fn asynchronous_type(event: Event) -> Option<u32> {
    Some(match event {
        Event::Completion(_) => return None,
        Event::CqError(_) => 0,
        Event::QpFatal(_) => 1,
        Event::QpRequestError(_) => 2,
        Event::QpAccessError(_) => 3,
        Event::Established(_) => 4,
        Event::SendQueueDrained(_) => 5,
        Event::DeviceFatal(_) => 8,
        Event::PortUp(_) => 9,
        Event::PortDown(_) => 10,
        Event::SrqLimitReached(_) => 15,
        Event::LastWqeReached(_) => 16,
        Event::GidChange(_) => 18,
    })
}

impl EventFile {
    /// A completion channel, and the program's descriptor for it.
    pub fn for_completions() -> Result<(Self, OwnedFd)> {
        Self::new(8)
    }

    pub fn for_asynchronous_events() -> Result<(Self, OwnedFd)> {
        Self::new(16)
    }

    fn new(record_bytes: usize) -> Result<(Self, OwnedFd)> {
        let (theirs, _writer) = pipe_with(PipeFlags::CLOEXEC)
            .map_err(|error| Error::os("create an event pipe", error))?;
        let path = format!("/proc/self/fd/{}", theirs.as_raw_fd());
        let pipe = open(
            &path,
            OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .map_err(|error| Error::os(format_args!("open {path}"), error))?;
        Ok((
            Self {
                pipe,
                record_bytes,
                written: Mutex::default(),
            },
            theirs,
        ))
    }

    fn write(&self, record: &[u8]) -> bool {
        let write = || rustix::io::write(&self.pipe, record).is_ok();
        let grow = || {
            fcntl_getpipe_size(&self.pipe)
                .and_then(|size| fcntl_setpipe_size(&self.pipe, 2 * size))
                .is_ok()
        };
        write() || grow() && write()
    }

    /// Queues `event` if it is of this file's kind.
    pub fn post(&self, handle: u64, event: Event) {
        let mut record = handle.to_ne_bytes().to_vec();
        if let Some(kind) = asynchronous_type(event) {
            record.extend([kind.to_ne_bytes(), [0; 4]].concat());
        }
        if record.len() == self.record_bytes && self.write(&record) {
            let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
            let count = written.entry(handle).or_default();
            *count = count.wrapping_add(1);
        }
    }

    /// Withdraws an object's unread events, and returns how many of its events the program has read.
    /// libibverbs waits until that many are acknowledged.
    pub fn forget(&self, handle: u64) -> u32 {
        let written = self
            .written
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(&handle);
        let Some(mut read) = written else { return 0 };
        let (mut unread, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(count @ 1..) = rustix::io::read(&self.pipe, &mut buffer) {
            unread.extend_from_slice(&buffer[..count]);
        }
        for record in unread.chunks(self.record_bytes) {
            if record.starts_with(&handle.to_ne_bytes()) {
                read = read.wrapping_sub(1);
            } else {
                self.write(record);
            }
        }
        read
    }
}
