//! `GET /api/v1/status`, an item at a time.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use core::time::Duration;

use erdma::PAGE_SIZE;
use nvmf::wire::DISCOVERY_NQN;
use uuid::Uuid;

use super::Platform;
use super::api::Api;
use super::facts::{Appliance, HostCursor, NamespaceCursor, ana_state};
use super::firmware::BootFacts;
use super::json::{Json, Seconds, object};
use super::log_page::LogPage;
use super::revision::Revision;
use crate::config::{Backing, Config, Namespace, Subsystem};
use drivers::{Health, Monitor};

#[derive(Clone, Copy)]
enum List {
    Cores,
    Hosts,
    HostTotals,
    Subsystems,
    Namespaces,
    Drives,
    Log,
}

const LISTS: [(&str, List); 7] = [
    ("cores", List::Cores),
    ("hosts", List::Hosts),
    ("host_totals", List::HostTotals),
    ("subsystems", List::Subsystems),
    ("namespaces", List::Namespaces),
    ("drives", List::Drives),
    ("log", List::Log),
];
const RECENT_LINES: u64 = 100;

pub(super) struct Report {
    config: Arc<Config>,
    etag: String,
    /// How many lists have been opened, and how many items the last of them has.
    lists: usize,
    items: usize,
    namespaces: NamespaceCursor,
    hosts: HostCursor,
    log: LogPage,
}

impl Report {
    pub fn new(revision: &Revision, platform: &dyn Platform) -> Self {
        Self {
            config: revision.config(),
            etag: revision.etag(),
            lists: 0,
            items: 0,
            namespaces: NamespaceCursor::default(),
            hosts: HostCursor::START,
            log: LogPage::from(platform.log_length().saturating_sub(RECENT_LINES)),
        }
    }

    /// Returns whether there is more.
    pub fn write_next<Q>(
        &mut self,
        out: &mut String,
        now: Duration,
        appliance: &dyn Appliance,
        api: &Api<Q>,
    ) -> bool {
        if let Some(current) = self.lists.checked_sub(1) {
            let before = out.len();
            out.extend((self.items > 0).then_some(','));
            if self
                .write_item(LISTS[current].1, out, appliance, api)
                .is_some()
            {
                self.items += 1;
                return true;
            }
            out.truncate(before);
            out.push(']');
        } else {
            write_opening(out, now, self, appliance, api);
        }
        let Some((name, _)) = LISTS.get(self.lists) else {
            out.push_str("}\n");
            return false;
        };
        out.extend([",\"", name, "\":["]);
        (self.lists, self.items) = (self.lists + 1, 0);
        true
    }

    fn write_item<Q>(
        &mut self,
        list: List,
        out: &mut String,
        appliance: &dyn Appliance,
        api: &Api<Q>,
    ) -> Option<()> {
        match list {
            List::Cores => {
                let core = appliance.core(self.items)?;
                object! { "queues": core.queues, "busy_seconds": Seconds(core.busy_nanos, 9) }
                    .write(out);
            }
            List::Hosts => {
                let host = appliance.controller(self.items)?;
                object! {
                    "nqn": host.host_nqn,
                    "address": host.address.to_string(),
                    "tls": host.tls,
                    "transport": host.transport.name(),
                    "subsystem": host.subsystem.unwrap_or(DISCOVERY_NQN),
                    "controller": host.id,
                    "io_queues": host.io_queues,
                    "authenticated": host.authenticated,
                }
                .write(out);
            }
            List::HostTotals => {
                let it = self.hosts.next(appliance)?;
                object! {
                    "nqn": it.nqn.as_deref(),
                    "reads": it.operations[0],
                    "writes": it.operations[1],
                    "bytes_read": it.bytes[0],
                    "bytes_written": it.bytes[1],
                    "errors": it.errors,
                    "refusals": it.refusals,
                    "failed_authentications": it.failed_authentications,
                }
                .write(out);
            }
            List::Subsystems => {
                let subsystem = self.config.subsystems.get(self.items)?;
                object! {
                    "nqn": subsystem.nqn,
                    "allow_any_host": subsystem.allow_any_host,
                    "allowed_host_count": subsystem.allowed_hosts.len(),
                    "shared": subsystem.shared,
                }
                .write(out);
            }
            List::Namespaces => {
                let (subsystem, namespace) = self.namespaces.next(&self.config)?;
                write_namespace(out, subsystem, namespace, appliance);
            }
            List::Drives => write_disk(out, self.items, appliance, api)?,
            List::Log => self.log.write_line(out, &*api.platform)?,
        }
        Some(())
    }
}

