//! Drives that stall, fail, leave and come back.

use std::time::Duration;

use dma::Span;
use drive_model::{Namespace, Spec};
use drivers::{Action, DriveError, DriveQueue, Health, Request};

use super::{Bench, Outcome, fill, forced_write, request};

const TURN: Duration = Duration::from_millis(10);
const FAILED: Result<(), DriveError> = Err(DriveError::Failed);

impl Bench {
    pub(crate) fn health(&self) -> Health {
        self.drive.queues[0].monitor().unwrap().health()
    }

    /// Polls every queue for this many seconds.
    pub(crate) fn pass(&mut self, seconds: f64) -> Vec<Outcome> {
        let turns = 0..(seconds / TURN.as_secs_f64()).round() as u32;
        let turn = |_| {
            self.now += TURN;
            self.poll()
        };
        turns.flat_map(turn).collect()
    }

    /// A fatal error, a read that runs into it, and the drive's return.
    fn fail_and_recover(&mut self) {
        self.model.controller().fatal = true;
        self.submit_read(0).unwrap();
        assert_eq!(self.pass(4.0), [(0, FAILED)]);
        assert_eq!(self.health(), Health::Healthy);
    }

    fn flush(&mut self, queue: usize, disk: u32) -> Result<(), DriveError> {
        let flush = request(Action::Flush, 0, 0);
        (self.submit_on(queue, Request { disk, ..flush }, Span::EMPTY)).unwrap();
        self.poll()[0].1
    }

    /// Any request ends in the next poll, without reaching the drive.
    fn assert_fails_at_once(&mut self) {
        let (commands, block) = (self.commands(), self.data.slice(0, 512));
        for queue in 0..self.drive.queues.len() {
            (0..255).for_each(|_| self.submit_on(queue, forced_write(9), block).unwrap());
            assert_eq!(self.poll(), [(9, FAILED); 255]);
        }
        assert_eq!(self.commands(), commands);
    }

    fn commands(&self) -> u64 {
        self.model.controller().counters.commands
    }
}

fn three_queues() -> Bench {
    Bench::with_queues(Spec::default(), 3)
}

#[test]
fn a_stall_short_of_the_limit_ends_in_success() {
    let mut bench = three_queues();
    for stall in [10.0, 19.9, 19.9] {
        bench.model.controller().hold = true;
        bench.submit_read(1).unwrap();
        assert_eq!(bench.pass(stall), []);
        bench.model.controller().finish(0);
        assert_eq!(bench.poll(), [(1, Ok(()))]);
    }
    assert_eq!(bench.drive.queues[2].monitor().unwrap().resets(), 0);
}

#[test]
fn a_busy_drive_has_no_register_read() {
    let mut bench = Bench::new(Spec::default());
    bench.model.controller().hold = true;
    bench.model.controller().counters = Default::default();
    // One slot is in use at every look.
    for _ in 0..300 {
        bench.submit_read(1).unwrap();
        assert_eq!(bench.pass(0.1), []);
        bench.model.controller().finish(0);
        assert_eq!(bench.poll(), [(1, Ok(()))]);
    }
    assert_eq!(bench.model.controller().counters.register_reads, 0);
}

#[test]
fn a_silent_drive_fails_its_commands_and_returns_when_it_answers() {
    let mut bench = three_queues();
    let block = bench.data.slice(0, 512);
    fill(block, &[7; 512]);
    bench.model.controller().hold = true;
    bench.submit_on(2, forced_write(2), block).unwrap();
    assert_eq!(bench.pass(19.9), []);
    bench.submit_on(1, forced_write(1), block).unwrap();
    assert_eq!(bench.pass(1.1), [(1, FAILED), (2, FAILED)]);
    assert_eq!(bench.health(), Health::Resetting);
    assert_eq!(bench.model.controller().held(), []);

    // It resets and identifies itself, but still does no I/O.
    for _ in 0..60 {
        bench.assert_fails_at_once();
        assert_eq!(bench.pass(0.5), []);
    }
    assert_eq!(bench.health(), Health::Failed);
    bench.model.controller().hold = false;
    bench.model.controller().finish(0);
    assert_eq!(bench.pass(0.1), []);
    assert_eq!(bench.health(), Health::Healthy);
    assert_eq!(bench.first_byte(), 0);
    for queue in 0..3 {
        assert_eq!(bench.flush(queue, 1), Ok(()));
    }
    assert_eq!(bench.drive.queues[1].monitor().unwrap().resets(), 1);
}

