//! Subsystems and their namespaces.

use alloc::{format, string::String, vec::Vec};
use core::ops::RangeInclusive;
use nvmf::{AnaState, MAX_ANA_GROUPS};

use crate::backing::Backings;
use crate::schema::table;
use crate::table::{Key, too_many};
use crate::value::{MAX_SERIAL, Unique, Value};
use crate::{Backing, Error, Size};

const MAX_SUBSYSTEMS: usize = 512;
/// In the whole file.
const MAX_NAMESPACES: usize = 2048;

const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
pub(crate) const MAX_HOST_NQN: usize = 223;
/// Linux ignores a subsystem NQN of the full length.
const MAX_SUBSYSTEM_NQN: usize = MAX_HOST_NQN - 1;
const MAX_MODEL: usize = 40;
const DEFAULT_MODEL: &str = "Pollux";
const CONTROLLER_IDS: RangeInclusive<u16> = 1..=0xffef;
pub(crate) const NAMESPACE_IDS: RangeInclusive<u32> = 1..=0xffff_fffe;
const ANA_GROUP_IDS: RangeInclusive<u32> = 1..=MAX_ANA_GROUPS;
const LEAST_BANDWIDTH: u64 = 4096;

table! {
    /// A `[[subsystem]]` table.
    pub struct Subsystem in "[[subsystem]]", read(key, taken: &mut Taken<'a>) {
        /// Its name: unique, and at most 222 bytes.
        nqn: String = taken.nqn(key.required("\"nqn.2026-12.com.example:storage\"")?)?,
        /// The NQNs of the hosts that may connect.
        allowed_hosts: Vec<String> = key.or(Vec::new(), host_list)?,
        /// Whether every host may connect. If so, `allowed_hosts` is empty.
        allow_any_host: bool = admits_any(key, &allowed_hosts)?,
        /// The ids that its controllers get: not empty, and within `1..=0xffef`.
        controller_ids: RangeInclusive<u16> = key.or(CONTROLLER_IDS, id_range)?,
        /// The serial number that hosts see: at most 20 ASCII characters.
        serial: String = key.or(default_serial(&nqn), |it| it.label(MAX_SERIAL))?,
        /// The model that hosts see: at most 40 ASCII characters.
        model: String = key.or(DEFAULT_MODEL.into(), |it| it.label(MAX_MODEL))?,
        /// The ANA groups that the file lists, by ascending id. Any other group is optimized.
        ana_groups["ana_group"]: Vec<AnaGroup> = read_ana_groups(key)?,
        /// Whether other appliances serve it too. If so, it has no reservations or fused commands.
        shared: bool = key.or(!ana_groups.is_empty(), Value::boolean)?,
        /// Its namespaces, by ascending id.
        namespaces["namespace"]: Vec<Namespace> = taken.namespaces(key)?,
    }
}

table! {
    /// A `[[subsystem.ana_group]]` table.
    #[derive(Copy)]
    pub struct AnaGroup in "[[subsystem.ana_group]]", read(key) {
        /// Within `1..=128`.
        id: u32 = key.required("1")?.number(ANA_GROUP_IDS)?,
        /// How good a path this appliance is to the group's namespaces.
        state: AnaState = key.or(AnaState::default(), |it| it.choice(&AnaState::ALL, AnaState::name))?,
    }
}

table! {
    /// A `[[subsystem.namespace]]` table.
    pub struct Namespace in "[[subsystem.namespace]]", read(key, taken: &mut Taken<'a>) {
        /// The NSID, within `1..=0xffff_fffe`.
        id: u32 = key.required("1")?.number(NAMESPACE_IDS)?,
        /// What holds its blocks.
        backing["drive", "drive_namespace", "partition", "volume", "ram", "block_size"]: Backing = taken.backings.read(key)?,
        /// The least bytes of its volume, which is made or grown to have them.
        size: Option<u64> = key.optional(|it| volume_size(it, &backing))?,
        /// Whether writes are refused.
        read_only: bool = key.or(false, Value::boolean)?,
        /// Whether a write may be acknowledged before it is durable.
        write_back: bool = key.or(false, Value::boolean)?,
        /// A pinned UUID: not zero, and unique in the file.
        uuid: Option<[u8; 16]> = identifier(key, &mut taken.uuids)?,
        /// A pinned NGUID: not zero, and unique in the file.
        nguid: Option<[u8; 16]> = identifier(key, &mut taken.nguids)?,
        /// Its ANA group, within `1..=128`.
        ana_group: u32 = key.or(1, |it| it.number(ANA_GROUP_IDS))?,
        /// The most commands in a second, over all hosts. Never 0.
        max_iops: Option<u32> = key.optional(|it| it.number(1..=u32::MAX))?,
        /// The most bytes in a second, over all hosts. At least 4 KiB.
        max_bandwidth: Option<u64> = key.optional(bandwidth)?,
    }
}

fn volume_size(value: Value<'_>, backing: &Backing) -> Result<u64, Error> {
    let cure = match backing {
        Backing::Volume { .. } => return value.size_in_steps(1, 1 << 20),
        Backing::Ram { .. } => "remove it, and give the size as `ram`",
        Backing::Drive { .. } | Backing::Partition { .. } => "remove it, or use a `volume`",
    };
    Err(value.place.error("`size` applies only to a volume", cure))
}

