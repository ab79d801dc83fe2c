//! A connected QP for conversations in lock step.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;

use boot::erdma::Bar0;
use erdma::cm::ConnectionId;
use erdma::{
    Access, Completion, Cq, Error, Memory, Operation, Payload, Qp, Queue, Region, Remote, Request,
    Result,
};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Connection, PATIENCE, Station, within};

const DEPTH: usize = 8;
const SLOT_SIZE: usize = 8192;

/// A range of a peer's memory, in the form in which `rping` sends one.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Place {
    address: U64,
    key: U32,
    size: U32,
}

impl Place {
    /// The `size` bytes from `start`.
    pub fn new(start: Remote, size: usize) -> Self {
        Self {
            address: start.address.into(),
            key: start.key.into(),
            size: (size as u32).into(),
        }
    }

    /// Its first byte.
    pub fn start(self) -> Remote {
        Remote {
            address: self.address.get(),
            key: self.key.get(),
        }
    }

    /// Its size in bytes.
    pub fn size(self) -> usize {
        self.size.get() as usize
    }
}

/// What used up a receive.
pub struct Message {
    /// Its completion.
    pub completion: Completion,
    /// The bytes that were sent, which for a write with immediate are none.
    pub bytes: Vec<u8>,
}

/// A QP that always has receives posted, and its CQ.
pub struct Channel<'a> {
    /// The station that it is on.
    pub station: &'a mut Station,
    /// The QP.
    pub qp: Qp<Bar0>,
    /// The CQ of both its queues.
    pub cq: Cq<Bar0>,
    connection: ConnectionId,
    inbox: (Memory, Region),
    messages: VecDeque<Message>,
}

/// [`Station::dial`], [`Station::answer`] or [`Station::meet`].
type Connect = fn(&mut Station, &Qp<Bar0>, u16, &[u8]) -> Result<Connection>;

impl<'a> Channel<'a> {
    /// Makes the queues, and connects them in the given way.
    pub fn open(station: &'a mut Station, connect: Connect, port: u16) -> Result<Self> {
        let (mut qp, cq) = station.node.create_queues(DEPTH)?;
        let inbox = (station.node).create_buffer(DEPTH * SLOT_SIZE, Access::LOCAL_WRITE)?;
        (0..DEPTH).try_for_each(|slot| offer(&mut qp, &inbox.1, slot))?;
        let (connection, _) = connect(station, &qp, port, &[])?;
        Ok(Self {
            station,
            qp,
            cq,
            connection,
            inbox,
            messages: VecDeque::new(),
        })
    }

    /// Posts a request, signalled, and waits for its completion.
    pub fn run(&mut self, request: Request) -> Result<Completion> {
        self.qp.post_batch([request.signalled()])?;
        loop {
            if let Some(sent) = self.take_completion()? {
                return Ok(sent);
            }
        }
    }

    /// Sends a small value.
    pub fn tell(&mut self, value: &(impl IntoBytes + Immutable)) -> Result<()> {
        let request = Request::send(Payload::Inline(value.as_bytes()));
        self.run(request).map(drop)
    }

    /// Waits for the next message.
    pub fn receive(&mut self) -> Result<Message> {
        loop {
            match self.messages.pop_front() {
                Some(message) => return Ok(message),
                None => assert!(self.take_completion()?.is_none(), "a stray completion"),
            }
        }
    }

    /// Waits for the next message, which must be a `T`.
    pub fn hear<T: FromBytes>(&mut self) -> Result<T> {
        T::read_from_bytes(&self.receive()?.bytes)
            .map_err(|_| Error::Protocol("a message of the wrong size"))
    }

    /// Ends the connection.
    pub fn close(self) {
        self.station.node.disconnect(self.connection);
    }

    /// Waits until the peer has ended the connection, which flushes the receives.
    pub fn await_close(mut self) -> Result<()> {
        match self.receive() {
            Err(Error::Work(erdma::Fault::Flushed)) => {
                // The peer may be waiting to hear that this side knows.
                self.close();
                Ok(())
            }
            Err(error) => Err(error),
            Ok(_) => Err(Error::Protocol("a message after its last")),
        }
    }

    /// Waits for a completion. Gives it if it is a send's, and else files its message.
    fn take_completion(&mut self) -> Result<Option<Completion>> {
        let completion = within(PATIENCE, || {
            self.station.node.step();
            self.cq.poll()
        });
        let completion = completion.ok_or(Error::Timeout("a completion"))?;
        let slot = self.qp.complete(&completion)? as usize;
        completion.status().map_err(Error::Work)?;
        if completion.queue() == Queue::Send {
            return Ok(Some(completion));
        }
        let mut bytes = match completion.operation() {
            Operation::Receive => vec![0; completion.length() as usize],
            _ => Vec::new(),
        };
        self.inbox.0.read(slot * SLOT_SIZE, &mut bytes)?;
        self.messages.push_back(Message { completion, bytes });
        offer(&mut self.qp, &self.inbox.1, slot)?;
        Ok(None)
    }
}

fn offer(qp: &mut Qp<Bar0>, inbox: &Region, slot: usize) -> Result<()> {
    let start = slot * SLOT_SIZE;
    qp.post_receive(inbox.sge(start..start + SLOT_SIZE)?, slot as u32)?;
    qp.ring();
    Ok(())
}
