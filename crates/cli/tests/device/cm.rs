//! rdma_cm, with ringbell at both ends.

use std::fmt::Debug;
use std::time::Duration;

use ringbell::verbs::cm::{ConnectError, Connection, Listener};
use ringbell::verbs::{Error, Inline, Path, PostError, QpState, QueuePair, RC, Status, sys};

use crate::rig::*;

#[track_caller]
fn cause<T: Debug>(result: Result<T, Error>) -> ConnectError {
    match result {
        Err(Error::Connect { cause, .. }) => cause,
        other => panic!("no connection should have been made, and there came {other:?}"),
    }
}

#[track_caller]
fn carries_a_message(near: &mut End, far: &mut End) {
    far.expect(1);
    (near.qp.batch().send(Inline(b"data")).signal(2).push()).unwrap();
    assert_eq!(far.succeeds(1).bytes(), 4);
    assert_eq!(far.bytes(0, 4), b"data");
    near.succeeds(2);
}

/// As many bytes as fit, none of them padding's 0.
fn filling(room: u8, is_iwarp: bool) -> Vec<u8> {
    (1..=if is_iwarp { 251 } else { room }).collect()
}

#[test]
fn blocking_calls_connect_by_host_and_port() {
    on_device(|| {
        let listener = Listener::bind("0.0.0.0:0").unwrap();
        let name = format!("{}:{}", address(), listener.local_addr().port());
        let server = std::thread::spawn(move || {
            let mut client = listener.wait_request(Duration::MAX).unwrap().unwrap();
            assert!(client.private_data().starts_with(b"hello"));
            let mut end = End::new(&open());
            client.accept(&mut end.qp, b"welcome", PATIENCE).unwrap();
            (client, end)
        });
        let mut near = End::new(&open());
        let mut client = Connection::resolve(&name, PATIENCE).unwrap();
        client.connect(&mut near.qp, b"hello", PATIENCE).unwrap();
        let (server, mut far) = server.join().unwrap();

        assert!(client.private_data().starts_with(b"welcome"));
        assert_eq!(client.peer_addr().to_string(), name);
        assert_eq!(server.local_addr(), Some(client.peer_addr()));
        assert_eq!(server.peer_addr().ip(), client.local_addr().unwrap().ip());
        carries_a_message(&mut near, &mut far);
        carries_a_message(&mut far, &mut near);
    });
}

#[test]
fn each_step_says_not_yet_until_its_descriptor_is_readable() {
    on_device(|| {
        let (device, listener) = (open(), listen());
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        assert!(listener.wait_request(NOW).unwrap().is_none() && !is_readable(&listener, NOW));

        let (server, path) = (listener.local_addr(), Path::default());
        let mut client = Connection::start_resolve(server, Some(address()), &path).unwrap();
        while !client.wait_route(NOW).unwrap() {
            assert!(is_readable(&client, PATIENCE));
        }
        client.start_connect(&mut near.qp, &[]).unwrap();
        assert!(is_readable(&listener, PATIENCE));
        let mut server = listener.wait_request(NOW).unwrap().unwrap();
        assert!(!client.wait_established(&mut near.qp, NOW).unwrap());
        assert!(!is_readable(&client, NOW));
        let early = near.qp.batch().send(Inline(b"early")).push();
        assert_eq!(early, Err(PostError::NotReady));

        server.start_accept(&mut far.qp, &[]).unwrap();
        assert_says(server.wait_established(&mut near.qp, NOW), "another QP");
        for (side, end) in [(&mut client, &mut near), (&mut server, &mut far)] {
            assert!(is_readable(side, PATIENCE));
            assert!(side.wait_established(&mut end.qp, NOW).unwrap());
            assert!(!side.wait_closed(NOW).unwrap() && !is_readable(side, NOW));
        }
        carries_a_message(&mut near, &mut far);

        client.disconnect();
        assert!(is_readable(&server, PATIENCE) && server.wait_closed(NOW).unwrap());
    });
}

