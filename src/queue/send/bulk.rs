//! Many WRITEs or READs between two regions in one call.

use super::batch::Batch;
use super::series::{Call, Series};
use crate::arch::vector::{LARGEST_LIMIT, Run, Vectors};
use crate::mlx5::wqe::{MAX_MESSAGE, opcode};
use crate::queue::ledger::Audience;
use crate::{Connected, PostError, RC, Region, RemoteRegion};

/// One element of a bulk call. The offsets count from the starts of the call's two regions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Transfer {
    /// The offset in the local region.
    pub local: u64,
    /// The offset in the remote region.
    pub remote: u64,
    /// The length in bytes, at most 1 GiB.
    pub len: u64,
}

impl<T: Connected> Batch<'_, T> {
    /// Pushes a WRITE for each transfer, and returns how many it took.
    ///
    /// It stops short when the ring fills or at a transfer that is not valid, and fails only if it
    /// took none. So to resume, call it again with the rest.
    ///
    /// Transfer `i` has the id `first_id + i`. Only the last one taken is signalled.
    #[inline(always)]
    pub fn write_bulk<M>(
        &mut self,
        local: &Region<'_, M>,
        remote: &RemoteRegion,
        transfers: &[Transfer],
        first_id: u64,
    ) -> Result<usize, PostError> {
        let call = Call::new(local.registration(), remote, opcode::WRITE, first_id);
        self.push_transfers(call, transfers)
    }

    #[inline(always)]
    fn push_transfers(&mut self, call: Call<'_>, all: &[Transfer]) -> Result<usize, PostError> {
        if all.is_empty() {
            return Ok(0);
        }
        let taken = self.push_series(call, all)?;
        self.signal_last(Audience::Caller);
        Ok(taken)
    }
}

impl Batch<'_, RC> {
    /// Pushes a READ for each transfer, just as [`write_bulk`](Self::write_bulk) pushes WRITEs.
    #[inline(always)]
    pub fn read_bulk<M>(
        &mut self,
        local: &Region<'_, M>,
        remote: &RemoteRegion,
        transfers: &[Transfer],
        first_id: u64,
    ) -> Result<usize, PostError> {
        let call = Call::new(local.registration(), remote, opcode::READ, first_id);
        self.push_transfers(call, transfers)
    }
}

impl Series for &[Transfer] {
    #[inline(always)]
    fn len(self) -> usize {
        <[Transfer]>::len(self)
    }

    #[inline(always)]
    fn get(self, nth: usize) -> Option<Transfer> {
        <[Transfer]>::get(self, nth).copied()
    }

    #[inline(always)]
    unsafe fn write_run<V: Vectors>(self, call: &Call<'_>, run: Run, first: usize) -> bool {
        let limits = [call.local.len as u64, call.remote.len].map(|len| len.min(LARGEST_LIMIT));
        // SAFETY: a transfer is three `u64`s with no padding. The rest is passed on to the caller.
        unsafe {
            V::transfers(
                run,
                self.as_ptr().add(first).cast(),
                limits,
                MAX_MESSAGE.into(),
            )
        }
    }
}
