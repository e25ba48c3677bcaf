//! The ways of driving the queues that are compared.

use super::case::{Case, Form, Step};
use super::endpoint::Endpoint;
use super::libmlx5::{self, Driver, Interface, Locking};
use super::peers::Peers;
use super::{c, efa, native, owned, ucx};
use anyhow::{Context, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    Ringbell,
    /// The Rust API with owned buffers.
    Owned,
    /// The Rust API on the plain-verbs datapath.
    Plain,
    C,
    /// The classic calls, on lockless objects.
    Verbs,
    Run(Interface, Locking),
    Libmlx5(Interface, Locking),
    Ucx,
    Libefa(Interface, Locking),
    Libfabric,
}

impl Path {
    pub const ALL: &[Self] = &[
        Self::Ringbell,
        Self::Owned,
        Self::Libmlx5(Interface::Classic, Locking::Locked),
        Self::Libmlx5(Interface::Extended, Locking::Locked),
        Self::Libmlx5(Interface::Classic, Locking::Lockless),
        Self::Libmlx5(Interface::Extended, Locking::Lockless),
        Self::Ucx,
        Self::Plain,
        Self::Libefa(Interface::Classic, Locking::Locked),
        Self::Libefa(Interface::Extended, Locking::Locked),
        Self::Libefa(Interface::Classic, Locking::Lockless),
        Self::Libefa(Interface::Extended, Locking::Lockless),
        Self::Libfabric,
        Self::C,
        Self::Verbs,
        Self::Run(Interface::Classic, Locking::Locked),
        Self::Run(Interface::Extended, Locking::Locked),
        Self::Run(Interface::Classic, Locking::Lockless),
        Self::Run(Interface::Extended, Locking::Lockless),
    ];