fn write_opening<Q>(
    out: &mut String,
    now: Duration,
    Report { config, etag, .. }: &Report,
    appliance: &dyn Appliance,
    api: &Api<Q>,
) {
    let (overview, cores) = (appliance.overview(), appliance.all_cores());
    let (changes, objects) = (&api.changes, overview.adapter_objects);
    let free_bytes = api.platform.free_memory();
    object! {
        "version": api.platform.version(),
        "boot": BootFacts(appliance.slots(), &*api.platform),
        "has_ntp_time": overview.has_ntp_time,
        "uptime_seconds": Seconds::from(now),
        "address": overview.addresses.v4.map(|address| address.to_string()),
        "address6": overview.addresses.v6.map(|address| address.to_string()),
        "mtu": overview.mtu,
        "configuration": object! {
            "etag": etag,
            "booted_from": changes.lasting.saving.source.name(),
            "changing": changes.is_under_way() || appliance.is_refreshing(),
            "zeroed_bytes": overview.zeroing.map(|it| it.0),
            "bytes_to_zero": overview.zeroing.map(|it| it.1),
            "unsaved": !changes.lasting.is(config),
            "cannot_save": changes.lasting.obstacle(),
            "awaiting_restart": appliance.awaiting_restart(config).as_slice(),
        },
        "memory": object! { "free_bytes": free_bytes, "free_frames": free_bytes / PAGE_SIZE as u64 },
        "pool": object! {
            "bytes": cores.pool_bytes,
            "used_bytes": cores.pool_used_bytes,
            "max_bytes": cores.pool_max_bytes,
        },
        "queues": object! { "connections": overview.connections, "io": cores.queues },
        "adapter": object! {
            "resets": overview.adapter_resets,
            "queue_pairs": objects.qps,
            "completion_queues": objects.cqs,
            "regions": objects.regions,
            "protection_domains": objects.pds,
        },
    }
    .open(out);
}

fn write_namespace(
    out: &mut String,
    subsystem: &Subsystem,
    config: &Namespace,
    appliance: &dyn Appliance,
) {
    let found = appliance.namespace(&subsystem.nqn, config.id);
    let (kind, partition, volume) = match &config.backing {
        Backing::Partition { partition, .. } => ("partition", Some(partition.to_string()), None),
        Backing::Volume { group, name } => ("volume", None, Some(format!("{group}/{name}"))),
        Backing::Drive { .. } | Backing::Ram { .. } => ("drive", None, None),
    };
    let problem = found.as_ref().err().map(|why| match why {
        Some(why) => format!("its {kind} {why}; {}", why.cure()),
        None => "it has just been removed".into(),
    });
    let served = found.is_ok();
    let facts = found.unwrap_or_default();
    object! {
        "subsystem": subsystem.nqn,
        "id": config.id,
        "drive": config.backing.disk().map(|(serial, _)| serial),
        "partition": partition,
        "volume": volume,
        "served": served,
        "problem": problem,
        "bytes": facts.bytes,
        "block_size": served.then(|| 1u32 << facts.namespace.block_shift),
        "uuid": served.then(|| Uuid::from_bytes(facts.namespace.uuid).to_string()),
        "read_only": config.read_only || facts.namespace.read_only,
        "write_back": facts.namespace.write_back,
        "ana_group": config.ana_group,
        "ana_state": ana_state(subsystem, config),
        "reservations": object! {
            "type": facts.reservations.type_name(),
            "holder": facts.reservations.holder(),
            "registrants": facts.reservations.registrant_count(),
            "persistent": facts.reservations_persist,
            "problem": facts.reservation_problem,
        },
        "max_iops": config.max_iops,
        "max_bandwidth": config.max_bandwidth,
        "reads": facts.usage.reads,
        "writes": facts.usage.writes,
        "bytes_read": facts.usage.bytes_read,
        "bytes_written": facts.usage.bytes_written,
        "read_seconds": Seconds(facts.read_latency.micros, 6),
        "write_seconds": Seconds(facts.write_latency.micros, 6),
        "errors": facts.errors,
    }
    .write(out);
}

/// Each namespace of a drive has an entry, and so has a drive without any.
fn write_disk<Q>(
    out: &mut String,
    index: usize,
    appliance: &dyn Appliance,
    api: &Api<Q>,
) -> Option<()> {
    let mut entries = appliance.drives().iter().flat_map(|drive| {
        (0..drive.disks.len().max(1)).map(move |index| (drive, drive.disks.get(index)))
    });
    let (drive, disk) = entries.nth(index)?;
    let block_size = disk.map(|disk| 1u64 << disk.geometry.block_shift);
    let blocks = disk.map_or(0, |disk| disk.geometry.blocks);
    let monitor = drive.monitor(&*api.platform);
    let smart = monitor.and_then(Monitor::smart);
    let medium = api.changes.lasting.saving.medium.as_ref().ok();
    object! {
        "serial": drive.serial,
        "description": drive.description,
        "namespace": disk.map(|disk| disk.id),
        "bytes": blocks.saturating_mul(block_size.unwrap_or(0)),
        "block_size": block_size,
        "exported": disk.is_some_and(|disk| appliance.exports_disk(drive, disk.id)),
        "health": monitor.map_or(Health::Healthy, Monitor::health).to_string(),
        "resets": monitor.map_or(0, Monitor::resets),
        "critical_warning": smart.map(|it| u32::from(it.critical_warning)),
        "temperature_kelvins": smart.map(|it| u32::from(it.temperature)).filter(|&it| it != 0),
        "spare_percent": smart.map(|it| u32::from(it.spare)),
        "used_percent": smart.map(|it| u32::from(it.percent_used)),
        "media_errors": smart.map(|it| it.media_errors),
        "boot_medium": medium.is_some_and(|medium| medium.description == drive.description),
    }
    .write(out);
    Some(())
}
