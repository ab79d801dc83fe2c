//! What a drive says about itself and its namespaces (NVMe Base 2.0, 5.17; NVM 1.0, 4.1.5).

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use dma::{PAGE_SIZE, Registers};
use nvmf::wire::codes::{ALL_NAMESPACES, identify};

use super::Error;
use super::admin::Admin;
use super::queue::MAX_TRANSFER;
use crate::{BLOCK_SHIFTS, Disk, Geometry, Shape, printable};

/// Offsets in Identify Controller.
const SERIAL: Range<usize> = 4..24;
const MODEL: Range<usize> = 24..64;
const MAX_TRANSFER_SIZE: usize = 77;
const NAMESPACE_COUNT: usize = 516;
const OPTIONAL_COMMANDS: usize = 520;
const WRITE_CACHE: usize = 525;
const ATOMIC_WRITE: usize = 528;
const HAS_DATASET_MANAGEMENT: u8 = 1 << 2;
const HAS_WRITE_ZEROES: u8 = 1 << 3;

/// Offsets in the NVM command set's Identify Controller.
const MAX_ZEROES_SIZE: usize = 1;
const MAX_RANGE_BLOCKS: usize = 4;
const MAX_DATASET_BLOCKS: usize = 8;

/// Offsets in Identify Namespace.
const BLOCKS: usize = 0;
const FEATURES: usize = 24;
const HAS_ATOMIC_SIZES: u8 = 1 << 1;
const HAS_OPTIMAL_SIZES: u8 = 1 << 4;
const FORMAT_INDEX: usize = 26;
const OWN_ATOMIC_WRITE: usize = 36;
const ATOMIC_OFFSET: usize = 42;
const PREFERRED_WRITE: usize = 64;
const OPTIMAL_WRITE: usize = 72;
const ATTRIBUTES: usize = 99;
const FORMATS: usize = 128;

/// QEMU's drive, whatever its PCI ids, accepts the bit and leaves the data in the host's cache.
const IGNORES_FORCE_UNIT_ACCESS: &str = "QEMU NVMe Ctrl";

/// As many as one page of the active list holds.
const MAX_NAMESPACES: u32 = 1024;
/// A command counts its blocks in 16 bits.
const MAX_COMMAND_BLOCKS: u64 = 1 << 16;

/// What holds for all of a drive's namespaces.
pub(super) struct Controller {
    pub(super) serial: String,
    pub(super) model: String,
    namespace_count: u32,
    max_transfer_bytes: u64,
    max_zero_bytes: u64,
    max_discard_blocks: u32,
    write_cache: bool,
    /// The blocks, less one, that a power cut does not tear.
    atomic_write: u16,
}

impl Controller {
    pub(super) async fn read(admin: &mut Admin<'_, impl Registers>) -> Result<Self, Error> {
        let page = admin.identify(identify::CONTROLLER, 0).await?;
        let limits = identify_since(admin, (1, 4), identify::COMMAND_SET_CONTROLLER).await?;
        let mut controller = Self::parse(&page, &limits.unwrap_or_else(|| vec![0; PAGE_SIZE]));
        if admin.function.quirks.avoids_write_zeroes {
            controller.max_zero_bytes = 0;
        }
        Ok(controller)
    }

    /// Whether the drive itself honours FUA.
    pub(super) fn has_fua(&self) -> bool {
        self.model != IGNORES_FORCE_UNIT_ACCESS
    }

    fn parse(page: &[u8], limits: &[u8]) -> Self {
        let max_transfer_bytes = size_limit(page[MAX_TRANSFER_SIZE]).unwrap_or(u64::MAX);
        let max_zero_bytes = size_limit(limits[MAX_ZEROES_SIZE]).unwrap_or(max_transfer_bytes);
        let max_discard_blocks = [
            u32::from_le_bytes(field(limits, MAX_RANGE_BLOCKS)).into(),
            u64::from_le_bytes(field(limits, MAX_DATASET_BLOCKS)),
        ];
        let max_discard_blocks = (max_discard_blocks.into_iter().filter(|&limit| limit != 0))
            .fold(u32::MAX.into(), u64::min);
        let if_offered = |command, limit| match page[OPTIONAL_COMMANDS] & command {
            0 => 0,
            _ => limit,
        };
        Self {
            serial: printable(&page[SERIAL]),
            model: printable(&page[MODEL]),
            namespace_count: u32::from_le_bytes(field(page, NAMESPACE_COUNT)),
            max_transfer_bytes: max_transfer_bytes.min(MAX_TRANSFER as u64),
            max_zero_bytes: if_offered(HAS_WRITE_ZEROES, max_zero_bytes),
            max_discard_blocks: if_offered(HAS_DATASET_MANAGEMENT, max_discard_blocks) as u32,
            write_cache: page[WRITE_CACHE] & 1 != 0,
            atomic_write: u16::from_le_bytes(field(page, ATOMIC_WRITE)),
        }
    }

    /// The ids that may be active, ascending.
    pub(super) async fn namespaces(
        &self,
        admin: &mut Admin<'_, impl Registers>,
    ) -> Result<Vec<u32>, Error> {
        let Some(page) = identify_since(admin, (1, 1), identify::ACTIVE_NAMESPACES).await? else {
            return Ok((1..=self.namespace_count.min(MAX_NAMESPACES)).collect());
        };
        Ok(parse_list(&page))
    }

    /// Namespace `id`, unless it is inactive.
    pub(super) async fn disk(
        &self,
        admin: &mut Admin<'_, impl Registers>,
        id: u32,
    ) -> Result<Option<Disk>, Error> {
        self.parse_disk(id, &admin.identify(identify::NAMESPACE, id).await?)
    }

