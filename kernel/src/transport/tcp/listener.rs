//! Takes TCP connections as far as their first command, closes them, and knows where each one is.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::time::Duration;

use erdma::Machine;
use nvmf::wire::Command;
use nvmf::{Origin, Port, QueueId, Transport};
use smoltcp::phy;
use zerocopy::IntoBytes;

use super::budget::Budget;
use super::connection::End;
use super::socket::LoneSocket;
use super::stream::{Schedule, Stream};
use super::unbound::Unbound;
use super::{Stack, TcpConnection};
use crate::control::Dispatcher;
use crate::message::{Message, NewQueue};
use crate::net::{Ends, Segment};
use crate::ration::Ration;
use crate::transport::{AnyConnection, allocate_slots};

/// The frames in which a TLS record is gathered.
const RECORD_FRAMES: usize = tls_psk::MAX_RECORD.div_ceil(dma::PAGE_SIZE);
/// The header of an ICReq.
const IC_REQUEST: [u8; 8] = [0, 0, 128, 0, 128, 0, 0, 0];
const NOT_FOR_TCP: &str =
    "the port is for RDMA: connect with -t rdma, or add a [[port]] with transport = \"tcp\"";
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

pub(crate) struct Listener<M: Machine> {
    machine: M,
    stack: Stack,
    /// Those of every transport.
    ports: Vec<Port>,
    /// That of new connections.
    pub mtu: u16,
    budget: Budget,
    unbound: BTreeMap<Ends, Box<Unbound<M>>>,
    /// The poll group and queue of every other connection.
    bound: BTreeMap<Ends, (usize, QueueId)>,
    schedule: Schedule<Ends>,
    /// The connections whose ClientHello waits.
    hellos: BTreeSet<Ends>,
    ration: Ration<Origin>,
}

impl<M: Machine> Listener<M> {
    /// All sockets together take at most `memory` bytes.
    pub fn new(machine: M, stack: Stack, mtu: u16, memory: u64) -> Self {
        Self {
            machine,
            stack,
            ports: Vec::new(),
            mtu,
            budget: Budget::new(memory),
            unbound: BTreeMap::new(),
            bound: BTreeMap::new(),
            schedule: Schedule::new(),
            hellos: BTreeSet::new(),
            ration: Ration::default(),
        }
    }