#[test]
fn a_drive_that_will_not_reset_is_cut_off_before_its_commands_end() {
    let mut bench = three_queues();
    bench.model.controller().hold = true;
    bench.model.controller().ignores_reset = true;
    bench.submit_read(1).unwrap();
    assert_eq!(bench.pass(25.0), []);
    assert_eq!(bench.pass(1.0), [(1, FAILED)]);
    assert_eq!(bench.pass(30.0), []);
    assert!(!bench.model.controller().bus_mastering);
    assert_eq!(bench.health(), Health::Failed);
    bench.assert_fails_at_once();

    bench.model.controller().hold = false;
    bench.model.controller().ignores_reset = false;
    assert_eq!(bench.pass(9.0), []);
    assert_eq!(bench.first_byte(), 0);
}

#[test]
fn a_drive_that_cannot_be_stopped_at_all_keeps_its_commands() {
    let mut bench = Bench::new(Spec::default());
    bench.drive.queues.clear();
    bench.drive = drivers::nvme::bring_up(bench.model.clone(), "", |_| 1).unwrap();
    bench.model.controller().hold = true;
    bench.model.controller().ignores_reset = true;
    bench.submit_read(1).unwrap();
    assert_eq!((bench.pass(60.0), bench.health()), (vec![], Health::Failed));
    bench.model.controller().ignores_reset = false;
    assert_eq!(bench.pass(8.0), [(1, FAILED)]);
}

#[test]
fn a_drive_that_leaves_the_bus_is_noticed_soon_and_only_the_same_one_is_taken_back() {
    let changes: [fn(&mut Spec); 5] = [
        |spec| spec.serial = "ANOTHER",
        |spec| spec.namespaces[0].blocks -= 1,
        |spec| spec.namespaces[0].block_shift = 12,
        |spec| spec.namespaces[0].id = 2,
        |spec| spec.queues = 2,
    ];
    for change in changes {
        let mut bench = three_queues();
        bench.model.controller().absent = true;
        bench.submit_read(1).unwrap();
        assert_eq!(bench.pass(2.0), [(1, FAILED)]);
        change(&mut bench.model.controller().spec);
        bench.model.controller().absent = false;
        assert_eq!((bench.pass(10.0), bench.health()), (vec![], Health::Failed));
        bench.assert_fails_at_once();
        assert_eq!(bench.commands(), 0);

        bench.model.controller().spec = Spec::default();
        assert_eq!((bench.pass(5.0), bench.health()), (vec![], Health::Healthy));
    }
}

#[test]
fn the_first_flush_after_a_reset_owns_up_to_the_cache() {
    let namespaces = [1, 2].map(|id| Namespace::new(id, 100, 9)).into();
    let spec = Spec {
        namespaces,
        ..Spec::default()
    };
    let mut bench = Bench::with_queues(spec, 3);
    let block = bench.data.slice(0, 512);
    fill(block, &[7; 512]);
    (bench.submit_on(1, request(Action::Write, 0, 1), block)).unwrap();
    let on_disk_2 = Request {
        disk: 2,
        ..forced_write(1)
    };
    bench.submit(on_disk_2, block).unwrap();
    assert_eq!(bench.poll(), [(1, Ok(())), (u64::MAX, Ok(()))]);
    // A second reset must not hide the first.
    bench.fail_and_recover();
    bench.fail_and_recover();
    assert_eq!(bench.first_byte(), 0);
    assert_eq!(bench.flush(2, 2), Ok(()));
    assert_eq!(bench.flush(2, 1), Err(DriveError::CacheLost));
    assert_eq!(bench.flush(0, 1), Ok(()));
    bench.fail_and_recover();
    assert_eq!(bench.flush(1, 1), Ok(()));
}

