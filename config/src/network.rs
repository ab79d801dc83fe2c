//! Where appliances are on the network: `[network]`, `[[port]]` and `[[referral]]`.

use alloc::{collections::BTreeSet, format, string::String, vec::Vec};
use core::fmt::{self, Display, Formatter};
use core::net::Ipv4Addr;

use crate::schema::table;
use crate::table::Key;
use crate::value::{Unique, Value, parse_unicast};
use crate::{Error, Subsystem, Transport};

const MAX_PORTS: usize = 16;
const MAX_REFERRALS: usize = 256;

const DEFAULT_PORT: Port = Port {
    transport: Transport::Rdma,
    service: 4420,
    subsystems: None,
};
/// Where `nvme discover -t tcp` goes unless it is given a port.
const DISCOVERY_SERVICE: u16 = 8009;

table! {
    /// The `[network]` table.
    #[derive(Copy)]
    pub struct Network in "[network]", read(key) {
        /// The appliance's own address.
        address: Address = key.or(Address::Dhcp, read_address)?,
        /// The default route. Only with a static address, and within its subnet.
        gateway: Option<Ipv4Addr> = key.optional(|value| read_gateway(value, address))?,
        /// Picks among several network cards.
        mac: Option<[u8; 6]> = key.optional(Value::mac)?,
    }
}

table! {
    /// A `[[port]]` table.
    pub struct Port in "[[port]]", read(key, known: &BTreeSet<&str>) {
        /// How capsules travel.
        transport: Transport = key.or(DEFAULT_PORT.transport, read_transport)?,
        /// The port number, never 0.
        service: u16 = key.or(DEFAULT_PORT.service, Value::service)?,
        /// The subsystems that it serves beside discovery, or `None` for all.
        subsystems: Option<Nqns> = key.optional(|value| read_subsystems(value, known))?,
    }
}

table! {
    /// A `[[referral]]` table.
    #[derive(Copy)]
    pub struct Referral in "[[referral]]", read(key) {
        /// The other appliance's address.
        address: Ipv4Addr = key.required("\"192.0.2.11\"")?.ip()?,
        /// How hosts reach it.
        transport: Transport = key.or(DEFAULT_PORT.transport, read_transport)?,
        /// Its port number, never 0.
        service: u16 = key.or(DEFAULT_PORT.service, Value::service)?,
    }
}

/// The names of some of the file's subsystems.
pub type Nqns = BTreeSet<String>;

impl Port {
    /// Whether hosts can connect to this subsystem through it.
    pub fn serves(&self, nqn: &str) -> bool {
        self.subsystems.as_ref().is_none_or(|it| it.contains(nqn))
    }
}

impl crate::Config {
    /// The port for discovery alone that comes with any TCP port, unless its number is taken.
    pub fn discovery_port(&self) -> Option<Port> {
        let ports = self.ports.iter().map(|it| it.service);
        let mut services = ports.chain(self.management.as_ref().map(|it| it.service));
        let has_tcp = self.ports.iter().any(|it| it.transport == Transport::Tcp);
        (has_tcp && services.all(|it| it != DISCOVERY_SERVICE)).then(|| Port {
            transport: Transport::Tcp,
            service: DISCOVERY_SERVICE,
            subsystems: Some(Nqns::new()),
        })
    }
}

fn read_subsystems(value: Value<'_>, known: &BTreeSet<&str>) -> Result<Nqns, Error> {
    let mut seen = Unique::default();
    let read = |item: Value<'_>| {
        let nqn = item.as_text().and_then(|nqn| known.get(nqn));
        let nqn = nqn.ok_or_else(|| item.invalid("list only the `nqn` of a [[subsystem]]"))?;
        Ok(String::from(*nqn))
    };
    let items = value.list("write a list, such as [\"nqn.2026-12.com.example:storage\"]")?;
    let checked = items.into_iter().map(|item| {
        let nqn = read(item)?;
        seen.insert(nqn.clone(), item.place, "subsystem")?;
        Ok(nqn)
    });
    checked.collect()
}

