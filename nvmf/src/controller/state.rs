//! One host's association with one subsystem.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::net::IpAddr;
use core::time::Duration;

use sha2::{Digest, Sha256};

use super::abort::PendingAbort;
use super::events::Events;
use super::features::Features;
use super::logs::ErrorLog;
use super::news::News;
use super::notifications::NotificationLog;
use super::properties::{Registers, Shutdown};
use super::{Action, QueueId, Submission, Target};
use crate::reservation::HostIdentity;
use crate::wire::Status;
use crate::{Binding, Namespace, Transport};

/// A controller id is unique only within its subsystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ControllerKey {
    pub id: u16,
    /// `None` is the discovery subsystem.
    pub subsystem: Option<usize>,
}

pub(super) struct Host {
    pub nqn: Arc<str>,
    pub id: [u8; 16],
    pub address: IpAddr,
    pub transport: Transport,
    pub tls: bool,
}

impl Host {
    /// A digest of its NQN, which no other host can choose to share.
    fn name(&self) -> u64 {
        name_of(&self.nqn)
    }

    pub fn identity(&self) -> HostIdentity {
        HostIdentity {
            id: self.id,
            nqn: self.nqn.clone(),
        }
    }
}

/// A connected host, as an operator sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ControllerView<'a> {
    /// The id within its subsystem.
    pub id: u16,
    /// The subsystem's NQN. `None` is discovery.
    pub subsystem: Option<&'a str>,
    /// The host's NQN: any text without control characters.
    pub host_nqn: &'a str,
    /// The host's address.
    pub address: IpAddr,
    /// How the host is connected.
    pub transport: Transport,
    /// How many I/O queues it has.
    pub io_queues: usize,
    /// Whether the host has proved that it has its key.
    pub authenticated: bool,
    /// Whether it is connected over TLS.
    pub tls: bool,
}

impl Target {
    /// The controllers in use. One whose host has yet to authenticate is left out.
    pub fn controllers(&self) -> impl Iterator<Item = ControllerView<'_>> {
        let in_use = (self.controllers.values()).filter(|it| it.is_trusted && !it.ended);
        in_use.map(|it| ControllerView {
            id: it.id,
            subsystem: (it.subsystem).map(|key| &*self.subsystems[&key].offer.nqn),
            host_nqn: &it.host.nqn,
            address: it.host.address,
            transport: it.host.transport,
            io_queues: it.io_queues.len(),
            authenticated: it.must_authenticate || it.host.tls,
            tls: it.host.tls,
        })
    }
}

pub(super) struct Controller {
    pub id: u16,
    pub subsystem: Option<usize>,
    pub host: Host,
    /// Whether the host must prove on each queue that it has a key.
    pub must_authenticate: bool,
    /// Whether its admin queue is trusted.
    pub is_trusted: bool,
    /// See [`Binding::host`].
    pub host_index: u32,
    /// The namespaces as its host may use them.
    pub view: Arc<[Namespace]>,
    /// Fixed until a reset, since a host that was told of no cache never sends a Flush.
    pub has_write_cache: bool,
    /// For [`Binding::host_name`](crate::Binding::host_name).
    pub host_name: u64,
    /// The Connects that wait for its host's earlier connections: one for each queue id at most.
    pub waiting_connects: BTreeMap<u16, Submission>,
    /// The connections up to this number were made before its last reset.
    pub reset_after: u64,
    pub admin_queue: Option<QueueId>,
    /// The connections by the id that the host gave them, closing ones included.
    pub io_queues: BTreeMap<u16, QueueId>,
    /// The most I/O queues that it may ask for.
    pub full_grant: u16,
    /// Whether its I/O queues take in-capsule data; `None` until Identify decides.
    pub in_capsule: Option<bool>,
    pub registers: Registers,
    pub features: Features,
    pub events: Events,
    pub aborts: Vec<PendingAbort>,
    pub news: News,
    pub notifications: NotificationLog,
    pub errors: ErrorLog,
    /// The numbers of the flushes that admin commands wait for, with those commands' tags.
    pub awaiting_flush: Vec<(u64, u16)>,
    /// The Set Features that its I/O queues have yet to hear of: each tag and feature id.
    pub new_features: Vec<(u16, u8)>,
    /// KATO. Zero turns the timer off.
    pub keep_alive_timeout: Duration,
    ended: bool,
}

impl Controller {
    pub fn new(ControllerKey { id, subsystem }: ControllerKey, host: Host, admin: QueueId) -> Self {
        Self {
            host_name: host.name(),
            id,
            subsystem,
            host,
            must_authenticate: false,
            is_trusted: false,
            host_index: Binding::STRANGER,
            view: Arc::default(),
            has_write_cache: false,
            waiting_connects: BTreeMap::new(),
            reset_after: 0,
            admin_queue: Some(admin),
            io_queues: BTreeMap::new(),
            full_grant: 0,
            in_capsule: None,
            registers: Registers::default(),
            features: Features::default(),
            events: Events::default(),
            aborts: Vec::new(),
            news: News::default(),
            notifications: NotificationLog::default(),
            errors: ErrorLog::default(),
            awaiting_flush: Vec::new(),
            keep_alive_timeout: Duration::ZERO,
            new_features: Vec::new(),
            ended: false,
        }
    }

    pub fn table_key(&self) -> ControllerKey {
        ControllerKey {
            id: self.id,
            subsystem: self.subsystem,
        }
    }

    /// Whether it takes admin commands and new I/O queues.
    pub fn is_running(&self) -> bool {
        !self.ended && self.registers.is_running()
    }

    /// A queue takes its id before it authenticates. From another address, anyone who knew the
    /// host's name could keep the host from its own queues.
    pub fn may_be_joined_by(&self, host: &Host) -> bool {
        (&self.host.nqn, self.host.transport) == (&host.nqn, host.transport)
            && (!self.must_authenticate || self.host.address == host.address)
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn has_in_capsule_data(&self) -> bool {
        self.in_capsule == Some(true)
    }

    /// Drops what a controller reset drops, apart from the I/O queues.
    pub fn reset(&mut self) -> impl Iterator<Item = u16> + use<> {
        self.features = Features::default();
        self.notifications = NotificationLog::default();
        core::mem::take(&mut self.events).into_requests()
    }

    /// The admin queue is closing, so nothing more is answered.
    pub fn end(&mut self) {
        self.ended = true;
        self.events = Events::default();
        self.awaiting_flush.clear();
        self.new_features.clear();
    }

    pub fn flushed(&mut self, number: u64, status: Status, actions: &mut VecDeque<Action>) {
        if self.registers.shutdown == Shutdown::Flushing(number) {
            self.registers.finish_shutdown(status == Status::SUCCESS);
        }
        for (_, tag) in self
            .awaiting_flush
            .extract_if(.., |(awaited, _)| *awaited == number)
        {
            actions.extend(
                self.admin_queue
                    .map(|queue| Action::Respond(queue, tag, status.into())),
            );
        }
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "controller {} of host {:?} at {}",
            self.id, self.host.nqn, self.host.address
        )
    }
}

/// See [`Binding::host_name`](crate::Binding::host_name).
pub(super) fn name_of(nqn: &str) -> u64 {
    let digest = Sha256::digest(nqn.as_bytes());
    u64::from_le_bytes(core::array::from_fn(|index| digest[index]))
}
