//! Letting a completion queue serve more QPs than it was attached for.

use crate::error::AttachError;
use crate::queue::cq::directory::Directory;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::ring::CompletionRing;
use crate::storage::Storage;

impl<'a> CompletionQueue<'a> {
    /// Moves the list of attached queues into other storage, to make room for more.
    ///
    /// The old storage is not used again.
    pub fn relocate(&mut self, storage: &'a mut [Storage]) -> Result<(), AttachError> {
        let attached = self.senders.len().max(self.receivers.len());
        Storage::require(storage, CompletionRing::lines(attached.max(1)))?;
        let (senders, receivers) = storage.split_at_mut(storage.len() / 2);
        for (directory, storage) in [
            (&mut self.senders, senders),
            (&mut self.receivers, receivers),
        ] {
            // SAFETY: the half is not empty, and this queue carries the storage's lifetime.
            let mut moved = unsafe { Directory::new(storage) };
            directory
                .listed()
                .for_each(|(key, ledger)| moved.insert(key, ledger));
            *directory = moved;
        }
        Ok(())
    }
}
