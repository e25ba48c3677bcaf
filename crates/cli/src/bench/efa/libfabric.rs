//! The libfabric path: its `efa-direct` fabric, which drives the rings itself, with no locks. No
//! object is destroyed: the process is short.

use super::abi::*;
use crate::bench::cache::{self, HotRing};
use crate::bench::case::{Case, Form, Operands, Operation, ROUND, SLOT, TABLE};
use crate::bench::endpoint::{
    self, Delivery, Endpoint, Poll, Post, each_batch, each_empty_poll, each_poll,
};
use crate::bench::environment::replace_settings;
use crate::bench::meter::Meter;
use crate::stock::made;
use anyhow::{Context, Result, anyhow, ensure};
use ringbell_sim::{Memory, verbs::Device};
use std::cell::OnceCell;
use std::ffi::{CString, OsStr, c_char, c_int};
use std::hint::black_box;
use std::ptr::{null, null_mut};

/// The first with a direct path to the rings.
const OLDEST: u32 = 2 << 16 | 3;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

pub struct Library {
    version: u32,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    getinfo: GetInfo,
    fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Any) -> c_int,
    /// libfabric lists devices only once, so its rows share one.
    device: OnceCell<Device>,
    _library: libloading::Library,
}

impl Library {
    pub fn load(file: &OsStr) -> Result<&'static Self> {
        // The rest are the defaults, under which it takes the direct path.
        let size = (2 * ROUND).to_string();
        let settings = [
            ("FI_PROVIDER", "efa"),
            ("FI_MR_CACHE_MONITOR", "disabled"),
            ("FI_EFA_CQ_SIZE", &size),
        ];
        replace_settings("FI_", &settings);
        // SAFETY: the user names a libfabric, whose functions have the types of its headers.
        let load = || unsafe {
            let library = libloading::Library::new(file)?;
            Ok::<_, libloading::Error>(Self {
                version: library.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?(),
                dupinfo: *library.get(b"fi_dupinfo")?,
                getinfo: *library.get(b"fi_getinfo")?,
                fabric: *library.get(b"fi_fabric")?,
                device: OnceCell::new(),
                _library: library,
            })
        };
        const NONE: &str = "there is no libfabric column, because";
        let library = load().map_err(|error| anyhow!("{NONE} it cannot be loaded ({error})"))?;
        let library = Box::leak(Box::new(library));
        ensure!(
            library.version >= OLDEST,
            "{NONE} {} has no direct path: give --libfabric 2.3 or later",
            library.version()
        );
        Ok(library)
    }

    pub fn version(&self) -> String {
        format!("{}.{}", self.version >> 16, self.version & 0xffff)
    }

    /// The description of an endpoint on `device`, with rings as long as the other paths have.
    fn describe(&self, device: &str) -> Result<*mut fi_info> {
        let (mut info, domain) = (null_mut(), CString::new(format!("{device}-rdm"))?);
        // SAFETY: new hints have each of their parts. They are never freed, so may name our strings.
        unsafe {
            let hints = &mut *made("fi_dupinfo", (self.dupinfo)(null()))?;
            (hints.caps, hints.mode) = (FI_MSG | FI_RMA, FI_CONTEXT2 | FI_RX_CQ_DATA);
            *hints.ep_attr = FI_EP_RDM;
            (*hints.fabric_attr).name = c"efa-direct".as_ptr();
            let wanted = &mut *hints.domain_attr;
            (wanted.name, wanted.threading, wanted.mr_mode) =
                (domain.as_ptr(), FI_THREAD_DOMAIN, MR_MODE);
            check(
                "fi_getinfo",
                (self.getinfo)(1 << 16 | 18, null(), null(), 0, hints, &mut info),
            )?;
            ((*(*info).tx_attr).size, (*(*info).rx_attr).size) = (ROUND, ROUND);
        }
        Ok(info)
    }
}

fn check(call: &str, code: c_int) -> Result<()> {
    ensure!(
        code >= 0,
        "{call}: {}",
        std::io::Error::from_raw_os_error(-code)
    );
    Ok(())
}

/// The object that a call makes.
fn make<T>(call: &str, create: impl FnOnce(*mut *mut T) -> c_int) -> Result<*mut T> {
    let mut object = null_mut();
    check(call, create(&mut object)).map(|()| object)
}