#[test]
fn a_reset_between_a_write_and_its_flush_fails_the_write() {
    let mut bench = Bench::new(Spec {
        model: "QEMU NVMe Ctrl",
        ignores_fua: true,
        ..Spec::default()
    });
    let block = bench.data.slice(0, 512);
    fill(block, &[7; 512]);
    bench.model.controller().hold = true;
    (1..=2).for_each(|tag| bench.submit(forced_write(tag), block).unwrap());
    assert_eq!(bench.poll(), []);
    (1..=2).for_each(|_| bench.model.controller().finish(0));
    bench.model.controller().hold = false;
    bench.model.controller().fatal = true;
    let mut outcomes = bench.pass(4.0);
    outcomes.sort_by_key(|&(tag, _)| tag);
    assert_eq!(outcomes, [(1, FAILED), (2, FAILED)]);
    assert_eq!(bench.first_byte(), 0);
    assert_eq!(bench.flush(0, 1), Ok(()));
}

#[test]
fn a_shutdown_notice_empties_the_cache() {
    let mut bench = Bench::new(Spec::default());
    let block = bench.data.slice(0, 512);
    fill(block, &[7; 512]);
    bench.run(request(Action::Write, 0, 1), block);
    bench.drive.queues[0].monitor().unwrap().shut_down();
    assert!(bench.model.controller().shut_down);
    bench.model.controller().lose_cache();
    assert_eq!(bench.first_byte(), 7);
}

/// Each queue writes a block of its own, again and again, while the queues take their turns in
/// any order and the drive does its worst.
#[test]
fn under_any_faults_each_write_ends_in_time_and_none_that_succeeded_is_lost() {
    let mut resets = 0;
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let ignores_fua = random.bool();
        let spec = Spec {
            model: if ignores_fua { "QEMU NVMe Ctrl" } else { "" },
            ignores_fua,
            entries: random.u16(2..6),
            ..Spec::default()
        };
        let mut bench = Bench::with_queues(spec, 3);
        let (mut sent, mut acknowledged, mut since) = ([0_u64; 3], [0; 3], [None; 3]);
        for turn in 0..30_000 {
            let calm = turn >= 22_000;
            let mut drive = bench.model.controller();
            match random.u16(..6000) {
                _ if calm => (drive.hold, drive.absent, drive.ignores_reset) = Default::default(),
                0..3 => drive.hold ^= true,
                3 => drive.fatal = true,
                4 => drive.ignores_reset ^= true,
                5 => drive.absent ^= true,
                _ => {}
            }
            let works = !(drive.hold || drive.fatal || drive.absent) && drive.bus_mastering;
            if works && !drive.held().is_empty() {
                let index = random.usize(..drive.held().len());
                drive.finish(index);
            }
            drop(drive);

            bench.now += TURN / 2;
            let queue = random.usize(..3);
            let block = bench.data.slice(512 * queue, 512);
            if since[queue].is_none() && !calm && random.u8(..8) == 0 {
                sent[queue] += 1;
                fill(block, &sent[queue].to_le_bytes());
                let mut write = forced_write(sent[queue]);
                write.extent.start = queue as u64;
                bench.submit_on(queue, write, block).unwrap();
                since[queue] = Some(bench.now);
            }
            bench.drive.queues[queue].poll(bench.now, |tag, result| {
                let took = bench.now - since[queue].take().unwrap();
                assert!(
                    tag == sent[queue] && took.as_secs() < 30,
                    "seed {seed}: {took:?}"
                );
                if result.is_ok() {
                    acknowledged[queue] = tag;
                }
                // A write that lands from now on shows as this.
                fill(block, &[0xff; 8]);
            });
        }
        assert_eq!(
            (since, bench.health()),
            ([None; 3], Health::Healthy),
            "seed {seed}"
        );
        bench.model.controller().lose_cache();
        bench.run(request(Action::Read, 0, 3), bench.data.slice(0, 3 * 512));
        for queue in 0..3 {
            let mut stored = [0; 8];
            bench.data.read(512 * queue, &mut stored);
            let allowed = acknowledged[queue]..=sent[queue];
            assert!(allowed.contains(&u64::from_le_bytes(stored)), "seed {seed}");
        }
        resets += bench.drive.queues[0].monitor().unwrap().resets();
    }
    assert!(resets > 24, "{resets}");
}
