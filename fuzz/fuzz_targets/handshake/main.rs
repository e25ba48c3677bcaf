//! A peer that says anything at all to one side of `ringbell lat` or `ringbell bw`. That side ends,
//! gives its keys only after a greeting that matches, and prints none of the peer's control codes.
#![no_main]

#[allow(dead_code)]
#[path = "../../../crates/cli/src/output.rs"]
mod output;
#[allow(dead_code, unused_imports)]
#[path = "../../../crates/cli/src/stock/mod.rs"]
mod stock;
#[allow(dead_code)]
mod traffic;

use std::sync::LazyLock;

use clap::Parser;
use ringbell::verbs::Device;
use ringbell::{Access, RC};
use ringbell_fuzz::Input;
use ringbell_sim::Profile;
use traffic::link::Link;
use traffic::message::{DriverKind, Message};
use traffic::options::{Args, Measure, Test};
use traffic::session::Side;

ringbell_sim::libc_hooks!();

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: Args,
}

struct Fixture {
    sim: ringbell_sim::verbs::Device,
    device: Device,
    tests: Vec<Test>,
    /// The bytes of an address and of a region, neither of which exists any more.
    address: Vec<u8>,
    region: Vec<u8>,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let sim = ringbell_sim::verbs::Device::attach(Profile::ROCE).unwrap();
    let device = Device::open_with(&Default::default()).unwrap();
    let test = |(measure, options): (Measure, &str)| {
        let words = "ringbell -t 4 -n 2".split(' ').chain(options.split(' '));
        Test::new(measure, &Command::parse_from(words).args).unwrap()
    };
    let tests = [
        (Measure::Bw, "write -s 64"),
        (Measure::Bw, "send -s 8,64 -q 2 --verify"),
        (Measure::Bw, "read -s 64 --verify"),
        (Measure::Bw, "send -c UD -a"),
        (Measure::Lat, "write -c UC"),
        (Measure::Lat, "send -c UD"),
        (Measure::Lat, "fetch-add --verify"),
    ];
    let mut cq = device.completion_queue(1024).unwrap();
    let (qp, _) = device.queue_pair::<RC>().create(&mut cq).unwrap();
    let region = device.allocate(1 << 16, Access::all()).unwrap();
    Fixture {
        tests: tests.map(test).into(),
        address: qp.address().to_bytes().into(),
        region: region.remote().to_bytes().into(),
        sim,
        device,
    }
});

fn damaged(input: &mut Input, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    input.damage(&mut bytes);
    bytes.resize(input.mostly(&[bytes.len() as u8]).into(), 0);
    bytes
}

/// What an honest peer would say, with odd values in it.
fn script(input: &mut Input, test: &Test, is_client: bool) -> Vec<Message> {
    let hello = Message::Hello {
        test: test.clone(),
        gpu: input.any(),
        mtu: input.mostly(&[1024, 4096, 0]),
    };
    let qps = 0..input.mostly(&[test.qp as u8]);
    let queues = Message::Queues {
        qps: qps.map(|_| damaged(input, &FIXTURE.address)).collect(),
        regions: [(); 2].map(|()| damaged(input, &FIXTURE.region)),
    };
    if !is_client {
        return vec![hello, queues, Message::Ready, Message::Ready];
    }
    let driver = input.pick(&[DriverKind::Ringbell, DriverKind::Libmlx5]);
    let mut script = vec![hello, Message::Open(driver), queues, Message::Ready];
    for _ in 0..input.below(3) {
        let (size, count) = (input.mostly(&test.size), input.mostly(&[0, 1, 4, 5]));
        script.extend([Message::Round { size, count }, Message::EndOfRound]);
    }
    script.extend([Message::Close, Message::Done]);
    script
}

fn check_printable(error: &anyhow::Error) {
    let text = format!("{error:#}");
    assert!(!text.contains(char::is_control), "{text:?}");
}

/// The messages that a reader finds in the script's lines, once those have been tampered with.
fn garble(input: &mut Input, script: &[Message]) -> Vec<Message> {
    let mut lines: Vec<_> = script.iter().map(|it| it.encode().unwrap()).collect();
    for _ in 0..input.below(4) {
        let [nth, other] = [(); 2].map(|()| input.below(lines.len()));
        let at = usize::from(input.any::<u16>()) % lines[nth].len().max(1);
        let end = lines[nth].len().min(at + input.below(16));
        let len = input.below(32);
        match input.below(6) {
            0 => lines.swap(nth, other),
            1 => lines.insert(nth, lines[other].clone()),
            2 => lines[nth] = [b"ringbell/1 ", &input.bytes(len)[..], b"\n"].concat(),
            3 => lines[nth] = Message::Failed(input.any()).encode().unwrap(),
            4 => {
                let name = serde_json::to_string(&input.any::<String>()).unwrap();
                lines[nth] = format!("ringbell/1 {name}\n").into();
            }
            _ => drop(lines[nth].splice(at..end, input.bytes(len))),
        }
    }
    let stream = &mut &lines.concat()[..];
    std::iter::from_fn(|| Message::read(stream).inspect_err(check_printable).ok()).collect()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (input, fixture) = (&mut Input::new(data), &*FIXTURE);
    let (test, serves) = (
        &fixture.tests[input.below(fixture.tests.len())],
        input.any(),
    );
    let script = script(input, test, serves);
    let mut said = garble(input, &script);
    // A session takes far longer than reading does.
    if input.any() {
        return;
    }
    said.push(Message::Failed("the script has ended".into()));
    let [near, far] = Link::pair().unwrap();
    said.iter().for_each(|message| far.send(message).unwrap());

    let side = Side {
        device: &fixture.device,
        gpu: None,
        test: test.clone(),
    };
    let result = match serves {
        true => (near.receive()).and_then(|greeting| side.serve(&near, greeting)),
        false => side.lead(&near, &[[DriverKind::Ringbell; 2]], &mut |_| Ok(())),
    };
    drop(near);

    let agreed = matches!(&said[0], Message::Hello { test: theirs, .. } if theirs == test);
    let mut heard = std::iter::from_fn(|| far.receive().ok());
    assert!(agreed || !heard.any(|message| matches!(message, Message::Queues { .. })));
    match result {
        Ok(()) => assert!(agreed && (!serves || said.contains(&Message::Done))),
        Err(error) => check_printable(&error),
    }
    assert_eq!(fixture.sim.sim().take_violations(), []);
});
