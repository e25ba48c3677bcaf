//! Requests, and what becomes of them.

use ringbell::verbs::{
    Access, Inline, Operation, PostError, RC, RemoteKey, RemoteRegion, SharedOptions, Status,
};

use crate::rig::*;

fn noise(length: usize) -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(1..))
        .take(length)
        .collect()
}

#[test]
fn a_batch_of_each_kind_keeps_its_order_as_the_rings_wrap() {
    on_device(|| {
        let mut link = Link::new(&open());
        let (near, far) = (&mut link.near, &mut link.far);
        for round in 0..150 {
            let data = noise(1 + round * 37 % 5000);
            near.memory.write(0, &data).unwrap();
            far.expect(1);
            let slice = |start: usize| near.memory.slice(start..start + data.len()).unwrap();
            let there = far.memory.remote().at(4096).unwrap();
            let mut batch = near.qp.batch();
            batch.write(slice(0), there).push().unwrap();
            batch.read(slice(8192), there).signal(2).push().unwrap();
            batch.send(Inline(b"done")).fence().push().unwrap();
            batch.ring();

            assert_eq!(far.succeeds(1).operation(), Operation::Receive);
            assert_eq!(far.bytes(4096, data.len()), data);
            assert_eq!(near.succeeds(2).bytes() as usize, data.len());
            assert_eq!(near.bytes(8192, data.len()), data);
        }
        while !near.qp.drain() {
            assert_eq!(near.cq.poll(1, |outcome| panic!("{outcome:?}")), 0);
        }
    });
}

#[test]
fn lists_are_gathered_and_scattered() {
    on_device(|| {
        let (device, data) = (open(), noise(300));
        let mut cq = device.completion_queue(512).unwrap();
        let builder = || device.queue_pair::<RC>().send_slices(3).receive_slices(2);
        let mut near = builder().create_sender(&mut cq).unwrap();
        let (mut far, mut receives) = builder().create(&mut cq).unwrap();
        let _both = connect(&mut near, &mut far);
        let memory = device.allocate(4096, Access::LOCAL_WRITE).unwrap();
        memory.write(0, &data).unwrap();
        let slice = |range| memory.slice(range).unwrap();

        let into = [slice(1000..1007), slice(2000..2400)];
        receives.batch().push(&into, 1).unwrap();
        let from = [slice(200..300), slice(0..1), slice(1..200)];
        near.batch().send(&from).push().unwrap();
        assert_eq!(next(&mut cq).unwrap().bytes(), 300);
        let mut found = [0; 300];
        memory.read(1000, &mut found[..7]).unwrap();
        memory.read(2000, &mut found[7..]).unwrap();
        assert_eq!(found[..], [&data[200..], &data[..200]].concat());
    });
}

#[test]
fn a_shared_queue_serves_two_qps() {
    on_device(|| {
        let device = open();
        let mut cq = device.completion_queue(512).unwrap();
        let options = SharedOptions {
            depth: 4,
            ..Default::default()
        };
        let mut shared = device.shared_receive_queue(&options).unwrap();
        let memory = device.allocate(64, Access::LOCAL_WRITE).unwrap();
        let mut pairs = [(); 2].map(|()| {
            let mut client = End::new(&device);
            let mut qp = (device.queue_pair::<RC>().create_on(&shared, &mut cq)).unwrap();
            let both = connect(&mut client.qp, &mut qp);
            (client, qp, both)
        });
        for id in 0..20_u64 {
            let (client, qp, _) = &mut pairs[id as usize % 2];
            shared.batch().push(memory.slice(..).unwrap(), id).unwrap();
            (client.qp.batch().send(Inline(&id.to_be_bytes())).push()).unwrap();
            let (arrival, mut found) = (next(&mut cq).unwrap(), [0; 8]);
            memory.read(0, &mut found).unwrap();
            assert_eq!((arrival.id(), arrival.qp_number()), (id, qp.qp_number()));
            assert_eq!(found, id.to_be_bytes());
        }
    });
}

