//! The hand-over of a new QP to a running poller.

#[path = "../../src/verbs/mailbox.rs"]
mod real;

/// What the mailbox is built from.
mod threads {
    pub use loom::sync::atomic::AtomicBool;
    pub use loom::sync::mpsc::{Receiver, Sender, channel};
}

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use real::Mailbox;
use threads::AtomicBool;

/// Two threads each announce a QP, and then have the NIC write its first CQE, which the poller reads
/// with `order`.
fn join_while_polling(order: Ordering) {
    loom::model(move || {
        let (mailbox, notes) = Mailbox::new();
        let shared = Arc::new((mailbox, [AtomicBool::new(false), AtomicBool::new(false)]));
        let connectors = [0, 1].map(|qp: usize| {
            let shared = shared.clone();
            loom::thread::spawn(move || {
                shared.0.post(qp).unwrap();
                shared.1[qp].store(true, Release);
            })
        });
        let (mailbox, cqes) = &*shared;
        let mut known = Vec::new();
        let catch_up = |known: &mut Vec<usize>| {
            if mailbox.has_mail() {
                mailbox.collect(&notes, |qp| known.push(qp));
            }
        };
        let mut strangers = 0;
        for (qp, cqe) in cqes.iter().enumerate() {
            if cqe.load(order) && !known.contains(&qp) {
                catch_up(&mut known);
                strangers += u32::from(!known.contains(&qp));
            }
        }
        for connector in connectors {
            connector.join().unwrap();
        }
        catch_up(&mut known);
        known.sort_unstable();
        assert_eq!(known, [0, 1], "a note was lost");
        assert_eq!(strangers, 0, "an entry came before its QP");
    });
}

#[test]
fn a_poller_knows_each_qp_whose_entry_it_sees() {
    join_while_polling(Acquire);
}

#[test]
#[should_panic = "an entry came before its QP"]
fn the_barrier_after_the_entry_is_needed() {
    join_while_polling(Relaxed);
}
