//! A fixed set of sockets, and whose turn it is.

use alloc::vec::Vec;
use core::time::Duration;

use smoltcp::iface::SocketSet;

use super::Appliance;
use super::api::Api;
use super::connection::Connection;
use crate::drive::DriveQueue;

const SOCKETS: usize = 20;
/// Clients that have shown no token make way, to keep this many sockets listening.
const SPARE_SOCKETS: usize = 4;

pub(super) struct Server {
    connections: Vec<Connection>,
    /// The first to be served in the next turn.
    next: usize,
}

impl Server {
    pub fn new(sockets: &mut SocketSet<'static>) -> Self {
        Self {
            connections: (0..SOCKETS).map(|_| Connection::new(sockets)).collect(),
            next: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.connections.iter().all(Connection::is_idle)
    }

    pub fn awaits_adapter(&self) -> bool {
        self.connections.iter().any(Connection::awaits_adapter)
    }

    /// Looks after every socket, but reads a request or writes a slice for only one.
    pub fn step<Q: DriveQueue>(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        api: &mut Api<Q>,
    ) -> bool {
        let port = appliance.config().management.as_ref().map(|it| it.service);
        let mut busy = false;
        for connection in &mut self.connections {
            busy |= connection.tend(now, appliance.sockets(), port);
        }
        busy |= self.make_room(now, appliance.sockets());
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

    fn make_room(&mut self, now: Duration, sockets: &mut SocketSet<'static>) -> bool {
        if self.connections.iter().filter(|it| it.is_spare()).count() >= SPARE_SOCKETS {
            return false;
        }
        let all = self.connections.iter_mut();
        let ranked = all.filter_map(|connection| Some((connection.claim()?, connection)));
        let weakest = ranked.min_by_key(|&(claim, _)| claim);
        weakest.map(|(_, it)| it.reset(now, sockets)).is_some()
    }
}
