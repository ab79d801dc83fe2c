//! One machine on the network.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use erdma::cm::{Compatibility, ConnectionId, Endpoint, Event};
use erdma::smoltcp::iface::SocketHandle;
use erdma::smoltcp::phy;
use erdma::smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer};
use erdma::{Machine, QpHandle};

use crate::{Error, Result, State};

/// Linux's time-out for an admin command.
const PATIENCE: Duration = Duration::from_secs(60);
const SOCKET_BUFFER_BYTES: usize = 256 << 10;
/// Below those that the connection manager takes.
const TCP_PORTS: Range<u16> = 32_768..49_152;

/// An adapter and its network card. Clones are the same host.
pub struct Host<M: Machine, C>(Rc<RefCell<Shared<M, C>>>);

struct Shared<M: Machine, C> {
    endpoint: Endpoint<M, C>,
    connections: BTreeMap<ConnectionId, State>,
    sockets_dialled: usize,
    /// Those that go once they have sent their reset.
    reset_sockets: Vec<SocketHandle>,
    while_waiting: Rc<dyn Fn()>,
}

impl<M: Machine, C> Clone for Host<M, C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Machine, C: phy::Device> Host<M, C> {
    /// Starts the adapter, and gives its partner card a static address.
    pub fn open(machine: M, card: C, address: Ipv4Addr, prefix_length: u8) -> Result<Self> {
        Ok(Self(Rc::new(RefCell::new(Shared {
            endpoint: Endpoint::open(machine, card, address, prefix_length)?,
            connections: BTreeMap::new(),
            sockets_dialled: 0,
            reset_sockets: Vec::new(),
            while_waiting: Rc::new(std::thread::yield_now),
        }))))
    }

    /// From now on, connects as Alibaba's driver does in compatibility mode.
    pub fn use_compatibility_mode(&self) {
        (self.endpoint().manager).enable_compatibility(Compatibility::AcceptAndConnect);
    }

    /// Sets what a waiting call does between its steps. By default it yields the thread.
    pub fn while_waiting(&self, action: impl Fn() + 'static) {
        self.0.borrow_mut().while_waiting = Rc::new(action);
    }

    /// Gives the adapter's commands and the network one turn.
    pub fn step(&self) {
        let shared = &mut *self.0.borrow_mut();
        shared.endpoint.step();
        for handle in shared.reset_sockets.drain(..) {
            shared.endpoint.sockets.remove(handle);
        }
        while let Some(event) = shared.endpoint.manager.next_event() {
            let id = event.id();
            let state = match event {
                Event::Established { private_data, .. } => State::Open(private_data),
                Event::Rejected { private_data, .. } => State::Rejected(private_data),
                Event::Disconnected { cause, .. } => State::Closed(cause),
                _ => continue,
            };
            shared.connections.insert(id, state);
        }
    }

    /// Steps until `ready` gives a value or an error, for a minute at most.
    pub fn wait<T>(
        &self,
        what: &'static str,
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let deadline = self.now() + PATIENCE;
        loop {
            self.step();
            match ready()? {
                Some(value) => return Ok(value),
                None if self.now() > deadline => return Err(Error::Timeout(what)),
                None => self.pause(),
            }
        }
    }

    /// Does what [`while_waiting`](Self::while_waiting) set, once.
    pub fn pause(&self) {
        let while_waiting = self.0.borrow().while_waiting.clone();
        while_waiting();
    }

    fn now(&self) -> Duration {
        self.endpoint().device.machine().now()
    }
}

impl<M: Machine, C> Host<M, C> {
    pub(crate) fn endpoint(&self) -> RefMut<'_, Endpoint<M, C>> {
        RefMut::map(self.0.borrow_mut(), |shared| &mut shared.endpoint)
    }

    pub(crate) fn dial(
        &self,
        qp: &QpHandle,
        target: SocketAddrV4,
        private_data: &[u8],
    ) -> Result<ConnectionId> {
        Ok(self.endpoint().manager.connect(qp, target, private_data)?)
    }

    pub(crate) fn dial_socket(&self, target: SocketAddrV4) -> Result<SocketHandle> {
        let shared = &mut *self.0.borrow_mut();
        let port = TCP_PORTS.start + (shared.sockets_dialled % TCP_PORTS.len()) as u16;
        shared.sockets_dialled += 1;
        let buffer = || SocketBuffer::new(vec![0; SOCKET_BUFFER_BYTES]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        // The default depends on the features that other crates ask of smoltcp.
        socket.set_congestion_control(CongestionControl::None);
        let dialled = socket.connect(shared.endpoint.interface.context(), target, port);
        dialled.map_err(|_| erdma::Error::Invalid("the target's address or port is zero"))?;
        Ok(shared.endpoint.sockets.add(socket))
    }

    pub(crate) fn with_socket<T>(
        &self,
        handle: SocketHandle,
        action: impl FnOnce(&mut Socket<'static>) -> T,
    ) -> T {
        action(self.endpoint().sockets.get_mut(handle))
    }

    pub(crate) fn forget_socket(&self, handle: SocketHandle) {
        let empty = || SocketBuffer::new(Vec::new());
        self.with_socket(handle, |socket| *socket = Socket::new(empty(), empty()));
    }

    pub(crate) fn reset_socket(&self, handle: SocketHandle) {
        self.with_socket(handle, Socket::abort);
        self.0.borrow_mut().reset_sockets.push(handle);
    }

    pub(crate) fn state(&self, id: ConnectionId) -> State {
        let known = self.0.borrow().connections.get(&id).cloned();
        known.unwrap_or(State::Connecting)
    }

    pub(crate) fn hang_up(&self, id: ConnectionId) {
        self.endpoint().manager.disconnect(id);
        self.0.borrow_mut().connections.remove(&id);
    }
}
