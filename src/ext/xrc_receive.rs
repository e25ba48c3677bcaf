//! XRC receive queues. Their entries name whichever target QP the message came through, which may
//! be another process's, so they are listed among the receivers under their user index instead.

use crate::error::{AttachError, ensure_geometry};
use crate::mlx5::MASK_24;
use crate::queue::cq::directory::key_of_user_index;
use crate::queue::cq::outcome::Outcome;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::slow_path::Side;
use crate::queue::srq::SharedReceiveQueue;

impl<'a> CompletionQueue<'a> {
    /// Says that `queue` is an XRC receive queue that completes here, and reserves its depth.
    ///
    /// `user_index` is the number that its CQEs carry in bytes 33 to 35: the `user_index` of its
    /// context, or under CQE version 0 its SRQ number.
    ///
    /// # Safety
    /// The queue was created on this completion queue, with that index. Its ring stays valid until
    /// it is detached or this completion queue is no longer used.
    pub unsafe fn attach_xrc(
        &mut self,
        user_index: u32,
        queue: &SharedReceiveQueue<'a>,
    ) -> Result<(), AttachError> {
        ensure_geometry(user_index <= MASK_24, "a user index must fit in 24 bits")?;
        ensure_geometry(
            self.receivers
                .find_key(key_of_user_index(user_index))
                .is_none(),
            "each XRC receive queue of a completion queue needs a user index of its own",
        )?;
        self.list_shared(key_of_user_index(user_index), queue)
    }

    /// Parts with an XRC receive queue. `report` gets its completions that have not been polled.
    ///
    /// Stop its senders first, or their later messages will be bad entries.
    pub fn detach_xrc(
        &mut self,
        user_index: u32,
        mut report: impl FnMut(Outcome),
    ) -> Result<(), AttachError> {
        if user_index > MASK_24
            || self
                .receivers
                .find_key(key_of_user_index(user_index))
                .is_none()
        {
            return Err(AttachError::NotAttached);
        }
        self.extract(key_of_user_index(user_index), Side::Receive, &mut report);
        self.unlist_shared(key_of_user_index(user_index));
        Ok(())
    }
}
