//! Notes from any thread to a poller, which takes no lock to find that it has none.

use core::sync::atomic::Ordering::{AcqRel, Acquire};

// By way of the parent, so that a test can swap in loom's.
use super::threads::{AtomicBool, Receiver, Sender, channel};

pub(super) struct Mailbox<T> {
    notes: Sender<T>,
    has_mail: AtomicBool,
}

impl<T> Mailbox<T> {
    /// The poller keeps the receiver, for [`collect`](Self::collect).
    pub fn new() -> (Self, Receiver<T>) {
        let ((notes, receiver), has_mail) = (channel(), AtomicBool::new(false));
        (Self { notes, has_mail }, receiver)
    }

    /// Gives the note back if the receiver has been dropped.
    pub fn post(&self, note: T) -> Result<(), T> {
        self.notes.send(note).map_err(|refused| refused.0)?;
        // A plain store would hide an earlier sender's note from the poller that reads this one.
        self.has_mail.swap(true, AcqRel);
        Ok(())
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Acquire)
    }

    /// Passes on at least each note whose `post` came before this call.
    pub fn collect(&self, receiver: &Receiver<T>, mut each: impl FnMut(T)) {
        // Cleared first, so that a note that this misses sets it again.
        self.has_mail.swap(false, AcqRel);
        while let Ok(note) = receiver.try_recv() {
            each(note);
        }
    }
}
