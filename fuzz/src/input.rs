//! Reads a fuzzer's bytes as a script. Past the end, every value is zero.

use zerocopy::{FromBytes, IntoBytes};

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// The byte that picks the next step, while there is one.
    pub fn step(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn value<T: FromBytes + IntoBytes>(&mut self) -> T {
        let mut value = T::new_zeroed();
        let bytes = self.take(size_of::<T>());
        value.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        value
    }

    pub fn byte(&mut self) -> u8 {
        self.value()
    }

    /// Bytes that [`chunk`] wrote.
    pub fn chunk(&mut self) -> &'a [u8] {
        let length: u16 = self.value();
        self.take(length.into())
    }

    fn take(&mut self, most: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(most.min(self.0.len()));
        self.0 = rest;
        taken
    }
}

/// `bytes` behind their length, for a seed.
pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [(bytes.len() as u16).as_bytes(), bytes].concat()
}
