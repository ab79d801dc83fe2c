//! Runs the sockets of one poll group's queues.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use erdma::Machine;
use nvmf::QueueId;
use smoltcp::phy;

use super::connection::{Arrival, End};
use super::stream::Schedule;
use super::{Stack, TcpConnection};
use crate::net::{Ends, Segment};
use crate::qpair::{Queue, QueuePair, Queues};
use crate::transport::{AnyConnection, Handler};

pub(crate) struct Poller {
    stack: Stack,
    schedule: Schedule<QueueId>,
    queues: BTreeMap<Ends, QueueId>,
    /// Where TLS puts a record together.
    scratch: Vec<u8>,
}

fn connection_of<M: Machine>(qpair: &mut QueuePair<M>) -> Option<&mut TcpConnection<M>> {
    match &mut qpair.connection {
        AnyConnection::Tcp(connection) => Some(connection),
        _ => None,
    }
}

impl Poller {
    pub fn new(stack: Stack) -> Self {
        Self {
            stack,
            schedule: Schedule::new(),
            queues: BTreeMap::new(),
            scratch: Vec::new(),
        }
    }

    /// The rest of the queue's first command may be in its socket already.
    pub fn add<M: Machine>(&mut self, queue: &mut Queue<M>, handler: &mut impl Handler<M>) {
        let id = queue.qpair.id;
        (self.queues).extend(connection_of(&mut queue.qpair).map(|it| (it.stream.ends, id)));
        read_socket(queue, handler);
        handler.touch(&mut queue.qpair);
    }

    pub fn remove<M: Machine>(&mut self, connection: &TcpConnection<M>) {
        self.queues.remove(&connection.stream.ends);
    }

    /// The queue that a segment is for, if it is one of this group's.
    #[inline]
    pub fn find(&self, segment: &Segment) -> Option<QueueId> {
        self.queues.get(&segment.ends).copied()
    }

    /// Takes a `frame` that holds a segment for the queue.
    pub fn receive<M: Machine>(
        &mut self,
        queue: &mut Queue<M>,
        segment: &Segment,
        frame: &[u8],
        answer: impl phy::TxToken,
        handler: &mut impl Handler<M>,
    ) {
        let (id, now, carries_io) = (
            queue.qpair.id,
            handler.now(),
            queue.qpair.plan.queue_id != 0,
        );
        // A frame may have been on its way while the queue's id passed to another connection.
        let Some(connection) =
            connection_of(&mut queue.qpair).filter(|it| it.stream.ends == segment.ends)
        else {
            return;
        };
        self.stack
            .receive(now, &mut connection.stream, (segment, frame), answer);
        match carries_io && connection.hold_answer(now, segment.bulk) {
            true => self.schedule.watch(now, id, &mut connection.stream),
            false => self.schedule.list(id, &mut connection.stream),
        }
        read_socket(queue, handler);
    }

    /// Returns false if the connection has ended.
    pub fn flush<M: Machine>(&mut self, id: QueueId, connection: &mut TcpConnection<M>) -> bool {
        self.schedule.list(id, &mut connection.stream);
        connection.end.is_none()
    }

    /// Returns whether any socket was due.
    #[inline]
    pub fn send_frames<M: Machine>(
        &mut self,
        queues: &mut Queues<M>,
        handler: &mut impl Handler<M>,
        card: &mut impl phy::Device,
    ) -> bool {
        let is_due = !self.queues.is_empty() && self.schedule.is_due(handler.now());
        if is_due {
            self.take_turn(queues, handler, card);
        }
        is_due
    }

    #[inline(never)]
    fn take_turn<M: Machine>(
        &mut self,
        queues: &mut Queues<M>,
        handler: &mut impl Handler<M>,
        card: &mut impl phy::Device,
    ) {
        let now = handler.now();
        if self.schedule.take_timer(now) {
            for &id in self.queues.values() {
                if let Some(connection) = queues.get(id).and_then(|it| connection_of(&mut it.qpair))
                {
                    self.schedule.watch(now, id, &mut connection.stream);
                }
            }
        }
        self.schedule.take_turn(now, card, |schedule, id, card| {
            let Some(Queue { qpair, .. }) = queues.get(id) else {
                return 0;
            };
            let Some(connection) = connection_of(qpair) else {
                return 0;
            };
            connection.stream.unlist();
            connection.fill_socket(&mut self.scratch, |payload| handler.sent(payload));
            let frames = self.stack.send(now, &mut connection.stream, card);
            if connection.stream.socket.with(|socket| socket.is_open()) {
                schedule.watch(now, id, &mut connection.stream);
            } else {
                connection.end.get_or_insert(End::Closed);
                handler.touch(qpair);
            }
            frames
        });
    }
}

fn read_socket<M: Machine>(queue: &mut Queue<M>, handler: &mut impl Handler<M>) {
    while let QueuePair {
        connection: AnyConnection::Tcp(connection),
        slots,
        ..
    } = &mut queue.qpair
    {
        match connection.receive(slots) {
            Some(Arrival::Capsule {
                slot,
                data_bytes,
                is_intact,
            }) => take_capsule(queue, slot, data_bytes, is_intact, handler),
            Some(Arrival::Data {
                slot,
                buffer,
                is_intact,
            }) => handler.data(queue, slot, buffer, is_intact),
            None if connection.end.is_some() => return handler.touch(&mut queue.qpair),
            None => {
                if let Some((slot, data_bytes)) = connection.open_capsule() {
                    let data_bytes = data_bytes.min(slots.data_size() as u32);
                    begin_capsule(queue, slot, data_bytes, handler);
                }
                return;
            }
        }
    }
}

#[inline(never)]
fn take_capsule<M: Machine>(
    queue: &mut Queue<M>,
    slot: u16,
    data_bytes: u32,
    is_intact: bool,
    handler: &mut impl Handler<M>,
) {
    handler.touch(&mut queue.qpair);
    if is_intact && queue.is_free(slot) {
        return handler.capsule(queue, slot, data_bytes);
    }
    begin_capsule(queue, slot, data_bytes, handler);
    handler.capsule_ended(queue, slot, is_intact);
}

fn begin_capsule<M: Machine>(
    queue: &mut Queue<M>,
    slot: u16,
    data_bytes: u32,
    handler: &mut impl Handler<M>,
) {
    if queue.is_free(slot) {
        handler.capsule_begun(queue, slot, data_bytes);
    }
}
