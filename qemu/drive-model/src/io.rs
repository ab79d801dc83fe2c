//! I/O commands, and the blocks behind a volatile write cache.

use std::collections::BTreeMap;
use std::iter;

use erdma::PAGE_SIZE;

use crate::Namespace;
use crate::controller::{Command, Controller};

const FLUSH: u8 = 0x00;
const WRITE: u8 = 0x01;
const READ: u8 = 0x02;
const WRITE_ZEROES: u8 = 0x08;
const DATASET_MANAGEMENT: u8 = 0x09;
const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const DEALLOCATE: u32 = 1 << 2;
const WRITE_PROTECTED: u16 = 0x4020;
const PAGE: u64 = PAGE_SIZE as u64;

/// A namespace id and a block number.
type Address = (u32, u64);

/// Blocks by address. One that is absent or empty reads as zeroes.
#[derive(Default)]
pub(crate) struct Store {
    cached: BTreeMap<Address, Vec<u8>>,
    durable: BTreeMap<Address, Vec<u8>>,
}

impl Store {
    fn read(&self, address: Address, block: &mut [u8]) {
        let stored = self.cached.get(&address).or(self.durable.get(&address));
        if let Some(stored) = stored {
            block[..stored.len()].copy_from_slice(stored);
        }
    }

    fn write(&mut self, address: Address, block: &[u8], forced: bool) {
        self.cached.remove(&address);
        let layer = match forced {
            true => &mut self.durable,
            false => &mut self.cached,
        };
        layer.insert(address, block.to_vec());
    }

    pub(crate) fn flush_all(&mut self) {
        self.durable.append(&mut self.cached);
    }

    fn flush(&mut self, id: u32) {
        let blocks = self
            .cached
            .extract_if((id, 0)..=(id, u64::MAX), |_, _| true);
        self.durable.extend(blocks);
    }
}

impl Controller {
    /// Forgets every write that is not durable, as a power cut would.
    pub fn lose_cache(&mut self) {
        self.store.cached.clear();
    }

    /// Returns the status.
    pub(crate) fn execute_io(&mut self, command: &Command) -> u16 {
        let mut namespaces = self.spec.namespaces.iter();
        let found = namespaces.find(|namespace| namespace.id == command.dword(1));
        let namespace = *found.expect("a command names an inactive namespace");
        let forced = command.dword(12) & FORCE_UNIT_ACCESS != 0 && !self.spec.ignores_fua;
        let count = u64::from(command.dword(12) as u16) + 1;
        let addresses = || addresses(namespace, command.qword(10), count);
        let block_size = 1 << namespace.block_shift;
        match command.opcode() {
            FLUSH => self.store.flush(namespace.id),
            READ => {
                let mut data = vec![0; count as usize * block_size];
                for (address, block) in addresses().zip(data.chunks_mut(block_size)) {
                    self.store.read(address, block);
                }
                self.transfer(command, &mut data, true);
            }
            _ if namespace.read_only => return WRITE_PROTECTED,
            WRITE => {
                let mut data = vec![0; count as usize * block_size];
                self.transfer(command, &mut data, false);
                for (address, block) in addresses().zip(data.chunks(block_size)) {
                    self.store.write(address, block, forced);
                }
            }
            WRITE_ZEROES if self.spec.optional_commands => {
                addresses().for_each(|address| self.store.write(address, &[], forced));
            }
            DATASET_MANAGEMENT if self.spec.optional_commands => self.discard(namespace, command),
            opcode => panic!("I/O command {opcode:#x}"),
        }
        0
    }

    fn discard(&mut self, namespace: Namespace, command: &Command) {
        assert_eq!(command.dword(11), DEALLOCATE);
        let mut ranges = vec![0; (usize::from(command.dword(10) as u8) + 1) * 16];
        self.transfer(command, &mut ranges, false);
        for range in ranges
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u128::from_le_bytes)
        {
            let (start, count) = ((range >> 64) as u64, range as u64 >> 32);
            for address in addresses(namespace, start, count) {
                self.store.write(address, &[], false);
            }
        }
    }

    /// Moves `data` to or from the pages that the command's PRP entries name.
    pub(crate) fn transfer(&self, command: &Command, data: &mut [u8], to_host: bool) {
        let limit = self.spec.max_transfer;
        assert!(limit == 0 || data.len() <= PAGE_SIZE << limit, "above MDTS");
        let (first, second) = (command.qword(6), command.qword(8));
        assert!(first.is_multiple_of(4), "data is not dword-aligned");
        let (head, rest) = data.split_at_mut(data.len().min((PAGE - first % PAGE) as usize));
        let pages = match rest.len().div_ceil(PAGE_SIZE) as u64 {
            0 => Vec::new(),
            1 => vec![second],
            count => {
                assert!(second.is_multiple_of(8), "a list is not qword-aligned");
                assert!(second % PAGE + count * 8 <= PAGE, "a list leaves its page");
                let entry = |index| self.memory.read_u64(second + index * 8);
                (0..count).map(entry).collect()
            }
        };
        assert!(pages.iter().all(|page| page % PAGE == 0), "a PRP offset");
        let later = pages.into_iter().zip(rest.chunks_mut(PAGE_SIZE));
        for (bus, part) in iter::once((first, head)).chain(later) {
            match to_host {
                true => self.memory.write(bus, part),
                false => self.memory.read(bus, part),
            }
        }
    }
}

fn addresses(namespace: Namespace, start: u64, count: u64) -> impl Iterator<Item = Address> {
    assert!(start + count <= namespace.blocks, "beyond the namespace");
    (start..start + count).map(move |block| (namespace.id, block))
}