    fn parse_disk(&self, id: u32, page: &[u8]) -> Result<Option<Disk>, Error> {
        let Some((blocks, block_shift)) = size(page)? else {
            return Ok(None);
        };
        let max_transfer_blocks = (self.max_transfer_bytes >> block_shift) as u32;
        let geometry = Geometry {
            blocks,
            block_shift,
            max_transfer_blocks,
            has_one_segment: false,
            shape: self.shape(page, max_transfer_blocks),
            max_zero_blocks: (self.max_zero_bytes >> block_shift).min(MAX_COMMAND_BLOCKS) as u32,
            max_discard_blocks: self.max_discard_blocks,
            write_cache: self.write_cache,
            force_unit_access: true,
            read_only: page[ATTRIBUTES] & 1 != 0,
        };
        Ok(Some(Disk { id, geometry }))
    }

    /// The physical block is what Linux would make of the same page.
    fn shape(&self, namespace: &[u8], max_transfer_blocks: u32) -> Shape {
        let given = |feature: u8, offset| match namespace[FEATURES] & feature {
            0 => 0,
            _ => u32::from(u16::from_le_bytes(field(namespace, offset))),
        };
        let atomic = match given(HAS_ATOMIC_SIZES, OWN_ATOMIC_WRITE) {
            _ if given(HAS_ATOMIC_SIZES, ATOMIC_OFFSET) != 0 => 0,
            0 => self.atomic_write.into(),
            own => own,
        };
        let [preferred, optimal] =
            [PREFERRED_WRITE, OPTIMAL_WRITE].map(|offset| given(HAS_OPTIMAL_SIZES, offset) + 1);
        crate::shape(
            preferred.min(atomic + 1),
            preferred,
            optimal,
            max_transfer_blocks,
        )
    }
}

/// A structure that a drive may lack. Those older than `version` are not asked, because some of
/// them take the request for another.
async fn identify_since(
    admin: &mut Admin<'_, impl Registers>,
    version: (u16, u8),
    structure: u8,
) -> Result<Option<Vec<u8>>, Error> {
    if admin.function.version() < version {
        return Ok(None);
    }
    match admin.identify(structure, 0).await {
        Err(Error::Command(..)) => Ok(None),
        page => page.map(Some),
    }
}

fn parse_list(page: &[u8]) -> Vec<u32> {
    let listed = page.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    let mut ids: Vec<_> = listed
        .take_while(|id| (1..ALL_NAMESPACES).contains(id))
        .collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// A namespace's blocks and their shift, unless it is inactive.
pub(super) fn size(namespace: &[u8]) -> Result<Option<(u64, u8)>, Error> {
    let blocks = u64::from_le_bytes(field(namespace, BLOCKS));
    if blocks == 0 {
        return Ok(None);
    }
    match block_shift(namespace)? {
        shift if blocks > u64::MAX >> shift => Err(Error::Capacity),
        shift => Ok(Some((blocks, shift))),
    }
}

fn block_shift(namespace: &[u8]) -> Result<u8, Error> {
    // Bit 4, between the two parts of the index, says where metadata goes.
    let index = namespace[FORMAT_INDEX];
    let index = usize::from(index & 0x0f | (index & 0x60) >> 1);
    match field(namespace, FORMATS + 4 * index) {
        [0, 0, shift, _] if BLOCK_SHIFTS.contains(&shift) => Ok(shift),
        _ => Err(Error::BlockFormat),
    }
}

/// A limit given as a power of two of pages, in bytes. Zero stands for none.
fn size_limit(exponent: u8) -> Option<u64> {
    (exponent != 0).then(|| (PAGE_SIZE as u64) << exponent.min(32))
}

fn field<const N: usize>(page: &[u8], offset: usize) -> [u8; N] {
    core::array::from_fn(|index| page[offset + index])
}

/// Parses `bytes` as each kind of Identify data, and panics if what comes out cannot be served.
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub fn fuzz_identify(bytes: &[u8]) {
    // The pages overlap, so that a short input reaches the fields of all four.
    let [controller, limits, list, namespace] = [0, 80, 96, 128].map(|start| {
        let mut page = bytes.get(start..).unwrap_or_default().to_vec();
        page.resize(PAGE_SIZE, 0);
        page
    });
    crate::Smart::parse(&field(&controller, 0))
        .warnings()
        .for_each(drop);
    let controller = Controller::parse(&controller, &limits);
    let mut names = controller.serial.chars().chain(controller.model.chars());
    assert!(names.all(|character| matches!(character, ' '..='~')));
    let ids = parse_list(&list);
    assert!(ids.is_sorted_by(|a, b| a < b) && !ids.contains(&0) && !ids.contains(&ALL_NAMESPACES));
    if let Ok(Some(Disk { geometry, .. })) = controller.parse_disk(1, &namespace) {
        let shift = geometry.block_shift;
        assert!(BLOCK_SHIFTS.contains(&shift) && geometry.blocks.checked_mul(1 << shift) > Some(0));
        assert!((1..=MAX_TRANSFER >> shift).contains(&(geometry.max_transfer_blocks as usize)));
        let physical = u32::from(geometry.shape.physical) + 1;
        assert!(physical.is_power_of_two() && physical <= geometry.max_transfer_blocks);
        assert!(u64::from(geometry.max_zero_blocks) <= MAX_COMMAND_BLOCKS);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_bytes_break_the_identify_parsers() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = alloc::vec![0; random.usize(..700)];
            bytes.fill_with(|| [0, 0, 9, 0xff, random.u8(..)][random.usize(..5)]);
            super::fuzz_identify(&bytes);
        }
    }
}
