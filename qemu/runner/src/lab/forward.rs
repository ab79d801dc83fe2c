//! Carries TCP connections from the workstation's loopback address to an appliance.
//!
//! The runner ends each connection itself, and makes another on the lab's link with a TCP/IP stack
//! of its own. So nothing on the link can start a connection to the workstation.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use erdma::smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use erdma::smoltcp::socket::AnySocket;
use erdma::smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use erdma::smoltcp::time::Instant;
use erdma::smoltcp::wire::{EthernetAddress, Ipv4Cidr};

use super::Card;
use crate::plan::Station;

const BUFFER_BYTES: usize = 64 << 10;
const OWN_PORTS: RangeInclusive<u16> = 49152..=65535;
/// These end a connection whose appliance has lost power.
const PROBE_EVERY: Duration = Duration::from_secs(5);
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);
/// Keeps a lasting failure to accept, such as too many open files, from spinning.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// A station on the link. It lasts as long as the runner.
pub(super) struct Forwarder {
    stack: Mutex<Stack>,
    /// Signalled after each poll of the stack.
    polled: Condvar,
    /// Asks for a poll.
    bell: SyncSender<()>,
}

struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    epoch: std::time::Instant,
}

impl Forwarder {
    pub(super) fn join(switch: &Path, station: Station) -> io::Result<Arc<Self>> {
        let (bell, rung) = mpsc::sync_channel(1);
        let mut card = Card::plug_in(switch, Some(bell.clone()))?;
        let mut config = Config::new(EthernetAddress(station.mac).into());
        config.random_seed = fastrand::u64(..);
        let mut interface = Interface::new(config, &mut card, Instant::ZERO);
        let address = Ipv4Cidr::new(station.ip, station.prefix_len);
        interface.update_ip_addrs(|addresses| addresses.extend([address.into()]));
        let forwarder = Arc::new(Self {
            stack: Mutex::new(Stack {
                interface,
                sockets: SocketSet::new(Vec::new()),
                epoch: std::time::Instant::now(),
            }),
            polled: Condvar::new(),
            bell,
        });
        let polling = Arc::clone(&forwarder);
        thread::spawn(move || polling.poll_for_ever(card, &rung));
        Ok(forwarder)
    }

    /// Listens on the loopback address: on `target`'s port if that is free, and else on any.
    pub(super) fn forward(self: &Arc<Self>, target: SocketAddrV4) -> io::Result<SocketAddr> {
        let listen = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = listen(target.port()).or_else(|_| listen(0))?;
        let address = listener.local_addr()?;
        let forwarder = Arc::clone(self);
        thread::spawn(move || {
            for client in listener.incoming() {
                let forwarder = Arc::clone(&forwarder);
                let carry =
                    |client| thread::Builder::new().spawn(move || forwarder.carry(&client, target));
                if client.and_then(carry).is_err() {
                    thread::sleep(ACCEPT_BACKOFF);
                }
            }
        });
        Ok(address)
    }

    fn poll_for_ever(&self, mut card: Card, rung: &Receiver<()>) {
        loop {
            let mut guard = self.lock();
            let stack = &mut *guard;
            let now = Instant::ZERO + stack.epoch.elapsed().into();
            stack.interface.poll(now, &mut card, &mut stack.sockets);
            let delay = stack.interface.poll_delay(now, &stack.sockets);
            drop(guard);
            self.polled.notify_all();
            let _ = rung.recv_timeout(delay.map_or(Duration::MAX, Into::into));
        }
    }

    fn carry(&self, client: &TcpStream, target: SocketAddrV4) {
        let Some(handle) = self.lock().connect(target) else {
            return;
        };
        let _ = self.bell.try_send(());
        let _ = client.set_nodelay(true);
        let abort = |_| {
            let _ = client.shutdown(Shutdown::Both);
            self.when(handle, |_| true, Socket::abort);
        };
        let is_settled = |socket: &Socket| socket.may_send() || !socket.is_open();
        if self.when(handle, is_settled, |socket| socket.is_open()) {
            thread::scope(|scope| {
                let send = || self.send_all(client, handle).unwrap_or_else(abort);
                (thread::Builder::new().spawn_scoped(scope, send))
                    .and_then(|_| self.receive_all(handle, client))
                    .unwrap_or_else(abort);
            });
        }
        // An aborted socket forgets its peer once it has told it.
        let is_over = |socket: &Socket| {
            socket.state() == State::TimeWait || socket.remote_endpoint().is_none()
        };
        self.when(handle, is_over, |_| ());
        self.lock().sockets.remove(handle);
    }

