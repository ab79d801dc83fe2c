//! From Linux's device paths to drives' serial numbers.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Result, bail};
use config::Partition;
use toml::{Table, toml};

use crate::Report;
use crate::namespaces::Exports;
use crate::paths::{BY_ID, BY_PATH, Device, classify, is_number, nvme_instance};

/// In place of a path, this and a name stand for a volume group.
const GROUP: &str = "vg:";

/// One `--map PATH=SERIAL[,namespace=N]` or `--map vg:NAME=SERIAL[,SERIAL]...`.
#[derive(Clone, Debug)]
pub struct Mapping {
    path: String,
    serial: String,
    namespace: Option<u32>,
}

impl FromStr for Mapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "write PATH=SERIAL or PATH=SERIAL,namespace=NUMBER, or vg:NAME=SERIAL,SERIAL";
        let (text, namespace) = match text.rsplit_once(",namespace=") {
            Some((text, id)) => (text, Some(id.trim().parse().map_err(|_| FORM)?)),
            None => (text, None),
        };
        match text
            .rsplit_once('=')
            .map(|(path, serial)| (path.trim(), serial.trim()))
        {
            None | Some(("", _) | (_, "")) => Err(FORM),
            Some((path, _)) if path.starts_with(GROUP) && namespace.is_some() => Err(FORM),
            Some((path, serial)) => Ok(Self {
                path: path.into(),
                serial: serial.into(),
                namespace,
            }),
        }
    }
}

impl Mapping {
    /// The path, or if that is a partition's and tells it, its drive's.
    fn drive_path(&self) -> &str {
        match classify(&self.path) {
            Some(Device::Partition(Some(drive), _)) => drive,
            _ => &self.path,
        }
    }

    fn group_drives(&self) -> impl Iterator<Item = &str> {
        self.serial.split(',').map(str::trim)
    }

    /// Which namespace of the drive the path is. `None` if the drive is taken to have only one.
    fn drive_namespace(&self) -> Result<Option<u32>> {
        let (path, serial) = (self.drive_path(), &self.serial);
        if self.namespace.is_some() {
            return Ok(self.namespace);
        }
        // udev ends these names with the NSID.
        let stated = match path.strip_prefix(BY_ID) {
            Some(name) if name.ends_with(&format!("_{serial}")) => return Ok(None),
            Some(name) if name.starts_with("nvme-") => name.rsplit_once(&format!("_{serial}_")),
            _ => path
                .strip_prefix(BY_PATH)
                .and_then(|it| it.rsplit_once("-nvme-")),
        };
        if let Some(Ok(id)) = stated.map(|(_, id)| id.parse()) {
            return Ok(Some(id).filter(|&id| id != 1));
        }
        if hides_nsid(path) || is_later_namespace(path) {
            bail!(
                "{path} may be one of several namespaces of its drive, and a guess could export \
                 another; give --map {}={},namespace=NSID, as `nvme get-ns-id` shows it",
                self.path,
                serial.escape_debug()
            );
        }
        Ok(None)
    }

    /// The disks that it stands for, if those are known.
    fn targets(&self) -> Vec<(&str, u32)> {
        match (classify(&self.path), self.drive_namespace()) {
            _ if self.path.starts_with(GROUP) => self.group_drives().map(|it| (it, 1)).collect(),
            (Some(Device::Drive | Device::Partition(Some(_), _)), Ok(namespace)) => {
                vec![(&self.serial, namespace.unwrap_or(1))]
            }
            _ => Vec::new(),
        }
    }
}

/// Where a namespace's blocks are.
pub(crate) struct Storage {
    /// The path of the `--map` that says so.
    pub map: String,
    /// The namespace's keys.
    pub keys: Table,
    /// The `[[volume_group]]` that they need.
    pub group: Option<Table>,
}

/// The user's mappings, by path.
pub(crate) struct Drives<'a>(BTreeMap<&'a str, &'a Mapping>);

