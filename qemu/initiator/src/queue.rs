//! One connection, and the commands outstanding on it.

use std::collections::VecDeque;
use std::net::SocketAddrV4;

use erdma::cm::ConnectionId;
use erdma::smoltcp::phy;
use erdma::{Access, Completion, Cq, Machine, Memory, Payload, Qp, Region, Request as Work};
use nvmf::wire::{Command, Direction, Keyed, RdmaRequest, Response, Sgl};
use rustc_hash::FxHashMap;
use zerocopy::{FromZeros, IntoBytes};

use crate::buffer::{Buffer, Buffers};
use crate::request::Data;
use crate::{Carriage, Error, Host, Reply, Request, Result};

/// An odd step visits every id, and a large one soon exercises all sixteen bits.
const ID_STEP: u16 = 0x1001;
/// A command's registration, send and invalidation together take less than two large requests.
const WORK_PER_COMMAND: usize = 2;

/// How to open a [`Queue`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueOptions {
    /// How many commands the host lets itself have outstanding, whatever it tells the target.
    pub entries: u16,
    /// What goes with the connection request.
    pub private_data: Vec<u8>,
}

impl QueueOptions {
    /// What Linux sends for a queue of `entries`. An admin queue has both ids zero.
    pub fn new(queue_id: u16, entries: u16, controller_id: u16) -> Self {
        let request = RdmaRequest {
            queue_id: queue_id.into(),
            receive_entries: entries.into(),
            send_entries_minus_one: entries.wrapping_sub(1).into(),
            controller_id: controller_id.into(),
            ..RdmaRequest::new_zeroed()
        };
        Self {
            entries,
            private_data: request.as_bytes().into(),
        }
    }
}

/// How far a connection has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// The target has not answered yet.
    Connecting,
    /// The target accepted it, with this private data.
    Open(Vec<u8>),
    /// The target refused it, with this private data.
    Rejected(Vec<u8>),
    /// It ended, or could not be made.
    Closed(erdma::Error),
}

/// What an outstanding command holds.
#[derive(Default)]
struct Outstanding {
    buffer: Option<Buffer>,
    /// How the buffer's window is open to the target, if it is.
    window: Option<Carriage>,
    /// How many bytes the reply takes from the buffer.
    read_back: usize,
}

/// One RDMA connection to a target. Dropping it disconnects.
pub struct Queue<M: Machine, C> {
    host: Host<M, C>,
    connection: ConnectionId,
    qp: Qp<M>,
    cq: Cq<M>,
    /// The completion that [`has_news`](Self::has_news) found.
    news: Option<Completion>,
    entries: usize,
    responses: Memory,
    responses_region: Region,
    buffers: Buffers,
    outstanding: FxHashMap<u16, Outstanding>,
    replies: VecDeque<Reply>,
    last_id: u16,
}

impl<M: Machine, C: phy::Device> Queue<M, C> {
    /// Starts to connect. [`state`](Self::state) tells the outcome.
    pub fn dial(host: &Host<M, C>, target: SocketAddrV4, options: &QueueOptions) -> Result<Self> {
        let entries = usize::from(options.entries);
        let (qp, cq) = host.endpoint().create_queues(entries * WORK_PER_COMMAND)?;
        let (responses, responses_region) =
            (host.endpoint()).create_buffer(entries * Response::SIZE, Access::LOCAL_WRITE)?;
        let mut queue = Self {
            host: host.clone(),
            connection: host.dial(qp.handle(), target, &options.private_data)?,
            qp,
            cq,
            news: None,
            entries,
            responses,
            responses_region,
            buffers: Buffers::default(),
            outstanding: FxHashMap::default(),
            replies: VecDeque::new(),
            last_id: 0,
        };
        (0..entries).try_for_each(|slot| queue.post_receive(slot))?;
        queue.ring();
        Ok(queue)
    }

    /// Connects, and waits until the target accepts.
    pub fn open(host: &Host<M, C>, target: SocketAddrV4, options: &QueueOptions) -> Result<Self> {
        let queue = Self::dial(host, target, options)?;
        queue.wait_open()?;
        Ok(queue)
    }

    pub(crate) fn wait_open(&self) -> Result<()> {
        self.host
            .wait("a connection", || Ok(self.is_open()?.then_some(())))
    }

    /// How far the connection had come at the last [`Host::step`].
    pub fn state(&self) -> State {
        self.host.state(self.connection)
    }

