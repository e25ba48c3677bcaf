//! The ways in which a program may use verbs.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interface {
    /// `ibv_post_send`, `ibv_post_recv` and `ibv_poll_cq`.
    Classic,
    /// `ibv_wr_*` and `ibv_start_poll`.
    Extended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    Locked,
    /// A thread domain, single-threaded CQs and `MLX5_SINGLE_THREADED=1`.
    Lockless,
}
