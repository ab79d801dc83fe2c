//! I/O commands: checked, and reduced to operations on blocks.

use core::ops::Range;

use crate::wire::codes::{FABRICS, nvm};
use crate::wire::{Command, Fuse, Status};
use crate::{Access, Namespace};

/// The most source ranges in one Copy.
pub(crate) const MAX_COPY_RANGES: u16 = 128;
/// The most blocks in one source range of a Copy, and in all of them.
pub const MAX_COPY_BLOCKS: u16 = u16::MAX;
/// The most blocks in a fused pair. A drive promises no more across a power cut.
pub(crate) const MAX_FUSED_BLOCKS: u16 = 1;

pub(crate) const RESERVATION_COMMANDS: [u8; 4] = [
    nvm::RESERVATION_REGISTER,
    nvm::RESERVATION_REPORT,
    nvm::RESERVATION_ACQUIRE,
    nvm::RESERVATION_RELEASE,
];

const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const ZEROES_DEALLOCATE: u32 = 1 << 25;
const DATASET_DEALLOCATE: u32 = 1 << 2;
const COPY_FORMAT: u32 = 0xf << 8;

/// A run of blocks. One that this module returns lies within its namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
// Each of a queue's slots has room for several.
#[repr(C, packed(4))]
pub struct Extent {
    /// The first block.
    pub start: u64,
    /// The number of blocks.
    pub blocks: u32,
}

impl Extent {
    /// The numbers of its blocks.
    #[inline]
    pub fn range(self) -> Range<u64> {
        self.start..self.start + u64::from(self.blocks)
    }

    #[inline]
    fn within(self, namespace: &Namespace) -> Result<Self, Status> {
        match self.start.checked_add(self.blocks.into()) {
            Some(end) if end <= namespace.blocks => Ok(self),
            _ => Err(Status::LBA_OUT_OF_RANGE),
        }
    }
}

/// What an I/O command does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Fills the command's data from the blocks.
    Read(Extent),
    /// Stores the command's data.
    Write(Extent),
    /// Makes every acknowledged write durable.
    Flush,
    /// Fails unless the blocks equal the command's data.
    Compare(Extent),
    /// Fails unless the blocks can be read.
    Verify(Extent),
    /// Makes the blocks read as zeroes.
    WriteZeroes {
        /// The blocks.
        extent: Extent,
        /// Whether the drive may give their space up.
        deallocate: bool,
    },
    /// Gives up the blocks that the command's data lists.
    Deallocate(ExtentList),
    /// Copies the blocks that the command's data lists, one range after another.
    Copy {
        /// The ranges to read.
        sources: ExtentList,
        /// The first block to write.
        destination: u64,
    },
    /// Nothing: the command only carries hints.
    Hint,
}

/// An I/O command that has passed every check that needs no data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// Where it acts.
    pub namespace: &'a Namespace,
    /// What it does.
    pub operation: Operation,
    /// Whether its changes must be durable before it completes.
    pub durable: bool,
}

/// Whether a command on an I/O queue is one for the [`Target`](crate::Target).
#[inline]
pub fn is_for_target(command: &Command) -> bool {
    // One comparison settles it for reads and writes.
    command.opcode > nvm::VERIFY
        && (command.opcode == FABRICS || RESERVATION_COMMANDS.contains(&command.opcode))
}

