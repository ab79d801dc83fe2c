//! Joins the management service to the control loop.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::{Counters, Device, Machine, PAGE_SIZE, Pending};
use nvmf::ControllerView;
use smoltcp::iface::SocketSet;

use super::network::{Network, Standing};
use super::reservations::{self, Losses};
use super::{Card, Control, Refusal};
use crate::config::Config;
use crate::drive::DriveQueue;
use crate::manage::{Appliance, CoreFacts, NamespaceFacts, Overview, Platform, Service};
use crate::saved::Saving;
use crate::storage::{Histogram, Shelved, Unusable};

pub(super) struct Management<Q>(Box<Service<Q>>);

impl<Q: DriveQueue> Management<Q> {
    /// `None` if the configuration asks for none.
    pub fn new(
        config: &Config,
        boot_id: u128,
        network: &mut Network<impl Machine, impl Card>,
    ) -> Option<Self> {
        let management = config.management.as_ref()?;
        log::info!("management listens on port {}", management.service);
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
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// Gives the management service the machine's memory figures and log.
    pub fn use_platform(&mut self, platform: impl Platform + 'static) {
        if let Some(Management(service)) = &mut self.management {
            service.use_platform(Box::new(platform));
        }
    }

    pub(super) fn is_changing(&self) -> bool {
        (self.management.as_ref()).is_some_and(|it| it.0.is_changing())
    }

    /// Takes one bounded turn. `polled` says whether the TCP/IP stack has just run.
    pub(super) fn serve_management(&mut self, now: Duration, polled: bool) -> bool {
        let Some(mut management) = self.management.take_if(|it| polled || it.0.is_due(now)) else {
            return false;
        };
        let busy = management.0.step(now, self);
        self.management = Some(management);
        busy
    }
}

impl<M: Machine, C: Card, Q: DriveQueue> Appliance for Control<M, C, Q> {
    fn sockets(&mut self) -> &mut SocketSet<'static> {
        self.network.sockets()
    }

    fn wake_network(&mut self) {
        self.network.wake();
    }

    fn config(&self) -> &Config {
        Self::config(self)
    }

    fn check_next_boot(&self, config: &Config, parsing_bytes: u64) -> Result<(), Refusal> {
        Self::check_next_boot(self, config, parsing_bytes)
    }

    fn check_change(&self, config: &Config, force: bool) -> Result<(), Refusal> {
        Self::check_change(self, config, force)
    }

    fn prepare_change(&mut self, config: Config, force: bool) -> Result<(), Refusal> {
        Self::prepare_change(self, config, force)
    }

    fn is_change_prepared(&self) -> bool {
        Self::is_change_prepared(self)
    }

    fn release_change(&mut self) {
        Self::release_change(self);
    }

    fn abandon_change(&mut self) {
        Self::abandon_change(self);
    }

    fn change_outcome(&mut self) -> Option<Result<(), Refusal>> {
        Self::change_outcome(self)
    }

    fn drops_reservations(&self, config: &Config) -> bool {
        !Losses::of(config, &self.layout, &self.target)
            .reasons
            .is_empty()
    }

    fn note_saved(&mut self) {
        self.target.forget_ended_reservations();
    }

    fn awaiting_restart(&self, config: &Config) -> Vec<&'static str> {
        Self::awaiting_restart(self, config)
    }

    fn overview(&self) -> Overview {
        Overview {
            address: match self.network.standing() {
                Standing::Up(address) => Some(address),
                Standing::NoLink | Standing::NoAddress => None,
            },
            connections: self.connections.count(),
            controllers: self.target.controllers().count(),
            adapter_resets: self.adapter_resets(),
            adapter_objects: self
                .device
                .as_ref()
                .map(Device::objects)
                .unwrap_or_default(),
        }
    }

    fn core(&self, index: usize) -> Option<CoreFacts> {
        let worker = self.workers[..self.admin_worker()].get(index)?;
        let (gauges, page) = (&worker.gauges, PAGE_SIZE as u64);
        Some(CoreFacts {
            queues: worker.load,
            busy_nanos: gauges.busy_nanos.get(),
            pool_bytes: gauges.pool_pages.get() * page,
            pool_used_bytes: gauges.pool_pages_in_use.get() * page,
            pool_max_bytes: gauges.pool_pages_max.get() * page,
        })
    }

    fn controller(&self, index: usize) -> Option<ControllerView<'_>> {
        self.target.controllers().nth(index)
    }

    fn drives(&self) -> &[Shelved] {
        &self.shelf.0
    }

    fn exports_disk(&self, drive: &Shelved, disk: u32) -> bool {
        (drive.route).is_some_and(|route| self.layout.exports_disk(route, disk))
    }

    fn namespace(&self, subsystem: &str, id: u32) -> Result<NamespaceFacts, Option<Unusable>> {
        let name = (subsystem.into(), id);
        let export = self.layout.named(&name).ok_or_else(|| {
            let left_out = self.layout.left_out.iter().find(|it| it.name == name);
            left_out.map(|it| it.why)
        })?;
        let is_shared = (self.layout.subsystems.iter()).any(|it| it.shared && it.nqn == subsystem);
        let problem = reservations::problem(self.target.keeping(), is_shared, export.is_ram());
        let reservations = self.target.reservations(export.namespace.volume);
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
        self.device.as_ref().map(Device::counters)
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
