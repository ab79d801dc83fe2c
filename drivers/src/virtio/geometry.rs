//! What a drive's features and configuration say about it.

use boot::virtio::Transport;
use dma::PAGE_SIZE;

use super::Error;
use crate::{BLOCK_SHIFTS, Geometry};

/// Whatever its block size, a drive counts in sectors of 512 bytes.
pub(super) const SECTOR_SHIFT: u8 = 9;
/// The descriptors of a request's header and status.
pub(super) const FRAMING_DESCRIPTORS: u16 = 2;
/// The most pages in a request, so that one does not take a whole queue.
const MAX_PAGES: u32 = 65;

bitflags::bitflags! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(super) struct Features: u64 {
        const SIZE_MAX = 1 << 1;
        const SEG_MAX = 1 << 2;
        const READ_ONLY = 1 << 5;
        const BLOCK_SIZE = 1 << 6;
        const FLUSH = 1 << 9;
        const TOPOLOGY = 1 << 10;
        const QUEUES = 1 << 12;
        const DISCARD = 1 << 13;
        const WRITE_ZEROES = 1 << 14;
    }
}

/// Offsets in the configuration.
const CAPACITY: usize = 0;
const SIZE_MAX: usize = 8;
const SEG_MAX: usize = 12;
const BLOCK_SIZE: usize = 20;
const TOPOLOGY: usize = 24;
const OPTIMAL_BLOCKS: usize = 28;
const QUEUES: usize = 34;
const MAX_DISCARD_SECTORS: usize = 36;
const MAX_ZERO_SECTORS: usize = 48;

/// The configuration, with defaults for the fields that the drive lacks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Limits {
    pub(super) queues: u16,
    /// The most bytes in one descriptor.
    pub(super) segment_bytes: u32,
    segments: u32,
    sectors: u64,
    pub(super) block_size: u32,
    /// The physical block's exponent, its offset, and the preferred number of blocks.
    topology: u32,
    optimal_blocks: u32,
    discard_sectors: u32,
    zero_sectors: u32,
    features: Features,
}

/// Where a drive's configuration is read.
trait Source {
    fn config<const N: usize>(&self, offset: usize) -> [u8; N];
}

impl Source for Transport {
    fn config<const N: usize>(&self, offset: usize) -> [u8; N] {
        Transport::config(self, offset)
    }
}

impl Source for &[u8] {
    fn config<const N: usize>(&self, offset: usize) -> [u8; N] {
        core::array::from_fn(|index| self.get(offset + index).copied().unwrap_or(0))
    }
}

impl Limits {
    pub(super) fn read(transport: &Transport) -> Self {
        Self::parse(transport.features(), transport)
    }

    /// Whether they are the `old` ones, but perhaps for a larger size.
    pub(super) fn continues(self, old: &Self) -> bool {
        let sectors = self.sectors.min(old.sectors);
        Self { sectors, ..self } == *old
    }

    /// `None` if the drive has left the bus, since it then reads as all ones.
    pub(super) fn blocks_now(&self, transport: &Transport) -> Option<u64> {
        let sectors = u64::from_le_bytes(transport.config(CAPACITY));
        Some(sectors.checked_mul(1 << SECTOR_SHIFT)? / u64::from(self.block_size))
    }

    fn parse(features: u64, transport: &impl Source) -> Self {
        let features = Features::from_bits_truncate(features);
        let field = |feature, offset| {
            let read = || u32::from_le_bytes(transport.config(offset));
            features.contains(feature).then(read)
        };
        // A limit of zero stands for none.
        let limit = |feature, offset| match field(feature, offset) {
            Some(0) => Some(u32::MAX),
            limit => limit,
        };
        let queues = || u16::from_le_bytes(transport.config(QUEUES));
        Self {
            queues: features
                .contains(Features::QUEUES)
                .then(queues)
                .unwrap_or(1),
            segment_bytes: limit(Features::SIZE_MAX, SIZE_MAX).unwrap_or(u32::MAX),
            // A drive that states no limit may take only one, so Linux gives it no more.
            segments: field(Features::SEG_MAX, SEG_MAX).unwrap_or(0).max(1),
            sectors: u64::from_le_bytes(transport.config(CAPACITY)),
            block_size: field(Features::BLOCK_SIZE, BLOCK_SIZE).unwrap_or(1 << SECTOR_SHIFT),
            topology: field(Features::TOPOLOGY, TOPOLOGY).unwrap_or(0),
            optimal_blocks: field(Features::TOPOLOGY, OPTIMAL_BLOCKS).unwrap_or(0),
            discard_sectors: limit(Features::DISCARD, MAX_DISCARD_SECTORS).unwrap_or(0),
            zero_sectors: limit(Features::WRITE_ZEROES, MAX_ZERO_SECTORS).unwrap_or(0),
            features,
        }
    }

