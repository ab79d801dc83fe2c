//! nvmet's ports and their referrals.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::Result;
use kernel::config::Transport;
use toml::{Table, toml};

use super::json::Object;

const DEFAULT_SERVICE: u16 = 4420;

/// What one port serves.
pub(super) struct Link {
    pub subsystems: Vec<String>,
    /// The states of its ANA groups, by id.
    pub ana_states: BTreeMap<u32, String>,
}

pub(super) type Links = Vec<Link>;

/// Adds `[[port]]` and `[[referral]]` to `ours`. nvmet repeats both for each address it has.
pub(super) fn convert(root: &mut Object<'_>, ours: &mut Table) -> Result<Links> {
    let mut services = BTreeSet::new();
    let mut referrals = BTreeSet::new();
    let mut links = Links::new();
    for mut port in root.objects("ports")? {
        port.label("port", "portid")?;
        services.extend(service(&mut port)?);
        links.push(Link {
            subsystems: port.texts("subsystems")?,
            ana_states: ana_states(&mut port)?,
        });
        for entry in port.objects("referrals")? {
            referrals.extend(referral(entry)?);
        }
        note_tuning(port)?;
    }
    let port = |(transport, service): (Transport, u16)| {
        let transport = transport.name();
        toml! {
            transport = transport
            service = service
        }
    };
    let referral = |(transport, address, service): (Transport, Ipv4Addr, u16)| {
        let (transport, address) = (transport.name(), address.to_string());
        toml! {
            transport = transport
            address = address
            service = service
        }
    };
    ours.insert(
        "port".into(),
        Vec::from_iter(apart(&services, root).map(port)).into(),
    );
    ours.insert(
        "referral".into(),
        Vec::from_iter(referrals.into_iter().map(referral)).into(),
    );
    Ok(links)
}

/// Moves each TCP port whose number RDMA has too, as RoCE and InfiniBand allow, to a free one.
fn apart(
    ports: &BTreeSet<(Transport, u16)>,
    root: &mut Object<'_>,
) -> impl Iterator<Item = (Transport, u16)> + use<> {
    let mut by_service = BTreeMap::new();
    for &(transport, service) in ports {
        let is_free = |other: &u16| {
            !by_service.contains_key(other) && ports.iter().all(|(_, taken)| taken != other)
        };
        let mut chosen = service;
        if by_service.contains_key(&service) {
            chosen = (service..=u16::MAX)
                .chain(1..service)
                .find(is_free)
                .unwrap_or(service);
            root.note(format!(
                "ports: RDMA and TCP cannot share {service}, so TCP has {chosen}"
            ));
        }
        by_service.insert(chosen, transport);
    }
    (by_service.into_iter()).map(|(service, transport)| (transport, service))
}

/// An `addr` object. Only RDMA and TCP over IPv4, without TLS, can be carried over.
enum Endpoint {
    Served(Transport, Ipv4Addr, u16),
    /// Holds a description.
    Other(String),
}

fn endpoint(owner: &mut Object<'_>) -> Result<Endpoint> {
    let mut addr = owner.object("addr")?;
    let transport = addr.text("trtype")?.unwrap_or_default().to_lowercase();
    let address = addr.text("traddr")?.unwrap_or_default();
    let service = addr.text("trsvcid")?;
    let served = match transport.as_str() {
        "rdma" => Some(Transport::Rdma),
        "tcp" => Some(Transport::Tcp),
        _ => None,
    };
    // What was encrypted is not to be served in the clear unasked.
    let has_tls = served == Some(Transport::Tcp)
        && (addr.text("tsas")?).is_some_and(|it| it.to_lowercase().starts_with("tls"));
    let endpoint = match (served, address.parse()) {
        _ if has_tls => Endpoint::Other(format!("TCP with TLS at {address:?}")),
        (Some(transport), Ok(ip)) => {
            let service = service.map_or(Ok(DEFAULT_SERVICE), |service| service.parse());
            Endpoint::Served(
                transport,
                ip,
                service.map_err(|_| addr.error("trsvcid must be a port number; correct it"))?,
            )
        }
        _ => Endpoint::Other(format!("transport {transport:?} at {address:?}")),
    };
    // The address itself shows its family, and Pollux numbers ports by itself.
    addr.text("adrfam")?;
    addr.text("portid")?;
    addr.drop_default("treq", &["not specified", "not required"]);
    addr.drop_default("tsas", &["none", "connected", "reserved"]);
    addr.finish();
    Ok(endpoint)
}

fn service(port: &mut Object<'_>) -> Result<Option<(Transport, u16)>> {
    match endpoint(port)? {
        Endpoint::Served(transport, ip, service) => {
            if !ip.is_unspecified() {
                port.note(format!(
                    "addr.traddr: the file has no prefix length, so DHCP is used; to keep the \
                     address, set address = \"{ip}/LENGTH\" under [network]"
                ));
            }
            Ok(Some((transport, service)))
        }
        Endpoint::Other(what) => {
            port.note(format!(
                "{what}: its subsystems are served on the other ports, or by RDMA over IPv4"
            ));
            Ok(None)
        }
    }
}

fn referral(mut referral: Object<'_>) -> Result<Option<(Transport, Ipv4Addr, u16)>> {
    referral.label("referral", "name")?;
    if !referral.flag("enable")? {
        referral.note("left out, because it is disabled");
        return Ok(None);
    }
    let target = match endpoint(&mut referral)? {
        Endpoint::Served(transport, ip, service) => Some((transport, ip, service)),
        Endpoint::Other(what) => {
            referral.note(format!(
                "left out, because {what} is not RDMA or plain TCP over IPv4"
            ));
            None
        }
    };
    referral.finish();
    Ok(target)
}

fn note_tuning(mut port: Object<'_>) -> Result<()> {
    let mut param = port.object("param")?;
    param.drop_default("inline_data_size", &["-1"]);
    param.drop_default("max_queue_size", &["-1"]);
    param.drop_default("pi_enable", &["0"]);
    param.finish();
    port.finish();
    Ok(())
}

fn ana_states(port: &mut Object<'_>) -> Result<BTreeMap<u32, String>> {
    let mut states = BTreeMap::new();
    for mut group in port.objects("ana_groups")? {
        let id = group.identify("ANA group", "grpid")?;
        let Ok(id) = id.parse() else {
            return Err(
                group.error("grpid must be a whole number; correct it, or save the file again")
            );
        };
        let mut ana = group.object("ana")?;
        let mut state = ana
            .text("state")?
            .unwrap_or("optimized".into())
            .to_lowercase();
        if matches!(state.as_str(), "persistent-loss" | "change") {
            ana.note(format!(
                "state: Pollux has no {state:?}, so the group is inaccessible"
            ));
            state = "inaccessible".into();
        }
        states.insert(id, state);
        ana.finish();
        group.finish();
    }
    Ok(states)
}
