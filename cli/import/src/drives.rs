//! From Linux's device paths to drives' serial numbers.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Result, bail};
use toml::Table;

use crate::Report;
use crate::namespaces::Exports;

const BY_ID: &str = "/dev/disk/by-id/";
const BY_PATH: &str = "/dev/disk/by-path/";

/// One `--map PATH=SERIAL[,namespace=N]`.
#[derive(Clone, Debug)]
pub struct Mapping {
    path: String,
    serial: String,
    namespace: Option<u32>,
}

impl FromStr for Mapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write PATH=SERIAL or PATH=SERIAL,namespace=NUMBER";
        let (text, namespace) = match text.rsplit_once(",namespace=") {
            Some((text, id)) => (text, Some(id.trim().parse().map_err(|_| FORM)?)),
            None => (text, None),
        };
        match text
            .rsplit_once('=')
            .map(|(path, serial)| (path.trim(), serial.trim()))
        {
            None | Some(("", _) | (_, "")) => Err(FORM),
            Some((path, serial)) => Ok(Self {
                path: path.into(),
                serial: serial.into(),
                namespace,
            }),
        }
    }
}

impl Mapping {
    /// Which namespace of the drive the path is. `None` if the drive is taken to have only one.
    fn drive_namespace(&self) -> Result<Option<u32>> {
        let Self { path, serial, .. } = self;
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
                 another; give --map {path}={},namespace=NSID, as `nvme get-ns-id` shows it",
                serial.escape_debug()
            );
        }
        Ok(None)
    }

    /// The blocks that it stands for, if those are known.
    fn target(&self) -> Option<(&str, u32)> {
        let namespace = self.drive_namespace().ok()?.unwrap_or(1);
        is_whole_drive(&self.path).then_some((&self.serial, namespace))
    }
}

/// The user's mappings, by path.
pub(crate) struct Drives<'a>(BTreeMap<&'a str, &'a Mapping>);

impl<'a> Drives<'a> {
    pub fn new(list: &'a [Mapping]) -> Result<Self> {
        let (mut by_path, mut by_target) = (BTreeMap::new(), BTreeMap::new());
        for mapping in list {
            let path = mapping.path.as_str();
            if by_path.insert(path, mapping).is_some() {
                bail!("--map names {path:?} twice; remove one");
            }
            // If one of the two is a slip, its hosts would get the other's data.
            if let Some(other) = mapping.target().and_then(|it| by_target.insert(it, path)) {
                bail!("--map gives {other} and {path} the same drive; correct or remove one");
            }
        }
        Ok(Self(by_path))
    }

    /// The keys that back a namespace with `path`, if it has a `--map`. An error says why it cannot
    /// be carried over.
    pub fn backing(&self, path: &str) -> Result<Option<Table>> {
        if !is_whole_drive(path) {
            bail!(
                "{path:?} may be a partition, a volume or a file, and Pollux exports only whole \
                 drives; copy its data to a blank drive, and put that drive's path in the file"
            );
        }
        let Some(mapping) = self.0.get(path) else {
            return Ok(None);
        };
        let mut keys = Table::from_iter([("drive".into(), mapping.serial.as_str().into())]);
        keys.extend((mapping.drive_namespace()?).map(|id| ("drive_namespace".into(), id.into())));
        Ok(Some(keys))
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

/// Whether `path` is known to be a whole drive, or a whole namespace of an NVMe drive.
fn is_whole_drive(path: &str) -> bool {
    let has_prefix = |name: &str, kinds: &[&str]| {
        // These are the characters that udev puts in a name. A slash is not among them.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "#+-.:=@_".contains(c);
        kinds.iter().any(|kind| name.starts_with(kind))
            && name.chars().all(is_plain)
            && !name.contains("-part")
    };
    if let Some(name) = path.strip_prefix(BY_ID) {
        return has_prefix(name, &["nvme-", "ata-", "scsi-", "virtio-", "wwn-"]);
    }
    if let Some(name) = path.strip_prefix(BY_PATH) {
        return has_prefix(name, &["pci-", "virtio-pci-"]);
    }
    let mut lettered = ["/dev/sd", "/dev/vd", "/dev/xvd"].into_iter();
    match lettered.find_map(|kind| path.strip_prefix(kind)) {
        Some(letters) => {
            (1..=3).contains(&letters.len()) && letters.bytes().all(|it| it.is_ascii_lowercase())
        }
        None => nvme_instance(path).is_some(),
    }
}

/// The last number in `/dev/nvme0n1`. Linux counts namespaces as it finds them, so it is no NSID.
fn nvme_instance(path: &str) -> Option<&str> {
    let (controller, namespace) = path.strip_prefix("/dev/nvme")?.split_once('n')?;
    (is_number(controller) && is_number(namespace)).then_some(namespace)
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

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}
