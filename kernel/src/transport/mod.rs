//! Transports. They move capsules and data, and know nothing of what commands mean.
//!
//! Each has three parts. Its *listener* on the control core sets connections up and takes them
//! down. Its [`Connection`] belongs to one queue pair. Its *poller* in each poll group finds out what
//! has happened to the connections there, and tells a [`Handler`].
//!
//! To add a transport, give it a folder, and add its parts to the lists in this file.

pub(crate) mod rdma;
#[cfg(test)]
pub(crate) mod scripted;
pub(crate) mod tcp;

use alloc::boxed::Box;
use core::ops::Range;
use core::time::Duration;

use dma::{Buffer, Slots};
use erdma::Machine;
use nvmf::wire::{Data, Keyed, Response};
use nvmf::{Port, QueueId, Transport};
use smoltcp::phy;

use crate::channel::Channel;
use crate::control::Dispatcher;
use crate::message::{Event, Message};
use crate::qpair::{Queue, QueuePair, Queues};

/// One queue pair's way to its host. A buffer that it is given comes back through the [`Handler`],
/// or from the listener once the connection has been closed.
pub(crate) trait Connection<M: Machine> {
    /// Asks the host for the data of the command in `slot`. Gives `sink` back if there is no room.
    fn fetch(&mut self, slot: u16, source: Keyed, sink: Buffer) -> Result<(), Buffer>;

    /// Gives a fetch up, and its sink back, if the transport can do that.
    fn cancel_fetch(&mut self, slot: u16) -> Option<Buffer>;

    /// Whether it takes a reply whose payload lies in this many `pages`. If so, that must follow.
    fn admit_reply(&mut self, pages: usize) -> bool;

    /// Sends `payload` to the command's `data`, and then the response. The slot is free again.
    fn reply(
        &mut self,
        slots: &Slots<M>,
        slot: u16,
        data: Data,
        payload: Option<Buffer>,
        response: impl FnOnce() -> Response,
    );

    /// Frees the slot without a response.
    fn forget(&mut self, slots: &Slots<M>, slot: u16);

    /// From the oldest unfinished transfer to the newest, by numbers that only grow.
    fn transfers(&self) -> Range<u64>;

    /// Visits the payloads that it holds.
    fn for_each_payload(&mut self, visit: impl FnMut(&mut Buffer));
}

/// What a poller tells of its connections.
pub(crate) trait Handler<M: Machine> {
    /// A command is in `slot`, with this many bytes behind it.
    fn capsule(&mut self, queue: &mut Queue<M>, slot: u16, data_bytes: u32);

    /// The same, but those bytes are still arriving. A write takes its place in the order now.
    fn capsule_begun(&mut self, queue: &mut Queue<M>, slot: u16, data_bytes: u32);

    /// They have come. Unless the capsule `is_intact`, they do not match their digest.
    fn capsule_ended(&mut self, queue: &mut Queue<M>, slot: u16, is_intact: bool);

    /// A fetch has ended.
    fn data(&mut self, queue: &mut Queue<M>, slot: u16, buffer: Buffer, is_intact: bool);

    /// A reply has left its payload.
    fn sent(&mut self, payload: Buffer);

    /// When this turn began.
    fn now(&self) -> Duration;

    /// Has the queue pair flushed at the end of the turn.
    fn touch(&mut self, qpair: &mut QueuePair<M>);
}

/// The tag is a byte of its own, since every command tests it.
#[repr(u8)]
#[expect(
    clippy::large_enum_variant,
    reason = "the RDMA path follows no pointer"
)]
pub(crate) enum AnyConnection<M: Machine> {
    Rdma(rdma::RdmaConnection<M>),
    Tcp(Box<tcp::TcpConnection<M>>),
    #[cfg(test)]
    Scripted(scripted::Scripted<M>),
    /// The queue has stopped, and its listener has the connection.
    Closed,
}

impl<M: Machine> AnyConnection<M> {
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Closed)
    }
}

macro_rules! dispatch {
    ($connection:expr, $it:ident => $call:expr, $closed:expr) => {
        match $connection {
            AnyConnection::Rdma($it) => $call,
            AnyConnection::Tcp($it) => $call,
            #[cfg(test)]
            AnyConnection::Scripted($it) => $call,
            AnyConnection::Closed => $closed,
        }
    };
}

impl<M: Machine> Connection<M> for AnyConnection<M> {
    fn fetch(&mut self, slot: u16, source: Keyed, sink: Buffer) -> Result<(), Buffer> {
        dispatch!(self, it => it.fetch(slot, source, sink), Err(sink))
    }

    fn cancel_fetch(&mut self, slot: u16) -> Option<Buffer> {
        dispatch!(self, it => it.cancel_fetch(slot), None)
    }

    #[inline(always)]
    fn admit_reply(&mut self, pages: usize) -> bool {
        dispatch!(self, it => it.admit_reply(pages), false)
    }

    #[inline(always)]
    fn reply(
        &mut self,
        slots: &Slots<M>,
        slot: u16,
        data: Data,
        payload: Option<Buffer>,
        response: impl FnOnce() -> Response,
    ) {
        dispatch!(self, it => it.reply(slots, slot, data, payload, response), ())
    }

    fn forget(&mut self, slots: &Slots<M>, slot: u16) {
        dispatch!(self, it => it.forget(slots, slot), ())
    }

    fn transfers(&self) -> Range<u64> {
        dispatch!(self, it => it.transfers(), 0..0)
    }

    fn for_each_payload(&mut self, visit: impl FnMut(&mut Buffer)) {
        dispatch!(self, it => it.for_each_payload(visit), ())
    }
}

/// From a listener to its poller in one group.
pub(crate) enum TransportMessage<M: Machine> {
    Rdma(rdma::ToPoller<M>),
}

