//! Completion queues, shared receive queues and WQs, from creation to destruction.

use ringbell::ibv_compat::attach::{cq, raw_queues, srq};
use ringbell::ibv_compat::environment::all_single_threaded;
use ringbell::ibv_compat::objects::context;
use ringbell::verbs::sys::*;
use std::ffi::{c_int, c_void};

use crate::efa;
use crate::forward::{hooks, refuse};
use crate::records::{Cq, Fate, Srq};
use crate::watched::{WATCHED, with_device};

/// # Safety
/// The CQ is null or new.
unsafe fn watch_cq(
    cq: *mut ibv_cq,
    single_threaded: bool,
    obstacle: Option<&'static str>,
) -> *mut ibv_cq {
    // SAFETY: the CQ is null or live.
    if let Some(context) = unsafe { cq.as_ref() }.map(|cq| cq.context) {
        // SAFETY: nothing else uses the CQ yet, and only libmlx5's contexts are watched.
        with_device(context, |device| unsafe {
            let record = Cq {
                fate: Fate::Undecided,
                single_threaded: single_threaded || all_single_threaded(),
                obstacle: obstacle.or(cq::obstacle(cq)),
                is_needed: false,
                exposed: false,
                closing: None,
            };
            cq::defer(cq, single_threaded);
            device.cqs.insert(cq, record);
        });
    }
    cq
}

/// # Safety
/// The CQ is null or new.
pub unsafe fn watch_extended_cq(
    cq: *mut ibv_cq_ex,
    request: &ibv_cq_init_attr_ex,
    obstacle: Option<&'static str>,
) -> *mut ibv_cq_ex {
    let single_threaded = cq::is_single_threaded(request);
    // SAFETY: an extended CQ starts with a plain one.
    unsafe { watch_cq(cq.cast(), single_threaded, obstacle) }.cast()
}

/// # Safety
/// The SRQ is null or new.
pub unsafe fn watch_srq(srq: *mut ibv_srq, is_basic: bool) -> *mut ibv_srq {
    // SAFETY: the SRQ is null or live.
    if let Some(context) = unsafe { srq.as_ref() }.map(|srq| srq.context) {
        let record = Srq {
            fate: match is_basic {
                true => Fate::Undecided,
                false => Fate::Left("it is an XRC or tag-matching queue".into()),
            },
            users: Default::default(),
            closing: None,
        };
        with_device(context, |device| device.srqs.insert(srq, record));
    }
    srq
}

/// Destroys a CQ or an SRQ by `$destroy`, and gives the `errno` and any fate that it had. The record
/// stays meanwhile: if the call fails, other threads may be using the queue.
macro_rules! close {
    ($queue:ident in $table:ident, $fate:expr, $destroy:expr) => {{
        let context = (*$queue).context;
        let began = with_device(context, |device| {
            let ticket = device.ticket();
            let record = device.$table.get_mut(&$queue)?;
            record.closing = ticket;
            Some((ticket, record.fate.clone(), $fate(record)))
        });
        let errno = $destroy;
        let gone = began.flatten().and_then(|(ticket, fate, outcome)| {
            with_device(context, |device| {
                if let Some(record) = device
                    .$table
                    .get_mut(&$queue)
                    .filter(|it| it.closing == ticket)
                {
                    record.closing = None;
                    if errno == 0 {
                        device.$table.remove(&$queue);
                    }
                }
            });
            (errno == 0).then_some((fate, outcome))
        });
        (errno, gone)
    }};
}

hooks! {
    c"IBVERBS_1.1" fn ibv_create_cq(context: *mut ibv_context, entries: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq =
        |real| efa::watch_cq(watch_cq(real(), false, None), &Default::default(), Default::default());

    c"MLX5_1.1" fn mlx5dv_create_cq(context: *mut ibv_context, request: *mut ibv_cq_init_attr_ex, mlx5: *mut mlx5dv_cq_init_attr) -> *mut ibv_cq_ex =
        |real| {
            let compression = u64::from(MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE);
            let compressed = mlx5.as_ref().is_some_and(|mlx5| mlx5.comp_mask & compression != 0);
            watch_extended_cq(real(), &*request, compressed.then_some("its entries are compressed"))
        };

    c"IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, entries: c_int) -> c_int =
        |real| cq::resize(cq, real).unwrap_or_else(refuse);

    c"IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int = |real| {
        if efa::is_taken((*cq).context) {
            return efa::destroy_cq(cq, real);
        }
        let (context, counts) = ((*cq).context, cq::counts(cq));
        let (errno, gone) = close!(cq in cqs, Cq::outcome, cq::destroy(cq, real));
        if let Some((fate, outcome)) = gone {
            with_device(context, |device| device.cqs_left -= usize::from(fate.is_left()));
            WATCHED.write().totals.add_cq(counts, &outcome);
        }
        errno
    };

    c"IBVERBS_1.1" fn ibv_create_srq(pd: *mut ibv_pd, request: *mut ibv_srq_init_attr) -> *mut ibv_srq =
        |real| watch_srq(real(), true);

    c"IBVERBS_1.1" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int = |real| {
        let (context, count) = ((*srq).context, srq::count(srq));
        let (errno, gone) = close!(srq in srqs, |_| (), srq::destroy(srq, real));
        if let Some((fate, ())) = gone {
            with_device(context, |device| device.srqs_taken -= usize::from(fate == Fate::Ours));
            WATCHED.write().totals.add_srq(count, &fate);
        }
        errno
    };

    c"MLX5_1.3" fn mlx5dv_create_wq(context: *mut ibv_context, request: *mut ibv_wq_init_attr, mlx5: *mut c_void) -> *mut ibv_wq = |real| {
        let wq = real();
        if !wq.is_null() && context::is_taken(context) {
            raw_queues::note_wq(wq);
        }
        wq
    };

    c"MLX5_1.2" fn mlx5dv_init_obj(objects: *mut mlx5dv_obj, kinds: u64) -> c_int = |real| {
        if kinds & u64::from(MLX5DV_OBJ_CQ) != 0 {
            let cq = (*objects).cq.in_;
            with_device((*cq).context, |device| device.expose_cq(cq));
        }
        real()
    };
}