#[test]
fn atomics_work_or_are_refused() {
    on_device(|| {
        let device = open();
        let mut link = Link::new(&device);
        let near = &mut link.near;
        let counter = match device.allocate(8, Access::REMOTE_ATOMIC) {
            Err(error) if device.is_iwarp() => return lacks(error, "atomics"),
            counter => counter.unwrap(),
        };
        counter.write(0, &40_u64.to_ne_bytes()).unwrap();
        let there = counter.remote().at(0).unwrap();
        let result = |start: usize| near.memory.slice(start..start + 8).unwrap();
        let mut batch = near.qp.batch();
        match batch.fetch_add(result(0), there, 2).push() {
            Err(error @ PostError::AtomicsUnsupported) if device.is_iwarp() => {
                return lacks(error, "atomics");
            }
            posted => posted.unwrap(),
        }
        (batch.compare_swap(result(8), there, 42, 7).signal(1).push()).unwrap();
        batch.ring();
        near.succeeds(1);
        assert_eq!(near.bytes(0, 16), [40, 42].map(u64::to_ne_bytes).concat());
        let mut last = [0; 8];
        counter.read(0, &mut last).unwrap();
        assert_eq!(last, 7_u64.to_ne_bytes());
    });
}

#[test]
fn an_immediate_arrives_or_its_request_fails() {
    on_device(|| {
        let device = open();
        let mut link = Link::new(&device);
        let (near, far) = (&mut link.near, &mut link.far);
        far.expect(1);
        let there = far.memory.remote().at(100).unwrap();
        let posted = (near.qp.batch().write(Inline(b"data"), there))
            .immediate(0x0102_0304)
            .id(2)
            .push();
        if device.is_iwarp() {
            match posted {
                Err(refusal) => lacks(refusal, "immediate"),
                Ok(()) => lacks(
                    format!("an immediate: {:?}", near.fails(2)),
                    "LocalQpOperation",
                ),
            }
            return assert_eq!(far.bytes(100, 4), [0; 4]);
        }
        let arrival = far.succeeds(1);
        assert_eq!(
            (arrival.immediate(), arrival.bytes()),
            (Some(0x0102_0304), 4)
        );
        assert_eq!(far.bytes(100, 4), b"data");
    });
}

#[test]
fn the_first_failure_is_the_cause_and_the_rest_are_flushed() {
    on_device_with_a_fault(|| {
        let device = open();
        let mut link = Link::new(&device);
        let (near, far) = (&mut link.near, &mut link.far);
        let (good, into) = (far.memory.remote(), near.memory.slice(..8).unwrap());
        let bad = RemoteRegion {
            key: RemoteKey(good.key.0 ^ 0x5500),
            ..good
        };
        let mut batch = near.qp.batch();
        batch
            .read(into, good.at(0).unwrap())
            .signal(1)
            .push()
            .unwrap();
        batch
            .read(into, bad.at(0).unwrap())
            .id(2)
            .fence()
            .push()
            .unwrap();
        (batch
            .write(Inline(b"late"), good.at(64).unwrap())
            .id(3)
            .fence()
            .push())
        .unwrap();
        batch.ring();
        near.succeeds(1);
        assert_eq!(near.fails(2), bad_key_status(&device));
        assert_eq!(near.fails(3), Status::Flushed);

        near.qp.batch().send(Inline(b"later")).id(4).push().unwrap();
        assert_eq!(near.fails(4), Status::Flushed);
        near.expect(5);
        assert_eq!(near.fails(5), Status::Flushed);
        assert_eq!(far.bytes(64, 4), [0; 4]);
    });
}

#[test]
fn a_message_that_is_too_long_writes_nothing_past_its_buffer() {
    on_device_with_a_fault(|| {
        let device = open();
        let mut link = Link::new(&device);
        let (near, far) = (&mut link.near, &mut link.far);
        near.memory.write(0, &noise(200)).unwrap();
        far.expect(1);
        far.expect(2);
        let long = near.memory.slice(..200).unwrap();
        near.qp.batch().send(long).push().unwrap();
        let expected = match is_rxe(&device) {
            // `copy_data` calls it a malformed WQE.
            true => Status::LocalQpOperation,
            false => Status::LocalLength,
        };
        assert_eq!(far.fails(1), expected);
        assert_eq!(far.fails(2), Status::Flushed);
        assert_eq!(far.bytes(64, 200), [0; 200]);
    });
}
