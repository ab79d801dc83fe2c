//! From Linux's device paths to drives' serial numbers.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use anyhow::{Result, bail};
use toml::Table;

use super::json::Notes;

/// One `--map PATH=SERIAL[,namespace=N]`.
#[derive(Clone, Debug)]
pub(crate) struct Mapping {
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

/// The user's mappings, and the paths that the file has asked for.
pub(super) struct Drives<'a> {
    mappings: BTreeMap<&'a str, &'a Mapping>,
    wanted: BTreeSet<String>,
}

impl<'a> Drives<'a> {
    pub fn new(list: &'a [Mapping]) -> Result<Self> {
        let mut mappings = BTreeMap::new();
        for mapping in list {
            if mappings.insert(mapping.path.as_str(), mapping).is_some() {
                bail!("--map names {:?} twice; remove one", mapping.path);
            }
        }
        Ok(Self {
            mappings,
            wanted: BTreeSet::new(),
        })
    }

    /// The NSID that `path` suggests, if that is not the default and the user has named none.
    pub fn guessed_namespace(&self, path: &str) -> Option<u32> {
        let (_, number) = match path.strip_prefix("/dev/disk/by-id/nvme-") {
            // A name without an NSID ends with the serial number, which may be all digits.
            Some(name) => name.rsplit_once('_').filter(|(_, end)| end.len() <= 3)?,
            None => path.strip_prefix("/dev/nvme")?.split_once('n')?,
        };
        let is_open = self.mappings.get(path)?.namespace.is_none();
        number.parse().ok().filter(|&id| id > 1 && is_open)
    }

    /// The keys that back a namespace with `path`. An unmapped path fails in [`Self::finish`].
    pub fn backing(&mut self, path: &str) -> Table {
        self.wanted.insert(path.into());
        let mut keys = Table::new();
        if let Some(mapping) = self.mappings.get(path) {
            keys.insert("drive".into(), mapping.serial.as_str().into());
            keys.extend(
                mapping
                    .namespace
                    .or(self.guessed_namespace(path))
                    .map(|id| ("drive_namespace".into(), id.into())),
            );
        }
        keys
    }

    /// Asks for all the missing serial numbers at once.
    pub fn finish(self, notes: &Notes) -> Result<()> {
        let missing = self
            .wanted
            .iter()
            .filter(|path| !self.mappings.contains_key(path.as_str()));
        let flags: String = missing
            .map(|path| format!("\n  --map {}=SERIAL", path.escape_debug()))
            .collect();
        if !flags.is_empty() {
            bail!(
                "Pollux names drives by serial number, which `lsblk -d -o PATH,SERIAL` shows on \
                 the old target; add:{flags}"
            );
        }
        for path in self
            .mappings
            .keys()
            .filter(|path| !self.wanted.contains(**path))
        {
            notes.add(format!(
                "--map {path:?}: no exported namespace has this path"
            ));
        }
        Ok(())
    }
}

/// Whether `path` is plainly a partition.
pub(super) fn is_partition(path: &str) -> bool {
    let name = path.trim_end_matches(|c: char| c.is_ascii_digit());
    let drive = name
        .strip_suffix("-part")
        .or(name.strip_suffix('p').filter(|_| name.contains("nvme")));
    let is_lettered = name.starts_with("/dev/sd") || name.starts_with("/dev/vd");
    name != path && (drive.is_some() || is_lettered)
}

/// Whether `path` is plainly a whole drive, and not a partition, a volume or a file.
pub(super) fn is_whole_drive(path: &str) -> bool {
    if let Some(id) = path.strip_prefix("/dev/disk/by-id/") {
        return !(id.contains("-part")
            || ["dm-", "md-", "lvm-"]
                .iter()
                .any(|kind| id.starts_with(kind)));
    }
    if let Some(numbers) = path.strip_prefix("/dev/nvme") {
        return numbers.chars().all(|c| c.is_ascii_digit() || c == 'n');
    }
    let letters = path
        .strip_prefix("/dev/sd")
        .or(path.strip_prefix("/dev/vd"));
    letters.is_some_and(|letters| letters.chars().all(|c| c.is_ascii_lowercase()))
}
