//! A target, and the owner that checks what it asks for.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;

use nvmf::wire::codes::{fabrics, nvm};
use nvmf::wire::{Command, ConnectData, DISCOVERY_NQN, Data, Direction, Status};
use nvmf::{Access, Action, Binding, Failure, Outcome, QueueId, Target, Usage, UsageSource, io};
use zerocopy::FromBytes;

use super::blocks::check_io;
use super::catalog::{CLOSED_VOLUME, KEYED_HOSTS, WITHOUT_KEYS, catalog};
use super::proof::CHALLENGE;

/// The most that a worker fetches for a command that it hands to the target.
const MAX_INPUT: u32 = 4096;

struct Unused;

impl UsageSource for Unused {
    fn usage(&self, _: u32) -> impl Iterator<Item = Usage> {
        std::iter::empty()
    }
}

struct Submitted {
    command: Command,
    length: u32,
    data: Vec<u8>,
}

#[derive(Default)]
pub struct Queue {
    pub in_capsule_bytes: u32,
    pub is_stream: bool,
    /// The last Challenge message that it was given.
    pub challenge: Option<Vec<u8>>,
    /// It has connected under a name that has a key, and has never used that key.
    pub owes_proof: bool,
    host_id: [u8; 16],
    binding: Option<Binding>,
    unanswered: BTreeMap<u16, Submitted>,
    is_closing: bool,
}

impl Queue {
    fn namespaces(&self) -> Option<&[nvmf::Namespace]> {
        self.binding.as_ref()?.namespaces.as_deref()
    }

    fn succeed(&mut self, submitted: &Submitted, data: Vec<u8>, has_keys: bool) {
        match submitted.command.fabrics_type() {
            Some(fabrics::CONNECT) => {
                let sent = ConnectData::ref_from_bytes(&submitted.data).expect("it succeeded");
                let [host, subsystem] = [&sent.host_nqn, &sent.subsystem_nqn]
                    .map(|field| CStr::from_bytes_until_nul(field).ok()?.to_str().ok());
                self.owes_proof = has_keys
                    && KEYED_HOSTS.map(Some).contains(&host)
                    && subsystem != Some(DISCOVERY_NQN);
                self.host_id = sent.host_id;
            }
            Some(fabrics::AUTHENTICATION_RECEIVE) if data.starts_with(&CHALLENGE) => {
                self.challenge = Some(data);
            }
            Some(fabrics::AUTHENTICATION_SEND | fabrics::AUTHENTICATION_RECEIVE) => {}
            _ if self.owes_proof => panic!("a command succeeded without authentication"),
            None if submitted.command.opcode == nvm::RESERVATION_REPORT => {
                self.check_report(submitted.command.namespace.get(), &data);
            }
            _ => {}
        }
    }

    fn check_report(&self, namespace: u32, report: &[u8]) {
        let whole = report.as_chunks::<64>().0.split_first();
        let Some((header, entries)) = whole.filter(|(it, all)| usize::from(it[5]) == all.len())
        else {
            return;
        };
        let (kind, holders) = (header[4], entries.iter().filter(|it| it[2] != 0).count());
        match kind {
            0 => assert_eq!(holders, 0),
            1..=4 => assert_eq!(holders, 1),
            _ => assert!(kind <= 6 && holders > 0 && holders == entries.len()),
        }
        let mut seen = self.namespaces().into_iter().flatten();
        let access = seen.find(|it| it.id == namespace).expect("seen").access;
        // An I/O queue need not name its host.
        let is_stranger =
            self.host_id != [0; 16] && entries.iter().all(|it| it[16..32] != self.host_id);
        match kind {
            0 => assert_eq!(access, Access::Full),
            1 | 3 | 5 if is_stranger => assert_eq!(access, Access::WriteReserved),
            _ if is_stranger => assert_eq!(access, Access::Reserved),
            _ => {}
        }
    }
}

pub struct Scene {
    pub target: Target,
    pub queues: BTreeMap<QueueId, Queue>,
    /// While set, the owner reports the end of nothing that it was asked to do.
    pub is_slow: bool,
    pub accepted: bool,
    owed: VecDeque<Action>,
    has_keys: bool,
    last_tag: u16,
}

