//! Every kind of work request, with the data checked on arrival.

use crate::rig::*;
use erdma::{
    Access, Error, Fault, MAX_INLINE_BYTES, MAX_SGES, Operation, Payload, QpOptions, Queue, Remote,
    Request, Sge,
};

const NOTHING: Payload = Payload::Gather(&[]);

#[test]
fn inline_sends_and_writes_of_every_length_arrive() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let (memory, region) = b.buffer(4096, ALL);
    for length in 0..=MAX_INLINE_BYTES {
        let data = noise(length as u64, length);
        far.qp.post_receive(region.sge(..128).unwrap(), 0).unwrap();
        far.qp.ring();
        let write = Request::write(Payload::Inline(&data), region.remote().offset(200));
        let send = Request::send(Payload::Inline(&data)).signalled();
        assert_eq!(write.wqebbs(), (32 + length).div_ceil(32));
        assert_eq!(send.wqebbs(), (16 + length).div_ceil(32));
        near.qp.post_batch([write, send]).unwrap();
        assert_eq!(near.qp.send_room(), 64 - write.wqebbs() - send.wqebbs());

        assert_eq!(near.one().operation(), Operation::Send);
        assert_eq!(near.qp.send_room(), 64);
        let received = far.one();
        assert_eq!(received.queue(), Queue::Receive);
        assert_eq!(
            (received.length() as usize, received.immediate()),
            (length, None)
        );
        assert_eq!(bytes(&memory, 0, length), data);
        assert_eq!(bytes(&memory, 200, length), data);
    }
}

#[test]
fn gathers_and_immediates_arrive() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let (mut source_memory, source) = a.buffer(32768, Access::empty());
    let (memory, target) = b.buffer(65536, ALL);
    let data = noise(1, 32768);
    source_memory.write(0, &data).unwrap();
    for count in 0..=MAX_SGES {
        let ranges = (0..count)
            .rev()
            .map(|index| index * 5000..index * 5000 + 4500);
        let sges: Vec<_> = ranges.clone().map(|it| source.sge(it).unwrap()).collect();
        let expected: Vec<u8> = ranges.flat_map(|it| &data[it]).copied().collect();
        far.qp
            .post_receive(target.sge(..32768).unwrap(), 1)
            .unwrap();
        far.qp.post_receive(Sge::EMPTY, 2).unwrap();
        far.qp.ring();
        let send = Request::send_with_immediate(&sges[..], 0x0102_0304);
        let upper = target.remote().offset(32768);
        let write = Request::write_with_immediate(&sges[..], upper, 0xa1b2_c3d4);
        near.qp.post_batch([send, write.signalled()]).unwrap();

        assert_eq!(near.one().operation(), Operation::Write);
        let seen = far.reap().into_iter();
        let seen: Vec<_> = seen
            .map(|(token, it)| (token, it.operation(), it.immediate()))
            .collect();
        let first = (1, Operation::Receive, Some(0x0102_0304));
        assert_eq!(
            seen,
            [first, (2, Operation::ReceiveWrite, Some(0xa1b2_c3d4))]
        );
        assert_eq!(bytes(&memory, 0, expected.len()), expected);
        assert_eq!(bytes(&memory, 32768, expected.len()), expected);
    }
}

#[test]
fn a_fenced_write_returns_what_a_read_fetched() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link(&mut a, &mut b);
    let (_, sink) = a.buffer(10_000, Access::READ_SINK);
    let (mut memory, source) = b.buffer(20_000, ALL);
    let data = noise(2, 10_000);
    memory.write(0, &data).unwrap();
    let whole = sink.sge(..).unwrap();
    let read = Request::read(whole, source.remote()).signalled();
    let write = Request::write(&whole, source.remote().offset(10_000)).fenced();
    near.qp.post_batch([read, write]).unwrap();
    assert_eq!(near.one().operation(), Operation::Read);
    assert_eq!(bytes(&memory, 10_000, 10_000), data);
}

