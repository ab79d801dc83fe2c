//! The driver's own record of each entry of a ring.

use super::try_defaults;
use crate::Result;
use alloc::boxed::Box;
use core::ops::{Index, IndexMut};

/// A power-of-two table. Like a ring's, its indexes run freely and are masked here.
pub(crate) struct Records<T> {
    records: Box<[T]>,
    mask: u32,
}

impl<T: Default> Records<T> {
    pub fn new(depth: usize) -> Result<Self> {
        assert!(depth.is_power_of_two());
        Ok(Self {
            records: try_defaults(depth)?,
            mask: (depth - 1) as u32,
        })
    }
}

impl<T> Index<u32> for Records<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        // SAFETY: the mask is less than the length.
        unsafe { self.records.get_unchecked((index & self.mask) as usize) }
    }
}

impl<T> IndexMut<u32> for Records<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        // SAFETY: the mask is less than the length.
        unsafe { self.records.get_unchecked_mut((index & self.mask) as usize) }
    }
}
