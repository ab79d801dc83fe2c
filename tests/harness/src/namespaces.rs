//! The subsystem that most tests use, with a namespace of every kind, and commands for them.

use super::Request;

pub const SUBSYSTEM: &str = "nqn.2026-12.example.pollux:test";

pub const STANDARD: &str = r#"
[[subsystem]]
nqn = "nqn.2026-12.example.pollux:test"
allow_any_host = true
serial = "SERIAL-1"
model = "Test shelf"
namespace = [
    { id = 1, ram = "4MiB" },
    { id = 2, ram = "4MiB", block_size = 4096 },
    { id = 3, drive = "FULL", drive_namespace = 1 },
    { id = 4, drive = "FULL", drive_namespace = 2, write_back = true },
    { id = 5, drive = "BASIC", drive_namespace = 1 },
    { id = 6, drive = "BASIC", drive_namespace = 2, write_back = true },
    { id = 9, drive = "FULL", drive_namespace = 3, read_only = true },
]
"#;

/// Every simulated disk holds 4 TiB, so block numbers pass 32 bits.
pub const DISK_BYTES: u64 = 4 << 40;

pub const RAM: Namespace = Namespace::new(1, 512, 4 << 20);
pub const RAM_4K: Namespace = Namespace::new(2, 4096, 4 << 20);
pub const FULL: Namespace = Namespace::new(3, 4096, DISK_BYTES);
pub const FULL_CACHED: Namespace = Namespace::new(4, 4096, DISK_BYTES);
pub const BASIC: Namespace = Namespace::new(5, 512, DISK_BYTES);
pub const BASIC_CACHED: Namespace = Namespace::new(6, 512, DISK_BYTES);
pub const READ_ONLY: Namespace = Namespace::new(9, 4096, DISK_BYTES);
pub const WRITABLE: [Namespace; 6] = [RAM, RAM_4K, FULL, FULL_CACHED, BASIC, BASIC_CACHED];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub id: u32,
    pub block: usize,
    pub blocks: u64,
}

impl Namespace {
    pub const fn new(id: u32, block: usize, bytes: u64) -> Self {
        Self {
            id,
            block,
            blocks: bytes / block as u64,
        }
    }

    /// `blocks` blocks that only this `seed` gives.
    pub fn pattern(self, seed: u64, blocks: u32) -> Vec<u8> {
        super::pattern(seed, blocks as usize * self.block)
    }

    pub fn flush(self) -> Request {
        Request::new(0x00).namespace(self.id)
    }

    pub fn write(self, first: u64, data: &[u8]) -> Request {
        Request::write(self.id, first, data, self.block)
    }

    pub fn read(self, first: u64, blocks: u32) -> Request {
        Request::read(self.id, first, blocks, self.block)
    }

    pub fn compare(self, first: u64, data: &[u8]) -> Request {
        Request::on_blocks(0x05, self.id, first, (data.len() / self.block) as u32).send(data)
    }

    pub fn write_zeroes(self, first: u64, blocks: u32) -> Request {
        Request::on_blocks(0x08, self.id, first, blocks)
    }

    pub fn verify(self, first: u64, blocks: u32) -> Request {
        Request::on_blocks(0x0c, self.id, first, blocks)
    }

    /// Dataset Management. Like Linux, it sends a page however few the ranges.
    pub fn dataset(self, ranges: &[(u64, u32)]) -> Request {
        let mut data = [0; 4096];
        for (entry, (first, blocks)) in data.chunks_mut(16).zip(ranges) {
            entry[4..8].copy_from_slice(&blocks.to_le_bytes());
            entry[8..].copy_from_slice(&first.to_le_bytes());
        }
        Request::new(0x09)
            .namespace(self.id)
            .dword::<10>(ranges.len() as u32 - 1)
            .send(data)
    }

    pub fn deallocate(self, ranges: &[(u64, u32)]) -> Request {
        self.dataset(ranges).dword::<11>(1 << 2)
    }

    pub fn copy(self, sources: &[(u64, u32)], destination: u64) -> Request {
        let mut data = vec![0; 32 * sources.len()];
        for (entry, &(first, blocks)) in data.chunks_mut(32).zip(sources) {
            entry[8..16].copy_from_slice(&first.to_le_bytes());
            entry[16..18].copy_from_slice(&((blocks - 1) as u16).to_le_bytes());
        }
        Request::on_blocks(0x19, self.id, destination, sources.len() as u32).send(data)
    }

    /// The two halves of a fused Compare and Write.
    pub fn swap(self, first: u64, expected: &[u8], new: &[u8]) -> [Request; 2] {
        [
            self.compare(first, expected).flags(0x41),
            self.write(first, new).flags(0x42),
        ]
    }
}
