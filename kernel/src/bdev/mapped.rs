//! A block device that is a partition or an LVM2 volume: parts of one disk, or of several.
//!
//! An I/O that is not one run on one disk goes out as several parts, one after another, and its
//! buffer goes with each. A flush has a part for each disk that has a cache.

use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;

use dma::{Buffer, PAGE_SIZE, Platform};
use drivers::{Action, DriveQueue, Extent, Geometry, Io};
use labels::{Map, Part};

use super::{BlockDevice, Devices, Disk, Submission, Submitted};
use crate::gather::gather;

#[derive(Clone)]
pub(crate) struct Mapped {
    shape: Arc<Shape>,
    /// What drives had lost before the volume grew onto them.
    earlier_losses: u32,
}

struct Shape {
    /// The disk of its first block.
    first: Disk,
    map: Map<Disk>,
    geometry: Geometry,
    /// The disks that have a volatile cache, in an order that growth keeps, as a flush goes by it.
    cached: Vec<Disk>,
    /// Its drives are among so many of each core's channels.
    reach: usize,
}

impl Mapped {
    /// `None` if the map is empty.
    pub fn new(
        mut map: Map<Disk>,
        read_only: bool,
        geometry_of: impl Fn(Disk) -> Option<Geometry>,
    ) -> Option<Self> {
        let (disk, _) = map.runs().next()?;
        let disks: BTreeSet<_> = gather(map.runs().map(|(disk, _)| disk));
        let mut geometry = Geometry {
            blocks: map.blocks(),
            read_only,
            ..geometry_of(disk)?
        };
        let mut cached = Vec::new();
        for &disk in &disks {
            let own = geometry_of(disk)?;
            geometry.max_zero_blocks = geometry.max_zero_blocks.min(own.max_zero_blocks);
            geometry.max_discard_blocks = geometry.max_discard_blocks.min(own.max_discard_blocks);
            geometry.write_cache |= own.write_cache;
            geometry.force_unit_access &= own.force_unit_access;
            geometry.read_only |= own.read_only;
            geometry.shape = geometry.shape.common(own.shape);
        }
        for (disk, _) in map.runs() {
            if geometry_of(disk)?.write_cache && !cached.contains(&disk) {
                cached.push(disk);
            }
        }
        // A physical block must stay whole, and a stripe's chunk is at least a page.
        let edges = map.runs().map(|(_, run)| run.start | run.end);
        let edges = edges.fold((PAGE_SIZE >> geometry.block_shift) as u64, |all, it| {
            all | it
        });
        geometry.shape.physical &= (1 << edges.trailing_zeros()) - 1;
        map.build_index();
        Some(Self {
            shape: Arc::new(Shape {
                first: disk,
                map,
                geometry,
                cached,
                reach: disks.last()?.drive as usize + 1,
            }),
            earlier_losses: 0,
        })
    }

    /// Makes its count of lost caches go on from that of `old`, which it extends.
    pub fn following(self, old: &Self, losses_of: impl Fn(Disk) -> u32) -> Self {
        let gained = self.shape.cached.iter().skip(old.shape.cached.len());
        let earlier_losses = gained.fold(old.earlier_losses, |sum, &it| {
            sum.wrapping_add(losses_of(it))
        });
        Self {
            earlier_losses,
            ..self
        }
    }

    pub fn map(&self) -> &Map<Disk> {
        &self.shape.map
    }

    /// What all its disks can do.
    pub fn geometry(&self) -> Geometry {
        self.shape.geometry
    }

    pub fn reach(&self) -> usize {
        self.shape.reach
    }

    /// The disk and the first block of nearly every I/O that has only one part.
    #[inline(always)]
    pub(super) fn locate(&self, Io { action, extent, .. }: Io) -> Option<(Disk, u64)> {
        match action {
            Action::Flush => None,
            _ => self.shape.map.locate(extent.start, extent.blocks),
        }
    }
}

impl Shape {
    #[cold]
    #[inline(never)]
    fn submit_part<P: Platform>(
        &self,
        devices: &mut Devices<P, impl DriveQueue>,
        submission: &mut Submission,
        mut buffer: Option<Buffer>,
    ) -> (Submitted, Option<Buffer>) {
        let (io, cursor) = (&mut submission.io, submission.cursor);
        let Extent { start, blocks } = io.extent;
        let part = match io.action {
            Action::Flush => self.part_of_flush(cursor),
            Action::Read | Action::Write => {
                io.offset += cursor << self.first.block_shift;
                self.map.part(start, blocks, cursor)
            }
            _ => self.map.part_without_data(start, blocks, cursor),
        };
        let Some(part) = part else {
            return (Submitted::OutOfRange, buffer);
        };
        // The first part of a read gets the buffer for all.
        let sink_blocks = (io.action == Action::Read && cursor == 0).then_some(blocks);
        io.extent = Extent {
            start: part.start,
            blocks: part.blocks,
        };
        match (part.disk).start(devices, *submission, sink_blocks, &mut buffer) {
            Submitted::Pending(_) => (Submitted::Pending(part.next), buffer),
            refused => (refused, buffer),
        }
    }

    fn part_of_flush(&self, cursor: u32) -> Option<Part<Disk>> {
        Some(Part {
            disk: *self.cached.get(cursor as usize)?,
            start: 0,
            blocks: 0,
            next: (cursor + 1) % self.cached.len() as u32,
        })
    }
}

impl<P: Platform> BlockDevice<P> for Mapped {
    #[inline(always)]
    fn is_immediate(&self) -> bool {
        false
    }

    #[inline(always)]
    fn lane(&self) -> u32 {
        BlockDevice::<P>::lane(&self.shape.first)
    }

    /// A loss on any of its drives counts as a loss of all.
    fn cache_losses(&self, devices: &Devices<P, impl DriveQueue>) -> u32 {
        let losses = self.shape.cached.iter().map(|it| it.cache_losses(devices));
        losses.fold(self.earlier_losses.wrapping_neg(), u32::wrapping_add)
    }

    /// Only copies are lent, so that a request and its submission can live in registers.
    #[inline(always)]
    fn submit(
        &self,
        devices: &mut Devices<P, impl DriveQueue>,
        submission: Submission,
        buffer: &mut Option<Buffer>,
    ) -> Submitted {
        let mut lent = Submission {
            io: submission.io,
            ..submission
        };
        let submitted;
        (submitted, *buffer) = self.shape.submit_part(devices, &mut lent, buffer.take());
        submitted
    }
}
