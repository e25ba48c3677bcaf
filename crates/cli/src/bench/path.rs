//! The ways of driving the queues that are compared.

use super::case::{Case, Form, Step};
use super::endpoint::Endpoint;
use super::libmlx5::{self, Interface, Locking};
use super::peers::Peers;
use super::{native, ucx};
use anyhow::{Context, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    Ringbell,
    Libmlx5(Interface, Locking),
    Ucx,
}

impl Path {
    pub const ALL: &[Self] = &[
        Self::Ringbell,
        Self::Libmlx5(Interface::Classic, Locking::Locked),
        Self::Libmlx5(Interface::Extended, Locking::Locked),
        Self::Libmlx5(Interface::Classic, Locking::Lockless),
        Self::Libmlx5(Interface::Extended, Locking::Lockless),
        Self::Ucx,
    ];

    pub fn name(self) -> &'static str {
        use {Interface::*, Locking::*};
        match self {
            Self::Ringbell => "ringbell",
            Self::Libmlx5(Classic, Locked) => "libmlx5-classic",
            Self::Libmlx5(Extended, Locked) => "libmlx5-ex",
            Self::Libmlx5(Classic, Lockless) => "libmlx5-classic-lockless",
            Self::Libmlx5(Extended, Lockless) => "libmlx5-ex-lockless",
            Self::Ucx => "ucx",
        }
    }

    /// Whether ratios are taken to it.
    pub fn is_libmlx5(self) -> bool {
        matches!(self, Self::Libmlx5(..))
    }

    pub fn is_peer(self) -> bool {
        self.is_libmlx5() || self == Self::Ucx
    }

    pub fn needs_libmlx5(self) -> bool {
        self.is_libmlx5()
    }

    /// Whether it is offered more than the [plain](Case::is_plain) cases.
    pub fn runs_variants(self) -> bool {
        self == Self::Ringbell || self.is_peer()
    }

    /// The work that this path does for `case`, if it has calls for it.
    pub fn version_of(self, case: Case) -> Option<Case> {
        match (self, case.form) {
            (Self::Libmlx5(Interface::Extended, _), _) if case.timed == Step::PostReceives => None,
            (Self::Ucx, _) if !ucx::has_calls_for(&case) => None,
            (Self::Libmlx5(..), Form::Sliced | Form::Bulk) => Some(Case {
                form: Form::Prebuilt,
                ..case
            }),
            _ => Some(case),
        }
    }

    /// The bytes that the driver keeps for each QP of a case with many, where that can be told.
    pub fn bookkeeping(self, case: &Case, peers: &Peers) -> Result<Option<usize>> {
        Ok(match (self, peers.libmlx5) {
            (Self::Ringbell, _) => Some(native::bookkeeping(case)),
            (Self::Libmlx5(_, locking), Some(library)) => {
                Some(libmlx5::bookkeeping(library, case, locking)?)
            }
            _ => None,
        })
    }

    /// Makes connected queues on a sim of their own.
    pub fn open(self, case: &Case, peers: &Peers) -> Result<Endpoint> {
        match self {
            Self::Ringbell => native::open(case),
            Self::Ucx => ucx::open(peers.ucx.context("UCX is not loaded")?, case),
            Self::Libmlx5(interface, locking) => {
                let library = peers.libmlx5.context("libmlx5 is not loaded")?;
                libmlx5::open(library, case, interface, locking)
            }
        }
    }
}
