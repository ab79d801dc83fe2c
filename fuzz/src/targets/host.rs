//! All that an NVMe-oF host sends: private data, SGLs, and Fabrics, admin and I/O commands.
//!
//! A command ends at most once, and returns no data or just what its SGL describes. Blocks lie
//! within their namespace, a read-only one is never changed, and a subsystem that admits no host
//! is never reached.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use nvmf::io::{self, Extent, Operation};
use nvmf::wire::codes::{FABRICS, admin, fabrics, log, nvm, property};
use nvmf::wire::{Command, ConnectData, DISCOVERY_NQN, Data, Direction, Keyed, Sgl, Status};
use nvmf::{Action, Binding, Catalog, Failure, Namespace, QueueId, Subsystem, Target};
use nvmf::{Usage, UsageSource};
use zerocopy::{FromZeros, IntoBytes};

use crate::input::{Input, chunk};

// The low three bits of a step say what happens, and the next two on which queue.
const ADMIT: u8 = 0;
const COMMAND: u8 = 1;
const CONNECT: u8 = 2;
const CLOSE: u8 = 3;
const WAIT: u8 = 4;

const OPEN_NQN: &str = "open";
const CLOSED_NQN: &str = "shut";
const CLOSED_VOLUME: u32 = 9;
/// The most that a worker fetches for a command that it hands to the target.
const MAX_INPUT: u32 = 4096;

fn catalog() -> Catalog {
    let namespace = |id, volume, block_shift| Namespace {
        id,
        volume,
        blocks: 1000,
        block_shift,
        read_only: id == 7,
        write_back: id == 1,
        ana_group: 1,
        ..Namespace::default()
    };
    let subsystem = |nqn: &str, allowed_hosts, namespaces: &[Namespace]| Subsystem {
        nqn: nqn.into(),
        serial: "1".into(),
        model: "Pollux".into(),
        allowed_hosts,
        controller_ids: 1..=2,
        ana_states: BTreeMap::new(),
        shared: false,
        namespaces: namespaces.into(),
    };
    let closed = [namespace(1, CLOSED_VOLUME, 9)];
    Catalog {
        subsystems: vec![
            subsystem(OPEN_NQN, None, &[namespace(1, 0, 9), namespace(7, 1, 12)]),
            subsystem(CLOSED_NQN, Some(Vec::new()), &closed),
        ],
        ports: vec![4420],
        referrals: vec!["192.0.2.11:4420".parse().expect("an address")],
        in_capsule_budget: 1 << 20,
        ..Catalog::default()
    }
}

struct Unused;

impl UsageSource for Unused {
    fn usage(&self, _: u32) -> impl Iterator<Item = Usage> {
        std::iter::empty()
    }
}

#[derive(Default)]
struct Queue {
    binding: Option<Binding>,
    in_capsule_bytes: u32,
    /// The length that each unanswered command may return, by tag.
    unanswered: BTreeMap<u16, u32>,
}

struct Scene {
    target: Target,
    queues: BTreeMap<QueueId, Queue>,
    last_tag: u16,
    accepted: bool,
}

impl Scene {
    /// `sent` is the start of the command's data, and the rest is zero.
    fn command(&mut self, id: QueueId, command: Command, sent: &[u8]) {
        let Some(queue) = self.queues.get_mut(&id) else {
            return;
        };
        let received = queue.in_capsule_bytes.min(sent.len() as u32);
        let Ok(data) = command.sgl.check(command.direction(), received) else {
            return;
        };
        let length = data.length();
        assert!(length <= nvmf::MAX_TRANSFER);
        if let Data::InCapsule { offset, length } = data {
            assert!(offset + length <= received);
        }
        if let Some(binding) = &queue.binding
            && let Some(namespaces) = &binding.namespaces
            && !io::is_for_target(&command)
        {
            if let Err(status) = check_io(&command, length, namespaces, sent) {
                (self.target).record_failure(id, Failure::of(&command, status, true));
            }
            return;
        }
        let mut input = Vec::new();
        if command.direction() == Direction::FromHost && length <= MAX_INPUT {
            input.extend(sent);
            input.resize(length as usize, 0);
        }
        self.last_tag += 1;
        queue.unanswered.insert(self.last_tag, length);
        (self.target).submit((id, self.last_tag), command, length, input, &Unused);
    }

