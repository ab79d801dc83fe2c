//! What holds a namespace's blocks.

use alloc::{format, string::String};
use core::fmt::{self, Display, Formatter};
use core::ops::RangeInclusive;

use uuid::Uuid;

use crate::print::{Print, Visitor};
use crate::subsystems::NAMESPACE_IDS;
use crate::table::Key;
use crate::value::{Unique, Value};
use crate::volume_groups::is_lvm_name;
use crate::{Error, State, VolumeGroup};

const DEFAULT_BLOCK_SIZE: u32 = 512;
const PARTITION_NUMBERS: RangeInclusive<u32> = 1..=1024;

/// What holds a namespace's blocks. It prints as its name in a message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backing {
    /// A local drive.
    Drive {
        /// Its serial number, without padding.
        serial: String,
        /// Which namespace of an NVMe drive. `None` is namespace 1.
        namespace: Option<u32>,
    },
    /// A GPT partition of a local drive.
    Partition {
        /// The drive's serial number, without padding.
        serial: String,
        /// Which namespace of an NVMe drive has the table. `None` is namespace 1.
        namespace: Option<u32>,
        /// Which partition.
        partition: Partition,
    },
    /// An LVM2 logical volume.
    Volume {
        /// The name of a [`VolumeGroup`] of the file.
        group: String,
        /// The volume's name in that group.
        name: String,
    },
    /// The appliance's memory.
    Ram {
        /// In bytes: a whole number of blocks, at least one.
        size: u64,
        /// 512 or 4096.
        block_size: u32,
    },
}

/// How a file names a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Partition {
    /// By its place in the table, from 1.
    Number(u32),
    /// By its own UUID, which Linux calls PARTUUID.
    Uuid([u8; 16]),
}

impl Backing {
    /// The drive that it names: the serial number, and which of its namespaces.
    pub fn disk(&self) -> Option<(&str, u32)> {
        match self {
            Self::Drive { serial, namespace }
            | Self::Partition {
                serial, namespace, ..
            } => Some((serial, namespace.unwrap_or(1))),
            Self::Volume { .. } | Self::Ram { .. } => None,
        }
    }

    /// Its bytes, if it is in RAM.
    pub fn ram_size(&self) -> Option<u64> {
        match self {
            &Self::Ram { size, .. } => Some(size),
            _ => None,
        }
    }
}

impl Display for Backing {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drive { serial, .. } => write!(f, "drive {serial:?}"),
            Self::Partition {
                serial, partition, ..
            } => write!(f, "partition {partition} of drive {serial:?}"),
            Self::Volume { group, name } => write!(f, "volume \"{group}/{name}\""),
            Self::Ram { .. } => f.write_str("RAM"),
        }
    }
}

impl Display for Partition {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Number(number) => number.fmt(f),
            Self::Uuid(uuid) => Uuid::from_bytes(uuid).fmt(f),
        }
    }
}

impl Print for Backing {
    fn print(&self, _: &'static str, visit: Visitor<'_>) -> fmt::Result {
        match self {
            Self::Drive { serial, namespace } => {
                serial.print("drive", visit)?;
                namespace.print("drive_namespace", visit)
            }
            Self::Partition {
                serial,
                namespace,
                partition,
            } => {
                serial.print("drive", visit)?;
                namespace.print("drive_namespace", visit)?;
                match partition {
                    Partition::Number(number) => number.print("partition", visit),
                    Partition::Uuid(uuid) => uuid.print("partition", visit),
                }
            }
            Self::Volume { group, name } => format!("{group}/{name}").print("volume", visit),
            Self::Ram { size, block_size } => {
                size.print("ram", visit)?;
                block_size.print("block_size", visit)
            }
        }
    }
}

/// Reads the backings of a file, and sees that no two have the same blocks, as far as a file tells.
pub(crate) struct Backings<'a> {
    state: Option<&'a State>,
    groups: &'a [VolumeGroup],
    /// Each disk that is named, with the partition unless it is whole.
    disks: Unique<'a, (String, u32, Option<Partition>)>,
    volumes: Unique<'a, &'a str>,
}

impl<'a> Backings<'a> {
    pub fn new(state: Option<&'a State>, groups: &'a [VolumeGroup]) -> Self {
        Self {
            state,
            groups,
            disks: Unique::default(),
            volumes: Unique::default(),
        }
    }