impl Scene {
    pub fn new() -> Self {
        let not_random = |bytes: &mut [u8]| {
            bytes.fill(0x5a);
            true
        };
        Self {
            target: Target::new(catalog(0), |plan| plan.depth.into(), not_random),
            queues: BTreeMap::new(),
            is_slow: false,
            accepted: false,
            owed: VecDeque::new(),
            has_keys: true,
            last_tag: 0,
        }
    }

    pub fn change(&mut self, variant: u8) {
        self.has_keys = variant & WITHOUT_KEYS == 0;
        self.target.replace_catalog(catalog(variant));
    }

    /// `sent` is the start of the command's data, and the rest is zero.
    pub fn command(&mut self, id: QueueId, mut command: Command, sent: &[u8]) {
        let Some(queue) = self.queues.get_mut(&id).filter(|it| !it.is_closing) else {
            return;
        };
        if queue.is_stream {
            command.sgl = command.sgl.for_stream();
        }
        let received = queue.in_capsule_bytes.min(sent.len() as u32);
        let Ok(data) = command.sgl.check(command.direction(), received) else {
            return;
        };
        let length = data.length();
        assert!(length <= nvmf::MAX_TRANSFER);
        if let Data::InCapsule { offset, length } = data {
            assert!(offset + length <= received);
        }
        if let Some(namespaces) = queue.namespaces().filter(|_| !io::is_for_target(&command)) {
            if let Err(status) = check_io(&command, length, namespaces, sent) {
                (self.target).record_failure(id, Failure::of(&command, status, true));
            }
            return;
        }
        let mut data = Vec::new();
        if command.direction() == Direction::FromHost && length <= MAX_INPUT {
            data.extend(sent);
            data.resize(length as usize, 0);
        }
        self.last_tag += 1;
        (self.target).submit((id, self.last_tag), command, length, data.clone(), &Unused);
        let submitted = Submitted {
            command,
            length,
            data,
        };
        queue.unanswered.insert(self.last_tag, submitted);
    }

    fn queue(&mut self, id: QueueId) -> &mut Queue {
        self.queues.get_mut(&id).expect("the queue is open")
    }

    fn end(&mut self, id: QueueId, tag: u16) -> Submitted {
        let submitted = self.queue(id).unanswered.remove(&tag);
        submitted.expect("a command ends once")
    }

    fn respond(&mut self, id: QueueId, tag: u16, outcome: Outcome) {
        let (submitted, has_keys) = (self.end(id, tag), self.has_keys);
        assert!(outcome.data.len() <= submitted.length as usize);
        assert!(outcome.data.is_empty() || submitted.command.direction() == Direction::ToHost);
        if outcome.status == Status::SUCCESS {
            self.accepted = true;
            self.queue(id).succeed(&submitted, outcome.data, has_keys);
        }
    }

    /// Carries out the target's actions.
    pub fn settle(&mut self) {
        loop {
            while let Some(action) = self.target.next_action() {
                self.begin(action);
            }
            match self.owed.pop_front_if(|_| !self.is_slow) {
                None => break,
                Some(Action::Close(id)) => {
                    self.queues.remove(&id);
                    self.target.queue_closed(id);
                }
                Some(Action::Flush(number, _)) => self.target.flushed(number, Status::SUCCESS),
                Some(Action::Settle(_, ticket)) => self.target.settled(ticket),
                Some(Action::Abort { ticket, .. }) => self.target.aborted(ticket, false),
                Some(_) => {}
            }
        }
        for queue in self.queues.values() {
            assert!(!queue.owes_proof || queue.namespaces().is_none());
        }
    }

    fn begin(&mut self, action: Action) {
        match action {
            Action::Respond(id, tag, outcome) => self.respond(id, tag, outcome),
            Action::Forget(id, tag) => _ = self.end(id, tag),
            Action::Bind(id, binding) => {
                let mut reached = binding.namespaces.iter().flat_map(|all| all.iter());
                assert!(reached.all(|namespace| namespace.volume != CLOSED_VOLUME));
                self.queue(id).binding = Some(binding);
            }
            Action::Close(id) => {
                assert!(!std::mem::replace(&mut self.queue(id).is_closing, true));
                self.owed.push_back(action);
            }
            _ => self.owed.push_back(action),
        }
    }
}