    pub fn name(self) -> &'static str {
        use {Interface::*, Locking::*};
        match self {
            Self::Ringbell => "ringbell",
            Self::Owned => "ringbell-owned",
            Self::Plain => "ringbell-plain",
            Self::Libmlx5(Classic, Locked) => "libmlx5-classic",
            Self::Libmlx5(Extended, Locked) => "libmlx5-ex",
            Self::Libmlx5(Classic, Lockless) => "libmlx5-classic-lockless",
            Self::Libmlx5(Extended, Lockless) => "libmlx5-ex-lockless",
            Self::Ucx => "ucx",
            Self::Libefa(Classic, Locked) => "libefa-classic",
            Self::Libefa(Extended, Locked) => "libefa-ex",
            Self::Libefa(Classic, Lockless) => "libefa-classic-lockless",
            Self::Libefa(Extended, Lockless) => "libefa-ex-lockless",
            Self::Libfabric => "libfabric-direct",
            Self::C => "ringbell-c",
            Self::Verbs => "ringbell-verbs",
            Self::Run(Classic, Locked) => "ringbell-run",
            Self::Run(Extended, Locked) => "ringbell-run-ex",
            Self::Run(Classic, Lockless) => "ringbell-run-lockless",
            Self::Run(Extended, Lockless) => "ringbell-run-ex-lockless",
        }
    }

    /// Whether ratios are taken to it.
    pub fn is_libmlx5(self) -> bool {
        matches!(self, Self::Libmlx5(..))
    }

    pub fn is_peer(self) -> bool {
        self.is_libmlx5() || self == Self::Ucx || self.is_efa_peer()
    }

    pub fn is_efa_peer(self) -> bool {
        matches!(self, Self::Libefa(..) | Self::Libfabric)
    }

    pub fn drives_device_of(self, case: &Case) -> bool {
        self == Self::Ringbell || self.is_efa_peer() == case.is_srd()
    }

    /// Which verbs calls it makes, if it makes any, and who serves them.
    fn verbs_calls(self) -> Option<(Interface, Locking, Driver)> {
        match self {
            Self::Libmlx5(interface, locking) => Some((interface, locking, Driver::Stock)),
            Self::Verbs => Some((Interface::Classic, Locking::Lockless, Driver::Header)),
            Self::Run(interface, locking) => Some((interface, locking, Driver::Run)),
            Self::Ringbell | Self::Owned | Self::Plain | Self::C | Self::Ucx => None,
            Self::Libefa(..) | Self::Libfabric => None,
        }
    }

    pub fn needs_libmlx5(self) -> bool {
        self.verbs_calls().is_some() || matches!(self, Self::Owned | Self::Plain)
    }

    /// Whether the driver that it needs is loaded, and is recent enough for `case`.
    pub fn can_run(self, case: &Case, peers: &Peers) -> bool {
        self.drives_device_of(case)
            && match self {
                Self::Ucx => peers.ucx.is_some(),
                Self::Libefa(_, locking) => {
                    (peers.libefa).is_some_and(|it| it.has_calls_for(case, locking))
                }
                Self::Libfabric => peers.libfabric.is_some(),
                _ => peers.libmlx5.is_some() || !self.needs_libmlx5(),
            }
    }

    /// The libmlx5 path that makes the same calls.
    pub fn stock_twin(self) -> Option<Self> {
        if self == Self::Plain {
            return Some(Self::Libmlx5(Interface::Classic, Locking::Locked));
        }
        let (interface, locking, _) = self.verbs_calls()?;
        Some(Self::Libmlx5(interface, locking))
    }

    /// Whether it is offered more than the [plain](Case::is_plain) cases.
    pub fn runs_variants(self) -> bool {
        self == Self::Ringbell || self.is_peer()
    }

    /// The work that this path does for `case`, if it has calls for it.
    pub fn version_of(self, case: Case) -> Option<Case> {
        let has_own_form = matches!(
            case.form,
            Form::Sliced | Form::Bulk | Form::Pages | Form::Again
        );
        if self.is_efa_peer() {
            let has_calls = match self {
                // libefa's `ibv_post_send` takes only SENDs.
                Self::Libefa(Interface::Classic, _) => case.takes_receives(),
                Self::Libefa(Interface::Extended, _) => case.timed != Step::PostReceives,
                _ => true,
            };
            let form = if has_own_form {
                Form::Prebuilt
            } else {
                case.form
            };
            return has_calls.then_some(Case { form, ..case });
        }
        match self.verbs_calls() {
            Some((Interface::Extended, ..)) if case.timed == Step::PostReceives => None,
            // Verbs does these as it does the plain case, so only the peer is measured again.
            Some((.., driver)) if has_own_form => (driver == Driver::Stock).then_some(Case {
                form: Form::Prebuilt,
                ..case
            }),
            None if self == Self::Ucx && !ucx::has_calls_for(&case) => None,
            None if self == Self::C && !c::has_calls_for(&case) => None,
            None if self == Self::Plain && !native::plain::has_calls_for(&case) => None,
            None if self == Self::Owned && !owned::has_calls_for(&case) => None,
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
        match (self, self.verbs_calls()) {
            (_, Some((interface, locking, driver))) => {
                let library = peers.libmlx5.context("libmlx5 is not loaded")?;
                libmlx5::open(library, case, interface, locking, driver)
            }
            (Self::Plain, _) => {
                native::plain::open(peers.libmlx5.context("libmlx5 is not loaded")?, case)
            }
            (Self::Owned, _) => owned::open(peers.libmlx5.context("libmlx5 is not loaded")?, case),
            (Self::C, _) => c::open(case),
            (Self::Ucx, _) => ucx::open(peers.ucx.context("UCX is not loaded")?, case),
            (Self::Libefa(interface, locking), _) => {
                let library = peers.libefa.context("libefa is not loaded")?;
                efa::libefa::open(library, case, interface, locking)
            }
            (Self::Libfabric, _) => {
                efa::libfabric::open(peers.libfabric.context("libfabric is not loaded")?, case)
            }
            _ if case.is_srd() => efa::native::open(case),
            _ => native::open(case),
        }
    }
}
