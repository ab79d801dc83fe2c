//! What the service sees of the appliance, and asks of it.

use alloc::string::String;
use alloc::vec::Vec;
use drivers::Monitor;
use erdma::{Counters, Objects, Pending};
use nvmf::{Addresses, ControllerView, HostTotals, Reservations, Usage};
use smoltcp::iface::SocketSet;

use super::Platform;
use crate::Refusal;
use crate::bdev::{Histogram, KnownDrive, Report, Unusable};
use crate::config::{Config, Namespace, Subsystem};
use crate::net::Flow;
use crate::upgrade::Slots;

pub(crate) trait Appliance {
    fn sockets(&mut self) -> &mut SocketSet<'static>;
    /// Has the network run soon, because a socket has something to send.
    fn wake_network(&mut self);

    fn config(&self) -> &Config;
    fn check_next_boot(&self, config: &Config, parsing_bytes: u64) -> Result<(), Refusal>;
    /// Starts to look for the partitions and volumes that `config` adds. A change needs that first.
    fn read_labels(&mut self, config: &Config);
    /// Starts to delete a volume, by its group and its name, and then to list the groups.
    fn list_volumes(&mut self, deleted: Option<(String, String)>);
    fn is_reading_labels(&self) -> bool;
    /// What either has ended with.
    fn labels(&self) -> &Report;
    /// Whether the appliance is making a change of its own, which must end before any of those.
    fn is_refreshing(&self) -> bool;
    fn check_change(&self, config: &Config, force: bool) -> Result<(), Refusal>;
    /// Starts on all of a change that can fail. It then waits to be released or abandoned.
    fn prepare_change(&mut self, config: Config, force: bool) -> Result<(), Refusal>;
    fn is_change_prepared(&self) -> bool;
    fn release_change(&mut self);
    fn abandon_change(&mut self);
    fn change_outcome(&mut self) -> Option<Result<(), Refusal>>;
    /// Whether even the running configuration, applied again, would end reservations or serve more.
    fn is_outdated(&self) -> bool;
    /// Says that the next boot will run the present configuration.
    fn note_saved(&mut self);
    fn awaiting_restart(&self, config: &Config) -> Vec<&'static str>;

    fn slots(&self) -> &Slots;
    fn slots_mut(&mut self) -> &mut Slots;

    /// See [`nvmf::Target::host_totals`].
    fn host_totals(&self, from: u64) -> Option<(u64, &HostTotals)>;
    fn overview(&self) -> Overview;
    /// A polling core.
    fn core(&self, index: usize) -> Option<CoreFacts>;
    fn controller(&self, index: usize) -> Option<ControllerView<'_>>;
    fn drives(&self) -> &[KnownDrive];
    fn exports_disk(&self, drive: &KnownDrive, disk: u32) -> bool;
    /// An error gives the reason why it is not served, unless it has just been removed.
    fn namespace(&self, subsystem: &str, id: u32) -> Result<NamespaceFacts, Option<Unusable>>;
    /// `None` while the adapter is being reset.
    fn query_adapter(&self) -> Option<Pending<Counters>>;
}

pub(crate) struct Overview {
    pub addresses: Addresses,
    pub mtu: u16,
    pub has_ntp_time: bool,
    /// How many namespaces lack their storage.
    pub unserved: usize,
    /// The bytes of new volumes that have been zeroed and are to be, while that goes on.
    pub zeroing: Option<(u64, u64)>,
    /// What the card has received, and what it has sent.
    pub traffic: [Flow; 2],
    /// Admin and I/O queues, and those on their way up or down.
    pub connections: usize,
    pub controllers: usize,
    pub adapter_resets: u64,
    pub adapter_objects: Objects,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct CoreFacts {
    pub queues: usize,
    pub busy_nanos: u64,
    pub pool_bytes: u64,
    pub pool_used_bytes: u64,
    pub pool_max_bytes: u64,
}

/// A namespace that is served, with its counters summed over the cores.
#[derive(Default)]
pub(crate) struct NamespaceFacts {
    pub namespace: nvmf::Namespace,
    pub bytes: u64,
    pub usage: Usage,
    pub errors: u64,
    pub read_latency: Histogram,
    pub write_latency: Histogram,
    pub reservations: Reservations,
    /// Whether they outlast a restart.
    pub reservations_persist: bool,
    /// Why hosts cannot use reservations on it.
    pub reservation_problem: Option<String>,
}

impl dyn Appliance + '_ {
    /// The sum over the polling cores.
    pub fn all_cores(&self) -> CoreFacts {
        let cores = (0..).map_while(|index| self.core(index));
        cores.fold(CoreFacts::default(), |sum, core| CoreFacts {
            queues: sum.queues + core.queues,
            busy_nanos: sum.busy_nanos.wrapping_add(core.busy_nanos),
            pool_bytes: sum.pool_bytes + core.pool_bytes,
            pool_used_bytes: sum.pool_used_bytes + core.pool_used_bytes,
            pool_max_bytes: sum.pool_max_bytes + core.pool_max_bytes,
        })
    }
}

/// A place among the hosts' totals, which come and go between turns. `None` is the end.
pub(super) struct HostCursor(Option<u64>);

impl HostCursor {
    pub const START: Self = Self(Some(0));

    pub fn next<'a>(&mut self, appliance: &'a dyn Appliance) -> Option<&'a HostTotals> {
        let (key, totals) = appliance.host_totals(self.0?)?;
        self.0 = key.checked_add(1);
        Some(totals)
    }
}

/// A place among a configuration's namespaces, to come back to in a later turn.
#[derive(Default)]
pub(super) struct NamespaceCursor {
    subsystem: usize,
    namespace: usize,
}

impl NamespaceCursor {
    pub fn next<'a>(&mut self, config: &'a Config) -> Option<(&'a Subsystem, &'a Namespace)> {
        loop {
            let subsystem = config.subsystems.get(self.subsystem)?;
            if let Some(namespace) = subsystem.namespaces.get(self.namespace) {
                self.namespace += 1;
                return Some((subsystem, namespace));
            }
            (self.subsystem, self.namespace) = (self.subsystem + 1, 0);
        }
    }
}

impl KnownDrive {
    /// The store has taken its drive's queues, so only the platform knows that monitor.
    pub(super) fn monitor<'a>(&'a self, platform: &'a dyn Platform) -> Option<&'a Monitor> {
        (self.monitor.as_deref()).or_else(|| platform.monitor(&self.description))
    }
}

pub(super) fn ana_state(subsystem: &Subsystem, namespace: &Namespace) -> &'static str {
    let group = (subsystem.ana_groups.iter()).find(|it| it.id == namespace.ana_group);
    group.map(|it| it.state).unwrap_or_default().name()
}
