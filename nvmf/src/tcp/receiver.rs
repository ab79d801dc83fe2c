//! Reads a host's PDUs, and holds them to the state of the connection
//! (TCP, sections 3.1, 3.3 and 3.5).

use alloc::vec;
use alloc::vec::Vec;
use core::mem::{offset_of, take};

use zerocopy::{FromBytes, IntoBytes};

use super::pdu::{Common, DIGEST_SIZE, IC_SIZE, Initialisation, Transfer, flag, kind};
use super::{Digest, Header, MAX_CAPSULE_DATA, Settings, Termination};
use crate::MAX_TRANSFER;
use crate::wire::Command;

const COMMON: usize = size_of::<Common>();
const MAX_ALIGNMENT: u8 = 31;

/// A step in the stream. A command has its slot from [`Command`](Self::Command) until
/// [`Receiver::release`].
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Received<'a> {
    /// A good ICReq. Answer with [`Settings::acceptance`].
    Initialised,
    /// A capsule begins. Its SGL is [`for_stream`](crate::wire::Sgl::for_stream).
    Command { slot: u16, command: Command },
    /// The capsule's data from `offset`.
    CapsuleData {
        slot: u16,
        offset: u32,
        bytes: &'a [u8],
    },
    /// The capsule is whole. Unless it `is_intact`, its data does not match its digest.
    Capsule {
        slot: u16,
        data_bytes: u32,
        is_intact: bool,
    },
    /// From `offset`, data that [`Receiver::ask_for_data`] asked for, and no more than that.
    Data {
        slot: u16,
        offset: u32,
        bytes: &'a [u8],
    },
    /// All of it has come. Unless it `is_intact`, some does not match its digest.
    Transfer { slot: u16, is_intact: bool },
    /// The host gives the connection up.
    Farewell,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    command_id: u16,
    /// The bytes that an R2T has asked for, until they have all come.
    wanted: u32,
    received: u32,
    is_damaged: bool,
    /// The high byte of its transfer tag (TTAG). It is zero until a transfer is abandoned.
    generation: u8,
}

/// What is left of a PDU after its header.
struct Body {
    slot: u16,
    is_capsule: bool,
    /// Whether it belongs to a transfer that was abandoned.
    is_unwanted: bool,
    padding: usize,
    /// Where in the command's data the next byte belongs, and where this PDU's end.
    offset: u32,
    end: u32,
    digest: Option<Digest>,
}

/// The controller's end of one connection.
pub struct Receiver {
    settings: Option<Settings>,
    /// As much of a header as has come, and later of its data's digest.
    gathered: Header,
    body: Option<Body>,
    slots: Vec<Slot>,
    free: Vec<u16>,
}

impl Default for Receiver {
    /// It has one slot, for the command that says how deep the queue is.
    fn default() -> Self {
        Self {
            settings: None,
            gathered: Header::EMPTY,
            body: None,
            slots: vec![Slot::default()],
            free: vec![0],
        }
    }
}

impl Receiver {
    /// What the ICReq has asked for.
    pub fn settings(&self) -> Settings {
        self.settings.unwrap_or_default()
    }

    /// Adds slots until there are `depth`.
    pub fn deepen(&mut self, depth: u16) {
        let count = self.slots.len() as u16;
        self.free.splice(..0, (count..depth).rev());
        self.slots.resize(depth.max(count).into(), Slot::default());
    }

    /// The R2T for all `length` bytes, at least one, of the command in `slot`.
    pub fn ask_for_data(&mut self, slot: u16, length: u32) -> Header {
        let asking = &mut self.slots[usize::from(slot)];
        asking.wanted = length;
        let tag = u16::from_le_bytes([slot as u8, asking.generation]);
        let fields = Transfer::new(asking.command_id, tag, 0, length);
        self.settings().header(kind::R2T, 0, fields.as_bytes(), 0)
    }

    /// Stops waiting for the data that was asked for in `slot`. If it still comes, it is dropped.
    pub fn abandon(&mut self, slot: u16) {
        let asking = &mut self.slots[usize::from(slot)];
        (asking.wanted, asking.generation) = (0, asking.generation % u8::MAX + 1);
        if let Some(body) = self
            .body
            .as_mut()
            .filter(|it| it.slot == slot && !it.is_capsule)
        {
            body.is_unwanted = true;
        }
    }

    /// Frees the slot of a command whose capsule, and any data that was asked for, is whole.
    pub fn release(&mut self, slot: u16) {
        self.free.push(slot);
    }

