//! The kernel's commands, one module for each kind of object.

pub(super) mod address;
pub(super) mod capabilities;
pub(super) mod cq;
pub(super) mod device;
pub(super) mod doorbells;
pub(super) mod efa;
pub(super) mod ethernet;
pub(super) mod memory;
pub(super) mod modify_qp;
pub(super) mod qp;
pub(super) mod srq;
pub(super) mod window;
pub(super) mod xrc;

use super::context::Context;
use super::event_file::EventFile;
use super::host::Channels;
use crate::Pd;
use crate::config::Limits;
use crate::direct::Arena;
use crate::engine::Engine;
use crate::engine::report::Subject;
use crate::error::{Error, Result};
use crate::wire::address::Port;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Where the events of a queue go.
#[derive(Clone)]
pub(super) struct Subscription {
    subject: Subject,
    user_handle: u64,
    asynchronous: Option<Arc<EventFile>>,
    channel: Option<Arc<EventFile>>,
}

/// How many events of a destroyed queue the program has read.
#[derive(Default)]
pub(super) struct EventsRead {
    completion: u32,
    asynchronous: u32,
}

/// What a handle stands for.
pub(super) enum Object {
    Qp(Box<qp::Record>, Subscription),
    Srq(u32, Subscription),
    /// On an EFA, with its memory.
    Cq(u32, Subscription, Option<efa::Pages>),
    EfaQp(Box<efa::Qp>, Subscription),
    EfaAh(u16),
    Mr(memory::Registration),
    /// Its first key.
    Window(u32),
    XrcDomain(Pd),
    Ah(Pd),
    Pd(Pd),
    Uar,
    /// An indirection table, and the QP in front of one. Each holds its one work queue.
    Table(u32),
    Front(u32),
    Flow(u32),
}

impl Object {
    fn teardown_order(&self) -> u8 {
        match self {
            Self::Qp(..) | Self::EfaQp(..) => 0,
            Self::Srq(..) | Self::Window(_) => 1,
            Self::Pd(_) => 3,
            _ => 2,
        }
    }
}

/// All that a command works on.
pub(super) struct Command<'a> {
    pub context: &'a mut Context,
    pub engine: &'a mut Engine,
    pub arena: &'a Arena,
    pub channels: &'a mut Channels,
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::new(libc::EOPNOTSUPP, format!("the sim has no {what}"))
}

macro_rules! lookup {
    ($($name:ident: $kind:literal, $pattern:pat => $value:expr, $type:ty;)*) => {$(
        fn $name(&mut self, handle: u32) -> Result<$type> {
            match self.context.objects.get_mut(&handle) {
                Some($pattern) => Ok($value),
                _ => Err(Error::invalid(format!("handle {handle} is not {} of this context", $kind))),
            }
        }
    )*};
}

