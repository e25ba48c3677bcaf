//! Address handles, and the checks that every path gets.

use super::device::check_port;
use super::{Command, Object};
use crate::LinkLayer;
use crate::error::{Error, Result, require};
use crate::verbs::abi;
use crate::verbs::ioctl::Call;
use crate::wire::address::{GID_SLOTS, GidEntry, Path};

/// The path that a program asks for, and the GID that it leaves from.
pub(super) fn path(
    command: &mut Command<'_>,
    to: &abi::ib_uverbs_qp_dest,
) -> Result<(Path, GidEntry)> {
    let (path, source) = way_out(command, to)?;
    require!(path.global || path.lid != 0, "LID 0 is reserved");
    require!(
        path.gid != [0; 16] || command.port().link_layer != LinkLayer::Roce,
        "the destination GID is zero"
    );
    Ok((path, source))
}

/// As [`path`], for a DC QP, whose path has no fixed end.
pub(super) fn way_out(
    command: &mut Command<'_>,
    to: &abi::ib_uverbs_qp_dest,
) -> Result<(Path, GidEntry)> {
    check_port(to.port_num)?;
    let global = to.is_global != 0;
    require!(
        global || command.port().link_layer != LinkLayer::Roce,
        "RoCE needs a global route: set is_global and the GID"
    );
    let local = Path {
        lid: to.dlid,
        service_level: to.sl,
        ..Path::default()
    };
    if !global {
        return Ok((local, GidEntry::default()));
    }
    let Some(source) = command.context.node.gid(command.engine, to.sgid_index) else {
        let errno = if to.sgid_index < GID_SLOTS {
            libc::ENODATA
        } else {
            libc::EINVAL
        };
        return Err(Error::new(
            errno,
            format!("the port has no GID at index {}", to.sgid_index),
        ));
    };
    let path = Path {
        global,
        gid: to.dgid,
        flow_label: to.flow_label & 0xf_ffff,
        source_gid_index: to.sgid_index,
        traffic_class: to.traffic_class,
        hop_limit: to.hop_limit,
        ..local
    };
    Ok((path, source))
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
    let gid = path(command, &to)?.0.gid;
    command.engine.users.add(pd.0);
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