    /// The PDU that tells the host why [`next`](Self::next) has failed.
    pub fn termination(&self, why: Termination) -> Header {
        why.pdu(&self.gathered)
    }

    /// Takes bytes from `input` as far as the next step. `None` means that it took them all.
    /// After an error or a [`Received::Farewell`], the stream is not to be read on.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Received<'a>>, Termination> {
        loop {
            let step = if self.body.is_some() {
                self.next_in_body(input)
            } else {
                self.next_in_header(input)?
            };
            if step.is_some() || input.is_empty() {
                return Ok(step);
            }
        }
    }

    /// Returns whether `size` bytes are there.
    fn gather(&mut self, size: usize, input: &mut &[u8]) -> bool {
        let missing = size.saturating_sub(self.gathered.len());
        self.gathered.push(split_off(input, missing));
        self.gathered.len() >= size
    }

    fn field<T: FromBytes>(&self, offset: usize) -> T {
        let read = T::read_from_prefix(&self.gathered[offset..]);
        read.map_or_else(|_| T::new_zeroed(), |(value, _)| value)
    }

    fn next_in_header(
        &mut self,
        input: &mut &[u8],
    ) -> Result<Option<Received<'static>>, Termination> {
        if !self.gather(COMMON, input) {
            return Ok(None);
        }
        let common: Common = self.field(0);
        if common.kind == kind::H2C_TERMINATE {
            return Ok(Some(Received::Farewell));
        }
        let length = self.header_length(common)?;
        let has_digest = self.settings().header_digest;
        if !self.gather(length + usize::from(has_digest) * DIGEST_SIZE, input) {
            return Ok(None);
        }
        if has_digest && self.gathered[length..] != Digest::of(&self.gathered[..length]) {
            return Err(Termination::HeaderDigest(self.field(length)));
        }
        let step = match common.kind {
            kind::IC_REQUEST => Some(self.initialise(common)?),
            kind::COMMAND => Some(self.begin_capsule(common)?),
            _ => self.begin_data(common).map(|()| None)?,
        };
        self.gathered.clear();
        Ok(step)
    }

    fn header_length(&self, common: Common) -> Result<usize, Termination> {
        let length = match (common.kind, self.settings) {
            (kind::IC_REQUEST, None) => IC_SIZE,
            (kind::COMMAND, Some(_)) => COMMON + Command::SIZE,
            (kind::H2C_DATA, Some(_)) => COMMON + size_of::<Transfer>(),
            (kind::IC_REQUEST | kind::COMMAND | kind::H2C_DATA, _) => {
                return Err(Termination::Sequence);
            }
            _ => return Err(Termination::Field(offset_of!(Common, kind))),
        };
        let claims_digest = common.flags & flag::HEADER_DIGEST != 0;
        if usize::from(common.header_length) != length {
            Err(Termination::Field(offset_of!(Common, header_length)))
        } else if (self.settings).is_some_and(|it| it.header_digest != claims_digest) {
            Err(Termination::Field(offset_of!(Common, flags)))
        } else {
            Ok(length)
        }
    }

    fn initialise(&mut self, common: Common) -> Result<Received<'static>, Termination> {
        let request: Initialisation = self.field(COMMON);
        if common.length != IC_SIZE as u32 {
            return Err(Termination::Field(offset_of!(Common, length)));
        } else if request.version != 0 {
            return Err(Termination::Unsupported(COMMON));
        } else if request.alignment > MAX_ALIGNMENT {
            let offset = COMMON + offset_of!(Initialisation, alignment);
            return Err(Termination::Field(offset));
        }
        self.settings = Some(Settings {
            header_digest: request.digests & flag::HEADER_DIGEST != 0,
            data_digest: request.digests & flag::DATA_DIGEST != 0,
            alignment: request.alignment,
        });
        Ok(Received::Initialised)
    }

    /// The body that the header announces, as if for slot 0 and the start of a command's data.
    fn measure(&self, common: Common) -> Result<Body, Termination> {
        let (header, length) = (self.gathered.len(), common.length.get() as usize);
        let mut body = Body {
            slot: 0,
            is_capsule: common.kind == kind::COMMAND,
            is_unwanted: false,
            padding: 0,
            offset: 0,
            end: 0,
            digest: None,
        };
        if length == header {
            return Ok(body);
        }
        let (start, has_digest) = (common.data_offset.into(), self.settings().data_digest);
        let empty = usize::max(start, header) + usize::from(has_digest) * DIGEST_SIZE;
        if length <= empty {
            return Err(Termination::Field(offset_of!(Common, length)));
        } else if start < header || !usize::is_multiple_of(start, 4) {
            return Err(Termination::Field(offset_of!(Common, data_offset)));
        } else if has_digest != (common.flags & flag::DATA_DIGEST != 0) {
            return Err(Termination::Field(offset_of!(Common, flags)));
        }
        (body.padding, body.end) = (start - header, (length - empty) as u32);
        body.digest = has_digest.then(Digest::default);
        Ok(body)
    }

    fn begin_capsule(&mut self, common: Common) -> Result<Received<'static>, Termination> {
        let body = self.measure(common)?;
        if body.end > MAX_CAPSULE_DATA {
            return Err(Termination::TooLong);
        }
        let slot = self.free.pop().ok_or(Termination::Sequence)?;
        let mut command: Command = self.field(COMMON);
        command.sgl = command.sgl.for_stream();
        self.slots[usize::from(slot)] = Slot {
            command_id: command.id.get(),
            generation: self.slots[usize::from(slot)].generation,
            ..Slot::default()
        };
        self.body = Some(Body { slot, ..body });
        Ok(Received::Command { slot, command })
    }

    /// The slot and the data's length of a capsule that has begun and is not yet whole.
    pub fn open_capsule(&self) -> Option<(u16, u32)> {
        let capsule = self.body.as_ref().filter(|it| it.is_capsule);
        capsule.map(|it| (it.slot, it.end))
    }

    fn begin_data(&mut self, common: Common) -> Result<(), Termination> {
        let invalid = |offset| Termination::Field(COMMON + offset);
        let (body, transfer) = (self.measure(common)?, self.field::<Transfer>(COMMON));
        let [slot, generation] = transfer.tag.get().to_le_bytes();
        let (slot, offset, length) = (u16::from(slot), transfer.offset.get(), body.end);
        let named = self.slots.get(usize::from(slot));
        if named.is_some_and(|it| it.generation != 0 && it.generation != generation)
            && (1..=MAX_TRANSFER).contains(&length)
        {
            self.body = Some(Body {
                is_unwanted: true,
                ..body
            });
            return Ok(());
        }
        let asking = named.filter(|it| it.wanted > 0 && it.generation == generation);
        let asking = asking.ok_or(invalid(offset_of!(Transfer, tag)))?;
        if transfer.command_id != asking.command_id {
            return Err(invalid(offset_of!(Transfer, command_id)));
        } else if length == 0 || transfer.length != length {
            return Err(invalid(offset_of!(Transfer, length)));
        } else if length > MAX_TRANSFER {
            return Err(Termination::TooLong);
        } else if offset != asking.received || length > asking.wanted - offset {
            return Err(Termination::OutOfRange);
        }
        self.body = Some(Body {
            slot,
            offset,
            end: offset + length,
            ..body
        });
        Ok(())
    }

    fn next_in_body<'a>(&mut self, input: &mut &'a [u8]) -> Option<Received<'a>> {
        let body = self.body.as_mut()?;
        body.padding -= split_off(input, body.padding).len();
        let (slot, offset) = (body.slot, body.offset);
        if offset == body.end {
            return self.end_body(input);
        }
        let bytes = split_off(input, (body.end - offset) as usize);
        body.offset += bytes.len() as u32;
        body.digest.iter_mut().for_each(|it| it.update(bytes));
        (!bytes.is_empty() && !body.is_unwanted).then_some(match body.is_capsule {
            true => Received::CapsuleData {
                slot,
                offset,
                bytes,
            },
            false => Received::Data {
                slot,
                offset,
                bytes,
            },
        })
    }

    fn end_body(&mut self, input: &mut &[u8]) -> Option<Received<'static>> {
        if self.body.as_ref()?.digest.is_some() && !self.gather(DIGEST_SIZE, input) {
            return None;
        }
        let body = self.body.take()?;
        let is_intact = body.digest.is_none_or(|it| it.finish() == *self.gathered);
        self.gathered.clear();
        let slot = body.slot;
        if body.is_unwanted {
            return None;
        }
        if body.is_capsule {
            return Some(Received::Capsule {
                slot,
                data_bytes: body.end,
                is_intact,
            });
        }
        let asking = &mut self.slots[usize::from(slot)];
        asking.received = body.end;
        asking.is_damaged |= !is_intact;
        (asking.received == asking.wanted).then(|| {
            (asking.wanted, asking.received) = (0, 0);
            let is_intact = !take(&mut asking.is_damaged);
            Received::Transfer { slot, is_intact }
        })
    }
}

/// Takes up to `most` bytes from the front of `input`.
fn split_off<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (front, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    front
}