pub fn open(library: &'static Library, case: &Case) -> Result<Endpoint> {
    if library.device.get().is_none() {
        let _first = library.device.set(Device::attach(super::sim_config())?);
    }
    let device = library.device.get().context("there is no device")?;
    let (sim, info) = (device.sim().clone(), library.describe(device.name())?);
    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    let (mut address, mut peer, none) = ([0_u8; 32], 0, null_mut());
    // SAFETY: each object is live and has these calls, and the endpoint keeps the memory.
    let (ep, cqs, regions) = unsafe {
        let fabric = make("fi_fabric", |it| {
            (library.fabric)((*info).fabric_attr, it, none)
        })?;
        let domain = make("fi_domain", |it| {
            ((*(*fabric).own).calls)(fabric.cast(), info, it, none)
        })?;
        let (calls, owner) = (&(*(*domain).own.ops).calls, domain.cast());
        let mut table = fi_av_attr {
            kind: FI_AV_TABLE,
            ..Default::default()
        };
        let av = make("fi_av_open", |it| {
            (calls.av_open)(owner, &mut table, it, none)
        })?;
        let ep = make("fi_endpoint", |it| (calls.endpoint)(owner, info, it, none))?;
        let bind = |object: Any, flags| {
            check("fi_ep_bind", ((*(*ep).base).bind)(ep.cast(), object, flags))
        };
        let cq = |format, side| {
            let mut shape = fi_cq_attr {
                size: 2 * ROUND,
                format,
                ..Default::default()
            };
            let cq = make("fi_cq_open", |it| {
                (calls.cq_open)(owner, &mut shape, it, none)
            })?;
            bind(cq.cast(), side).map(|()| cq)
        };
        let cqs = [
            cq(FI_CQ_FORMAT_CONTEXT, FI_TRANSMIT)?,
            cq(FI_CQ_FORMAT_MSG, FI_RECV)?,
        ];
        bind(av.cast(), 0)?;
        check(
            "fi_enable",
            ((*(*ep).base).control)(ep.cast(), FI_ENABLE, none),
        )?;
        check(
            "fi_getname",
            (*(*ep).own.cm).calls[1](ep.cast(), address.as_mut_ptr(), &mut address.len()),
        )?;
        check(
            "fi_av_insert",
            ((*(*av).own).calls)(av.cast(), address.as_ptr(), 1, &mut peer, 0, none),
        )?;
        let register = |memory: &Memory| {
            let (call, start) = ((*(*domain).own.register).calls, memory.as_ptr());
            let region = make("fi_mr_reg", |it| {
                call(owner, start, memory.size(), EVERY_ACCESS, 0, 0, 0, it, none)
            })?;
            anyhow::Ok(&(*region).own)
        };
        (ep, cqs, [register(&local)?, register(&remote)?])
    };
    // `efa_ep_addr` has the QP's number after the GID.
    let qpn = u16::from_ne_bytes([address[16], address[17]]).into();
    let [send_ring, receive_ring, sent, received] = super::rings(&sim, qpn)?;

    let is_rma = case.operation != Operation::Send;
    let table = case.table();
    let buffer = |memory: &Memory, offset, iov_len| libc::iovec {
        iov_base: memory.as_ptr().wrapping_add(offset).cast(),
        iov_len,
    };
    let there = |of: &Operands| fi_rma_iov {
        addr: (remote.address() + of.remote) as u64,
        len: of.len,
        key: regions[1].key,
    };
    let sends = table.iter().map(|of| {
        Request::new(
            buffer(&local, of.local, of.len),
            regions[0],
            peer,
            there(of),
        )
    });
    let receives = table.iter().map(|of| {
        Request::new(
            buffer(&remote, of.remote, SLOT),
            regions[1],
            peer,
            there(of),
        )
    });
    let (sends, receives) = (Requests::new(sends, is_rma), Requests::new(receives, false));
    let poller = |cq, ring, requests: &Requests, id: fn(&Operands) -> u64, words| {
        let (first, ids) = (
            requests.contexts.as_ptr().addr(),
            table.iter().map(id).collect(),
        );
        Box::new(Poller {
            cq,
            ring,
            first,
            ids,
            words,
        })
    };
    let (send_cq, receive_cq) = (
        poller(cqs[0], sent, &sends, |of| of.id, 1),
        poller(cqs[1], received, &receives, |of| of.receive_id, 3),
    );
    let (call, flags): (PostLoop, _) = match (case.operation, case.form) {
        (Operation::Write, _) => (post::<true, 5>, 0),
        (Operation::Read, _) => (post::<true, 2>, 0),
        (_, Form::Inline) => (post::<false, 5>, FI_INJECT),
        _ => (post::<false, 5>, 0),
    };
    let inline = (case.form == Form::Inline).then(|| local.clone());
    Ok(Endpoint {
        post_sends: sends.poster(ep, (call, flags, case.batch), send_ring, inline),
        post_receives: receives.poster(ep, (post::<false, 2>, 0, case.batch), receive_ring, None),
        send_cq,
        receive_cq,
        register: null(),
        simd: None,
        sim,
        local,
        remote,
        _owner: Box::new(()),
    })
}

/// A message, and what it points to.
struct Request {
    message: Message,
    buffer: libc::iovec,
    remote: fi_rma_iov,
}

impl Request {
    fn new(buffer: libc::iovec, region: &RegionFields, addr: u64, remote: fi_rma_iov) -> Self {
        let message = Message {
            msg_iov: null(),
            desc: &region.mem_desc,
            iov_count: 1,
            addr,
            rest: [0; 4],
        };
        Self {
            message,
            buffer,
            remote,
        }
    }
}

