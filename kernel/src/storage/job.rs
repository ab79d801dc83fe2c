//! Breaks one I/O command into the requests that a disk can take, one after another.

use nvmf::io::{Extent, Operation};
use nvmf::wire::Status;

use crate::Span;
use crate::drive::{Action, DriveError, Geometry, Request};

/// The most memory that a job borrows beside its command's data.
pub(crate) const MAX_SCRATCH: usize = 64 << 10;

/// The memory of a command: what the host sent or will get, and room to work in.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    pub data: Span<'a>,
    pub scratch: Span<'a>,
}

/// One request of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub action: Action,
    pub extent: Extent,
    pub force_unit_access: bool,
}

impl Piece {
    pub const FLUSH: Self = Self {
        action: Action::Flush,
        extent: Extent {
            start: 0,
            blocks: 0,
        },
        force_unit_access: false,
    };

    #[inline]
    pub fn read(extent: Extent) -> Self {
        Self {
            action: Action::Read,
            extent,
            force_unit_access: false,
        }
    }

    /// As a drive takes it.
    #[inline]
    pub(super) fn request(self, name: u32, disk: u32) -> Request {
        Request {
            tag: name.into(),
            disk,
            action: self.action,
            extent: self.extent,
            force_unit_access: self.force_unit_access,
        }
    }

