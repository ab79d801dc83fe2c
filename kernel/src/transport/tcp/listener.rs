//! Takes TCP connections as far as their first command, closes them, and knows where each one is.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use erdma::Machine;
use nvmf::QueueId;
use nvmf::tcp::{Received, Receiver};
use nvmf::wire::Command;
use smoltcp::phy;
use zerocopy::IntoBytes;

use super::budget::Budget;
use super::connection::End;
use super::socket::LoneSocket;
use super::stream::{Schedule, Stream};
use super::{Stack, TcpConnection};
use crate::control::Dispatcher;
use crate::message::{Message, NewQueue};
use crate::net::{Ends, Segment};
use crate::transport::{AnyConnection, allocate_slots};

/// How long a host may take from its SYN to the end of its ICReq.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// And then to its first command. It opens all its connections before it sends any.
const FIRST_COMMAND: Duration = Duration::from_secs(60);
/// How long it gets to take our last bytes and close too, before a reset.
const LINGER: Duration = Duration::from_secs(2);
const FULL: &str = "no room for another connection: disconnect some, or add memory";

/// Who a segment is for.
pub(crate) enum Destination<T> {
    /// The listener has taken it.
    Listener,
    /// The same, and its connection has just moved to this poll group.
    NewQueue(usize),
    /// A queue of this poll group. The means to answer it come back.
    Queue(usize, QueueId, T),
    /// No connection of NVMe/TCP.
    Other,
}

/// A connection that has no queue.
struct Unbound<M: Machine> {
    stream: Stream<M>,
    /// `None` once it is closing.
    receiver: Option<Receiver>,
    /// When it is reset, unless it has a queue or has closed by then.
    deadline: Duration,
}

pub(crate) struct Listener<M: Machine> {
    machine: M,
    stack: Stack,
    ports: Vec<u16>,
    budget: Budget,
    unbound: BTreeMap<Ends, Box<Unbound<M>>>,
    /// The poll group and queue of every other connection.
    bound: BTreeMap<Ends, (usize, QueueId)>,
    schedule: Schedule<Ends>,
}

impl<M: Machine> Listener<M> {
    /// All sockets together take at most `memory` bytes.
    pub fn new(machine: M, stack: Stack, memory: u64) -> Self {
        Self {
            machine,
            stack,
            ports: Vec::new(),
            budget: Budget::new(memory),
            unbound: BTreeMap::new(),
            bound: BTreeMap::new(),
            schedule: Schedule::new(),
        }
    }

    pub fn listen(&mut self, ports: Vec<u16>) {
        self.ports = ports;
    }

    /// Looks at a `frame` that holds a segment for the appliance's address.
    #[inline]
    pub fn receive<T: phy::TxToken>(
        &mut self,
        now: Duration,
        segment: &Segment,
        frame: &[u8],
        answer: T,
        dispatcher: &mut Dispatcher<M>,
    ) -> Destination<T> {
        match self.bound.get(&segment.ends) {
            Some(&(group, id)) => Destination::Queue(group, id, answer),
            None => self.receive_unbound(now, segment, frame, answer, dispatcher),
        }
    }

    fn receive_unbound<T: phy::TxToken>(
        &mut self,
        now: Duration,
        segment: &Segment,
        frame: &[u8],
        answer: T,
        dispatcher: &mut Dispatcher<M>,
    ) -> Destination<T> {
        let ends = segment.ends;
        if segment.opens {
            self.make_way(now, segment, dispatcher);
        }
        let Some(unbound) = self.unbound.get_mut(&ends) else {
            return Destination::Other;
        };
        self.stack
            .receive(now, &mut unbound.stream, (segment, frame), answer);
        self.schedule.list(ends, &mut unbound.stream);
        match unbound.read() {
            Ok(None) => {}
            Ok(Some((slot, first))) => match self.admit(ends, slot, &first, dispatcher) {
                Some(group) => return Destination::NewQueue(group),
                None => self
                    .unbound
                    .get_mut(&ends)
                    .into_iter()
                    .for_each(|it| it.close(now)),
            },
            Err(end) => {
                report(ends, end, dispatcher);
                unbound.close(now);
            }
        }
        Destination::Listener
    }

