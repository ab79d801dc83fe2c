//! Joins the management service to the control loop.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use drivers::DriveQueue;
use erdma::{Counters, Device, Machine, PAGE_SIZE, Pending};
use nvmf::{ControllerView, HostTotals};
use smoltcp::iface::SocketSet;

use super::reservations;
use super::{Dispatcher, Exports, Refusal};
use crate::bdev::{Histogram, KnownDrive, Report, Unusable};
use crate::config::Config;
use crate::mgmt::{Appliance, CoreFacts, NamespaceFacts, Overview, Platform, Service};
use crate::net::{Card, Network};
use crate::store::Saving;
use crate::transport::Listeners;
use crate::upgrade::Slots;

pub(super) struct Management<Q>(Box<Service<Q>>);

impl<Q: DriveQueue> Management<Q> {
    /// `None` if the configuration asks for none.
    pub fn new(config: &Config, boot_id: u128, network: &mut Network<impl Card>) -> Option<Self> {
        let management = config.management.as_ref()?;
        let (service, scheme) = (management.service, management.scheme);
        log::info!("management listens on port {service}, for {scheme}");
        if let Err(error) = management.token.check_length() {
            log::warn!("management: {error}, and apply the file");
        }
        Some(Self(Box::new(Service::new(
            config,
            boot_id,
            network.sockets(),
        ))))
    }

    pub fn save_to(&mut self, saving: Saving<Q>) {
        self.0.save_to(saving);
    }

    pub fn use_platform(&mut self, platform: Rc<dyn Platform>) {
        self.0.use_platform(platform);
    }

    pub fn is_changing(&self) -> bool {
        self.0.is_changing()
    }

    pub fn wants_restart(&self, now: Duration) -> bool {
        self.0.wants_restart(now)
    }

    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        self.0.is_due(now)
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration, mut view: View<'_, impl Machine, impl Card>) -> bool {
        self.0.step(now, &mut view)
    }
}

/// The parts of the control loop that the service sees.
pub(super) struct View<'a, M: Machine, C> {
    pub network: &'a mut Network<C>,
    pub listeners: &'a Listeners<M>,
    pub dispatcher: &'a mut Dispatcher<M>,
    pub exports: &'a mut Exports<M>,
    pub is_refreshing: bool,
    pub slots: &'a mut Slots,
    pub has_ntp_time: bool,
}

