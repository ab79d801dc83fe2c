//! One core's safe way to a drive. It splits each I/O into children that the drive can take, runs
//! them all at once, and owns the buffer until the last has ended.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use dma::{Buffer, PAGE_SIZE, Span};

use crate::route::Route;
use crate::{Action, Disk, DriveError, DriveQueue, Extent, QueueFull, Request};

/// Ends the list of free parents.
const NONE: u32 = u32::MAX;
/// One core gives a drive no more while it holds this many bytes. That keeps any drive busy, and
/// the rest waits where hosts take turns.
const MOST_BYTES: u32 = 4 << 20;
/// What an I/O without data counts as, since a drive may take long over it.
const BYTES_WITHOUT_DATA: u32 = 128 << 10;

/// What to do with a run of blocks of any length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Io {
    /// The caller's name for it, handed back on completion.
    pub tag: u32,
    /// What to do.
    pub action: Action,
    /// Where. Empty for a flush only.
    pub extent: Extent,
    /// Whether a change must be durable before it completes.
    pub force_unit_access: bool,
    /// Where in its buffer the data of a read or write starts.
    pub offset: u32,
}

/// An [`Io`] that has ended.
pub struct Completion {
    /// Its [`Io::tag`].
    pub tag: u32,
    /// The first error of any child.
    pub result: Result<(), DriveError>,
    /// The buffer that went with it.
    pub buffer: Option<Buffer>,
}

/// An I/O under way. While it is free, its tag links it to the next free one.
struct Parent {
    completion: Completion,
    /// The children that the drive holds, and one more while any has yet to be submitted.
    children: u32,
    bytes: u32,
}

/// What is left of the one I/O that found the queue full in its middle.
struct Remainder {
    parent: u32,
    disk: usize,
    io: Io,
}

/// One core's channel to a drive.
pub struct Channel<Q> {
    route: Route<Q>,
    disks: Arc<[Disk]>,
    parents: Vec<Parent>,
    first_free: u32,
    /// The sum of the parents' bytes.
    bytes: u32,
    remainder: Option<Remainder>,
    cache_losses: Arc<AtomicU32>,
}

impl<Q: DriveQueue> Channel<Q> {
    /// One channel for each of `cores`, from at least one queue. The first queue goes to core
    /// `first_owner`, so that drives with few queues do not all load the same core.
    pub fn share(disks: &[Disk], queues: Vec<Q>, cores: usize, first_owner: usize) -> Vec<Self> {
        let (disks, cache_losses) = (Arc::from(disks), queues[0].cache_losses());
        let channel = |route| Self {
            route,
            disks: Arc::clone(&disks),
            parents: Vec::new(),
            first_free: NONE,
            bytes: 0,
            remainder: None,
            cache_losses: cache_losses.clone(),
        };
        Route::share(queues, cores, first_owner)
            .into_iter()
            .map(channel)
            .collect()
    }

    /// How often a reset of the drive has emptied its cache.
    pub fn cache_losses(&self) -> u32 {
        self.cache_losses.load(Ordering::Acquire)
    }

    /// Starts `io` on the disk at this index, and takes `buffer` unless the queue is full.
    ///
    /// # Panics
    ///
    /// If the disk lacks the action, or the buffer does not suit it.
    #[inline(always)]
    pub fn submit(
        &mut self,
        disk: usize,
        mut io: Io,
        buffer: &mut Option<Buffer>,
    ) -> Result<(), QueueFull> {
        if self.remainder.is_some() || self.bytes >= MOST_BYTES {
            return Err(QueueFull);
        }
        if self.first_free == NONE {
            self.add_parent();
        }
        let index = self.first_free;
        // The buffer may be for more than this I/O.
        let bytes = match io.action {
            Action::Read | Action::Write => {
                io.extent.blocks << self.disks[disk].geometry.block_shift
            }
            _ => BYTES_WITHOUT_DATA,
        };
        // SAFETY: the buffer moves into the parent, which keeps it until every child has ended.
        unsafe { submit_child(&mut self.route, &self.disks[disk], index, &mut io, buffer) }?;
        let parent = &mut self.parents[index as usize];
        self.first_free = core::mem::replace(&mut parent.completion.tag, io.tag);
        parent.bytes = bytes;
        self.bytes += bytes;
        core::mem::swap(&mut parent.completion.buffer, buffer);
        parent.children = 1;
        if io.extent.blocks > 0 {
            parent.children += 1;
            self.remainder = Some(Remainder {
                parent: index,
                disk,
                io,
            });
            self.submit_remainder();
        }
        Ok(())
    }