    fn end(&mut self, id: QueueId, tag: u16) -> Option<u32> {
        let length = self.queues.get_mut(&id)?.unanswered.remove(&tag);
        Some(length.expect("a command ends once"))
    }

    fn settle(&mut self) {
        while self.target.work() {}
        let mut closing = Vec::new();
        while let Some(action) = self.target.next_action() {
            match action {
                Action::Respond(id, tag, outcome) => {
                    self.accepted |= outcome.status == Status::SUCCESS;
                    if let Some(length) = self.end(id, tag) {
                        assert!([0, length as usize].contains(&outcome.data.len()));
                    }
                }
                Action::Forget(id, tag) => _ = self.end(id, tag),
                Action::Bind(id, binding) => {
                    let mut reached = binding.namespaces.iter().flat_map(|all| all.iter());
                    assert!(reached.all(|namespace| namespace.volume != CLOSED_VOLUME));
                    self.queues.get_mut(&id).expect("admitted").binding = Some(binding);
                }
                Action::Close(id) => closing.push(id),
                Action::Flush(number, _) => self.target.flushed(number, Status::SUCCESS),
                Action::Settle(_, ticket) => self.target.settled(ticket),
                Action::Barrier(id) => self.target.passed(id),
                _ => {}
            }
        }
        for &id in &closing {
            self.queues.remove(&id).expect("a queue closes once");
            self.target.queue_closed(id);
        }
        if !closing.is_empty() {
            self.settle();
        }
    }
}

fn check_io(command: &Command, length: u32, all: &[Namespace], sent: &[u8]) -> Result<(), Status> {
    let request = io::decode(command, length, all, true)?;
    let (namespace, operation) = (request.namespace, request.operation);
    assert_eq!(namespace.id, command.namespace.get());
    let read = |offset: usize, bytes: &mut [u8]| {
        assert!(offset + bytes.len() <= length as usize);
        for (at, byte) in (offset..).zip(bytes) {
            *byte = sent.get(at).copied().unwrap_or(0);
        }
    };
    operation.check_data(namespace, read)?;
    _ = io::check_fused_half(command.fuse(), operation);
    let listed = |list: io::ExtentList| (0..).map_while(move |index| list.get(index, read));
    let (extents, changes): (Vec<Extent>, _) = match operation {
        Operation::Read(extent) | Operation::Compare(extent) | Operation::Write(extent) => {
            assert_eq!(extent.blocks << namespace.block_shift, length);
            (vec![extent], matches!(operation, Operation::Write(_)))
        }
        Operation::Verify(extent) => (vec![extent], false),
        Operation::WriteZeroes { extent, .. } => (vec![extent], true),
        Operation::Deallocate(list) => (listed(list).collect(), true),
        Operation::Copy {
            sources,
            destination: start,
        } => {
            let blocks = listed(sources).map(|extent| extent.blocks).sum();
            (
                listed(sources).chain([Extent { start, blocks }]).collect(),
                true,
            )
        }
        _ => (Vec::new(), false),
    };
    assert!(!(changes && namespace.read_only));
    for extent in extents {
        assert!(extent.start + u64::from(extent.blocks) <= namespace.blocks);
    }
    Ok(())
}

pub fn run(bytes: &[u8]) -> bool {
    let not_random = |bytes: &mut [u8]| {
        bytes.fill(0x5a);
        true
    };
    let mut scene = Scene {
        target: Target::new(catalog(), 1, not_random),
        queues: BTreeMap::new(),
        last_tag: 0,
        accepted: false,
    };
    let (mut input, mut now) = (Input(bytes), Duration::ZERO);
    while let Some(step) = input.step() {
        let id = QueueId((step >> 3 & 3).into());
        match step & 7 {
            ADMIT if !scene.queues.contains_key(&id) => {
                let peer = Ipv4Addr::new(192, 0, 2, 1 + (step >> 7));
                if let Ok(plan) = scene.target.admit(id, peer, input.chunk()) {
                    assert!((2..=nvmf::MAX_QUEUE_DEPTH).contains(&plan.depth));
                    scene.queues.entry(id).or_default().in_capsule_bytes = plan.in_capsule_bytes;
                }
            }
            COMMAND => scene.command(id, input.value(), input.chunk()),
            // Connect's data without its kilobyte of padding, which would soak up mutations.
            CONNECT => {
                let (command, mut data) = (input.value(), ConnectData::new_zeroed());
                data.host_id[0] = input.byte();
                data.controller_id = input.value();
                for field in [&mut data.subsystem_nqn, &mut data.host_nqn] {
                    *field = Input(input.chunk()).value();
                }
                scene.command(id, command, data.as_bytes());
            }
            CLOSE => scene.target.close_queue(id),
            WAIT => {
                now += Duration::from_secs(input.byte().into());
                scene.target.set_time(now);
                scene.target.expire();
            }
            _ => {}
        }
        scene.settle();
    }
    scene.target.close_all();
    scene.settle();
    assert!(scene.queues.is_empty());
    scene.accepted
}

