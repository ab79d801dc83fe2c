//! Rings of one page, from the driver's side.

use erdma::abi::limits::WQEBB_SIZE;
use erdma_model::Function;
use zerocopy::FromBytes;

use super::{Buffer, DEPTH};

/// A one-page ring, its doorbell record, and the driver's index into it.
#[derive(Clone)]
pub struct Ring {
    pub page: Buffer,
    pub record: Buffer,
    pub index: u16,
}

impl Ring {
    pub fn new(function: &Function) -> Self {
        Self {
            page: Buffer::new(function, 1),
            record: Buffer::new(function, 1),
            index: 0,
        }
    }

    /// Writes 32-byte blocks at the index, and moves it on.
    pub fn append(&mut self, bytes: &[u8]) {
        for block in bytes.chunks(WQEBB_SIZE) {
            self.page
                .put(usize::from(self.index % DEPTH) * WQEBB_SIZE, block);
            self.index = self.index.wrapping_add(1);
        }
    }

    /// Takes the next entry, if the owner bit in byte `owner_byte` says that it is new.
    fn take<T: FromBytes>(&mut self, owner_byte: usize) -> Option<T> {
        let offset = usize::from(self.index % DEPTH) * size_of::<T>();
        let owner = self.page.get::<u8>(offset + owner_byte) >= 0x80;
        (owner == (self.index & DEPTH == 0)).then(|| {
            self.index = self.index.wrapping_add(1);
            self.page.get(offset)
        })
    }

    pub fn take_completion<T: FromBytes>(&mut self) -> Option<T> {
        self.take(0)
    }

    pub fn take_event<T: FromBytes>(&mut self) -> Option<T> {
        self.take(3)
    }
}
