//! An NVMe drive that garbles its Identify data, and completes anything with any status.
//!
//! Each request ends once, and succeeds only when the drive has said so of that very command.
//! Every frame comes back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dma::Span;
use drive_model::{Heap, NvmeModel, Spec};
use drivers::nvme::{self, NvmeQueue};
use drivers::{Action, DriveQueue, Extent, Health, Request};

use crate::input::Input;

const SUBMIT: u8 = 0;
const FINISH: u8 = 1;
const INVENT: u8 = 2;
const WAIT: u8 = 3;
const CRASH: u8 = 4;
const STEPS: u8 = 5;

#[rustfmt::skip]
pub const SEED: &[u8] = &[
    0x81, 77, 0, 3,
    SUBMIT, 0, SUBMIT, 3, SUBMIT, 2,
    FINISH, 1, 0, 0, FINISH, 0, 0x81, 0x42, INVENT, 6, 1, 0, 0, 9, 0,
    CRASH, WAIT, 20, FINISH, 0, 0, 0, WAIT, 2, SUBMIT, 0, FINISH, 0, 0, 0,
];

const QUEUE: u16 = 1;
const STATUS_CODE: u16 = 0x7ff;
const STATUS_FIELD: u16 = 0x7fff;
const TURN: Duration = Duration::from_millis(250);
/// Longer than a command's time-out and a reset.
const TURNS_TO_GIVE_UP: u8 = 120;

struct Bench {
    model: NvmeModel,
    queue: NvmeQueue<NvmeModel>,
    now: Duration,
    outstanding: BTreeSet<u64>,
    /// The request behind each command that the drive holds.
    tags: BTreeMap<u16, u64>,
}

impl Bench {
    fn is_healthy(&self) -> bool {
        let monitor = self.queue.monitor().expect("an NVMe drive has one");
        monitor.health() == Health::Healthy
    }

    /// Only `may_succeed` may succeed. Returns how many requests ended.
    fn poll(&mut self, may_succeed: Option<u64>) -> usize {
        let before = self.outstanding.len();
        self.queue.poll(self.now, |tag, result| {
            assert!(self.outstanding.remove(&tag), "a request ends once");
            assert!(result.is_err() || may_succeed == Some(tag));
        });
        before - self.outstanding.len()
    }

    /// Polls, and takes any new command for one of the request `tag`.
    fn follow(&mut self, tag: u64, may_succeed: bool) {
        let before = self.model.controller().held();
        self.poll(may_succeed.then_some(tag));
        let held = self.model.controller().held().into_iter();
        let new = held.filter(|id| !before.contains(id));
        self.tags.extend(new.map(|id| (id, tag)));
    }

    fn submit(&mut self, tag: u64, choice: u8) {
        let zeroes = Action::WriteZeroes { deallocate: false };
        let action = [Action::Flush, Action::Discard, zeroes, zeroes][usize::from(choice % 4)];
        let request = Request {
            tag,
            disk: 1,
            action,
            extent: Extent {
                start: 0,
                blocks: (action != Action::Flush).into(),
            },
            force_unit_access: choice % 4 == 3,
        };
        #[expect(unsafe_code, reason = "submits to a drive")]
        // SAFETY: these requests have no data.
        if unsafe { self.queue.submit(&request, Span::EMPTY) }.is_ok() {
            self.outstanding.insert(tag);
            self.follow(tag, false);
        }
    }

    fn finish(&mut self, choice: u8, status: u16) {
        let mut drive = self.model.controller();
        let held = drive.held();
        let Some(index) = usize::from(choice).checked_rem(held.len()) else {
            return;
        };
        drive.failures.push_back(status);
        drive.finish(index);
        drop(drive);
        // The probe after a reset is no request's.
        let tag = self.tags.remove(&held[index]).unwrap_or(u64::MAX);
        self.follow(tag, status & STATUS_CODE == 0);
    }

    fn invent(&mut self, id: u16, status: u16, head: u16) {
        if self.is_healthy() && !self.model.controller().held().contains(&id) {
            self.model.controller().false_head = Some(head);
            self.model.controller().complete(QUEUE, id, status, 0);
            assert_eq!(self.poll(None), 0);
        }
    }

    fn wait(&mut self, turns: u8) {
        for _ in 0..turns {
            self.now += TURN;
            self.poll(None);
        }
    }
}

pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    let shape = input.byte();
    let patches: Vec<(u16, u8)> = (0..shape % 8)
        .map(|_| (input.value(), input.byte()))
        .collect();
    let spec = Spec {
        // The driver follows this drive's forced writes with a flush.
        model: ["Any", "QEMU NVMe Ctrl"][usize::from(shape >> 7)],
        version: (1, shape >> 3 & 7),
        entries: 8,
        ..Spec::default()
    };
    let heap = Arc::new(Heap::new(100));
    let model = NvmeModel::new(spec, heap.clone());
    model.controller().garble = Some(Box::new(move |page| {
        for &(offset, value) in &patches {
            page[usize::from(offset) % page.len()] = value;
        }
    }));
    model.controller().hold = true;
    let drive = nvme::bring_up(model.clone(), "00:04.0", |_| 1);
    if let Some(queue) = drive.ok().and_then(|mut drive| drive.queues.pop()) {
        let bench = Bench {
            model,
            queue,
            now: Duration::ZERO,
            outstanding: BTreeSet::new(),
            tags: BTreeMap::new(),
        };
        converse(bench, input);
    }
    assert_eq!(heap.in_use(), 0);
}

fn converse(mut bench: Bench, mut input: Input) {
    let mut tag = 0;
    while let Some(step) = input.step() {
        tag += 1;
        match step % STEPS {
            SUBMIT => bench.submit(tag, input.byte()),
            FINISH => bench.finish(input.byte(), input.value::<u16>() & STATUS_FIELD),
            INVENT => bench.invent(
                input.value(),
                input.value::<u16>() & STATUS_FIELD,
                input.value(),
            ),
            WAIT => bench.wait(input.byte() % 32),
            _ => bench.model.controller().fatal = true,
        }
    }
    if !bench.outstanding.is_empty() {
        bench.wait(TURNS_TO_GIVE_UP);
    }
    assert!(bench.outstanding.is_empty());
}
