//! Ring indexing, over scattered and lent pages.

use crate::rig::*;
use erdma::{
    CqOptions, Error, MAX_SEND_WQEBBS, Machine, Memory, PAGE_SIZE, Page, Payload, QpOptions,
    Remote, Request, Sge,
};
use std::collections::VecDeque;

const WQEBBS_PER_PAGE: usize = PAGE_SIZE / 32;

#[test]
fn the_deepest_qp_works_when_no_two_free_frames_are_adjacent() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    a.function.fragment();
    assert!(a.function.allocate(2).is_none());
    let receives = a.device.info().max_receives;
    let (mut near, mut far) = link_with(&mut a, &mut b, QpOptions::new(MAX_SEND_WQEBBS, receives));

    // Three WQEBBs each, so WQEs come to straddle pages and the ring's end at every offset.
    let per_lap = MAX_SEND_WQEBBS / 3;
    let (target_memory, target) = b.buffer(per_lap * 64, ALL);
    let (mut page_straddles, mut end_straddles, mut position) = (0, 0, 0);
    for lap in 0..7 {
        let data = noise(lap, per_lap * 64);
        for (offset, chunk) in (0..).step_by(64).zip(data.chunks(64)) {
            let write = Request::write(Payload::Inline(chunk), target.remote().offset(offset));
            near.qp.post(write).unwrap();
            page_straddles += usize::from(position % WQEBBS_PER_PAGE + 3 > WQEBBS_PER_PAGE);
            end_straddles += usize::from(position % MAX_SEND_WQEBBS + 3 > MAX_SEND_WQEBBS);
            position += write.wqebbs();
        }
        assert_eq!(near.qp.send_room(), 2);
        near.qp.signal_last();
        near.qp.ring();
        near.one();
        assert!(bytes(&target_memory, 0, data.len()) == data, "lap {lap}");
    }
    assert!(page_straddles > 1000 && end_straddles >= 4);

    // A region of more pages than one table holds, and a receive ring that is filled twice.
    let (inbox_memory, inbox) = a.buffer(receives * 512, ALL);
    for lap in 0..2 {
        for slot in 0..receives {
            let buffer = inbox.sge(slot * 512..(slot + 1) * 512).unwrap();
            near.qp.post_receive(buffer, slot as u32).unwrap();
        }
        near.qp.ring();
        for slot in 0..receives {
            let message = (lap + slot).to_le_bytes();
            far.qp
                .post_batch([Request::send(Payload::Inline(&message)).signalled()])
                .unwrap();
            far.one();
        }
        let tokens = near.reap().into_iter().map(|(token, _)| token as usize);
        assert!(tokens.eq(0..receives));
        assert!((0..receives).all(|slot| inbox_memory.read_value(slot * 512) == Ok(lap + slot)));
    }
}

/// Random posts, doorbells, adapter steps and polls, until both 16-bit indexes have wrapped.
#[test]
fn any_order_of_posts_and_polls_keeps_messages_and_room_right() {
    for (seed, depth) in [(1, 4), (2, 128), (3, 1024)] {
        let fabric = Strict::with(|settings| settings.defer_work_requests = true);
        let (mut a, mut b) = fabric.pair();
        let (mut near, mut far) = link_with(&mut a, &mut b, QpOptions::new(depth, 1));
        let (memory, inbox) = b.buffer(16 * 96, ALL);
        let slot = |token: u32| token as usize % 16 * 96;
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut unretired, mut undelivered) = (VecDeque::new(), VecDeque::new());
        let (mut sent, mut posted, mut received) = (0, 0, 0);
        while received < 70_000 {
            for _ in 0..random.usize(..depth.min(40)) {
                let data = noise(sent.into(), random.usize(..=96));
                let send = Request::send(Payload::Inline(&data)).token(sent);
                let used: usize = unretired.iter().map(|(_, wqebbs)| wqebbs).sum();
                assert_eq!(near.qp.send_room(), depth - used, "seed {seed}");
                let outcome = near.qp.post(if random.bool() {
                    send.signalled()
                } else {
                    send
                });
                assert_eq!(
                    outcome.is_ok(),
                    used + send.wqebbs() <= depth,
                    "seed {seed}"
                );
                if outcome.is_ok() {
                    unretired.push_back((sent, send.wqebbs()));
                    undelivered.push_back(data);
                    sent += 1;
                }
            }
            if random.bool() {
                near.qp.signal_last();
                near.qp.ring();
            }
            while far.qp.receive_room() > 0 {
                let buffer = inbox.sge(slot(posted)..slot(posted) + 96).unwrap();
                far.qp.post_receive(buffer, posted).unwrap();
                posted += 1;
            }
            far.qp.ring();
            (0..random.usize(..40)).for_each(|_| _ = fabric.0.step());
            for (token, completion) in far.reap() {
                let message = bytes(&memory, slot(token), completion.length() as usize);
                assert_eq!((token, Some(message)), (received, undelivered.pop_front()));
                received += 1;
            }
            for (token, status) in near.statuses() {
                assert_eq!(status, Ok(()), "seed {seed}");
                unretired.retain(|&(later, _)| later > token);
            }
        }
    }
}

