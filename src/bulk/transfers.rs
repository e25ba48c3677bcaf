//! Many WRITEs or READs between two regions in one call.

use crate::bulk::vector::{LARGEST_LIMIT, Run, Vectors};
use crate::bulk::writer::{Call, Series, Transfer};
use crate::error::PostError;
use crate::mlx5::wqe::{MAX_MESSAGE, opcode};
use crate::queue::ledger::SignalledFor;
use crate::queue::send::batch::Batch;
use crate::queue::transport::{Connected, RC};
use crate::region::local::Region;
use crate::region::remote::RemoteRegion;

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
        let call = Call::new(local.registration(), remote, opcode::RDMA_WRITE, first_id);
        self.push_transfers(call, transfers)
    }

    #[inline(always)]
    fn push_transfers(&mut self, call: Call<'_>, all: &[Transfer]) -> Result<usize, PostError> {
        if all.is_empty() {
            return Ok(0);
        }
        let taken = self.push_series(call, all)?;
        self.signal_last(SignalledFor::Caller);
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
        let call = Call::new(local.registration(), remote, opcode::RDMA_READ, first_id);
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

    /// # Safety
    /// As for [`Vectors`].
    #[inline(always)]
    unsafe fn write_run<V: Vectors>(self, call: &Call<'_>, run: Run, first: usize) -> bool {
        let limits = [call.local.len as u64, call.remote.len].map(|len| len.min(LARGEST_LIMIT));
        // SAFETY: a transfer is three `u64`s with no padding. There is one for each request of
        // the run, whose blocks are free, and the CPU has the instructions.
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
