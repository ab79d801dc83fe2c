//! LVM2 volume groups, and the drives on which to look for each.

use alloc::collections::BTreeSet;
use alloc::{string::String, vec::Vec};

use crate::backing::servable_serial;
use crate::schema::table;
use crate::table::Key;
use crate::value::{Unique, Value};
use crate::{Error, State};

const MAX_GROUPS: usize = 64;
/// In one group.
const MAX_DRIVES: usize = 64;
const MAX_NAME: usize = 127;

table! {
    /// A `[[volume_group]]` table.
    pub struct VolumeGroup in "[[volume_group]]", read(key, taken: &mut Taken<'a>) {
        /// Its name in LVM: unique in the file.
        name: String = taken.name(key.required("\"vg0\"")?)?,
        /// The serial numbers of its drives: at least one, and none of another group.
        drives: BTreeSet<String> = taken.drives(key.required("[\"SERIAL\"]")?)?,
    }
}

pub(crate) fn read(key: Key<'_>, state: Option<&State>) -> Result<Vec<VolumeGroup>, Error> {
    let mut taken = Taken {
        state,
        ..Taken::default()
    };
    let tables = key.tables(&VolumeGroup::SCHEMA, MAX_GROUPS)?.into_iter();
    tables.map(|it| VolumeGroup::read(it, &mut taken)).collect()
}

/// Whether LVM could have given a group or a volume this name.
pub fn is_lvm_name(name: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "+_.-".contains(it);
    (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_allowed)
}

/// Remembers what no two groups may share.
#[derive(Default)]
pub(crate) struct Taken<'a> {
    names: Unique<'a, &'a str>,
    drives: Unique<'a, String>,
    state: Option<&'a State>,
}

impl<'a> Taken<'a> {
    fn name(&mut self, value: Value<'a>) -> Result<String, Error> {
        let cure = "write up to 127 letters, digits and characters of `+_.-`, such as \"vg0\"";
        let name = value.parsed(cure, |name| is_lvm_name(name).then_some(name))?;
        self.names.insert(name, value.place, "volume group")?;
        Ok(name.into())
    }

    fn drives(&mut self, value: Value<'a>) -> Result<BTreeSet<String>, Error> {
        let cure = "list 1 to 64 serial numbers, such as [\"S4EWNX0R123456\"]";
        let items = value.list(cure)?;
        if !(1..=MAX_DRIVES).contains(&items.len()) {
            return Err(value.invalid(cure));
        }
        let read = |item: Value<'a>| {
            let serial = servable_serial(item, self.state)?;
            self.drives.insert(serial.clone(), item.place, "drive")?;
            Ok(serial)
        };
        items.into_iter().map(read).collect()
    }
}
