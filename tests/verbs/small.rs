//! Messages that come inside their CQEs, which a poll copies out one after another.

use ringbell::verbs::{CompletionQueue, QueuePair, Region, SharedOptions};
use ringbell::{Access, CompletionError, Inline, RC};
use ringbell_sim::Profile;

use crate::Rig;

const SLOT: usize = 40;

fn message(len: usize) -> Vec<u8> {
    (0..len).map(|at| (len * 7 + at) as u8 | 1).collect()
}

fn slot_of(region: &Region, nth: usize) -> [u8; SLOT] {
    let mut bytes = [0; SLOT];
    region.read(nth * SLOT, &mut bytes).unwrap();
    bytes
}

#[test]
fn each_length_fills_only_its_own_bytes_whichever_region_and_qp_came_before() {
    let rig = Rig::new(Profile::INFINIBAND);
    for run in [1, 2, 33] {
        let mut cq = rig.device.completion_queue(1024).unwrap();
        let inboxes = [0; 2].map(|_| rig.device.allocate(33 * SLOT, Access::LOCAL_WRITE).unwrap());
        let mut shared = (rig.device.shared_receive_queue(&SharedOptions::default())).unwrap();
        let (own, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
        let [first, second] = [0; 2].map(|_| {
            rig.device
                .queue_pair::<RC>()
                .create_on(&shared, &mut cq)
                .unwrap()
        });
        let mut qps = [own, first, second];
        qps.iter_mut()
            .for_each(|qp| qp.connect(&qp.address()).unwrap());

        // The last sweep takes all 33 through one QP and region; the others keep changing them.
        let place = |len: usize| (len / run % 3, &inboxes[len / run / 2 % 2]);
        for len in 0..=32 {
            let (qp, inbox) = place(len);
            let buffer = inbox.slice(len * SLOT + 1..(len + 1) * SLOT).unwrap();
            match qp {
                0 => receives.batch().push(buffer, len as u64).unwrap(),
                _ => shared.batch().push(buffer, len as u64).unwrap(),
            }
            qps[qp].batch().send(Inline(&message(len))).push().unwrap();
            rig.nic.sim().run();
        }
        let mut next = 0;
        cq.poll(64, |outcome| {
            let (done, mut expected) = (outcome.unwrap(), [0; SLOT]);
            expected[1..][..next].copy_from_slice(&message(next));
            assert_eq!((done.id(), done.bytes()), (next as u64, next as u32));
            assert_eq!(slot_of(place(next).1, next), expected);
            next += 1;
        });
        assert_eq!(next, 33);
    }
}

/// A QP with four messages waiting, for the slots of `inbox`.
fn four_waiting(rig: &Rig, cq: &mut CompletionQueue, inbox: &Region) -> QueuePair<RC> {
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    for nth in 0..4 {
        let buffer = inbox.slice(nth * SLOT..(nth + 1) * SLOT).unwrap();
        receives.batch().push(buffer, nth as u64).unwrap();
        qp.batch().send(Inline(b"small")).push().unwrap();
    }
    rig.nic.sim().run();
    qp
}

/// Drops `victim` on the second outcome, and says which messages were then put in their buffers.
fn delivered_around_a_drop<T>(cq: &mut CompletionQueue, victim: T) -> Vec<bool> {
    let (mut victim, mut delivered) = (Some(victim), Vec::new());
    cq.poll(4, |outcome| {
        if let Err(error) = outcome {
            assert!(matches!(error, CompletionError::Undelivered(it) if it.payload() == b"small"));
        }
        delivered.push(outcome.is_ok());
        victim.take_if(|_| delivered.len() == 2);
    });
    delivered
}

#[test]
fn a_qp_that_is_dropped_in_the_middle_of_a_poll_gets_no_more_copies() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let inbox = rig.device.allocate(4 * SLOT, Access::LOCAL_WRITE).unwrap();
    let qp = four_waiting(&rig, &mut cq, &inbox);
    assert_eq!(
        delivered_around_a_drop(&mut cq, qp),
        [true, true, false, false]
    );
    assert_eq!(
        [0, 1, 2, 3].map(|nth| slot_of(&inbox, nth)[0]),
        [b's', b's', 0, 0]
    );
}

#[test]
fn nor_does_a_region() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let inbox = rig.device.allocate(4 * SLOT, Access::LOCAL_WRITE).unwrap();
    let _qp = four_waiting(&rig, &mut cq, &inbox);
    assert_eq!(
        delivered_around_a_drop(&mut cq, inbox),
        [true, true, false, false]
    );
}
