//! One connection, and the commands outstanding on it.

use std::collections::VecDeque;
use std::net::SocketAddrV4;

use erdma::smoltcp::phy;
use erdma::{Machine, Memory};
use nvmf::tcp::Settings;
use nvmf::tcp::pdu::kind;
use nvmf::wire::{Command, Direction, RdmaRequest, Sgl};
use rustc_hash::FxHashMap;
use zerocopy::{FromZeros, IntoBytes};

use crate::buffer::{Buffer, Buffers};
use crate::request::Data;
use crate::{Carriage, Error, Host, Reply, Request, Result, rdma, tcp};

/// An odd step visits every id, and a large one soon exercises all sixteen bits.
const ID_STEP: u16 = 0x1001;

/// How to open a [`Queue`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueOptions {
    /// How many commands the host lets itself have outstanding, whatever it tells the target.
    pub entries: u16,
    /// What goes with an RDMA connection's request.
    pub private_data: Vec<u8>,
    /// If set, it connects over TCP and asks for these.
    pub tcp: Option<Settings>,
    /// If set too, it uses TLS.
    pub psk: Option<crate::Psk>,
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
            tcp: None,
            psk: None,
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
pub(crate) struct Outstanding {
    pub buffer: Option<Buffer>,
    /// How the buffer's window is open to the target, if it is.
    pub window: Option<Carriage>,
    /// How many bytes the reply takes from the buffer.
    read_back: usize,
    /// Over TCP, how many the target has sent or asked for.
    pub moved: usize,
}

enum Way<M> {
    Rdma(Box<rdma::Way<M>>),
    Tcp(tcp::Way),
}

/// One connection to a target. Dropping it disconnects.
pub struct Queue<M: Machine, C> {
    host: Host<M, C>,
    way: Way<M>,
    entries: usize,
    buffers: Buffers,
    outstanding: FxHashMap<u16, Outstanding>,
    replies: VecDeque<Reply>,
    last_id: u16,
}

impl<M: Machine, C: phy::Device> Queue<M, C> {
    /// Starts to connect. [`state`](Self::state) tells the outcome.
    pub fn dial(host: &Host<M, C>, target: SocketAddrV4, options: &QueueOptions) -> Result<Self> {
        Ok(Self {
            host: host.clone(),
            way: match options.tcp {
                None => Way::Rdma(Box::new(rdma::Way::dial(host, target, options)?)),
                Some(settings) => Way::Tcp(tcp::Way::dial(
                    host,
                    target,
                    settings,
                    options.psk.as_ref(),
                )?),
            },
            entries: options.entries.into(),
            buffers: Buffers::default(),
            outstanding: FxHashMap::default(),
            replies: VecDeque::new(),
            last_id: 0,
        })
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
        match &self.way {
            Way::Rdma(way) => self.host.state(way.connection),
            Way::Tcp(way) => way.state(&self.host),
        }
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
        // Over TCP, Linux sends a Fabrics command's data no other way.
        let must_be_in_capsule = matches!(self.way, Way::Tcp(_))
            && (command.fabrics_type().is_some() && command.direction() == Direction::FromHost);
        let outstanding = if matches!(request.data, Data::None) {
            let sgl = request.forged_sgl.unwrap_or(match self.way {
                Way::Rdma(_) => Sgl::none(),
                Way::Tcp(_) => Sgl::streamed(0),
            });
            self.post_raw(Command { sgl, ..command }.as_bytes())?;
            Outstanding::default()
        } else if request.carriage == Carriage::InCapsule || must_be_in_capsule {
            let buffer = self.fill(&request, Command::SIZE, fill)?;
            self.post_in_capsule(command, &request, buffer)?
        } else {
            let buffer = self.fill(&request, 0, fill)?;
            self.post_apart(command, &request, buffer)?
        };
        self.outstanding.insert(id, outstanding);
        Ok(id)
    }

