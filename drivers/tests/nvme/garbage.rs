//! Drives that say anything.

use std::sync::Arc;

use drive_model::{Heap, NvmeModel, Spec};
use drivers::{DriveError, Health};

use super::{Bench, bring_up};

#[test]
fn garbled_identify_data_gives_a_drive_that_can_be_served_or_none() {
    /// Where sizes, counts, limits and formats are, in any of the pages.
    const FIELDS: [usize; 14] = [0, 1, 3, 4, 7, 8, 26, 77, 99, 196, 198, 516, 520, 525];
    let (mut served, mut left_out) = (0, 0);
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let heap = Arc::new(Heap::new(1000));
        let model = NvmeModel::new(Spec::default(), heap.clone());
        model.controller().garble = Some(Box::new(move |page| match random.u8(..20) {
            0 => random.fill(&mut page[..600]),
            1 => page.fill(0xff),
            count => (0..count / 4).for_each(|_| {
                page[FIELDS[random.usize(..FIELDS.len())]] = random.u8(..);
            }),
        }));
        let disks = bring_up(&model, 2).map_or(Vec::new(), |drive| drive.disks);
        for shape in disks.iter().map(|disk| disk.geometry) {
            let block = 1_u64 << shape.block_shift;
            assert!((512..=4096).contains(&block), "seed {seed}");
            assert!(shape.blocks.checked_mul(block) > Some(0), "seed {seed}");
            let transfer = u64::from(shape.max_transfer_blocks) * block;
            assert!((block..=512 << 10).contains(&transfer), "seed {seed}");
        }
        served += disks.len();
        left_out += usize::from(disks.is_empty());
        assert_eq!(heap.in_use(), 0, "seed {seed}");
    }
    assert!(served > 50 && left_out > 50, "{served} and {left_out}");
}

#[test]
fn false_ids_heads_and_statuses_end_each_command_once() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new(Spec::default());
        bench.model.controller().hold = true;
        (0..100).for_each(|tag| bench.submit_read(tag).unwrap());
        let mut outcomes = bench.poll();
        for _ in 0..300 {
            let mut drive = bench.model.controller();
            drive.false_head = Some(random.u16(..));
            let id = [random.u16(..), random.u16(..512)][random.usize(..2)];
            drive.complete(1, id, random.u16(1..0x800), random.u32(..));
            drop(drive);
            outcomes.extend(bench.poll());
        }
        // The commands that no completion happened to name time out.
        let timed_out = bench.pass(21.0);
        assert!(!outcomes.is_empty() && !timed_out.is_empty(), "seed {seed}");
        assert!(
            timed_out
                .iter()
                .all(|&(_, result)| result == Err(DriveError::Failed))
        );
        outcomes.extend(timed_out);
        outcomes.sort_by_key(|&(tag, _)| tag);
        assert!(
            outcomes.iter().map(|&(tag, _)| tag).eq(0..100),
            "seed {seed}"
        );
        assert!(outcomes.iter().all(|(_, result)| result.is_err()));
        assert_eq!(bench.health(), Health::Resetting);
    }
}
