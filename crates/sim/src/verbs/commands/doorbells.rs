//! The pages that a program maps: its doorbell registers, and the clock.

use super::{Command, Object};
use crate::error::{Error, Result};
use crate::mapping::{Mapping, memory_file, page_size};
use crate::verbs::abi;
use crate::verbs::ioctl::{Call, bytes_of};
use rustix::fs::{FallocateFlags, fallocate};
use std::os::fd::{AsRawFd, OwnedFd};

/// libmlx5 maps the clock's page at a fixed offset. Doorbell pages lie above all such offsets.
const CLOCK_INFO_PAGE: u64 = (abi::MLX5_IB_MMAP_CLOCK_INFO as u64) << 8;
const FIRST_UAR_PAGE: u64 = 1 << 16;

fn uar_offset(handle: u32) -> u64 {
    (FIRST_UAR_PAGE + u64::from(handle)) * page_size() as u64
}

/// Puts a memory file in the place of the program's descriptor, which has passed for a character
/// device by now. Its `mmap` calls then need no hook, which UCX's own hooks would bypass.
pub(super) fn install_pages(command: &Command<'_>) -> Result<OwnedFd> {
    let pages = memory_file("ringbell-sim-doorbells", uar_offset(0))?;
    let clock = abi::mlx5_ib_clock_info {
        nsec: command.engine.shared.clock.epoch.as_nanos() as u64,
        mult: 1,
        mask: u64::MAX,
        overflow_period: u64::MAX / 2,
        ..Default::default()
    };
    rustix::io::pwrite(
        &pages,
        bytes_of(&clock),
        CLOCK_INFO_PAGE * page_size() as u64,
    )
    .map_err(|error| Error::os("write the clock's page", error))?;
    // SAFETY: the target is the descriptor that the program opened on this device.
    if unsafe { libc::dup3(pages.as_raw_fd(), command.context.fd, libc::O_CLOEXEC) } < 0 {
        return Err(Error::os(
            "replace the device's descriptor",
            std::io::Error::last_os_error(),
        ));
    }
    Ok(pages)
}

/// Starts the requests that the program has rung for, before a command takes their memory away.
pub(super) fn catch_up(command: &mut Command<'_>) {
    const REGISTERS: usize = 0x800;
    const HALF: usize = 0x100;
    let pages = command.context.doorbells.values().map(Mapping::usable);
    let halves = pages.flat_map(|page| (0..8).map(move |nth| page.part(REGISTERS + nth * HALF, 8)));
    // A doorbell names a QP, so it is never 0. Counting clears them all.
    let rung = halves.filter(|half| half.load_record() != 0 && half.update(|_| 0) != 0);
    command.engine.catch_up_with_sends(|| rung.count() > 0);
}

pub(crate) fn alloc(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const BLUEFLAME: u64 = 0;
    const UNCACHED: u64 = 1;
    let profile = command.engine.shared.config.profile;
    match call.word(abi::MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE)? {
        BLUEFLAME if profile.write_combining => {}
        UNCACHED => {}
        _ => {
            return Err(Error::new(
                libc::EOPNOTSUPP,
                "this machine cannot map a page of that type",
            ));
        }
    }
    let adapter = command.engine.shared.adapter(command.context.node.device);
    if adapter.doorbell_pages_used >= profile.doorbell_pages {
        let cause = format!(
            "all {} of the device's pages are in use",
            profile.doorbell_pages
        );
        return Err(Error::new(libc::ENOMEM, cause));
    }
    adapter.doorbell_pages_used += 1;
    let handle = command.add(Object::Uar);
    let pages = command
        .context
        .pages
        .as_ref()
        .ok_or_else(|| Error::invalid("the descriptor has no context yet"))?;
    rustix::fs::ftruncate(pages, uar_offset(handle) + page_size() as u64)
        .map_err(|error| Error::os("add a doorbell page", error))?;
    let view = Mapping::shared(pages, uar_offset(handle), page_size())?;
    command.context.doorbells.insert(handle, view);
    call.set_word(abi::MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, handle.into());
    call.write(
        abi::MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET,
        &uar_offset(handle),
    );
    call.write(
        abi::MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH,
        &(page_size() as u32),
    );
    call.write(abi::MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &handle);
    Ok(())
}

pub(crate) fn free(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.word(abi::MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE)? as u32;
    command.uar(handle)?;
    command.context.doorbells.remove(&handle);
    if let Some(pages) = &command.context.pages {
        let _ = fallocate(
            pages,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            uar_offset(handle),
            page_size() as u64,
        );
    }
    command.destroy(handle).map(drop)
}
