//! Subsystems and their namespaces.

use alloc::{format, string::String, vec::Vec};
use core::ops::RangeInclusive;
use nvmf::{AnaState, MAX_ANA_GROUPS};

use super::{
    AnaGroup, Backing, Error, Namespace, Size, State, Subsystem,
    table::{ANA_GROUP, NAMESPACE, SUBSYSTEM, Table, too_many},
    value::{MAX_SERIAL, Unique, Value},
};

const MAX_SUBSYSTEMS: usize = 512;
/// In the whole file.
const MAX_NAMESPACES: usize = 2048;

const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
pub(super) const MAX_HOST_NQN: usize = 223;
/// Linux ignores a subsystem NQN of the full length.
const MAX_SUBSYSTEM_NQN: usize = MAX_HOST_NQN - 1;
const MAX_MODEL: usize = 40;
const DEFAULT_MODEL: &str = "Pollux";
const CONTROLLER_IDS: RangeInclusive<u16> = 1..=0xffef;
const NAMESPACE_IDS: RangeInclusive<u32> = 1..=0xffff_fffe;
const DEFAULT_BLOCK_SIZE: u32 = 512;
const ANA_GROUP_IDS: RangeInclusive<u32> = 1..=MAX_ANA_GROUPS;
const LEAST_BANDWIDTH: u64 = 4096;

pub(super) fn read(root: Table<'_>, state: Option<&State>) -> Result<Vec<Subsystem>, Error> {
    let mut reader = Reader {
        state_drive: state.map(|state| state.drive.as_str()),
        ..Reader::default()
    };
    let tables = root.tables("subsystem", &SUBSYSTEM, MAX_SUBSYSTEMS)?;
    tables
        .into_iter()
        .map(|table| reader.subsystem(table))
        .collect()
}

/// Remembers what no two subsystems or namespaces may share.
#[derive(Default)]
struct Reader<'a> {
    nqns: Unique<'a, &'a str>,
    uuids: Unique<'a, [u8; 16]>,
    nguids: Unique<'a, [u8; 16]>,
    drives: Unique<'a, (String, u32)>,
    state_drive: Option<&'a str>,
    namespace_count: usize,
}

impl<'a> Reader<'a> {
    fn subsystem(&mut self, table: Table<'a>) -> Result<Subsystem, Error> {
        let name = table.required("nqn", "\"nqn.2026-12.com.example:storage\"")?;
        let nqn = name.nqn(MAX_SUBSYSTEM_NQN)?;
        if nqn == DISCOVERY_NQN {
            return Err(name.invalid("that is the discovery service's name, so choose another"));
        }
        self.nqns.insert(nqn, name.place, "subsystem NQN")?;
        let (allow_any_host, allowed_hosts) = admission(table)?;
        let serial = table.optional("serial", |value| value.label(MAX_SERIAL))?;
        let model = table.optional("model", |value| value.label(MAX_MODEL))?;
        let ana_groups = ana_groups(table)?;
        let shared = table.optional("shared", Value::boolean)?;
        Ok(Subsystem {
            nqn: nqn.into(),
            allow_any_host,
            allowed_hosts,
            controller_ids: table
                .optional("controller_ids", controller_ids)?
                .unwrap_or(CONTROLLER_IDS),
            serial: serial.unwrap_or_else(|| default_serial(nqn)),
            model: model.unwrap_or_else(|| DEFAULT_MODEL.into()),
            shared: shared.unwrap_or(!ana_groups.is_empty()),
            ana_groups,
            namespaces: self.namespaces(table)?,
        })
    }

    fn namespaces(&mut self, subsystem: Table<'a>) -> Result<Vec<Namespace>, Error> {
        let mut namespaces = Vec::new();
        let mut ids = Unique::default();
        for table in subsystem.tables("namespace", &NAMESPACE, MAX_NAMESPACES)? {
            self.namespace_count += 1;
            if self.namespace_count > MAX_NAMESPACES {
                return Err(too_many(table.place, MAX_NAMESPACES, &NAMESPACE));
            }
            let id = table.required("id", "1")?.number(NAMESPACE_IDS)?;
            ids.insert(id, table.place_of("id"), "namespace id")?;
            let namespace = Namespace {
                id,
                backing: self.backing(table)?,
                read_only: table.flag("read_only")?,
                write_back: table.flag("write_back")?,
                uuid: identifier(table, "uuid", &mut self.uuids)?,
                nguid: identifier(table, "nguid", &mut self.nguids)?,
                ana_group: table
                    .optional("ana_group", |value| value.number(ANA_GROUP_IDS))?
                    .unwrap_or(1),
                max_iops: table.optional("max_iops", |value| value.number(1..=u32::MAX))?,
                max_bandwidth: table.optional("max_bandwidth", bandwidth)?,
            };
            // Without a pinned NGUID, the UUID serves as one.
            if let (Some(uuid), None) = (namespace.uuid, namespace.nguid) {
                self.nguids.insert(uuid, table.place_of("uuid"), "nguid")?;
            }
            namespaces.push(namespace);
        }
        namespaces.sort_unstable_by_key(|namespace| namespace.id);
        Ok(namespaces)
    }

