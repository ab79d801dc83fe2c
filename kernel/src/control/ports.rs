//! Listens where the configuration says, and says so on the console.

use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};

use erdma::Machine;
use nvmf::Transport;

use super::network::Standing;
use super::{Card, Control, State};
use crate::config::{Config, Port};
use crate::drive::DriveQueue;

/// The configuration's ports, less those for RDMA on a machine without an adapter.
pub(super) fn served(config: &Config, has_adapter: bool) -> impl Iterator<Item = Port> {
    let ports = config.ports.iter().copied();
    ports.filter(move |port| has_adapter || port.transport == Transport::Tcp)
}

fn services(ports: &[Port], transport: Transport) -> Vec<u16> {
    let ports = ports.iter().filter(|port| port.transport == transport);
    ports.map(|port| port.service).collect()
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// Listens on the configuration's ports and no others, or on none on the way down.
    pub(super) fn follow_ports(&mut self) {
        let wanted = served(&self.config, self.booted.has_adapter);
        let wanted = wanted.filter(|_| self.state == State::Running).collect();
        let old = core::mem::replace(&mut self.ports, wanted);
        for service in services(&old, Transport::Rdma) {
            self.network.manager().stop_listening(service);
        }
        for service in services(&self.ports, Transport::Rdma) {
            let listening = self.network.manager().listen(service);
            listening.expect("a configuration never names port 0");
        }
        (self.network.streams()).listen(services(&self.ports, Transport::Tcp));
        if let Some(Standing::Up(address)) = self.standing {
            let added = self.ports.iter().filter(|port| !old.contains(port));
            added.for_each(|port| announce(address, port));
        }
    }

    pub(super) fn report_standing(&mut self) {
        let standing = self.network.standing();
        if self.standing.replace(standing) == Some(standing) {
            return;
        }
        match standing {
            Standing::NoLink => log::info!("waiting for the network link to come up"),
            Standing::NoAddress => log::info!("waiting for an address from a DHCP server"),
            Standing::Up(address) => {
                self.target.set_address(address);
                self.ports.iter().for_each(|port| announce(address, port));
            }
        }
    }
}

fn announce(address: Ipv4Addr, port: &Port) {
    let transport = port.transport.name().to_ascii_uppercase();
    let address = SocketAddrV4::new(address, port.service);
    log::info!("serving on {address} over {transport}");
}
