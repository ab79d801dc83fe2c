//! A pool's pages in work requests.
#![forbid(unsafe_code)]

use crate::rig::*;
use erdma::{Access, Error, MAX_SGES, PAGE_SIZE, Pool, PoolOptions, Request};
use erdma_model::Function;

fn pool(node: &Node, unit: usize) -> Pool<Function> {
    Pool::new(node.function.clone(), PoolOptions::new(unit, 0, 64)).unwrap()
}

#[test]
fn leases_are_sent_received_written_and_read_into() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let (mut ours, mut theirs) = (pool(&a, 3), pool(&b, 16));
    let [source, sink] = [10, 10].map(|pages| ours.attach(pages).unwrap());
    let (inbox, range) = (theirs.attach(10).unwrap(), 7..10 * PAGE_SIZE - 9);
    let data = noise(1, range.len());
    ours.write(&source, range.start, &data).unwrap();
    let holds_data = |pool: &Pool<Function>, lease, offset| {
        let mut found = vec![0; data.len()];
        pool.read(lease, offset, &mut found).unwrap();
        found == data
    };

    let buffer = theirs.bytes(&inbox, 1.., far.qp.dma_key()).unwrap();
    far.qp.post_receive_leased(&buffer, 0).unwrap();
    far.qp.ring();
    let (_memory, target) = b.buffer(data.len(), ALL);
    let bytes = ours.bytes(&source, range, near.qp.dma_key()).unwrap();
    let mut region = a.fast_region(10);
    region
        .map_lease(&ours, &sink, 3..3 + data.len(), Access::READ_SINK)
        .unwrap();
    let requests = [
        Request::send(&bytes),
        Request::write(&bytes, target.remote()),
        Request::register(&region),
        Request::read_with_invalidate(region.sge(..).unwrap(), target.remote()).signalled(),
    ];
    near.qp.post_batch(requests).unwrap();
    near.one();
    assert_eq!(far.one().length() as usize, data.len());
    assert!(holds_data(&theirs, &inbox, 1) && holds_data(&ours, &sink, 3));
}

/// The model flags any access to a frame that has been released.
#[test]
fn pages_outlast_their_pool_while_work_needs_them() {
    let fabric = Strict::with(|settings| settings.defer_work_requests = true);
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let before = [&a, &b].map(|it| it.function.frames_in_use());
    let held = || [(&a, 0), (&b, 1)].map(|(it, at)| it.function.frames_in_use() - before[at]);
    let (mut ours, mut theirs) = (pool(&a, 2), pool(&b, 4));
    let (source, inbox) = (ours.attach(3).unwrap(), theirs.attach(3).unwrap());
    let buffer = theirs.bytes(&inbox, .., far.qp.dma_key()).unwrap();
    far.qp.post_receive_leased(&buffer, 0).unwrap();
    far.qp.ring();
    let bytes = ours.bytes(&source, .., near.qp.dma_key()).unwrap();
    near.qp
        .post_batch([Request::send(&bytes).signalled()])
        .unwrap();
    drop((ours, theirs));
    assert_eq!(held(), [4, 4]);

    fabric.0.run();
    near.one();
    far.one();
    assert_eq!(held(), [0, 4]);
    let mut next = pool(&b, 1);
    let inbox = next.attach(1).unwrap();
    let buffer = next.bytes(&inbox, .., far.qp.dma_key()).unwrap();
    far.qp.post_receive_leased(&buffer, 0).unwrap();
    assert_eq!(held(), [0, 1]);
}

#[test]
fn bytes_that_a_request_cannot_name_are_refused() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let (mut scattered, key) = (pool(&a, 1), near.qp.dma_key());
    let lease = scattered.attach(MAX_SGES + 1).unwrap();
    let bytes = |range| scattered.bytes(&lease, range, key);
    assert!(matches!(
        bytes(0..MAX_SGES * PAGE_SIZE + 1),
        Err(Error::TooLarge { .. })
    ));
    assert_eq!(bytes(0..1 << 20).err(), Some(Error::OutOfBounds));
    assert!(matches!(
        pool(&a, 1).bytes(&lease, .., key),
        Err(Error::Invalid(_))
    ));
    let two_runs = bytes(1..PAGE_SIZE + 1).unwrap();
    assert!(matches!(
        near.qp.post_receive_leased(&two_runs, 0),
        Err(Error::TooLarge { .. })
    ));

    // The peer's function is in another bus domain.
    let foreign = bytes(0..1).unwrap();
    for refused in [
        far.qp.post(Request::send(&foreign)),
        far.qp.post_receive_leased(&foreign, 0),
    ] {
        assert!(matches!(refused, Err(Error::Invalid(_))));
    }
}
