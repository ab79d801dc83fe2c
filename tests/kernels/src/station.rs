//! This kernel's place on the link, and its connections to the one peer.

use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use boot::erdma::{Bar0, Pair};
use boot::virtio::Net;
use boot::{System, clock};
use erdma::cm::{ConnectionId, Endpoint};
use erdma::{Device, Error, Qp, Result};

use crate::PATIENCE;

const LISTEN_PAUSE: Duration = Duration::from_millis(2);
const REDIAL_PAUSE: Duration = Duration::from_millis(200);

/// The adapter with its network card.
pub type Node = Endpoint<Bar0, Net>;

/// A connection, and the peer's private data.
pub type Connection = (ConnectionId, Vec<u8>);

/// A node, and the address of its peer.
pub struct Station {
    /// The node.
    pub node: Node,
    /// This kernel's address.
    pub address: Ipv4Addr,
    /// The peer's address.
    pub peer: Ipv4Addr,
}

impl Station {
    /// Takes the machine's first adapter that has a network card.
    pub fn find_pair(system: &mut System) -> Result<Pair> {
        let pair = boot::erdma::find(&mut system.pci).pairs.into_iter().next();
        pair.ok_or(Error::Invalid(
            "found no erdma adapter with a virtio-net card of the same MAC",
        ))
    }

    /// Joins the link, with the `address=A/N` and `peer=B` of the command line.
    pub fn open(system: &System, device: Device<Bar0>, card: Net) -> Result<Self> {
        let parse = || {
            let (address, prefix) = system.argument("address")?.split_once('/')?;
            let peer = system.argument("peer")?;
            Some((
                address.parse().ok()?,
                prefix.parse().ok()?,
                peer.parse().ok()?,
            ))
        };
        let (address, prefix, peer) = parse().ok_or(Error::Invalid(
            "the command line needs address=A.B.C.D/N and peer=A.B.C.D",
        ))?;
        Ok(Self {
            node: Endpoint::new(device, card, address, prefix)?,
            address,
            peer,
        })
    }

    /// Of two kernels, the one with the lower address leads.
    pub fn leads(&self) -> bool {
        self.address < self.peer
    }

    /// Connects to the peer as soon as it listens.
    pub fn dial(&mut self, qp: &Qp<Bar0>, port: u16, data: &[u8]) -> Result<Connection> {
        let peer = SocketAddrV4::new(self.peer, port);
        persist(REDIAL_PAUSE, || self.node.connect(qp, peer, data))
    }

    /// Accepts the peer's connection.
    pub fn answer(&mut self, qp: &Qp<Bar0>, port: u16, data: &[u8]) -> Result<Connection> {
        // `accept` spins, which would take a core from the peer's emulator while that starts.
        persist(LISTEN_PAUSE, || {
            self.node.accept(qp, port, data, Duration::ZERO)
        })
    }

    /// Connects to another kernel that calls this too.
    pub fn meet(&mut self, qp: &Qp<Bar0>, port: u16, data: &[u8]) -> Result<Connection> {
        match self.leads() {
            true => self.answer(qp, port, data),
            false => self.dial(qp, port, data),
        }
    }
}

/// Tries again while the peer is not there yet.
fn persist(pause: Duration, mut attempt: impl FnMut() -> Result<Connection>) -> Result<Connection> {
    let deadline = clock::now() + PATIENCE;
    loop {
        match attempt() {
            Err(Error::ConnectionClosed | Error::Timeout(_)) if clock::now() < deadline => {
                clock::delay(pause);
            }
            outcome => return outcome,
        }
    }
}
