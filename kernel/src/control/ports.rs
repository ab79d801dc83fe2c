//! Listens where the configuration says, and says so on the console.

use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};

use erdma::Machine;
use nvmf::{Port, Target};

use crate::net::Standing;
use crate::transport::Listeners;

#[derive(Default)]
pub(super) struct Ports {
    open: Vec<Port>,
    /// What the console was last told of the network.
    standing: Option<Standing>,
}

impl Ports {
    /// Listens on these ports and no others.
    pub fn follow(&mut self, wanted: Vec<Port>, listeners: &mut Listeners<impl Machine>) {
        listeners.listen(wanted.iter().map(|port| (port.transport, port.service)));
        if let Some(Standing::Up(address)) = self.standing {
            let added = wanted.iter().filter(|port| !self.open.contains(port));
            added.for_each(|port| announce(address, port));
        }
        self.open = wanted;
    }

    pub fn report(&mut self, standing: Standing, target: &mut Target) {
        if self.standing.replace(standing) == Some(standing) {
            return;
        }
        match standing {
            Standing::NoLink => log::info!("waiting for the network link to come up"),
            Standing::NoAddress => log::info!("waiting for an address from a DHCP server"),
            Standing::Up(address) => {
                target.set_address(address);
                self.open.iter().for_each(|port| announce(address, port));
            }
        }
    }
}

fn announce(address: Ipv4Addr, port: &Port) {
    let transport = port.transport.name().to_ascii_uppercase();
    let address = SocketAddrV4::new(address, port.service);
    match port.is_for_discovery() {
        true => log::info!("discovery answers on {address} over {transport}"),
        false => log::info!("serving on {address} over {transport}"),
    }
}
