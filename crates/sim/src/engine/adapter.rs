//! What changes about one device while it runs: its link, its GID table and its health.

use super::{Engine, Event, Shared};
use crate::QpState;
use crate::wire::address::{GidEntry, GidTable, Port};

/// Shows a GID table to programs.
pub(crate) type GidPublisher = Box<dyn Fn(&GidTable) + Send>;

/// Shows programs whether a link is up.
pub(crate) type LinkPublisher = Box<dyn Fn(bool) + Send>;

pub(crate) struct Adapter {
    /// The link is down until this time.
    cut_until: Option<u64>,
    pub publish_link: Option<LinkPublisher>,
    pub gids: GidTable,
    gids_moved: bool,
    pub publish_gids: Option<GidPublisher>,
    /// A context is dead if it was opened before the last of these.
    pub resets: u32,
    pub doorbell_pages_used: u32,
}

impl Adapter {
    pub fn new(port: Port) -> Self {
        Self {
            cut_until: None,
            publish_link: None,
            gids: port.gids(false),
            gids_moved: false,
            publish_gids: None,
            resets: 0,
            doorbell_pages_used: 0,
        }
    }
}

impl Shared {
    pub fn adapter(&mut self, device: u8) -> &mut Adapter {
        &mut self.adapters[usize::from(device)]
    }

    pub fn gid(&self, device: u8, index: u8) -> Option<GidEntry> {
        *self.adapters[usize::from(device)]
            .gids
            .get(usize::from(index))?
    }

    pub fn link_is_up(&self, device: u8) -> bool {
        self.adapters[usize::from(device)].cut_until.is_none()
    }

    pub fn cut_link(&mut self, device: u8, nanoseconds: u64) {
        let until = self.clock.now().saturating_add(nanoseconds);
        if self.adapter(device).cut_until.replace(until).is_none() {
            (self.adapter(device).publish_link.iter()).for_each(|publish| publish(false));
            self.report.event(Event::PortDown(device));
        }
    }

    pub fn mend_link(&mut self, device: u8) {
        if self.adapter(device).cut_until.take().is_some() {
            (self.adapter(device).publish_link.iter()).for_each(|publish| publish(true));
            self.report.event(Event::PortUp(device));
        }
    }

    pub(super) fn end_outages(&mut self) {
        for device in 0..self.config.profile.devices {
            let until = self.adapter(device).cut_until;
            if until.is_some_and(|until| until <= self.clock.now()) {
                self.mend_link(device);
            }
        }
    }

    /// Switches between the two layouts of a port's table.
    pub fn move_gids(&mut self, device: u8) {
        let port = self.port(device);
        let adapter = self.adapter(device);
        adapter.gids_moved ^= true;
        adapter.gids = port.gids(adapter.gids_moved);
        if let Some(publish) = &adapter.publish_gids {
            publish(&adapter.gids);
        }
        self.report.event(Event::GidChange(device));
    }
}

impl Engine {
    /// The device forgets its queues and windows, and completes nothing that they held.
    pub fn reset_device(&mut self, device: u8) {
        self.forget_efa_work(device);
        let shared = &mut self.shared;
        for qp in self.qps.values_mut().filter(|qp| qp.port.device == device) {
            qp.enter(QpState::Reset, shared);
            qp.connections.clear();
        }
        let pds = &shared.pds;
        (shared.regions).unbind_windows(|pd| pds.get(&pd) == Some(&device));
        shared.adapter(device).resets += 1;
        shared.report.event(Event::DeviceFatal(device));
    }
}
