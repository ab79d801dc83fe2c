//! Which ports, and so which subsystems, one appliance can take over.
//!
//! nvmet gives each port its own address, subsystems and ANA states. An appliance has one address,
//! and a subsystem has the same states on all its ports. So the port that served the most is taken
//! first, and another joins it only if it is at that address and would gain no ANA group.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::str::FromStr;

use config::Transport;
use toml::{Table, toml};

use crate::Report;
use crate::ports::{Endpoint, Port, family_name};
use crate::subsystems::Subsystem;

const MAX_PORTS: usize = 16;
const SERVES_NOTHING: &str = "it serves nothing that can be carried over";

/// What `--address IP/LENGTH` gives: the appliance's address and its subnet's prefix length.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    ip: IpAddr,
    prefix_len: u8,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.split_once('/').and_then(|(ip, prefix_len)| {
            Some(Self {
                ip: ip.trim().parse().ok()?,
                prefix_len: prefix_len.trim().parse().ok()?,
            })
        });
        parsed.ok_or("write an address and its prefix length, such as 192.0.2.10/24")
    }
}

/// The ports that are carried over.
pub(crate) struct Selection<'a> {
    /// In the order in which they were taken.
    ports: Vec<&'a Port>,
    /// `None` leaves it to DHCP.
    address: Option<Address>,
}

impl<'a> Selection<'a> {
    /// `None` if no port at `address` serves one of `subsystems`.
    pub fn new(
        ports: &'a [Port],
        subsystems: &[Subsystem],
        address: Option<Address>,
        report: &mut Report,
    ) -> Option<Self> {
        let candidates = ports.iter().filter(|port| {
            elsewhere(port, address).is_none() && subsystems.iter().any(|it| it.is_served_by(port))
        });
        let Some(pattern) = candidates.min_by_key(|port| Reverse(rank(port, subsystems))) else {
            for port in ports {
                let reason = elsewhere(port, address);
                let reason = reason.unwrap_or(SERVES_NOTHING.into());
                report.leave_out(format!("{}{reason}", port.name));
            }
            for Subsystem { name, .. } in subsystems {
                report.leave_out(format!("{name}no port that can be carried over serves it"));
            }
            return None;
        };
        let mut selection = Self {
            ports: vec![pattern],
            address: address.or_else(|| Some(without_subnet(pattern.endpoint.ip?, report))),
        };
        for port in ports.iter().filter(|&port| !std::ptr::eq(port, pattern)) {
            match selection.objection(port, subsystems) {
                Some(reason) => report.leave_out(format!("{}{reason}", port.name)),
                None => selection.ports.push(port),
            }
        }
        Some(selection)
    }

    /// Why `port` cannot join the selection.
    fn objection(&self, port: &Port, subsystems: &[Subsystem]) -> Option<String> {
        if let (Some(ip), None) = (port.endpoint.ip, self.address) {
            return Some(format!(
                "it listens on {ip} alone, and the appliance gets its address by DHCP; add \
                 --address {ip}/LENGTH to serve there"
            ));
        }
        if let Some(reason) = elsewhere(port, self.address) {
            return Some(reason);
        }
        if !subsystems.iter().any(|it| it.is_served_by(port)) {
            return Some(SERVES_NOTHING.into());
        }
        for subsystem in subsystems.iter().filter(|it| it.is_served_by(port)) {
            let (nqn, first) = (&subsystem.nqn, self.ports_of(subsystem).next());
            let is_gained = |&id: &u32| first.is_some_and(|it| it.reaches(id)) && !port.reaches(id);
            if let Some(id) = subsystem
                .exported()
                .map(|it| it.ana_group())
                .find(is_gained)
            {
                return Some(format!(
                    "ANA group {id} of {nqn:?} is inaccessible there, and Pollux has the same \
                     states on every port"
                ));
            }
        }
        let Endpoint {
            transport, service, ..
        } = port.endpoint;
        if let Some(other) = self.ports.iter().find(|it| it.endpoint.service == service) {
            return Some(format!(
                "{} already has the number {service}, which two ports can share only if one is \
                 TCP and the other RDMA in RoCEv2 mode; to keep it, add a [[port]] with \
                 transport = {:?} and another service",
                other.title(),
                transport.name()
            ));
        }
        (self.ports.len() == MAX_PORTS).then(|| format!("Pollux has at most {MAX_PORTS} ports"))
    }

