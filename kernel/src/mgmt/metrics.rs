//! `GET /metrics`, in Prometheus's text format, a few samples at a time.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use core::fmt::Display;
use core::time::Duration;

use erdma::{Counters, Pending, Traffic};

use super::Platform;
use super::api::Api;
use super::facts::{Appliance, CoreFacts, HostCursor, NamespaceCursor, NamespaceFacts, ana_state};
use super::json::{Seconds, append};
use crate::bdev::{Histogram, LATENCY_BOUNDS};
use crate::config::Config;
use crate::gather::gather;
use crate::store::Cause;
use drivers::{Health, Monitor, Smart};
use nvmf::HostTotals;

/// After this long, the reply goes without the adapter's own counters.
const ADAPTER_PATIENCE: Duration = Duration::from_millis(500);

/// Where the samples of one family go.
struct Samples<'a> {
    out: &'a mut String,
    name: &'static str,
    /// Those that all the samples have.
    labels: &'a str,
}

impl Samples<'_> {
    fn one(&mut self, value: impl Display) {
        self.labelled("", value);
    }

    fn labelled(&mut self, labels: &str, value: impl Display) {
        self.suffixed("", labels, value);
    }

    fn suffixed(&mut self, suffix: &str, labels: &str, value: impl Display) {
        self.out.extend(["pollux_", self.name, suffix]);
        match (self.labels, labels) {
            ("", "") => {}
            (only, "") | ("", only) => self.out.extend(["{", only, "}"]),
            (first, second) => self.out.extend(["{", first, ",", second, "}"]),
        }
        append(self.out, format_args!(" {value}\n"));
    }

    /// A drive that does not give the figure has no sample.
    fn of_smart<T: Display>(&mut self, drive: Option<&Monitor>, figure: fn(Smart) -> Option<T>) {
        if let Some(value) = drive.and_then(Monitor::smart).and_then(figure) {
            self.one(value);
        }
    }

    fn by_operation(&mut self, read: u64, write: u64) {
        self.labelled(READ, read);
        self.labelled(WRITE, write);
    }

    fn by_direction(&mut self, [received, sent]: [u64; 2]) {
        self.labelled("direction=\"sent\"", sent);
        self.labelled("direction=\"received\"", received);
    }

    fn histogram(&mut self, operation: &str, histogram: &Histogram) {
        let mut count = 0u64;
        for (index, bucket) in histogram.buckets.iter().enumerate() {
            count = count.wrapping_add(*bucket);
            let labels = match LATENCY_BOUNDS.get(index) {
                Some(&micros) => format!("{operation},le=\"{}\"", Seconds(micros.into(), 6)),
                None => format!("{operation},le=\"+Inf\""),
            };
            self.suffixed("_bucket", &labels, count);
        }
        self.suffixed("_sum", operation, Seconds(histogram.micros, 6));
        self.suffixed("_count", operation, count);
    }
}

const READ: &str = "operation=\"read\"";
const WRITE: &str = "operation=\"write\"";

