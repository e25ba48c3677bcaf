//! The checks of DC, XRC, memory windows and timestamps.

use anyhow::{Result, ensure};
use ringbell::verbs::{
    CompletionOptions, CompletionQueue, Device, Error, Path, QueuePair, Region, SharedReceiveQueue,
    internal,
};
use ringbell::{
    Access, Completion, DC, Inline, Outcome, RC, Routed, WindowType, XRC, XrcDestination,
};
use std::time::{Duration, Instant};

pub const PATIENCE: Duration = Duration::from_secs(5);

pub fn next(cq: &mut CompletionQueue) -> Result<Outcome> {
    let start = Instant::now();
    loop {
        if let Some(outcome) = cq.poll_one() {
            return Ok(outcome);
        }
        ensure!(start.elapsed() < PATIENCE, "no completion came");
        std::thread::yield_now();
    }
}

pub fn require_atomics(device: &Device) -> Result<(), Error> {
    let has_them = internal::attributes(device).atomic_cap != ringbell::verbs::sys::IBV_ATOMIC_NONE;
    has_them.then_some(()).ok_or(Error::Unsupported("atomics"))
}

/// The next completions, by id.
fn successes(cq: &mut CompletionQueue, count: usize) -> Result<Vec<Completion>> {
    let mut all = (0..count)
        .map(|_| Ok(next(cq)??))
        .collect::<Result<Vec<_>>>()?;
    all.sort_by_key(Completion::id);
    Ok(all)
}

fn holds(region: &Region, offset: usize, expected: &[u8], after: &str) -> Result<()> {
    let mut found = vec![0; expected.len()];
    region.read(offset, &mut found)?;
    ensure!(found == expected, "WRONG DATA after {after}");
    Ok(())
}

fn every_operation<T: Routed>(
    device: &Device,
    (qp, to): (&mut QueuePair<T>, &T::Destination),
    receives: &mut SharedReceiveQueue,
    cq: &mut CompletionQueue,
) -> Result<()> {
    const LEN: usize = 5000;
    let atomics = require_atomics(device).is_ok();
    let mut rights = Access::REMOTE_WRITE | Access::REMOTE_READ;
    rights.set(Access::REMOTE_ATOMIC, atomics);
    let (near, far) = (
        device.allocate(4 * LEN, rights)?,
        device.allocate(4 * LEN, rights)?,
    );
    let at = |offset: usize| far.remote().at(offset as u64);
    // Enough to pass the end of each ring several times.
    for round in 0..100_u32 {
        let data: Vec<_> = (0..LEN as u32).map(|nth| (nth * 7 + round) as u8).collect();
        near.write(0, &data)?;
        let mut batch = receives.batch();
        batch.push(far.slice(LEN..2 * LEN)?, 0)?;
        batch.push(far.slice(2 * LEN..3 * LEN)?, 1)?;
        batch.push(far.slice(0..0)?, 2)?;
        batch.ring();

        let (mut batch, whole) = (qp.batch(), near.slice(..LEN)?);
        batch.to(to).send(whole).push()?;
        batch
            .to(to)
            .send(Inline(&data[..20]))
            .immediate(round)
            .push()?;
        batch.to(to).write(whole, at(0)?).immediate(!round).push()?;
        batch
            .to(to)
            .read(near.slice(LEN..2 * LEN)?, at(0)?)
            .signal(3)
            .push()?;
        batch.ring();
        let done = successes(cq, 4)?;
        let seen: Vec<_> = done.iter().map(|it| (it.bytes(), it.immediate())).collect();
        let len = LEN as u32;
        let expected = [
            (len, None),
            (20, Some(round)),
            (len, Some(!round)),
            (len, None),
        ];
        ensure!(seen == expected, "wrong completions: {done:?}");
        holds(&far, LEN, &data, "a SEND")?;
        holds(&far, 2 * LEN, &data[..20], "an inline SEND")?;
        holds(&far, 0, &data, "a WRITE")?;
        holds(&near, LEN, &data, "a READ")?;

        if atomics {
            let (word, old) = (at(3 * LEN)?, 3 * u64::from(round));
            let result = |nth: usize| near.slice(3 * LEN + 8 * nth..3 * LEN + 8 * nth + 8);
            qp.batch().to(to).fetch_add(result(0)?, word, 1).push()?;
            (qp.batch()
                .to(to)
                .compare_swap(result(1)?, word, old + 1, old + 3))
            .signal(0)
            .push()?;
            successes(cq, 1)?;
            holds(
                &near,
                3 * LEN,
                &[old, old + 1].map(u64::to_ne_bytes).concat(),
                "atomics",
            )?;
        }
    }
    Ok(())
}