    /// The ports that serve `subsystem`. It takes its ANA states from the first.
    pub fn ports_of(&self, subsystem: &Subsystem) -> impl Iterator<Item = &'a Port> {
        let ports = self.ports.iter().copied();
        ports.filter(|port| subsystem.is_served_by(port))
    }

    /// Gives `[network]`, `[[port]]` and `[[referral]]`.
    pub fn tables(&self, subsystems: &[Subsystem], report: &mut Report) -> Table {
        let (mut ports, mut referrals) = (Vec::new(), BTreeSet::<Endpoint>::new());
        let is_carried = |it: &&Subsystem| self.ports_of(it).next().is_some();
        let carried = subsystems.iter().filter(is_carried);
        let mut by_number = self.ports.clone();
        by_number.sort_by_key(|port| port.endpoint.service);
        for port in by_number {
            report.keep(&port.notes);
            referrals.extend(&port.referrals);
            let mut table = table(Endpoint {
                ip: None,
                ..port.endpoint
            });
            if !carried.clone().all(|it| it.is_served_by(port)) {
                let served = carried.clone().filter(|it| it.is_served_by(port));
                let nqns = Vec::from_iter(served.map(|it| it.nqn.as_str()));
                table.insert("subsystems".into(), nqns.into());
            }
            ports.push(table);
        }
        let referrals = Vec::from_iter(referrals.into_iter().map(table));
        let address = match self.address {
            Some(Address { ip, prefix_len }) => format!("{ip}/{prefix_len}"),
            None => "dhcp".into(),
        };
        // Every port answers at every address, so a second one would widen access.
        let network = match self.address.is_some_and(|it| it.ip.is_ipv6()) {
            true => toml! { address = "none" address6 = address },
            false => toml! { address = address },
        };
        toml! {
            network = network
            port = ports
            referral = referrals
        }
    }
}

/// The best pattern reaches the most namespaces that have a `--map`, or else that could have one.
/// Among equals, one with an address of its own can be joined by more ports.
fn rank(port: &Port, subsystems: &[Subsystem]) -> impl Ord + use<> {
    let served = subsystems.iter().filter(|it| it.is_served_by(port));
    let namespaces = served.clone().flat_map(|it| it.exported());
    let reached = namespaces.filter(|it| port.reaches(it.ana_group()));
    (
        reached.clone().filter(|it| it.is_mapped()).count(),
        reached.count(),
        served.count(),
        !port.endpoint.is_ipv6,
        port.endpoint.ip.is_some(),
        port.endpoint.transport == Transport::Rdma,
    )
}

/// Says so if `port` listens only on another address.
fn elsewhere(port: &Port, address: Option<Address>) -> Option<String> {
    let is_ipv6 = port.endpoint.is_ipv6;
    let has_family = address.map_or(!is_ipv6 || port.endpoint.ip.is_some(), |it| {
        it.ip.is_ipv6() == is_ipv6
    });
    if port.endpoint.ip.is_none() && !has_family {
        let family = family_name(is_ipv6);
        return Some(format!(
            "it listens on {family} alone; for an appliance in its place, import with an {family} --address"
        ));
    }
    let (own, ours) = (port.endpoint.ip?, address?.ip);
    (own != ours).then(|| {
        format!(
            "it listens on {own}, and the appliance's one address is {ours}; for an appliance in \
             its place, import with --address {own}/LENGTH"
        )
    })
}

/// DHCP could put the appliance on any network, and a guessed subnet could hold more hosts.
fn without_subnet(ip: IpAddr, report: &mut Report) -> Address {
    let prefix_len = if ip.is_ipv4() { 32 } else { 128 };
    report.left_out.insert(
        0,
        format!(
            "the subnet of {ip}: the file does not give it, so the address is {ip}/{prefix_len}, \
             which no host can reach; add --address {ip}/LENGTH, as `ip address` shows it on the old target"
        ),
    );
    Address { ip, prefix_len }
}

fn table(endpoint: Endpoint) -> Table {
    let (transport, service) = (endpoint.transport.name(), endpoint.service);
    let mut table = toml! {
        transport = transport
        service = service
    };
    table.extend(endpoint.tls.then(|| ("tls".into(), true.into())));
    table.extend((endpoint.ip).map(|ip| ("address".into(), ip.to_string().into())));
    table
}
