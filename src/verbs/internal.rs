//! What the `ringbell` command shares with this module, to set up QPs that libmlx5 drives and to
//! examine a machine.

use super::{Address, Device, Error, Path, sys};

pub use super::connect::Masks;
pub use super::cores::HasCore;
pub use super::domain::LocklessDomain;
pub use super::pci::Place;

/// sysfs as libibverbs sees it.
pub mod sysfs {
    pub use crate::verbs::sysfs::*;
}

/// libibverbs, and libmlx5 if it loads.
pub fn libraries() -> Result<(&'static sys::Api, Option<&'static sys::Mlx5>), Error> {
    Ok((super::handle::api()?, super::handle::mlx5().ok()))
}

/// The device's identity, firmware and limits.
pub fn attributes(device: &Device) -> &sys::ibv_device_attr {
    &device.0.limits
}

/// All that a QP at `own` may need for RTR and RTS, to reach `peer` on `path`.
pub fn connection_attributes(
    device: &Device,
    own: &Address,
    peer: &Address,
    path: &Path,
) -> Result<sys::ibv_qp_attr, Error> {
    device.connection_attributes(own, peer, path)
}
