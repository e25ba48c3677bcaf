//! The syndromes of error CQEs.

use crate::Error;
use std::{fmt, str::FromStr};

/// The syndrome byte of an error CQE. Its text form is the verbs name, such as `rem_access_err`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u8);

macro_rules! statuses {
    ($($name:ident = $syndrome:literal, vendor $vendor:literal;)*) => {
        impl Status {
            $(
                #[doc = concat!("`IBV_WC_", stringify!($name), "`.")]
                pub const $name: Self = Self($syndrome);
            )*
        }
        const KNOWN: &[(Status, &str, u8)] = &[$((Status::$name, stringify!($name), $vendor)),*];
    };
}

statuses! {
    LOC_LEN_ERR = 0x01, vendor 0;
    LOC_QP_OP_ERR = 0x02, vendor 0x61;
    LOC_PROT_ERR = 0x04, vendor 0x52;
    WR_FLUSH_ERR = 0x05, vendor 0xf9;
    MW_BIND_ERR = 0x06, vendor 0;
    BAD_RESP_ERR = 0x10, vendor 0;
    LOC_ACCESS_ERR = 0x11, vendor 0;
    REM_INV_REQ_ERR = 0x12, vendor 0x8a;
    REM_ACCESS_ERR = 0x13, vendor 0x88;
    REM_OP_ERR = 0x14, vendor 0x89;
    RETRY_EXC_ERR = 0x15, vendor 0x81;
    RNR_RETRY_EXC_ERR = 0x16, vendor 0;
    REM_ABORT_ERR = 0x22, vendor 0x93;
}

impl Status {
    /// The vendor code that the sim pairs with this syndrome; 0 where none is publicly known.
    pub fn vendor_code(self) -> u8 {
        KNOWN
            .iter()
            .find(|known| known.0 == self)
            .map_or(0, |known| known.2)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match KNOWN.iter().find(|known| known.0 == *self) {
            Some(known) => f.write_str(&known.1.to_lowercase()),
            None => write!(f, "{:#04x}", self.0),
        }
    }
}

impl FromStr for Status {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.to_uppercase();
        let name = name.trim_start_matches("IBV_WC_");
        let raw = || {
            u8::from_str_radix(text.strip_prefix("0x")?, 16)
                .ok()
                .map(Self)
        };
        let named = KNOWN
            .iter()
            .find(|known| known.1 == name)
            .map(|known| known.0);
        named.or_else(raw).ok_or_else(|| {
            let names: Vec<_> = KNOWN.iter().map(|known| known.0.to_string()).collect();
            let names = names.join(", ");
            Error::invalid(format!(
                "`{text}` is not a status; use a syndrome such as 0x13, or one of {names}"
            ))
        })
    }
}
