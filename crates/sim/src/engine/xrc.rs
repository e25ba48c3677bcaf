//! XRC: each request names the SRQ that serves it, and that SRQ has the memory and the CQ.

use super::packet::Request;
use super::{Engine, Pd, Qp, Shared};
use crate::wire::Status;
use crate::wire::wqe::Rejection;
use crate::{Error, Rule, Transport};

/// What an XRC SRQ has that a plain one takes from its QPs.
#[derive(Clone, Copy)]
pub(crate) struct XrcSetup {
    /// An XRC domain is a protection domain that holds only targets.
    pub domain: Pd,
    pub cq: u32,
    pub user_index: u32,
}

/// Where a responder finds the receives and the memory for one request.
#[derive(Clone, Copy)]
pub(super) struct Resources {
    pub srq: Option<u32>,
    pub pd: Pd,
}

impl Qp {
    pub(super) fn resources_for(
        &self,
        request: &Request,
        shared: &Shared,
    ) -> Result<Resources, Rejection> {
        if self.setup.transport != Transport::XrcTarget {
            return Ok(Resources {
                srq: self.setup.srq,
                pd: self.setup.pd,
            });
        }
        let srqn = request.srqn;
        let setup = (shared.srqs.get(&srqn).map(|srq| &srq.setup))
            .filter(|setup| setup.xrc.is_some_and(|xrc| xrc.domain == self.setup.pd))
            .ok_or_else(|| {
                let detail = format!("the XRC domain has no SRQ {srqn:#x} in this process");
                Rejection::new(Rule::Protection, Status::REM_INV_REQ_ERR, detail)
            })?;
        Ok(Resources {
            srq: Some(srqn),
            pd: setup.pd,
        })
    }
}

pub(crate) struct XrcDomain {
    /// The file system and inode of the file that it was opened on.
    file: Option<(u64, u64)>,
    openings: u32,
}

impl Engine {
    pub fn xrc_domain_on(&self, device: u8, file: (u64, u64)) -> Option<Pd> {
        let mut on_file = (self.xrc_domains.iter()).filter(|(_, domain)| domain.file == Some(file));
        let found = on_file.find(|(pd, _)| self.shared.pds.get(pd) == Some(&device));
        found.map(|(pd, _)| *pd)
    }

    /// Opens the domain of `file` again, or else a new one.
    pub fn open_xrc_domain(&mut self, device: u8, file: Option<(u64, u64)>) -> Pd {
        let existing = file.and_then(|file| self.xrc_domain_on(device, file));
        let pd = existing.unwrap_or_else(|| self.alloc_pd(device));
        let unopened = XrcDomain { file, openings: 0 };
        self.xrc_domains.entry(pd).or_insert(unopened).openings += 1;
        pd
    }

    pub fn close_xrc_domain(&mut self, pd: Pd) -> crate::error::Result<()> {
        if let Some(domain) = (self.xrc_domains.get_mut(&pd)).filter(|domain| domain.openings > 1) {
            domain.openings -= 1;
            return Ok(());
        }
        if self.dealloc_pd(pd).is_err() {
            return Err(Error::busy("the XRC domain still has QPs or SRQs"));
        }
        self.xrc_domains.remove(&pd);
        Ok(())
    }
}
