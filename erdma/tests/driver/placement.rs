//! Addresses that the caller picks, and rings in large pages.

use crate::rig::*;
use erdma::{CqOptions, Error, PAGE_SIZE, Payload, QpOptions, Queue, Remote, Request, Sge};

const MIB: usize = 1 << 20;

/// `size` bytes of adjacent frames, which start `skipped` frames past a boundary of 1 MiB.
fn run(node: &Node, skipped: usize, size: usize) -> erdma::Memory {
    let owned = Owned::new(&node.function, (size + MIB) / PAGE_SIZE + skipped);
    let part = owned.part(
        owned.first_aligned(MIB / PAGE_SIZE) + skipped,
        size / PAGE_SIZE,
    );
    owned.lend(&[part])
}

#[test]
fn a_region_appears_at_the_address_that_its_caller_picks() {
    const START: usize = 100;
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link(&mut a, &mut b);
    let memory = run(&b, 0, MIB);
    let last_fit = 0u64.wrapping_sub(MIB as u64);
    for (base, page_size) in [
        (0, MIB),
        (0x7000, PAGE_SIZE),
        (0x3_0000, 0x1_0000),
        (last_fit, MIB),
    ] {
        let address = base + START as u64;
        let region = b.run(|it, pd| it.register_at(pd, &memory, START.., ALL, address));
        let region = region.unwrap();
        assert_eq!(
            (region.remote().address, region.page_size()),
            (address, page_size)
        );
        for offset in [START, MIB / 2 - 4, MIB - 8] {
            let data = noise(address ^ offset as u64, 8);
            let target = Remote {
                address: base + offset as u64,
                ..region.remote()
            };
            let write = Request::write(Payload::Inline(&data), target);
            near.qp.post_batch([write.signalled()]).unwrap();
            near.one();
            assert_eq!(bytes(&memory, offset, 8), data);
        }
    }
    for address in [0, last_fit + (PAGE_SIZE + START) as u64] {
        let refused = b.run(|it, pd| it.register_at(pd, &memory, START.., ALL, address));
        assert!(matches!(refused, Err(Error::Invalid(_))));
    }
}

#[test]
fn a_remote_crosses_as_twelve_big_endian_bytes() {
    let remote = Remote {
        address: 0x0102_0304_0506_0708,
        key: 0x090a_0b0c,
    };
    assert_eq!(remote.to_bytes(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
    assert_eq!(Remote::from_bytes(remote.to_bytes()), remote);
}

#[test]
fn rings_in_adjacent_frames_have_large_pages_and_lap() {
    const DEPTH: usize = 8192;
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    // The last of these straddles two of the largest pages.
    for (skipped, page_size) in [(0, MIB / 4), (3, MIB / 2), (250, MIB)] {
        let [sends, receives, entries] = [1, 1, 2].map(|it| run(&a, skipped, it * DEPTH * 32));
        let cq = a
            .run(|it, _| it.create_cq(CqOptions::new(2 * DEPTH).memory(entries)))
            .unwrap();
        let options = QpOptions::new(DEPTH, DEPTH).signal_all();
        let qp = a
            .qp(&cq, options.send_memory(sends).receive_memory(receives))
            .unwrap();
        assert_eq!(
            [Queue::Send, Queue::Receive].map(|it| qp.page_size(it)),
            [page_size; 2]
        );
        assert!(cq.page_size() > page_size);
        let (mut near, mut far) = (End { qp, cq }, b.end(QpOptions::new(4, 1).signal_all()));
        assert_eq!(
            (far.qp.page_size(Queue::Send), far.cq.page_size()),
            (PAGE_SIZE, PAGE_SIZE)
        );
        connect((&mut a, &near.qp), (&mut b, &far.qp));
        for number in 0..DEPTH as u32 + 10 {
            for end in [&mut near, &mut far] {
                end.qp.post_receive(Sge::EMPTY, number).unwrap();
                end.qp.ring();
            }
            for end in [&mut near, &mut far] {
                end.qp
                    .post_batch([Request::send(Payload::Inline(&[])).token(number)])
                    .unwrap();
            }
            assert_eq!(
                [near.statuses(), far.statuses()],
                [[(number, Ok(())); 2]; 2]
            );
        }
    }
}
