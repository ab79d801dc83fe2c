//! Builds the large, mostly zero structures that Identify and the logs return.

use alloc::vec;
use alloc::vec::Vec;

/// A zeroed structure whose fields are set by their offset in the specification.
pub(super) struct Record(Vec<u8>);

impl Record {
    pub fn new(size: usize) -> Self {
        Self(vec![0; size])
    }

    pub fn bytes(&mut self, offset: usize, bytes: &[u8]) -> &mut Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub fn u8(&mut self, offset: usize, value: u8) -> &mut Self {
        self.bytes(offset, &[value])
    }

    pub fn u16(&mut self, offset: usize, value: u16) -> &mut Self {
        self.bytes(offset, &value.to_le_bytes())
    }

    pub fn u32(&mut self, offset: usize, value: u32) -> &mut Self {
        self.bytes(offset, &value.to_le_bytes())
    }

    pub fn u64(&mut self, offset: usize, value: u64) -> &mut Self {
        self.bytes(offset, &value.to_le_bytes())
    }

    /// Fills a field of `width` bytes with `text`, cut short or padded with spaces.
    pub fn text(&mut self, offset: usize, width: usize, text: &str) -> &mut Self {
        self.0[offset..][..width].fill(b' ');
        self.bytes(offset, &text.as_bytes()[..text.len().min(width)])
    }

    /// Fills a name field, which always ends with a zero byte.
    pub fn nqn(&mut self, offset: usize, nqn: &str) -> &mut Self {
        self.bytes(offset, &nqn.as_bytes()[..nqn.len().min(255)])
    }

    pub fn finish(&mut self) -> Vec<u8> {
        core::mem::take(&mut self.0)
    }
}
