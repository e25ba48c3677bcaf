//! Receive queues: the cyclic ring of one QP, and the linked list that several share.

use super::{Dma, Event, Pd, Report, Striding, XrcSetup};
use crate::Rule;
use crate::wire::wqe::Pointer;
use crate::wire::{SEGMENT, be16};
use std::collections::VecDeque;
use std::fmt;

/// A posted receive, as the device read it.
pub(crate) struct Receive {
    /// The `wqe_counter` of its CQE.
    pub counter: u16,
    pub list: Vec<Pointer>,
    pub pd: Pd,
    pub xrc: Option<XrcSetup>,
    link: u16,
}

impl fmt::Display for Receive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WQE receive {}", self.counter)?;
        self.list.iter().try_for_each(|entry| write!(f, " {entry}"))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Qp(u32),
    Srq(u32),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qp(qpn) => write!(f, "QP {qpn:#x}"),
            Self::Srq(srqn) => write!(f, "SRQ {srqn:#x}"),
        }
    }
}

pub(crate) struct ReceiveSetup {
    pub pd: Pd,
    pub ring: Dma,
    pub stride: usize,
    /// Its first word counts the posts.
    pub record: Dma,
    pub first_count: u16,
    pub xrc: Option<XrcSetup>,
}

impl ReceiveSetup {
    /// The numbers of the objects that must outlive an SRQ.
    pub fn needs(&self) -> impl Iterator<Item = u32> + use<> {
        let xrc = self.xrc.into_iter().flat_map(|xrc| [xrc.domain.0, xrc.cq]);
        xrc.chain([self.pd.0])
    }
}

pub(crate) struct ReceiveQueue {
    pub setup: ReceiveSetup,
    /// An SRQ reports once when it holds fewer WQEs than this.
    pub limit: u32,
    pub striding: Option<Striding>,
    owner: Owner,
    posted: VecDeque<Receive>,
    is_posted: Vec<bool>,
    count: u16,
    /// The next WQE of a linked list.
    head: u16,
    /// Positions in `posted` that the next messages take, in place of the first.
    picks: VecDeque<usize>,
    broken: bool,
}

impl ReceiveQueue {
    pub fn new(owner: Owner, setup: ReceiveSetup) -> Self {
        let is_posted = vec![false; setup.ring.len() / setup.stride];
        let count = setup.first_count;
        Self {
            setup,
            limit: 0,
            striding: None,
            owner,
            posted: VecDeque::new(),
            is_posted,
            count,
            head: 0,
            picks: VecDeque::new(),
            broken: false,
        }
    }

    pub fn reset(&mut self) {
        self.posted.clear();
        self.picks.clear();
        self.is_posted.fill(false);
        (self.count, self.broken) = (0, false);
    }

    pub fn slots(&self) -> usize {
        self.is_posted.len()
    }

    fn slot(&self, counter: u16) -> usize {
        usize::from(counter) & (self.slots() - 1)
    }

    fn read(&self, counter: u16) -> Receive {
        let stride = self.setup.stride;
        let bytes = self
            .setup
            .ring
            .part(self.slot(counter) * stride, stride)
            .to_vec();
        let (link, list) = match self.owner {
            Owner::Qp(_) if self.striding.is_some() => (0, &bytes[SEGMENT..]),
            Owner::Qp(_) => (0, &bytes[..]),
            Owner::Srq(_) => (be16(&bytes, 2), &bytes[SEGMENT..]),
        };
        Receive {
            counter,
            list: Pointer::scatter_list(list).collect(),
            pd: self.setup.pd,
            xrc: self.setup.xrc,
            link,
        }
    }

    /// Reads the WQEs that the record has published since the last look.
    pub fn observe(&mut self, report: &mut Report) {
        let published = self.setup.record.load_word(0) as u16;
        while self.count != published && !self.broken {
            if let Err(detail) = self.fetch(published) {
                report.violation(Rule::ReceiveQueue, format!("{}: {detail}", self.owner));
                self.broken = true;
            }
        }
    }

    fn fetch(&mut self, published: u16) -> Result<(), String> {
        let linked = matches!(self.owner, Owner::Srq(_));
        let outstanding = self.posted.len() + usize::from(published.wrapping_sub(self.count));
        // A list keeps one WQE back as its tail.
        let room = self.slots().saturating_sub(usize::from(linked));
        if outstanding > room {
            return Err(format!(
                "the record says {published}, which makes {outstanding} receives in room for {room}"
            ));
        }
        let receive = self.read(if linked { self.head } else { self.count });
        let slot = self.slot(receive.counter);
        if std::mem::replace(&mut self.is_posted[slot], true) {
            return Err(format!(
                "slot {slot} is posted again before it has completed"
            ));
        }
        if linked {
            self.head = receive.link;
            match self.is_posted.get(usize::from(receive.link)) {
                None => {
                    return Err(format!(
                        "WQE {slot} is posted with link {}, which is out of range",
                        receive.link
                    ));
                }
                Some(true) => {
                    return Err(format!(
                        "WQE {slot} links to {}, which is already posted",
                        receive.link
                    ));
                }
                Some(false) => {}
            }
        }
        self.count = self.count.wrapping_add(1);
        self.posted.push_back(receive);
        Ok(())
    }

    /// Makes the next messages take the WQEs at these positions of today's queue.
    pub fn reorder(&mut self, order: &[usize]) {
        let earlier = |nth: usize| {
            order[..nth]
                .iter()
                .filter(|&&taken| taken < order[nth])
                .count()
        };
        self.picks = (0..order.len())
            .map(|nth| order[nth] - earlier(nth))
            .collect();
    }

    pub fn is_empty(&mut self, report: &mut Report) -> bool {
        self.observe(report);
        self.posted.is_empty()
    }

    pub fn take(&mut self, report: &mut Report) -> Option<Receive> {
        self.observe(report);
        let receive = self
            .posted
            .remove(self.picks.front().copied().unwrap_or(0))?;
        self.picks.pop_front();
        let slot = self.slot(receive.counter);
        self.is_posted[slot] = false;
        let now = self.read(receive.counter);
        if now.link != receive.link {
            report.violation(
                Rule::ReceiveQueue,
                format!(
                    "{}: the link of WQE {slot} changed after it was posted",
                    self.owner
                ),
            );
        } else if now.list != receive.list {
            report.violation(
                Rule::Ownership,
                format!("{}: {receive} changed after it was posted", self.owner),
            );
        }
        if let Owner::Srq(srqn) = self.owner
            && self.posted.len() < self.limit as usize
        {
            self.limit = 0;
            report.event(Event::SrqLimitReached(srqn));
        }
        Some(receive)
    }

    /// Takes the oldest WQE, to flush it.
    pub fn take_oldest(&mut self, report: &mut Report) -> Option<Receive> {
        self.picks.clear();
        self.take(report)
    }
}
