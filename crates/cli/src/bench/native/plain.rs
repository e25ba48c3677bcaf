//! The `ringbell-plain` path: the same loops on the plain-verbs datapath, over the stock libmlx5.

use super::loops::Regions;
use super::{Lent, Poller, Source, bulk_sender, choose_sender, receiver};
use crate::bench::cache::HotRing;
use crate::bench::case::{Case, Form, Operation, ROUND};
use crate::bench::endpoint::{self, Endpoint};
use crate::bench::meter::Meter;
use crate::bench::owned::rings_of;
use crate::stock::Library;
use anyhow::{Context, Result};
use ringbell::verbs::internal::HasCore;
use ringbell::verbs::{self, Access, Datapath, Device, DeviceOptions, QueuePair, SharedOptions};
use ringbell::{
    Destination, RC, ReceiveQueue, Region, RegionTable, SendQueue, SharedReceiveQueue, Storage,
    Transport, UD,
};
use ringbell_sim::Memory;
use std::any::Any;
use std::ptr::NonNull;

pub fn has_calls_for(case: &Case) -> bool {
    case.qps == 1
}

/// Owns what the loops borrow, and frees it in order.
#[derive(Default)]
struct Owners(Vec<NonNull<dyn Any>>);

impl Owners {
    fn keep<T: Any>(&mut self, owner: T) -> NonNull<T> {
        let kept = NonNull::from(Box::leak(Box::new(owner)));
        self.0.push(kept);
        kept
    }

    fn lend<T: HasCore + Any>(&mut self, owner: T) -> &'static mut T::Core {
        // SAFETY: the endpoint drops its owners last, and only one loop uses the queue.
        unsafe { T::core(self.keep(owner)).as_mut() }
    }
}

impl Drop for Owners {
    fn drop(&mut self) {
        // SAFETY: `keep` leaked each, and the loops are gone.
        (self.0.drain(..)).for_each(|owner| drop(unsafe { Box::from_raw(owner.as_ptr()) }));
    }
}

struct Queues {
    qp: Option<Box<dyn Any>>,
    destination: Option<Destination>,
    own: Option<verbs::ReceiveQueue>,
    shared: Option<verbs::SharedReceiveQueue>,
    /// The provider's: receives, sends, and the completions of sends and of receives.
    rings: [HotRing; 4],
    owners: Owners,
}

impl Queues {
    /// `finish` readies the QP, and gives its own destination if it has one.
    fn new<T: Transport + 'static>(
        (library, device, case): (&Library, &Device, &Case),
        [send_cq, receive_cq]: &mut [verbs::CompletionQueue; 2],
        finish: impl FnOnce(&mut QueuePair<T>) -> Result<Option<Destination>, verbs::Error>,
    ) -> Result<Self> {
        let builder = (device.queue_pair::<T>().receive_cq(receive_cq))
            .send_depth(case.send_depth())
            .receive_depth(ROUND as u32)
            .max_inline(case.max_inline());
        let options = SharedOptions {
            depth: ROUND as u32,
            ..Default::default()
        };
        let shared = (case
            .shared_receives
            .then(|| device.shared_receive_queue(&options)))
        .transpose()?;
        let (mut qp, own) = match &shared {
            Some(shared) => (builder.create_on(shared, send_cq)?, None),
            None => builder.create(send_cq).map(|(qp, own)| (qp, Some(own)))?,
        };
        Ok(Self {
            // SAFETY: the QP is new, and the endpoint keeps it and its queues.
            rings: unsafe { rings_of(library, qp.as_raw()) }?,
            destination: finish(&mut qp)?,
            qp: Some(Box::new(qp)),
            own,
            shared,
            owners: Owners::default(),
        })
    }
}

impl Source for Queues {
    fn senders<T: Transport + 'static>(
        &mut self,
        _: &Case,
    ) -> Result<Vec<Lent<SendQueue<'static, T>>>> {
        let qp = self
            .qp
            .take()
            .and_then(|qp| qp.downcast::<QueuePair<T>>().ok());
        let queue = self.owners.lend(*qp.context("the case has no such QP")?);
        Ok(vec![(queue, self.rings[1].clone())])
    }

    fn receiver(&mut self) -> Result<Lent<ReceiveQueue<'static>>> {
        let own = self.own.take().context("the case has no receive queue")?;
        Ok((self.owners.lend(own), self.rings[0].clone()))
    }

    fn shared(&mut self) -> Result<Lent<SharedReceiveQueue<'static>>> {
        let shared = self
            .shared
            .take()
            .context("the case has no shared receive queue")?;
        Ok((self.owners.lend(shared), self.rings[0].clone()))
    }

    fn destination(&mut self) -> Result<Destination> {
        self.destination.context("the case has no datagrams")
    }
}

pub fn open(library: &Library, case: &Case) -> Result<Endpoint> {
    let nic = ringbell_sim::verbs::Device::attach(endpoint::sim_config())?;
    let sim = nic.sim().clone();
    let device = Device::open_with(&DeviceOptions {
        name: Some(nic.name().into()),
        datapath: Some(Datapath::Verbs),
        ..Default::default()
    })?;
    let cq = || device.completion_queue(case.cq_entries() - 1);
    let (mut cqs, site) = ([cq()?, cq()?], (library, &device, case));
    let mut queues = match case.operation {
        Operation::Datagram => {
            Queues::new::<UD>(site, &mut cqs, |qp| qp.destination(&qp.address()).map(Some))
        }
        _ => Queues::new::<RC>(site, &mut cqs, |qp| {
            qp.connect(&qp.address()).map(|()| None)
        }),
    }?;

    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    let storage = vec![Storage::EMPTY; RegionTable::lines(2)].leak();
    let table = &*Box::leak(Box::new(RegionTable::new(storage)));
    // SAFETY: the endpoint keeps the memory and its registration, and takes no reference to it.
    let mut register = |memory: &Memory| unsafe {
        let registered = device.register_raw(memory.as_ptr(), memory.size(), Access::all())?;
        let keys = *queues.owners.keep(registered).as_ref().registration();
        anyhow::Ok(Region::host(table, keys, memory.as_ptr())?)
    };
    let remote_region: &Region = Box::leak(Box::new(register(&remote)?));
    let regions = Box::leak(Box::new(Regions {
        local: register(&local)?,
        remote: remote_region.remote(),
    }));
    let mut simd = None;
    let post_sends = match case.form {
        Form::Bulk | Form::Pages => bulk_sender(case, &mut queues, regions, &mut simd)?,
        _ => choose_sender(case, &mut queues, regions)?,
    };
    let post_receives = match case.takes_receives() {
        true => receiver(case, &mut queues, remote_region)?,
        false => Box::new(|_: &mut Meter| Ok(())),
    };
    let [send_cq, receive_cq] = cqs;
    let mut poller = |cq, ring: usize, receives| {
        let (cq, ring) = (queues.owners.lend(cq), queues.rings[ring].clone());
        Box::new(Poller { cq, ring, receives })
    };
    Ok(Endpoint {
        send_cq: poller(send_cq, 2, false),
        receive_cq: poller(receive_cq, 3, true),
        register: std::ptr::null(),
        sim,
        local,
        remote,
        post_sends,
        post_receives,
        simd,
        _owner: Box::new((queues, device, nic)),
    })
}
