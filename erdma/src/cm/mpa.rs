//! The one frame that each side sends before its adapter takes the connection.

use crate::abi::mpa::{
    CONGESTION_CONTROL_CUBIC, CONGESTION_CONTROL_MASK, FLAG_CRC, FLAG_MARKERS, FLAG_REJECT,
    MAX_PRIVATE_DATA, MpaHeader, REPLY_KEY, REQUEST_KEY, REVISION,
};
use crate::{Error, Result};
use alloc::vec::Vec;
use zerocopy::{FromBytes, IntoBytes};

const HEADER_SIZE: usize = size_of::<MpaHeader>();
pub(super) const MAX_FRAME_SIZE: usize = HEADER_SIZE + MAX_PRIVATE_DATA;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request,
    Accept,
    Reject,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub kind: Kind,
    pub cookie: u32,
    pub congestion_control: u8,
    pub private_data: Vec<u8>,
}

impl Frame {
    pub fn new(kind: Kind, cookie: u32, congestion_control: u8, data: &[u8]) -> Result<Self> {
        Error::check_limit("bytes of private data", data.len(), MAX_PRIVATE_DATA)?;
        Ok(Self {
            kind,
            cookie,
            congestion_control,
            private_data: data.into(),
        })
    }

    /// The bytes on the wire.
    pub fn size(&self) -> u32 {
        (HEADER_SIZE + self.private_data.len()) as u32
    }

    /// The congestion control to use with a peer that sent this frame.
    pub fn agree(&self, ours: u8) -> u8 {
        match self.congestion_control == ours {
            true => ours,
            false => CONGESTION_CONTROL_CUBIC,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let (key, flags) = match self.kind {
            Kind::Request => (REQUEST_KEY, 0),
            Kind::Accept => (REPLY_KEY, 0),
            Kind::Reject => (REPLY_KEY, FLAG_REJECT),
        };
        let header = MpaHeader {
            key,
            flags,
            revision: REVISION,
            private_length: (self.private_data.len() as u16).into(),
            cookie: self.cookie.into(),
            congestion_control: u32::from(self.congestion_control).into(),
        };
        [header.as_bytes(), &self.private_data].concat()
    }

    /// Parses all that the peer has sent so far. Gives `None` if more is to come.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>> {
        let Ok((header, private_data)) = MpaHeader::read_from_prefix(bytes) else {
            return Ok(None);
        };
        let kind = match header.key {
            REQUEST_KEY => Kind::Request,
            REPLY_KEY if header.flags & FLAG_REJECT == 0 => Kind::Accept,
            REPLY_KEY => Kind::Reject,
            _ => return Err(Error::Protocol("something other than an MPA frame")),
        };
        if header.revision != REVISION {
            return Err(Error::Protocol("an MPA revision that is not erdma's"));
        }
        if header.flags & (FLAG_MARKERS | FLAG_CRC) != 0 {
            return Err(Error::Protocol("a demand for MPA markers or CRCs"));
        }
        let length = usize::from(header.private_length.get());
        if length > MAX_PRIVATE_DATA {
            return Err(Error::Protocol("more than 256 bytes of private data"));
        }
        if private_data.len() > length {
            return Err(Error::Protocol("bytes after its MPA frame"));
        }
        Ok((private_data.len() == length).then(|| Self {
            kind,
            cookie: header.cookie.get(),
            congestion_control: (header.congestion_control.get() & CONGESTION_CONTROL_MASK) as u8,
            private_data: private_data.into(),
        }))
    }
}