    pub fn read(&mut self, drive: Key<'a>) -> Result<Backing, Error> {
        let [namespace, partition, volume, ram, block_size] = [
            "drive_namespace",
            "partition",
            "volume",
            "ram",
            "block_size",
        ]
        .map(|name| drive.sibling(name));
        let both = |first: Key<'_>, second: Key<'_>| {
            let (one, other) = (first.name, second.name);
            let cause = format!("this namespace has both `{one}` and `{other}`");
            Err(second.place().error(cause, "remove one of the two"))
        };
        match (drive.get(), volume.get(), ram.get()) {
            (Some(serial), None, None) => {
                refuse([block_size], "a drive keeps its own block size")?;
                self.drive(serial, namespace, partition)
            }
            (None, Some(path), None) => {
                let others = [namespace, partition, block_size];
                refuse(others, "this namespace is on a volume")?;
                self.volume(path)
            }
            (None, None, Some(size)) => {
                refuse([namespace, partition], "this namespace is in RAM")?;
                read_ram(size, block_size)
            }
            (Some(_), Some(_), _) => both(drive, volume),
            (Some(_), None, Some(_)) => both(drive, ram),
            (None, Some(_), Some(_)) => both(volume, ram),
            (None, None, None) => Err(drive.place().error(
                "this namespace has neither `drive` nor `ram` nor `volume`",
                "add drive = \"SERIAL\", ram = \"256MiB\" or volume = \"GROUP/NAME\"",
            )),
        }
    }

    fn drive(
        &mut self,
        value: Value<'a>,
        namespace: Key<'a>,
        partition: Key<'a>,
    ) -> Result<Backing, Error> {
        let serial = servable_serial(value, self.state)?;
        let namespace = namespace.optional(|id| id.number(NAMESPACE_IDS))?;
        let (id, place) = (namespace.unwrap_or(1), partition.place());
        let mut groups = self.groups.iter().filter(|_| id == 1);
        if let Some(group) = groups.find(|it| it.drives.contains(&serial)) {
            return Err(value.place.error(
                format!("this drive is also in the volume group {:?}", group.name),
                "export the group's volumes, or take the drive out of its `drives`",
            ));
        }
        let partition = partition.optional(read_partition)?;
        let key = |partition| (serial.clone(), id, partition);
        let overlapping = match partition {
            Some(_) => key(None)..=key(None),
            None => key(Some(Partition::Number(0)))..=key(Some(Partition::Uuid([0xff; 16]))),
        };
        if let Some(other) = self.disks.first_in(overlapping) {
            let line = other.line();
            return Err(value.place.error(
                format!("this overlaps line {line}, as one is the whole drive and one a partition"),
                "export either the whole drive or its partitions",
            ));
        }
        Ok(match partition {
            Some(partition) => {
                (self.disks).insert(key(Some(partition)), place, "partition")?;
                Backing::Partition {
                    serial,
                    namespace,
                    partition,
                }
            }
            None => {
                self.disks.insert(key(None), value.place, "drive")?;
                Backing::Drive { serial, namespace }
            }
        })
    }

    fn volume(&mut self, value: Value<'a>) -> Result<Backing, Error> {
        let cure = "write the names of the group and the volume, such as \"vg0/db\"; \
                    each has up to 127 letters, digits and characters of `+_.-`";
        let (path, (group, name)) = value.parsed(cure, |path| {
            let names = path.split_once('/')?;
            (is_lvm_name(names.0) && is_lvm_name(names.1)).then_some((path, names))
        })?;
        if !self.groups.iter().any(|it| it.name == group) {
            return Err(value.place.error(
                format!("the file has no volume group {group:?}"),
                format!("add a [[volume_group]] with name = {group:?} and drives = [\"SERIAL\"]"),
            ));
        }
        self.volumes.insert(path, value.place, "volume")?;
        Ok(Backing::Volume {
            group: group.into(),
            name: name.into(),
        })
    }
}

/// Reads the serial number of a drive whose blocks hosts may get.
pub(crate) fn servable_serial(value: Value<'_>, state: Option<&State>) -> Result<String, Error> {
    let serial = value.drive_serial()?;
    if state.is_some_and(|it| it.drive == serial) {
        return Err(value.place.error(
            "this drive is also the one in [state], which holds secrets and is never served",
            "give [state] a drive of its own",
        ));
    }
    Ok(serial)
}

fn read_partition(value: Value<'_>) -> Result<Partition, Error> {
    let by_number = |_| value.number(PARTITION_NUMBERS).map(Partition::Number);
    let read = value.identifier().map(Partition::Uuid).or_else(by_number);
    read.map_err(|_| {
        value.invalid(
            "write its number, from 1 to 1024, or the UUID that `lsblk -o +PARTUUID` shows",
        )
    })
}

fn read_ram(size: Value<'_>, block_size: Key<'_>) -> Result<Backing, Error> {
    let block_size = block_size.or(DEFAULT_BLOCK_SIZE, |value| match value.size() {
        Ok(bytes @ (512 | 4096)) => Ok(bytes as u32),
        _ => Err(value.invalid("write 512 or 4096")),
    })?;
    let size = size.size_in_steps(block_size.into(), block_size.into())?;
    Ok(Backing::Ram { size, block_size })
}

fn refuse<const N: usize>(keys: [Key<'_>; N], reason: &str) -> Result<(), Error> {
    keys.into_iter().try_for_each(|key| {
        key.or((), |value| {
            let cause = format!("`{}` does not apply, because {reason}", key.name);
            Err(value.place.error(cause, "remove it"))
        })
    })
}