/// Checks `command`, whose SGL describes `data_length` bytes, against a subsystem's sorted
/// `namespaces`. `write_cache` comes from the queue's [`Binding`](crate::Binding).
#[inline(always)]
pub fn decode<'a>(
    command: &Command,
    data_length: u32,
    namespaces: &'a [Namespace],
    write_cache: bool,
) -> Result<Request<'a>, Status> {
    command.check_flags()?;
    let namespace = Namespace::find(namespaces, command.namespace.get());
    let namespace = || namespace.ok_or(Status::INVALID_NAMESPACE);
    let needing = |access| namespace().and_then(|it| it.access.allows(access).map(|()| it));
    let readable = || needing(Access::WriteReserved);
    let writable = || match needing(Access::Full)? {
        Namespace {
            read_only: true, ..
        } => Err(Status::WRITE_PROTECTED),
        namespace => Ok(namespace),
    };
    let forced = command.dword::<12>() & FORCE_UNIT_ACCESS != 0;
    let operation = match command.opcode {
        nvm::READ => Operation::Read(with_data(command, readable()?, data_length)?),
        nvm::WRITE => Operation::Write(with_data(command, writable()?, data_length)?),
        nvm::COMPARE => Operation::Compare(with_data(command, readable()?, data_length)?),
        nvm::VERIFY => Operation::Verify(without_data(command, readable()?, data_length)?),
        nvm::WRITE_ZEROES => Operation::WriteZeroes {
            extent: without_data(command, writable()?, data_length)?,
            deallocate: command.dword::<12>() & ZEROES_DEALLOCATE != 0,
        },
        nvm::FLUSH if data_length == 0 => needing(Access::Full).map(|_| Operation::Flush)?,
        nvm::FLUSH => return Err(Status::SGL_LENGTH),
        nvm::DATASET_MANAGEMENT if command.dword::<11>() & DATASET_DEALLOCATE == 0 => {
            needing(Access::Full).map(|_| Operation::Hint)?
        }
        nvm::DATASET_MANAGEMENT => {
            writable()?;
            let list = ExtentList::new(ListFormat::Dataset, command.dword::<10>(), data_length)?;
            Operation::Deallocate(list)
        }
        nvm::COPY => {
            writable()?;
            decode_copy(command, data_length)?
        }
        _ => return Err(Status::INVALID_OPCODE),
    };
    let namespace = namespace()?;
    // Another appliance could write between the halves.
    if command.fuse() != Fuse::None && namespace.shared {
        return Err(Status::INVALID_FIELD);
    }
    let durable = forced || !(namespace.write_back && write_cache);
    Ok(Request {
        namespace,
        operation,
        durable,
    })
}

#[inline]
fn extent(command: &Command, namespace: &Namespace) -> Result<Extent, Status> {
    let blocks = (command.dword::<12>() & 0xffff) + 1;
    Extent {
        start: command.qword::<10>(),
        blocks,
    }
    .within(namespace)
}

#[inline]
fn with_data(command: &Command, namespace: &Namespace, length: u32) -> Result<Extent, Status> {
    let extent = extent(command, namespace)?;
    let matches = u64::from(extent.blocks) << namespace.block_shift == u64::from(length);
    if matches {
        Ok(extent)
    } else {
        Err(Status::SGL_LENGTH)
    }
}

#[inline]
fn without_data(command: &Command, namespace: &Namespace, length: u32) -> Result<Extent, Status> {
    let extent = extent(command, namespace)?;
    if length == 0 {
        Ok(extent)
    } else {
        Err(Status::SGL_LENGTH)
    }
}

#[inline]
fn decode_copy(command: &Command, data_length: u32) -> Result<Operation, Status> {
    let control = command.dword::<12>();
    if control & COPY_FORMAT != 0 {
        return Err(Status::INVALID_FIELD);
    }
    let sources = ExtentList::new(ListFormat::Copy, control, data_length)?;
    if sources.count > MAX_COPY_RANGES {
        return Err(Status::COMMAND_SIZE_LIMIT);
    }
    Ok(Operation::Copy {
        sources,
        destination: command.qword::<10>(),
    })
}

/// Checks that a command which says that it is fused can be that half of a pair.
pub fn check_fused_half(fuse: Fuse, operation: Operation) -> Result<(), Status> {
    match (fuse, operation) {
        (Fuse::First, Operation::Compare(extent)) | (Fuse::Second, Operation::Write(extent)) => {
            let fits = extent.blocks <= MAX_FUSED_BLOCKS.into();
            if fits {
                Ok(())
            } else {
                Err(Status::ATOMIC_UNIT_EXCEEDED)
            }
        }
        _ => Err(Status::INVALID_FIELD),
    }
}

