//! How work requests name bytes, here and at the peer.
#![allow(unsafe_code)]

use crate::abi::work;
use crate::device::DeviceId;
use crate::memory::resolve;
use crate::{Error, Result};
use core::marker::PhantomData;
use core::ops::RangeBounds;

/// A key under which addresses are bus addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaKey(pub(crate) u32);

/// A range of local bytes for a work request. It borrows its region, so its key is live.
///
/// ```compile_fail,E0505
/// # fn example(qp: &mut erdma::Qp<impl erdma::Machine>, region: erdma::Region) -> erdma::Result<()> {
/// let buffer = region.sge(..64)?;
/// drop(region);
/// qp.post_receive(buffer, 0)
/// # }
/// ```
///
/// A region may be dropped once the request is posted. The request may then fail, but it never
/// reaches freed memory. On a QP of another device, even a later one of the same adapter, the
/// request fails.
#[derive(Clone, Copy, Debug)]
pub struct Sge<'a> {
    pub(crate) raw: work::Sge,
    region: PhantomData<&'a ()>,
}

impl Sge<'_> {
    /// No bytes: enough for a receive that expects only an immediate.
    pub const EMPTY: Self = Self::new(0, 0, 0);

    #[inline]
    const fn new(address: u64, length: u32, stag: u32) -> Self {
        Self {
            raw: work::Sge {
                address,
                length,
                stag,
            },
            region: PhantomData,
        }
    }

    /// Names `length` bytes at a bus address. They cannot be the sink of a read.
    ///
    /// # Safety
    ///
    /// `key` is that of the QP that the SGE is posted on, or of a live [`DmaRegion`] of its device.
    /// The bytes stay allocated until each request with this SGE has completed, or its QP has been
    /// destroyed on the adapter. If the adapter is to write them, no reference covers them.
    ///
    /// [`DmaRegion`]: crate::DmaRegion
    #[inline]
    pub const unsafe fn from_bus(address: u64, length: u32, key: DmaKey) -> Self {
        Self::new(address, length, key.0)
    }

    /// The number of bytes.
    #[inline]
    pub const fn length(&self) -> u32 {
        self.raw.length
    }
}

/// A place in a peer's region, as the peer told it. The peer's adapter checks each access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address of the first byte.
    pub address: u64,
    /// The region's key.
    pub key: u32,
}

impl Remote {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const SIZE: usize = 12;

    /// The address and then the key, both big-endian, for a message or for private data.
    #[must_use]
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// Undoes [`to_bytes`](Self::to_bytes). Take the bytes from a longer slice with `first_chunk`.
    #[must_use]
    pub const fn from_bytes(bytes: [u8; Self::SIZE]) -> Self {
        let [address @ .., a, b, c, d] = bytes;
        Self {
            address: u64::from_be_bytes(address),
            key: u32::from_be_bytes([a, b, c, d]),
        }
    }

    /// The place `bytes` further on.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self {
            address: self.address.wrapping_add(bytes),
            key: self.key,
        }
    }
}

/// The addresses that a key covers.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub start: Remote,
    pub size: usize,
}

impl Window {
    #[inline]
    pub fn new(device: DeviceId, key: u32, first_page_offset: u64, size: usize) -> Self {
        let address = device.region_base() + first_page_offset;
        let start = Remote { address, key };
        Self { start, size }
    }

    #[inline]
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Result<Sge<'_>> {
        let range = resolve(range, self.size)?;
        let length = range.end - range.start;
        Error::check_limit("bytes in an SGE", length, u32::MAX as usize)?;
        let Remote { address, key } = self.start.offset(range.start as u64);
        Ok(Sge::new(address, length as u32, key))
    }
}
