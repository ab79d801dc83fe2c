//! Who is where on the lab's link.

use std::fmt;
use std::net::Ipv4Addr;

use kernel::config::{Address, Network};

const PREFIX_LEN: u8 = 24;
const HOST: u8 = 1;
const FIRST_APPLIANCE: u8 = 10;
/// The addresses from the first appliance's to 192.0.2.99.
pub(super) const MOST_APPLIANCES: usize = 90;

/// A machine's place on the link. Its network card and its erdma function share the MAC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Station {
    pub(crate) mac: [u8; 6],
    pub(crate) ip: Ipv4Addr,
    pub(crate) prefix_len: u8,
}

impl Station {
    /// The Linux host, or whatever takes its place.
    pub(crate) const HOST: Self = Self::numbered(HOST);

    const fn numbered(number: u8) -> Self {
        Self {
            mac: [0x52, 0x54, 0, 0, 2, number],
            ip: Ipv4Addr::new(192, 0, 2, number),
            prefix_len: PREFIX_LEN,
        }
    }

    /// The default place of an appliance, below [`MOST_APPLIANCES`].
    pub(crate) const fn appliance(number: usize) -> Self {
        Self::numbered(FIRST_APPLIANCE + number as u8)
    }

    /// The same machine, with whatever its configuration fixes.
    pub(super) fn configured(mut self, network: &Network) -> Self {
        self.mac = network.mac.unwrap_or(self.mac);
        if let Address::Static { ip, prefix_len } = network.address {
            (self.ip, self.prefix_len) = (ip, prefix_len);
        }
        self
    }

    /// A second address for the host, if it needs one to be this station's neighbour.
    pub(super) fn neighbour(&self, gateway: Option<Ipv4Addr>, taken: &[Ipv4Addr]) -> Option<Self> {
        if (Self::HOST.ip.to_bits() ^ self.ip.to_bits()) & self.mask() == 0 {
            return None;
        }
        let ip = gateway
            .into_iter()
            .chain(self.subnet())
            .find(|ip| !taken.contains(ip))?;
        Some(Self {
            ip,
            mac: Self::HOST.mac,
            ..*self
        })
    }

    /// A place for the forwarder of appliance `number`: the last free address of this subnet.
    pub(super) fn forwarder(&self, number: usize, taken: &[Ipv4Addr]) -> Option<Self> {
        Some(Self {
            ip: self.subnet().rfind(|ip| !taken.contains(ip))?,
            mac: [0x52, 0x54, 0, 0, 3, number as u8],
            ..*self
        })
    }

    fn mask(&self) -> u32 {
        u32::MAX << (32 - self.prefix_len)
    }

    fn subnet(&self) -> impl DoubleEndedIterator<Item = Ipv4Addr> {
        let base = self.ip.to_bits() & self.mask();
        (1..!self.mask()).map(move |member| Ipv4Addr::from_bits(base | member))
    }

    pub(crate) fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }
}

/// The address with its prefix length.
impl fmt::Display for Station {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.ip, self.prefix_len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_joins_a_foreign_subnet() {
        let ip = Ipv4Addr::new(10, 0, 0, 1);
        let foreign = Station {
            ip,
            ..Station::appliance(0)
        };
        let neighbour = |gateway| foreign.neighbour(gateway, &[ip]).unwrap().to_string();
        assert_eq!(neighbour(None), "10.0.0.2/24");
        assert_eq!(
            neighbour(Some(Ipv4Addr::new(10, 0, 0, 254))),
            "10.0.0.254/24"
        );
        assert_eq!(Station::appliance(0).neighbour(None, &[]), None);
    }
}
