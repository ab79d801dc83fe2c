//! A disk's two partition tables. No partition may have a block of another, or of a table.

use labels::gpt;
use labels::testing::{Image, LINUX_DATA, finish};

use crate::input::{Input, chunk};

const BLOCKS: u64 = 4096;
const HEADER_SIZE: usize = 92;
const SEALED: u8 = 1;
const LARGE_BLOCKS: u8 = 2;

fn whole_disk(flags: u8) -> Image {
    let shift = if flags & LARGE_BLOCKS == 0 { 9 } else { 12 };
    let mut disk = Image::new(0, BLOCKS << shift, shift);
    disk.write_gpt(&[
        (LINUX_DATA, LINUX_DATA, 100..200),
        (gpt::LINUX_LVM, gpt::LINUX_LVM, 200..4000),
    ]);
    disk
}

pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (flags, headers) = (
        input.byte(),
        [(); 2].map(|()| input.value::<[u8; HEADER_SIZE]>()),
    );
    let mut entries = input.chunk().to_vec();
    entries.resize(128 * 128, 0);
    let mut disk = whole_disk(flags);
    let shift = disk.block_shift;
    let table_blocks = entries.len() as u64 >> shift;
    let places = [(1, 2), (BLOCKS - 1, BLOCKS - 1 - table_blocks)];
    for (mut header, (own, table)) in headers.into_iter().zip(places) {
        // No fuzzer finds a checksum by itself.
        if flags & SEALED != 0 {
            let count = u32::from_le_bytes(*header[80..].first_chunk().expect("it is longer"));
            let listed = &entries[..128 * count.min(128) as usize];
            header[88..].copy_from_slice(&crc32fast::hash(listed).to_le_bytes());
            header[16..20].fill(0);
            let crc = crc32fast::hash(&header);
            header[16..20].copy_from_slice(&crc.to_le_bytes());
        }
        disk.write(own << shift, &header);
        disk.write(table << shift, &entries);
    }
    let Ok(table) = finish(gpt::read(&disk)) else {
        return false;
    };
    let mut free = 3;
    for partition in table.partitions {
        let blocks = partition.blocks.clone();
        assert!(free <= blocks.start && blocks.start < blocks.end && blocks.end < BLOCKS - 1);
        assert!(partition.map(()).runs().eq([((), blocks.clone())]));
        free = blocks.end;
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |flags| {
        let blocks = whole_disk(flags).written;
        let [primary, backup] = [1, BLOCKS - 1].map(|it| &blocks[&it][..HEADER_SIZE]);
        [&[flags], primary, backup, &chunk(&blocks[&2][..256])].concat()
    };
    [0, SEALED, SEALED | LARGE_BLOCKS].map(seed).into()
}
