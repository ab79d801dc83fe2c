//! The UUID of a namespace whose configuration pins none, and the name of its storage.
//!
//! Hosts record the UUIDs, and reservations are saved under the names. So how they are derived must
//! never change, but for RAM.

use alloc::format;
use alloc::sync::Arc;

use labels::lvm;
use uuid::Uuid;

/// How the names of partitions and of volumes start.
pub(crate) const PARTITION: &str = "partition/";
pub(crate) const VOLUME: &str = "volume/";

/// The name space of Pollux's name-based (version 5) UUIDs.
const POLLUX: Uuid = Uuid::from_u128(0x7c1e_52b4_0d6a_4f39_9b57_3e8a_c2f0_61d5);

pub(crate) fn name_of_disk(serial: &str, disk: u32) -> Arc<str> {
    format!("drive/{disk}/{serial}").into()
}

/// The same on every boot, in every slot and in every appliance.
pub(super) fn of_disk(serial: &str, disk: u32) -> [u8; 16] {
    named(&name_of_disk(serial, disk))
}

/// A partition's UUID is its namespace's too.
pub(crate) fn name_of_partition(uuid: [u8; 16]) -> Arc<str> {
    format!("{PARTITION}{}", Uuid::from_bytes(uuid)).into()
}

/// The name and the UUID. LVM's own has another form, and too many bits.
pub(super) fn of_volume(id: lvm::Id) -> (Arc<str>, [u8; 16]) {
    let name = format!("{VOLUME}{id}");
    (name.as_str().into(), named(&name))
}

/// New on every boot, and for each `number` that a boot makes, since the data is.
pub(super) fn of_ram(boot_id: u128, number: u32) -> [u8; 16] {
    named(&format!("ram/{number}/{boot_id:032x}"))
}

fn named(name: &str) -> [u8; 16] {
    Uuid::new_v5(&POLLUX, name.as_bytes()).into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drive_keeps_the_uuid_that_earlier_releases_gave_it() {
        let uuid = Uuid::from_bytes(of_disk("S4EWNX0R123456", 1));
        assert_eq!(
            uuid,
            Uuid::parse_str("e7026fb9-c076-5698-9330-dbfcff48deac").unwrap()
        );
    }
}