    /// Gives a SYN a socket, if there is room. One that finds none gets a reset from the stack.
    fn make_way(&mut self, now: Duration, segment: &Segment, dispatcher: &mut Dispatcher<M>) {
        let (ends, peer) = (segment.ends, *segment.ends.peer.ip());
        match self.unbound.get(&ends) {
            // A peer that has restarted answers the next probe with a reset.
            Some(unbound) if unbound.receiver.is_some() => return,
            Some(_) => self.discard(ends),
            None => {}
        }
        if !self.ports.contains(&ends.local.port()) {
            return;
        }
        let Some(mut socket) = self.new_socket(peer).or_else(|| self.displace(peer)) else {
            return dispatcher.warn_of_refusal(peer, FULL);
        };
        if socket.with(|socket| socket.listen(ends.local)).is_ok() {
            self.budget.add(peer, socket.frame_count());
            let (stream, receiver) = (Stream::new(segment, socket), Some(Receiver::default()));
            self.unbound.insert(
                ends,
                Box::new(Unbound {
                    stream,
                    receiver,
                    deadline: now + HANDSHAKE,
                }),
            );
        }
    }

    fn new_socket(&self, peer: Ipv4Addr) -> Option<LoneSocket<M>> {
        self.budget
            .sizes_for(peer)
            .find_map(|frames| LoneSocket::new(&self.machine, frames))
    }

    /// Takes the place of an idle connection from the address that has by far the most. Failing
    /// that, an address that has none takes the place of the one that would be reset first.
    fn displace(&mut self, peer: Ipv4Addr) -> Option<LoneSocket<M>> {
        let (&victim, _) = match self.budget.greediest_beside(peer) {
            Some(greedy) => self.unbound.range(Ends::first_of(greedy)..).next(),
            None if self.budget.has_unbound(peer) => None,
            None => self.unbound.iter().min_by_key(|it| it.1.deadline),
        }?;
        self.discard(victim);
        self.new_socket(peer)
    }

    fn discard(&mut self, ends: Ends) {
        if let Some(unbound) = self.unbound.remove(&ends) {
            self.budget
                .remove(*ends.peer.ip(), unbound.stream.socket.frame_count());
        }
    }

    /// Hands the connection to a poll group, as the queue that its `first` command asks for.
    fn admit(
        &mut self,
        ends: Ends,
        slot: u16,
        first: &Command,
        dispatcher: &mut Dispatcher<M>,
    ) -> Option<usize> {
        let peer = *ends.peer.ip();
        let admitted = dispatcher.free_id().and_then(|id| {
            let plan = dispatcher
                .target
                .admit_stream(id, peer, ends.local.port(), first)?;
            let slots = allocate_slots(&self.machine, &plan);
            if slots.is_none() {
                dispatcher.target.queue_closed(id);
            }
            Some((id, plan, slots?))
        });
        let Some((id, plan, mut slots)) = admitted else {
            dispatcher.warn_of_refusal(peer, FULL);
            return None;
        };
        slots.write(slot, 0, first.as_bytes());
        let Unbound {
            mut stream,
            receiver,
            ..
        } = *self.unbound.remove(&ends)?;
        stream.unlist();
        let connection =
            AnyConnection::Tcp(Box::new(TcpConnection::new(stream, receiver?, plan.depth)));
        let group = dispatcher.enter(id, plan);
        dispatcher.send(
            group,
            Message::Open(
                id,
                Box::new(NewQueue {
                    plan,
                    connection,
                    slots,
                }),
            ),
        );
        self.budget.bind(peer);
        self.bound.insert(ends, (group, id));
        Some(group)
    }