    /// The geometry of the drive, if its smallest queue has this many descriptors.
    pub(super) fn geometry(&self, descriptors: u16) -> Result<Geometry, Error> {
        let block_shift = self.block_size.trailing_zeros() as u8;
        if !self.block_size.is_power_of_two() || !BLOCK_SHIFTS.contains(&block_shift) {
            return Err(Error::BlockSize(self.block_size));
        }
        if self.sectors > u64::MAX >> SECTOR_SHIFT {
            return Err(Error::Capacity);
        }
        let room = descriptors.saturating_sub(FRAMING_DESCRIPTORS);
        let pages = self.segments.min(room.into()).min(MAX_PAGES);
        if room < 2 || self.segment_bytes < PAGE_SIZE as u32 {
            return Err(Error::TinyRequests);
        }
        let sectors_shift = block_shift - SECTOR_SHIFT;
        // Data that starts within a page reaches into one more.
        let max_transfer_blocks = ((pages - 1).max(1) * PAGE_SIZE as u32) >> block_shift;
        let (physical, preferred) = match self.topology.to_le_bytes() {
            [exponent, 0, ..] => (1_u32.unbounded_shl(exponent.into()), self.topology >> 16),
            _ => (1, 1),
        };
        Ok(Geometry {
            blocks: self.sectors >> sectors_shift,
            block_shift,
            max_transfer_blocks,
            has_one_segment: pages == 1,
            shape: crate::shape(
                physical,
                preferred,
                self.optimal_blocks,
                max_transfer_blocks,
            ),
            max_zero_blocks: self.zero_sectors >> sectors_shift,
            max_discard_blocks: self.discard_sectors >> sectors_shift,
            write_cache: self.features.contains(Features::FLUSH),
            force_unit_access: true,
            read_only: self.features.contains(Features::READ_ONLY),
        })
    }
}

/// Parses `bytes` as a drive's features, queue size and configuration, two bytes for each of the
/// first two. Panics if what comes out cannot be served, and otherwise says whether anything did.
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub fn fuzz_configuration(bytes: &[u8]) -> bool {
    let [features, descriptors] = [0, 2].map(|offset| u16::from_le_bytes(bytes.config(offset)));
    let limits = Limits::parse(features.into(), &bytes.get(4..).unwrap_or_default());
    let Ok(geometry) = limits.geometry(descriptors) else {
        return false;
    };
    let shift = geometry.block_shift;
    assert!(BLOCK_SHIFTS.contains(&shift) && geometry.blocks.checked_mul(1 << shift).is_some());
    let pages = (geometry.max_transfer_blocks << shift).div_ceil(PAGE_SIZE as u32)
        + u32::from(!geometry.has_one_segment);
    assert!((1..=limits.segments).contains(&pages));
    assert!(pages + u32::from(FRAMING_DESCRIPTORS) <= descriptors.into());
    for blocks in [geometry.max_zero_blocks, geometry.max_discard_blocks] {
        assert!(blocks.checked_mul(1 << (shift - SECTOR_SHIFT)).is_some());
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drive_that_states_no_limit_gets_one_segment() {
        for (features, stated, expected) in [
            (Features::empty(), 33, (true, 8)),
            (Features::SEG_MAX, 0, (true, 8)),
            (Features::SEG_MAX, 33, (false, 256)),
        ] {
            let mut configuration = [0; 64];
            configuration[SEG_MAX] = stated;
            let limits = Limits::parse(features.bits(), &&configuration[..]);
            let it = limits.geometry(256).unwrap();
            assert_eq!((it.has_one_segment, it.max_transfer_blocks), expected);
        }
    }
}
