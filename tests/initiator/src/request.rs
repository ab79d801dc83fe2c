//! A command with its data, and what comes back.

use nvmf::wire::{Command, Response, Sgl, Status};

use crate::{Error, Result};

/// How a command's data travels. Over TCP, every way by RDMA means in PDUs of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carriage {
    /// After the command, in its capsule. Only for data that goes to the target.
    InCapsule,
    /// By RDMA, under a key that the host invalidates afterwards.
    Keyed,
    /// By RDMA, under a key that the response is asked to invalidate. This is the default.
    KeyedInvalidate,
    /// By RDMA, under a key that lasts as long as the queue. It costs the host least.
    LastingKey,
}

#[derive(Clone, Debug)]
pub(crate) enum Data {
    None,
    Send(Vec<u8>),
    Receive(usize),
    /// Bytes that only the caller fills in or looks at.
    Scratch(usize),
}

/// A command to post. Nothing checks that it makes sense.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request {
    /// The command. Posting sets its id and its SGL.
    pub command: Command,
    pub(crate) data: Data,
    pub(crate) carriage: Carriage,
    pub(crate) claimed_length: Option<u32>,
    pub(crate) forged_sgl: Option<Sgl>,
}

impl Request {
    /// A command without data, with every other field zero.
    pub fn new(opcode: u8) -> Self {
        Self {
            command: Command::new(opcode),
            data: Data::None,
            carriage: Carriage::KeyedInvalidate,
            claimed_length: None,
            forged_sgl: None,
        }
    }

    /// Sets the namespace id.
    pub fn namespace(mut self, id: u32) -> Self {
        self.command.namespace = id.into();
        self
    }

    /// Sets `bits` in command dword `N`, from 10 to 15, beside those that are set already.
    pub fn dword<const N: usize>(mut self, bits: u32) -> Self {
        self.command.dwords[N - 10] = (self.command.dword::<N>() | bits).into();
        self
    }

    /// Replaces the flags, which say whether the command is fused and how data is described.
    pub fn flags(mut self, flags: u8) -> Self {
        self.command.flags = flags;
        self
    }

    /// Offers the target these bytes.
    pub fn send(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            data: Data::Send(bytes.into()),
            ..self
        }
    }

    /// Offers the target room for `length` bytes, which the [`Reply`] then holds.
    pub fn receive(self, length: usize) -> Self {
        Self {
            data: Data::Receive(length),
            ..self
        }
    }

    /// Offers a buffer of `length` bytes that is not copied in or out. For load: see
    /// [`Queue::post_in_place`](crate::Queue::post_in_place).
    pub fn scratch(self, length: usize) -> Self {
        Self {
            data: Data::Scratch(length),
            ..self
        }
    }

    /// Chooses how the data travels.
    pub fn carried(self, carriage: Carriage) -> Self {
        Self { carriage, ..self }
    }

    /// Puts `length` in the SGL, whatever the data's true length.
    pub fn claim(self, length: u32) -> Self {
        Self {
            claimed_length: Some(length),
            ..self
        }
    }

    /// Sends `sgl` in place of the true one.
    pub fn forge(self, sgl: Sgl) -> Self {
        Self {
            forged_sgl: Some(sgl),
            ..self
        }
    }

    pub(crate) fn claimed_length(&self) -> u32 {
        self.claimed_length.unwrap_or(self.length() as u32)
    }

    pub(crate) fn length(&self) -> usize {
        match &self.data {
            Data::None => 0,
            Data::Send(bytes) => bytes.len(),
            Data::Receive(length) | Data::Scratch(length) => *length,
        }
    }
}

/// How a command ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// The response capsule.
    pub response: Response,
    /// The room that [`Request::receive`] offered. Bytes that the target did not write hold
    /// [`UNTOUCHED`](Self::UNTOUCHED).
    pub data: Vec<u8>,
    /// The key that the response invalidated. It is the command's own: any other is an error.
    pub invalidated: Option<u32>,
}

impl Reply {
    /// What a receive buffer holds before the target writes to it.
    pub const UNTOUCHED: u8 = 0xee;

    /// The id that [`Queue::post`](crate::Queue::post) gave the command.
    pub fn id(&self) -> u16 {
        self.response.command_id.get()
    }

    /// The status.
    pub fn status(&self) -> Status {
        self.response.status()
    }

    /// The result field.
    pub fn result(&self) -> u64 {
        self.response.result.get()
    }

    /// Turns any status but success into [`Error::Failed`].
    pub fn ok(self) -> Result<Self> {
        match self.status() {
            Status::SUCCESS => Ok(self),
            status => Err(Error::Failed {
                status,
                result: self.result(),
            }),
        }
    }
}
