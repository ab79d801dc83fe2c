//! A function has one device, and nothing of one device works on another.

use crate::rig::*;
use erdma::{Device, Error, Fault, Payload, Remote, Request};

#[test]
fn a_function_cannot_be_opened_twice() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let function = node.function.clone();
    let open = || Device::open(function.clone(), Default::default()).err();
    let _cq = node.cq(1);
    let before = node.census();
    for _ in 0..2 {
        assert!(matches!(open(), Some(Error::Invalid(_))));
        assert_eq!(node.census(), before);
    }
    node.device.close().unwrap();
    assert_eq!(open(), None);
}

#[test]
fn keys_and_completions_of_a_closed_device_do_not_work_on_the_next() {
    let fabric = Strict::new();
    let write = Request::write(Payload::Gather(&[]), Remote::default()).signalled();
    let [function, peer] = [1, 2].map(|number| fabric.function(number));
    let start = || {
        let [mut a, mut b] =
            [&function, &peer].map(|it| Node::open(it.clone(), Default::default()));
        let (mut near, far) = link(&mut a, &mut b);
        let (region, fast) = (a.buffer(64, ALL).1, a.fast_region(1));
        near.qp.post_batch([write]).unwrap();
        ((a, b), (near, far), region, fast)
    };
    let (old, (mut old_near, _), old_region, old_fast) = start();
    let old_completion = old_near.one();
    drop(old);

    let ((_a, mut b), (mut near, _far), region, _fast) = start();
    assert_eq!(old_completion.qp_number(), near.qp.number());
    assert!(near.qp.complete(&old_completion).is_err());
    near.one();

    let invalidated = near.qp.post(Request::invalidate(&old_fast));
    assert!(matches!(invalidated, Err(Error::Invalid(_))));

    assert_eq!(old_region.remote().key, region.remote().key);
    let (_, target) = b.buffer(64, ALL);
    let stale = old_region.sge(..).unwrap();
    near.qp
        .post_batch([Request::write(&stale, target.remote())])
        .unwrap();
    assert_eq!(near.statuses(), [(0, Err(Fault::OutOfBounds))]);
    assert_eq!(fabric.0.take_violations().len(), 1);
}
