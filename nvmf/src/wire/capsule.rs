//! Command and response capsules (Fabrics, "Capsules and Data Transfers").

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Sgl, Status, codes};

/// A submission queue entry (SQE; Base, section 4.2), as the host sent it. Nothing in it has been
/// checked.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Command {
    /// What to do.
    pub opcode: u8,
    /// Bits 7:6 say how data is described, and bits 1:0 whether the command is fused.
    pub flags: u8,
    /// The host's name for the command, echoed in the response.
    pub id: U16,
    /// The namespace. A Fabrics command has its type in the low byte.
    pub namespace: U32,
    /// Dwords 2 to 5, which no supported command uses.
    pub unused: [u8; 16],
    /// Where the data is.
    pub sgl: Sgl,
    /// Dwords 10 to 15.
    pub dwords: [U32; 6],
}

/// Which way a command's data goes, if it has any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The target needs the data before it can execute the command.
    FromHost,
    /// The target sends the data ahead of the response.
    ToHost,
}

/// A command's part in a fused pair (Base, "Fused Operations").
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fuse {
    /// It stands alone.
    None,
    /// The next command on the queue must be its partner.
    First,
    /// The previous command on the queue must be its partner.
    Second,
}

impl Command {
    /// The size on the wire.
    pub const SIZE: usize = 64;
    /// The flags of every valid command that is not fused.
    pub const USES_SGL: u8 = 0x40;

    /// A command without data, with every other field zero.
    pub fn new(opcode: u8) -> Self {
        Self {
            opcode,
            flags: Self::USES_SGL,
            sgl: Sgl::none(),
            ..Self::new_zeroed()
        }
    }

    /// Command dword `N`, from 10 to 15.
    #[inline]
    pub fn dword<const N: usize>(&self) -> u32 {
        self.dwords[N - 10].get()
    }

    /// Command dword `N` as the low half, and the next as the high half.
    #[inline]
    pub fn qword<const N: usize>(&self) -> u64 {
        u64::from(self.dwords[N - 10].get()) | u64::from(self.dwords[N - 9].get()) << 32
    }

    /// The type of a Fabrics command, or `None` for any other.
    #[inline]
    pub fn fabrics_type(&self) -> Option<u8> {
        (self.opcode == codes::FABRICS).then_some(self.namespace.get() as u8)
    }

    /// The direction, which the lowest bit of the opcode or Fabrics type gives.
    #[inline]
    pub fn direction(&self) -> Direction {
        match self.fabrics_type().unwrap_or(self.opcode) & 1 {
            0 => Direction::ToHost,
            _ => Direction::FromHost,
        }
    }

    /// The command's part in a fused pair. The reserved value counts as none.
    #[inline]
    pub fn fuse(&self) -> Fuse {
        match self.flags & 3 {
            1 => Fuse::First,
            2 => Fuse::Second,
            _ => Fuse::None,
        }
    }

    /// Checks the flags, which must ask for SGLs and hold no reserved value.
    #[inline]
    pub(crate) fn check_flags(&self) -> Result<(), Status> {
        let valid = self.flags & 0xc0 == Self::USES_SGL && self.flags & 3 != 3;
        if valid {
            Ok(())
        } else {
            Err(Status::INVALID_FIELD)
        }
    }
}

/// A completion queue entry (CQE; Base, "Completion Queue Entry").
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Response {
    /// What the command returns, apart from data.
    pub result: U64,
    /// How far the target has consumed the submission queue (SQHD).
    pub sq_head: U16,
    /// The queue's id within its controller.
    pub sq_id: U16,
    /// The id of the command.
    pub command_id: U16,
    /// A [`Status`] in bits 15:1.
    pub status: U16,
}

impl Response {
    /// The size on the wire.
    pub const SIZE: usize = 16;

    /// How the command ended.
    pub fn status(&self) -> Status {
        Status::from_bits(self.status.get() >> 1)
    }
}

const _: () = assert!(size_of::<Command>() == Command::SIZE);
const _: () = assert!(size_of::<Response>() == Response::SIZE);
