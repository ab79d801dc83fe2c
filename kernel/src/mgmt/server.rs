//! A fixed set of sockets, and whose turn it is.

use alloc::vec::Vec;
use core::cmp::Reverse;
use core::time::Duration;

use smoltcp::iface::SocketSet;

use super::Appliance;
use super::api::Api;
use super::connection::Connection;
use crate::config::Scheme;
use crate::ration::Ration;
use drivers::DriveQueue;
use nvmf::Origin;

const SOCKETS: usize = 24;
/// Clients that have shown no token make way, to keep this many sockets listening.
const SPARE_SOCKETS: usize = 8;
/// So many clients with the read token need not make way. More could keep the operator out.
const READER_SOCKETS: usize = 8;

pub(super) struct Server {
    connections: Vec<Connection>,
    /// The first to be served in the next turn.
    next: usize,
    /// By address, and by whether the ClientHello was expected.
    ration: Ration<(Option<Origin>, bool)>,
}

impl Server {
    pub fn new(sockets: &mut SocketSet<'static>) -> Self {
        Self {
            connections: (0..SOCKETS).map(|_| Connection::new(sockets)).collect(),
            next: 0,
            ration: Ration::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.connections.iter().all(Connection::is_idle)
    }

    pub fn awaits_adapter(&self) -> bool {
        self.connections.iter().any(Connection::awaits_adapter)
    }

    /// When a ClientHello that waits can have its answer.
    pub fn next_handshake(&self) -> Duration {
        match self.connections.iter().any(Connection::awaits_handshake) {
            true => self.ration.due(),
            false => Duration::MAX,
        }
    }

    /// Looks after every socket, but shakes hands, reads a request or writes a slice for only one.
    pub fn step<Q: DriveQueue>(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        api: &mut Api<Q>,
    ) -> bool {
        let management = appliance.config().management.as_ref();
        let port = management.map(|it| it.service);
        let has_tls = management.is_none_or(|it| it.scheme == Scheme::Https);
        self.ration.settle(now);
        let mut busy = false;
        for connection in &mut self.connections {
            busy |= connection.tend(now, appliance.sockets(), port, has_tls);
        }
        busy |= self.make_room(now, appliance.sockets(), port);
        if self.shake_hands(now, appliance, api) {
            appliance.wake_network();
            return true;
        }
        let is_uploading = self.connections.iter().any(Connection::is_uploading);
        let mut order = (self.next..SOCKETS).chain(0..self.next);
        let served =
            order.find(|&index| self.connections[index].serve(now, appliance, api, is_uploading));
        if let Some(index) = served {
            self.next = (index + 1) % SOCKETS;
            busy = true;
        }
        if busy {
            appliance.wake_network();
        }
        busy
    }

    /// Gives the turn to the waiting client that has had the fewest, if the ration allows.
    fn shake_hands<Q>(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        api: &mut Api<Q>,
    ) -> bool {
        if now < self.ration.due() {
            return false;
        }
        let waiting = (self.connections.iter_mut()).filter(|it| it.awaits_handshake());
        let Some(next) = waiting.min_by_key(|it| {
            let share = self.ration.share_of((it.origin(), it.is_expected()));
            (share, !it.is_expected(), it.since())
        }) else {
            return false;
        };
        self.ration.spend(now, (next.origin(), next.is_expected()));
        next.shake_hands(now, appliance, api);
        true
    }

    /// Returns whether any connection had to make way.
    fn make_room(
        &mut self,
        now: Duration,
        sockets: &mut SocketSet<'static>,
        port: Option<u16>,
    ) -> bool {
        let spare = self.connections.iter().filter(|it| it.is_spare()).count();
        let mut has_made_room = false;
        for _ in spare..SPARE_SOCKETS {
            let Some(weakest) = self.weakest(sockets) else {
                break;
            };
            self.connections[weakest].make_way(now, sockets, port);
            has_made_room = true;
        }
        has_made_room
    }

    /// Among equal claims, it is the oldest of the address that has the most connections. One whose
    /// ClientHello was expected outlasts the others there.
    fn weakest(&self, sockets: &SocketSet<'static>) -> Option<usize> {
        let all = &self.connections;
        let readers = all.iter().enumerate().filter(|(_, it)| it.is_reader());
        if readers.clone().count() > READER_SOCKETS {
            let oldest = readers.min_by_key(|(_, it)| it.since());
            return oldest.map(|(index, _)| index);
        }
        let ranked = all.iter().enumerate().filter_map(|(index, connection)| {
            let claim = connection.claim(sockets)?;
            let crowd = all.iter().filter(|it| it.origin() == connection.origin());
            let standing = (connection.is_expected(), connection.since());
            Some((claim, Reverse(crowd.count()), standing, index))
        });
        ranked.min().map(|(.., index)| index)
    }
}
