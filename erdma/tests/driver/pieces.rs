//! Inline data and fast mappings from several pieces.

use crate::rig::*;
use erdma::{Access, Error, MAX_INLINE_BYTES, PAGE_SIZE, Payload, Request};

#[test]
fn inline_pieces_arrive_as_one() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let (memory, region) = b.buffer(2 * MAX_INLINE_BYTES, ALL);
    let mut random = fastrand::Rng::with_seed(2);
    for length in 0..=MAX_INLINE_BYTES {
        let data = noise(length as u64, length);
        let (first, rest) = data.split_at(random.usize(..=length));
        let (second, third) = rest.split_at(random.usize(..=rest.len()));
        let pieces = [first, &[], second, third];
        let payload = Payload::InlinePieces(&pieces);
        far.qp.post_receive(region.sge(..).unwrap(), 0).unwrap();
        far.qp.ring();
        let write = Request::write(payload, region.remote().offset(MAX_INLINE_BYTES as u64));
        near.qp
            .post_batch([write, Request::send(payload).signalled()])
            .unwrap();
        near.one();
        assert_eq!(far.one().length() as usize, length);
        for offset in [0, MAX_INLINE_BYTES] {
            assert_eq!(bytes(&memory, offset, length), data);
        }
    }
    let refused = near
        .qp
        .post(Request::send(Payload::InlinePieces(&[&[0; 48], &[0; 49]])));
    assert!(matches!(refused, Err(Error::TooLarge { .. })));
}

#[test]
fn pieces_of_several_memories_are_mapped_as_one_range() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link(&mut a, &mut b);
    let (mut source, offered) = b.buffer(16 * PAGE_SIZE, ALL);
    let data = noise(1, source.size());
    source.write(0, &data).unwrap();
    let mut region = a.fast_region(16);
    // The first has its pages in the request, and the second in the table.
    for middle_pages in [1, 7] {
        let (one, other) = (a.memory(4 * PAGE_SIZE), a.memory(8 * PAGE_SIZE));
        let pieces = [
            (&one, 3 * PAGE_SIZE + 5..4 * PAGE_SIZE),
            (&other, PAGE_SIZE..(1 + middle_pages) * PAGE_SIZE),
            (&one, 0..77),
        ];
        region.map_pieces(&pieces, Access::READ_SINK).unwrap();
        let read = Request::read_with_invalidate(region.sge(..).unwrap(), offered.remote());
        near.qp
            .post_batch([Request::register(&region), read.signalled()])
            .unwrap();
        near.one();
        let read = pieces
            .map(|(memory, range)| bytes(memory, range.start, range.len()))
            .concat();
        assert_eq!(read, data[..read.len()]);
        let frames = a.function.frames_in_use();
        drop((one, other));
        assert_eq!(a.function.frames_in_use(), frames, "the region keeps both");
    }
}

#[test]
fn pieces_that_leave_a_gap_in_a_page_are_refused() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let (mut region, memory) = (node.fast_region(4), node.memory(2 * PAGE_SIZE));
    for ranges in [
        &[0..100, 0..100][..],
        &[0..PAGE_SIZE, 1..100],
        &[0..PAGE_SIZE, 0..0],
        &[],
    ] {
        let pieces = Vec::from_iter(ranges.iter().map(|range| (&memory, range.clone())));
        assert!(
            matches!(region.map_pieces(&pieces, ALL), Err(Error::Invalid(_))),
            "{ranges:?}"
        );
    }
    let beyond = [(&memory, 0..PAGE_SIZE), (&memory, 0..2 * PAGE_SIZE + 1)];
    assert_eq!(region.map_pieces(&beyond, ALL), Err(Error::OutOfBounds));
}
