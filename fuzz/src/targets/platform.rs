//! What the machine tells `boot`. The first byte picks the parser, which holds its own invariants.

const PARSERS: [fn(&[u8]); 4] = [
    boot::fuzz::aml,
    boot::fuzz::memory_map,
    boot::fuzz::pci_capabilities,
    boot::fuzz::virtio_ring,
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
    vec![
        b"\x00\x08_S5_\x12\x08\x04\x0a\x05\x0a\x05\x00\x00".to_vec(),
        [vec![1], area(0, 1 << 30, 1), area(0xa_0000, 0x6_0000, 0)].concat(),
        [&[2], &function[..]].concat(),
        vec![3, 0, 0, 2, 4, 0, 0, 5, 0, 1, 7, 0, 0],
    ]
}