/// From a poller to its listener.
pub(crate) enum TransportEvent {
    Rdma(rdma::ToListener),
}

/// One poll group's pollers.
pub(crate) struct Pollers<M: Machine> {
    rdma: rdma::Poller<M>,
    pub tcp: tcp::Poller,
}

impl<M: Machine> Pollers<M> {
    pub fn new(stack: tcp::Stack) -> Self {
        let (rdma, tcp) = (rdma::Poller::new(), tcp::Poller::new(stack));
        Self { rdma, tcp }
    }

    pub fn add(&mut self, queue: &mut Queue<M>, handler: &mut impl Handler<M>) {
        match &queue.qpair.connection {
            AnyConnection::Rdma(connection) => self.rdma.add(queue.qpair.id, connection),
            AnyConnection::Tcp(_) => self.tcp.add(queue, handler),
            #[cfg(test)]
            AnyConnection::Scripted(_) => {}
            AnyConnection::Closed => {}
        }
    }

    pub fn remove(&mut self, qpair: &QueuePair<M>) {
        match &qpair.connection {
            AnyConnection::Rdma(connection) => self.rdma.remove(qpair.id, connection),
            AnyConnection::Tcp(connection) => self.tcp.remove(connection),
            #[cfg(test)]
            AnyConnection::Scripted(_) => {}
            AnyConnection::Closed => {}
        }
    }

    /// Takes a turn's share of what has arrived. Returns whether there was anything.
    #[inline]
    pub fn poll(
        &mut self,
        queues: &mut Queues<M>,
        is_contended: bool,
        handler: &mut impl Handler<M>,
    ) -> bool {
        self.rdma.poll(queues, is_contended, handler)
    }

    /// The most turns that it takes to poll all that has arrived by now.
    pub fn backlog_turns(&self) -> usize {
        self.rdma.backlog_turns()
    }

    /// Sets off all that the connection has been given. Returns false if it has ended.
    #[inline]
    pub fn flush(
        &mut self,
        qpair: &mut QueuePair<M>,
        control: &mut Channel<Event<M>, Message<M>>,
    ) -> bool {
        match &mut qpair.connection {
            AnyConnection::Rdma(connection) => {
                if connection.close_window() {
                    self.rdma.turns.join(qpair.host_name, qpair.id);
                }
                connection.flush(|| {
                    control.send(Event::Transport(TransportEvent::Rdma(
                        rdma::ToListener::WantKeys(qpair.id),
                    )));
                })
            }
            AnyConnection::Tcp(connection) => self.tcp.flush(qpair.id, connection),
            #[cfg(test)]
            AnyConnection::Scripted(_) => true,
            AnyConnection::Closed => true,
        }
    }

    /// Gives the network card a turn's share of frames. Returns whether there were any.
    #[inline]
    pub fn send_frames(
        &mut self,
        queues: &mut Queues<M>,
        handler: &mut impl Handler<M>,
        card: &mut impl phy::Device,
    ) -> bool {
        self.tcp.send_frames(queues, handler, card)
    }

    pub fn take_message(
        &mut self,
        message: TransportMessage<M>,
        queues: &mut Queues<M>,
        handler: &mut impl Handler<M>,
    ) {
        match message {
            TransportMessage::Rdma(message) => self.rdma.take_message(message, queues, handler),
        }
    }
}

/// The control core's listeners.
pub(crate) struct Listeners<M: Machine> {
    pub rdma: rdma::Listener<M>,
    pub tcp: tcp::Listener<M>,
}

impl<M: Machine> Listeners<M> {
    /// Takes new connections on these ports and no others.
    pub fn listen(&mut self, ports: &[Port]) {
        let for_rdma = ports.iter().filter(|it| it.transport == Transport::Rdma);
        self.rdma.listen(for_rdma.map(|it| it.service).collect());
        self.tcp.listen(ports.into());
    }

    /// The queue's group is ready for its first command.
    pub fn opened(&mut self, id: QueueId, dispatcher: &mut Dispatcher<M>) {
        self.rdma.accept(id, dispatcher);
    }

    /// Carries out the target's decision to end a connection.
    pub fn close(&mut self, id: QueueId, dispatcher: &mut Dispatcher<M>) {
        if self.rdma.disconnect(id, dispatcher) {
            dispatcher.send_for(id, Message::Stop(id));
        }
    }

    /// Takes back the connection of a queue that has stopped. [`Message::Release`] follows.
    pub fn stopped(
        &mut self,
        id: QueueId,
        connection: AnyConnection<M>,
        now: Duration,
        dispatcher: &mut Dispatcher<M>,
    ) {
        match connection {
            AnyConnection::Rdma(connection) => self.rdma.destroy(id, connection, dispatcher),
            AnyConnection::Tcp(connection) => self.tcp.close(id, *connection, now, dispatcher),
            #[cfg(test)]
            AnyConnection::Scripted(_) => {}
            AnyConnection::Closed => {}
        }
    }

    /// Nothing holds anything of the queue any more.
    pub fn closed(&mut self, id: QueueId, dispatcher: &mut Dispatcher<M>) {
        self.rdma.forget(id, dispatcher);
        dispatcher.forget(id);
    }

    pub fn take_event(&mut self, event: TransportEvent) {
        match event {
            TransportEvent::Rdma(event) => self.rdma.take_event(event),
        }
    }
}

/// The receive buffers that a queue of this plan needs.
fn allocate_slots<M: Machine>(machine: &M, plan: &nvmf::QueuePlan) -> Option<Slots<M>> {
    Slots::new(
        machine,
        plan.depth,
        dma::HEADER_SIZE as u32 + plan.in_capsule_bytes,
    )
}
