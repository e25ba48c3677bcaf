//! Fitting a test to its device.

use super::manager::is_iwarp;
use super::options::{Connection, Hardware, Measure, Operation, Test};
use anyhow::{Result, ensure};
use ringbell::verbs::{Datapath, Device, Error, RC, efa};

/// The most inline bytes up to `wanted` that a QP can have. Verbs tells that only by refusing.
fn most_inline(device: &Device, wanted: u32) -> Result<u32> {
    let mut cq = device.completion_queue(2)?;
    let mut sizes = [wanted, 128, 96, 64, 48, 32].into_iter();
    let mut is_offered = |bytes| {
        let builder = device.queue_pair::<RC>().send_depth(1).max_inline(bytes);
        builder.create_sender(&mut cq).is_ok()
    };
    Ok((sizes.find(|&bytes| bytes <= wanted && is_offered(bytes))).unwrap_or(0))
}

impl Test {
    fn fit_to_efa(mut self, device: &Device) -> Result<Self> {
        ensure!(
            self.connection == Connection::Srd,
            "{} is an EFA: add -c SRD",
            device.name()
        );
        ensure!(
            self.cq_mod.is_none(),
            "SRD signals every request: leave out -Q"
        );
        ensure!(!self.rdma_cm, "an EFA has no rdma_cm: leave out -R");
        ensure!(
            !self.compare,
            "leave out --compare, and run perftest with -c SRD for libefa's figures"
        );
        let offered = *efa::Device::of(device)?.capabilities();
        let (most, feature) = match self.operation {
            Operation::Send => (offered.max_send, "SEND"),
            Operation::Read => (offered.max_read, "READ over SRD"),
            _ => (
                offered.max_write,
                "WRITE over SRD, or libefa is older than 46",
            ),
        };
        ensure!(most != 0, Error::Unsupported(feature));
        ensure!(
            self.all || self.size.iter().all(|size| *size <= most),
            "on this EFA such a message has at most {most} bytes"
        );
        self.size.retain(|size| *size <= most);
        Ok(self)
    }

    /// Lowers what is only a default, and refuses what the device would not honour.
    pub fn fit(mut self, device: &Device, hardware: &Hardware, usual_inline: bool) -> Result<Self> {
        if device.is_efa() {
            return self.fit_to_efa(device);
        }
        if usual_inline && self.inline_size != 0 && device.datapath() != Datapath::Direct {
            self.inline_size = most_inline(device, self.inline_size)?;
        }
        if is_iwarp(device) {
            ensure!(
                self.connection == Connection::Rc,
                Error::Unsupported("UC or UD, which iWARP lacks")
            );
            ensure!(
                self.verify || (self.command, self.operation) != (Measure::Bw, Operation::Send),
                "iWARP ends a connection whose receiver falls behind: add --verify, which waits for it"
            );
            self.rdma_cm = true;
        }
        if self.rdma_cm {
            ensure!(
                self.connection == Connection::Rc,
                "rdma_cm connects only RC QPs here: leave out -c or -R"
            );
            ensure!(
                !self.compare,
                "only ringbell's QPs are connected through rdma_cm: leave out --compare"
            );
            ensure!(
                hardware.gid_index.is_none(),
                "rdma_cm takes the GID from the route: leave out -x"
            );
        }
        Ok(self)
    }
}
