//! What `--stats` prints. The counts come from ring positions, so no post or poll pays for them.

use ringbell::ibv_compat::attach::{cq, qp, srq};
use std::collections::BTreeMap;
use std::fmt::Write;

use crate::records::{Device, Fate};

#[derive(Clone, Default)]
pub struct Totals {
    sends: u64,
    receives: u64,
    completions: u64,
    /// Completions that libmlx5 read for ringbell.
    lent: u64,
    /// By kind and reason: how many stayed on libmlx5, and the names of the first few.
    left: BTreeMap<(&'static str, String), (usize, Vec<String>)>,
}

impl Totals {
    pub const NONE: Self = Self {
        sends: 0,
        receives: 0,
        completions: 0,
        lent: 0,
        left: BTreeMap::new(),
    };

    fn note(&mut self, kind: &'static str, name: Option<String>, fate: &Fate) {
        let reason = match fate {
            Fate::Ours => return,
            Fate::Undecided => "verbs never posted to it or polled it",
            Fate::Left(reason) => reason,
        };
        let (count, names) = self.left.entry((kind, reason.into())).or_default();
        *count += 1;
        names.extend(name.filter(|_| *count <= 8));
    }

    pub fn note_device(&mut self, name: String, reason: String) {
        self.note("device", Some(name), &Fate::Left(reason));
    }

    pub fn add_qp(&mut self, number: u32, counts: [u64; 2], fate: &Fate) {
        self.add_qp_of("QP", number, counts, fate);
    }

    pub fn add_qp_of(
        &mut self,
        kind: &'static str,
        number: u32,
        [sends, receives]: [u64; 2],
        fate: &Fate,
    ) {
        self.sends += sends;
        self.receives += receives;
        self.note(kind, Some(format!("{number:#x}")), fate);
    }

    pub fn add_cq(&mut self, counts: cq::Counts, fate: &Fate) {
        self.completions += counts.ours;
        self.lent += counts.libmlx5;
        self.note("CQ", None, fate);
    }

    pub fn add_srq(&mut self, receives: u64, fate: &Fate) {
        self.receives += receives;
        self.note("SRQ", None, fate);
    }

    /// Adds all the objects of a context.
    ///
    /// # Safety
    /// The context is open, and the caller holds the lock of the tables.
    pub unsafe fn add_device(&mut self, device: &Device) {
        if device.is_inherited {
            return;
        }
        // SAFETY: a listed object is live unless it is closing, and any thread may read its counts.
        unsafe {
            let mut qps: Vec<_> = device.qps.iter().collect();
            qps.sort_by_key(|&(&qp, _)| (*qp).qp_num);
            for (&qp, record) in qps {
                self.add_qp((*qp).qp_num, qp::counts(qp), &record.fate);
            }
            for (&cq, record) in device.cqs.iter().filter(|it| it.1.closing.is_none()) {
                self.add_cq(cq::counts(cq), &record.outcome());
            }
            for (&srq, record) in device.srqs.iter().filter(|it| it.1.closing.is_none()) {
                self.add_srq(srq::count(srq), &record.fate);
            }
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let Self {
            sends,
            receives,
            completions,
            lent,
            ..
        } = self;
        let mut lines = vec![format!(
            "through ringbell: {sends} sends, {receives} receives, {completions} completions"
        )];
        if [sends, receives, completions] == [&0; 3] {
            lines.push(match self.left.is_empty() {
                true => "nothing was taken over: the program posted no request".into(),
                false => "nothing was taken over:".into(),
            });
        }
        if *lent != 0 {
            lines.push(format!(
                "on libmlx5: {lent} completions that shared a CQ with ringbell's"
            ));
        }
        for ((kind, reason), (count, names)) in &self.left {
            // A device that is left need not be libmlx5's.
            let owner = match *kind {
                "device" => "on its own provider",
                "EFA QP" => "not on ringbell",
                _ => "on libmlx5",
            };
            let plural = if *count == 1 { "" } else { "s" };
            let mut line = format!("{owner}: {count} {kind}{plural}");
            if !names.is_empty() {
                let more = if names.len() < *count { ", ..." } else { "" };
                let _infallible = write!(line, " ({}{more})", names.join(", "));
            }
            lines.push(format!("{line}: {reason}"));
        }
        lines
    }
}
