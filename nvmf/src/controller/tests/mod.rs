//! Conversations with a target, in which the test plays both the hosts and the owner.

mod admin;
mod admission;
mod connect;
mod crowd;
mod grants;
mod notices;
mod reservations;

extern crate std;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::net::Ipv4Addr;
use core::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use crate::auth::{Group, Hash, Key};
use crate::wire::codes::{self, FABRICS, fabrics, feature, identify, property};
use crate::wire::{Command, ConnectData, DISCOVERY_NQN, RdmaRequest, Status};
use crate::{
    Action, Binding, Catalog, KnownHost, Namespace, Outcome, QueueId, QueuePlan, Subsystem, Target,
    Transport, Usage, UsageSource,
};

/// Any host may use it.
const OPEN: &str = "nqn.open";
/// Only `nqn.allowed` and `nqn.keyed` may, and it has six controller ids.
const PRIVATE: &str = "nqn.private";

std::thread_local!(static CONSOLE: RefCell<String> = const { RefCell::new(String::new()) });

struct Console;

impl log::Log for Console {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        CONSOLE.with_borrow_mut(|lines| *lines += &alloc::format!("{}\n", record.args()));
    }

    fn flush(&self) {}
}

struct Unused;

impl UsageSource for Unused {
    fn usage(&self, _: u32) -> impl Iterator<Item = Usage> {
        core::iter::empty()
    }
}

fn catalog(connection_memory: u64) -> Catalog {
    let subsystem = |nqn: &str, allowed_hosts, controller_ids, volume| Subsystem {
        nqn: nqn.into(),
        serial: "1".into(),
        model: "Pollux".into(),
        allowed_hosts,
        controller_ids,
        ana_states: BTreeMap::new(),
        shared: false,
        namespaces: [Namespace {
            id: 1,
            volume,
            blocks: 8,
            block_shift: 9,
            ana_group: 1,
            write_back: true,
            uuid: [volume as u8; 16],
            ..Namespace::default()
        }]
        .into(),
    };
    let allowed = ["nqn.keyed", "nqn.allowed"].map(String::from).into();
    let key = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";
    Catalog {
        subsystems: [
            subsystem(OPEN, None, 1..=0xffef, 0),
            subsystem(PRIVATE, Some(allowed), 1..=6, 1),
        ]
        .into(),
        ports: [(Transport::Rdma, 4420), (Transport::Tcp, 4421)]
            .map(|(transport, service)| crate::Port::for_all(transport, service))
            .into(),
        connection_memory,
        in_capsule_budget: 16 << 20,
        hosts: [KnownHost {
            nqn: "nqn.keyed".into(),
            keys: [Key::parse(key, crate::auth::KeyKind::Chap).unwrap()].into(),
            tls_keys: Vec::new(),
            controller_key: None,
            hash: Hash::Sha256,
            dh_group: Group::None,
        }]
        .into(),
        ..Catalog::default()
    }
}

fn command(opcode: u8, dwords: &[u32]) -> Command {
    let mut command = Command::new(opcode);
    (command.dwords.iter_mut().zip(dwords)).for_each(|(to, &from)| to.set(from));
    command
}

fn fabrics_command(kind: u8, dwords: &[u32]) -> Command {
    Command {
        namespace: u32::from(kind).into(),
        ..command(FABRICS, dwords)
    }
}

fn set_configuration(value: u32) -> Command {
    fabrics_command(fabrics::PROPERTY_SET, &[0, property::CONFIGURATION, value])
}

fn set_feature(id: u8, value: u32) -> Command {
    command(codes::admin::SET_FEATURES, &[id.into(), value])
}

fn get_log(id: u8, offset: u64, length: u32) -> Command {
    let last = length / 4 - 1;
    let (low, high) = (offset as u32, (offset >> 32) as u32);
    let dwords = [last << 16 | u32::from(id), last >> 16, low, high];
    command(codes::admin::GET_LOG_PAGE, &dwords)
}

/// Who connects to what, from 192.0.2.`address`.
#[derive(Clone, Copy)]
struct Path<'a> {
    address: u8,
    host: &'a str,
    subsystem: &'a str,
}

fn path<'a>(address: u8, host: &'a str, subsystem: &'a str) -> Path<'a> {
    Path {
        address,
        host,
        subsystem,
    }
}

#[derive(Clone, Copy)]
struct Association<'a> {
    path: Path<'a>,
    admin: QueueId,
    id: u16,
}

struct Owner {
    target: Target,
    now: Duration,
    plans: BTreeMap<QueueId, QueuePlan>,
    bindings: BTreeMap<QueueId, Binding>,
    /// By queue and tag.
    responses: BTreeMap<(QueueId, u16), Outcome>,
    /// While set, a connection that is told to close stays in `closing`.
    is_slow: bool,
    closing: BTreeSet<QueueId>,
    /// The actions that it leaves to the test.
    asked: Vec<Action>,
    actions: usize,
    last_tag: u16,
}

impl Owner {
    fn new() -> Self {
        Self::serving(catalog(1 << 30))
    }

    fn serving(catalog: Catalog) -> Self {
        if log::set_logger(&Console).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
        let footprint = |it: &QueuePlan| u64::from(it.depth) * u64::from(512 + it.in_capsule_bytes);
        let mut target = Target::new(catalog, footprint, |_| true);
        target.addresses.v4 = Some(Ipv4Addr::new(192, 0, 2, 10));
        Self {
            target,
            now: Duration::ZERO,
            plans: BTreeMap::new(),
            bindings: BTreeMap::new(),
            responses: BTreeMap::new(),
            is_slow: false,
            closing: BTreeSet::new(),
            asked: Vec::new(),
            actions: 0,
            last_tag: 0,
        }
    }

