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
use traffic::figures::Rate;
use traffic::link::Link;
use traffic::message::{DriverKind, Limits, Message, Round};
use traffic::options::{Args, Connection, Measure};
use traffic::session::Side;
use traffic::test::{Test, Tuning};

ringbell_sim::libc_hooks!();

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: Args,
}

struct Fixture {
    sim: ringbell_sim::verbs::Device,
    device: Device,
    tests: Vec<(Test, Tuning)>,
    /// The bytes of an address and of a region, neither of which exists any more.
    address: Vec<u8>,
    region: Vec<u8>,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let sim = ringbell_sim::verbs::Device::attach(Profile::ROCE).unwrap();
    let device = Device::open_with(&Default::default()).unwrap();
    let test = |(measure, options): (Measure, &str)| {
        let words = "ringbell -t 4 -n 2".split(' ').chain(options.split(' '));
        let args = Command::parse_from(words).args;
        let test = Test::new(measure, &args).unwrap();
        let tuning = Tuning::new(&test, &args).unwrap();
        (test, tuning)
    };
    let tests = [
        (Measure::Bw, "write -s 64"),
        (Measure::Bw, "send -s 8,64 -q 2 --verify"),
        (Measure::Bw, "read -s 64 --verify"),
        (Measure::Bw, "send -c UD -a"),
        (Measure::Bw, "write -s 64 -b"),
        (Measure::Bw, "send -s 64 -c XRC"),
        (Measure::Bw, "read -s 64 -c DC"),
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
        limits: Limits {
            mtu: input.mostly(&[1024, 4096, 0]),
            outs: input.mostly(&[16, 3, 0]),
            window: input.mostly(&[4, 1, 0]),
        },
    };
    let addresses = |input: &mut Input| {
        let qps = 0..input.mostly(&[test.qp as u8]);
        qps.map(|_| damaged(input, &FIXTURE.address)).collect()
    };
    let mut script = vec![hello];
    if is_client {
        let driver = input.pick(&[DriverKind::Ringbell, DriverKind::Libmlx5]);
        script.push(Message::Open(driver));
    }
    script.push(Message::Queues {
        qps: addresses(input),
        regions: [(); 2].map(|()| damaged(input, &FIXTURE.region)),
    });
    if test.connection == Connection::Xrc {
        script.push(Message::Targets(addresses(input)));
    }
    script.push(Message::Ready);
    if !is_client {
        script.extend([Message::Ready, Message::Sent(Rate::default())]);
        return script;
    }
    for _ in 0..input.below(3) {
        let round = Round {
            size: input.mostly(&test.size),
            batch: input.mostly(&[1]),
            count: input.mostly(&[0, 1, 4, 5]),
            time: None,
        };
        script.extend([Message::Round(round), Message::EndOfRound, Message::Ready]);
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
            2 => lines[nth] = [b"ringbell/2 ", &input.bytes(len)[..], b"\n"].concat(),
            3 => lines[nth] = Message::Failed(input.any()).encode().unwrap(),
            4 => {
                let name = serde_json::to_string(&input.any::<String>()).unwrap();
                lines[nth] = format!("ringbell/2 {name}\n").into();
            }
            _ => drop(lines[nth].splice(at..end, input.bytes(len))),
        }
    }
    let stream = &mut &lines.concat()[..];
    std::iter::from_fn(|| Message::read(stream).inspect_err(check_printable).ok()).collect()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (input, fixture) = (&mut Input::new(data), &*FIXTURE);
    let ((test, tuning), serves) = (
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

    let side = Side::new(&fixture.device, test.clone(), tuning.clone());
    let result = match serves {
        true => (near.receive()).and_then(|hello| side.serve(&near, hello, &mut |_, _| Ok(()))),
        false => side.lead(&near, &[[DriverKind::Ringbell; 2]], &mut |_, _| Ok(())),
    };
    drop(near);

    let agreed = matches!(&said[0], Message::Hello { test: theirs, .. } if test.require_same(theirs).is_ok());
    let mut heard = std::iter::from_fn(|| far.receive().ok());
    assert!(agreed || !heard.any(|message| matches!(message, Message::Queues { .. })));
    match result {
        Ok(()) => assert!(agreed && (!serves || said.contains(&Message::Done))),
        Err(error) => check_printable(&error),
    }
    assert_eq!(fixture.sim.sim().take_violations(), []);
});