    fn backing(&mut self, table: Table<'a>) -> Result<Backing, Error> {
        match (table.get("drive"), table.get("ram")) {
            (Some(serial), None) => self.drive(table, serial),
            (None, Some(size)) => ram(table, size),
            (Some(_), Some(size)) => Err(size.place.error(
                "this namespace has both `drive` and `ram`",
                "remove one of the two",
            )),
            (None, None) => Err(table.place.error(
                "this namespace has neither `drive` nor `ram`",
                "add drive = \"SERIAL\" or ram = \"256MiB\"",
            )),
        }
    }

    fn drive(&mut self, table: Table<'a>, value: Value<'a>) -> Result<Backing, Error> {
        refuse(table, "block_size", "a drive keeps its own block size")?;
        let serial = value.drive_serial()?;
        if self.state_drive == Some(&serial) {
            return Err(value.place.error(
                "this drive is also the one in [state], which holds secrets and is never served",
                "give [state] a drive of its own",
            ));
        }
        let namespace = table.optional("drive_namespace", |id| id.number(NAMESPACE_IDS))?;
        let disk = (serial.clone(), namespace.unwrap_or(1));
        self.drives.insert(disk, value.place, "drive")?;
        Ok(Backing::Drive { serial, namespace })
    }
}

fn ram(table: Table<'_>, size: Value<'_>) -> Result<Backing, Error> {
    refuse(table, "drive_namespace", "this namespace is in RAM")?;
    let block_size = table.optional("block_size", |value| match value.size() {
        Ok(bytes @ (512 | 4096)) => Ok(bytes as u32),
        _ => Err(value.invalid("write 512 or 4096")),
    })?;
    let block_size = block_size.unwrap_or(DEFAULT_BLOCK_SIZE);
    let size = size.size_in_steps(block_size.into(), block_size.into())?;
    Ok(Backing::Ram { size, block_size })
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

fn ana_groups(subsystem: Table<'_>) -> Result<Vec<AnaGroup>, Error> {
    let mut groups = Vec::new();
    let mut ids = Unique::default();
    for table in subsystem.tables("ana_group", &ANA_GROUP, MAX_ANA_GROUPS as usize)? {
        let id = table.required("id", "1")?.number(ANA_GROUP_IDS)?;
        ids.insert(id, table.place_of("id"), "ANA group")?;
        let state = table.optional("state", |value| {
            value.choice(&AnaState::ALL, AnaState::name)
        })?;
        let state = state.unwrap_or_default();
        groups.push(AnaGroup { id, state });
    }
    groups.sort_unstable_by_key(|group| group.id);
    Ok(groups)
}

fn refuse(table: Table<'_>, key: &'static str, reason: &str) -> Result<(), Error> {
    table.get(key).map_or(Ok(()), |value| {
        let cause = format!("`{key}` does not apply, because {reason}");
        Err(value.place.error(cause, "remove it"))
    })
}

fn identifier<'a>(
    table: Table<'a>,
    key: &'static str,
    taken: &mut Unique<'a, [u8; 16]>,
) -> Result<Option<[u8; 16]>, Error> {
    table.optional(key, |value| {
        let id = value.identifier()?;
        taken.insert(id, value.place, key)?;
        Ok(id)
    })
}

/// Gives `allow_any_host` and `allowed_hosts`. Who gets in is never left to a default.
fn admission(table: Table<'_>) -> Result<(bool, Vec<String>), Error> {
    let any = table.optional("allow_any_host", Value::boolean)?;
    match (any, table.optional("allowed_hosts", host_list)?) {
        (None, None) => Err(table.place.error(
            "this subsystem does not say which hosts may connect",
            "add allowed_hosts = [\"HOST NQN\"] or allow_any_host = true",
        )),
        (Some(true), Some(hosts)) if !hosts.is_empty() => {
            Err(table.place_of("allow_any_host").error(
                "allow_any_host = true contradicts `allowed_hosts`",
                "remove one of the two",
            ))
        }
        (any, hosts) => Ok((any.unwrap_or(false), hosts.unwrap_or_default())),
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

fn controller_ids(value: Value<'_>) -> Result<RangeInclusive<u16>, Error> {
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