/// `fi_context2`, which is libfabric's while its request is outstanding.
type Scratch = [usize; 8];

struct Requests {
    table: Vec<Request>,
    contexts: Vec<Scratch>,
}

type PostLoop =
    unsafe fn(*mut fid_ep, &[*mut Message], usize, u64, *mut Scratch) -> Result<(), isize>;

impl Requests {
    fn new(requests: impl Iterator<Item = Request>, is_rma: bool) -> Self {
        let mut table: Vec<_> = requests.collect();
        for request in &mut table {
            request.message.msg_iov = &request.buffer;
            if is_rma {
                request.message.rest = [(&raw const request.remote).expose_provenance(), 1, 0, 0];
            }
        }
        Self {
            table,
            contexts: vec![Scratch::default(); ROUND],
        }
    }

    fn poster(
        mut self,
        ep: *mut fid_ep,
        (post, flags, batch): (PostLoop, u64, usize),
        ring: HotRing,
        inline: Option<Memory>,
    ) -> Post {
        let messages: Vec<_> = self
            .table
            .iter_mut()
            .map(|it| &raw mut it.message)
            .collect();
        Box::new(move |meter| {
            inline.iter().for_each(cache::warm_memory);
            ring.warm_all();
            cache::warm(&self.contexts);
            cache::warm(&self.table);
            let (messages, batch, contexts) =
                black_box((&messages[..], batch, self.contexts.as_mut_ptr()));
            // SAFETY: the endpoint is live, the messages name its buffers, and the last round is over.
            let posted = meter.measure(|| unsafe { post(ep, messages, batch, flags, contexts) });
            posted.or_else(|code| check("posting", code as c_int))
        })
    }
}

/// Posts a round through entry `CALL` of a table, as `fi_sendmsg` and its like do.
///
/// # Safety
/// The endpoint and the messages are live, and there is an unused context for each request.
#[inline(never)]
unsafe fn post<const RMA: bool, const CALL: usize>(
    ep: *mut fid_ep,
    table: &[*mut Message],
    size: usize,
    flags: u64,
    mut context: *mut Scratch,
) -> Result<(), isize> {
    // SAFETY: the caller promises the same.
    let mut one = |message: *mut Message, more| unsafe {
        (*message).rest[if RMA { 2 } else { 0 }] = context.expose_provenance();
        context = context.add(1);
        let calls = if RMA { (*ep).own.rma } else { (*ep).own.msg };
        match (*calls).calls[CALL](ep, message, flags | FI_COMPLETION | more) {
            0 => Ok(()),
            refusal => Err(refusal),
        }
    };
    each_batch(table, size, |batch| {
        let (&last, others) = batch.split_last().ok_or(0_isize)?;
        others
            .iter()
            .try_for_each(|&message| one(message, FI_MORE))?;
        one(last, 0)
    })
}

/// Fills `out`, and says whether each poll gave a whole batch. Nothing reads the results here.
///
/// # Safety
/// The queue is live, and its entries have `words` words.
#[inline(never)]
unsafe fn read(cq: *mut fid_cq, out: &mut [usize], size: usize, words: usize) -> bool {
    // SAFETY: the queue is live, and there is room for a batch.
    each_poll(out, size * words, |next| unsafe {
        ((*(*cq).own).calls)(cq.cast(), next.cast(), size) == size as isize
    })
}

/// # Safety
/// The queue is live.
#[inline(never)]
unsafe fn read_empty(cq: *mut fid_cq) -> bool {
    let mut entry = [0_usize; 3];
    // SAFETY: the queue is live, and there is room for one entry.
    each_empty_poll(|| unsafe {
        ((*(*cq).own).calls)(cq.cast(), entry.as_mut_ptr().cast(), 1) == -FI_EAGAIN
    })
}

struct Poller {
    cq: *mut fid_cq,
    ring: HotRing,
    /// The address of the first context, and the ids of a lap.
    first: usize,
    ids: Vec<u64>,
    /// An entry has a context, and for a receive flags and a length.
    words: usize,
}

impl Poll for Poller {
    fn take(&mut self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        let mut entries = vec![0; count * self.words];
        self.ring.warm_next(count);
        let (out, batch) = black_box((&mut entries[..], batch));
        // SAFETY: the queue is live, and has this format.
        let whole = meter.measure(|| unsafe { read(self.cq, out, batch, self.words) });
        ensure!(whole, "a poll gave fewer than {batch} completions");
        let delivery = |entry: &[usize]| Delivery {
            id: self.ids[entry[0].wrapping_sub(self.first) / size_of::<Scratch>() % TABLE],
            bytes: entry.get(2).map_or(0, |&len| len as u32),
        };
        Ok(entries.chunks(self.words).map(delivery).collect())
    }

    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()> {
        // SAFETY: the queue is live.
        let is_empty = meter.measure(|| unsafe { read_empty(self.cq) });
        ensure!(is_empty, "there is a completion too many");
        Ok(())
    }
}
