//! Takes TCP connections, and shares the network card between them a bounded turn at a time.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use erdma::{Machine, PAGE_SIZE};
use nvmf::tcp::Termination;
use nvmf::wire::Command;
use nvmf::{QueueId, QueuePlan};
use smoltcp::iface::Interface;
use smoltcp::phy::{self, RxToken, TxToken};
use smoltcp::time::Instant;

use super::frame::{Claim, Rest, Single};
use super::socket::LoneSocket;
use super::stream::Stream;
use super::{Ends, News, Work};
use crate::inbox::Inbox;

/// The most frames that a turn takes in, and that it sends for each of its two lists.
const FRAMES_PER_TURN: usize = 64;
/// It takes in no more after this many events, so that the workers' answers cannot pile up.
const EVENTS_PER_TURN: usize = 64;
/// The most that it sends for one connection before the next has its turn.
const FRAMES_PER_STREAM: usize = 32;
/// The most connections without a queue: those before their first command, and closing ones.
const MAX_QUEUELESS: usize = 1024;
const MAX_QUEUELESS_PER_HOST: usize = 512;
/// The frames of a socket's two buffers while half of the budget is left, and after that.
const LARGE_SOCKET: usize = 48;
const SMALL_SOCKET: usize = 8;

pub(crate) enum Event {
    /// A connection's first command. Answer with [`Server::open`] or [`Server::refuse`].
    Request(Ends, Command),
    News(QueueId, News),
    /// A host has broken the protocol, and loses that connection.
    Fault(Ipv4Addr, Termination),
    /// A host has been refused at its SYN.
    Full(Ipv4Addr),
    /// The connection has ended, and touches none of the queue's memory any more.
    Ended(QueueId),
}

pub(crate) struct Server<M: Machine> {
    machine: M,
    ports: Vec<u16>,
    /// The most frames that sockets may hold.
    budget: usize,
    streams: BTreeMap<Ends, Stream<M>>,
    by_queue: BTreeMap<QueueId, Ends>,
    /// The streams that may have something to send: first all but those of I/O queues, so that no
    /// handshake or keep-alive waits behind I/O, and then those.
    lists: [VecDeque<Ends>; 2],
    /// No stream that is off the lists has a timer before this.
    next_timer: Duration,
    /// The frames that are for someone else.
    rest: VecDeque<Vec<u8>>,
    events: VecDeque<Event>,
    now: Duration,
}

impl<M: Machine> Server<M> {
    /// Its sockets take at most `memory` bytes.
    pub fn new(machine: M, memory: u64) -> Self {
        Self {
            machine,
            ports: Vec::new(),
            budget: (memory as usize / PAGE_SIZE).max(2 * LARGE_SOCKET),
            streams: BTreeMap::new(),
            by_queue: BTreeMap::new(),
            lists: Default::default(),
            next_timer: Duration::MAX,
            rest: VecDeque::new(),
            events: VecDeque::new(),
            now: Duration::ZERO,
        }
    }

