//! The layout of PDUs, and those that a controller sends (TCP, section 3.6.2).

use core::fmt;
use core::ops::Deref;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::MAX_TRANSFER;
use crate::wire::Response;

/// The types of PDU (TCP, figure 10).
#[expect(missing_docs, reason = "the names are those of the specification")]
pub mod kind {
    pub const IC_REQUEST: u8 = 0;
    pub const IC_RESPONSE: u8 = 1;
    pub const H2C_TERMINATE: u8 = 2;
    pub const C2H_TERMINATE: u8 = 3;
    pub const COMMAND: u8 = 4;
    pub const RESPONSE: u8 = 5;
    pub const H2C_DATA: u8 = 6;
    pub const C2H_DATA: u8 = 7;
    pub const R2T: u8 = 9;
}

/// The bits of a PDU's flags. The two digests have the same bits in an ICReq's own field.
pub mod flag {
    /// A digest follows the header.
    pub const HEADER_DIGEST: u8 = 1;
    /// A digest follows the data.
    pub const DATA_DIGEST: u8 = 2;
    /// The transfer ends with this PDU.
    pub const LAST: u8 = 4;
}

/// The size of either digest.
pub const DIGEST_SIZE: usize = 4;
/// The size of an ICReq or ICResp, which have the longest header.
pub const IC_SIZE: usize = 128;

/// The start of every PDU (TCP, figure 19).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Common {
    /// One of [`kind`].
    pub kind: u8,
    /// Bits of [`flag`].
    pub flags: u8,
    /// The size of the header, without its digest.
    pub header_length: u8,
    /// Where the data starts, or zero if there is none.
    pub data_offset: u8,
    /// The size of the whole PDU.
    pub length: U32,
}

/// What follows [`Common`] in an ICReq or ICResp (TCP, figures 20 and 21).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Initialisation {
    /// Zero.
    pub version: U16,
    /// The sender wants data at a multiple of this many dwords, plus one.
    pub alignment: u8,
    /// The digest bits of [`flag`].
    pub digests: u8,
    /// A host's limit on R2Ts for a command, or a controller's on the data in one PDU.
    pub limit: U32,
}

/// What follows [`Common`] in an H2CData, a C2HData or an R2T (TCP, figures 26 to 28).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Transfer {
    /// The command that the data belongs to.
    pub command_id: U16,
    /// The controller's name for an R2T.
    pub tag: U16,
    /// Where in the command's data these bytes belong.
    pub offset: U32,
    /// How many there are.
    pub length: U32,
    /// Zero.
    pub reserved: U32,
}

/// A digest of bytes that come in pieces (TCP, section 3.3.1.1).
#[derive(Clone, Default)]
pub struct Digest(u32);

impl Digest {
    /// The digest of `bytes`, as it is sent.
    pub fn of(bytes: &[u8]) -> [u8; DIGEST_SIZE] {
        castagnoli::append(0, bytes).to_le_bytes()
    }

    /// Adds the next piece.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0 = castagnoli::append(self.0, bytes);
    }

    /// The digest, as it is sent.
    pub fn finish(self) -> [u8; DIGEST_SIZE] {
        self.0.to_le_bytes()
    }
}

/// A PDU as far as its data.
#[derive(Clone, Copy)]
pub struct Header {
    bytes: [u8; Self::MAX],
    len: usize,
}

impl Header {
    /// The size of the longest.
    pub const MAX: usize = 152;

    pub(super) const EMPTY: Self = Self {
        bytes: [0; Self::MAX],
        len: 0,
    };

    fn new(kind: u8, flags: u8, header_length: usize, data_offset: usize, length: usize) -> Self {
        let common = Common {
            kind,
            flags,
            header_length: header_length as u8,
            data_offset: data_offset as u8,
            length: (length as u32).into(),
        };
        let mut header = Self::EMPTY;
        header.push(common.as_bytes());
        header
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }
}

impl Deref for Header {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// What the two ends of a connection have agreed on (TCP, section 3.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// Whether a digest follows each header.
    pub header_digest: bool,
    /// Whether one follows all data.
    pub data_digest: bool,
    /// The other end wants data at a multiple of this many dwords, plus one. At most 31.
    pub alignment: u8,
}

impl Settings {
    /// An ICReq or an ICResp.
    pub fn initialisation(kind: u8, fields: Initialisation) -> Header {
        let mut header = Header::new(kind, 0, IC_SIZE, 0, IC_SIZE);
        header.push(fields.as_bytes());
        header.len = IC_SIZE;
        header
    }