    fn is_open(&self) -> Result<bool> {
        match self.state() {
            State::Connecting => Ok(false),
            State::Open(_) => Ok(true),
            State::Rejected(private_data) => Err(Error::Rejected(private_data)),
            State::Closed(cause) => Err(Error::Disconnected(cause)),
        }
    }

    /// How many more commands can be posted.
    pub fn room(&self) -> usize {
        self.entries - self.outstanding.len()
    }

    /// Adds a command to the next [`ring`](Self::ring), and gives its id.
    pub fn post(&mut self, request: Request) -> Result<u16> {
        self.post_in_place(request, |_, _| Ok(()))
    }

    /// As [`post`](Self::post), but `fill` may first write [scratch](Request::scratch) bytes. It
    /// gets the command's buffer, and the offset at which they start.
    pub fn post_in_place(
        &mut self,
        request: Request,
        fill: impl FnOnce(&mut Memory, usize) -> Result<()>,
    ) -> Result<u16> {
        if self.room() == 0 {
            return Err(Error::QueueFull);
        }
        let id = self.next_id();
        let command = Command {
            id: id.into(),
            ..request.command
        };
        let outstanding = match (&request.data, request.carriage) {
            (Data::None, _) => {
                let sgl = request.forged_sgl.unwrap_or(Sgl::none());
                self.post_raw(Command { sgl, ..command }.as_bytes())?;
                Outstanding::default()
            }
            (_, Carriage::InCapsule) => {
                let buffer = self.fill(&request, Command::SIZE, fill)?;
                self.post_in_capsule(command, &request, buffer)?
            }
            _ => {
                let buffer = self.fill(&request, 0, fill)?;
                self.post_keyed(command, &request, buffer)?
            }
        };
        self.outstanding.insert(id, outstanding);
        Ok(id)
    }

    /// Posts a short capsule just as it is, and expects no response to it.
    pub fn post_raw(&mut self, capsule: &[u8]) -> Result<()> {
        Ok(self
            .qp
            .post(Work::send(Payload::Inline(capsule)).signalled())?)
    }