    fn settle(&mut self) {
        loop {
            while let Some(action) = self.target.next_action() {
                self.actions += 1;
                match action {
                    Action::Respond(id, tag, outcome) => {
                        assert!(self.responses.insert((id, tag), outcome).is_none());
                    }
                    Action::Bind(id, binding) => _ = self.bindings.insert(id, binding),
                    Action::Close(id) => assert!(self.closing.insert(id)),
                    other => self.asked.push(other),
                }
            }
            let Some(&id) = self.closing.first().filter(|_| !self.is_slow) else {
                return;
            };
            self.closing.remove(&id);
            self.plans.remove(&id);
            self.bindings.remove(&id);
            self.responses.retain(|&(queue, _), _| queue != id);
            self.target.queue_closed(id);
        }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.target.set_time(self.now);
        self.target.expire();
        self.settle();
    }

    fn close(&mut self, id: QueueId) {
        self.target.close_queue(id);
        self.settle();
    }

    fn is_open(&self, id: QueueId) -> bool {
        self.plans.contains_key(&id) && !self.closing.contains(&id)
    }

    /// Asks for an RDMA connection. No two get the same id, so that a test sees which have closed.
    fn dial(&mut self, address: u8, queue_id: u16, depth: u16, controller: u16) -> Option<QueueId> {
        let request = RdmaRequest {
            queue_id: queue_id.into(),
            receive_entries: depth.into(),
            send_entries_minus_one: (depth - 1).into(),
            controller_id: controller.into(),
            ..RdmaRequest::new_zeroed()
        };
        let id = QueueId(self.target.last_ticket as u16);
        let peer = Ipv4Addr::new(192, 0, 2, address).into();
        let plan = self.target.admit(id, peer, 4420, request.as_bytes()).ok()?;
        self.plans.insert(id, plan);
        self.settle();
        Some(id)
    }

    /// Gives the command's tag, which is its command id too.
    fn submit(&mut self, id: QueueId, mut command: Command, length: u32, data: &[u8]) -> u16 {
        self.last_tag = self.last_tag.wrapping_add(1);
        command.id = self.last_tag.into();
        (self.target).submit((id, self.last_tag), command, length, data.into(), &Unused);
        self.settle();
        self.last_tag
    }

    fn response(&mut self, id: QueueId, tag: u16) -> Option<Outcome> {
        self.responses.remove(&(id, tag))
    }

    /// Sends a command that has room for `length` bytes, and that must complete at once.
    #[track_caller]
    fn ask(&mut self, id: QueueId, command: Command, length: u32) -> Outcome {
        let tag = self.submit(id, command, length, &[]);
        self.response(id, tag).unwrap()
    }

    fn submit_connect(&mut self, id: QueueId, path: Path<'_>, controller: u16) -> u16 {
        let (plan, mut data) = (self.plans[&id], ConnectData::new_zeroed());
        (data.host_id, data.controller_id) = ([1; 16], controller.into());
        data.subsystem_nqn[..path.subsystem.len()].copy_from_slice(path.subsystem.as_bytes());
        data.host_nqn[..path.host.len()].copy_from_slice(path.host.as_bytes());
        let dwords = [u32::from(plan.queue_id) << 16, u32::from(plan.depth - 1)];
        let connect = fabrics_command(fabrics::CONNECT, &dwords);
        self.submit(id, connect, 1024, data.as_bytes())
    }

    /// Opens a queue and connects it. It is closed again if that fails.
    fn open(
        &mut self,
        path: Path<'_>,
        (queue_id, depth): (u16, u16),
        controller: u16,
    ) -> Result<(QueueId, u16), Status> {
        let id = self.dial(path.address, queue_id, depth, controller);
        let id = id.ok_or(Status::CONNECT_BUSY)?;
        let tag = self.submit_connect(id, path, controller);
        let outcome = self.response(id, tag).unwrap();
        if outcome.status != Status::SUCCESS {
            self.close(id);
            return Err(outcome.status);
        }
        Ok((id, outcome.result as u16))
    }

    /// Makes a controller, and enables it unless its host has yet to authenticate.
    fn connect<'a>(&mut self, path: Path<'a>) -> Result<Association<'a>, Status> {
        let (admin, id) = self.open(path, (0, 32), ConnectData::ANY_CONTROLLER)?;
        self.ask(admin, set_configuration(1), 0);
        Ok(Association { path, admin, id })
    }

    fn join(&mut self, to: Association<'_>, queue_id: u16) -> Result<QueueId, Status> {
        Ok(self.open(to.path, (queue_id, 128), to.id)?.0)
    }

    fn identify(&mut self, to: Association<'_>) -> Vec<u8> {
        let request = command(codes::admin::IDENTIFY, &[identify::CONTROLLER.into()]);
        self.ask(to.admin, request, 4096).data
    }

    /// Asks for I/O queues, and gives how many are granted.
    fn grant(&mut self, to: Association<'_>, wanted: u32) -> u16 {
        let request = set_feature(feature::QUEUE_COUNT, (wanted - 1) * 0x1_0001);
        self.ask(to.admin, request, 0).result as u16 + 1
    }
}
