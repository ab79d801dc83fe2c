//! A queue's way over RDMA.

use std::net::SocketAddrV4;

use erdma::cm::ConnectionId;
use erdma::smoltcp::phy;
use erdma::{Access, Completion, Cq, Machine, Memory, Payload, Qp, Region, Request as Work};
use nvmf::wire::{Command, Direction, Keyed, Response, Sgl};
use zerocopy::IntoBytes;

use crate::buffer::Buffer;
use crate::queue::Outstanding;
use crate::request::Data;
use crate::{Carriage, Error, Host, QueueOptions, Request, Result};

/// A command's registration, send and invalidation together take less than two large requests.
const WORK_PER_COMMAND: usize = 2;

pub(crate) struct Way<M> {
    pub connection: ConnectionId,
    qp: Qp<M>,
    cq: Cq<M>,
    /// The completion that [`has_news`](Self::has_news) found.
    news: Option<Completion>,
    responses: Memory,
    responses_region: Region,
}

impl<M: Machine> Way<M> {
    pub fn dial<C: phy::Device>(
        host: &Host<M, C>,
        target: SocketAddrV4,
        options: &QueueOptions,
    ) -> Result<Self> {
        let entries = usize::from(options.entries);
        let (qp, cq) = host.endpoint().create_queues(entries * WORK_PER_COMMAND)?;
        let (responses, responses_region) =
            (host.endpoint()).create_buffer(entries * Response::SIZE, Access::LOCAL_WRITE)?;
        let mut way = Self {
            connection: host.dial(qp.handle(), target, &options.private_data)?,
            qp,
            cq,
            news: None,
            responses,
            responses_region,
        };
        (0..entries).try_for_each(|slot| way.post_receive(slot))?;
        way.ring();
        Ok(way)
    }

    pub fn post_raw(&mut self, capsule: &[u8]) -> Result<()> {
        let send = Work::send(Payload::Inline(capsule));
        Ok(self.qp.post(send.signalled())?)
    }

    /// The command's data is in `buffer`, behind room for the command.
    pub fn post_in_capsule(
        &mut self,
        command: Command,
        length: usize,
        buffer: &mut Buffer,
    ) -> Result<()> {
        buffer.memory.write(0, command.as_bytes())?;
        let capsule = buffer.region.sge(..Command::SIZE + length)?;
        Ok(self.qp.post(Work::send(&capsule).signalled())?)
    }

    /// Gives how the buffer's window is open to the target, if it is.
    pub fn post_keyed(
        &mut self,
        mut command: Command,
        request: &Request,
        buffer: &mut Buffer,
    ) -> Result<Option<Carriage>> {
        let access = match (&request.data, command.direction()) {
            (Data::Receive(_), _) | (Data::Scratch(_), Direction::ToHost) => {
                Access::REMOTE_WRITE | Access::LOCAL_WRITE
            }
            _ => Access::REMOTE_READ,
        };
        let window = Some(request.carriage).filter(|&how| how != Carriage::LastingKey);
        let remote = if window.is_some() {
            (buffer.window).map(&buffer.memory, ..request.length(), access)?;
            self.qp.post(Work::register(&buffer.window))?;
            buffer.window.remote()
        } else {
            buffer.region.remote()
        };
        command.sgl = request.forged_sgl.unwrap_or(Sgl::keyed(Keyed {
            address: remote.address,
            length: request.claimed_length(),
            key: remote.key,
            invalidate: request.carriage == Carriage::KeyedInvalidate,
        }));
        self.post_raw(command.as_bytes())?;
        Ok(window)
    }

    pub fn ring(&mut self) {
        self.qp.ring();
    }

    pub fn has_news(&mut self) -> bool {
        self.news = self.news.take().or_else(|| self.cq.poll());
        self.news.is_some()
    }

    /// The next response, and the key that it invalidated.
    pub fn next_response(&mut self) -> Result<Option<(Response, Option<u32>)>> {
        while let Some(completion) = self.news.take().or_else(|| self.cq.poll()) {
            let slot = self.qp.complete(&completion)? as usize;
            // A failure stops the QP, which the connection's state soon shows.
            if completion.queue() == erdma::Queue::Receive && completion.status().is_ok() {
                if completion.length() as usize != Response::SIZE {
                    return Err(Error::Protocol("a response of the wrong length"));
                }
                let response = self.responses.read_value(slot * Response::SIZE)?;
                self.post_receive(slot)?;
                return Ok(Some((response, completion.invalidated_key())));
            }
        }
        Ok(None)
    }

    /// Makes sure that the command's key is dead before any later command starts.
    pub fn close_window(&mut self, command: &Outstanding, invalidated: Option<u32>) -> Result<()> {
        let window = command.buffer.as_ref().map(|buffer| &buffer.window);
        match (command.window.zip(window), invalidated) {
            (None, None) => Ok(()),
            (Some((_, window)), None) => Ok(self.qp.post(Work::invalidate(window))?),
            (Some((Carriage::KeyedInvalidate, window)), Some(key)) if key == window.key() => Ok(()),
            (_, Some(_)) => Err(Error::Protocol("an invalidation that was not asked for")),
        }
    }

    fn post_receive(&mut self, slot: usize) -> Result<()> {
        let start = slot * Response::SIZE;
        let room = self.responses_region.sge(start..start + Response::SIZE)?;
        Ok(self.qp.post_receive(room, slot as u32)?)
    }
}
