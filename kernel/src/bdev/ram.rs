//! A block device in memory. Its [`PageTable`] makes blocks atomic and keeps reads stable.

use alloc::sync::Arc;

use dma::{Buffer, Mapping, PageTable, Platform, Pool};
use drivers::{Action, DriveQueue, Geometry, Io};
use nvmf::MAX_TRANSFER;

use super::{BlockDevice, Devices, Submission, Submitted};

pub(crate) struct Ram<P: Platform> {
    mapping: Mapping<P>,
    block_shift: u8,
}

/// It has no command for zeroes, so jobs write them, which shares that work out in turns.
pub(super) fn geometry(size: u64, block_size: u32) -> Geometry {
    Geometry {
        blocks: size / u64::from(block_size),
        block_shift: block_size.ilog2() as u8,
        max_transfer_blocks: MAX_TRANSFER / block_size,
        max_zero_blocks: 0,
        max_discard_blocks: 0,
        write_cache: false,
        force_unit_access: false,
        read_only: false,
        has_one_segment: false,
        shape: Default::default(),
    }
}

impl<P: Platform> Ram<P> {
    pub(super) fn open(table: Arc<PageTable<P>>, pool: &mut Pool<P>, block_shift: u8) -> Self {
        let mapping = pool.map(table);
        Self {
            mapping,
            block_shift,
        }
    }

    pub(super) fn close(self, pool: &mut Pool<P>) {
        pool.unmap(self.mapping);
    }
}

impl<P: Platform> BlockDevice<P> for Ram<P> {
    #[inline(always)]
    fn is_immediate(&self) -> bool {
        true
    }

    #[inline(always)]
    fn lane(&self) -> u32 {
        0
    }

    fn cache_losses(&self, _: &Devices<P, impl DriveQueue>) -> u32 {
        0
    }

    #[inline(always)]
    fn submit(
        &self,
        Devices { pool, .. }: &mut Devices<P, impl DriveQueue>,
        Submission {
            io:
                Io {
                    action,
                    extent,
                    offset,
                    ..
                },
            ..
        }: Submission,
        buffer: &mut Option<Buffer>,
    ) -> Submitted {
        let start = (extent.start as usize) << self.block_shift;
        let len = extent.blocks << self.block_shift;
        match (action, buffer) {
            (Action::Read, buffer) => *buffer = Some(self.mapping.read(pool, start, len)),
            (Action::Write, Some(data)) => {
                let range = offset as usize..offset as usize + len as usize;
                return match self.mapping.write(pool, start, data, range) {
                    0 => Submitted::NoMemory,
                    stored => Submitted::Done((stored >> self.block_shift) as u32),
                };
            }
            _ => {}
        }
        Submitted::Done(extent.blocks)
    }
}