    /// What to tell the host when this request has failed.
    pub fn status_for(self, error: DriveError) -> Status {
        let media = match self.action {
            Action::Read => Status::UNRECOVERED_READ,
            _ => Status::WRITE_FAULT,
        };
        match error {
            DriveError::Failed => media.retry_later(),
            DriveError::Medium => media,
            DriveError::Refused => Status::INTERNAL_ERROR,
            DriveError::Full => Status::CAPACITY_EXCEEDED,
            DriveError::WriteProtected => Status::WRITE_PROTECTED,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub operation: Operation,
    durable: bool,
    /// What is left of the extent being worked on.
    remaining: Extent,
    /// The next entry, where the operation has a list of extents.
    entry: u16,
    /// How many blocks have been dealt with.
    finished: u32,
    /// A write that must be durable may be in the drive's cache.
    needs_flush: bool,
    current: Option<Piece>,
}

impl Job {
    #[inline]
    pub fn new(operation: Operation, durable: bool) -> Self {
        let remaining = match operation {
            Operation::Read(extent)
            | Operation::Write(extent)
            | Operation::Compare(extent)
            | Operation::Verify(extent)
            | Operation::WriteZeroes { extent, .. } => extent,
            _ => Extent::default(),
        };
        let needs_flush = operation == Operation::Flush;
        Self {
            operation,
            durable,
            remaining,
            entry: 0,
            finished: 0,
            needs_flush,
            current: None,
        }
    }

    /// How many bytes of scratch memory the job needs.
    #[inline]
    pub fn scratch_size(&self, geometry: &Geometry) -> usize {
        let bytes = (self.remaining.blocks as usize) << geometry.block_shift;
        match self.operation {
            Operation::Compare(_) | Operation::Verify(_) => bytes.min(MAX_SCRATCH),
            Operation::WriteZeroes { .. } if geometry.max_zero_blocks == 0 => {
                bytes.min(MAX_SCRATCH)
            }
            Operation::Copy { .. } => MAX_SCRATCH,
            _ => 0,
        }
    }

    /// The request to carry out now, with its data.
    #[inline]
    pub fn current<'a>(&self, shift: u8, buffers: Buffers<'a>) -> Option<(Piece, Span<'a>)> {
        let piece = self.current?;
        let len = (piece.extent.blocks as usize) << shift;
        let data = match (self.operation, piece.action) {
            (Operation::Read(_) | Operation::Write(_), Action::Read | Action::Write) => {
                buffers.data.slice((self.finished as usize) << shift, len)
            }
            (_, Action::Read | Action::Write) => buffers.scratch.slice(0, len),
            _ => Span::EMPTY,
        };
        Some((piece, data))
    }

    /// Moves past the current request, which has succeeded, to the next if there is one.
    #[inline]
    pub fn advance(&mut self, geometry: &Geometry, buffers: Buffers<'_>) -> Result<(), Status> {
        self.current = match (self.operation, self.current(geometry.block_shift, buffers)) {
            (
                _,
                Some((
                    Piece {
                        action: Action::Flush,
                        ..
                    },
                    _,
                )),
            ) => None,
            (Operation::Copy { destination, .. }, Some((read, _)))
                if read.action == Action::Read =>
            {
                let start = destination + u64::from(self.finished);
                Some(self.change(
                    Action::Write,
                    Extent {
                        start,
                        ..read.extent
                    },
                    geometry,
                ))
            }
            (operation, Some((piece, moved))) => {
                if matches!(operation, Operation::Compare(_)) {
                    let start = (self.finished as usize) << geometry.block_shift;
                    if !buffers.data.slice(start, moved.len()).starts_with(moved) {
                        return Err(Status::COMPARE_FAILURE);
                    }
                }
                self.finished = self.finished.wrapping_add(piece.extent.blocks);
                self.next_piece(geometry, buffers)
            }
            (operation, None) => {
                if matches!(operation, Operation::WriteZeroes { .. }) {
                    buffers.scratch.zero();
                }
                self.next_piece(geometry, buffers)
            }
        };
        Ok(())
    }

    #[inline]
    fn next_piece(&mut self, geometry: &Geometry, buffers: Buffers<'_>) -> Option<Piece> {
        let (action, limit) = self.method(geometry, buffers.scratch.len());
        if limit == 0 || !self.find_blocks(buffers.data) {
            return (self.needs_flush && geometry.write_cache).then_some(Piece::FLUSH);
        }
        let extent = Extent {
            blocks: self.remaining.blocks.min(limit),
            ..self.remaining
        };
        self.remaining.start += u64::from(extent.blocks);
        self.remaining.blocks -= extent.blocks;
        Some(match action {
            Action::Write | Action::WriteZeroes { .. } => self.change(action, extent, geometry),
            _ => Piece {
                action,
                extent,
                force_unit_access: false,
            },
        })
    }

    /// What is done to each run of blocks, and the most blocks at a time. A disk that cannot
    /// discard has a limit of zero, and the hint is dropped.
    #[inline]
    fn method(&self, geometry: &Geometry, scratch: usize) -> (Action, u32) {
        let direct = geometry.max_transfer_blocks;
        let through_scratch = direct.min((scratch >> geometry.block_shift) as u32);
        match self.operation {
            Operation::Read(_) => (Action::Read, direct),
            Operation::Write(_) => (Action::Write, direct),
            Operation::Compare(_) | Operation::Verify(_) | Operation::Copy { .. } => {
                (Action::Read, through_scratch)
            }
            Operation::WriteZeroes { deallocate, .. } => match geometry.max_zero_blocks {
                0 => (Action::Write, through_scratch),
                limit => (Action::WriteZeroes { deallocate }, limit),
            },
            Operation::Deallocate(_) => (Action::Discard, geometry.max_discard_blocks),
            Operation::Flush | Operation::Hint => (Action::Flush, 0),
        }
    }

    /// Whether any blocks are left, moving on through the command's list if it has one.
    #[inline]
    fn find_blocks(&mut self, data: Span<'_>) -> bool {
        if let Operation::Deallocate(list) | Operation::Copy { sources: list, .. } = self.operation
        {
            while self.remaining.blocks == 0
                && let Some(extent) = list.get(self.entry, |at, bytes| data.read(at, bytes))
            {
                self.remaining = extent;
                self.entry += 1;
            }
        }
        self.remaining.blocks != 0
    }

    /// A request that changes blocks, made durable by its own flag or by a flush at the end.
    #[inline]
    fn change(&mut self, action: Action, extent: Extent, geometry: &Geometry) -> Piece {
        let must_pass_cache = self.durable && geometry.write_cache;
        self.needs_flush |= must_pass_cache && !geometry.force_unit_access;
        Piece {
            action,
            extent,
            force_unit_access: must_pass_cache && geometry.force_unit_access,
        }
    }

    pub fn has_begun(&self) -> bool {
        self.current.is_some()
    }

    /// From now on the job ends only when all that it has changed is durable.
    pub fn make_durable(&mut self) {
        self.needs_flush |= !self.durable && self.has_begun();
        self.durable = true;
    }

    /// What to tell the host when the current request has failed.
    pub fn status_for(&self, error: DriveError) -> Status {
        self.current.unwrap_or(Piece::FLUSH).status_for(error)
    }
}