#[test]
fn atomics_give_the_old_value() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link(&mut a, &mut b);
    let (old, results) = a.buffer(8, Access::LOCAL_WRITE);
    let (word, target) = b.buffer(8, Access::REMOTE_ATOMIC);
    let (result, target) = (results.sge(..).unwrap(), target.remote());
    let cases = [
        (
            Request::fetch_and_add(result, target, 5),
            Operation::FetchAndAdd,
            0,
            5,
        ),
        (
            Request::compare_and_swap(result, target, 4, 9),
            Operation::CompareAndSwap,
            5,
            5,
        ),
        (
            Request::compare_and_swap(result, target, 5, 1 << 40),
            Operation::CompareAndSwap,
            5,
            1 << 40,
        ),
    ];
    for (request, operation, before, after) in cases {
        near.qp.post_batch([request.signalled()]).unwrap();
        assert_eq!(near.one().operation(), operation);
        assert_eq!(old.read_value::<u64>(0), Ok(before));
        assert_eq!(word.read_value::<u64>(0), Ok(after));
    }
    let short = Request::fetch_and_add(results.sge(..4).unwrap(), target, 1);
    assert!(matches!(near.qp.post(short), Err(Error::Invalid(_))));
}

#[test]
fn atomics_are_refused_where_the_adapter_has_none() {
    let fabric = Strict::with(|settings| settings.atomics = false);
    let mut node = fabric.node(1);
    let mut end = node.end(QpOptions::new(4, 1));
    let (_, results) = node.buffer(8, ALL);
    let add = Request::fetch_and_add(results.sge(..).unwrap(), Remote::default(), 1);
    assert_eq!(end.qp.post(add), Err(Error::Unsupported("atomics")));
}

#[test]
fn a_fast_region_is_invalidated_in_each_of_three_ways() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let mut fast = a.fast_region(512);
    let memory = a.memory(2 << 20);
    let (mut source_memory, source) = b.buffer(2 << 20, ALL);
    let mut keys = Vec::new();
    for (seed, range) in (0..).zip([0..1, 4095..16384, 4095..16385, 1..2 << 20]) {
        let mut fill = |seed| {
            let data = noise(seed, range.len());
            source_memory.write(0, &data).unwrap();
            data
        };
        // The model refuses to register a region that is valid, so each step checks the last.
        let data = fill(seed);
        fast.map(&memory, range.clone(), Access::READ_SINK).unwrap();
        keys.push(fast.key());
        let read = Request::read_with_invalidate(fast.sge(..).unwrap(), source.remote());
        near.qp
            .post_batch([Request::register(&fast), read.signalled()])
            .unwrap();
        near.one();
        assert_eq!(bytes(&memory, range.start, range.len()), data);

        let data = fill(seed + 100);
        fast.map(&memory, range.clone(), Access::REMOTE_WRITE)
            .unwrap();
        near.qp.post_receive(Sge::EMPTY, 0).unwrap();
        near.qp
            .post_batch([Request::register(&fast).signalled()])
            .unwrap();
        assert_eq!(near.one().operation(), Operation::Register);
        let all = source.sge(..range.len()).unwrap();
        let done = Request::send_with_invalidate(NOTHING, fast.key()).signalled();
        far.qp
            .post_batch([Request::write(&all, fast.remote()), done])
            .unwrap();
        far.one();
        assert_eq!(near.one().invalidated_key(), Some(fast.key()));
        assert_eq!(bytes(&memory, range.start, range.len()), data);

        fast.map(&memory, range, Access::empty()).unwrap();
        let invalidate = Request::invalidate(&fast).signalled();
        near.qp
            .post_batch([Request::register(&fast), invalidate])
            .unwrap();
        assert_eq!(near.one().operation(), Operation::Invalidate);
    }
    assert!(keys.windows(2).all(|pair| pair[0] != pair[1]));

    near.qp
        .post_batch([Request::write(&fast.sge(..1).unwrap(), source.remote())])
        .unwrap();
    assert_eq!(near.statuses(), [(0, Err(Fault::BadKey))]);
    assert_eq!(fabric.0.take_violations().len(), 1);
}