impl<'a> Drives<'a> {
    pub fn new(list: &'a [Mapping]) -> Result<Self> {
        let (mut by_path, mut by_target) = (BTreeMap::new(), BTreeMap::new());
        let mut by_drive = BTreeMap::new();
        for mapping in list {
            let path = mapping.path.as_str();
            if by_path.insert(path, mapping).is_some() {
                bail!("--map names {path:?} twice; remove one");
            }
            // If one of the two is a slip, its hosts would get the other's data.
            let targets = mapping.targets();
            if !targets.is_empty()
                && let Some(other) = by_drive.insert(mapping.drive_path(), mapping)
                && other.targets() != targets
            {
                let other = &other.path;
                bail!("--map gives {other} and {path} different drives; correct or remove one");
            }
            for target in targets {
                if let Some(other) = by_target.insert(target, mapping)
                    && other.drive_path() != mapping.drive_path()
                {
                    let other = &other.path;
                    bail!("--map gives {other} and {path} the same drive; correct or remove one");
                }
            }
        }
        Ok(Self(by_path))
    }

    /// Where `path` is, if it or its drive has a `--map`. An error says why it cannot be carried over.
    pub fn storage(&self, path: &str) -> Result<Option<Storage>> {
        const COPY: &str = "copy its data to a blank drive, and put that drive's path in the file";
        let (drive, partition) = match classify(path) {
            Some(Device::Drive) => (None, None),
            Some(Device::Partition(drive, partition)) => (drive, Some(partition)),
            Some(Device::Volume(group, name)) => match self.0.get(&*format!("{GROUP}{group}")) {
                Some(mapping) => return Ok(Some(on_volume(mapping, group, &name))),
                None => bail!(
                    "if {path:?} is an LVM2 volume, name all its group's drives with \
                     --map {GROUP}{group}=SERIAL,SERIAL; if not, {COPY}"
                ),
            },
            None => bail!(
                "{path:?} is not known to be a whole drive, a GPT partition or an LVM2 volume, \
                 and Pollux exports only those; {COPY}"
            ),
        };
        let Some(mapping) = self.0.get(path).or_else(|| self.0.get(drive?)) else {
            return Ok(None);
        };
        let mut keys = Table::from_iter([("drive".into(), mapping.serial.as_str().into())]);
        keys.extend((mapping.drive_namespace()?).map(|id| ("drive_namespace".into(), id.into())));
        keys.extend(partition.map(|it| match it {
            Partition::Number(number) => ("partition".into(), number.into()),
            Partition::Uuid(_) => ("partition".into(), it.to_string().into()),
        }));
        let (map, group) = (mapping.path.clone(), None);
        Ok(Some(Storage { map, keys, group }))
    }

    /// Asks for all the serial numbers at once, if no namespace has one.
    pub fn finish(self, exports: &Exports, report: &mut Report) -> Result<()> {
        if !exports.unmapped.is_empty() && exports.carried.is_empty() {
            let flags = (exports.unmapped.iter()).map(|path| format!("\n  --map {path}=SERIAL"));
            bail!(
                "Pollux names drives by serial number, which `lsblk -d -o PATH,SERIAL` shows on \
                 the old target; add:{}",
                String::from_iter(flags)
            );
        }
        for path in self.0.into_keys() {
            if !exports.carried.contains(path) {
                (report.notes).push(format!("--map {path:?}: the result does not use it"));
            }
        }
        Ok(())
    }
}

fn on_volume(mapping: &Mapping, group: String, name: &str) -> Storage {
    let (volume, drives) = (
        format!("{group}/{name}"),
        Vec::from_iter(mapping.group_drives()),
    );
    Storage {
        map: mapping.path.clone(),
        keys: toml! { volume = volume },
        group: Some(toml! {
            name = group
            drives = drives
        }),
    }
}

/// Whether the name is an identifier of one NVMe namespace, which could have any NSID.
fn hides_nsid(path: &str) -> bool {
    let kinds = [
        "nvme-eui.",
        "nvme-uuid.",
        "wwn-eui.",
        "wwn-uuid.",
        "wwn-nvme.",
    ];
    (path.strip_prefix(BY_ID)).is_some_and(|name| kinds.iter().any(|kind| name.starts_with(kind)))
}

/// Whether the name suggests that its drive has a namespace before this one.
fn is_later_namespace(path: &str) -> bool {
    let number = match path.strip_prefix(BY_ID) {
        // The name of a drive without identifiers ends with the NSID, in hexadecimal.
        Some(name) if name.starts_with("nvme-nvme.") => name.rsplit('-').next(),
        // A longer number is the serial number.
        Some(name) if name.starts_with("nvme-") => {
            (name.rsplit('_').next()).filter(|end| end.len() <= 3 && is_number(end))
        }
        _ => nvme_instance(path),
    };
    number.is_some_and(|it| it.trim_start_matches('0') != "1")
}
