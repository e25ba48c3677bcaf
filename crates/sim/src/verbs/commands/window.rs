//! Memory windows. Binding one is a send request, not a command.

use super::{Command, Object, doorbells, unsupported};
use crate::error::{Result, require};
use crate::verbs::abi;
use crate::verbs::ioctl::Call;

pub(crate) fn alloc(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let abi::ib_uverbs_alloc_mw {
        pd_handle, mw_type, ..
    } = call.request();
    if !command.engine.shared.config.profile.memory_windows {
        return Err(unsupported("memory windows in this profile"));
    }
    require!(
        matches!(mw_type, 1 | 2),
        "there are no windows of type {mw_type}"
    );
    let pd = command.pd(pd_handle)?;
    let rkey = command.engine.shared.regions.add_window(pd, mw_type == 2);
    call.reply(&abi::ib_uverbs_alloc_mw_resp {
        mw_handle: command.add(Object::Window(rkey)),
        rkey,
        ..Default::default()
    });
    Ok(())
}

pub(crate) fn dealloc(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request();
    command.window(handle)?;
    doorbells::catch_up(command);
    command.destroy(handle).map(drop)
}
