//! Send rings that several QPs hold in turn.

use crate::rig::*;
use erdma::{
    Cq, Error, Payload, Qp, QpOptions, Remote, Request, SendRingPool, SendRingPoolOptions,
    SharedSendRing,
};
use erdma_model::Function;
use std::collections::HashMap;

/// QPs on one CQ, each connected to a peer of its own.
struct Crowd {
    qps: Vec<Qp<Function>>,
    cq: Cq<Function>,
    _peers: Vec<Qp<Function>>,
}

impl Crowd {
    fn new(a: &mut Node, b: &mut Node, rings: &[SharedSendRing], count: usize) -> Self {
        let options = |index: usize| QpOptions::sharing(&rings[index % rings.len()], 1);
        let (cq, peer_cq) = (a.cq(count * options(0).cq_entries()), b.cq(count * 5));
        let pair = |index| {
            let qp = a.qp(&cq, options(index)).unwrap();
            let peer = b.qp(&peer_cq, QpOptions::new(4, 1)).unwrap();
            connect((a, &qp), (b, &peer));
            (qp, peer)
        };
        let (qps, _peers) = (0..count).map(pair).unzip();
        Self { qps, cq, _peers }
    }

    fn reap(&mut self) {
        while let Some(completion) = self.cq.poll() {
            assert_eq!(completion.status(), Ok(()));
            let mut qps = self.qps.iter_mut();
            let qp = qps.find(|qp| qp.number() == completion.qp_number());
            qp.into_iter()
                .for_each(|qp| _ = qp.complete(&completion).unwrap());
        }
    }

    fn post(&mut self, index: usize) -> Result<(), Error> {
        let write = Request::write(Payload::Gather(&[]), Remote::default());
        Ok(self.qps[index].post_batch([write])?)
    }
}

#[test]
fn turns_are_taken_in_order() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let ring = [a.device.create_shared_send_ring(8, None).unwrap()];
    let mut crowd = Crowd::new(&mut a, &mut b, &ring, 3);
    let numbers: Vec<_> = crowd.qps.iter().map(|qp| Some(qp.number())).collect();
    let line = || (ring[0].holder(), ring[0].next_in_line());
    const BUSY: Result<(), Error> = Err(Error::Busy);

    assert_eq!(
        [0, 0, 1, 2, 0].map(|it| crowd.post(it)),
        [Ok(()), Ok(()), BUSY, BUSY, BUSY]
    );
    assert_eq!(line(), (numbers[0], numbers[1]));
    crowd.reap();
    assert_eq!(line(), (None, numbers[1]));
    assert_eq!([0, 2, 1].map(|it| crowd.post(it)), [BUSY, BUSY, Ok(())]);
    crowd.reap();
    crowd.qps[2].withdraw();
    assert_eq!([0, 1].map(|it| crowd.post(it)), [Ok(()), BUSY]);

    // A dropped holder keeps the ring until the adapter has destroyed it.
    drop(crowd.qps.drain(..2));
    assert_eq!((line(), crowd.post(0)), ((numbers[0], None), BUSY));
    a.settle();
    assert_eq!(crowd.post(0), Ok(()));
}

/// The model flags a WQE that is overwritten before it has completed.
#[test]
fn sixteen_active_qps_among_1024_all_make_progress() {
    const WRITES: u64 = 30;
    let fabric = Strict::with(|settings| settings.defer_work_requests = true);
    let (mut a, mut b) = fabric.pair();
    let new_ring = |_| a.device.create_shared_send_ring(32, None).unwrap();
    let rings: Vec<_> = (0..64).map(new_ring).collect();
    let mut crowd = Crowd::new(&mut a, &mut b, &rings, 1024);
    let (memory, target) = b.buffer(1024 * WRITES as usize * 8, ALL);
    let mut random = fastrand::Rng::with_seed(5);
    let mut idle: Vec<usize> = (0..1024).collect();
    random.shuffle(&mut idle);
    let mut active = Vec::new();
    let mut refusals = HashMap::new();
    while !(idle.is_empty() && active.is_empty()) {
        active.extend(
            idle.drain(idle.len().saturating_sub(16 - active.len())..)
                .map(|it| (it, 0)),
        );
        for (index, done) in &mut active {
            let words = (*done..WRITES).take(random.usize(1..8));
            let words: Vec<_> = words
                .map(|it| (*index as u64 * WRITES + it).to_le_bytes())
                .collect();
            let place = |word: &[u8; 8]| target.remote().offset(u64::from_le_bytes(*word) * 8);
            let batch = words
                .iter()
                .map(|it| Request::write(Payload::Inline(it), place(it)));
            let outcome = crowd.qps[*index].post_batch(batch);
            *done += outcome.map_or_else(|it| it.posted, |()| words.len()) as u64;
            let waited = refusals.entry(*index).or_insert(0);
            *waited = if outcome.is_err_and(|it| it.error == Error::Busy) {
                *waited + 1
            } else {
                0
            };
            assert!(*waited < 100, "QP {index} starves");
        }
        active.retain(|&(_, done)| done < WRITES);
        (0..random.usize(..120)).for_each(|_| _ = fabric.0.step());
        crowd.reap();
    }
    fabric.0.run();
    crowd.reap();
    assert!((0..1024 * WRITES).all(|word| memory.read_value(word as usize * 8) == Ok(word)));
    assert!(rings.iter().all(|ring| ring.holder().is_none()));
}

