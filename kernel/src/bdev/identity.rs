//! The UUID of a namespace whose configuration pins none.
//!
//! Hosts record these, so how a drive's is derived must never change.

use alloc::format;

use uuid::Uuid;

/// The name space of Pollux's name-based (version 5) UUIDs.
const POLLUX: Uuid = Uuid::from_u128(0x7c1e_52b4_0d6a_4f39_9b57_3e8a_c2f0_61d5);

/// The same on every boot, in every slot and in every appliance.
pub(super) fn of_disk(serial: &str, disk: u32) -> [u8; 16] {
    named(&format!("drive/{disk}/{serial}"))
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