    fn next_id(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id.wrapping_add(ID_STEP);
            if !self.outstanding.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    /// A buffer with the request's data at `offset`.
    fn fill(
        &mut self,
        request: &Request,
        offset: usize,
        fill_scratch: impl FnOnce(&mut Memory, usize) -> Result<()>,
    ) -> Result<Buffer> {
        let mut buffer = self.buffers.take(
            &mut self.host.endpoint(),
            offset + request.length(),
            request.carriage == Carriage::LastingKey,
        )?;
        match &request.data {
            Data::Send(bytes) => buffer.memory.write(offset, bytes)?,
            Data::Receive(length) => buffer
                .memory
                .write(offset, &vec![Reply::UNTOUCHED; *length])?,
            Data::Scratch(_) => fill_scratch(&mut buffer.memory, offset)?,
            Data::None => {}
        }
        Ok(buffer)
    }

    fn post_in_capsule(
        &mut self,
        mut command: Command,
        request: &Request,
        mut buffer: Buffer,
    ) -> Result<Outstanding> {
        let length = request.claimed_length.unwrap_or(request.length() as u32);
        command.sgl = request.forged_sgl.unwrap_or(Sgl::in_capsule(0, length));
        buffer.memory.write(0, command.as_bytes())?;
        let capsule = buffer.region.sge(..Command::SIZE + request.length())?;
        self.qp.post(Work::send(&capsule).signalled())?;
        Ok(Outstanding {
            buffer: Some(buffer),
            ..Outstanding::default()
        })
    }

    fn post_keyed(
        &mut self,
        mut command: Command,
        request: &Request,
        mut buffer: Buffer,
    ) -> Result<Outstanding> {
        let (access, read_back) = match (&request.data, command.direction()) {
            (Data::Receive(length), _) => (Access::REMOTE_WRITE | Access::LOCAL_WRITE, *length),
            (Data::Scratch(_), Direction::ToHost) => {
                (Access::REMOTE_WRITE | Access::LOCAL_WRITE, 0)
            }
            _ => (Access::REMOTE_READ, 0),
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
            length: request.claimed_length.unwrap_or(request.length() as u32),
            key: remote.key,
            invalidate: request.carriage == Carriage::KeyedInvalidate,
        }));
        self.post_raw(command.as_bytes())?;
        Ok(Outstanding {
            buffer: Some(buffer),
            window,
            read_back,
        })
    }

    /// Tells the adapter of everything posted so far, with one doorbell.
    pub fn ring(&mut self) {
        self.qp.ring();
    }

    /// Posts a command and rings.
    pub fn submit(&mut self, request: Request) -> Result<u16> {
        let id = self.post(request)?;
        self.ring();
        Ok(id)
    }

    /// Takes the oldest reply. Once the connection has ended and none is left, this fails.
    pub fn poll(&mut self) -> Result<Option<Reply>> {
        self.poll_for(|_| true)
    }

    /// Whether the adapter has reported anything since the last poll.
    pub fn has_news(&mut self) -> bool {
        self.news = self.news.take().or_else(|| self.cq.poll());
        self.news.is_some()
    }

    /// Takes the next reply from the adapter, and lends `inspect` its command's buffer, in which
    /// keyed data starts at 0. It passes over the replies that other calls have kept for later.
    pub fn poll_in_place<T>(
        &mut self,
        inspect: impl FnOnce(Reply, Option<&Memory>) -> T,
    ) -> Result<Option<T>> {
        let Some((reply, buffer)) = self.next_reply()? else {
            return self.is_open().map(|_| None);
        };
        let finding = inspect(reply, buffer.as_ref().map(|buffer| &buffer.memory));
        self.buffers.give_back(buffer);
        Ok(Some(finding))
    }

    /// Waits for the reply to command `id`. Other replies are kept for later.
    pub fn wait(&mut self, id: u16) -> Result<Reply> {
        let host = self.host.clone();
        host.wait("a response", || self.poll_for(|reply| reply.id() == id))
    }

    /// Sends a command and waits for its reply, whatever the status.
    pub fn execute(&mut self, request: Request) -> Result<Reply> {
        let id = self.submit(request)?;
        self.wait(id)
    }

    /// Sends a command and waits for it to succeed.
    pub fn run(&mut self, request: Request) -> Result<Reply> {
        self.execute(request)?.ok()
    }

    fn poll_for(&mut self, wanted: impl Fn(&Reply) -> bool) -> Result<Option<Reply>> {
        while let Some((reply, buffer)) = self.next_reply()? {
            self.replies.push_back(reply);
            self.buffers.give_back(buffer);
        }
        match self.replies.iter().position(wanted) {
            Some(index) => Ok(self.replies.remove(index)),
            None => self.is_open().map(|_| None),
        }
    }

    fn next_reply(&mut self) -> Result<Option<(Reply, Option<Buffer>)>> {
        while let Some(completion) = self.news.take().or_else(|| self.cq.poll()) {
            let slot = self.qp.complete(&completion)?;
            // A failure stops the QP, which the connection's state soon shows.
            if completion.queue() == erdma::Queue::Receive && completion.status().is_ok() {
                return self.take_response(slot as usize, &completion).map(Some);
            }
        }
        Ok(None)
    }

    fn take_response(
        &mut self,
        slot: usize,
        completion: &Completion,
    ) -> Result<(Reply, Option<Buffer>)> {
        if completion.length() as usize != Response::SIZE {
            return Err(Error::Protocol("a response of the wrong length"));
        }
        let response: Response = self.responses.read_value(slot * Response::SIZE)?;
        self.post_receive(slot)?;
        let command = self.outstanding.remove(&response.command_id.get());
        let command = command.ok_or(Error::Protocol("a response to no outstanding command"))?;
        let invalidated = completion.invalidated_key();
        self.close_window(&command, invalidated)?;
        let mut data = vec![0; command.read_back];
        if let Some(buffer) = &command.buffer {
            buffer.memory.read(0, &mut data)?;
        }
        let reply = Reply {
            response,
            data,
            invalidated,
        };
        Ok((reply, command.buffer))
    }

    /// Makes sure that the command's key is dead before any later command starts.
    fn close_window(&mut self, command: &Outstanding, invalidated: Option<u32>) -> Result<()> {
        let window = command
            .window
            .zip(command.buffer.as_ref().map(|buffer| &buffer.window));
        match (window, invalidated) {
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

impl<M: Machine, C> Drop for Queue<M, C> {
    fn drop(&mut self) {
        self.host.hang_up(self.connection);
    }
}