#[test]
fn sharing_takes_a_sixteenth_of_the_frames() {
    const WQEBBS: usize = 512;
    let send_frames = |sharing: Option<usize>| {
        let fabric = Strict::new();
        let mut node = fabric.node(1);
        let cqs: Vec<_> = (0..16).map(|_| node.cq(65_536)).collect();
        let before = node.function.frames_in_use();
        let new_ring = |_| node.device.create_shared_send_ring(WQEBBS, None).unwrap();
        let rings: Vec<_> = (0..sharing.unwrap_or(0)).map(new_ring).collect();
        let new_qp = |index: usize| {
            let options = match sharing {
                Some(count) => QpOptions::sharing(&rings[index % count], 1),
                None => QpOptions::new(WQEBBS, 1),
            };
            node.qp(&cqs[index % 16], options).unwrap()
        };
        let _qps: Vec<_> = (0..1024).map(new_qp).collect();
        let (receive_rings, records) = (1024, 2 * 1024 / 64);
        node.function.frames_in_use() - before - receive_rings - records
    };
    assert_eq!((send_frames(None), send_frames(Some(64))), (4096, 256));
}

#[test]
fn a_sharing_qp_cannot_have_send_memory_of_its_own() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let (cq, ring) = (
        node.cq(8),
        node.device.create_shared_send_ring(4, None).unwrap(),
    );
    let options = QpOptions::sharing(&ring, 1).send_memory(node.memory(1));
    assert!(matches!(node.qp(&cq, options), Err(Error::Invalid(_))));
}

#[test]
fn a_pool_of_rings_grows_by_units_and_shrinks_to_its_minimum() {
    const FRAMES_PER_RING: usize = 4;
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (cq, mut options) = (a.cq(32_768), SendRingPoolOptions::new(512, 3));
    (options.unit, options.min, options.max) = (2, 1, 7);
    let before = a.function.frames_in_use();
    let mut pool = SendRingPool::new(&a.device, options).unwrap();
    let mut qps = Vec::new();
    for count in 1..=24_usize {
        let options = QpOptions::sharing(&pool.take(&a.device).unwrap(), 1);
        qps.push(a.qp(&cq, options).unwrap());
        assert_eq!(pool.size(), 2 * count.div_ceil(6).min(3), "{count} QPs");
    }
    let receive_rings = qps.len();
    assert_eq!(
        a.function.frames_in_use() - before,
        6 * FRAMES_PER_RING + receive_rings
    );

    // Past the maximum the QPs are spread evenly, so six can hold a ring each.
    let peers: Vec<_> = (0..6).map(|_| b.end(QpOptions::new(4, 1))).collect();
    for (qp, peer) in qps[18..].iter_mut().zip(&peers) {
        connect((&mut a, qp), (&mut b, &peer.qp));
        qp.post(Request::write(Payload::Gather(&[]), Remote::default()))
            .unwrap();
    }

    // A unit stays until the adapter has destroyed the last of its QPs.
    qps.truncate(13);
    a.settle();
    qps.truncate(12);
    assert_eq!(pool.size(), 6);
    a.settle();
    assert_eq!(pool.size(), 4);
    qps.clear();
    a.settle();
    assert_eq!(
        (pool.size(), a.function.frames_in_use() - before),
        (2, 2 * FRAMES_PER_RING)
    );
    assert!(matches!(pool.take(&b.device), Err(Error::Invalid(_))));
    drop(pool);
    assert_eq!(a.function.frames_in_use(), before);
}

#[test]
fn a_pool_of_rings_that_cannot_grow_keeps_no_part_of_a_unit() {
    let fabric = Strict::new();
    let node = fabric.node(1);
    let mut options = SendRingPoolOptions::new(4, 1);
    options.unit = 3;
    let mut pool = SendRingPool::new(&node.device, options).unwrap();
    let before = node.census();
    node.function.fail_allocation(Some(2));
    assert_eq!(pool.take(&node.device).err(), Some(Error::OutOfMemory));
    assert_eq!((pool.size(), node.census()), (0, before));
    for (unit, min, max) in [(0, 0, 9), (4, 0, 3), (2, 3, 3)] {
        (options.unit, options.min, options.max) = (unit, min, max);
        assert!(matches!(
            SendRingPool::new(&node.device, options),
            Err(Error::Invalid(_))
        ));
    }
}
