//! Where appliances are on the network: `[network]`, `[[port]]` and `[[referral]]`.

use alloc::{collections::BTreeSet, format, string::String, vec::Vec};
use core::fmt::{self, Display, Formatter};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::ops::RangeInclusive;

use crate::schema::{Schema, table};
use crate::table::Key;
use crate::value::{Unique, Value, parse_unicast};
use crate::{Error, Flag, Subsystem, Transport};

/// The MTUs that a file or a DHCP server may ask for. IPv6 needs the least.
pub const MTUS: RangeInclusive<u16> = 1280..=9216;
const MAX_PORTS: usize = 16;
const MAX_REFERRALS: usize = 256;

const DEFAULT_PORT: Port = Port {
    transport: Transport::Rdma,
    service: 4420,
    tls: Flag(false),
    subsystems: None,
};
/// Where `nvme discover -t tcp` goes unless it is given a port.
const DISCOVERY_SERVICE: u16 = 8009;

table! {
    /// The `[network]` table, or `[management.network]`.
    #[derive(Copy)]
    pub struct Network in "[network]", read(key) {
        /// The appliance's own address.
        address: Address = key.or(Address::Dhcp, |it| read_address(it, key.sibling("address6")))?,
        /// The default route. Only with a static address, and within its subnet unless that is a /32.
        gateway: Option<Ipv4Addr> = key.optional(|value| read_gateway(value, address))?,
        /// Picks among several network cards.
        mac: Option<[u8; 6]> = key.optional(Value::mac)?,
        /// An IPv6 address beside the other, with its prefix length.
        address6: Option<(Ipv6Addr, u8)> = key.optional(read_address6)?,
        /// Its default route: link-local, or within its subnet.
        gateway6: Option<Ipv6Addr> = key.optional(|value| read_gateway6(value, address6))?,
        /// The id in the 802.1Q tag of every frame.
        vlan: Option<u16> = key.optional(|it| it.number(1..=4094))?,
        /// The largest IP packet, whatever the card and DHCP say.
        mtu: Option<u16> = key.optional(|it| it.number(MTUS))?,
        /// `false` leaves the card with one queue pair and no offloads.
        offloads: Option<bool> = key.optional(Value::boolean)?,
    }
}

table! {
    /// A `[[port]]` table.
    pub struct Port in "[[port]]", read(key, known: &BTreeSet<&str>) {
        /// How capsules travel.
        transport: Transport = key.or(DEFAULT_PORT.transport, read_transport)?,
        /// The port number, never 0.
        service: u16 = key.or(DEFAULT_PORT.service, Value::service)?,
        /// Whether every connection must use TLS. Only for TCP.
        tls: Flag = Flag(key.or(false, |value| read_tls(value, transport))?),
        /// The subsystems that it serves beside discovery, or `None` for all.
        subsystems: Option<Nqns> = key.optional(|value| read_subsystems(value, known))?,
    }
}

