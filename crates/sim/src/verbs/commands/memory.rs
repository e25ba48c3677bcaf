//! Protection domains and memory regions.

use super::{Command, Object, doorbells, unsupported};
use crate::Access;
use crate::engine::{Dma, Region};
use crate::error::{Error, Result, require};
use crate::mapping::page_size;
use crate::verbs::ioctl::Call;
use crate::verbs::{abi, pin};
use std::sync::atomic::Ordering;

const CHANGE_RANGE: u32 = 1;
const CHANGE_PD: u32 = 2;
const CHANGE_ACCESS: u32 = 4;

#[derive(Clone, Copy)]
pub(crate) struct Registration {
    pub key: u32,
    /// The bytes of its pages, which count against the memlock limit.
    pub pinned: u64,
    start: u64,
    length: u64,
    iova: u64,
    flags: u32,
}

pub(crate) fn alloc_pd(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let pd = command.engine.alloc_pd(command.context.node.device);
    call.reply(&command.add(Object::Pd(pd)));
    call.driver_reply(&pd.0);
    Ok(())
}

pub(crate) fn dealloc_pd(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request();
    command.pd(handle)?;
    command.destroy(handle).map(drop)
}

fn rights(flags: u32) -> Result<Access> {
    let known = (abi::IB_UVERBS_ACCESS_HUGETLB * 2 - 1) | abi::IB_UVERBS_ACCESS_OPTIONAL_RANGE;
    require!(
        flags & !known == 0,
        "access flags {:#x} are unknown",
        flags & !known
    );
    if flags & abi::IB_UVERBS_ACCESS_ON_DEMAND != 0 {
        return Err(Error::lacking("on-demand paging"));
    }
    Ok(Access::from_bits_truncate(flags))
}

impl Registration {
    /// Checks and pins the range. `released` bytes of the limit come free if it succeeds.
    fn pin(&mut self, pd: crate::Pd, released: u64, command: &Command<'_>) -> Result<Region> {
        let Self {
            start,
            length,
            iova,
            flags,
            ..
        } = *self;
        let (access, page) = (rights(flags)?, page_size() as u64);
        require!(length > 0, "the region is empty");
        require!(
            start % page == iova % page,
            "address {start:#x} and iova {iova:#x} differ within a page"
        );
        let iova = if flags & abi::IB_UVERBS_ACCESS_ZERO_BASED == 0 {
            iova
        } else {
            0
        };
        Region {
            pd,
            memory: Dma::EMPTY,
            iova,
            flags,
        }
        .check()?;
        self.pinned = pin::pages(start, length)?.1 as u64;
        let memlock = &command.context.node.memlock;
        let (others, limit) = (
            memlock.used.load(Ordering::Relaxed) - released,
            memlock.limit.load(Ordering::Relaxed),
        );
        if others.saturating_add(self.pinned) > limit {
            return Err(Error::new(
                libc::ENOMEM,
                format!("{length} more bytes would pass the memlock limit of {limit}"),
            ));
        }
        let (address, len) = (start as usize, length as usize);
        let peer_memory = command.arena.platform.peer_memory;
        let memory = match command.arena.device_backing(address, len)? {
            Some(memory) if peer_memory => memory,
            // A real GPU is asked last, since that is slow.
            _ => {
                pin::pin(start, length, access.contains(Access::LOCAL_WRITE)).or_else(|error| {
                    let on_gpu = peer_memory.then(|| Dma::of_real_gpu(address, len));
                    on_gpu.flatten().ok_or(error)
                })?
            }
        };
        let region = Region {
            pd,
            memory,
            iova,
            flags,
        };
        region.check().map(|()| region)
    }
}

