//! Creating things within a device's limits, and being refused beyond them.

use ringbell::verbs::{Access, Inline, QpState, RC, UC, UD, internal};

use crate::rig::*;

#[test]
fn each_limit_is_refused_by_name() {
    on_device(|| {
        let device = open();
        let (most, rc) = (internal::attributes(&device), || device.queue_pair::<RC>());
        let mut cq = device.completion_queue(512).unwrap();
        let (requests, slices) = (most.max_qp_wr as u32 + 1, most.max_sge as u32 + 1);
        assert_says(rc().send_depth(requests).create(&mut cq), "send_depth");
        assert_says(
            rc().receive_depth(requests).create(&mut cq),
            "receive_depth",
        );
        assert_says(rc().send_slices(slices).create(&mut cq), "send_slices");
        assert_says(
            rc().receive_slices(slices).create(&mut cq),
            "receive_slices",
        );
        assert_says(rc().max_inline(2048).create(&mut cq), "max_inline");
        assert_says(device.completion_queue(most.max_cqe as u32 + 2), "capacity");

        // None of that took any room.
        let both = [(); 2].map(|()| rc().create(&mut cq).unwrap());
        assert!(
            both.iter()
                .all(|(qp, _)| qp.state().unwrap() != QpState::Error)
        );
    });
}

#[test]
fn the_largest_inline_request_of_any_qp_that_is_made_arrives_whole() {
    on_device(|| {
        let (device, mut made) = (open(), 0);
        for bytes in [1, 48, 64, 80, 81, 220, 512, 513, 900] {
            let (mut cq, mut far) = (device.completion_queue(256).unwrap(), End::new(&device));
            let builder = device.queue_pair::<RC>().max_inline(bytes);
            let mut qp = match builder.create_sender(&mut cq) {
                Ok(qp) => qp,
                Err(error) => {
                    lacks(error, "max_inline");
                    continue;
                }
            };
            let _both = connect(&mut qp, &mut far.qp);
            let data: Vec<_> = (0..qp.max_inline())
                .map(|at| (at % 251) as u8 + 1)
                .collect();
            assert!(data.len() >= bytes as usize);
            (far.receives.batch().push(far.memory.slice(..).unwrap(), 1)).unwrap();
            qp.batch().send(Inline(&data)).push().unwrap();
            assert_eq!(far.succeeds(1).bytes() as usize, data.len());
            assert_eq!(far.bytes(0, data.len()), data);
            made += 1;
        }
        assert!(made >= 3);
    });
}

#[test]
fn addresses_connect_rc_and_uc_except_on_iwarp() {
    on_device(|| {
        let device = open();
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let unreliable = device.queue_pair::<UC>().create(&mut near.cq);
        if device.is_iwarp() {
            lacks(near.qp.connect(&far.qp.address()).unwrap_err(), "rdma_cm");
            return lacks(unreliable.unwrap_err(), "UC");
        }
        near.qp.connect(&far.qp.address()).unwrap();
        far.qp.connect(&near.qp.address()).unwrap();
        assert_eq!(near.qp.state().unwrap(), QpState::ReadyToSend);
        far.expect(1);
        near.qp.batch().send(Inline(b"rc")).push().unwrap();
        assert_eq!(far.succeeds(1).bytes(), 2);

        let (mut qp, mut receives) = unreliable.unwrap();
        qp.connect(&qp.address()).unwrap();
        (receives.batch().push(near.memory.slice(..8).unwrap(), 2)).unwrap();
        qp.batch().send(Inline(b"uc!")).push().unwrap();
        assert_eq!(near.succeeds(2).bytes(), 3);
        assert_eq!(near.bytes(0, 3), b"uc!");
    });
}

#[test]
fn a_datagram_can_be_answered_except_on_iwarp() {
    on_device(|| {
        let device = open();
        let mut cq = device.completion_queue(512).unwrap();
        let mut create = || device.queue_pair::<UD>().create(&mut cq);
        if device.is_iwarp() {
            return lacks(create().unwrap_err(), "UD");
        }
        let [(mut asker, mut answers), (mut server, mut questions)] =
            [create().unwrap(), create().unwrap()];
        let memory = device.allocate(256, Access::LOCAL_WRITE).unwrap();
        questions
            .batch()
            .push(memory.slice(..128).unwrap(), 1)
            .unwrap();
        answers
            .batch()
            .push(memory.slice(128..).unwrap(), 2)
            .unwrap();
        let to = asker.destination(&server.address()).unwrap();
        asker.batch().send_to(Inline(b"who?"), &to).push().unwrap();

        let (question, mut header) = (next(&mut cq).unwrap(), [0; 40]);
        assert_eq!((question.id(), question.bytes()), (1, 44));
        memory.read(0, &mut header).unwrap();
        let (origin, key) = (question.origin().unwrap(), asker.address().queue_key);
        assert_eq!(origin.qp_number, asker.qp_number());
        let back = server.reply_destination(&origin, &header, key).unwrap();
        server.batch().send_to(Inline(b"me"), &back).push().unwrap();

        let (answer, mut text) = (next(&mut cq).unwrap(), [0; 2]);
        memory.read(128 + 40, &mut text).unwrap();
        assert_eq!((answer.id(), &text), (2, b"me"));
    });
}
