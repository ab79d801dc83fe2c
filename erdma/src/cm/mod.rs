//! Connection management: listening, connecting, accepting and disconnecting.
//!
//! In iWARP mode, connections are set up through the adapter's partner network card, on a smoltcp
//! interface. In RoCEv2 mode they are set up on the adapter, with that interface's addresses.
//! Peers in the [compatibility mode](Compatibility) of Alibaba's driver can be served in iWARP mode.
//! [`Manager`] never blocks and shares the caller's interface. [`Endpoint`] owns everything and
//! blocks, for kernels with one thing to do.

mod attach;
mod booking;
mod desk;
mod endpoint;
mod ingress;
mod link;
mod mpa;
mod outbox;
mod poll;
mod roce;
mod timestamp;

pub use attach::Attaching;
pub use endpoint::Endpoint;

use crate::qp::Kind;
use crate::{Error, QpHandle, Result};
use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use booking::Booking;
use core::net::SocketAddrV4;
use core::time::Duration;
use desk::Desk;
use ingress::Ends;
use link::Link;

/// The most bytes that go with a request, an acceptance or a rejection, in iWARP mode.
///
/// In RoCEv2 mode and in compatibility mode they hold 56, 196 and 148 bytes, and always arrive
/// padded to that with zeros.
pub const MAX_PRIVATE_DATA: usize = crate::abi::mpa::MAX_PRIVATE_DATA;

/// Names a connection. A manager never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(u64);

/// News of a connection.
///
/// Each one that the caller knows of ends with `Rejected` or `Disconnected`, unless the caller
/// ends it first. A request that ends before its event is taken is never reported.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A peer wants to connect. Answer with [`Manager::accept`] or [`Manager::reject`].
    #[non_exhaustive]
    Request {
        /// The new connection.
        id: ConnectionId,
        /// The address and port that the peer asked for.
        local: SocketAddrV4,
        /// The peer.
        peer: SocketAddrV4,
        /// What the peer sent with its request.
        private_data: Vec<u8>,
        /// How many RDMA READs the peer serves at once: keep no more in flight. In iWARP mode the
        /// peer does not say, and this is [`MAX_OUTSTANDING_READS`](crate::MAX_OUTSTANDING_READS).
        read_depth: usize,
    },
    /// The QP is ready to send.
    #[non_exhaustive]
    Established {
        /// The connection.
        id: ConnectionId,
        /// What the peer sent with its acceptance. Empty on the side that accepted.
        private_data: Vec<u8>,
    },
    /// The peer refused. The QP is still idle.
    #[non_exhaustive]
    Rejected {
        /// The connection.
        id: ConnectionId,
        /// What the peer sent with its rejection.
        private_data: Vec<u8>,
    },
    /// The connection has ended or could not be made. If it had reached its QP, the QP is stopped.
    #[non_exhaustive]
    Disconnected {
        /// The connection.
        id: ConnectionId,
        /// Why. An orderly end is [`Error::ConnectionClosed`], and a QP that was stopped or dropped
        /// on this side is [`Error::Gone`].
        cause: Error,
        /// Whether it could not be made because nobody listens on the peer's port. The cause is
        /// then [`Error::ConnectionClosed`]. Over TCP, a peer at its limits looks the same.
        nobody_listens: bool,
    },
}

impl Event {
    fn disconnected(id: ConnectionId, cause: Error) -> Self {
        let nobody_listens = cause == Error::NoListener;
        Self::Disconnected {
            id,
            cause: if nobody_listens {
                Error::ConnectionClosed
            } else {
                cause
            },
            nobody_listens,
        }
    }

    /// The connection that the event is about.
    pub fn id(&self) -> ConnectionId {
        let (Self::Request { id, .. }
        | Self::Established { id, .. }
        | Self::Rejected { id, .. }
        | Self::Disconnected { id, .. }) = self;
        *id
    }
}