    #[cold]
    fn add_parent(&mut self) {
        self.first_free = self.parents.len() as u32;
        self.parents.push(Parent {
            completion: Completion {
                tag: NONE,
                result: Ok(()),
                buffer: None,
            },
            children: 0,
            bytes: 0,
        });
    }

    #[inline(never)]
    fn submit_remainder(&mut self) {
        while let Some(Remainder {
            parent: index,
            disk,
            io,
        }) = &mut self.remainder
        {
            let (parent, disk) = (&mut self.parents[*index as usize], &self.disks[*disk]);
            let buffer = &parent.completion.buffer;
            // SAFETY: the parent keeps the buffer until every child has ended.
            if unsafe { submit_child(&mut self.route, disk, *index, io, buffer) }.is_err() {
                return;
            }
            match io.extent.blocks {
                0 => self.remainder = None,
                _ => parent.children += 1,
            }
        }
    }

    /// Adds the I/Os that have ended to `completed`. Returns whether it served another core.
    ///
    /// It has several callers, and only as one copy does it get the driver's code inlined.
    #[inline(never)]
    pub fn poll(&mut self, now: Duration, completed: &mut Vec<Completion>) -> bool {
        if self.remainder.is_some() {
            self.submit_remainder();
        }
        self.route.poll(
            now,
            #[inline(always)]
            |index, result| {
                let Parent {
                    completion,
                    children,
                    bytes,
                } = &mut self.parents[index as usize];
                if result.is_err() {
                    completion.result = completion.result.and(result);
                }
                *children -= 1;
                if *children == 0 {
                    self.bytes -= *bytes;
                    let tag = core::mem::replace(&mut self.first_free, index);
                    let free = Completion {
                        tag,
                        result: Ok(()),
                        buffer: None,
                    };
                    completed.push(core::mem::replace(completion, free));
                }
            },
        )
    }
}

/// Gives the drive as much of `io` as one request may hold, and leaves the rest in `io`.
///
/// # Safety
///
/// The buffer is neither released nor touched until the route has reported `tag`.
#[inline(always)]
unsafe fn submit_child<Q: DriveQueue>(
    route: &mut Route<Q>,
    Disk { id, geometry }: &Disk,
    tag: u32,
    io: &mut Io,
    buffer: &Option<Buffer>,
) -> Result<(), QueueFull> {
    let mut blocks = io.extent.blocks.min(geometry.most_blocks(io.action));
    if geometry.has_one_segment
        && let (Action::Read | Action::Write, Some(buffer)) = (io.action, buffer)
    {
        core::hint::cold_path();
        let room = PAGE_SIZE - (buffer.span().offset() + io.offset as usize) % PAGE_SIZE;
        blocks = blocks.min((room >> geometry.block_shift).max(1) as u32);
    }
    assert!(
        blocks > 0 || io.action == Action::Flush,
        "the disk has the action"
    );
    let data = match (io.action, buffer) {
        (Action::Read | Action::Write, buffer) => {
            let suits = |it: &&Buffer| io.action == Action::Write || it.is_writable();
            let whole = buffer
                .as_ref()
                .filter(suits)
                .expect("a transfer has a buffer")
                .span();
            match (
                io.offset as usize,
                (blocks as usize) << geometry.block_shift,
            ) {
                (0, len) if len == whole.len() => whole,
                (start, len) => whole.slice(start, len),
            }
        }
        _ => Span::EMPTY,
    };
    let request = Request {
        tag: tag.into(),
        disk: *id,
        action: io.action,
        extent: Extent {
            blocks,
            ..io.extent
        },
        force_unit_access: io.force_unit_access,
    };
    // SAFETY: the caller's promise.
    unsafe { route.submit(&request, data) }?;
    io.extent.start += u64::from(blocks);
    io.extent.blocks -= blocks;
    io.offset += data.len() as u32;
    Ok(())
}
