//! nvmet's namespaces.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use config::{Backing, Partition};
use toml::{Table, toml};

use crate::check;
use crate::drives::{Drives, Storage};
use crate::json::{Notes, Object};

/// An enabled namespace on a drive, a partition or a volume.
pub(crate) struct Namespace {
    /// How a message about it starts.
    name: String,
    path: String,
    ana_group: u32,
    pub has_reservations: bool,
    /// With all its keys, and what the appliance makes of them. `None` until a `--map` names the drive.
    mapped: Option<(Storage, config::Namespace)>,
    pub notes: Notes,
}

impl Namespace {
    pub fn ana_group(&self) -> u32 {
        self.ana_group
    }

    pub fn is_mapped(&self) -> bool {
        self.mapped.is_some()
    }
}

/// An error says why the namespace is left out.
pub(crate) fn read(mut entry: Object, drives: &Drives<'_>) -> Result<Namespace> {
    let id = entry.identify("namespace", "nsid")?;
    if !entry.flag("enable")? {
        return Err(entry.error("it is disabled"));
    }
    let ana_group = ana_group(&mut entry)?;
    let mut table = toml! {
        id = id
        ana_group = ana_group
    };
    let mut device = entry.object("device")?;
    let path = device.required("path")?;
    for key in ["uuid", "nguid"] {
        let is_set = |id: &String| id.contains(|c| c != '0' && c != '-');
        match device.text(key)?.filter(is_set) {
            Some(id) => table.extend([(key.to_owned(), id.into())]),
            None => device.note(format!(
                "{key}: there is none, but Pollux generates one, so hosts must connect afresh"
            )),
        }
    }
    device.finish();
    let mut reservations = entry.object("resv")?;
    let has_reservations = reservations.flag("enable")?;
    if has_reservations {
        reservations.note(
            "enable: the file holds no reservations, so hosts must take them again, \
             on an appliance with a boot disk or [state] drive to save them on",
        );
    }
    reservations.finish();

    let storage = drives.storage(&path).map_err(|error| entry.error(error))?;
    let mapped = storage.map(|mut storage| {
        storage.keys.extend(table);
        let checked = check::namespace(storage.keys.clone(), storage.group.clone());
        checked.map(|checked| (storage, checked))
    });
    Ok(Namespace {
        name: entry.about(""),
        path,
        ana_group,
        has_reservations,
        mapped: mapped.transpose().map_err(|error| entry.error(error))?,
        notes: entry.finish(),
    })
}

/// nvmetcli writes the group twice, and as 0 on a kernel without ANA.
fn ana_group(entry: &mut Object) -> Result<u32> {
    let mut ana = entry.object("ana")?;
    let given = [ana.number("grpid")?, entry.number("ana_grpid")?];
    ana.finish();
    match given.map(|id| id.filter(|&id| id != 0)) {
        [Some(one), Some(other)] if one != other => Err(entry.error(format!(
            "ana.grpid is {one}, but ana_grpid is {other}; make them agree"
        ))),
        [one, other] => Ok(one.or(other).unwrap_or(1)),
    }
}

/// What no two namespaces of the result may share.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Id(String, u32),
    Drive(String, u32),
    /// Several partitions may claim this, but none beside the whole drive.
    Partitioned(String, u32),
    Partition(String, u32, Partition),
    Volume(Backing),
    Uuid([u8; 16]),
    Nguid([u8; 16]),
}

/// The namespaces that the selected ports served.
#[derive(Default)]
pub(crate) struct Exports {
    claims: BTreeSet<Claim>,
    /// The paths of the `--map`s of those that are carried over.
    pub carried: BTreeSet<String>,
    /// The groups that those are on.
    pub volume_groups: Vec<Table>,
    /// The paths of those that lack a `--map`.
    pub unmapped: BTreeSet<String>,
}

impl Exports {
    /// Gives the table of `namespace`, in the subsystem `nqn`. An error says why it is left out.
    pub fn add(&mut self, nqn: &str, namespace: &Namespace) -> Result<Table> {
        let Namespace { name, path, .. } = namespace;
        let Some((storage, checked)) = &namespace.mapped else {
            self.unmapped.insert(path.clone());
            bail!("{name}its drive's serial number is not known; add --map {path}=SERIAL");
        };
        let mut claims = vec![("id", Claim::Id(nqn.into(), checked.id))];
        let (serial, id) = checked.backing.disk().unwrap_or_default();
        let [whole, parted] = [Claim::Drive, Claim::Partitioned].map(|it| it(serial.into(), id));
        let (mut rival, mut shared) = (None, None);
        claims.push(match &checked.backing {
            Backing::Drive { .. } => {
                rival = Some(parted);
                ("drive", whole)
            }
            &Backing::Partition { partition, .. } => {
                (rival, shared) = (Some(whole), Some(parted));
                ("partition", Claim::Partition(serial.into(), id, partition))
            }
            other => ("volume", Claim::Volume(other.clone())),
        });
        if rival.is_some_and(|it| self.claims.contains(&it)) {
            bail!("{name}it overlaps an earlier namespace, which Pollux does not allow");
        }
        claims.extend(checked.uuid.map(|id| ("UUID", Claim::Uuid(id))));
        // Without an NGUID, the UUID serves as one.
        let nguid = checked.nguid.or(checked.uuid);
        claims.extend(nguid.map(|id| ("NGUID", Claim::Nguid(id))));
        if let Some((what, _)) = claims.iter().find(|(_, it)| self.claims.contains(it)) {
            bail!("{name}an earlier namespace has the same {what}, which Pollux does not allow");
        }
        self.claims
            .extend(claims.into_iter().map(|(_, it)| it).chain(shared));
        if self.carried.insert(storage.map.clone()) {
            self.volume_groups.extend(storage.group.clone());
        }
        Ok(storage.keys.clone())
    }
}