/// The limits of a [`Manager`]. A peer that would pass one is refused at once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The most connections in any stage. Default: 4096.
    pub max_connections: usize,
    /// The most incoming connections that are neither accepted nor rejected yet. Default: 1024.
    pub max_handshakes: usize,
    /// The most of those, and of half-open and closing connections, from one address. Default: 512.
    pub max_handshakes_per_peer: usize,
    /// How long each step of setting up or closing may take. Default: 10 seconds.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_connections: 4096,
            max_handshakes: 1024,
            max_handshakes_per_peer: 512,
            timeout: Duration::from_secs(10),
        }
    }
}

/// How a [`Manager`] uses the compatibility mode of Alibaba's driver, which GPU instances run.
///
/// In that mode the adapter speaks iWARP, but RoCEv2's messages set connections up, on UDP port
/// 4791 of the network card. The adapter takes TCP ports 30608 to 30623, so keep sockets off those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compatibility {
    /// Takes requests in that mode beside those over TCP, on the same ports.
    Accept,
    /// Also makes its own requests in that mode.
    AcceptAndConnect,
}

/// A connection that the next poll will open.
struct Dial {
    id: ConnectionId,
    peer: SocketAddrV4,
    qp: Booking,
    private_data: Vec<u8>,
    is_tcp: bool,
}

/// Makes and watches connections, and moves their QPs through their states.
///
/// Call [`poll`](Self::poll) in place of smoltcp's `Interface::poll`, always with the same
/// sockets, and keep stepping the [`Device`](crate::Device). The manager holds only a
/// [`QpHandle`], so the QP can move to another core.
///
/// ```
/// # use erdma::cm::{Event, Manager};
/// # use erdma::smoltcp::{iface::{Interface, SocketSet}, phy};
/// # use erdma::{Device, Machine, Qp};
/// fn serve<M: Machine>(
///     device: &mut Device<M>,
///     manager: &mut Manager,
///     (interface, card, sockets): (&mut Interface, &mut impl phy::Device, &mut SocketSet),
///     spare_qp: &Qp<M>,
/// ) -> erdma::Result<()> {
///     device.step();
///     manager.poll(device.machine().now(), interface, card, sockets);
///     while let Some(event) = manager.next_event() {
///         match event {
///             Event::Request { id, private_data, .. } if private_data == b"friend" => {
///                 manager.accept(id, spare_qp.handle(), b"welcome")?
///             }
///             Event::Request { id, .. } => manager.reject(id, b"who?")?,
///             _ => {}
///         }
///     }
///     Ok(())
/// }
/// ```
#[derive(Default)]
pub struct Manager {
    desk: Desk,
    /// Only in RoCEv2 mode.
    attachment: Option<Box<roce::Attachment>>,
    compatibility: Option<Compatibility>,
    /// The connections that InfiniBand's messages set up.
    table: roce::Table,
    /// Those that TCP sets up.
    links: BTreeMap<ConnectionId, Link>,
    by_ends: BTreeMap<Ends, ConnectionId>,
    last_port: u16,
    /// Whether the last poll left work undone.
    behind: bool,
}

impl Manager {
    /// A manager that listens nowhere yet.
    pub fn new(options: Options) -> Self {
        let mut manager = Self::default();
        manager.desk.options = options;
        manager
    }

    /// Serves peers in compatibility mode from now on. The interface must be Ethernet's.
    /// In RoCEv2 mode it has no effect.
    pub fn enable_compatibility(&mut self, compatibility: Compatibility) {
        self.compatibility = Some(compatibility);
    }

    fn compatibility(&self) -> Option<Compatibility> {
        self.compatibility.filter(|_| self.attachment.is_none())
    }

    /// Whether the adapter has something for the next poll. It is cheap enough for every turn.
    #[inline]
    pub fn has_messages(&mut self) -> bool {
        self.attachment.as_mut().is_some_and(|it| it.needs_turn())
    }

    /// Takes note of an event of the device, which may be about the manager's own queues.
    pub fn notice(&mut self, event: crate::Event) {
        self.attachment.iter_mut().for_each(|it| it.notice(event));
    }

    /// Why no connection can be made until the device has been reopened and attached again.
    pub fn failure(&self) -> Option<Error> {
        self.attachment.as_ref()?.failure()
    }

