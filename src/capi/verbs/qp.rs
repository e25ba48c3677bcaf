//! Creating and adopting QPs.

use core::borrow::Borrow;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::connect::cm::{ManagedQp, if_reliable};
use super::connect::{Erase, Kind, read_path, ringbell_path};
use super::device::ringbell_device;
use super::{chosen, free, leak};
use crate::capi::boundary::{Growable, Refusal, known_flags, non_null, read_options, set_up};
use crate::capi::cq::ringbell_cq;
use crate::capi::result::ringbell_result::{self, *};
use crate::capi::rq::{Maker, Queue, ringbell_rq};
use crate::capi::sq::*;
use crate::ext::dc::DC;
use crate::ext::ethernet::Ethernet;
use crate::ext::xrc::XRC;
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::{RC, UC, UD};
use crate::verbs::adopt::only_sends;
use crate::verbs::connector::Site;
use crate::verbs::cores::HasCore;
use crate::verbs::{
    Adoption, CompletionQueue, CqHandle, Device, QueuePair, QueuePairBuilder, ReceiveQueue,
    SharedReceiveQueue, SrqHandle, ThreadDomain, sys,
};

/// A flag of a new QP: it takes no doorbell register of its own, and does without BlueFlame.
pub const RINGBELL_QP_NO_BLUEFLAME: u32 = 1;
/// A flag of a new QP: the NIC never puts a small received message inside its CQE. That is the
/// default once the device has writable device memory, which the NIC writes sooner than a poll can.
pub const RINGBELL_QP_NO_SCATTER_TO_CQE: u32 = 2;
/// A flag of a new QP: the NIC may do so even then, and a poll copies the message to its buffer.
pub const RINGBELL_QP_SCATTER_TO_CQE: u32 = 4;
/// A flag of an adopted QP: nothing else rings its register, so lone requests go by BlueFlame.
pub const RINGBELL_QP_OWN_REGISTER: u32 = 8;
/// A flag of an adopted QP: it was created with `MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE`.
pub const RINGBELL_QP_RESULTS_IN_CQE: u32 = 16;

/// One BlueFlame register for many QPs. It and their send queues belong to one thread at a time.
pub struct ringbell_thread_domain(ThreadDomain);

/// A QP, with its send queue and perhaps a receive queue. Its calls count as uses of the first.
pub struct ringbell_qp {
    pub(super) sq: NonNull<ringbell_sq>,
    pub(super) rq: Option<(NonNull<ringbell_rq>, NonNull<ReceiveQueue>)>,
    pub(super) kind: Kind,
    /// The same QP, if rdma_cm can connect it.
    pub(super) managed: Option<NonNull<dyn ManagedQp>>,
}

impl ringbell_qp {
    fn owning<T: Erase, D: Borrow<Doorbell> + 'static>(
        (qp, receives): (QueuePair<T, D>, Option<ReceiveQueue>),
    ) -> *mut Self {
        let qp = leak(qp);
        let rq = receives.map(leak).map(|owner| {
            let (queue, made_by) = (Queue::Own(HasCore::core(owner)), Maker::Qp);
            (leak(ringbell_rq::new(queue, made_by)), owner)
        });
        // SAFETY: the QP stays on the heap until this drops, and only the handle posts to it.
        let sq = leak(unsafe { ringbell_sq::new(HasCore::core(qp), T::NUMBER) });
        let (kind, managed) = (T::erase(qp), if_reliable(qp));
        leak(Self {
            sq,
            rq,
            kind,
            managed,
        })
        .as_ptr()
    }
}

impl Drop for ringbell_qp {
    fn drop(&mut self) {
        // SAFETY: `owning` leaked each of these, and their handles end with this one.
        unsafe {
            free(self.sq.as_ptr());
            free(self.kind.any().as_ptr());
            if let Some((handle, owner)) = self.rq {
                free(handle.as_ptr());
                free(owner.as_ptr());
            }
        }
    }
}

/// The settings of a new QP. Null, or 0 in a field, gives the default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_qp_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// Where receives complete, if not with the sends.
    pub receive_cq: *mut ringbell_cq,
    /// A shared receive queue, in place of one of the QP's own. Not for UC.
    pub srq: *const ringbell_rq,
    /// A register to share, in place of one of the QP's own.
    pub thread_domain: *const ringbell_thread_domain,
    /// `RINGBELL_RC`, which is the default, or another transport.
    pub transport: u32,
    /// The most send requests outstanding at once, 128 by default.
    pub send_depth: u32,
    /// The most receives outstanding at once, 128 by default.
    pub receive_depth: u32,
    /// The most slices in one send request, 1 by default.
    pub send_slices: u32,
    /// The most slices in one receive, 1 by default.
    pub receive_slices: u32,
    /// The inline bytes that one request must be able to carry, 64 by default.
    pub max_inline: u32,
    /// For UD, the key that datagrams to the QP must carry: below 2^31, 0x11111111 by default.
    pub queue_key: u32,
    /// The `RINGBELL_QP_` flags of a new QP.
    pub flags: u32,
    /// For DC, the service level, timeout and retries of all its requests.
    pub path: *const ringbell_path,
    /// The most payload bytes in a packet: a power of two from 256 to the port's MTU, the default.
    pub mtu: u32,
    /// How many READs and atomics it answers at once, or on DC has in flight: a power of two, and by
    /// default all that the device allows.
    pub max_reads: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_qp_options {
    const FIRST_SIZE: usize = 64;
}

