use std::ops::Range;

use labels::Fault;
use labels::gpt::{self, Table};
use labels::testing::{Image, LINUX_DATA, finish};
use uuid::Uuid;

use crate::{MIB, assert_says};

fn disk(shift: u8, partitions: &[(u128, Range<u64>)]) -> Image {
    let mut disk = Image::new(0, 64 * MIB, shift);
    let entry = |(id, blocks): &(u128, Range<u64>)| match blocks.end {
        0 => (Uuid::nil(), Uuid::nil(), 0..1),
        _ => (LINUX_DATA, Uuid::from_u128(*id), blocks.clone()),
    };
    disk.write_gpt(&Vec::from_iter(partitions.iter().map(entry)));
    disk
}

fn read(disk: &Image) -> Result<Table, Fault> {
    finish(gpt::read(disk))
}

#[test]
fn partitions_keep_their_numbers_in_any_block_size_and_on_a_disk_that_has_grown() {
    for (shift, growth) in [(9, 0), (12, 0), (9, 1000)] {
        let mut disk = disk(shift, &[(7, 300..400), (0, 0..0), (8, 100..300)]);
        disk.blocks += growth;
        let table = read(&disk).unwrap();
        let found = table.partitions.into_iter();
        let found = Vec::from_iter(found.map(|it| (it.number, it.uuid.as_u128(), it.blocks)));
        assert_eq!(found, [(3, 8, 100..300), (1, 7, 300..400)]);
        assert_eq!(table.warning, None);
    }
}

#[test]
fn every_changed_byte_of_either_table_is_noticed() {
    let whole = disk(9, &[(7, 100..200)]);
    let backup = 64 * MIB - 512;
    for (start, length, is_backup) in [
        (512, 92, false),
        (1024, 256, false),
        (backup, 92, true),
        (backup - 16384, 256, true),
    ] {
        for offset in start..start + length {
            let mut disk = whole.clone();
            *disk.byte(offset) ^= 0x10;
            match is_backup {
                true => assert_says(read(&disk).unwrap().warning, "the backup GPT of disk 0"),
                false => assert_says(read(&disk).err(), "the primary GPT of disk 0"),
            }
        }
    }
}

#[test]
fn a_table_with_good_checksums_can_still_be_refused() {
    let last_usable = 64 * 2048 - 34;
    assert!(read(&disk(9, &[(1, 34..last_usable + 1)])).is_ok());
    for (second, words) in [
        ((2, 199..300), "partitions 1 and 2 overlap"),
        ((2, 120..130), "partitions 1 and 2 overlap"),
        ((2, 33..50), "partition 2 lies outside"),
        ((2, 300..last_usable + 2), "partition 2 lies outside"),
        ((2, 300..u64::MAX), "partition 2 lies outside"),
        ((2, 300..300), "partition 2 lies outside"),
        ((1, 300..400), "partition 2 has the UUID of 1"),
        ((0, 300..400), "partition 2 has no UUID"),
    ] {
        assert_says(read(&disk(9, &[(1, 100..200), second])).err(), words);
    }

    let (mut torn, mut newer) = (disk(9, &[(1, 100..200)]), disk(9, &[(1, 100..300)]));
    torn.written.append(&mut newer.written.split_off(&1000));
    assert_says(read(&torn).err(), "differ");
    torn.blocks /= 2;
    assert_says(read(&torn).err(), "is for a larger drive");
    torn.written.remove(&0);
    assert_says(read(&torn).err(), "has no GPT");
}
