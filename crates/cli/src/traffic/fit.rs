//! Fitting a side to its device.

use super::options::{Connection, Measure, Operation};
use super::session::Side;
use anyhow::{Result, ensure};
use ringbell::verbs::{Datapath, Device, Error, Path, RC, efa};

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

impl Side<'_> {
    fn fit_to_efa(&mut self) -> Result<()> {
        let (test, tuning) = (&mut self.test, &self.tuning);
        ensure!(
            test.connection == Connection::Srd,
            "{} is an EFA: add -c SRD",
            self.device.name()
        );
        ensure!(
            tuning.cq_mod.unwrap_or(1) == 1,
            "SRD signals every request: leave out -Q"
        );
        ensure!(!test.rdma_cm, "an EFA has no rdma_cm: leave out -R");
        ensure!(!tuning.srq, "an EFA has no SRQ: leave out --use-srq");
        ensure!(
            tuning.path.service_level == 0,
            "ringbell gives an SRD QP no service level: leave out -S"
        );
        ensure!(
            !test.compare,
            "leave out --compare, and run perftest with -c SRD for libefa's figures"
        );
        let offered = *efa::Device::of(self.device)?.capabilities();
        let (most, feature) = match test.operation {
            Operation::Send => (offered.max_send, "SEND"),
            Operation::Read => (offered.max_read, "READ over SRD"),
            _ => (
                offered.max_write,
                "WRITE over SRD, or libefa is older than 46",
            ),
        };
        ensure!(most != 0, Error::Unsupported(feature));
        ensure!(
            test.shorten_to(most),
            "on this EFA such a message has at most {most} bytes"
        );
        Ok(())
    }

    fn fit_to_iwarp(&mut self) -> Result<()> {
        let (test, usual) = (&mut self.test, Path::default());
        ensure!(
            test.connection == Connection::Rc,
            Error::Unsupported("UC or UD, XRC or DC, which iWARP lacks")
        );
        ensure!(
            !test.immediate,
            Error::Unsupported("immediates, which iWARP lacks")
        );
        ensure!(
            !test.bidirectional,
            "on iWARP the client must send first: leave out -b"
        );
        ensure!(
            test.verify || (test.command, test.operation) != (Measure::Bw, Operation::Send),
            "iWARP ends a connection whose receiver falls behind: add --verify, which waits for it"
        );
        test.rdma_cm = true;
        // TCP does the retrying.
        (self.tuning.path.timeout, self.tuning.path.retries) = (usual.timeout, usual.retries);
        Ok(())
    }

    /// Lowers what is only a default, and refuses what the device would not honour.
    pub fn fit(mut self) -> Result<Self> {
        let device = self.device;
        if device.is_efa() {
            return self.fit_to_efa().map(|()| self);
        }
        if device.is_iwarp() {
            self.fit_to_iwarp()?;
        }
        let (test, tuning) = (&self.test, &mut self.tuning);
        let may_be_too_much = !tuning.inline_is_chosen && device.datapath() != Datapath::Direct;
        if may_be_too_much && tuning.inline_size != 0 {
            tuning.inline_size = most_inline(device, tuning.inline_size)?;
        }
        if !device.port().global && !test.rdma_cm {
            // The library would add a routing header to carry them, and perftest does not.
            (tuning.path.traffic_class, tuning.path.hop_limit) = (0, Path::default().hop_limit);
        }
        if test.rdma_cm {
            ensure!(
                test.connection == Connection::Rc,
                "rdma_cm connects only RC QPs here: leave out -c or -R"
            );
            ensure!(
                !test.compare,
                "only ringbell's QPs are connected through rdma_cm: leave out --compare"
            );
        }
        Ok(self)
    }
}