/// What an adopted QP was created with, and who else rings its register. Null is all zeros.
///
/// With no `doorbell` and no `RINGBELL_QP_OWN_REGISTER` it is rung by 8-byte stores. Other adopted
/// QPs may then share the register, but no QP that libmlx5 posts to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_adoption {
    /// `sizeof` this struct.
    pub size: usize,
    /// Its receive completion queue, if that is another one.
    pub receive_cq: *mut ringbell_cq,
    /// Its shared receive queue, if it has one.
    pub srq: *const ringbell_rq,
    /// The doorbell of its thread domain's register, which must outlive it.
    pub doorbell: *const ringbell_doorbell,
    /// The `RINGBELL_QP_` flags of an adopted QP.
    pub flags: u32,
    /// 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_adoption {
    const FIRST_SIZE: usize = 40;
}

/// The queues that a QP uses.
struct Queues<'q> {
    cq: &'q mut CompletionQueue,
    receive_cq: Option<&'q mut CompletionQueue>,
    shared: Option<&'q SharedReceiveQueue>,
}

impl Queues<'_> {
    /// # Safety
    /// Each is null or a live handle.
    unsafe fn new(
        cq: *mut ringbell_cq,
        receive_cq: *mut ringbell_cq,
        srq: *const ringbell_rq,
    ) -> Result<Self, Refusal> {
        // SAFETY: each handle is null or live. One queue is not borrowed twice.
        unsafe {
            let other = NonNull::new(receive_cq).filter(|other| other.as_ptr() != cq);
            let other = other.map(|mut other| other.as_mut());
            Ok(Self {
                cq: non_null(cq.as_mut())?.made()?,
                receive_cq: other.map(ringbell_cq::made).transpose()?,
                shared: srq.as_ref().map(ringbell_rq::made).transpose()?,
            })
        }
    }
}

/// Where a new QP completes, and takes its receives from.
pub(super) struct Sites<'q> {
    pub cq: Site<'q>,
    pub receive_cq: Option<Site<'q>>,
    pub shared: Option<SrqHandle>,
}

pub(super) fn exclusive(both: bool, text: &str) -> Result<(), Refusal> {
    if both {
        return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &text));
    }
    Ok(())
}

/// Reserves a BlueFlame register for several QPs to share. A device gives only its first QPs one
/// each. On a machine without BlueFlame the domain's QPs get what others do.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_thread_domain_create(
    device: Option<&ringbell_device>,
    domain: Option<&mut MaybeUninit<*mut ringbell_thread_domain>>,
) -> ringbell_result {
    set_up(|| {
        let (device, domain) = (&non_null(device)?.0, non_null(domain)?);
        let made = device.thread_domain()?;
        // SAFETY: this promises nothing. In C, threads may take turns at a domain.
        unsafe { made.set_one_thread(false) };
        domain.write(leak(ringbell_thread_domain(made)).as_ptr());
        Ok(())
    })
}

/// As `ringbell_doorbell_set_one_thread`, for the domain's QPs and those to come. At first it is not
/// set.
///
/// # Safety
/// While it is set only the calling thread uses the domain and its QPs' send queues, even after the
/// domain is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_thread_domain_set_one_thread(
    domain: Option<&ringbell_thread_domain>,
    one_thread: bool,
) -> ringbell_result {
    // SAFETY: the caller keeps other threads from the domain.
    set_up(|| Ok(non_null(domain).map(|domain| unsafe { domain.0.set_one_thread(one_thread) })?))
}

/// Ends the handle. Its QPs keep the register. Null is ignored.
///
/// # Safety
/// `domain` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_thread_domain_destroy(domain: *mut ringbell_thread_domain) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(domain) }
}