    fn send_all(&self, mut client: &TcpStream, handle: SocketHandle) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let length @ 1.. = client.read(&mut buffer)? {
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let has_room = |socket: &Socket| socket.can_send() || !socket.may_send();
                // What the appliance said before it hung up must still reach the client.
                let Ok(sent) = self.when(handle, has_room, |socket| socket.send_slice(rest)) else {
                    return Ok(());
                };
                rest = &rest[sent..];
            }
        }
        self.when(handle, |_| true, Socket::close);
        Ok(())
    }

    fn receive_all(&self, handle: SocketHandle, mut client: &TcpStream) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let has_news = |socket: &Socket| socket.can_recv() || !socket.may_recv();
        while let Ok(length) = self.when(handle, has_news, |socket| socket.recv_slice(&mut buffer))
        {
            client.write_all(&buffer[..length])?;
        }
        client.shutdown(Shutdown::Write)?;
        // The appliance may still be listening. Once it is not, the sender has nothing to wait for.
        self.when(handle, |socket| !socket.is_open(), |_| ());
        client.shutdown(Shutdown::Read)
    }

    /// Waits until the socket is `ready`, acts on it, and asks for a poll.
    fn when<T>(
        &self,
        handle: SocketHandle,
        ready: impl Fn(&Socket<'static>) -> bool,
        action: impl FnOnce(&mut Socket<'static>) -> T,
    ) -> T {
        let must_wait = |stack: &mut Stack| !ready(stack.sockets.get(handle));
        let waited = self.polled.wait_while(self.lock(), must_wait);
        let mut stack = waited.unwrap_or_else(PoisonError::into_inner);
        let result = action(stack.sockets.get_mut(handle));
        let _ = self.bell.try_send(());
        result
    }

    fn lock(&self) -> MutexGuard<'_, Stack> {
        self.stack.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stack {
    fn connect(&mut self, target: SocketAddrV4) -> Option<SocketHandle> {
        let is_free = |port: &u16| {
            let sockets = self
                .sockets
                .iter()
                .filter_map(|(_, any)| Socket::downcast(any));
            (sockets.filter_map(Socket::local_endpoint)).all(|own| own.port != *port)
        };
        let port = OWN_PORTS.map(|_| fastrand::u16(OWN_PORTS)).find(is_free)?;
        let buffer = || SocketBuffer::new(vec![0; BUFFER_BYTES]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(PROBE_EVERY.into()));
        socket.set_timeout(Some(GIVE_UP_AFTER.into()));
        (socket.connect(self.interface.context(), target, port)).ok()?;
        Some(self.sockets.add(socket))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::switch;

    const ECHO: SocketAddrV4 = SocketAddrV4::new(Station::appliance(0).ip, 47007);

    /// Makes `server` echo one connection.
    fn echo(server: &Forwarder) -> impl FnOnce() {
        let buffer = || SocketBuffer::new(vec![0; 4096]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_ack_delay(None);
        socket.listen(ECHO.port()).unwrap();
        let handle = server.lock().sockets.add(socket);
        move || {
            server.when(handle, Socket::may_send, |_| ());
            let mut chunk = [0; 1024];
            let is_ready = |socket: &Socket| {
                socket.send_queue() < 2048 && (socket.can_recv() || !socket.may_recv())
            };
            while server.when(handle, is_ready, |socket| {
                let length = socket.recv_slice(&mut chunk);
                length.is_ok_and(|length| socket.send_slice(&chunk[..length]) == Ok(length))
            }) {}
            server.when(handle, |_| true, Socket::close);
        }
    }

    #[test]
    fn bytes_ends_and_refusals_cross_from_the_loopback_address() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("switch");
        switch::start(&socket).unwrap();
        let server = Forwarder::join(&socket, Station::appliance(0)).unwrap();
        let forwarder = Forwarder::join(&socket, Station::HOST).unwrap();
        let first = forwarder.forward(ECHO).unwrap();
        let second = forwarder.forward(ECHO).unwrap();
        assert!(first.ip().is_loopback() && second.ip().is_loopback() && first != second);

        let mut heard = Vec::new();
        let mut refused = TcpStream::connect(first).unwrap();
        assert_eq!(refused.read_to_end(&mut heard).unwrap(), 0);

        let said: Vec<_> = (0..300_000).map(|index| (index % 251) as u8).collect();
        let echo = echo(&server);
        let client = TcpStream::connect(second).unwrap();
        thread::scope(|scope| {
            scope.spawn(echo);
            scope.spawn(|| {
                (&client).write_all(&said).unwrap();
                client.shutdown(Shutdown::Write).unwrap();
            });
            (&client).read_to_end(&mut heard).unwrap();
        });
        assert!(heard == said);
        while forwarder.lock().sockets.iter().next().is_some() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
