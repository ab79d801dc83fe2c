//! A queue's way over TCP.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::ops::Range;

use erdma::smoltcp::iface::SocketHandle;
use erdma::smoltcp::phy;
use erdma::smoltcp::socket::tcp::State as SocketState;
use erdma::{Machine, Memory};
use nvmf::tcp::pdu::{Common, DIGEST_SIZE, Initialisation, Transfer, flag, kind};
use nvmf::tcp::{Digest, Settings};
use nvmf::wire::Response;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use crate::queue::Outstanding;
use crate::tls::Tls;
use crate::{Error, Host, Psk, Result, State};

/// Less than the largest transfer, so that one R2T gets several PDUs.
const MOST_DATA_IN_A_PDU: usize = 128 << 10;

pub(crate) struct Way {
    pub socket: SocketHandle,
    settings: Settings,
    tls: Option<Box<Tls>>,
    /// What has been posted, and the socket has yet to take.
    outbox: VecDeque<u8>,
    /// What has come, of which the first `taken` bytes have been dealt with.
    inbox: Vec<u8>,
    taken: usize,
}

impl Way {
    pub fn dial<M: Machine, C: phy::Device>(
        host: &Host<M, C>,
        target: SocketAddrV4,
        settings: Settings,
        psk: Option<&Psk>,
    ) -> Result<Self> {
        let fields = Initialisation {
            version: 0.into(),
            alignment: settings.alignment,
            digests: settings.flags(true),
            limit: 0.into(),
        };
        Ok(Self {
            socket: host.dial_socket(target)?,
            settings,
            outbox: (Settings::initialisation(kind::IC_REQUEST, fields).to_vec()).into(),
            tls: psk.map(|it| Tls::new(it).into()),
            inbox: Vec::new(),
            taken: 0,
        })
    }

    pub fn state<M: Machine, C>(&self, host: &Host<M, C>) -> State {
        match host.with_socket(self.socket, |socket| socket.state()) {
            SocketState::SynSent => State::Connecting,
            SocketState::Established => State::Open(Vec::new()),
            _ => State::Closed(erdma::Error::ConnectionClosed),
        }
    }

    /// Adds a PDU, whose data is that `range` of a buffer.
    pub fn post(
        &mut self,
        (kind, flags): (u8, u8),
        fields: &[u8],
        data: Option<(&Memory, Range<usize>)>,
    ) -> Result<()> {
        let mut bytes = vec![0; data.as_ref().map_or(0, |(_, range)| range.len())];
        if let Some((memory, range)) = data {
            memory.read(range.start, &mut bytes)?;
        }
        // The alignment that the host asks for is not the target's.
        let settings = Settings {
            alignment: 0,
            ..self.settings
        };
        (self.outbox).extend(&*settings.header(kind, flags, fields, bytes.len()));
        self.outbox.extend(&bytes);
        if settings.data_digest && !bytes.is_empty() {
            self.outbox.extend(Digest::of(&bytes));
        }
        Ok(())
    }

    /// Trades bytes with the socket. Returns whether any came.
    pub fn exchange<M: Machine, C>(&mut self, host: &Host<M, C>) -> bool {
        host.with_socket(self.socket, |socket| {
            let outbox = match &mut self.tls {
                Some(tls) => tls.seal(&mut self.outbox),
                None => &mut self.outbox,
            };
            while let Ok(sent @ 1..) = socket.send_slice(outbox.as_slices().0) {
                outbox.drain(..sent);
            }
            let has_news = socket.can_recv();
            if has_news {
                self.inbox.drain(..std::mem::take(&mut self.taken));
            }
            while socket.can_recv() {
                _ = socket.recv(|bytes| match &mut self.tls {
                    Some(tls) => (bytes.len(), tls.open(bytes, &mut self.inbox)),
                    None => (bytes.len(), self.inbox.extend_from_slice(bytes)),
                });
            }
            has_news
        })
    }

    /// Whether a whole PDU has come.
    pub fn has_pdu(&self) -> bool {
        self.next_pdu().is_some()
    }

