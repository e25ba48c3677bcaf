//! What `--stats` prints. The counts come from ring positions, so no post or poll pays for them.

use ringbell::shaped::{cq, qp, srq};
use ringbell::verbs::sys::*;
use std::collections::BTreeMap;
use std::fmt::Write;

use crate::watched::{Cq, Fate, Qp, WATCHED};

#[derive(Clone)]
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

    pub unsafe fn add_qp(&mut self, qp: *mut ibv_qp, record: &Qp) {
        // SAFETY: the QP is live.
        let ([sends, receives], number) = unsafe { (qp::counts(qp), (*qp).qp_num) };
        self.sends += sends;
        self.receives += receives;
        self.note("QP", Some(format!("{number:#x}")), &record.fate);
    }

    pub unsafe fn add_cq(&mut self, cq: *mut ibv_cq, record: &Cq) {
        if record.fate == Fate::Ours {
            // SAFETY: the CQ is live, and attached.
            let counts = unsafe { cq::counts(cq) };
            self.completions += counts.ours;
            self.lent += counts.libmlx5;
        }
        self.note("CQ", None, &record.fate);
    }

    pub unsafe fn add_srq(&mut self, srq: *mut ibv_srq, fate: &Fate) {
        // SAFETY: the SRQ is live.
        self.receives += unsafe { srq::count(srq) };
        self.note("SRQ", None, fate);
    }

    fn lines(&self) -> Vec<String> {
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

/// The report on this process. None if the tables stay locked.
pub fn lines() -> Option<Vec<String>> {
    // The exit may come from a signal handler, in a thread that holds the lock.
    let watched = (0..100).find_map(|_| {
        WATCHED
            .try_lock()
            .inspect_err(|_| std::thread::sleep(std::time::Duration::from_millis(10)))
            .ok()
    })?;
    let mut totals = watched.totals.clone();
    // SAFETY: every listed object is live.
    unsafe {
        (watched.qps.iter()).for_each(|(&qp, record)| totals.add_qp(qp, record));
        (watched.cqs.iter()).for_each(|(&cq, record)| totals.add_cq(cq, record));
        (watched.srqs.iter()).for_each(|(&srq, fate)| totals.add_srq(srq, fate));
    }
    Some(totals.lines())
}
