//! Listens where the configuration says, and says so on the console.

use alloc::vec::Vec;
use core::net::SocketAddr;

use erdma::Machine;
use nvmf::{Addresses, Port, Target, Transport};

use crate::net::{Card, Network, Standing};
use crate::transport::Listeners;

#[derive(Default)]
pub(super) struct Ports {
    open: Vec<Port>,
    /// What the console was last told of the network.
    standing: Option<Standing>,
    standing_apart: Option<Standing>,
}

impl Ports {
    /// Listens on these ports and no others.
    pub fn follow(&mut self, wanted: Vec<Port>, listeners: &mut Listeners<impl Machine>) {
        listeners.listen(&wanted);
        let addresses = self.standing.map(Standing::addresses).unwrap_or_default();
        let added = wanted.iter().filter(|port| !self.open.contains(port));
        added.for_each(|port| announce(addresses, port));
        self.open = wanted;
    }

    pub fn report(&mut self, network: &Network<impl Card>, target: &mut Target) {
        let (standing, apart) = (network.standing(), network.standing_apart());
        match apart.filter(|&it| self.standing_apart.replace(it) != Some(it)) {
            None => {}
            Some(Standing::NoLink) => log::info!("management waits for its link to come up"),
            Some(Standing::NoAddress) => log::info!("management waits for an address from DHCP"),
            Some(Standing::Up(all)) => all
                .iter()
                .for_each(|it| log::info!("management is at {it}")),
        }
        let before = self.standing.replace(standing);
        if before == Some(standing) {
            return;
        }
        match standing {
            Standing::NoLink if before.is_some() => {
                log::warn!("the link has gone down; waiting for the network link to come up");
            }
            Standing::NoLink => log::info!("waiting for the network link to come up"),
            Standing::NoAddress => log::info!("waiting for an address from a DHCP server"),
            Standing::Up(addresses) => {
                target.set_addresses(addresses);
                self.open.iter().for_each(|port| announce(addresses, port));
            }
        }
    }
}

fn announce(addresses: Addresses, port: &Port) {
    let transport = port.transport.name().to_ascii_uppercase();
    let security = if port.tls { " with TLS" } else { "" };
    let usable = (addresses.iter()).filter(|it| it.is_ipv4() || port.transport == Transport::Tcp);
    for address in usable.map(|it| SocketAddr::new(it, port.service)) {
        match port.is_for_discovery() {
            true => log::info!("discovery answers on {address} over {transport}{security}"),
            false => log::info!("serving on {address} over {transport}{security}"),
        }
    }
}
