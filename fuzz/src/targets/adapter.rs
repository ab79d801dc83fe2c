//! All that the adapter tells the driver: capabilities, answers, completions and events.
//!
//! A completion must be taken exactly when it names outstanding work, and give that work's token.
//! Whatever the adapter said, a reset must return every frame.

use std::collections::VecDeque;
use std::time::Duration;

use erdma::abi::command::{CommonOpcode, RdmaOpcode};
use erdma::abi::completion::{Cqe, QueueType};
use erdma::{Cq, CqOptions, Device, DeviceOptions, Payload, Qp, QpOptions, Request, Result, Sge};
use erdma_model::{CommandFault, Commands, Crash, Fabric, Function, Inbox};
use zerocopy::IntoBytes;

use crate::input::Input;

const SEND: u8 = 0;
const RECEIVE: u8 = 1;
const RING: u8 = 2;
const COMPLETION: u8 = 3;
const COMMAND: u8 = 4;
const ANSWER: u8 = 5;
const EVENT: u8 = 6;
const WAIT: u8 = 7;

/// What one work queue has outstanding, as (index, token).
#[derive(Default)]
struct Ledger {
    work: VecDeque<(u16, u32)>,
    rung: usize,
    next: u16,
}

impl Ledger {
    fn post(&mut self, size: usize, token: u32) {
        self.work.push_back((self.next, token));
        self.next = self.next.wrapping_add(size as u16);
    }

    /// Retires up to `index`, if that is among the first `reach` that were rung.
    fn retire(&mut self, index: u16, reach: usize) -> Option<u32> {
        let mut candidates = self.work.iter().take(self.rung.min(reach));
        let count = candidates.position(|&(start, _)| start == index)? + 1;
        self.rung -= count;
        self.work.drain(..count).next_back().map(|(_, token)| token)
    }
}

struct Queues {
    qp: Qp<Function>,
    cq: Cq<Function>,
    sends: Ledger,
    receives: Ledger,
}

impl Queues {
    fn complete(&mut self, function: &Function, entry: [u8; 32]) -> bool {
        assert!(function.inject_entry(Inbox::Completions(self.cq.number()), entry));
        let completion = self.cq.poll().expect("the entry is new");
        _ = (completion.operation(), completion.immediate());
        _ = (completion.status(), completion.invalidated_key());
        let cqe: Cqe = zerocopy::transmute!(entry);
        let index = cqe.index.get() as u16;
        let expected = match QueueType::from_code(entry[2]) {
            _ if cqe.qpn.get() != self.qp.number() => None,
            Some(QueueType::Send) => self.sends.retire(index, usize::MAX),
            Some(QueueType::Receive) => self.receives.retire(index, 1),
            _ => None,
        };
        assert_eq!(self.qp.complete(&completion).ok(), expected);
        expected.is_some()
    }
}

pub fn run(bytes: &[u8]) -> bool {
    let fabric = Fabric::new();
    fabric.set_tick(Duration::from_micros(100));
    let function = fabric.add_function([2, 0, 0, 0, 0, 1], 2 << 20);
    let accepted = drive(&function, Input(bytes));
    assert_eq!(function.frames_in_use(), 0);
    fabric.assert_clean();
    accepted.unwrap_or(false)
}

fn drive(function: &Function, mut input: Input) -> Result<bool> {
    let garbled = input.byte();
    let queries = [
        Commands::Rdma(RdmaOpcode::QueryDevice),
        Commands::Rdma(RdmaOpcode::CreateQp),
        Commands::Common(CommonOpcode::AllocateDoorbells),
    ];
    for (bit, query) in queries.into_iter().enumerate() {
        if garbled >> bit & 1 != 0 {
            function.fail_commands(query, CommandFault::Garble(input.value()));
        }
    }
    let mut options = DeviceOptions::default();
    options.extended_doorbells = garbled & 4 != 0;
    options.interrupts = garbled & 8 != 0;
    let mut device = Device::open(function.clone(), options)?;
    if garbled & 4 != 0 {
        // The model would refuse queues in pages that it never gave out.
        return Ok(false);
    }
    let mut events = device.take_event_queue(1).expect("there is one");
    let pd = device.create_pd()?;
    let cq = device.wait(device.create_cq(CqOptions::new(32)))?;
    let qp = device.wait(device.create_qp(&pd, cq.handle(), QpOptions::new(16, 4)))?;
    let (sends, receives) = Default::default();
    let mut queues = Queues {
        qp,
        cq,
        sends,
        receives,
    };
    // From here on the input plays the adapter.
    function.crash(Crash::Silent);

    let (mut accepted, mut commands, mut token) = (false, Vec::new(), 0);
    while let Some(step) = input.step() {
        token += 1;
        match step % 8 {
            SEND => {
                let payload = &[0; erdma::MAX_INLINE_BYTES][..usize::from(step >> 3) * 3];
                let request = Request::send(Payload::Inline(payload)).token(token);
                let size = request.wqebbs();
                if queues.qp.post(request).is_ok() {
                    queues.sends.post(size, token);
                }
            }
            RECEIVE => {
                let posted = queues.qp.post_receive(Sge::EMPTY, token);
                if posted.is_ok() {
                    queues.receives.post(1, token);
                }
            }
            RING => {
                queues.qp.ring();
                queues.sends.rung = queues.sends.work.len();
                queues.receives.rung = queues.receives.work.len();
            }
            COMPLETION => accepted |= queues.complete(function, input.value()),
            COMMAND if commands.len() < 200 => commands.push(device.counters()),
            ANSWER => assert!(function.inject_entry(Inbox::Answers, input.value())),
            EVENT => {
                let inboxes = [
                    Inbox::Events,
                    Inbox::CompletionEvents((step >> 4 & 1).into()),
                ];
                assert!(function.inject_entry(inboxes[usize::from(step >> 3 & 1)], input.value()));
                _ = (device.poll_event(), events.poll());
            }
            WAIT => (function.fabric()).advance(Duration::from_millis(step.into()) * 10),
            _ => {}
        }
        device.step();
    }
    device.close().expect("a reset cures a crash");
    for mut command in commands {
        // No counters were ever written, so no answer may pass for them.
        assert!(matches!(command.poll(), Some(Err(_))));
    }
    Ok(accepted)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let entry = |step, queue: QueueType, index: u32| {
        let cqe = Cqe {
            header: (u32::from(queue as u8) << 8).into(),
            index: index.into(),
            qpn: 1.into(),
            ..Cqe::default()
        };
        [&[step], cqe.as_bytes()].concat()
    };
    let work = [
        &[SEND, SEND | 0xf8, SEND, RECEIVE, RECEIVE, RING, COMMAND][..],
        &entry(COMPLETION, QueueType::Send, 1),
        &entry(COMPLETION, QueueType::Receive, 0),
        &entry(ANSWER, QueueType::Command, 20),
        &entry(EVENT, QueueType::Send, 0),
        &[WAIT],
    ]
    .concat();
    let capabilities = [16u64 << 40 | 13 << 16 | 31, 8 << 16];
    vec![
        [&[0], &work[..]].concat(),
        [&[1], capabilities.as_bytes(), &work].concat(),
    ]
}
