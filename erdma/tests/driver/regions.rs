//! Memory, and the tables that describe it.

use crate::rig::*;
use erdma::{Access, Error, Fault, Frames, Memory, PAGE_SIZE, Payload, Region, Request};
use std::ops::Range;
use std::time::Duration;

const HUGE_PAGE: usize = 512;

/// Has the peer write at each offset of `region`, and finds the bytes at `start` plus that offset.
fn probe(far: &mut End, memory: &Memory, region: &Region, start: usize, offsets: &[usize]) {
    for &offset in offsets {
        let data = noise(offset as u64, (region.size() - offset).min(96));
        let write = Request::write(
            Payload::Inline(&data),
            region.remote().offset(offset as u64),
        );
        far.qp.post_batch([write.signalled()]).unwrap();
        far.one();
        assert_eq!(
            bytes(memory, start + offset, data.len()),
            data,
            "at {offset}"
        );
    }
}

/// Whether pages of `size` can describe the range, by the definition.
fn fits(memory: &Memory, range: &Range<usize>, size: u64) -> bool {
    let pages = &memory.pages()[range.start / PAGE_SIZE..range.end.div_ceil(PAGE_SIZE)];
    pages.windows(2).all(|pair| {
        let (end, next) = (pair[0].bus + PAGE_SIZE as u64, pair[1].bus);
        end == next || (end % size == 0 && next % size == 0)
    })
}

#[test]
fn any_range_of_any_runs_gets_the_best_pages_and_the_right_bytes() {
    for multi_level in [true, false] {
        let fabric = Strict::with(|settings| settings.multi_level_mtt = multi_level);
        let (mut a, mut b) = fabric.pair();
        let (_near, mut far) = link(&mut a, &mut b);
        let before = a.census();
        for seed in 0..120 {
            let mut random = fastrand::Rng::with_seed(seed);
            let run_pages = 1 << random.usize(..6);
            let run_count = random.usize(1..=[4, 1200 / run_pages][seed as usize % 2]);
            let owned = Owned::new(&a.function, (run_count + 1) * run_pages);
            let first = [owned.first_aligned(run_pages), 1][usize::from(seed % 5 == 0)];
            let run = |index| owned.part(first + index * run_pages, run_pages);
            let mut runs: Vec<_> = (0..run_count).map(run).collect();
            random.shuffle(&mut runs);
            let memory = owned.lend(&runs);
            let start = random.usize(..memory.size().min(3 * PAGE_SIZE));
            let range = start..random.usize(start..memory.size()) + 1;

            let region = a.run(|device, pd| device.register(pd, &memory, range.clone(), ALL));
            let region = region.unwrap();
            let page = region.page_size() as u64;
            let in_one_page = region.remote().address % page + range.len() as u64 <= page;
            assert!(fits(&memory, &range, page), "seed {seed}");
            assert!(
                in_one_page || !fits(&memory, &range, 2 * page),
                "seed {seed}"
            );
            let mut offsets = vec![0, range.len() - 1];
            offsets.extend((0..40).map(|_| random.usize(..range.len())));
            probe(&mut far, &memory, &region, start, &offsets);
            drop((memory, region));
            a.settle();
            assert_eq!(a.census(), before, "seed {seed}");
        }
    }
}

#[test]
fn huge_pages_need_no_table() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (_near, mut far) = link(&mut a, &mut b);
    let owned = Owned::new(&a.function, 4 * HUGE_PAGE);
    let first = owned.first_aligned(HUGE_PAGE);
    let runs = [2, 1, 0].map(|index| owned.part(first + index * HUGE_PAGE, HUGE_PAGE));
    let memory = owned.lend(&runs);
    let frames = a.function.frames_in_use();
    let region = a
        .run(|device, pd| device.register(pd, &memory, 12_345.., ALL))
        .unwrap();
    assert_eq!(
        (region.page_size(), a.function.frames_in_use()),
        (2 << 20, frames)
    );
    let offsets = [0, (2 << 20) - 12_350, region.size() - 1];
    probe(&mut far, &memory, &region, 12_345, &offsets);
}

