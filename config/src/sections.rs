//! The file's top level, and the tables that have no module of their own.

use alloc::{format, vec::Vec};
use core::net::Ipv4Addr;
use toml::de::DeTable;

use super::{
    Address, Config, Error, Network, Polling, Pool, Port, Purpose, Referral, Size, State,
    Transport, access,
    error::Place,
    subsystems,
    table::{NETWORK, POLLING, POOL, PORT, REFERRAL, ROOT, STATE, Table},
    value::{Unique, Value, parse_unicast},
};

const MAX_PORTS: usize = 16;
const MAX_REFERRALS: usize = 256;

const DEFAULT_PORT: Port = Port {
    transport: Transport::Rdma,
    service: 4420,
};

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;
/// The largest transfer must fit in the pool.
const SMALLEST_POOL: u64 = MIB;
const DEFAULT_POOL: Pool = Pool {
    unit: 2 * MIB,
    min: 4 * MIB,
    max: 256 * MIB,
    in_capsule: 16 * MIB,
};

pub(super) fn read<'a>(
    text: &'a str,
    root: &'a DeTable<'a>,
    purpose: Purpose<'_>,
) -> Result<Config, Error> {
    let root = Table::new(Place { text, offset: 0 }, &ROOT, root)?;
    let network = network(root.table("network", &NETWORK)?)?;
    let ports = ports(root)?;
    let state = root.optional("state", |value| state(value.table(&STATE)?))?;
    Ok(Config {
        network,
        subsystems: subsystems::read(root, state.as_ref())?,
        hosts: access::hosts(root, purpose.current())?,
        referrals: referrals(root)?,
        pool: pool(root.table("pool", &POOL)?)?,
        polling: Polling {
            spin: root.table("polling", &POLLING)?.flag("spin")?,
        },
        management: access::management(root, &ports, purpose)?,
        ports,
        state,
    })
}

fn state(table: Table<'_>) -> Result<State, Error> {
    let drive = table.required("drive", "\"SERIAL\"")?.drive_serial()?;
    Ok(State { drive })
}

fn network(table: Table<'_>) -> Result<Network, Error> {
    let address = table.optional("address", address)?.unwrap_or(Address::Dhcp);
    Ok(Network {
        address,
        gateway: table.optional("gateway", |value| gateway(value, address))?,
        mac: table.optional("mac", Value::mac)?,
    })
}

fn address(value: Value<'_>) -> Result<Address, Error> {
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

fn gateway(value: Value<'_>, address: Address) -> Result<Ipv4Addr, Error> {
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

fn ports(root: Table<'_>) -> Result<Vec<Port>, Error> {
    let mut ports = Vec::new();
    let mut services = Unique::default();
    for table in root.tables("port", &PORT, MAX_PORTS)? {
        let (transport, service) = (transport(table)?, service(table)?);
        if (ports.iter()).any(|it: &Port| it.service == service && it.transport != transport) {
            return Err(table.place_of("service").error(
                format!("RDMA and TCP cannot share port {service}, since iWARP connects over TCP"),
                "give one of them another `service`, such as 4421",
            ));
        }
        services.insert(service, table.place_of("service"), "port number")?;
        ports.push(Port { transport, service });
    }
    if ports.is_empty() {
        ports.push(DEFAULT_PORT);
    }
    Ok(ports)
}

fn transport(table: Table<'_>) -> Result<Transport, Error> {
    let named = |text: &str| {
        let mut all = [Transport::Rdma, Transport::Tcp].into_iter();
        all.find(|it| text.eq_ignore_ascii_case(it.name()))
    };
    let cure = "write \"rdma\" or \"tcp\"";
    let transport = table.optional("transport", |value| value.parsed(cure, named))?;
    Ok(transport.unwrap_or(DEFAULT_PORT.transport))
}

fn service(table: Table<'_>) -> Result<u16, Error> {
    let service = table.optional("service", |value| value.number(1..=u16::MAX))?;
    Ok(service.unwrap_or(DEFAULT_PORT.service))
}

fn referrals(root: Table<'_>) -> Result<Vec<Referral>, Error> {
    let mut referrals = Vec::new();
    let mut targets = Unique::default();
    for table in root.tables("referral", &REFERRAL, MAX_REFERRALS)? {
        let address = table.required("address", "\"192.0.2.11\"")?.ip()?;
        let service = service(table)?;
        let transport = transport(table)?;
        targets.insert((address, service, transport), table.place, "referral")?;
        referrals.push(Referral {
            address,
            service,
            transport,
        });
    }
    Ok(referrals)
}

/// A default gives way to the sizes that the file sets, so any one key can stand alone.
fn pool(table: Table<'_>) -> Result<Pool, Error> {
    let size = |key, least| table.optional(key, |value| value.size_in_steps(PAGE, least));
    let (unit, min) = (size("unit", PAGE)?, size("min", 0)?);
    let needed = unit.max(min).unwrap_or(0);
    let max = size("max", SMALLEST_POOL)?.unwrap_or(DEFAULT_POOL.max.max(needed));
    if needed > max {
        let key = if min == Some(needed) { "min" } else { "unit" };
        return Err(table.place_of(key).error(
            format!("`{key}` ({}) is above `max` ({})", Size(needed), Size(max)),
            format!("lower `{key}` or raise `max`"),
        ));
    }
    Ok(Pool {
        unit: unit.unwrap_or(DEFAULT_POOL.unit.min(max)),
        min: min.unwrap_or(DEFAULT_POOL.min.min(max)),
        max,
        in_capsule: size("in_capsule", 0)?.unwrap_or(DEFAULT_POOL.in_capsule),
    })
}