impl<M: Machine, C: Card> Appliance for View<'_, M, C> {
    fn sockets(&mut self) -> &mut SocketSet<'static> {
        self.network.sockets()
    }

    fn wake_network(&mut self) {
        self.network.wake();
    }

    fn config(&self) -> &Config {
        &self.exports.config
    }

    fn check_next_boot(&self, config: &Config, parsing_bytes: u64) -> Result<(), Refusal> {
        self.exports.machine.check_next_boot(config, parsing_bytes)
    }

    fn read_labels(&mut self, config: &Config) {
        self.exports.read_labels(config);
    }

    fn is_refreshing(&self) -> bool {
        self.is_refreshing
    }

    fn list_volumes(&mut self, deleted: Option<(String, String)>) {
        self.exports.list_volumes(deleted);
    }

    fn labels(&self) -> &Report {
        &self.exports.labels.report
    }

    fn is_reading_labels(&self) -> bool {
        self.exports.labels.are_being_read()
    }

    fn check_change(&self, config: &Config, force: bool) -> Result<(), Refusal> {
        self.exports.check(config, force, self.dispatcher)
    }

    fn prepare_change(&mut self, config: Config, force: bool) -> Result<(), Refusal> {
        self.exports.prepare(config, force, self.dispatcher)
    }

    fn is_change_prepared(&self) -> bool {
        self.exports.is_prepared()
    }

    fn release_change(&mut self) {
        self.exports.release();
    }

    fn abandon_change(&mut self) {
        self.exports.abandon(self.dispatcher);
    }

    fn change_outcome(&mut self) -> Option<Result<(), Refusal>> {
        self.exports.outcome()
    }

    fn is_outdated(&self) -> bool {
        self.exports.is_outdated(self.dispatcher)
    }

    fn note_saved(&mut self) {
        self.dispatcher.target.forget_ended_reservations();
    }

    fn awaiting_restart(&self, config: &Config) -> Vec<&'static str> {
        self.exports.machine.awaiting_restart(config)
    }

    fn slots(&self) -> &Slots {
        self.slots
    }

    fn slots_mut(&mut self) -> &mut Slots {
        self.slots
    }

    fn host_totals(&self, from: u64) -> Option<(u64, &HostTotals)> {
        self.dispatcher.target.host_totals(from)
    }

    fn overview(&self) -> Overview {
        Overview {
            has_ntp_time: self.has_ntp_time,
            unserved: self.exports.layout.left_out.len(),
            addresses: self.network.standing().addresses(),
            mtu: self.network.mtu(),
            zeroing: self.exports.labels.zeroing(),
            traffic: self.network.traffic(),
            connections: self.dispatcher.connection_count(),
            controllers: self.dispatcher.target.controllers().count(),
            adapter_resets: self.listeners.rdma.adapter_resets(),
            adapter_objects: self
                .listeners
                .rdma
                .device()
                .map(Device::objects)
                .unwrap_or_default(),
        }
    }

    fn core(&self, index: usize) -> Option<CoreFacts> {
        let group = self.dispatcher.io_groups().get(index)?;
        let (gauges, page) = (&group.gauges, PAGE_SIZE as u64);
        Some(CoreFacts {
            queues: group.load,
            busy_nanos: gauges.busy_nanos.get(),
            pool_bytes: gauges.pool_pages.get() * page,
            pool_used_bytes: gauges.pool_pages_in_use.get() * page,
            pool_max_bytes: gauges.pool_pages_max.get() * page,
        })
    }

    fn controller(&self, index: usize) -> Option<ControllerView<'_>> {
        self.dispatcher.target.controllers().nth(index)
    }

    fn drives(&self) -> &[KnownDrive] {
        &self.exports.inventory.drives
    }

    fn exports_disk(&self, drive: &KnownDrive, disk: u32) -> bool {
        drive
            .disk(disk)
            .is_ok_and(|(disk, _)| self.exports.layout.use_of(disk).is_some())
    }

    fn namespace(&self, subsystem: &str, id: u32) -> Result<NamespaceFacts, Option<Unusable>> {
        let name = (subsystem.into(), id);
        let export = self.exports.layout.named(&name).ok_or_else(|| {
            let left_out = self
                .exports
                .layout
                .left_out
                .iter()
                .find(|it| it.name == name);
            left_out.map(|it| it.why.clone())
        })?;
        let is_shared =
            (self.exports.layout.subsystems.iter()).any(|it| it.shared && it.nqn == subsystem);
        let problem =
            reservations::problem(self.dispatcher.target.keeping(), is_shared, export.is_ram());
        let reservations = self.dispatcher.target.reservations(export.namespace.volume);
        let mut facts = NamespaceFacts {
            reservations: reservations.cloned().unwrap_or_default(),
            reservations_persist: !export.is_ram() && problem.is_none(),
            reservation_problem: problem,
            namespace: export.namespace,
            bytes: export.size(),
            ..NamespaceFacts::default()
        };
        for counters in &export.counters {
            let (sum, usage) = (&mut facts.usage, counters.usage());
            add(&mut sum.reads, usage.reads);
            add(&mut sum.writes, usage.writes);
            add(&mut sum.bytes_read, usage.bytes_read);
            add(&mut sum.bytes_written, usage.bytes_written);
            add(&mut sum.media_errors, usage.media_errors);
            add(&mut facts.errors, counters.errors());
            merge(&mut facts.read_latency, counters.read_latency());
            merge(&mut facts.write_latency, counters.write_latency());
        }
        Ok(facts)
    }

    fn query_adapter(&self) -> Option<Pending<Counters>> {
        self.listeners.rdma.device().map(Device::counters)
    }
}

fn add(sum: &mut u64, count: u64) {
    *sum = sum.wrapping_add(count);
}

fn merge(sum: &mut Histogram, core: Histogram) {
    add(&mut sum.micros, core.micros);
    for (sum, count) in sum.buckets.iter_mut().zip(core.buckets) {
        add(sum, count);
    }
}