pub(crate) fn register(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: abi::ib_uverbs_reg_mr = call.request();
    let pd = command.pd(request.pd_handle)?;
    let mut registration = Registration {
        key: 0,
        pinned: 0,
        start: request.start,
        length: request.length,
        iova: request.hca_va,
        flags: request.access_flags,
    };
    let region = registration.pin(pd, 0, command)?;
    let keys = command.engine.register(region, false)?;
    registration.key = keys.local;
    command
        .context
        .node
        .memlock
        .used
        .fetch_add(registration.pinned, Ordering::Relaxed);
    let mr_handle = command.add(Object::Mr(registration));
    call.reply(&abi::ib_uverbs_reg_mr_resp {
        mr_handle,
        lkey: keys.local,
        rkey: keys.remote,
        ..Default::default()
    });
    Ok(())
}

pub(crate) fn register_dma_buf(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    if !command.arena.platform.dma_buf {
        return Err(unsupported("dma-buf registration on this platform"));
    }
    let pd = command.pd(call.word(abi::UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)? as u32)?;
    let offset: u64 = call.read(abi::UVERBS_ATTR_REG_DMABUF_MR_OFFSET);
    let length: u64 = call.read(abi::UVERBS_ATTR_REG_DMABUF_MR_LENGTH);
    let iova: u64 = call.read(abi::UVERBS_ATTR_REG_DMABUF_MR_IOVA);
    let fd: u32 = call.read(abi::UVERBS_ATTR_REG_DMABUF_MR_FD);
    let flags: u32 = call.read(abi::UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS);
    let (extra, page) = (
        flags & !(Access::all().bits() | abi::IB_UVERBS_ACCESS_RELAXED_ORDERING),
        page_size() as u64,
    );
    require!(
        extra == 0,
        "a dma-buf takes only local write, the remote rights and relaxed ordering, not {extra:#x}"
    );
    require!(
        offset % page == iova % page,
        "offset {offset:#x} and iova {iova:#x} differ within a page"
    );
    let memory =
        (command.arena).dma_buf(fd as i32, offset as usize, length as usize, iova as usize)?;
    let region = Region {
        pd,
        memory,
        iova,
        flags,
    };
    let keys = command.engine.register(region, false)?;
    // The exporter pins a dma-buf, so none of it counts against the memlock limit.
    let handle = command.add(Object::Mr(Registration {
        key: keys.local,
        pinned: 0,
        start: 0,
        length,
        iova,
        flags,
    }));
    call.set_word(abi::UVERBS_ATTR_REG_DMABUF_MR_HANDLE, handle.into());
    call.write(abi::UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &keys.local);
    call.write(abi::UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &keys.remote);
    Ok(())
}

pub(crate) fn reregister(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: abi::ib_uverbs_rereg_mr = call.request();
    let changes = request.flags;
    require!(
        (1..=CHANGE_RANGE | CHANGE_PD | CHANGE_ACCESS).contains(&changes),
        "flags {changes:#x} name no known change"
    );
    let old = *command.mr(request.mr_handle)?;
    let mut new = old;
    if changes & CHANGE_RANGE != 0 {
        (new.start, new.length, new.iova) = (request.start, request.length, request.hca_va);
    }
    if changes & CHANGE_ACCESS != 0 {
        new.flags = request.access_flags;
    }
    let pd = match changes & CHANGE_PD {
        0 => command.engine.shared.regions.get(old.key)?.pd,
        _ => command.pd(request.pd_handle)?,
    };
    let region = new.pin(pd, old.pinned, command)?;
    doorbells::catch_up(command);
    command.engine.shared.regions.replace(old.key, region)?;
    *command.mr(request.mr_handle)? = new;
    command
        .context
        .node
        .memlock
        .used
        .fetch_add(new.pinned.wrapping_sub(old.pinned), Ordering::Relaxed);
    call.reply(&abi::ib_uverbs_rereg_mr_resp {
        lkey: new.key,
        rkey: new.key,
        ..Default::default()
    });
    Ok(())
}

pub(crate) fn deregister(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request();
    command.mr(handle)?;
    doorbells::catch_up(command);
    command.destroy(handle).map(drop)
}
