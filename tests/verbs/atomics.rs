//! Atomics are offered only where the device reports them.

use ringbell::{Access, PostError, RC};
use ringbell_sim::{AtomicReply, Profile};

use crate::{Rig, connect, contents};

#[test]
fn a_device_with_big_endian_replies_has_no_atomics() {
    let rig = Rig::new(Profile {
        atomic_reply: AtomicReply::BigEndian,
        ..Profile::INFINIBAND
    });
    let region = rig.device.allocate(64, Access::all()).unwrap();
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let [mut qp, mut peer] =
        [(); 2].map(|()| rig.device.queue_pair::<RC>().create(&mut cq).unwrap().0);
    connect(&mut qp, &mut peer);
    assert_eq!(qp.atomics(), None);

    let (result, target) = (region.slice(0..8).unwrap(), region.remote().at(8).unwrap());
    let refused = Err(PostError::AtomicsUnsupported);
    let mut batch = qp.batch();
    assert_eq!(batch.fetch_add(result, target, 1).push(), refused);
    assert_eq!(batch.compare_swap(result, target, 0, 1).push(), refused);
    batch.read(result, target).signal(1).push().unwrap();
    batch.ring();
    assert_eq!(rig.succeeded(&mut cq), [1]);
    assert_eq!(contents::<16>(&region, 0), [0; 16]);
}