    pub fn listen(&mut self, ports: Vec<Port>) {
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
            let is_request =
                (frame.last_chunk::<128>()).is_some_and(|it| it.starts_with(&IC_REQUEST));
            if is_request && self.port(ends, Transport::Rdma).is_some() {
                dispatcher.warn_of_refusal(ends.peer, NOT_FOR_TCP);
            }
            return Destination::Other;
        };
        self.stack
            .receive(now, &mut unbound.stream, (segment, frame), answer);
        self.schedule.list(ends, &mut unbound.stream);
        match unbound.read() {
            Ok(None) => self.hellos.extend(unbound.has_hello().then_some(ends)),
            Ok(Some((slot, first))) => match self.admit(segment, slot, &first, dispatcher) {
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
        let (ends, peer) = (segment.ends, segment.ends.origin());
        match self.unbound.get(&ends) {
            // A peer that has restarted answers the next probe with a reset.
            Some(unbound) if unbound.receiver.is_some() => return,
            Some(_) => self.discard(ends),
            None => {}
        }
        let Some(port) = self.port(ends, Transport::Tcp) else {
            return;
        };
        let (has_tls, spare) = (port.tls, usize::from(port.tls) * RECORD_FRAMES);
        let socket = (self.new_socket(peer, spare)).or_else(|| self.displace(peer, spare));
        let Some(mut socket) = socket else {
            return dispatcher.warn_of_refusal(ends.peer, FULL);
        };
        if socket
            .with(|it| it.listen((ends.local, ends.service)))
            .is_ok()
        {
            self.budget.add(peer, socket.frame_count());
            let stream = Stream::new(segment, self.mtu, socket, has_tls);
            self.unbound
                .insert(ends, Box::new(Unbound::new(stream, now)));
        }
    }

    fn port(&self, ends: Ends, transport: Transport) -> Option<&Port> {
        let mut ports = self.ports.iter();
        ports.find(|it| (it.transport, it.service) == (transport, ends.service))
    }

    fn new_socket(&self, peer: Origin, spare: usize) -> Option<LoneSocket<M>> {
        let mut sizes = self.budget.sizes_for(peer, spare);
        sizes.find_map(|frames| LoneSocket::new(&self.machine, frames, spare))
    }

    /// Takes the place of an idle connection from the address that has by far the most. Failing
    /// that, an address that has none takes the place of the one that would be reset first.
    fn displace(&mut self, peer: Origin, spare: usize) -> Option<LoneSocket<M>> {
        let (&victim, _) = match self.budget.greediest_beside(peer) {
            Some(greedy) => self.unbound.range(Ends::first_of(greedy)..).next(),
            None if self.budget.has_unbound(peer) => None,
            None => self.unbound.iter().min_by_key(|it| it.1.deadline),
        }?;
        self.discard(victim);
        self.new_socket(peer, spare)
    }

    fn discard(&mut self, ends: Ends) {
        self.hellos.remove(&ends);
        if let Some(unbound) = self.unbound.remove(&ends) {
            self.budget
                .remove(ends.origin(), unbound.stream.socket.frame_count());
        }
    }

    /// Hands the connection to a poll group, as the queue that its `first` command asks for.
    fn admit(
        &mut self,
        &Segment { ends, group, .. }: &Segment,
        slot: u16,
        first: &Command,
        dispatcher: &mut Dispatcher<M>,
    ) -> Option<usize> {
        let peer = ends.peer;
        let admitted = dispatcher.free_id().and_then(|id| {
            let plan = dispatcher
                .target
                .admit_stream(id, peer, ends.service, first)?;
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
        if let Some(proof) = stream.tls.as_mut().and_then(|it| it.proof.take()) {
            dispatcher.target.secure(id, proof);
        }
        let connection =
            AnyConnection::Tcp(Box::new(TcpConnection::new(stream, receiver?, plan.depth)));
        let group = dispatcher.enter(id, plan, group);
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
        self.budget.bind(ends.origin());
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
        self.budget.unbind(ends.origin());
        stream.unlist();
        self.schedule.list(ends, &mut stream);
        let mut unbound = Box::new(Unbound::new(stream, now));
        unbound.close(now);
        self.unbound.insert(ends, unbound);
    }

    /// Answers one ClientHello, if the ration allows. Returns whether it did.
    #[inline]
    pub fn shake_hands(&mut self, now: Duration, dispatcher: &mut Dispatcher<M>) -> bool {
        self.ration.settle(now);
        let is_due = !self.hellos.is_empty() && now >= self.ration.due();
        if is_due {
            self.answer_hello(now, dispatcher);
        }
        is_due
    }

    /// The oldest connection goes first, of the address that has had the fewest turns.
    #[cold]
    fn answer_hello(&mut self, now: Duration, dispatcher: &mut Dispatcher<M>) -> Option<()> {
        let &ends = self.hellos.iter().min_by_key(|ends| {
            let deadline = self.unbound.get(ends).map(|it| it.deadline);
            (self.ration.share_of(ends.origin()), deadline)
        })?;
        self.hellos.remove(&ends);
        self.ration.spend(now, ends.origin());
        let unbound = self.unbound.get_mut(&ends)?;
        let (tls, socket) = (unbound.stream.tls.as_mut()?, &mut unbound.stream.socket);
        if let Err(error) = socket.with(|socket| tls.answer(socket, &dispatcher.target)) {
            report(ends, End::Tls(error), dispatcher);
            unbound.close(now);
        }
        self.schedule.list(ends, &mut unbound.stream);
        Some(())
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
    use tls_psk::Error::{Closed, NotTls, UnknownIdentity, WrongKey};
    let why: &dyn core::fmt::Display = match &end {
        End::Closed | End::Tls(Closed) => return,
        End::Terminated => &"the host sent a termination request: see its log",
        End::Fault(why) => why,
        End::UnwantedTls => &"the port has no TLS: connect without --tls, or set tls = true",
        End::Tls(NotTls) => &"the port needs TLS: connect with --tls",
        End::Tls(UnknownIdentity) => {
            &"its TLS identity names no host with such a tls_key: check the host's NQN, and give \
              its [[host]] that key"
        }
        End::Tls(WrongKey) => &"its TLS key is not its host's tls_key: give both the same",
        End::Tls(error) => error,
    };
    dispatcher.warn_of_drop(ends.peer, why);
}
