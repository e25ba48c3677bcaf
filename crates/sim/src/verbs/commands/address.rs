//! Address handles, and the checks that every path gets.

use super::device::check_port;
use super::{Command, Object};
use crate::LinkLayer;
use crate::error::{Error, Result, require};
use crate::verbs::abi;
use crate::verbs::ioctl::Call;
use crate::wire::address::{Path, Port};

/// The path that a program asks for, from `port`.
pub(super) fn path(port: Port, to: &abi::ib_uverbs_qp_dest) -> Result<Path> {
    let path = way_out(port, to)?;
    require!(path.global || path.lid != 0, "LID 0 is reserved");
    require!(
        path.gid != [0; 16] || port.link_layer != LinkLayer::Roce,
        "the destination GID is zero"
    );
    Ok(path)
}

/// As [`path`], for a DC QP, whose path has no fixed end.
pub(super) fn way_out(port: Port, to: &abi::ib_uverbs_qp_dest) -> Result<Path> {
    check_port(to.port_num)?;
    let global = to.is_global != 0;
    require!(
        global || port.link_layer != LinkLayer::Roce,
        "RoCE needs a global route: set is_global and the GID"
    );
    let local = Path {
        lid: to.dlid,
        service_level: to.sl,
        ..Path::default()
    };
    if !global {
        return Ok(local);
    }
    if port.gid(to.sgid_index).is_none() {
        let errno = if to.sgid_index < crate::verbs::host::sysfs::GID_TABLE {
            libc::ENODATA
        } else {
            libc::EINVAL
        };
        return Err(Error::new(
            errno,
            format!("the port has no GID at index {}", to.sgid_index),
        ));
    }
    Ok(Path {
        global,
        gid: to.dgid,
        flow_label: to.flow_label & 0xf_ffff,
        source_gid_index: to.sgid_index,
        traffic_class: to.traffic_class,
        hop_limit: to.hop_limit,
        ..local
    })
}

/// libmlx5 asks only on Ethernet, to learn the destination's MAC address.
pub(crate) fn create(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let abi::ib_uverbs_create_ah {
        pd_handle, attr, ..
    } = call.request();
    let pd = command.pd(pd_handle)?;
    let to = abi::ib_uverbs_qp_dest {
        dgid: attr.grh.dgid,
        dlid: attr.dlid,
        sgid_index: attr.grh.sgid_index,
        is_global: attr.is_global,
        port_num: attr.port_num,
        ..Default::default()
    };
    let gid = path(command.port(), &to)?.gid;
    call.reply(&command.add(Object::Ah(pd)));
    let response_length =
        call.reply_length::<abi::mlx5_ib_create_ah_resp>(abi::UVERBS_ATTR_UHW_OUT);
    call.driver_reply(&abi::mlx5_ib_create_ah_resp {
        response_length,
        dmac: [0x02, 0x02, 0xc9, 0x51, 0, gid[15]],
        ..Default::default()
    });
    Ok(())
}

pub(crate) fn destroy(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request();
    command.ah(handle)?;
    command.destroy(handle).map(drop)
}