pub fn seeds() -> Vec<Vec<u8>> {
    let capsule = |opcode, namespace: u8, length, dwords: &[u32]| {
        let mut command = Command::new(opcode);
        command.namespace = u32::from(namespace).into();
        command.sgl = Sgl::keyed(Keyed {
            address: 0,
            length,
            key: 1,
            invalidate: true,
        });
        (command.dwords.as_mut_bytes())[..size_of_val(dwords)].copy_from_slice(dwords.as_bytes());
        command
    };
    let on = |queue: u8, command: Command| {
        [
            &[COMMAND | queue << 3],
            command.as_bytes(),
            &chunk(&[0; 32]),
        ]
        .concat()
    };
    let connect = |queue: u8, controller: u16, nqn: &str| {
        let private_data = [
            0,
            queue.into(),
            32,
            31,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0u16,
        ];
        let command = capsule(
            FABRICS,
            fabrics::CONNECT,
            1024,
            &[u32::from(queue) << 16, 31, 9000],
        );
        let parts: [&[u8]; _] = [
            &[ADMIT | queue << 3],
            &chunk(private_data.as_bytes()),
            &[CONNECT | queue << 3],
            command.as_bytes(),
            &[1],
            controller.as_bytes(),
            &chunk(nqn.as_bytes()),
            &chunk(b"host"),
        ];
        parts.concat()
    };
    let configure = |value| {
        let dwords = [0, property::CONFIGURATION, value];
        on(0, capsule(FABRICS, fabrics::PROPERTY_SET, 0, &dwords))
    };
    let start = |nqn| {
        [
            connect(0, ConnectData::ANY_CONTROLLER, nqn),
            configure(0x46_0001),
        ]
        .concat()
    };
    let get_log = |page: u8| capsule(admin::GET_LOG_PAGE, 0, 512, &[127 << 16 | u32::from(page)]);
    let identify = capsule(admin::IDENTIFY, 0, 4096, &[1]);
    let steps = [
        on(
            0,
            capsule(FABRICS, fabrics::PROPERTY_GET, 0, &[0, property::STATUS]),
        ),
        on(0, capsule(admin::IDENTIFY, 1, 4096, &[0])),
        on(0, get_log(log::ERRORS)),
        on(0, capsule(admin::SET_FEATURES, 0, 0, &[0x06, 0])),
        on(0, capsule(admin::GET_FEATURES, 0, 0, &[0x07])),
        on(0, capsule(admin::ASYNC_EVENT, 0, 0, &[])),
        on(1, capsule(nvm::READ, 7, 4096, &[999])),
        on(1, capsule(nvm::WRITE, 1, 1024, &[998, 0, 1])),
        on(1, capsule(nvm::DATASET_MANAGEMENT, 1, 32, &[1, 4])),
        on(1, capsule(nvm::COPY, 1, 32, &[5])),
        configure(0x46_4001),
        vec![CLOSE | 1 << 3, WAIT, 100],
    ];
    let serving = [start(OPEN_NQN), on(0, identify), connect(1, 1, OPEN_NQN)].concat();
    let mut seeds = steps.map(|step| [&serving[..], &step].concat()).to_vec();
    seeds.push([start(DISCOVERY_NQN), on(0, get_log(log::DISCOVERY))].concat());
    seeds.push([start(CLOSED_NQN), start(OPEN_NQN)].concat());
    seeds
}
