//! Each test spoils one thing that a path does, and expects the rig to notice.

use super::*;
use crate::bench::case::{self, Case, SLOT};
use crate::bench::endpoint::Poll;
use crate::bench::path::Path;
use ringbell_sim::{Fault, Status};

fn case(name: &str) -> Case {
    case::all()
        .into_iter()
        .find(|case| case.name == name)
        .unwrap()
}

fn open(case: Case) -> Endpoint {
    Path::Ringbell.open(&case, &Default::default()).unwrap()
}

#[track_caller]
fn assert_caught(case: Case, endpoint: Endpoint, message: &str) {
    let path = Path::Ringbell;
    let error = Rig::new(Job { case, path }, endpoint)
        .err()
        .expect("the round passed");
    let error = format!("{error:#}");
    assert!(error.starts_with(&format!("{case} on ringbell")), "{error}");
    assert!(error.contains(message), "{error}");
}

/// A completion queue whose results are changed on their way out.
struct Spoiled<F>(Box<dyn Poll>, F);

impl<F: FnMut(&mut Vec<Delivery>)> Poll for Spoiled<F> {
    fn take(&mut self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        let mut deliveries = self.0.take(count, batch, meter)?;
        self.1(&mut deliveries);
        Ok(deliveries)
    }

    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()> {
        self.0.find_nothing(meter)
    }
}

fn spoil_sends(
    mut endpoint: Endpoint,
    spoil: impl FnMut(&mut Vec<Delivery>) + 'static,
) -> Endpoint {
    endpoint.send_cq = Box::new(Spoiled(endpoint.send_cq, spoil));
    endpoint
}

#[test]
fn a_wrong_send_id_is_caught() {
    for (name, index) in [("write", 200), ("write-bulk", 3), ("poll-send-mixed", 77)] {
        let endpoint = spoil_sends(open(case(name)), move |sent| sent[index].id += 1);
        assert_caught(case(name), endpoint, "send id");
    }
}

#[test]
fn a_lost_completion_is_caught() {
    let endpoint = spoil_sends(open(case("write")), |sent| sent.truncate(ROUND - 1));
    assert_caught(case("write"), endpoint, "255 sends completed of 256");
}

#[test]
fn completions_that_do_not_alternate_are_caught() {
    let mixed = case("poll-send-mixed");
    let endpoint = spoil_sends(open(mixed), |sent| sent.sort_by_key(|sent| sent.id));
    assert_caught(mixed, endpoint, "send id");
}

#[test]
fn a_wrong_receive_length_is_caught() {
    let mut endpoint = open(case("recv"));
    let shorten = |received: &mut Vec<Delivery>| received[9].bytes -= 1;
    endpoint.receive_cq = Box::new(Spoiled(endpoint.receive_cq, shorten));
    assert_caught(case("recv"), endpoint, "receive 9 is");
}

#[test]
fn a_wrong_byte_is_caught_in_a_payload_or_beside_it() {
    for (name, side, offset) in [
        ("write", "remote", 0),
        ("write", "remote", SLOT - 1),
        ("ud-send", "remote", DATAGRAM_HEADER),
        ("read", "local", 5),
        ("fetch-add", "local", 7),
    ] {
        let endpoint = open(case(name));
        let memory = if side == "local" {
            &endpoint.local
        } else {
            &endpoint.remote
        }
        .clone();
        let flip = move |_: &mut _| memory.write(offset, &[!memory.read(offset, 1)[0]]);
        let message = format!("{side} byte {offset} is");
        assert_caught(case(name), spoil_sends(endpoint, flip), &message);
    }
}

#[test]
fn posting_nothing_is_caught() {
    let mut endpoint = open(case("write"));
    endpoint.post_sends = Box::new(|_| Ok(()));
    assert_caught(case("write"), endpoint, "finished 0 requests of 256");
}

#[test]
fn a_failed_request_is_caught() {
    let endpoint = open(case("write"));
    let status: Status = "rem_access_err".parse().unwrap();
    endpoint.sim.add_fault(Fault::Fail { nth: 256, status });
    assert_caught(case("write"), endpoint, "failed: ");
}

#[test]
fn a_register_without_a_whole_request_is_caught() {
    static PLAIN_DOORBELL: [u64; 8] = [0x0800_0000, 0, 0, 0, 0, 0, 0, 0];
    let mut endpoint = open(case("write"));
    endpoint.register = PLAIN_DOORBELL.as_ptr().cast();
    assert_caught(case("write"), endpoint, "did not go by BlueFlame");
}

#[test]
fn payloads_that_miss_the_cqe_are_caught() {
    let endpoint = open(case("poll-recv"));
    assert_caught(case("poll-recv-small"), endpoint, "apart from their CQEs");
}
