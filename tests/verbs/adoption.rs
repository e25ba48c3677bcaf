//! Taking over queues that other code created.

use std::ptr::null_mut;

use ringbell::verbs::{
    Adoption, CompletionQueue, Device, DeviceOptions, Error, QueuePair, ReceiveQueue, sys,
};
use ringbell::{Access, Capacity, Doorbell, Inline, PostError, RC, Transport, UD};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, contents};

/// Plain verbs objects, as a C program would make them. They go with the device.
struct Foreign {
    api: sys::Api,
    device: Device,
    cq: *mut sys::ibv_cq,
    srq: *mut sys::ibv_srq,
    qp: *mut sys::ibv_qp,
}

impl Foreign {
    fn new(rig: &Rig, with_srq: bool, signal_all: bool) -> Self {
        let pd = rig.device.as_raw();
        // SAFETY: each call gets live objects of the rig's device, which outlives the result.
        unsafe {
            let api = sys::Api::new("libmlx5.so.1").unwrap();
            let cq = api.ibv_create_cq((*pd).context, 255, null_mut(), null_mut(), 0);
            let mut shared = sys::ibv_srq_init_attr::default();
            (shared.attr.max_wr, shared.attr.max_sge) = (20, 1);
            let srq = if with_srq {
                api.ibv_create_srq(pd, &mut shared)
            } else {
                null_mut()
            };
            let mut request = sys::ibv_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                srq,
                qp_type: sys::IBV_QPT_RC,
                sq_sig_all: signal_all.into(),
                ..Default::default()
            };
            (request.cap.max_send_wr, request.cap.max_send_sge) = (16, 1);
            (request.cap.max_recv_wr, request.cap.max_recv_sge) = (16, 1);
            let qp = api.ibv_create_qp(pd, &mut request);
            assert!(!qp.is_null());
            let device = Device::adopt(pd, &DeviceOptions::default()).unwrap();
            Self {
                api,
                device,
                cq,
                srq,
                qp,
            }
        }
    }

    fn adopt_cq(&self) -> Result<CompletionQueue, Error> {
        // SAFETY: the queue outlives the test's handles, and nothing else polls it afterwards.
        unsafe {
            self.device
                .adopt_completion_queue(self.cq, Capacity::Reserved)
        }
    }

    fn adopt_qp<T: Transport>(
        &self,
        cq: &mut CompletionQueue,
        adoption: Adoption<'_>,
    ) -> Result<(QueuePair<T>, Option<ReceiveQueue>), Error> {
        // SAFETY: the QP outlives the result, and only this thread rings the register.
        unsafe {
            self.device
                .adopt_queue_pair(self.qp, cq, adoption, |register, _| {
                    Doorbell::plain(register)
                })
        }
    }

    fn move_to(&self, state: sys::ibv_qp_state, mask: u32) {
        let mut attributes = sys::ibv_qp_attr {
            qp_state: state,
            port_num: 1,
            ..Default::default()
        };
        let mask = (mask | sys::IBV_QP_STATE) as i32;
        // SAFETY: the QP is live.
        let code = unsafe { self.api.ibv_modify_qp(self.qp, &mut attributes, mask) };
        assert_eq!(code, 0);
    }

    /// Posts an empty receive through libmlx5.
    fn post_receive(&self) {
        self.move_to(
            sys::IBV_QPS_INIT,
            sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS,
        );
        let (mut request, mut refused) = (sys::ibv_recv_wr::default(), null_mut());
        // SAFETY: the objects are live, and the request names no memory.
        let code = unsafe {
            let calls = &(*(*self.qp).context).ops;
            if self.srq.is_null() {
                calls.post_recv.unwrap()(self.qp, &mut request, &mut refused)
            } else {
                calls.post_srq_recv.unwrap()(self.srq, &mut request, &mut refused)
            }
        };
        assert_eq!(code, 0);
    }
}