pub(crate) fn read<'a>(key: Key<'a>, backings: Backings<'a>) -> Result<Vec<Subsystem>, Error> {
    let mut taken = Taken {
        nqns: Unique::default(),
        uuids: Unique::default(),
        nguids: Unique::default(),
        backings,
        namespace_count: 0,
    };
    let tables = key.tables(&Subsystem::SCHEMA, MAX_SUBSYSTEMS)?.into_iter();
    tables.map(|it| Subsystem::read(it, &mut taken)).collect()
}

/// Remembers what no two subsystems or namespaces may share.
pub(crate) struct Taken<'a> {
    nqns: Unique<'a, &'a str>,
    uuids: Unique<'a, [u8; 16]>,
    nguids: Unique<'a, [u8; 16]>,
    backings: Backings<'a>,
    namespace_count: usize,
}

impl<'a> Taken<'a> {
    fn nqn(&mut self, name: Value<'a>) -> Result<String, Error> {
        let nqn = name.nqn(MAX_SUBSYSTEM_NQN)?;
        if nqn == DISCOVERY_NQN {
            return Err(name.invalid("that is the discovery service's name, so choose another"));
        }
        self.nqns.insert(nqn, name.place, "subsystem NQN")?;
        Ok(nqn.into())
    }

    fn namespaces(&mut self, key: Key<'a>) -> Result<Vec<Namespace>, Error> {
        let mut namespaces = Vec::new();
        let mut ids = Unique::default();
        for table in key.tables(&Namespace::SCHEMA, MAX_NAMESPACES)? {
            self.namespace_count += 1;
            if self.namespace_count > MAX_NAMESPACES {
                return Err(too_many(table.place, MAX_NAMESPACES, &Namespace::SCHEMA));
            }
            let namespace = Namespace::read(table, self)?;
            ids.insert(namespace.id, table.key("id").place(), "namespace id")?;
            // Without a pinned NGUID, the UUID serves as one.
            if let (Some(uuid), None) = (namespace.uuid, namespace.nguid) {
                (self.nguids).insert(uuid, table.key("uuid").place(), "nguid")?;
            }
            namespaces.push(namespace);
        }
        namespaces.sort_unstable_by_key(|namespace| namespace.id);
        Ok(namespaces)
    }
}

/// A size for each second, which may end in `/s`.
fn bandwidth(value: Value<'_>) -> Result<u64, Error> {
    let with_unit = value.as_text().and_then(|text| text.strip_suffix("/s"));
    let bytes = match with_unit {
        // "Mb/s" is bits to most people, and bytes to `Size`.
        Some(size) if size.ends_with('b') => None,
        Some(size) => Size::parse(size).map(|size| size.0),
        None => value.size().ok(),
    };
    bytes
        .filter(|&bytes| bytes >= LEAST_BANDWIDTH)
        .ok_or_else(|| {
            value.invalid("write the bytes for each second, from 4KiB up, as in \"64MiB\"")
        })
}

fn read_ana_groups(key: Key<'_>) -> Result<Vec<AnaGroup>, Error> {
    let mut groups = Vec::new();
    let mut ids = Unique::default();
    for table in key.tables(&AnaGroup::SCHEMA, MAX_ANA_GROUPS as usize)? {
        let group = AnaGroup::read(table)?;
        ids.insert(group.id, table.key("id").place(), "ANA group")?;
        groups.push(group);
    }
    groups.sort_unstable_by_key(|group| group.id);
    Ok(groups)
}

fn identifier<'a>(
    key: Key<'a>,
    taken: &mut Unique<'a, [u8; 16]>,
) -> Result<Option<[u8; 16]>, Error> {
    key.optional(|value| {
        let id = value.identifier()?;
        taken.insert(id, value.place, key.name)?;
        Ok(id)
    })
}

/// Who gets in is never left to a default.
fn admits_any(key: Key<'_>, allowed_hosts: &[String]) -> Result<bool, Error> {
    match key.optional(Value::boolean)? {
        None if key.sibling("allowed_hosts").get().is_none() => Err(key.place().error(
            "this subsystem does not say which hosts may connect",
            "add allowed_hosts = [\"HOST NQN\"] or allow_any_host = true",
        )),
        Some(true) if !allowed_hosts.is_empty() => Err(key.place().error(
            "allow_any_host = true contradicts `allowed_hosts`",
            "remove one of the two",
        )),
        any => Ok(any.unwrap_or(false)),
    }
}

fn host_list(value: Value<'_>) -> Result<Vec<String>, Error> {
    let mut seen = Unique::default();
    let hosts = value.list("write a list, such as [\"nqn.2026-12.com.example:host1\"]")?;
    let mut nqns = Vec::new();
    for host in hosts {
        let nqn = host.nqn(MAX_HOST_NQN)?;
        seen.insert(nqn, host.place, "host")?;
        nqns.push(nqn.into());
    }
    Ok(nqns)
}

fn id_range(value: Value<'_>) -> Result<RangeInclusive<u16>, Error> {
    let cure = "write the lowest id and then the highest, such as [1, 1000]";
    let [first, last] = value.list(cure)?[..] else {
        return Err(value.invalid(cure));
    };
    let ids = first.number(CONTROLLER_IDS)?..=last.number(CONTROLLER_IDS)?;
    if ids.is_empty() {
        return Err(value.invalid(cure));
    }
    Ok(ids)
}

/// The NQN's 64-bit FNV-1a hash. Hosts name disks by it, so it must never change.
fn default_serial(nqn: &str) -> String {
    const OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const PRIME: u64 = 0x100_0000_01b3;
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(PRIME);
    format!("{:016x}", nqn.bytes().fold(OFFSET_BASIS, mix))
}