    /// Takes new connections on these ports and no others.
    pub fn listen(&mut self, ports: Vec<u16>) {
        self.ports = ports;
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Whether the connection's first command still waits for an answer.
    pub fn is_requesting(&self, ends: Ends) -> bool {
        let session = self.streams.get(&ends).and_then(|it| it.session.as_ref());
        session.is_some_and(|it| it.is_requesting())
    }

    /// Makes the connection the queue `id`, whose capsules go to `inbox`.
    pub fn open(&mut self, ends: Ends, id: QueueId, plan: &QueuePlan, inbox: Inbox) {
        if let Some(stream) = self.streams.get_mut(&ends)
            && let Some(session) = &mut stream.session
        {
            session.open(id, plan.depth, inbox);
            stream.carries_io = plan.queue_id != 0;
            stream.receive(self.now, &mut self.events);
            self.by_queue.insert(id, ends);
            list(&mut self.lists, stream);
        }
    }

    pub fn refuse(&mut self, ends: Ends) {
        if let Some(stream) = self.streams.get_mut(&ends) {
            stream.close(self.now);
            list(&mut self.lists, stream);
        }
    }

    /// Ends the queue's connection, which touches none of its memory from now on.
    pub fn close(&mut self, id: QueueId) {
        if let Some(ends) = self.by_queue.remove(&id)
            && (self.streams.get(&ends)).is_some_and(|it| it.queue() == Some(id))
        {
            self.refuse(ends);
        }
    }

    pub fn post(&mut self, id: QueueId, work: Work) {
        let ends = self.by_queue.get(&id);
        if let Some(stream) = ends.and_then(|ends| self.streams.get_mut(ends))
            && let Some(session) = stream.session.as_mut().filter(|it| it.queue() == Some(id))
        {
            session.post(work);
            list(&mut self.lists, stream);
        }
    }

    /// Takes a turn's frames from the card, and keeps those of others for [`rest`](Self::rest).
    pub fn receive(&mut self, now: Duration, stack: &mut Interface, card: &mut impl phy::Device) {
        self.now = now;
        for _ in self.rest.len()..FRAMES_PER_TURN {
            let has_room = self.events.len() < EVENTS_PER_TURN;
            let Some((frame, answer)) = has_room.then(|| card.receive(instant(now))).flatten()
            else {
                break;
            };
            frame.consume(|frame| self.sort(frame, answer, stack));
        }
    }

    #[inline]
    pub fn has_rest(&self) -> bool {
        !self.rest.is_empty()
    }

    pub fn rest<'a, C>(&'a mut self, card: &'a mut C) -> Rest<'a, C> {
        Rest {
            frames: &mut self.rest,
            card,
        }
    }

    fn sort(&mut self, frame: &[u8], answer: impl TxToken, stack: &mut Interface) {
        match Claim::of(frame) {
            Some(Claim::Segment { ends, opens, bulk }) => {
                if opens && stack.has_ip_addr(*ends.local.ip()) {
                    self.make_way(ends);
                }
                if let Some(stream) = self.streams.get_mut(&ends) {
                    let mut card = Single::new(frame, answer);
                    (stream.socket).take_frame(instant(self.now), stack, &mut card);
                    stream.receive(self.now, &mut self.events);
                    match stream.hold_answer(self.now, bulk) {
                        Some(due) => self.next_timer = self.next_timer.min(due),
                        None => list(&mut self.lists, stream),
                    }
                    return;
                }
            }
            // A stream that waits for this neighbour can go on. The stack learns from no other ARP.
            Some(Claim::Arp { target }) if stack.has_ip_addr(target) => {
                let waiting = self.streams.values_mut().filter(|it| it.due.is_some());
                waiting.for_each(|stream| list(&mut self.lists, stream));
            }
            Some(Claim::Arp { .. }) | None => {}
        }
        self.rest.push_back(frame.into());
    }

    /// Gives a SYN a socket, if there is room. One that finds none gets a reset from the stack.
    fn make_way(&mut self, ends: Ends) {
        match self.streams.get(&ends) {
            // A peer that has restarted answers the next probe with a reset.
            Some(stream) if stream.session.is_some() => return,
            Some(_) => drop(self.streams.remove(&ends)),
            None => {}
        }
        if !self.ports.contains(&ends.local.port()) {
            return;
        }
        let Some(mut socket) = self.new_socket(*ends.peer.ip()) else {
            return self.events.push_back(Event::Full(*ends.peer.ip()));
        };
        if socket.with(|socket| socket.listen(ends.local)).is_ok() {
            (self.streams).insert(ends, Stream::new(ends, socket, self.now));
        }
    }

    fn new_socket(&self, peer: Ipv4Addr) -> Option<LoneSocket<M>> {
        let is_queueless = |stream: &&Stream<M>| stream.queue().is_none();
        let of_host = || (self.streams.values()).filter(|it| *it.ends.peer.ip() == peer);
        let held_by_host: usize = of_host().map(|it| it.socket.frame_count()).sum();
        if self.streams.values().filter(is_queueless).count() >= MAX_QUEUELESS
            || of_host().filter(is_queueless).count() >= MAX_QUEUELESS_PER_HOST
            || held_by_host >= self.budget / 4 * 3
        {
            return None;
        }
        let sockets = self.streams.values().map(|it| it.socket.frame_count());
        let held: usize = sockets.sum();
        [(LARGE_SOCKET, self.budget / 2), (SMALL_SOCKET, self.budget)]
            .into_iter()
            .filter(|&(count, limit)| held + count <= limit)
            .find_map(|(count, _)| LoneSocket::new(&self.machine, count))
    }

    /// Whether [`transmit`](Self::transmit) has anything to do.
    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        !self.streams.is_empty()
            && (now >= self.next_timer || self.lists.iter().any(|list| !list.is_empty()))
    }

    pub fn transmit(&mut self, now: Duration, stack: &mut Interface, card: &mut impl phy::Device) {
        self.now = now;
        if now >= self.next_timer {
            self.run_timers();
        }
        for rank in 0..self.lists.len() {
            let mut frames = 0;
            for _ in 0..self.lists[rank].len() {
                // With the card full, those that are first in line must stay so.
                if frames >= FRAMES_PER_TURN || card.transmit(instant(now)).is_none() {
                    break;
                }
                if let Some(ends) = self.lists[rank].pop_front() {
                    frames += self.serve(ends, stack, card).max(1);
                }
            }
        }
    }

    fn run_timers(&mut self) {
        self.next_timer = Duration::MAX;
        for stream in self.streams.values_mut() {
            match stream.due {
                Some(due) if self.now >= due => list(&mut self.lists, stream),
                Some(due) => self.next_timer = self.next_timer.min(due),
                None => {}
            }
        }
    }

    /// Gives the number of frames that it sent.
    fn serve(&mut self, ends: Ends, stack: &mut Interface, card: &mut impl phy::Device) -> usize {
        let Some(stream) = self.streams.get_mut(&ends) else {
            return 0;
        };
        let time = instant(self.now);
        (stream.is_listed, stream.unanswered) = (false, 0);
        stream.transmit(self.now, &mut self.events);
        let sending =
            (0..FRAMES_PER_STREAM).take_while(|_| stream.socket.send_frame(time, stack, card));
        let frames = sending.count();
        if !stream.socket.with(|socket| socket.is_open()) {
            self.events.extend(stream.queue().map(Event::Ended));
            self.streams.remove(&ends);
            return frames;
        }
        let due = stream.socket.due(time, stack);
        let due = due.map(|at| Duration::from_micros(at.total_micros().max(0) as u64));
        stream.due = due.into_iter().chain(stream.deadline()).min();
        match stream.due {
            Some(due) if self.now >= due => list(&mut self.lists, stream),
            Some(due) => self.next_timer = self.next_timer.min(due),
            None => {}
        }
        frames
    }
}

fn list(lists: &mut [VecDeque<Ends>; 2], stream: &mut Stream<impl Machine>) {
    if !core::mem::replace(&mut stream.is_listed, true) {
        lists[usize::from(stream.carries_io)].push_back(stream.ends);
    }
}

fn instant(now: Duration) -> Instant {
    Instant::from_micros(now.as_micros() as i64)
}
