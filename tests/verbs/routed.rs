//! DC and XRC, whose requests each name their destination.

use ringbell::verbs::{CompletionQueue, QueuePair, SharedReceiveQueue};
use ringbell::{Access, DC, Inline, PostError, Routed, XRC, XrcDestination};
use ringbell_sim::Profile;

use crate::{Rig, contents};

fn assert_every_operation<T: Routed>(
    rig: &Rig,
    (qp, to): (&mut QueuePair<T>, &T::Destination),
    receives: &mut SharedReceiveQueue,
    cq: &mut CompletionQueue,
) -> Result<(), PostError> {
    let [near, far] = [(); 2].map(|()| rig.device.allocate(256, Access::all()).unwrap());
    let at = |offset| far.remote().at(offset);
    // Enough to pass the end of each ring.
    for round in 0..200 {
        let count = 3 * u64::from(round);
        near.write(0, &[round; 100])?;
        receives.batch().push(far.slice(200..)?, 0)?;
        let mut batch = qp.batch();
        batch.to(to).send(Inline(&[!round; 20])).push()?;
        batch.to(to).write(near.slice(..100)?, at(0)?).push()?;
        batch.to(to).read(near.slice(100..108)?, at(92)?).push()?;
        let add = batch.to(to).fetch_add(near.slice(112..120)?, at(104)?, 1);
        add.push()?;
        let result = near.slice(120..128)?;
        let swap = (batch.to(to)).compare_swap(result, at(104)?, count + 1, count + 3);
        swap.signal(1).push()?;

        let beyond = batch.to(to).write(near.slice(..100)?, at(157)?).push();
        assert_eq!(beyond, Err(PostError::RemoteOutOfBounds));
        batch.ring();
        assert_eq!(rig.succeeded(cq), [0, 1]);
        assert_eq!(contents(&far, 200), [!round; 20]);
        assert_eq!(contents(&near, 100), [round; 8]);
        let olds = [112, 120].map(|at| u64::from_ne_bytes(contents(&near, at)));
        assert_eq!(olds, [count, count + 1]);
    }
    Ok(())
}

#[test]
fn dc_carries_every_operation() {
    const KEY: u64 = 0x0123_4567_89ab_cdef;
    for profile in [Profile::INFINIBAND, Profile::ROCE] {
        let rig = Rig::new(profile);
        let (device, mut cq) = (&rig.device, rig.device.completion_queue(512).unwrap());
        let mut receives = device.shared_receive_queue(&Default::default()).unwrap();
        let target = device.dc_target(&receives, &mut cq, KEY).unwrap();
        let mut qp = device.queue_pair::<DC>().create_sender(&mut cq).unwrap();
        let to = (qp.destination(&target.address(), KEY, &Default::default())).unwrap();
        assert_every_operation(&rig, (&mut qp, &to), &mut receives, &mut cq).unwrap();
    }
}

#[test]
fn xrc_carries_every_operation_to_the_queue_that_it_names() {
    let rig = Rig::new(Profile::INFINIBAND);
    let (device, mut cq) = (&rig.device, rig.device.completion_queue(1024).unwrap());
    let (domain, path) = (device.xrc_domain(None).unwrap(), Default::default());
    let queues = [(); 2].map(|()| domain.receive_queue(&mut cq, &Default::default()).unwrap());
    let mut qp = device.queue_pair::<XRC>().create_sender(&mut cq).unwrap();
    let target = domain.accept(&qp.address(), &path).unwrap();
    qp.connect_with(&target.address(), &path).unwrap();
    for (mut receives, number) in queues {
        let to = XrcDestination::new(number);
        assert_every_operation(&rig, (&mut qp, &to), &mut receives, &mut cq).unwrap();

        // Its last message is reported when it goes, and its room comes back.
        receives.batch().push(&[], 5).unwrap();
        qp.batch().to(&to).send(Inline(&[])).push().unwrap();
        rig.nic.sim().run();
        let (room, mut ids) = (cq.unreserved() + receives.depth(), Vec::new());
        drop(receives);
        cq.reap(|outcome| ids.push(outcome.unwrap().id()));
        assert_eq!((ids, cq.unreserved()), (vec![5], room));
        while !qp.drain() {
            rig.settle(&mut cq);
        }
    }
}