    fn next_pdu(&self) -> Option<Common> {
        let waiting = &self.inbox[self.taken..];
        let (common, _) = Common::read_from_prefix(waiting).ok()?;
        (waiting.len() >= common.length.get() as usize).then_some(common)
    }

    /// Deals with the PDUs that have come, as far as the next response.
    pub fn next_response(
        &mut self,
        outstanding: &mut FxHashMap<u16, Outstanding>,
    ) -> Result<Option<Response>> {
        while let Some(common) = self.next_pdu() {
            let pdu = &self.inbox[self.taken..][..common.length.get() as usize];
            self.taken += pdu.len();
            let (fields, data) = open(self.settings, common, pdu)?;
            if common.kind == kind::IC_RESPONSE {
                continue;
            } else if common.kind == kind::RESPONSE {
                return read(fields).map(Some);
            }
            let transfer: Transfer = read(fields)?;
            let command = outstanding.get_mut(&transfer.command_id.get());
            let command = command.ok_or(Error::Protocol("a PDU for no outstanding command"))?;
            let (start, length) = (
                transfer.offset.get() as usize,
                transfer.length.get() as usize,
            );
            let buffer = (command.buffer.as_mut()).filter(|_| start == command.moved && length > 0);
            let buffer = buffer.ok_or(Error::Protocol("a transfer out of order"))?;
            command.moved += length;
            match common.kind {
                kind::C2H_DATA if length == data.len() => buffer.memory.write(start, data)?,
                kind::R2T => self.post_data(transfer, &buffer.memory)?,
                _ => return Err(Error::Protocol("a PDU that makes no sense")),
            }
        }
        Ok(None)
    }

    fn post_data(&mut self, asked: Transfer, memory: &Memory) -> Result<()> {
        let first = asked.offset.get() as usize;
        let end = first + asked.length.get() as usize;
        for start in (first..end).step_by(MOST_DATA_IN_A_PDU) {
            let range = start..end.min(start + MOST_DATA_IN_A_PDU);
            let fields = Transfer {
                offset: (start as u32).into(),
                length: (range.len() as u32).into(),
                ..asked
            };
            let flags = if range.end == end { flag::LAST } else { 0 };
            self.post(
                (kind::H2C_DATA, flags),
                fields.as_bytes(),
                Some((memory, range)),
            )?;
        }
        Ok(())
    }
}

fn read<T: FromBytes>(fields: &[u8]) -> Result<T> {
    T::read_from_bytes(fields).map_err(|_| Error::Protocol("a header of the wrong length"))
}

/// Checks a PDU, and gives the fields after its common header, and its data.
fn open(settings: Settings, common: Common, pdu: &[u8]) -> Result<(&[u8], &[u8])> {
    let (length, start) = (common.header_length.into(), common.data_offset.into());
    let fields = pdu.get(size_of::<Common>()..length);
    let fields = fields.ok_or(Error::Protocol("a PDU shorter than its header"))?;
    match common.kind {
        kind::C2H_TERMINATE => return Err(Error::Protocol("a termination request")),
        kind::IC_RESPONSE if fields.get(3) == Some(&settings.flags(true)) => {
            return Ok((fields, &[]));
        }
        _ => {}
    }
    let digest_size = usize::from(settings.data_digest && start > 0) * DIGEST_SIZE;
    let body = pdu.get(if start > 0 { start } else { pdu.len() }..);
    let parts = body.and_then(|it| it.split_at_checked(it.len().checked_sub(digest_size)?));
    let (data, digest) = parts.ok_or(Error::Protocol("a PDU shorter than its data's offset"))?;
    let is_sound = common.flags & !flag::LAST == settings.flags(start > 0)
        && usize::is_multiple_of(start, 4 * (usize::from(settings.alignment) + 1))
        && (!settings.header_digest || pdu[length..].starts_with(&Digest::of(&pdu[..length])))
        && (digest.is_empty() || digest == Digest::of(data));
    let opened = is_sound.then_some((fields, data));
    opened.ok_or(Error::Protocol(
        "a PDU with wrong flags, alignment or digests",
    ))
}