fn build<'q, T: Erase, D: Borrow<Doorbell> + 'static>(
    mut builder: QueuePairBuilder<'q, T, D>,
    options: &ringbell_qp_options,
    queues: &'q mut Sites<'_>,
) -> Result<*mut ringbell_qp, Refusal> {
    type Setter<'q, T, D> = fn(QueuePairBuilder<'q, T, D>, u32) -> QueuePairBuilder<'q, T, D>;
    let settings: [(u32, Setter<'q, T, D>); 7] = [
        (options.send_depth, QueuePairBuilder::send_depth),
        (options.receive_depth, QueuePairBuilder::receive_depth),
        (options.send_slices, QueuePairBuilder::send_slices),
        (options.receive_slices, QueuePairBuilder::receive_slices),
        (options.max_inline, QueuePairBuilder::max_inline),
        (options.mtu, QueuePairBuilder::mtu),
        (options.max_reads, QueuePairBuilder::max_reads),
    ];
    for (value, set) in settings {
        if let Some(value) = chosen(value) {
            builder = set(builder, value);
        }
    }
    if options.flags & SCATTER_FLAGS != 0 {
        builder = builder.scatter_to_cqe(options.flags & RINGBELL_QP_SCATTER_TO_CQE != 0);
    }
    if let Some(cq) = &mut queues.receive_cq {
        builder = builder.receive_cq(cq);
    }
    let cq = &mut queues.cq;
    Ok(ringbell_qp::owning(match &queues.shared {
        Some(shared) => (builder.create_on(shared, cq)?, None),
        None if only_sends::<T>() => (builder.create_sender(cq)?, None),
        None => (builder.create(cq)).map(|(qp, receives)| (qp, Some(receives)))?,
    }))
}

const SCATTER_FLAGS: u32 = RINGBELL_QP_NO_SCATTER_TO_CQE | RINGBELL_QP_SCATTER_TO_CQE;

fn create<'q, T: Erase>(
    builder: QueuePairBuilder<'q, T>,
    options: &ringbell_qp_options,
    domain: Option<&'q ringbell_thread_domain>,
    queues: &'q mut Sites<'_>,
) -> Result<*mut ringbell_qp, Refusal> {
    let blueflame = options.flags & RINGBELL_QP_NO_BLUEFLAME == 0;
    exclusive(
        domain.is_some() && !blueflame,
        "a QP in a thread domain cannot have RINGBELL_QP_NO_BLUEFLAME",
    )?;
    match domain {
        Some(domain) => build(builder.thread_domain(&domain.0), options, queues),
        None => build(builder.blueflame(blueflame), options, queues),
    }
}

/// Creates a QP whose sends complete on `cq`. Receives can be posted at once, and so can a datagram
/// QP's sends. Any other must first be connected.
///
/// # Safety
/// `options` and its `path` are each null, or as long as their `size` says. No other thread is
/// using the queues that the call names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_create(
    device: Option<&ringbell_device>,
    cq: *mut ringbell_cq,
    options: *const ringbell_qp_options,
    qp: Option<&mut MaybeUninit<*mut ringbell_qp>>,
) -> ringbell_result {
    set_up(|| {
        let (device, qp) = (&non_null(device)?.0, non_null(qp)?);
        // SAFETY: `options` is null or as long as its `size` says, and each handle is null or live.
        unsafe {
            let options = read_options(options)?;
            let queues = Queues::new(cq, options.receive_cq, options.srq)?;
            let mut sites = Sites {
                cq: queues.cq.site(),
                receive_cq: queues.receive_cq.map(CqHandle::site),
                shared: queues.shared.map(SharedReceiveQueue::handle),
            };
            qp.write(create_any(device, options, &mut sites)?);
        }
        Ok(())
    })
}

/// # Safety
/// The `thread_domain` and the `path` of `options` are each null or live.
pub(super) unsafe fn create_any(
    device: &Device,
    options: ringbell_qp_options,
    queues: &mut Sites<'_>,
) -> Result<*mut ringbell_qp, Refusal> {
    // SAFETY: the handle is null or live.
    let domain = unsafe { options.thread_domain.as_ref() };
    let _ = known_flags(options.flags, RINGBELL_QP_NO_BLUEFLAME | SCATTER_FLAGS)?;
    exclusive(
        options.flags & SCATTER_FLAGS == SCATTER_FLAGS,
        "scatter-to-CQE cannot be both on and off",
    )?;
    exclusive(
        !options.path.is_null() && options.transport != RINGBELL_DC,
        "only a DC QP is created with a path: give it to ringbell_qp_connect or _destination",
    )?;
    // SAFETY: `path` is null or as long as its `size` says.
    let (key, path) = (chosen(options.queue_key), unsafe {
        read_path(options.path)
    }?);
    match (options.transport, key) {
        (0 | RINGBELL_RC, None) => create(device.queue_pair::<RC>(), &options, domain, queues),
        (RINGBELL_UC, None) => create(device.queue_pair::<UC>(), &options, domain, queues),
        (RINGBELL_UD, None) => create(device.queue_pair::<UD>(), &options, domain, queues),
        (RINGBELL_XRC, None) => create(device.queue_pair::<XRC>(), &options, domain, queues),
        (RINGBELL_DC, None) => create(
            device.queue_pair::<DC>().path(&path),
            &options,
            domain,
            queues,
        ),
        (RINGBELL_ETHERNET, None) => {
            create(device.queue_pair::<Ethernet>(), &options, domain, queues)
        }
        (RINGBELL_UD, Some(key)) => {
            create(device.queue_pair().queue_key(key), &options, domain, queues)
        }
        _ => Err(Refusal::new(
            RINGBELL_BAD_ARGUMENT,
            &"the transport is unknown, or is not UD and has a queue_key",
        )),
    }
}

