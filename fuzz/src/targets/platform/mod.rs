//! What the machine, its drives and its cards say. The first byte picks the parser, which holds its own
//! invariants.

mod nvme_drive;

use drivers::{intel, nvme, virtio};

const PARSERS: [fn(&[u8]); 8] = [
    boot::fuzz::aml,
    boot::fuzz::memory_map,
    boot::fuzz::pci_capabilities,
    boot::fuzz::virtio_ring,
    |bytes| _ = virtio::fuzz_configuration(bytes),
    nvme::fuzz_identify,
    nvme_drive::run,
    intel::fuzz_receive,
];

pub fn run(bytes: &[u8]) -> Option<bool> {
    let (&parser, rest) = bytes.split_first()?;
    PARSERS[usize::from(parser) % PARSERS.len()](rest);
    None
}

pub fn seeds() -> Vec<Vec<u8>> {
    let area = |start: u64, size: u64, usable| {
        [&start.to_le_bytes()[..], &size.to_le_bytes(), &[usable]].concat()
    };
    let mut function = [0; 256];
    (function[6], function[0x34]) = (0x10, 0x40);
    function[0x40..0x46].copy_from_slice(&[0x09, 0x44, 0, 0, 0x11, 0]);
    let mut virtio_drive = [0; 56];
    virtio_drive[..6].copy_from_slice(&[0x66, 0x72, 0, 1, 0, 8]);
    virtio_drive[4 + 21] = 0x10;
    assert!(virtio::fuzz_configuration(&virtio_drive));
    let mut identify = [0; 528];
    (identify[96], identify[129], identify[258], identify[520]) = (1, 8, 9, 0x0c);
    let mut arrival = [0; 66];
    arrival[..6].copy_from_slice(&[3, 0, 0, 0, 60, 0]);
    arrival[18..30].copy_from_slice(&[8, 0, 0x45, 0, 0, 46, 0, 0, 0, 0, 64, 6]);
    (arrival[41], arrival[43], arrival[52]) = (1, 1, 0x50);
    vec![
        b"\x00\x08_S5_\x12\x08\x04\x0a\x05\x0a\x05\x00\x00".to_vec(),
        [vec![1], area(0, 1 << 30, 1), area(0xa_0000, 0x6_0000, 0)].concat(),
        [&[2], &function[..]].concat(),
        vec![3, 0, 0, 2, 4, 0, 0, 5, 0, 1, 7, 0, 0],
        [&[4], &virtio_drive[..]].concat(),
        [&[5], &identify[..]].concat(),
        [&[6], nvme_drive::SEED].concat(),
        [&[7], &arrival[..]].concat(),
    ]
}