/// What a family has samples for.
#[derive(Clone, Copy)]
enum Each {
    Core(fn(&mut Samples<'_>, &CoreFacts)),
    /// Each drive, and each that the configuration names and the machine lacks.
    Health,
    Drive(fn(&mut Samples<'_>, Option<&Monitor>)),
    Namespace(fn(&mut Samples<'_>, &NamespaceFacts)),
    /// Each configured namespace, by the state of its ANA group.
    AnaState,
    Host(fn(&mut Samples<'_>, &HostTotals)),
}

/// The families whose length depends on the machine or the configuration: name, type and help.
const LONG_FAMILIES: [(&str, &str, &str, Each); 21] = [
    (
        "host_operations_total",
        "counter",
        "A host's reads and writes.",
        Each::Host(|to, it| to.by_operation(it.operations[0], it.operations[1])),
    ),
    (
        "host_bytes_total",
        "counter",
        "The bytes that a host has read and written.",
        Each::Host(|to, it| to.by_operation(it.bytes[0], it.bytes[1])),
    ),
    (
        "host_errors_total",
        "counter",
        "A host's commands that ended with an error.",
        Each::Host(|to, it| to.one(it.errors)),
    ),
    (
        "host_refusals_total",
        "counter",
        "Connects in a host's name that were refused.",
        Each::Host(|to, it| to.one(it.refusals)),
    ),
    (
        "host_failed_authentications_total",
        "counter",
        "Authentications in a host's name that failed.",
        Each::Host(|to, it| to.one(it.failed_authentications)),
    ),
    (
        "namespace_ana_state",
        "gauge",
        "1 for the ANA state that a namespace has.",
        Each::AnaState,
    ),
    (
        "core_queues",
        "gauge",
        "I/O queues that a polling core serves.",
        Each::Core(|to, core| to.one(core.queues)),
    ),
    (
        "core_busy_seconds_total",
        "counter",
        "Time that a polling core had work.",
        Each::Core(|to, core| to.one(Seconds(core.busy_nanos, 9))),
    ),
    (
        "drive_healthy",
        "gauge",
        "0 if a drive is missing, warns, fails its commands or is being reset.",
        Each::Health,
    ),
    (
        "drive_critical_warning",
        "gauge",
        "The critical warning in a drive's SMART log, a bit for each kind.",
        Each::Drive(|to, it| to.of_smart(it, |it| Some(it.critical_warning))),
    ),
    (
        "drive_temperature_celsius",
        "gauge",
        "A drive's temperature.",
        Each::Drive(|to, it| {
            to.of_smart(it, |it| {
                (it.temperature != 0).then(|| i32::from(it.temperature) - 273)
            })
        }),
    ),
    (
        "drive_spare_ratio",
        "gauge",
        "The share of its spare capacity that a drive has left.",
        Each::Drive(|to, it| to.of_smart(it, |it| Some(Seconds(it.spare.into(), 2)))),
    ),
    (
        "drive_used_ratio",
        "gauge",
        "The share of its rated life that a drive has used.",
        Each::Drive(|to, it| to.of_smart(it, |it| Some(Seconds(it.percent_used.into(), 2)))),
    ),
    (
        "drive_media_errors_total",
        "counter",
        "Media errors in a drive's whole life.",
        Each::Drive(|to, it| to.of_smart(it, |it| Some(it.media_errors))),
    ),
    (
        "drive_resets_total",
        "counter",
        "Resets of a drive after a failure.",
        Each::Drive(|to, it| to.one(it.map_or(0, Monitor::resets))),
    ),
    (
        "namespace_size_bytes",
        "gauge",
        "The size of a namespace that is served.",
        Each::Namespace(|to, it| to.one(it.bytes)),
    ),
    (
        "namespace_operations_total",
        "counter",
        "Reads and writes.",
        Each::Namespace(|to, it| to.by_operation(it.usage.reads, it.usage.writes)),
    ),
    (
        "namespace_bytes_total",
        "counter",
        "Bytes read and written.",
        Each::Namespace(|to, it| to.by_operation(it.usage.bytes_read, it.usage.bytes_written)),
    ),
    (
        "namespace_errors_total",
        "counter",
        "Commands that ended with an error.",
        Each::Namespace(|to, it| to.one(it.errors)),
    ),
    (
        "namespace_media_errors_total",
        "counter",
        "Commands that the drive failed.",
        Each::Namespace(|to, it| to.one(it.usage.media_errors)),
    ),
    (
        "namespace_latency_seconds",
        "histogram",
        "Time from taking a command to answering it.",
        Each::Namespace(|to, it| {
            to.histogram(READ, &it.read_latency);
            to.histogram(WRITE, &it.write_latency);
        }),
    ),
];

pub(super) struct Metrics {
    config: Arc<Config>,
    /// With its deadline.
    query: Option<(Pending<Counters>, Duration)>,
    adapter: Option<Counters>,
    /// How many long families have been begun, and the place in the last of them.
    families: usize,
    member: usize,
    namespaces: NamespaceCursor,
    hosts: HostCursor,
    /// The missing drives that have no sample yet.
    missing: BTreeSet<String>,
}

impl Metrics {
    pub fn new(config: Arc<Config>, now: Duration, appliance: &dyn Appliance) -> Self {
        let mut missing: BTreeSet<_> = gather(config.named_drives());
        for drive in appliance.drives() {
            missing.remove(&*drive.serial);
        }
        Self {
            missing: missing.into_iter().map(escaped).collect(),
            config,
            query: (appliance.query_adapter()).map(|query| (query, now + ADAPTER_PATIENCE)),
            adapter: None,
            families: 0,
            member: 0,
            namespaces: NamespaceCursor::default(),
            hosts: HostCursor::START,
        }
    }

    pub fn awaits_adapter(&self) -> bool {
        self.query.is_some()
    }

    pub fn hear_adapter(&mut self, now: Duration) {
        if let Some((query, deadline)) = &mut self.query {
            let answer = query.poll();
            if answer.is_some() || now >= *deadline {
                (self.adapter, self.query) = (answer.and_then(Result::ok), None);
            }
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
        if self.families == 0 {
            write_appliance(out, now, &self.config, appliance, api);
            self.adapter
                .inspect(|counters| write_adapter(out, counters));
        } else if self.write_member(out, appliance, &*api.platform).is_some() {
            return true;
        }
        let Some(&(name, kind, help, _)) = LONG_FAMILIES.get(self.families) else {
            return false;
        };
        family(out, name, kind, help);
        (self.families, self.hosts) = (self.families + 1, HostCursor::START);
        (self.member, self.namespaces) = (0, NamespaceCursor::default());
        true
    }

    fn write_member(
        &mut self,
        out: &mut String,
        appliance: &dyn Appliance,
        platform: &dyn Platform,
    ) -> Option<()> {
        let (name, _, _, each) = LONG_FAMILIES[self.families - 1];
        match each {
            Each::Core(write) => {
                let core = appliance.core(self.member)?;
                let labels = &format!("core=\"{}\"", self.member);
                write(&mut Samples { out, name, labels }, &core);
                self.member += 1;
            }
            Each::Health if self.member >= appliance.drives().len() => {
                let labels = &format!("drive=\"missing\",serial=\"{}\"", self.missing.pop_first()?);
                Samples { out, name, labels }.one(0);
            }
            Each::Health | Each::Drive(_) => {
                let drive = appliance.drives().get(self.member)?;
                // Two drives can have one serial number.
                let (number, serial) = (self.member, escaped(&drive.serial));
                let labels = &format!("drive=\"{number}\",serial=\"{serial}\"");
                let mut samples = Samples { out, name, labels };
                let monitor = drive.monitor(platform);
                match each {
                    Each::Drive(write) => write(&mut samples, monitor),
                    _ => samples.one(u8::from(
                        monitor.is_none_or(|it| it.health() == Health::Healthy),
                    )),
                }
                self.member += 1;
            }
            Each::Namespace(_) | Each::AnaState => {
                let (subsystem, namespace) = self.namespaces.next(&self.config)?;
                let nqn = escaped(&subsystem.nqn);
                let labels = &format!("subsystem=\"{nqn}\",nsid=\"{}\"", namespace.id);
                let mut samples = Samples { out, name, labels };
                if let Each::Namespace(write) = each {
                    let facts = appliance.namespace(&subsystem.nqn, namespace.id);
                    facts.iter().for_each(|it| write(&mut samples, it));
                } else {
                    let state = ana_state(subsystem, namespace);
                    samples.labelled(&format!("state=\"{state}\""), 1);
                }
            }
            Each::Host(write) => {
                let totals = self.hosts.next(appliance)?;
                let labels = &totals.nqn.as_ref().map_or("others=\"true\"".into(), |it| {
                    format!("host=\"{}\"", escaped(it))
                });
                write(&mut Samples { out, name, labels }, totals);
            }
        }
        Some(())
    }
}

fn escaped(label: &str) -> String {
    label
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('\n', "\\n")
}

fn family<'a>(out: &'a mut String, name: &'static str, kind: &str, help: &str) -> Samples<'a> {
    out.extend([
        "# HELP pollux_",
        name,
        " ",
        help,
        "\n# TYPE pollux_",
        name,
        " ",
        kind,
        "\n",
    ]);
    Samples {
        out,
        name,
        labels: "",
    }
}

fn write_appliance<Q>(
    out: &mut String,
    now: Duration,
    config: &Config,
    appliance: &dyn Appliance,
    api: &Api<Q>,
) {
    let (overview, cores) = (appliance.overview(), appliance.all_cores());
    let version = &format!("version=\"{}\"", escaped(api.platform.version()));
    family(out, "build_info", "gauge", "The firmware's version.").labelled(version, 1);
    family(out, "uptime_seconds", "gauge", "Time since the boot.").one(Seconds::from(now));
    if let Some(past) = api.platform.past() {
        let mut boots = family(
            out,
            "boots_total",
            "counter",
            "Boots, by how the run before ended.",
        );
        for ((_, cause), count) in Cause::ALL.into_iter().zip(past.boots) {
            boots.labelled(&format!("cause=\"{cause}\""), count);
        }
    }
    if let Some(time) = api.platform.boot_time() {
        family(
            out,
            "time_seconds",
            "gauge",
            "The appliance's time since 1970.",
        )
        .one(Seconds::from(time + now));
    }
    let namespaces = config
        .subsystems
        .iter()
        .map(|it| it.namespaces.len() as u64);
    for (name, help, value) in [
        (
            "config_unsaved",
            "1 if a restart would undo changes.",
            (!api.changes.lasting.is(config)).into(),
        ),
        (
            "config_awaiting_restart",
            "Tables whose changes take effect at the next restart.",
            appliance.awaiting_restart(config).len() as u64,
        ),
        (
            "firmware_fell_back",
            "1 if the last upgrade failed its trial.",
            appliance.slots().has_fallen_back().into(),
        ),
        (
            "namespaces",
            "Namespaces in the configuration, served or not.",
            namespaces.sum(),
        ),
        (
            "controllers",
            "Associations of a host with a subsystem.",
            overview.controllers as u64,
        ),
        (
            "connections",
            "Admin and I/O queues.",
            overview.connections as u64,
        ),
        ("io_queues", "I/O queues.", cores.queues as u64),
        (
            "memory_free_bytes",
            "Memory that nothing uses.",
            api.platform.free_memory(),
        ),
        (
            "pool_bytes",
            "The size of the buffer pool.",
            cores.pool_bytes,
        ),
        (
            "pool_used_bytes",
            "Buffers that commands hold.",
            cores.pool_used_bytes,
        ),
        (
            "pool_max_bytes",
            "What the buffer pool may grow to.",
            cores.pool_max_bytes,
        ),
    ] {
        family(out, name, "gauge", help).one(value);
    }
    let [received, sent] = overview.traffic;
    for (name, help, count) in [
        (
            "card_frames_total",
            "The frames of the data network's card.",
            [received.frames, sent.frames],
        ),
        (
            "card_bytes_total",
            "Their bytes.",
            [received.bytes, sent.bytes],
        ),
    ] {
        family(out, name, "counter", help).by_direction(count);
    }
    let mut replies = family(
        out,
        "management_replies_total",
        "counter",
        "Replies, by status code.",
    );
    for (code, count) in &api.replies {
        replies.labelled(&format!("code=\"{code}\""), count);
    }
    family(
        out,
        "management_wrong_tokens_total",
        "counter",
        "Requests with a wrong token.",
    )
    .one(api.wrong_tokens.total);
    family(
        out,
        "adapter_resets_total",
        "counter",
        "Resets of the adapter after a failure.",
    )
    .one(overview.adapter_resets);
    let mut objects = family(
        out,
        "adapter_objects",
        "gauge",
        "What the adapter holds, by kind.",
    );
    objects.labelled("kind=\"queue_pair\"", overview.adapter_objects.qps);
    objects.labelled("kind=\"completion_queue\"", overview.adapter_objects.cqs);
    objects.labelled("kind=\"region\"", overview.adapter_objects.regions);
    objects.labelled("kind=\"protection_domain\"", overview.adapter_objects.pds);
}

fn write_adapter(out: &mut String, counters: &Counters) {
    family(
        out,
        "adapter_send_requests_total",
        "counter",
        "Requests to send.",
    )
    .one(counters.send_requests);
    let mut both_ways = |name, help, count: fn(&Traffic) -> u64| {
        family(out, name, "counter", help)
            .by_direction([&counters.received, &counters.sent].map(count));
    };
    both_ways("adapter_packets_total", "The adapter's packets.", |it| {
        it.packets
    });
    both_ways("adapter_bytes_total", "The adapter's bytes.", |it| it.bytes);
    both_ways(
        "adapter_drops_total",
        "Packets that the adapter dropped.",
        |it| it.drops,
    );
    both_ways(
        "adapter_byte_rate_drops_total",
        "Packets dropped by its limit on bytes.",
        |it| it.byte_rate_drops,
    );
    both_ways(
        "adapter_packet_rate_drops_total",
        "Packets dropped by its limit on packets.",
        |it| it.packet_rate_drops,
    );
}