#[test]
fn a_region_past_4_gib_takes_three_levels() {
    const PAGES: usize = (1 << 20) + 700;
    for multi_level in [true, false] {
        let fabric = Strict::with(|settings| settings.multi_level_mtt = multi_level);
        let (mut a, mut b) = fabric.pair();
        let (_near, mut far) = link(&mut a, &mut b);
        // A prime number of frames stands in for them all, so a wrong entry shows.
        let owned = Owned::new(&a.function, 1021);
        let runs: Vec<Frames> = (0..PAGES)
            .map(|page| owned.part(page * 7 % 1021, 1))
            .collect();
        let memory = owned.lend(&runs);
        let frames = a.function.frames_in_use();
        let region = a.run(|device, pd| device.register(pd, &memory, 5.., ALL));
        if !multi_level {
            assert!(matches!(region, Err(Error::TooLarge { .. })));
            continue;
        }
        let region = region.unwrap();
        assert_eq!(
            a.function.frames_in_use() - frames,
            PAGES.div_ceil(512) + 5 + 1
        );
        let offsets = [0, (1 << 30) - 50, (1 << 32) + 4000, region.size() - 1];
        probe(&mut far, &memory, &region, 5, &offsets);
        assert!(matches!(region.sge(..), Err(Error::TooLarge { .. })));
    }
}

#[test]
fn copies_agree_with_a_plain_array() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    function.fragment();
    let mut memory = Memory::allocate(&function, 3 * PAGE_SIZE - 1).unwrap();
    let mut plain = vec![0; 3 * PAGE_SIZE];
    let mut random = fastrand::Rng::with_seed(4);
    for seed in 0..2000 {
        let offset = (random.usize(..=3) * PAGE_SIZE + random.usize(..80)).saturating_sub(40);
        let data = noise(seed, random.usize(..[80, 9000][seed as usize % 2]));
        let place = plain.get_mut(offset..offset + data.len());
        assert_eq!(memory.write(offset, &data).is_ok(), place.is_some());
        place.into_iter().for_each(|it| it.copy_from_slice(&data));
        let value = memory.read_value::<[u8; 24]>(offset).ok();
        assert_eq!(
            value.as_ref().map(|it| &it[..]),
            plain.get(offset..offset + 24)
        );
    }
    assert_eq!(bytes(&memory, 0, memory.size()), plain);
    assert_eq!(
        memory.read(usize::MAX, &mut [0; 2]),
        Err(Error::OutOfBounds)
    );
}

#[test]
fn ranges_stay_inside_their_memory_and_region() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let (memory, region) = node.buffer(100, ALL);
    assert_eq!(region.sge(100..).unwrap().length(), 0);
    assert_eq!(region.sge(..101).err(), Some(Error::OutOfBounds));
    assert_eq!(region.sge(..=usize::MAX).err(), Some(Error::OutOfBounds));
    let mut register = |range| {
        node.run(|it, pd| it.register(pd, &memory, range, ALL))
            .err()
    };
    assert_eq!(register(1..4097), Some(Error::OutOfBounds));
    assert!(matches!(register(7..7), Some(Error::Invalid(_))));
    assert!(matches!(
        Memory::allocate(&node.function, 0),
        Err(Error::Invalid(_))
    ));
    let everything = Memory::allocate(&node.function, usize::MAX);
    assert_eq!(everything.err(), Some(Error::OutOfMemory));
}

#[test]
fn the_adapter_is_told_each_right_and_domain() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let memory = a.memory(8);
    let other_pd = a.device.create_pd().unwrap();
    for (pd, access) in [(a.pd.clone(), ALL - Access::REMOTE_WRITE), (other_pd, ALL)] {
        let (_near, mut far) = link(&mut a, &mut b);
        let region = a
            .run(|device, _| device.register(&pd, &memory, .., access))
            .unwrap();
        far.qp
            .post_batch([Request::write(Payload::Inline(b"no"), region.remote())])
            .unwrap();
        assert_eq!(far.statuses(), [(0, Err(Fault::General))]);
        assert_eq!(fabric.0.take_violations().len(), 1);
        assert_eq!(bytes(&memory, 0, 2), [0, 0]);
    }
}

#[test]
fn a_loop_that_only_reads_sees_a_write_by_the_peer() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (_near, mut far) = link(&mut a, &mut b);
    let (memory, region) = a.buffer(8, ALL);
    let (progress, reports) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        progress.send(()).unwrap();
        while memory.read_value::<u8>(0) == Ok(0) {}
        progress.send(()).unwrap();
    });
    reports.recv().unwrap();
    // The loop is then well under way.
    std::thread::sleep(Duration::from_millis(50));
    far.qp
        .post_batch([Request::write(Payload::Inline(&[1]), region.remote())])
        .unwrap();
    reports.recv_timeout(Duration::from_secs(60)).unwrap();
}