    /// Posts a short capsule just as it is, and expects no response to it.
    pub fn post_raw(&mut self, capsule: &[u8]) -> Result<()> {
        match &mut self.way {
            Way::Rdma(way) => way.post_raw(capsule),
            Way::Tcp(way) => way.post((kind::COMMAND, 0), capsule, None),
        }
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
        let (length, sgl) = (
            request.length(),
            Sgl::in_capsule(0, request.claimed_length()),
        );
        command.sgl = request.forged_sgl.unwrap_or(sgl);
        match &mut self.way {
            Way::Rdma(way) => way.post_in_capsule(command, length, &mut buffer)?,
            Way::Tcp(way) => {
                let data = (&buffer.memory, Command::SIZE..Command::SIZE + length);
                way.post((kind::COMMAND, 0), command.as_bytes(), Some(data))?;
            }
        }
        Ok(Outstanding {
            buffer: Some(buffer),
            ..Outstanding::default()
        })
    }

    /// Posts a command whose data the target moves.
    fn post_apart(
        &mut self,
        mut command: Command,
        request: &Request,
        mut buffer: Buffer,
    ) -> Result<Outstanding> {
        let window = match &mut self.way {
            Way::Rdma(way) => way.post_keyed(command, request, &mut buffer)?,
            Way::Tcp(way) => {
                let sgl = Sgl::streamed(request.claimed_length());
                command.sgl = request.forged_sgl.unwrap_or(sgl);
                way.post((kind::COMMAND, 0), command.as_bytes(), None)?;
                None
            }
        };
        Ok(Outstanding {
            buffer: Some(buffer),
            window,
            read_back: match request.data {
                Data::Receive(length) => length,
                _ => 0,
            },
            moved: 0,
        })
    }

    /// Tells the adapter of everything posted so far with one doorbell, or gives it to the socket.
    pub fn ring(&mut self) {
        match &mut self.way {
            Way::Rdma(way) => way.ring(),
            Way::Tcp(way) => {
                way.exchange(&self.host);
                self.host.step();
            }
        }
    }

    /// Forgets a TCP connection's socket, and tells the target nothing.
    pub fn lose_socket(&mut self) {
        if let Way::Tcp(way) = &self.way {
            self.host.forget_socket(way.socket);
        }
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

    /// Whether anything has come since the last poll.
    pub fn has_news(&mut self) -> bool {
        match &mut self.way {
            Way::Rdma(way) => way.has_news(),
            Way::Tcp(way) => {
                self.host.step();
                way.exchange(&self.host) || way.has_pdu()
            }
        }
    }

    /// The machine that it is on.
    pub fn host(&self) -> &Host<M, C> {
        &self.host
    }

    /// Takes the next reply that has come, and lends `inspect` its command's buffer, in which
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
        let next = match &mut self.way {
            Way::Rdma(way) => way.next_response()?,
            Way::Tcp(way) => {
                way.exchange(&self.host);
                let response = way.next_response(&mut self.outstanding)?;
                // The answers to its R2Ts.
                way.exchange(&self.host);
                response.map(|response| (response, None))
            }
        };
        let Some((response, invalidated)) = next else {
            return Ok(None);
        };
        let command = self.outstanding.remove(&response.command_id.get());
        let command = command.ok_or(Error::Protocol("a response to no outstanding command"))?;
        if let Way::Rdma(way) = &mut self.way {
            way.close_window(&command, invalidated)?;
        }
        let mut data = vec![0; command.read_back];
        if let Some(buffer) = &command.buffer {
            buffer.memory.read(0, &mut data)?;
        }
        let reply = Reply {
            response,
            data,
            invalidated,
        };
        Ok(Some((reply, command.buffer)))
    }
}

impl<M: Machine, C> Drop for Queue<M, C> {
    fn drop(&mut self) {
        match &self.way {
            Way::Rdma(way) => self.host.hang_up(way.connection),
            Way::Tcp(way) => self.host.reset_socket(way.socket),
        }
    }
}
