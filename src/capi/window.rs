//! Memory windows.

use core::mem::MaybeUninit;

use super::boundary::{call, known_flags, non_null};
use super::region::{hide, inside, ringbell_region, ringbell_remote_region};
use super::result::ringbell_result::{self, *};
use crate::ext::window::{Binding, Window, WindowType};
use crate::region::registration::{Access, RemoteKey};

/// A right of a region: memory windows may be bound to it.
pub const RINGBELL_ACCESS_WINDOWS: u32 = 16;
/// Among the rights of a binding: peers name its first byte as 0, and an old handle can reach the
/// binding that has its key, 256 later.
pub const RINGBELL_ACCESS_ZERO_BASED: u32 = 32;

const _: () = assert!(RINGBELL_ACCESS_WINDOWS == Access::WINDOWS.bits());

/// A memory window that the device has allocated, by `ibv_alloc_mw` or `ringbell_window_create`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_window {
    /// Its key: at first `ibv_mw::rkey`, and then that of its latest binding.
    pub key: u32,
    /// 1 if it is open through every QP until it is bound again. 2 if it is open through the QP that
    /// bound it, until that QP or its peer invalidates it.
    pub kind: u32,
}

impl ringbell_window {
    pub(super) fn kind_of(kind: u32) -> Result<WindowType, ringbell_result> {
        match kind {
            1 => Ok(WindowType::One),
            2 => Ok(WindowType::Two),
            _ => Err(RINGBELL_BAD_ARGUMENT),
        }
    }
}

/// A checked range for a window to open, from `ringbell_window_binding`.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct ringbell_binding {
    opaque: [u64; 8],
}

impl ringbell_binding {
    pub(super) fn get(&self) -> Binding<'static> {
        // SAFETY: C has these only from `ringbell_window_binding`.
        *unsafe { inside(self) }
    }
}

/// Checks a range of at most 2 GiB, and gives it the window's next key. Post `binding` with
/// `RINGBELL_OP_BIND`. `remote` is for the peer, and may be sent straight after that on the same QP.
/// An empty range closes the window. Each binding has an address that is never used again.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_window_binding(
    window: Option<&mut ringbell_window>,
    region: Option<&ringbell_region>,
    offset: usize,
    length: usize,
    access: u32,
    binding: Option<&mut MaybeUninit<ringbell_binding>>,
    remote: Option<&mut MaybeUninit<ringbell_remote_region>>,
) -> ringbell_result {
    call(|| {
        let (window, region, out, remote) = (
            non_null(window)?,
            non_null(region)?,
            non_null(binding)?,
            non_null(remote)?,
        );
        let known = Access::all() | Access::VIRTUAL_ADDRESS;
        let _ = known_flags(access, known.bits() | RINGBELL_ACCESS_ZERO_BASED)?;
        let rights = Access::from_bits_retain(access) & known;
        let end = offset.checked_add(length).ok_or(RINGBELL_OUT_OF_BOUNDS)?;
        let mut core = Window::new(
            RemoteKey(window.key),
            ringbell_window::kind_of(window.kind)?,
        );
        #[cfg(feature = "capi-all")]
        if let Some(registered) = region.registered() {
            registered.device().identify(&mut core)?;
        }
        let mut binding = core.binding(&region.view, offset..end, rights)?;
        if access & RINGBELL_ACCESS_ZERO_BASED != 0 {
            binding = binding.zero_based();
        }
        window.key = core.key().0;
        remote.write(binding.remote().into());
        hide(binding, out);
        Ok(())
    })
}