#[test]
fn private_data_fills_its_room_and_more_is_refused() {
    on_device(|| {
        let (device, listener) = (open(), listen());
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let [asked, answered] = [56, 196].map(|room| filling(room, device.is_iwarp()));
        let one_more = |data: &[u8]| [data, &[1]].concat();

        let mut client = route_to(listener.local_addr());
        let refused = client.start_connect(&mut near.qp, &one_more(&asked));
        assert_says(refused, &format!("from 0 to {}", asked.len()));
        client.start_connect(&mut near.qp, &asked).unwrap();
        let mut server = listener.wait_request(PATIENCE).unwrap().unwrap();
        assert_eq!(server.private_data(), asked);

        let refused = server.start_accept(&mut far.qp, &one_more(&answered));
        assert_says(refused, &format!("from 0 to {}", answered.len()));
        server.start_accept(&mut far.qp, &answered).unwrap();
        assert!(client.wait_established(&mut near.qp, PATIENCE).unwrap());
        assert_eq!(client.private_data(), answered);
        assert!(server.wait_established(&mut far.qp, PATIENCE).unwrap());
        assert_eq!(server.private_data(), asked);
    });
}

#[test]
fn a_rejection_brings_its_reason_and_spares_the_qp() {
    on_device(|| {
        let (device, listener) = (open(), listen());
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let reason = filling(148, device.is_iwarp());
        let [mut client, mut server] = request(&listener, &mut near.qp, &[]);
        assert_says(server.reject(&[&reason[..], &[1]].concat()), "private data");
        server.reject(&reason).unwrap();
        let answer = client.wait_established(&mut near.qp, PATIENCE);
        assert_eq!(cause(answer), ConnectError::Rejected);
        assert_eq!(client.private_data(), reason);

        if device.is_iwarp() {
            let again = route_to(listener.local_addr()).start_connect(&mut near.qp, &[]);
            return assert_says(again, "use a new or reset one");
        }
        let _both = connect(&mut near.qp, &mut far.qp);
        carries_a_message(&mut near, &mut far);
    });
}

#[test]
fn a_request_that_is_dropped_is_rejected() {
    on_device(|| {
        let (device, listener) = (open(), listen());
        let mut near = End::new(&device);
        let [mut client, server] = request(&listener, &mut near.qp, &[]);
        drop(server);
        let answer = client.wait_established(&mut near.qp, PATIENCE);
        assert_eq!(cause(answer), ConnectError::Rejected);

        let mut near = End::new(&device);
        let mut client = route_to(listener.local_addr());
        client.start_connect(&mut near.qp, &[]).unwrap();
        assert!(is_readable(&listener, PATIENCE));
        drop(listener);
        let answer = client.wait_established(&mut near.qp, PATIENCE);
        assert_eq!(cause(answer), ConnectError::Rejected);
    });
}

#[test]
fn each_failure_to_connect_has_its_name() {
    on_device(|| {
        let device = open();
        let attempt = |server, timeout| {
            let mut client = route_to(server);
            let failure = cause(client.connect(&mut End::new(&device).qp, &[], timeout));
            (failure, client)
        };
        assert_eq!(attempt(free_port(), PATIENCE).0, ConnectError::NoListener);

        let deaf = listen();
        let (failure, _client) = attempt(deaf.local_addr(), Duration::from_millis(50));
        assert_eq!(failure, ConnectError::TimedOut);
        assert_says(Listener::bind(deaf.local_addr()), "cannot listen on");
        drop(deaf);

        let not_ours = "203.0.113.9".parse().ok();
        let unbound = Connection::start_resolve(free_port(), not_ours, &Path::default());
        assert!(matches!(cause(unbound), ConnectError::NoRoute(_)));
        assert_says(Connection::resolve("no port", NOW), "looking up the host");
    });
}

