//! Which datapath a device gets: ringbell's own on a ConnectX, and plain verbs elsewhere.

use core::ffi::CStr;
use core::fmt;
use std::string::String;

use super::handle::mlx5;
use super::{Device, Error, sys};

const VARIABLE: &str = "RINGBELL_DATAPATH";

/// What carries a device's requests and completions. Programs use both alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Datapath {
    /// ringbell writes and reads the rings of a ConnectX itself.
    Direct,
    /// The device's provider does, behind `ibv_post_send`, `ibv_post_recv` and `ibv_poll_cq`.
    Verbs,
}

impl Datapath {
    /// The one that `RINGBELL_DATAPATH` forces, if that is set and not empty.
    fn from_environment() -> Result<Option<Self>, Error> {
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        match &*value.to_string_lossy().trim().to_ascii_lowercase() {
            "" => Ok(None),
            "direct" => Ok(Some(Self::Direct)),
            "verbs" => Ok(Some(Self::Verbs)),
            _ => Err(Error::UnknownDatapath(value.to_string_lossy().into())),
        }
    }
}

/// Its name in `RINGBELL_DATAPATH`.
impl fmt::Display for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Direct => "direct",
            Self::Verbs => "verbs",
        })
    }
}

/// A datapath, and why it was chosen.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub datapath: Datapath,
    pub reason: &'static CStr,
}

impl Choice {
    /// What the option and the variable force, if either does.
    pub fn forced(option: Option<Datapath>) -> Result<Option<Self>, Error> {
        let because = |datapath, reason| Ok(Some(Self { datapath, reason }));
        match (option, Datapath::from_environment()?) {
            (Some(option), Some(variable)) if option != variable => Err(Error::NoEffect {
                setting: VARIABLE,
                because: "the program asks for the other datapath: unset it",
            }),
            (Some(datapath), _) => because(datapath, c"the program asked for it"),
            (None, Some(datapath)) => because(datapath, c"RINGBELL_DATAPATH asks for it"),
            (None, None) => Ok(None),
        }
    }

    /// # Safety
    /// `device` is live.
    pub unsafe fn of(
        device: *mut sys::ibv_device,
        name: &str,
        forced: Option<Self>,
    ) -> Result<Self, Error> {
        // SAFETY: the device is live, and the call only reads it.
        let is_mlx5 = mlx5().map(|mlx5| unsafe { mlx5.mlx5dv_is_supported(device) });
        let because = |datapath, reason| Ok(Self { datapath, reason });
        match (forced, is_mlx5) {
            (Some(forced), _) if forced.datapath == Datapath::Verbs => Ok(forced),
            (Some(forced), Ok(true)) => Ok(forced),
            (Some(_), Ok(false)) => Err(Error::NotMlx5(String::from(name))),
            (Some(_), Err(missing)) => Err(missing),
            (None, Ok(true)) => because(Datapath::Direct, c"the device is a ConnectX"),
            (None, Ok(false)) => because(Datapath::Verbs, c"the device is not a ConnectX"),
            (None, Err(_)) => because(Datapath::Verbs, c"libmlx5 is missing, or too old"),
        }
    }
}

impl Device {
    /// What carries its requests and completions.
    pub fn datapath(&self) -> Datapath {
        self.0.choice.datapath
    }

    /// Why it has that datapath, in words.
    pub fn datapath_reason(&self) -> &'static str {
        self.datapath_reason_for_c().to_str().unwrap_or_default()
    }

    pub(crate) fn datapath_reason_for_c(&self) -> &'static CStr {
        self.0.choice.reason
    }

    /// libmlx5, for a `feature` that only the direct datapath has.
    pub(crate) fn direct(&self, feature: &'static str) -> Result<&'static sys::Mlx5, Error> {
        match self.datapath() {
            Datapath::Direct => mlx5(),
            Datapath::Verbs => Err(Error::NeedsDirect {
                feature,
                reason: self.datapath_reason(),
            }),
        }
    }
}