/// The volume and operation of one half of a fused pair, or why it is invalid.
pub type FusedHalf = Result<(u32, Operation), Status>;

/// Checks two adjacent halves against each other. An error gives the status of each.
pub fn check_fused_pair(first: FusedHalf, second: FusedHalf) -> Result<(), [Status; 2]> {
    match (first, second) {
        (
            Ok((compared_in, Operation::Compare(compared))),
            Ok((volume, Operation::Write(extent))),
        ) if (compared_in, compared) == (volume, extent) => Ok(()),
        (Ok(_), Ok(_)) => Err([Status::INVALID_FIELD; 2]),
        _ => Err([first, second].map(|half| half.err().unwrap_or(Status::FAILED_FUSED))),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ListFormat {
    Dataset,
    Copy,
}

impl ListFormat {
    fn entry_size(self) -> usize {
        match self {
            Self::Dataset => 16,
            Self::Copy => 32,
        }
    }
}

/// The shape of a list of block ranges in a command's data.
///
/// Its methods take `read`, which copies bytes from an offset in that data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExtentList {
    format: ListFormat,
    count: u16,
}

impl ExtentList {
    /// Hosts may send more data than the entries need: Linux always sends a page.
    #[inline]
    fn new(format: ListFormat, dword: u32, data_length: u32) -> Result<Self, Status> {
        let count = (dword & 0xff) as u16 + 1;
        let fits = usize::from(count) * format.entry_size() <= data_length as usize;
        if fits {
            Ok(Self { format, count })
        } else {
            Err(Status::SGL_LENGTH)
        }
    }

    /// Entry `index`, unless the list is shorter.
    pub fn get(&self, index: u16, read: impl Fn(usize, &mut [u8])) -> Option<Extent> {
        if index >= self.count {
            return None;
        }
        let entry = usize::from(index) * self.format.entry_size();
        let (mut start, mut blocks) = ([0; 8], [0; 4]);
        read(entry + 8, &mut start);
        let blocks = match self.format {
            ListFormat::Dataset => {
                read(entry + 4, &mut blocks);
                u32::from_le_bytes(blocks)
            }
            ListFormat::Copy => {
                read(entry + 16, &mut blocks[..2]);
                u32::from_le_bytes(blocks) + 1
            }
        };
        Some(Extent {
            start: u64::from_le_bytes(start),
            blocks,
        })
    }

    /// Checks every entry, and returns their total number of blocks.
    fn check(&self, namespace: &Namespace, read: impl Fn(usize, &mut [u8])) -> Result<u64, Status> {
        (0..)
            .map_while(|index| self.get(index, &read))
            .map(|extent| Ok(u64::from(extent.within(namespace)?.blocks)))
            .sum()
    }
}

impl Operation {
    /// The blocks that the command itself names. Empty if it has a list, or names none.
    pub fn extent(&self) -> Extent {
        match *self {
            Self::Read(extent)
            | Self::Write(extent)
            | Self::Compare(extent)
            | Self::Verify(extent)
            | Self::WriteZeroes { extent, .. } => extent,
            _ => Extent::default(),
        }
    }

    /// Checks the ranges that the command's data lists, so that a bad one changes nothing.
    pub fn check_data(
        &self,
        namespace: &Namespace,
        read: impl Fn(usize, &mut [u8]),
    ) -> Result<(), Status> {
        match *self {
            Self::Deallocate(list) => list.check(namespace, read).map(drop),
            Self::Copy {
                sources,
                destination,
            } => match sources.check(namespace, read)? {
                blocks if blocks > MAX_COPY_BLOCKS.into() => Err(Status::COMMAND_SIZE_LIMIT),
                blocks => {
                    let written = Extent {
                        start: destination,
                        blocks: blocks as u32,
                    };
                    written.within(namespace).map(drop)
                }
            },
            _ => Ok(()),
        }
    }
}