pub fn dc(device: &Device) -> Result<()> {
    const KEY: u64 = 0x0123_4567_89ab_cdef;
    let mut cq = device.completion_queue(512)?;
    let mut receives = device.shared_receive_queue(&Default::default())?;
    let target = device.dc_target(&receives, &mut cq, KEY)?;
    let mut qp = device.queue_pair::<DC>().create_sender(&mut cq)?;
    let to = qp.destination(&target.address(), KEY, &Path::default())?;
    every_operation(device, (&mut qp, &to), &mut receives, &mut cq)
}

pub fn xrc(device: &Device) -> Result<()> {
    let (domain, mut cq) = (device.xrc_domain(None)?, device.completion_queue(512)?);
    // With two, a completion must find the right one.
    let _other = domain.receive_queue(&mut cq, &Default::default())?;
    let (mut receives, number) = domain.receive_queue(&mut cq, &Default::default())?;
    let mut qp = device.queue_pair::<XRC>().create_sender(&mut cq)?;
    let target = domain.accept(&qp.address(), &Path::default())?;
    qp.connect_with(&target.address(), &Path::default())?;
    let to = XrcDestination::new(number);
    every_operation(device, (&mut qp, &to), &mut receives, &mut cq)
}

pub fn windows(device: &Device) -> Result<()> {
    let region = device.allocate(4096, Access::LOCAL_WRITE | Access::WINDOWS)?;
    let mut window = device.window(WindowType::Two)?;
    let mut cq = device.completion_queue(512)?;
    let (mut owner, mut receives) = device.queue_pair::<RC>().create(&mut cq)?;
    let mut guest = device.queue_pair::<RC>().create_sender(&mut cq)?;
    owner.connect(&guest.address())?;
    guest.connect(&owner.address())?;

    for (start, by_guest) in [(64, false), (1024, true), (2048, false)] {
        let binding = window.binding(&region, start..start + 64, Access::REMOTE_WRITE)?;
        owner.batch().bind(binding).signal(0).push()?;
        successes(&mut cq, 1)?;
        let to = binding.remote().at(8)?;
        guest
            .batch()
            .write(Inline(b"through"), to)
            .signal(0)
            .push()?;
        successes(&mut cq, 1)?;
        holds(&region, start + 8, b"through", "a WRITE through a window")?;
        if by_guest {
            receives.batch().push(region.slice(0..8)?, 0)?;
            guest
                .batch()
                .send_invalidate(Inline(b"closed"), window.key())
                .push()?;
            let closed = successes(&mut cq, 1)?[0].invalidated();
            ensure!(closed == Some(window.key()), "the SEND closed {closed:?}");
        } else {
            owner.batch().invalidate(window.key()).signal(0).push()?;
            successes(&mut cq, 1)?;
        }
    }
    Ok(())
}

pub fn timestamps(device: &Device) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(50);
    let options = CompletionOptions {
        timestamps: true,
        ..Default::default()
    };
    let mut cq = device.completion_queue_with(256, &options)?;
    let mut qp = device.queue_pair::<RC>().create_sender(&mut cq)?;
    qp.connect(&qp.address())?;
    let region = device.allocate(8, Access::REMOTE_WRITE)?;
    let mut stamp = || {
        qp.batch()
            .write(Inline(&[1]), region.remote().at(0)?)
            .signal(0)
            .push()?;
        let stamp = next(&mut cq)??.timestamp();
        anyhow::Ok(cq.clock()?.nanoseconds(stamp))
    };
    let (start, first) = (Instant::now(), stamp()?);
    std::thread::sleep(PAUSE);
    let between = Duration::from_nanos(stamp()?.wrapping_sub(first));
    ensure!(
        (PAUSE.mul_f64(0.99)..start.elapsed().mul_f64(1.01)).contains(&between),
        "two stamps are {between:?} apart, around a pause of {PAUSE:?}"
    );
    Ok(())
}