#[test]
fn rings_live_in_lent_memory_and_give_it_back() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let before = a.census();
    let lend = |pages: usize| {
        let owned = Owned::new(&a.function, pages);
        let backwards: Vec<_> = (0..pages).rev().map(|page| owned.part(page, 1)).collect();
        owned.lend(&backwards)
    };
    let cq = CqOptions::new(1024).memory(lend(9));
    let options = QpOptions::new(512, 256)
        .send_memory(lend(4))
        .receive_memory(lend(2));
    let cq = a.run(|device, _| device.create_cq(cq)).unwrap();
    let qp = a.qp(&cq, options).unwrap();
    // Only the CQ's table is new.
    assert_eq!(a.function.frames_in_use(), before.0 + 9 + 4 + 2 + 1);
    let (mut near, mut far) = (End { qp, cq }, b.end(QpOptions::new(4, 1)));
    connect((&mut a, &near.qp), (&mut b, &far.qp));
    for round in 0..1100 {
        near.qp.post_receive(Sge::EMPTY, round).unwrap();
        let nothing = Payload::Gather(&[]);
        let write = Request::write(nothing, Remote::default()).token(round);
        near.qp.post_batch([write.signalled()]).unwrap();
        far.qp
            .post_batch([Request::send(nothing).signalled()])
            .unwrap();
        far.one();
        assert_eq!(near.statuses(), [(round, Ok(())); 2]);
    }
    drop(near);
    a.settle();
    assert_eq!(a.census(), before);
}

#[test]
fn unfit_memory_cannot_hold_a_ring() {
    let fabric = Strict::new();
    let (mut a, b) = fabric.pair();
    let (registered, _region) = a.buffer(8192, ALL);
    for memory in [a.memory(4096), registered, b.memory(8192)] {
        let refused = a.run(|device, _| device.create_cq(CqOptions::new(256).memory(memory)));
        assert!(matches!(refused, Err(Error::Invalid(_))));
    }
}

/// Writes a CQE of the first lap, as a faulty adapter might.
fn forge(ring: Page, slot: usize, queue: u8, index: u32, qp_number: u32) {
    let header = u32::from_be_bytes([0x80, 0xff, queue, 0]);
    let words = [header, index, qp_number].map(u32::to_be);
    // SAFETY: the slot is in the CQ's page, and the CQ is alive.
    unsafe { ring.cpu.add(slot * 32).cast().write(words) }
}

#[test]
fn completions_for_no_outstanding_work_are_errors() {
    let fabric = Strict::with(|settings| settings.defer_work_requests = true);
    let (mut a, mut b) = fabric.pair();
    let memory = Memory::allocate(&a.function, PAGE_SIZE).unwrap();
    let ring = memory.pages()[0];
    let cq = a.run(|device, _| device.create_cq(CqOptions::new(128).memory(memory)));
    let mut cq = cq.unwrap();
    let mut qp = a.qp(&cq, QpOptions::new(16, 4)).unwrap();
    let far = b.end(QpOptions::new(4, 1));
    connect((&mut a, &qp), (&mut b, &far.qp));
    let two_wqebbs = Request::send(Payload::Inline(&[0; 32]));
    (0..2).for_each(|token| qp.post_receive(Sge::EMPTY, token).unwrap());
    qp.post_batch([two_wqebbs.token(7)]).unwrap();
    qp.post(two_wqebbs).unwrap();

    let (send, receive, me) = (0, 1, qp.number());
    let garbage = [
        (send, 1, me),
        (send, 2, me),
        (send, 16, me),
        (send, 0xffff, me),
        (send, 0, me + 1),
        (send, 0, me | 1 << 24),
        (receive, 1, me),
        (receive, 4, me),
        (2, 0, me),
        (0xff, 0, me),
    ];
    let cases = garbage.map(|it| (it, None)).into_iter();
    let twice = [((send, 0, me), Some(7)), ((send, 0, me), None)];
    for (slot, ((queue, index, number), token)) in cases.chain(twice).enumerate() {
        forge(ring, slot, queue, index, number);
        assert_eq!(qp.complete(&cq.poll().unwrap()).ok(), token, "case {slot}");
    }
    assert_eq!((qp.send_room(), qp.receive_room()), (14, 2));
}
