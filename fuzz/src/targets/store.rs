//! The two slots for reservations, as a boot finds them.

use kernel::store::reservations_in;

use crate::input::{Input, chunk};

/// The places that `docs/internals/store.md` gives.
const HEADER_SIZE: usize = 64;
const MARKED: u8 = 1 << 2;

/// A boot takes the entries of a whole record, or none from a store that is unused, or says that
/// they are lost.
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let flags = input.byte();
    let slots = [0, 1].map(|number| {
        let mut slot = input.chunk().to_vec();
        // No fuzzer finds a checksum by itself.
        if flags >> number & 1 == 1 && slot.len() >= HEADER_SIZE {
            let length = (slot.len() - HEADER_SIZE) as u64;
            slot[24..32].copy_from_slice(&length.to_le_bytes());
            let checksum = crc32fast::hash(&slot[12..]);
            slot[8..12].copy_from_slice(&checksum.to_le_bytes());
        }
        slot
    });
    let Some(found) = reservations_in([&slots[0], &slots[1]], flags & MARKED != 0) else {
        return false;
    };
    // Entries may be in any order, and come back by name.
    let sorted = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        bytes.sort_unstable();
        bytes
    };
    let mut texts = slots.iter().filter_map(|slot| text_of(slot));
    let is_unused = flags & MARKED == 0 && slots[1].iter().take(4096).all(|&byte| byte == 0);
    assert!(texts.any(|it| sorted(it) == sorted(&found)) || found.is_empty() && is_unused);
    let saved_again = nvmf::SavedReservations::parse(&found).expect("what is saved can be read");
    assert_eq!(saved_again.to_bytes(), found);
    !found.is_empty()
}

fn text_of(slot: &[u8]) -> Option<&[u8]> {
    let length = usize::from_le_bytes(*slot.get(24..)?.first_chunk()?);
    let record = slot.get(..length.checked_add(HEADER_SIZE)?)?;
    let is_whole = record[8..12] == crc32fast::hash(&record[12..]).to_le_bytes();
    is_whole.then_some(&record[HEADER_SIZE..])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let registrant = |key: u8| [&[key; 24][..], b"\x03db1"].concat();
    let entry = |name: &[u8], kind: u8, holder: u8| {
        [
            name,
            &[9, 0, 0, 0, kind, holder, 2],
            &registrant(1),
            &registrant(2),
        ]
        .concat()
    };
    let slot = |generation: u64, text: &[u8]| {
        let start = b"PolluxRS\0\0\0\0\x01\0\0\0";
        chunk(&[start, &generation.to_le_bytes()[..], &[0; 40], text].concat())
    };
    let held = entry(b"\x09drive/1/A", 1, 1);
    let both = [held.clone(), entry(b"\x09drive/2/A", 5, 0xff)].concat();
    let unreserved = entry(b"\x09drive/1/B", 0, 0xff);
    vec![
        [vec![0b11 | MARKED], slot(2, &both), slot(1, &held)].concat(),
        [vec![0b01], slot(1, &unreserved), chunk(&[])].concat(),
    ]
}
