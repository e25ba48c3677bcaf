//! The bytes of a device region, which the CPU copies where it can, and otherwise the NIC.

use core::mem::MaybeUninit;
use std::io;
use std::sync::{Arc, Mutex};

use super::cpu_access::driver::Stream;
use super::cpu_access::{CpuAccess, Host};
use super::error::in_range;
use super::handle::locked;
use super::loopback::{Loopback, SCRATCH_BYTES};
use super::{Device, Error};
use crate::region::registration::Registration;

pub(super) struct DeviceBytes {
    pub cpu: CpuAccess,
    pub registration: Registration,
    pub device: Device,
    /// One for all of a device's regions, which keep it alive.
    loopback: Arc<Mutex<Option<Loopback>>>,
}

impl DeviceBytes {
    pub fn new(device: &Device, registration: Registration, cpu: CpuAccess) -> Self {
        let mut shared = locked(&device.0.loopback);
        let loopback = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&loopback);
        Self {
            cpu,
            registration,
            device: device.clone(),
            loopback,
        }
    }

    /// Copies between the host and the region from `offset` on, and waits for no kernel.
    pub fn copy(&self, offset: usize, mut host: Host<'_>) -> Result<(), Error> {
        let end = offset.saturating_add(host.len()) as u64;
        in_range(
            "the copy's end within the region",
            end,
            0,
            self.registration.len as u64,
        )?;
        // SAFETY: the range is within the region.
        if unsafe { self.cpu.copy(offset, host.again(), Stream::Own) }.is_ok() {
            return Ok(());
        }
        (self.copy_by_nic(offset, host)).map_err(|error| match error {
            Error::Flush(error) => Error::Call {
                call: "the NIC's copy of device memory",
                error,
            },
            other => other,
        })
    }

    /// Has the NIC read a byte, which lands the writes that it sent before.
    pub fn flush(&self) -> Result<(), Error> {
        self.copy_by_nic(0, Host::To(&mut [MaybeUninit::uninit()]))
    }

    fn copy_by_nic(&self, offset: usize, host: Host<'_>) -> Result<(), Error> {
        let part = |nth: usize, len: usize| {
            let start = offset + nth * SCRATCH_BYTES;
            (self.registration.slice(start as u64, len as u64))
                .map_err(|error| Error::Flush(io::Error::other(error)))
        };
        let mut kept = locked(&self.loopback);
        // A QP that fails is dropped, and the next call starts afresh.
        let mut loopback = kept
            .take()
            .map_or_else(|| Loopback::new(&self.device), Ok)?;
        match host {
            Host::From(bytes) => {
                for (nth, bytes) in bytes.chunks(SCRATCH_BYTES).enumerate() {
                    loopback.write(part(nth, bytes.len())?, bytes)?;
                }
                loopback.read(part(0, 1)?, &mut [MaybeUninit::uninit()])?;
            }
            Host::To(bytes) => {
                for (nth, bytes) in bytes.chunks_mut(SCRATCH_BYTES).enumerate() {
                    loopback.read(part(nth, bytes.len())?, bytes)?;
                }
            }
        }
        *kept = Some(loopback);
        Ok(())
    }
}