    /// The answer to the ICReq that asked for these settings.
    pub fn acceptance(self) -> Header {
        let fields = Initialisation {
            version: 0.into(),
            alignment: 0,
            digests: self.flags(true),
            limit: MAX_TRANSFER.into(),
        };
        Self::initialisation(kind::IC_RESPONSE, fields)
    }

    /// The digest bits of a PDU.
    pub fn flags(self, has_data: bool) -> u8 {
        u8::from(self.header_digest) * flag::HEADER_DIGEST
            + u8::from(self.data_digest && has_data) * flag::DATA_DIGEST
    }

    /// A PDU whose header goes on with `fields`. The caller adds its data, and that data's digest.
    pub fn header(self, kind: u8, flags: u8, fields: &[u8], data_length: usize) -> Header {
        let header_length = size_of::<Common>() + fields.len();
        let digested = header_length + usize::from(self.header_digest) * DIGEST_SIZE;
        let (data_offset, length) = if data_length == 0 {
            (0, digested)
        } else {
            let offset = digested.next_multiple_of(4 * (usize::from(self.alignment) + 1));
            let digest = usize::from(self.data_digest) * DIGEST_SIZE;
            (offset, offset + data_length + digest)
        };
        let flags = flags | self.flags(data_length > 0);
        let mut header = Header::new(kind, flags, header_length, data_offset, length);
        header.push(fields);
        if self.header_digest {
            header.push(&Digest::of(&header));
        }
        header.len = header.len.max(data_offset);
        header
    }

    /// A response capsule (TCP, figure 25).
    pub fn response(self, response: &Response) -> Header {
        self.header(kind::RESPONSE, 0, response.as_bytes(), 0)
    }

    /// The header of `length` bytes of a command's data, from `offset`.
    pub fn data(self, command_id: u16, offset: usize, length: usize, is_last: bool) -> Header {
        let fields = Transfer::new(command_id, 0, offset as u32, length as u32);
        let flags = if is_last { flag::LAST } else { 0 };
        self.header(kind::C2H_DATA, flags, fields.as_bytes(), length)
    }
}

impl Transfer {
    /// Describes `length` bytes from `offset`.
    pub fn new(command_id: u16, tag: u16, offset: u32, length: u32) -> Self {
        Self {
            command_id: command_id.into(),
            tag: tag.into(),
            offset: offset.into(),
            length: length.into(),
            reserved: 0.into(),
        }
    }
}

/// A fault of the host's after which the stream cannot go on (TCP, section 3.5 and figure 23).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    /// The header's field at this offset is invalid.
    Field(usize),
    /// The PDU is out of turn.
    Sequence,
    /// The header does not have this digest.
    HeaderDigest([u8; DIGEST_SIZE]),
    /// The data is not what an R2T asked for next.
    OutOfRange,
    /// There is more data than one PDU may hold.
    TooLong,
    /// The ICReq's field at this offset asks for what is not supported.
    Unsupported(usize),
}

impl Termination {
    /// The C2HTermReq, which quotes what has been read of the `culprit`'s header.
    pub(super) fn pdu(self, culprit: &[u8]) -> Header {
        const HEADER_LENGTH: usize = 24;
        let (status, detail): (u16, u32) = match self {
            Self::Field(offset) => (1, offset as u32),
            Self::Sequence => (2, 0),
            Self::HeaderDigest(digest) => (3, u32::from_le_bytes(digest)),
            Self::OutOfRange => (4, 0),
            Self::TooLong => (5, 0),
            Self::Unsupported(offset) => (6, offset as u32),
        };
        let length = HEADER_LENGTH + culprit.len();
        let mut header = Header::new(kind::C2H_TERMINATE, 0, HEADER_LENGTH, 0, length);
        header.push(&status.to_le_bytes());
        header.push(&detail.to_le_bytes());
        header.len = HEADER_LENGTH;
        header.push(culprit);
        header
    }
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(0) => f.write_str("it does not speak NVMe/TCP: connect with -t tcp"),
            Self::Field(offset) => write!(f, "a PDU's header is invalid at byte {offset}"),
            Self::Sequence => f.write_str("a PDU is out of turn, or the queue is overfull"),
            Self::HeaderDigest(_) => f.write_str("a header's digest is wrong: check the network"),
            Self::OutOfRange => f.write_str("it sent data that was not asked for"),
            Self::TooLong => f.write_str("a PDU holds too much data"),
            Self::Unsupported(_) => f.write_str("it asks for another version of NVMe/TCP"),
        }
    }
}

const _: () = assert!(size_of::<Common>() == 8);
const _: () = assert!(size_of::<Initialisation>() == 8);
const _: () = assert!(size_of::<Transfer>() == 16);