impl Command<'_> {
    lookup! {
        pd: "a protection domain", Object::Pd(pd) => *pd, Pd;
        mr: "a memory region", Object::Mr(registration) => registration, &mut memory::Registration;
        window: "a memory window", Object::Window(_) => (), ();
        xrc_domain: "an XRC domain", Object::XrcDomain(domain) => *domain, Pd;
        ah: "an address handle", Object::Ah(_) => (), ();
        uar: "a doorbell page", Object::Uar => (), ();
        table: "an indirection table", Object::Table(wqn) => *wqn, u32;
        flow: "a flow", Object::Flow(_) => (), ();
        cq: "a CQ", Object::Cq(cqn, ..) => *cqn, u32;
        efa_qp: "a QP", Object::EfaQp(qp, _) => qp, &mut efa::Qp;
        efa_ah: "an address handle", Object::EfaAh(_) => (), ();
        srq: "an SRQ", Object::Srq(srqn, _) => *srqn, u32;
        qp: "a QP", Object::Qp(record, _) => record, &mut qp::Record;
    }

    fn port(&self) -> Port {
        self.engine.shared.port(self.context.node.device)
    }

    fn limits(&self) -> Limits {
        let profile = self.engine.shared.config.profile;
        profile.limits(self.context.node.device)
    }

    fn add(&mut self, object: Object) -> u32 {
        let context = &mut *self.context;
        context.last_handle = context.last_handle.wrapping_add(1);
        while context.objects.contains_key(&context.last_handle) {
            context.last_handle = context.last_handle.wrapping_add(1);
        }
        context.objects.insert(context.last_handle, object);
        context.last_handle
    }

    fn subscribe(
        &mut self,
        subject: Subject,
        user_handle: u64,
        channel: Option<Arc<EventFile>>,
    ) -> Subscription {
        let subscription = Subscription {
            subject,
            user_handle,
            asynchronous: self.context.events.clone(),
            channel,
        };
        let to = subscription.clone();
        let listener = move |event| {
            to.asynchronous
                .iter()
                .chain(&to.channel)
                .for_each(|file| file.post(user_handle, event))
        };
        self.engine
            .shared
            .report
            .listeners
            .insert((subject, self.context.fd), Box::new(listener));
        subscription
    }

    /// Destroys every object of the context, users before what they use.
    pub fn destroy_all(&mut self) {
        let mut handles: Vec<_> = (self.context.objects.iter())
            .map(|(handle, object)| (object.teardown_order(), *handle))
            .collect();
        handles.sort_unstable();
        for (_, handle) in handles {
            let _ = self.destroy(handle);
        }
    }

    /// Destroys an object, unless another one still uses it.
    pub fn destroy(&mut self, handle: u32) -> Result<EventsRead> {
        let (engine, context) = (&mut *self.engine, &mut *self.context);
        match context.objects.get(&handle) {
            Some(Object::Qp(record, _)) => engine.destroy_qp(record.qpn)?,
            Some(Object::Srq(srqn, _)) => engine.destroy_srq(*srqn)?,
            Some(Object::Cq(cqn, _, pages)) => {
                engine.destroy_cq(*cqn)?;
                pages
                    .iter()
                    .for_each(|pages| pages.release(context.pages.as_ref()));
            }
            Some(Object::EfaQp(qp, _)) => {
                engine.destroy_qp(qp.qpn)?;
                qp.pages.release(context.pages.as_ref());
            }
            Some(Object::EfaAh(number)) => engine.destroy_ah(*number)?,
            Some(Object::Mr(registration)) => {
                engine.shared.regions.remove(registration.key)?;
                context
                    .node
                    .memlock
                    .used
                    .fetch_sub(registration.pinned, Ordering::Relaxed);
            }
            Some(Object::Window(key)) => engine.shared.regions.remove_window(*key),
            Some(Object::XrcDomain(domain)) => engine.close_xrc_domain(*domain)?,
            Some(Object::Pd(pd)) => engine.dealloc_pd(*pd)?,
            Some(Object::Ah(pd)) => engine.users.remove(pd.0),
            Some(Object::Uar) => {
                engine
                    .shared
                    .adapter(context.node.device)
                    .doorbell_pages_used -= 1
            }
            Some(Object::Flow(number)) => engine.remove_flow(*number),
            Some(Object::Table(_) | Object::Front(_)) | None => {}
        }
        let Some(
            Object::Qp(_, events)
            | Object::EfaQp(_, events)
            | Object::Srq(_, events)
            | Object::Cq(_, events, _),
        ) = context.objects.remove(&handle)
        else {
            return Ok(EventsRead::default());
        };
        engine
            .shared
            .report
            .listeners
            .remove(&(events.subject, context.fd));
        let read =
            |file: Option<Arc<EventFile>>| file.map_or(0, |file| file.forget(events.user_handle));
        Ok(EventsRead {
            completion: read(events.channel),
            asynchronous: read(events.asynchronous),
        })
    }
}