/// # Safety
/// As for [`ringbell_qp_adopt`].
unsafe fn adopt<T: Erase>(
    device: &Device,
    qp: *mut sys::ibv_qp,
    asked: &ringbell_adoption,
    queues: Queues<'_>,
) -> Result<*mut ringbell_qp, Refusal> {
    let own = asked.flags & RINGBELL_QP_OWN_REGISTER != 0;
    let adoption = Adoption {
        receive_cq: queues.receive_cq,
        shared: queues.shared,
        results_in_cqe: asked.flags & RINGBELL_QP_RESULTS_IN_CQE != 0,
        ..Default::default()
    };
    // SAFETY: the caller vouches for the QP, and says who else rings its register.
    unsafe {
        if let Some(shared) = asked.doorbell.as_ref() {
            exclusive(own, "a QP that shares a doorbell does not own its register")?;
            let doorbell = |_, _| Ok(&shared.0);
            let adopted = device.adopt_queue_pair::<T, _>(qp, queues.cq, adoption, doorbell)?;
            return Ok(ringbell_qp::owning(adopted));
        }
        let doorbell = |register, half_bytes| match own {
            true => Doorbell::blueflame(register, half_bytes),
            false => Doorbell::plain(register),
        };
        let adopted = device.adopt_queue_pair::<T, _>(qp, queues.cq, adoption, doorbell)?;
        Ok(ringbell_qp::owning(adopted))
    }
}

/// Takes over posting to a new RC, UC or UD QP that was made elsewhere. Nothing else may post to it
/// or reset it. Destroy the result and reap its completion queues before `ibv_destroy_qp`.
///
/// A QP that has not reached RTS refuses requests until it is connected or refreshed. One made with
/// `sq_sig_all` reports every request.
///
/// # Safety
/// `theirs` stays until it has been reaped, and nothing else posts to it or resets it. `adoption`
/// is null, or is true and as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_adopt(
    device: Option<&ringbell_device>,
    theirs: *mut sys::ibv_qp,
    cq: *mut ringbell_cq,
    adoption: *const ringbell_adoption,
    qp: Option<&mut MaybeUninit<*mut ringbell_qp>>,
) -> ringbell_result {
    // SAFETY: the caller vouches for the QP, the description and every handle.
    set_up(|| unsafe {
        let (device, qp, asked) = (&non_null(device)?.0, non_null(qp)?, read_options(adoption)?);
        let known = RINGBELL_QP_OWN_REGISTER | RINGBELL_QP_RESULTS_IN_CQE;
        let _ = (
            known_flags(asked.flags, known)?,
            known_flags(asked.reserved, 0)?,
        );
        let queues = Queues::new(cq, asked.receive_cq, asked.srq)?;
        qp.write(match non_null(theirs.as_ref())?.qp_type {
            sys::IBV_QPT_RC => adopt::<RC>(device, theirs, &asked, queues),
            sys::IBV_QPT_UC => adopt::<UC>(device, theirs, &asked, queues),
            sys::IBV_QPT_UD => adopt::<UD>(device, theirs, &asked, queues),
            _ => Err(Refusal::new(
                RINGBELL_WRONG_TRANSPORT,
                &"this call adopts only RC, UC and UD QPs",
            )),
        }?);
        Ok(())
    })
}

/// Resets a QP, which stops its work at once, and ends its handles: drain it first to let that
/// finish. `ringbell_cq_reap` then frees it. An adopted verbs object stays. Null is ignored.
///
/// # Safety
/// Neither `qp` nor its send and receive queues are used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_destroy(qp: *mut ringbell_qp) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(qp) }
}

/// A QP's send queue, or null for a null QP.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_qp_sq(qp: Option<&ringbell_qp>) -> *mut ringbell_sq {
    qp.map_or(core::ptr::null_mut(), |qp| qp.sq.as_ptr())
}

/// A QP's own receive queue, or null if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_qp_rq(qp: Option<&ringbell_qp>) -> *mut ringbell_rq {
    (qp.and_then(|qp| qp.rq)).map_or(core::ptr::null_mut(), |(handle, _)| handle.as_ptr())
}
