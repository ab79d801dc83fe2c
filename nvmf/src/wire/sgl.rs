//! Data descriptors: the host's claim, and what holds once it is checked.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Direction, Status};
use crate::{IN_CAPSULE_BYTES, MAX_TRANSFER};

const IN_CAPSULE: u8 = 0x01;
const KEYED: u8 = 0x40;
const KEYED_INVALIDATE: u8 = 0x4f;
const STREAMED: u8 = 0x5a;
const UNSUPPORTED: u8 = 0xff;
const KEYED_LENGTH_BITS: u32 = 24;
const KEYED_LENGTH_MASK: u32 = (1 << KEYED_LENGTH_BITS) - 1;
const TYPE_SHIFT: u32 = 56;

/// An SGL descriptor as the host sent it (Base, section 4.4).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Sgl {
    /// The address in the host's memory, or the offset in the capsule's data.
    pub address: U64,
    /// The length, then the key if there is one, and the type in the top byte.
    pub rest: U64,
}

/// A range of the host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Padding would be copied along with it, at seven instructions for each read.
#[repr(Rust, packed)]
pub struct Keyed {
    /// Where it starts.
    pub address: u64,
    /// Its size in bytes, below 16 MiB.
    pub length: u32,
    /// The key that opens it.
    pub key: u32,
    /// Whether the response should invalidate the key.
    pub invalidate: bool,
}

/// Where a command's data is. Holding one proves that the length is from 1 to
/// [`MAX_TRANSFER`], and that in-capsule data is dword-aligned and truly arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// There is none.
    None,
    /// It follows the command.
    InCapsule {
        /// The distance from the end of the command.
        offset: u32,
        /// Its size in bytes.
        length: u32,
    },
    /// The transport moves it, to or from the host's memory. Over TCP only its length counts.
    Keyed(Keyed),
}

impl Data {
    /// The size in bytes.
    #[inline]
    pub fn length(&self) -> u32 {
        match *self {
            Self::None => 0,
            Self::InCapsule { length, .. } | Self::Keyed(Keyed { length, .. }) => length,
        }
    }
}

impl Sgl {
    fn new(kind: u8, address: u64, rest: u64) -> Self {
        Self {
            address: address.into(),
            rest: (rest | u64::from(kind) << TYPE_SHIFT).into(),
        }
    }

    /// Describes no data.
    pub fn none() -> Self {
        Self::new(KEYED, 0, 0)
    }

    /// Describes data that follows the command.
    pub fn in_capsule(offset: u64, length: u32) -> Self {
        Self::new(IN_CAPSULE, offset, length.into())
    }

    /// Describes data in the host's memory.
    pub fn keyed(range: Keyed) -> Self {
        let kind = if range.invalidate {
            KEYED_INVALIDATE
        } else {
            KEYED
        };
        let length = u64::from(range.length & KEYED_LENGTH_MASK);
        Self::new(
            kind,
            range.address,
            length | u64::from(range.key) << KEYED_LENGTH_BITS,
        )
    }

    /// Describes data that travels in PDUs of its own, over TCP (TCP, figure 14).
    pub fn streamed(length: u32) -> Self {
        Self::new(STREAMED, 0, length.into())
    }

    /// Puts a descriptor that came over TCP in the terms that [`check`](Self::check) takes.
    pub fn for_stream(self) -> Self {
        let (kind, length) = (self.rest.get() >> TYPE_SHIFT, self.rest.get() as u32);
        match kind as u8 {
            _ if length == 0 => Self::none(),
            STREAMED => Self::new(KEYED, 0, length.min(KEYED_LENGTH_MASK).into()),
            IN_CAPSULE => self,
            _ => Self::new(UNSUPPORTED, 0, 0),
        }
    }

    /// Checks the claim against a capsule in which `received` bytes followed the command.
    #[inline(always)]
    pub fn check(&self, direction: Direction, received: u32) -> Result<Data, Status> {
        let rest = self.rest.get();
        match (rest >> TYPE_SHIFT) as u8 {
            kind @ (KEYED | KEYED_INVALIDATE) => match rest as u32 & KEYED_LENGTH_MASK {
                0 => Ok(Data::None),
                length if length > MAX_TRANSFER => Err(Status::INVALID_FIELD),
                length => Ok(Data::Keyed(Keyed {
                    address: self.address.get(),
                    length,
                    key: (rest >> KEYED_LENGTH_BITS) as u32,
                    invalidate: kind == KEYED_INVALIDATE,
                })),
            },
            IN_CAPSULE => self.check_in_capsule(direction, received),
            _ => Err(Status::SGL_TYPE),
        }
    }

    #[inline]
    fn check_in_capsule(&self, direction: Direction, received: u32) -> Result<Data, Status> {
        let (offset, length) = (self.address.get(), self.rest.get() as u32);
        let end = offset.saturating_add(length.into());
        if length == 0 {
            Ok(Data::None)
        } else if direction == Direction::ToHost {
            Err(Status::INVALID_FIELD)
        } else if end > IN_CAPSULE_BYTES.into() || !offset.is_multiple_of(4) {
            Err(Status::SGL_OFFSET)
        } else if end > received.into() {
            // The rest of the receive buffer holds an earlier command's bytes.
            Err(Status::SGL_LENGTH)
        } else {
            Ok(Data::InCapsule {
                offset: offset as u32,
                length,
            })
        }
    }
}