#[test]
fn a_disconnect_flushes_both_ends_even_from_another_thread() {
    on_device(|| {
        let device = open();
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let [mut client, server] = connect(&mut near.qp, &mut far.qp);
        carries_a_message(&mut near, &mut far);
        near.expect(3);
        far.expect(4);
        let watcher = std::thread::spawn(move || client.wait_closed(PATIENCE).unwrap());
        drop(server);
        assert_eq!([near.fails(3), far.fails(4)], [Status::Flushed; 2]);
        assert!(watcher.join().unwrap());
    });
}

#[test]
fn a_connection_and_its_qp_close_in_either_order() {
    on_device(|| {
        let device = open();
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let [client, mut server] = connect(&mut near.qp, &mut far.qp);
        drop(near);
        // It may get the old one's number, and must not get its failure.
        let successor = End::new(&device);
        let state = successor.qp.state().unwrap();
        drop(client);
        assert!(server.wait_closed(PATIENCE).unwrap());
        assert_eq!(successor.qp.state().unwrap(), state);
        assert_ne!(state, QpState::Error);
    });
}

fn attributes(qp: &QueuePair) -> sys::ibv_qp_attr {
    let (mut now, mut initial) = Default::default();
    let (api, _) = ringbell::verbs::internal::libraries().unwrap();
    let mask = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_AV;
    // SAFETY: the QP is live, and both outputs are writable.
    let code = unsafe { api.ibv_query_qp(qp.as_raw(), &mut now, mask as i32, &mut initial) };
    assert_eq!(code, 0);
    now
}

#[test]
fn a_setting_takes_effect_or_is_refused_by_name() {
    on_device(|| {
        let device = open();
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let path = |change: fn(&mut Path)| {
            let mut path = Path::default();
            change(&mut path);
            path
        };
        let bind = |path| Listener::bind_with((address(), 0), &path);
        assert_says(bind(path(|it| it.service_level = 1)), "`service_level`");
        assert_says(bind(path(|it| it.traffic_class = 8)), "`traffic_class`");
        assert_says(bind(path(|it| it.retries = 8)), "retries is 8");

        let listener = bind(path(|it| (it.timeout, it.retries) = (17, 5))).unwrap();
        let own = path(|it| (it.timeout, it.retries) = (19, 6));
        let mut client = Connection::start_resolve(listener.local_addr(), None, &own).unwrap();
        assert!(client.wait_route(PATIENCE).unwrap());
        if device.is_iwarp() {
            return assert_says(client.start_connect(&mut near.qp, &[]), "`timeout`");
        }
        let small = device.queue_pair::<RC>().mtu(256).create(&mut near.cq);
        assert_says(client.start_connect(&mut small.unwrap().0, &[]), "`mtu`");

        client.start_connect(&mut near.qp, &[]).unwrap();
        let mut server = listener.wait_request(PATIENCE).unwrap().unwrap();
        server.start_accept(&mut far.qp, &[]).unwrap();
        assert!(client.wait_established(&mut near.qp, PATIENCE).unwrap());
        let got = [&near.qp, &far.qp].map(attributes);
        assert_eq!(got.map(|it| (it.timeout, it.retry_cnt)), [(19, 6), (17, 5)]);
    });
}

#[test]
fn a_connection_and_its_qp_on_an_srq_can_close_on_two_threads() {
    on_device(|| {
        let device = open();
        let shared = device.shared_receive_queue(&Default::default()).unwrap();
        for _ in 0..20 {
            let (mut near, mut cq) = (End::new(&device), device.completion_queue(512).unwrap());
            let builder = device.queue_pair::<RC>();
            let mut qp = builder.create_on(&shared, &mut cq).unwrap();
            let [_client, server] = connect(&mut near.qp, &mut qp);
            let start = &std::sync::Barrier::new(2);
            std::thread::scope(|scope| {
                scope.spawn(move || (start.wait(), drop(server)));
                start.wait();
                drop(qp);
            });
            cq.reap(|outcome| panic!("nothing was posted, and there came {outcome:?}"));
            assert!(cq.unreserved() >= 512);
        }
    });
}
