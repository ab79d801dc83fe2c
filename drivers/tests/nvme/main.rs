//! The NVMe driver against a register-level model of a drive.
#![allow(unsafe_code)]

mod garbage;
mod health;
mod recovery;

use std::sync::Arc;
use std::time::Duration;

use dma::PAGE_SIZE;
use dma::{Page, Span};
use drive_model::{Heap, Memory, Namespace, NvmeModel, Spec};
use drivers::nvme::{self, Error, NvmeQueue};
use drivers::{Action, Drive, DriveError, DriveQueue, Extent, QueueFull, Request};

type Outcome = (u64, Result<(), DriveError>);

fn bring_up(model: &NvmeModel, queues: usize) -> Result<Drive<NvmeQueue<NvmeModel>>, Error> {
    // As in the firmware, the drive reaches no memory until the driver lets it.
    model.controller().bus_mastering = false;
    let function = model.clone();
    let bus_mastering = move |on| {
        function.controller().bus_mastering = on;
        true
    };
    nvme::bring_up_with(
        model.clone(),
        "00:04.0",
        Default::default(),
        |_| queues,
        bus_mastering,
    )
}

/// A drive, and scattered pages for its data.
struct Bench {
    model: NvmeModel,
    drive: Drive<NvmeQueue<NvmeModel>>,
    data: Span<'static>,
    now: Duration,
}

impl Bench {
    fn new(spec: Spec) -> Self {
        Self::with_queues(spec, 1)
    }

    fn with_queues(spec: Spec, queues: usize) -> Self {
        let heap = Arc::new(Heap::new(usize::MAX));
        let frames = (0..130).map(|_| heap.allocate(1).unwrap());
        let pages = frames.map(|frames| Page {
            cpu: frames.cpu,
            bus: frames.bus,
        });
        // SAFETY: the pages are never released.
        let data = unsafe { Span::new(pages.collect::<Vec<_>>().leak()) };
        let model = NvmeModel::new(spec, heap);
        let drive = bring_up(&model, queues).unwrap();
        Self {
            model,
            drive,
            data,
            now: Duration::ZERO,
        }
    }

    fn submit(&mut self, request: Request, data: Span<'static>) -> Result<(), QueueFull> {
        self.submit_on(0, request, data)
    }

    fn submit_on(
        &mut self,
        queue: usize,
        request: Request,
        data: Span<'static>,
    ) -> Result<(), QueueFull> {
        // SAFETY: the pages are never released.
        unsafe { self.drive.queues[queue].submit(&request, data) }
    }

    fn submit_read(&mut self, tag: u64) -> Result<(), QueueFull> {
        let read = request(Action::Read, 0, 8);
        self.submit(Request { tag, ..read }, self.data.slice(0, PAGE_SIZE))
    }

    fn poll(&mut self) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for queue in &mut self.drive.queues {
            queue.poll(self.now, |tag, result| outcomes.push((tag, result)));
        }
        outcomes
    }

    fn run(&mut self, request: Request, data: Span<'static>) {
        self.submit(request, data).unwrap();
        assert_eq!(self.poll(), [(request.tag, Ok(()))], "{request:?}");
    }

    /// The first byte of the first disk.
    fn first_byte(&mut self) -> u8 {
        let (block, mut byte) = (self.data.slice(PAGE_SIZE, 512), [0]);
        self.run(request(Action::Read, 0, 1), block);
        block.read(0, &mut byte);
        byte[0]
    }
}

fn fill(data: Span<'_>, bytes: &[u8]) {
    // SAFETY: each test owns its bench's pages, and has one thread.
    unsafe { data.write(0, bytes) }
}

fn request(action: Action, start: u64, blocks: u32) -> Request {
    Request {
        tag: u64::MAX,
        disk: 1,
        action,
        extent: Extent { start, blocks },
        force_unit_access: false,
    }
}

fn forced_write(tag: u64) -> Request {
    Request {
        tag,
        force_unit_access: true,
        ..request(Action::Write, 0, 1)
    }
}