#[test]
fn adopted_queues_carry_traffic_and_can_be_adopted_again_after_closing() {
    let rig = Rig::new(Profile::INFINIBAND);
    let foreign = Foreign::new(&rig, true, false);
    let memory = foreign.device.allocate(64, Access::LOCAL_WRITE).unwrap();
    let mut cq = foreign.adopt_cq().unwrap();
    // SAFETY: the queue is new, and outlives the test's handles.
    let mut shared = unsafe {
        foreign
            .device
            .adopt_shared_receive_queue(foreign.srq, false)
    }
    .unwrap();

    for message in [b"first", b"again"] {
        let adoption = Adoption {
            shared: Some(&shared),
            ..Default::default()
        };
        let (mut qp, receives) = foreign.adopt_qp::<RC>(&mut cq, adoption).unwrap();
        assert!(receives.is_none());
        assert_eq!(qp.batch().nop().push(), Err(PostError::NotReady));
        qp.connect(&qp.address()).unwrap();
        assert!(qp.refresh().unwrap());
        shared.batch().push(memory.slice(..).unwrap(), 1).unwrap();
        qp.batch().send(Inline(message)).signal(2).push().unwrap();
        assert_eq!(
            (rig.succeeded(&mut cq), &contents(&memory, 0)),
            (vec![1, 2], message)
        );
    }
}

#[test]
fn a_qp_made_with_signal_all_reports_every_request_and_keeps_read_results() {
    let rig = Rig::new(Profile::INFINIBAND);
    let foreign = Foreign::new(&rig, false, true);
    let memory = foreign.device.allocate(64, Access::all()).unwrap();
    let mut cq = foreign.adopt_cq().unwrap();
    let (mut qp, _) = foreign
        .adopt_qp::<RC>(&mut cq, Adoption::default())
        .unwrap();
    qp.connect(&qp.address()).unwrap();

    let start = memory.remote().at(0).unwrap();
    qp.batch()
        .write(Inline(b"kept"), start)
        .id(1)
        .push()
        .unwrap();
    qp.batch()
        .read(memory.slice(8..12).unwrap(), start)
        .id(2)
        .push()
        .unwrap();
    assert_eq!(
        (rig.succeeded(&mut cq), contents(&memory, 8)),
        (vec![1, 2], *b"kept")
    );
}

#[test]
fn used_queues_are_refused() {
    const CURE: &str = "straight after creating it";
    let rig = Rig::new(Profile::INFINIBAND);

    let foreign = Foreign::new(&rig, false, false);
    let mut cq = foreign.adopt_cq().unwrap();
    let at_first = cq.unreserved();
    foreign.post_receive();
    assert_says(foreign.adopt_qp::<RC>(&mut cq, Adoption::default()), CURE);
    assert_eq!(cq.unreserved(), at_first);

    let foreign = Foreign::new(&rig, true, false);
    foreign.post_receive();
    // SAFETY: the queue is live.
    assert_says(
        unsafe {
            foreign
                .device
                .adopt_shared_receive_queue(foreign.srq, false)
        },
        CURE,
    );

    let foreign = Foreign::new(&rig, false, false);
    foreign.post_receive();
    foreign.move_to(sys::IBV_QPS_ERR, 0);
    rig.nic.sim().run();
    assert_says(foreign.adopt_cq(), CURE);
}

#[test]
fn a_wrong_description_is_refused() {
    let rig = Rig::new(Profile::INFINIBAND);
    let foreign = Foreign::new(&rig, true, false);
    let mut cq = foreign.adopt_cq().unwrap();
    assert_says(
        foreign.adopt_qp::<UD>(&mut cq, Adoption::default()),
        "another transport",
    );
    assert_says(
        foreign.adopt_qp::<RC>(&mut cq, Adoption::default()),
        "other queues",
    );

    let other = Rig::new(Profile::INFINIBAND);
    // SAFETY: one queue is live, and the other is null.
    unsafe {
        assert_says(
            other
                .device
                .adopt_completion_queue(foreign.cq, Capacity::Reserved),
            "another device",
        );
        assert_says(
            other
                .device
                .adopt_completion_queue(null_mut(), Capacity::Reserved),
            "null",
        );
    }
}

#[test]
fn a_qp_with_no_send_ring_is_refused_for_its_geometry() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut foreign = Foreign::new(&rig, false, false);
    let mut request = sys::ibv_qp_init_attr {
        send_cq: foreign.cq,
        recv_cq: foreign.cq,
        qp_type: sys::IBV_QPT_RC,
        ..Default::default()
    };
    (request.cap.max_recv_wr, request.cap.max_recv_sge) = (16, 1);
    // SAFETY: the domain and the completion queue are live.
    foreign.qp = unsafe { foreign.api.ibv_create_qp(rig.device.as_raw(), &mut request) };
    let mut cq = foreign.adopt_cq().unwrap();
    assert_says(
        foreign.adopt_qp::<RC>(&mut cq, Adoption::default()),
        "must be a power of two",
    );
}
