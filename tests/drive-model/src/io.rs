//! I/O commands, and the blocks behind a volatile write cache.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;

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

/// What an I/O command does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are the specification's names")]
pub enum Operation {
    Flush,
    Write,
    Read,
    WriteZeroes,
    Deallocate,
}

/// An I/O command, from [`Controller::take`].
#[derive(Clone, Debug)]
pub struct Io {
    /// The queue that it came by.
    pub queue: u16,
    /// Its id on that queue.
    pub id: u16,
    /// What it does.
    pub operation: Operation,
    /// The namespace's id.
    pub namespace: u32,
    /// Empty for a flush.
    pub blocks: Range<u64>,
    /// Whether it has FUA, and the drive honours that.
    pub forced: bool,
    /// For a read or write, the bus address of its data, then that of each further page.
    pub data: Vec<u64>,
}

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

    /// Stores one block durably.
    pub fn preload(&mut self, namespace: u32, block: u64, bytes: &[u8]) {
        self.store.write((namespace, block), bytes, true);
    }

    fn namespace(&self, id: u32) -> Namespace {
        let found = self.spec.namespaces.iter().find(|it| it.id == id);
        *found.expect("a command names an inactive namespace")
    }

    pub(crate) fn decode(&self, queue: u16, command: &Command) -> Io {
        let namespace = self.namespace(command.dword(1));
        let extent = (command.qword(10), u64::from(command.dword(12) as u16) + 1);
        let has_more = self.spec.optional_commands;
        let (operation, (start, count)) = match command.opcode() {
            FLUSH => (Operation::Flush, (0, 0)),
            READ => (Operation::Read, extent),
            WRITE => (Operation::Write, extent),
            WRITE_ZEROES if has_more => (Operation::WriteZeroes, extent),
            DATASET_MANAGEMENT if has_more => (Operation::Deallocate, self.only_range(command)),
            opcode => panic!("I/O command {opcode:#x}"),
        };
        assert!(start + count <= namespace.blocks, "beyond the namespace");
        let bytes = (count as usize) << namespace.block_shift;
        Io {
            queue,
            id: command.id(),
            operation,
            namespace: namespace.id,
            blocks: start..start + count,
            forced: command.dword(12) & FORCE_UNIT_ACCESS != 0 && !self.spec.ignores_fua,
            data: match operation {
                Operation::Read | Operation::Write => self.pages(command, bytes),
                _ => Vec::new(),
            },
        }
    }

    /// Returns the status.
    pub(crate) fn execute_io(&mut self, queue: u16, command: &Command) -> u16 {
        let io = self.decode(queue, command);
        let namespace = self.namespace(io.namespace);
        let addresses = io.blocks.clone().map(|block| (namespace.id, block));
        let block_size = 1 << namespace.block_shift;
        let buffer = || vec![0; io.blocks.clone().count() * block_size];
        match io.operation {
            Operation::Flush => self.store.flush(namespace.id),
            Operation::Read => {
                let mut data = buffer();
                for (address, block) in addresses.zip(data.chunks_mut(block_size)) {
                    self.store.read(address, block);
                }
                self.transfer(command, &mut data, true);
            }
            _ if namespace.read_only => return WRITE_PROTECTED,
            Operation::Write => {
                let mut data = buffer();
                self.transfer(command, &mut data, false);
                for (address, block) in addresses.zip(data.chunks(block_size)) {
                    self.store.write(address, block, io.forced);
                }
            }
            Operation::WriteZeroes | Operation::Deallocate => {
                addresses.for_each(|address| self.store.write(address, &[], io.forced));
            }
        }
        0
    }

    /// The first block and the count of a deallocation.
    fn only_range(&self, command: &Command) -> (u64, u64) {
        assert_eq!(command.dword(11), DEALLOCATE);
        assert_eq!(command.dword(10), 0, "the model takes one range");
        let mut range = [0; 16];
        self.transfer(command, &mut range, false);
        let range = u128::from_le_bytes(range);
        ((range >> 64) as u64, range as u64 >> 32)
    }

    /// The command's PRP entries for `length` bytes.
    fn pages(&self, command: &Command, length: usize) -> Vec<u64> {
        let limit = self.spec.max_transfer;
        assert!(limit == 0 || length <= PAGE_SIZE << limit, "above MDTS");
        let (first, second) = (command.qword(6), command.qword(8));
        assert!(first.is_multiple_of(4), "data is not dword-aligned");
        let later = match (first % PAGE + length as u64).div_ceil(PAGE) - 1 {
            0 => Vec::new(),
            1 => vec![second],
            count => {
                assert!(second.is_multiple_of(8), "a list is not qword-aligned");
                assert!(second % PAGE + count * 8 <= PAGE, "a list leaves its page");
                let entry = |index| self.memory.read_u64(second + index * 8);
                (0..count).map(entry).collect()
            }
        };
        assert!(later.iter().all(|page| page % PAGE == 0), "a PRP offset");
        iter::once(first).chain(later).collect()
    }

    /// Moves `data` to or from the pages that the command's PRP entries name.
    pub(crate) fn transfer(&self, command: &Command, data: &mut [u8], to_host: bool) {
        let pages = self.pages(command, data.len());
        let (head, rest) = data.split_at_mut(data.len().min((PAGE - pages[0] % PAGE) as usize));
        let parts = iter::once(head).chain(rest.chunks_mut(PAGE_SIZE));
        for (bus, part) in pages.into_iter().zip(parts) {
            match to_host {
                true => self.memory.write(bus, part),
                false => self.memory.read(bus, part),
            }
        }
    }
}