#[test]
fn finds_the_namespaces_that_it_can_serve() {
    let plain = |id| Namespace::new(id, 100, 9);
    let namespaces = vec![
        Namespace::new(1, 1 << 33, 9),
        Namespace::new(2, 100, 13),
        Namespace {
            metadata: 8,
            ..plain(3)
        },
        Namespace::new(7, 100, 12),
        Namespace {
            read_only: true,
            ..plain(9)
        },
    ];
    for version in [(1, 0), (1, 3), (2, 0)] {
        let Bench { drive, .. } = Bench::new(Spec {
            serial: " A B\x1b[2J\0",
            version,
            namespaces: namespaces.clone(),
            max_transfer: 3,
            ..Spec::default()
        });
        assert_eq!(drive.serial, "A B?[2J");
        assert_eq!(drive.description, "NVMe at 00:04.0, Pollux drive model");
        let disks = drive.disks.iter().map(|disk| {
            let shape = disk.geometry;
            let limits = [shape.max_transfer_blocks, shape.max_zero_blocks];
            (
                disk.id,
                shape.blocks,
                shape.block_shift,
                limits,
                shape.read_only,
            )
        });
        let expected = [
            (1, 1 << 33, 9, [64; 2], false),
            (7, 100, 12, [8; 2], false),
            (9, 100, 9, [64; 2], true),
        ];
        assert_eq!(disks.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn claims_only_the_commands_that_the_drive_has() {
    let spec = Spec {
        optional_commands: false,
        ..Spec::default()
    };
    let geometry = Bench::new(spec).drive.disks[0].geometry;
    assert_eq!(
        [geometry.max_zero_blocks, geometry.max_discard_blocks],
        [0; 2]
    );
}

#[test]
fn does_not_trust_qemu_to_force_unit_access() {
    for (model, ignores_fua, commands) in [("QEMU NVMe Ctrl", true, 2), ("Any other", false, 1)] {
        let mut bench = Bench::new(Spec {
            model,
            ignores_fua,
            ..Spec::default()
        });
        let block = bench.data.slice(0, 512);
        fill(block, &[7; 512]);
        bench.submit(forced_write(1), block).unwrap();
        assert_eq!([bench.poll(), bench.poll()].concat(), [(1, Ok(()))]);
        assert_eq!(bench.model.controller().counters.commands, commands);
        bench.model.controller().lose_cache();
        assert_eq!(bench.first_byte(), 7);
    }
}

#[test]
fn waits_for_a_slow_drive_as_long_as_it_asks() {
    let start = |seconds| {
        let spec = Spec {
            timeout: Duration::from_secs(60),
            start_delay: Duration::from_secs(seconds),
            ..Spec::default()
        };
        let drive = bring_up(&NvmeModel::new(spec, Arc::new(Heap::new(100))), 1);
        drive.map(|drive| (drive.disks.len(), drive.queues.len()))
    };
    assert_eq!(start(60), Ok((1, 1)));
    assert_eq!(start(62), Err(Error::Timeout("become ready")));
}

#[test]
fn takes_the_queues_that_drive_and_memory_allow_and_gives_all_back() {
    for (wanted, frames, expected) in [
        (0, 1000, Ok(0)),
        (2, 1000, Ok(2)),
        (8, 1000, Ok(3)),
        (8, 80, Ok(1)),
        (8, 60, Err(Error::OutOfMemory)),
        (8, 2, Err(Error::OutOfMemory)),
    ] {
        let heap = Arc::new(Heap::new(frames));
        let model = NvmeModel::new(
            Spec {
                queues: 3,
                ..Spec::default()
            },
            heap.clone(),
        );
        let queues = bring_up(&model, wanted).map(|drive| drive.queues.len());
        assert_eq!(queues, expected);
        let controller = model.controller();
        assert!(!controller.is_ready());
        assert_eq!((heap.in_use(), controller.counters.commands), (0, 0));
    }
}

#[test]
fn acts_like_a_disk_with_a_write_cache() {
    const WINDOW: usize = 1 << 19;
    /// Block numbers need more than 32 bits.
    const BASE: u64 = (1 << 32) - 50;
    for (seed, shift, entries, max_transfer) in [(1, 9, 2, 0), (2, 12, 1024, 7), (3, 9, 7, 1)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new(Spec {
            namespaces: vec![Namespace::new(1, 1 << 33, shift)],
            doorbell_stride: seed as u8,
            entries,
            max_transfer,
            ..Spec::default()
        });
        let most = bench.drive.disks[0].geometry.max_transfer_blocks;
        let (mut seen, mut durable) = (vec![0; WINDOW], vec![0; WINDOW]);
        for _ in 0..600 {
            let blocks = random.u32(1..=most + most / 4).min(most);
            let len = (blocks as usize) << shift;
            let at = random.usize(..=WINDOW - len) >> shift << shift;
            let data = bench.data.slice(random.usize(..PAGE_SIZE) & !3, len);
            let on_blocks = |action| request(action, BASE + (at >> shift) as u64, blocks);
            let zeroes = Action::WriteZeroes {
                deallocate: random.bool(),
            };
            let (action, data) = match random.u8(..12) {
                0 => {
                    bench.run(request(Action::Flush, 0, 0), Span::EMPTY);
                    durable.clone_from(&seen);
                    continue;
                }
                1 => {
                    bench.model.controller().lose_cache();
                    seen.clone_from(&durable);
                    continue;
                }
                2..7 => {
                    bench.run(on_blocks(Action::Read), data);
                    let mut bytes = vec![0; len];
                    data.read(0, &mut bytes);
                    assert!(bytes == seen[at..][..len], "seed {seed}");
                    continue;
                }
                7 => (Action::Discard, Span::EMPTY),
                8 => (zeroes, Span::EMPTY),
                _ => (Action::Write, data),
            };
            let changed = &mut seen[at..][..len];
            changed.fill(0);
            random.fill(&mut changed[..data.len()]);
            fill(data, &changed[..data.len()]);
            let force_unit_access = action != Action::Discard && random.bool();
            bench.run(
                Request {
                    force_unit_access,
                    ..on_blocks(action)
                },
                data,
            );
            if force_unit_access {
                durable[at..][..len].copy_from_slice(changed);
            }
        }
    }
}

#[test]
fn a_batch_costs_two_doorbells_and_no_register_read() {
    let mut bench = Bench::new(Spec::default());
    bench.model.controller().counters = Default::default();
    (0..32).for_each(|tag| bench.submit_read(tag).unwrap());
    assert_eq!(bench.poll().len(), 32);
    assert_eq!(bench.poll(), []);
    let counters = bench.model.controller().counters;
    assert_eq!((counters.doorbells, counters.register_reads), (2, 0));
}

#[test]
fn a_full_queue_completes_in_any_order() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut bench = Bench::new(Spec::default());
    bench.model.controller().hold = true;
    let mut held = Vec::new();
    let mut tags = 0..;
    for _ in 0..20 {
        held.extend(
            tags.by_ref()
                .take_while(|&tag| bench.submit_read(tag).is_ok()),
        );
        assert_eq!((held.len(), bench.poll()), (255, vec![]));
        let finish = |_| {
            let index = random.usize(..held.len());
            bench.model.controller().finish(index);
            (held.remove(index), Ok(()))
        };
        let finished: Vec<_> = (0..200).map(finish).collect();
        assert_eq!(bench.poll(), finished);
    }
}

#[test]
fn ignores_completions_of_commands_that_the_drive_does_not_hold() {
    let mut bench = Bench::new(Spec::default());
    bench.model.controller().hold = true;
    bench.submit_read(0).unwrap();
    // Each command takes the slot of the one before it.
    for tag in 0..2 {
        assert_eq!(bench.poll(), []);
        let held = bench.model.controller().held()[0];
        for id in (0..=u16::MAX).filter(|&id| id != held) {
            bench.model.controller().complete(1, id, 0, 0);
            assert_eq!(bench.poll(), []);
        }
        bench.model.controller().finish(0);
        bench.model.controller().complete(1, held, 0, 0);
        assert_eq!(bench.poll(), [(tag, Ok(()))]);
        bench.submit_read(tag + 1).unwrap();
    }
}

#[test]
fn tells_errors_that_may_pass_from_those_that_will_not() {
    const DO_NOT_RETRY: u16 = 0x4000;
    let mut bench = Bench::new(Spec::default());
    for (status, error) in [
        (0x006, DriveError::Failed),
        (0x082, DriveError::Failed),
        (0x281, DriveError::Failed),
        (0x281 | DO_NOT_RETRY, DriveError::Medium),
        (0x280 | DO_NOT_RETRY, DriveError::Medium),
        (0x006 | DO_NOT_RETRY, DriveError::Refused),
        (0x080, DriveError::Refused),
        (0x081 | DO_NOT_RETRY, DriveError::Full),
        (0x020 | DO_NOT_RETRY, DriveError::WriteProtected),
        (0x182, DriveError::WriteProtected),
    ] {
        bench.model.controller().failures.push_back(status);
        bench.submit_read(7).unwrap();
        assert_eq!(bench.poll(), [(7, Err(error))], "{status:#x}");
    }
}
