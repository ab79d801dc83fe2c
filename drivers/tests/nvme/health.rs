//! What a drive says of its health and shape, and the care that some drives need.

use std::sync::Arc;
use std::time::Duration;

use dma::Platform;
use drive_model::{Heap, NvmeModel, Spec};
use drivers::nvme::{Quirks, bring_up_with};
use drivers::{DriveError, DriveQueue, Health, Shape};

use super::{Bench, bring_up};

fn model() -> NvmeModel {
    NvmeModel::new(Spec::default(), Arc::new(Heap::new(usize::MAX)))
}

#[test]
fn smart_figures_follow_the_drive_also_after_a_reset() {
    let mut bench = Bench::new(Spec::default());
    let monitor = bench.drive.queues[0].monitor().unwrap();
    assert_eq!(monitor.smart().unwrap().temperature, 300);
    // Enough to go round the admin ring.
    bench.pass(400.0);
    bench.model.controller().smart = vec![0b101, 0x40, 1, 3, 10, 97];
    bench.pass(11.0);
    let smart = monitor.smart().unwrap();
    assert_eq!(
        (smart.temperature, smart.spare, smart.percent_used),
        (320, 3, 97)
    );
    let warnings = Vec::from_iter(smart.warnings());
    assert_eq!(warnings, ["little spare capacity", "degraded reliability"]);
    assert_eq!(bench.health(), Health::Warning);

    bench.model.controller().fatal = true;
    bench.submit_read(0).unwrap();
    bench.model.controller().smart[0] = 0;
    bench.pass(15.0);
    assert_eq!((bench.health(), monitor.resets()), (Health::Healthy, 1));
}

#[test]
fn a_drive_that_grows_says_so_and_one_that_is_unplugged_is_let_go() {
    let mut bench = Bench::new(Spec::default());
    let monitor = bench.drive.queues[0].monitor().unwrap();
    let blocks = monitor.sizes().next().unwrap();
    bench.model.controller().spec.namespaces[0].blocks += 1000;
    bench.pass(5.0);
    assert_eq!(monitor.sizes().next(), Some(blocks + 1000));

    bench.model.controller().absent = true;
    bench.submit_read(1).unwrap();
    monitor.unplug();
    assert!(bench.pass(1.0)[0].1.is_err() && monitor.is_gone());
}

#[test]
fn a_drive_that_fails_every_command_is_not_healthy() {
    let mut bench = Bench::new(Spec::default());
    for (fails, health) in [
        (3, Health::Healthy),
        (0, Health::Healthy),
        (3, Health::Healthy),
        (1, Health::Failing),
        (0, Health::Healthy),
    ] {
        bench.model.controller().failures.extend(vec![0x281; fails]);
        (0..fails.max(1)).for_each(|_| bench.submit_read(0).unwrap());
        bench.pass(1.0);
        assert_eq!(bench.health(), health);
    }
}

#[test]
fn the_time_out_can_be_many_minutes() {
    for seconds in [2, 31, 40, 900] {
        let mut bench = Bench::new(Spec::default());
        bench.drive.queues[0]
            .monitor()
            .unwrap()
            .set_timeout(seconds);
        bench.model.controller().hold = true;
        bench.submit_read(1).unwrap();
        assert_eq!(bench.pass(seconds.into()), []);
        assert_eq!(bench.pass(17.0), [(1, Err(DriveError::Failed))]);
    }
}

#[test]
fn a_reset_may_take_as_long_as_the_drive_says() {
    let mut bench = Bench::new(Spec {
        timeout: Duration::from_secs(60),
        ..Spec::default()
    });
    bench.model.controller().fatal = true;
    bench.model.controller().ignores_reset = true;
    bench.submit_read(1).unwrap();
    assert_eq!(bench.pass(7.0), [(1, Err(DriveError::Failed))]);
    bench.pass(50.0);
    assert_eq!(bench.health(), Health::Resetting);
    bench.pass(6.0);
    assert_eq!(bench.health(), Health::Failed);
}

#[test]
fn the_physical_block_is_no_larger_than_an_atomic_write() {
    for (features, atomic, expected) in [
        (0x00, 7, [0, 0, 0]),
        (0x10, 7, [0, 31, 255]),
        (0x12, 7, [7, 31, 255]),
        (0x12, 63, [31, 31, 255]),
        (0x12, 6, [0, 31, 255]),
    ] {
        let model = model();
        model.controller().garble = Some(Box::new(move |page| {
            let is_namespace = page[25] != 0 && page[4] == 0;
            if is_namespace {
                (page[24], page[36], page[64], page[72]) = (features, atomic, 31, 255);
            }
        }));
        let Shape {
            physical,
            preferred,
            optimal,
        } = bring_up(&model, 1).unwrap().disks[0].geometry.shape;
        assert_eq!([physical, preferred, optimal], expected);
    }
}

#[test]
fn a_samsung_pm1725a_gets_a_pause_and_no_write_zeroes() {
    for (ids, needs_care) in [((0x144d, 0xa822), true), ((0x144d, 0xa824), false)] {
        let model = model();
        let drive = bring_up_with(model.clone(), "", Quirks::of(ids), |_| 1, |_| true).unwrap();
        assert_eq!(drive.disks[0].geometry.max_zero_blocks == 0, needs_care);
        assert_eq!(model.now() > Duration::from_millis(2300), needs_care);
    }
}
