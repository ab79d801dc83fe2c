//! This kernel's place on the link, and its connections to the one peer.

use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use boot::erdma::{Bar0, Pair};
use boot::virtio::Net;
use boot::{System, clock};
use erdma::cm::{Compatibility, ConnectionId, Endpoint};
use erdma::{Device, Error, Qp, Result};

use crate::PATIENCE;

const LISTEN_PAUSE: Duration = Duration::from_millis(2);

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

    /// Joins the link, with the `address=A/N` and `peer=B` of the command line. With
    /// `compat_mode=yes` there, it connects as Alibaba's driver does in compatibility mode.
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
        let mut node = Endpoint::new(device, card, address, prefix)?;
        if system.argument("compat_mode") == Some("yes") {
            (node.manager).enable_compatibility(Compatibility::AcceptAndConnect);
        }
        Ok(Self {
            node,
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
        self.node.connect_within(qp, peer, data, PATIENCE)
    }

    /// Accepts the peer's connection.
    pub fn answer(&mut self, qp: &Qp<Bar0>, port: u16, data: &[u8]) -> Result<Connection> {
        let deadline = clock::now() + PATIENCE;
        loop {
            // `accept` spins, which would take a core from the peer's emulator while that starts.
            match self.node.accept(qp, port, data, Duration::ZERO) {
                Err(Error::ConnectionClosed | Error::Timeout(_)) if clock::now() < deadline => {
                    clock::delay(LISTEN_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    /// Connects to another kernel that calls this too.
    pub fn meet(&mut self, qp: &Qp<Bar0>, port: u16, data: &[u8]) -> Result<Connection> {
        match self.leads() {
            true => self.answer(qp, port, data),
            false => self.dial(qp, port, data),
        }
    }
}