    /// Takes back the connection of a queue that has stopped, and closes it.
    pub fn close(
        &mut self,
        id: QueueId,
        connection: TcpConnection<M>,
        now: Duration,
        dispatcher: &mut Dispatcher<M>,
    ) {
        let ends = connection.stream.ends;
        report(ends, connection.end.unwrap_or(End::Closed), dispatcher);
        let (mut stream, buffers) = connection.dismantle();
        dispatcher.send_for(id, Message::Release(id, buffers));
        self.bound.remove(&ends);
        self.budget.unbind(*ends.peer.ip());
        stream.unlist();
        stream.socket.with(|socket| socket.close());
        self.schedule.list(ends, &mut stream);
        self.unbound.insert(
            ends,
            Box::new(Unbound {
                stream,
                receiver: None,
                deadline: now + LINGER,
            }),
        );
    }

    /// Gives the card a turn's share of frames. Returns whether any socket was due.
    #[inline]
    pub fn send_frames(&mut self, now: Duration, card: &mut impl phy::Device) -> bool {
        let is_due = !self.unbound.is_empty() && self.schedule.is_due(now);
        if is_due {
            self.take_turn(now, card);
        }
        is_due
    }

    #[inline(never)]
    fn take_turn(&mut self, now: Duration, card: &mut impl phy::Device) {
        if self.schedule.take_timer(now) {
            for (&ends, unbound) in &mut self.unbound {
                self.schedule.watch(now, ends, &mut unbound.stream);
            }
        }
        let mut ended = Vec::new();
        self.schedule.take_turn(now, card, |schedule, ends, card| {
            let Some(unbound) = self.unbound.get_mut(&ends) else {
                return 0;
            };
            let Unbound {
                stream, deadline, ..
            } = &mut **unbound;
            stream.unlist();
            if now >= *deadline {
                stream.socket.with(|socket| socket.abort());
            }
            let frames = self.stack.send(now, stream, card);
            stream.due = Some(stream.due.unwrap_or(Duration::MAX).min(*deadline));
            match stream.socket.with(|socket| socket.is_open()) {
                true => schedule.watch(now, ends, stream),
                false => ended.push(ends),
            }
            frames
        });
        ended.into_iter().for_each(|ends| self.discard(ends));
    }
}

fn report<M: Machine>(ends: Ends, end: End, dispatcher: &mut Dispatcher<M>) {
    match end {
        End::Closed => {}
        End::Terminated => dispatcher.warn_of_drop(
            *ends.peer.ip(),
            "the host sent a termination request: see its log",
        ),
        End::Fault(why) => dispatcher.warn_of_drop(*ends.peer.ip(), why),
    }
}

impl<M: Machine> Unbound<M> {
    /// Reads the socket as far as the first command, and gives that with its slot.
    fn read(&mut self) -> Result<Option<(u16, Command)>, End> {
        let Some(receiver) = &mut self.receiver else {
            self.stream
                .socket
                .with(|socket| _ = socket.recv(|bytes| (bytes.len(), ())));
            return Ok(None);
        };
        loop {
            let step = self.stream.socket.with(|socket| {
                socket.recv(|bytes| {
                    let mut rest = &*bytes;
                    let step = receiver.next(&mut rest).map(|step| match step? {
                        Received::Command { slot, command } => Some(Ok(Some((slot, command)))),
                        Received::Initialised => Some(Ok(None)),
                        _ => Some(Err(End::Terminated)),
                    });
                    (bytes.len() - rest.len(), step)
                })
            });
            match step.unwrap_or(Ok(None)) {
                Ok(Some(Ok(None))) => {
                    self.deadline += FIRST_COMMAND;
                    self.stream.send(&receiver.settings().acceptance());
                }
                Ok(Some(outcome)) => return outcome,
                Ok(None) if self.stream.is_established() => return Ok(None),
                Ok(None) => return Err(End::Closed),
                Err(why) => {
                    self.stream.send(&receiver.termination(why));
                    return Err(End::Fault(why));
                }
            }
        }
    }

    fn close(&mut self, now: Duration) {
        (self.receiver, self.deadline) = (None, now + LINGER);
        self.stream.socket.with(|socket| socket.close());
    }
}