    /// Stops the QP with this number if it has a connection, which then ends.
    fn fail_qp(&self, number: u32) {
        let qps = self
            .links
            .values()
            .filter_map(Link::qp)
            .chain(self.table.qps());
        qps.filter(|qp| qp.number() == number)
            .for_each(QpHandle::fail);
    }

    fn book(&self, qp: &QpHandle) -> Result<Booking> {
        match (qp.kind, &self.attachment) {
            (Kind::Iwarp, None) | (Kind::Roce, Some(_)) => Booking::new(qp),
            (Kind::Datagram { .. }, _) => Err(Error::Invalid("a datagram QP has no connection")),
            _ => Err(Error::Invalid(
                "the manager is not attached to the QP's device",
            )),
        }
    }

    /// Takes requests on `port`, at every address of the interface.
    pub fn listen(&mut self, port: u16) -> Result<()> {
        if port == 0 {
            return Err(Error::Invalid("port 0 cannot be listened on"));
        }
        self.desk.ports.insert(port);
        Ok(())
    }

    /// Refuses new requests on `port`. Its connections go on.
    pub fn stop_listening(&mut self, port: u16) {
        self.desk.ports.remove(&port);
    }

    /// Starts to connect an idle QP, which no other connection has, to `peer`.
    /// An [`Event`] tells the outcome.
    pub fn connect(
        &mut self,
        qp: &QpHandle,
        peer: SocketAddrV4,
        private_data: &[u8],
    ) -> Result<ConnectionId> {
        let qp = self.book(qp)?;
        if self.connections() >= self.desk.options.max_connections {
            return Err(Error::Exhausted("connections"));
        }
        let is_tcp = self.attachment.is_none()
            && self.compatibility != Some(Compatibility::AcceptAndConnect);
        let most = if is_tcp {
            MAX_PRIVATE_DATA
        } else {
            roce::MAX_REQUEST_DATA
        };
        Error::check_limit("bytes of private data", private_data.len(), most)?;
        let (id, private_data) = (self.desk.new_id(), private_data.into());
        self.desk.dials.push_back(Dial {
            id,
            peer,
            qp,
            private_data,
            is_tcp,
        });
        Ok(id)
    }

    /// Accepts a request on an idle QP. Post and ring its receives first: the peer may send before
    /// [`Event::Established`] is seen here.
    pub fn accept(&mut self, id: ConnectionId, qp: &QpHandle, private_data: &[u8]) -> Result<()> {
        let qp = self.book(qp)?;
        match self.table.contains(id) {
            true => self.table.accept(id, qp, private_data),
            false => self.link(id)?.accept(qp, private_data),
        }
    }

    /// Refuses a request. No event follows.
    pub fn reject(&mut self, id: ConnectionId, private_data: &[u8]) -> Result<()> {
        match self.table.contains(id) {
            true => self.table.reject(id, private_data),
            false => self.link(id)?.reject(private_data),
        }
    }

    /// Ends a connection in any stage, and stops its QP if it has one. No event follows.
    pub fn disconnect(&mut self, id: ConnectionId) {
        if let Ok(link) = self.link(id) {
            link.close();
        }
        self.table.close(id);
        self.desk.dials.retain(|dial| dial.id != id);
        self.desk.events.retain(|event| event.id() != id);
    }

    /// The next event from the polls so far.
    pub fn next_event(&mut self) -> Option<Event> {
        self.desk.events.pop_front()
    }

    /// The connections in any stage, those that are closing included.
    pub fn connections(&self) -> usize {
        self.links.len() + self.desk.dials.len() + self.table.len()
    }

    fn link(&mut self, id: ConnectionId) -> Result<&mut Link> {
        let open = self.links.get_mut(&id).filter(|link| !link.is_closing());
        open.ok_or(Error::Gone)
    }

    /// Whether the peer has yet to hear of the connection's end, or to confirm it.
    fn is_winding_down(&self, id: ConnectionId) -> bool {
        self.links.contains_key(&id) || self.table.is_winding_down(id)
    }
}