/// Where the appliance gets its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// From a DHCP server.
    Dhcp,
    /// From the file.
    Static {
        /// A unicast address.
        ip: Ipv4Addr,
        /// The subnet's prefix length, from 1 to 32.
        prefix_len: u8,
    },
}

impl Display for Address {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dhcp => f.write_str("dhcp"),
            Self::Static { ip, prefix_len } => write!(f, "{ip}/{prefix_len}"),
        }
    }
}

fn read_address(value: Value<'_>) -> Result<Address, Error> {
    let cure =
        "write \"dhcp\", or a host's IPv4 address and prefix length, such as \"192.0.2.10/24\"";
    value.parsed(cure, |text| {
        if text.eq_ignore_ascii_case("dhcp") {
            return Some(Address::Dhcp);
        }
        let (ip, prefix_len) = text.split_once('/')?;
        let ip = parse_unicast(ip)?;
        let prefix_len = prefix_len
            .trim()
            .parse()
            .ok()
            .filter(|len| (1..=32).contains(len))?;
        is_host_of(ip, ip, prefix_len).then_some(Address::Static { ip, prefix_len })
    })
}

/// Whether a host on the subnet `subnet/prefix_len` can have the address `ip`.
fn is_host_of(ip: Ipv4Addr, subnet: Ipv4Addr, prefix_len: u8) -> bool {
    let host_mask = u32::MAX.unbounded_shr(prefix_len.into());
    let host = ip.to_bits() & host_mask;
    // Subnets of one or two addresses have no network or broadcast address.
    let reserved = host_mask > 1 && (host == 0 || host == host_mask);
    !reserved && (ip.to_bits() ^ subnet.to_bits()) & !host_mask == 0
}

fn read_gateway(value: Value<'_>, address: Address) -> Result<Ipv4Addr, Error> {
    let gateway = value.ip()?;
    let Address::Static { ip, prefix_len } = address else {
        return Err(value.place.error(
            "`gateway` is set, but the address comes from DHCP",
            "remove `gateway`, or set a static `address`",
        ));
    };
    if gateway == ip || !is_host_of(gateway, ip, prefix_len) {
        return Err(value.invalid(format!(
            "name another host on the subnet of {ip}/{prefix_len}"
        )));
    }
    Ok(gateway)
}

fn read_transport(value: Value<'_>) -> Result<Transport, Error> {
    value.parsed("write \"rdma\" or \"tcp\"", |text| {
        let mut all = [Transport::Rdma, Transport::Tcp].into_iter();
        all.find(|it| text.eq_ignore_ascii_case(it.name()))
    })
}

pub(crate) fn ports(key: Key<'_>, subsystems: &[Subsystem]) -> Result<Vec<Port>, Error> {
    let known = subsystems.iter().map(|it| it.nqn.as_str()).collect();
    let mut ports = Vec::new();
    let mut services = Unique::default();
    for table in key.tables(&Port::SCHEMA, MAX_PORTS)? {
        let (port, place) = (Port::read(table, &known)?, table.key("service").place());
        let (transport, service) = (port.transport, port.service);
        if (ports.iter()).any(|it: &Port| it.service == service && it.transport != transport) {
            return Err(place.error(
                format!("RDMA and TCP cannot share port {service}, since iWARP connects over TCP"),
                "give one of them another `service`, such as 4421",
            ));
        }
        services.insert(service, place, "port number")?;
        ports.push(port);
    }
    if ports.is_empty() {
        ports.push(DEFAULT_PORT);
    }
    Ok(ports)
}

pub(crate) fn referrals(key: Key<'_>) -> Result<Vec<Referral>, Error> {
    let mut referrals = Vec::new();
    let mut targets = Unique::default();
    for table in key.tables(&Referral::SCHEMA, MAX_REFERRALS)? {
        let to = Referral::read(table)?;
        targets.insert(
            (to.address, to.service, to.transport),
            table.place,
            "referral",
        )?;
        referrals.push(to);
    }
    Ok(referrals)
}