table! {
    /// A `[[referral]]` table.
    #[derive(Copy)]
    pub struct Referral in "[[referral]]", read(key) {
        /// The other appliance's address.
        address: IpAddr = key.required("\"192.0.2.11\"")?.ip()?,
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
    /// The port for discovery alone that comes with a plain TCP port, unless its number is taken.
    pub fn discovery_port(&self) -> Option<Port> {
        let ports = self.ports.iter().map(|it| it.service);
        let mut services = ports.chain(self.management.as_ref().map(|it| it.service));
        let has_tcp = self
            .ports
            .iter()
            .any(|it| it.transport == Transport::Tcp && !it.tls.0);
        (has_tcp && services.all(|it| it != DISCOVERY_SERVICE)).then(|| Port {
            transport: Transport::Tcp,
            service: DISCOVERY_SERVICE,
            tls: Flag(false),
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
    /// It has no IPv4 address.
    None,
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
            Self::None => f.write_str("none"),
            Self::Static { ip, prefix_len } => write!(f, "{ip}/{prefix_len}"),
        }
    }
}

fn read_address(value: Value<'_>, address6: Key<'_>) -> Result<Address, Error> {
    if (value.as_text()).is_some_and(|it| it.eq_ignore_ascii_case("none")) {
        let lacking = || value.invalid("set `address6` too, or the appliance has no address");
        return address6.get().map(|_| Address::None).ok_or_else(lacking);
    }
    let cure =
        "write \"dhcp\", or a host's IPv4 address and prefix length, such as \"192.0.2.10/24\"";
    value.parsed(cure, |text| {
        if text.eq_ignore_ascii_case("dhcp") {
            return Some(Address::Dhcp);
        }
        let (ip, prefix_len) = text.split_once('/')?;
        let IpAddr::V4(ip) = parse_unicast(ip)? else {
            return None;
        };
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
    let IpAddr::V4(gateway) = value.ip()? else {
        return Err(value.invalid("write an IPv4 address, or use `gateway6`"));
    };
    let Address::Static { ip, prefix_len } = address else {
        return Err(value.place.error(
            format!(
                "`gateway` is set, but the address {}",
                if address == Address::Dhcp {
                    "comes from DHCP"
                } else {
                    "is \"none\""
                }
            ),
            "remove `gateway`, or set a static `address`",
        ));
    };
    if gateway == ip || (prefix_len < 32 && !is_host_of(gateway, ip, prefix_len)) {
        return Err(value.invalid(format!(
            "name another host on the subnet of {ip}/{prefix_len}"
        )));
    }
    Ok(gateway)
}

fn read_address6(value: Value<'_>) -> Result<(Ipv6Addr, u8), Error> {
    let cure = "write a host's IPv6 address and prefix length, such as \"2001:db8::10/64\"";
    value.parsed(cure, |text| {
        let (ip, prefix_len) = text.split_once('/')?;
        match (parse_unicast(ip)?, prefix_len.trim().parse().ok()?) {
            (IpAddr::V6(ip), prefix_len @ 1..=128) if !ip.is_unicast_link_local() => {
                Some((ip, prefix_len))
            }
            _ => None,
        }
    })
}

fn read_gateway6(value: Value<'_>, address: Option<(Ipv6Addr, u8)>) -> Result<Ipv6Addr, Error> {
    let Some((ip, prefix_len)) = address else {
        let cause = "`gateway6` is set, but `address6` is not";
        return Err(value.place.error(cause, "add `address6`, or remove it"));
    };
    let is_on_link = |it: Ipv6Addr| {
        let shared_bits = (it.to_bits() ^ ip.to_bits()).leading_zeros();
        it.is_unicast_link_local() || (prefix_len.into()..128).contains(&shared_bits)
    };
    match value.ip()? {
        IpAddr::V6(gateway) if is_on_link(gateway) => Ok(gateway),
        _ => Err(value.invalid(format!(
            "name a link-local address, or another host on the subnet of {ip}/{prefix_len}"
        ))),
    }
}

/// Reads `[management.network]`, which must differ from the `data` network in its card or its VLAN.
pub(crate) fn apart(value: Value<'_>, data: &Network) -> Result<Network, Error> {
    const SCHEMA: Schema = Schema {
        header: "[management.network]",
        ..Network::SCHEMA
    };
    let own = Network::read(value.table(&SCHEMA)?)?;
    if own.mac.is_none_or(|it| Some(it) == data.mac) && own.vlan == data.vlan {
        return Err(value.place.error(
            "[management.network] is on the same card and VLAN as [network]",
            "give it a `vlan` of its own, or another card's `mac`",
        ));
    }
    Ok(own)
}

fn read_tls(value: Value<'_>, transport: Transport) -> Result<bool, Error> {
    match (value.boolean()?, transport) {
        (true, Transport::Rdma) => Err(value.place.error(
            "RDMA cannot use TLS",
            "add transport = \"tcp\" to this port, or remove `tls`",
        )),
        (tls, _) => Ok(tls),
    }
}

fn read_transport(value: Value<'_>) -> Result<Transport, Error> {
    value.parsed("write \"rdma\" or \"tcp\"", |text| {
        let mut all = [Transport::Rdma, Transport::Tcp].into_iter();
        all.find(|it| text.eq_ignore_ascii_case(it.name()))
    })
}

pub(crate) fn ports(
    key: Key<'_>,
    subsystems: &[Subsystem],
    network: &Network,
) -> Result<Vec<Port>, Error> {
    let known = subsystems.iter().map(|it| it.nqn.as_str()).collect();
    let mut ports = Vec::new();
    let mut services = Unique::default();
    for table in key.tables(&Port::SCHEMA, MAX_PORTS)? {
        let (port, place) = (Port::read(table, &known)?, table.key("service").place());
        services.insert((port.service, port.transport), place, "port number")?;
        ports.push(port);
    }
    if ports.is_empty() {
        ports.push(DEFAULT_PORT);
    }
    let obstacle = match network {
        Network { vlan: Some(_), .. } => {
            "has a `vlan`, but the erdma adapter cannot tag RDMA's frames"
        }
        Network {
            address: Address::None,
            ..
        } => "has no IPv4 address, which RDMA needs",
        _ => return Ok(ports),
    };
    if ports.iter().any(|it| it.transport == Transport::Rdma) {
        return Err(key.sibling("network").place().error(
            format!("[network] {obstacle}"),
            "change that, or have only [[port]] tables with transport = \"tcp\"",
        ));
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