#[test]
fn bus_addresses_work_through_the_unsafe_calls() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link(&mut a, &mut b);
    let mut memory = a.memory(8 * 4096);
    let pages = memory.pages().to_vec();
    let target = b.memory(4096);
    // SAFETY: the peer is this test.
    let everything = b.run(|device, pd| unsafe { device.create_dma_region(pd, ALL) });
    let everything = everything.unwrap();
    let remote = everything.remote(target.pages()[0].bus);
    // SAFETY: there is no remote right.
    let local = a.run(|device, pd| unsafe { device.create_dma_region(pd, Access::empty()) });
    let local = local.unwrap();
    let mut fast = a.fast_region(8);
    for (seed, key) in (0..).zip([near.qp.dma_key(), local.key()]) {
        let data = noise(seed, 4096);
        memory.write(0, &data).unwrap();
        // SAFETY: `memory` outlives the requests, which complete below.
        let source = unsafe { Sge::from_bus(pages[0].bus, 4096, key) };
        let backwards = pages.iter().rev().map(|page| page.bus);
        // SAFETY: as above.
        unsafe { fast.map_pages(backwards, 0, 6 * 4096, Access::READ_SINK) }.unwrap();
        let read = Request::read_with_invalidate(fast.sge(4096..8192).unwrap(), remote);
        let batch = [
            Request::write(&source, remote),
            Request::register(&fast),
            read.signalled(),
        ];
        near.qp.post_batch(batch).unwrap();
        near.one();
        assert_eq!(bytes(&memory, 6 * 4096, 4096), data);
    }
}

#[test]
fn a_batch_rings_once_and_says_how_far_it_got() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link_with(&mut a, &mut b, QpOptions::new(8, 1));
    let empty = Request::write(NOTHING, Remote::default());
    let before = a.function.counters();
    let failure = near
        .qp
        .post_batch((0..20).map(|token| empty.token(token).signalled()));
    let failure = failure.unwrap_err();
    assert_eq!((failure.posted, failure.error), (8, Error::QueueFull));
    near.qp.ring();
    assert_eq!(
        near.statuses(),
        Vec::from_iter((0..8).map(|token| (token, Ok(()))))
    );
    let after = a.function.counters();
    assert_eq!(after.doorbells - before.doorbells, 1);
    assert_eq!(after.register_reads, before.register_reads);

    assert!(!near.qp.signal_last());
    near.qp.post(empty.token(1)).unwrap();
    near.qp
        .post(Request::write(Payload::Inline(&[]), Remote::default()).token(2))
        .unwrap();
    assert!(near.qp.signal_last());
    assert_eq!(near.statuses(), []);
    near.qp.ring();
    assert_eq!(near.statuses(), [(2, Ok(()))]);
    assert_eq!(near.qp.send_room(), 8);
}

#[test]
fn requests_past_a_limit_change_nothing() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let mut end = node.end(QpOptions::new(8, 1));
    // SAFETY: no request with it is accepted.
    let huge = unsafe { Sge::from_bus(0, u32::MAX, end.qp.dma_key()) };
    let payloads = [
        Payload::Inline(&[0; MAX_INLINE_BYTES + 1]),
        Payload::Inline(&[0; 256]),
        Payload::Gather(&[Sge::EMPTY; MAX_SGES + 1]),
        Payload::Gather(&[huge, huge]),
    ];
    for payload in payloads {
        for request in [
            Request::send(payload),
            Request::write(payload, Remote::default()),
        ] {
            assert!(matches!(end.qp.post(request), Err(Error::TooLarge { .. })));
        }
    }
    let mut fast = node.fast_region(2);
    let too_many = fast.map(&node.memory(3 * 4096), 1..8193, ALL);
    assert!(matches!(too_many, Err(Error::TooLarge { limit: 2, .. })));
    assert!(matches!(
        end.qp.post(Request::register(&fast)),
        Err(Error::Invalid(_))
    ));
    assert_eq!(end.qp.send_room(), 8);

    assert_eq!(end.qp.post_receive(Sge::EMPTY, 0), Ok(()));
    assert_eq!(end.qp.post_receive(Sge::EMPTY, 0), Err(Error::QueueFull));
}
