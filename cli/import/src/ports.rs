//! nvmet's ports and their referrals.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use config::Transport;
use nvmf::AnaState;

use crate::Report;
use crate::json::{Notes, Object};

/// A port of a kind that Pollux has.
pub(crate) struct Port {
    /// How a message about it starts.
    pub name: String,
    pub endpoint: Endpoint,
    pub subsystems: BTreeSet<String>,
    ana_states: BTreeMap<u32, AnaState>,
    pub referrals: Vec<Endpoint>,
    pub notes: Notes,
}

/// RDMA over IPv4, or TCP, where other machines can reach it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Endpoint {
    pub transport: Transport,
    /// `None` stands for every address of the machine.
    pub ip: Option<IpAddr>,
    pub is_ipv6: bool,
    pub tls: bool,
    pub service: u16,
}

impl Port {
    /// What a sentence calls it.
    pub fn title(&self) -> &str {
        self.name.trim_end_matches([':', ' ', '.'])
    }

    pub fn ana_state(&self, group: u32) -> AnaState {
        let listed = self.ana_states.get(&group).copied();
        listed.unwrap_or(default_ana_state(group))
    }

    pub fn reaches(&self, group: u32) -> bool {
        self.ana_state(group) != AnaState::Inaccessible
    }
}

/// nvmet opens only group 1 unasked.
fn default_ana_state(group: u32) -> AnaState {
    match group {
        1 => AnaState::Optimized,
        _ => AnaState::Inaccessible,
    }
}

pub(crate) fn read(root: &mut Object, report: &mut Report) -> Result<Vec<Port>> {
    let ports = root.parts("ports")?.into_iter();
    Ok(Vec::from_iter(
        ports.filter_map(|entry| report.or_leave_out(port(entry))),
    ))
}

fn port(mut port: Object) -> Result<Port> {
    port.label("port", "portid")?;
    let endpoint = endpoint(&mut port)?;
    let mut referrals = Vec::new();
    for entry in port.objects("referrals")? {
        match referral(entry) {
            Ok(target) => referrals.push(target),
            Err(error) => (port.notes.borrow_mut()).push(format!("{error}, so it is dropped")),
        }
    }
    let mut param = port.object("param")?;
    param.drop_default("inline_data_size", &["-1"]);
    param.drop_default("max_queue_size", &["-1"]);
    param.drop_default("pi_enable", &["0"]);
    param.finish();
    Ok(Port {
        name: port.about(""),
        endpoint,
        subsystems: port.texts("subsystems")?.into_iter().collect(),
        ana_states: ana_states(&mut port)?,
        referrals,
        notes: port.finish(),
    })
}

/// Reads `owner`'s `addr`. Only values that are known to be safe pass.
fn endpoint(owner: &mut Object) -> Result<Endpoint> {
    let mut addr = owner.object("addr")?;
    let mut word = |key| anyhow::Ok(addr.text(key)?.unwrap_or_default().to_lowercase());
    let (kind, family) = (word("trtype")?, word("adrfam")?);
    let (address, service) = (word("traddr")?, word("trsvcid")?);
    let (security, requirement) = (word("tsas")?, word("treq")?);
    // A referral names its port's id, and Pollux numbers ports by itself.
    word("portid")?;

    let refuse = |reason: String| Err(owner.error(reason));
    let transport = match kind.as_str() {
        "rdma" => Transport::Rdma,
        "tcp" => Transport::Tcp,
        "loop" => return refuse("a loop port serves only the target's own machine".into()),
        _ => return refuse(format!("its transport is {kind:?}, and not RDMA or TCP")),
    };
    // Where TLS was optional it is now required, or the hosts that used it could fall back.
    let tls = security == "tls1.3" && transport == Transport::Tcp;
    if !tls && !["", "none", "connected", "reserved"].contains(&security.as_str()) {
        return refuse(format!(
            "its tsas is {security:?}, and Pollux has only TLS 1.3 over TCP"
        ));
    }
    if !tls && !["", "not specified", "not required"].contains(&requirement.as_str()) {
        return refuse(format!(
            "its treq is {requirement:?}, and its tsas names no secure channel such as TLS"
        ));
    }
    let is_ipv6 = match (family.as_str(), transport) {
        ("" | "ipv4", _) => false,
        ("ipv6", Transport::Tcp) => true,
        ("ipv6", Transport::Rdma) => return refuse("Pollux has no RDMA over IPv6".into()),
        _ => return refuse(format!("its address family is {family:?}, and not IPv4")),
    };
    let ip = match (address.parse::<IpAddr>().ok()).filter(|it| it.is_ipv6() == is_ipv6) {
        Some(ip) if ip.is_unspecified() => None,
        Some(ip) if ip.is_loopback() => {
            return refuse(format!("{ip} serves only the target's own machine"));
        }
        Some(IpAddr::V4(ip)) if !ip.is_multicast() && !ip.is_broadcast() => Some(ip.into()),
        Some(IpAddr::V6(ip))
            if !ip.is_multicast()
                && !ip.is_unicast_link_local()
                && ip.to_ipv4_mapped().is_none() =>
        {
            Some(ip.into())
        }
        _ => {
            return refuse(format!(
                "{address:?} is not a machine's {} address",
                family_name(is_ipv6)
            ));
        }
    };
    let Ok(service @ 1..) = service.parse() else {
        return refuse(format!("its trsvcid, {service:?}, is not a port number"));
    };
    addr.refuse_rest()?;
    Ok(Endpoint {
        transport,
        ip,
        is_ipv6,
        tls,
        service,
    })
}

pub(crate) fn family_name(is_ipv6: bool) -> &'static str {
    if is_ipv6 { "IPv6" } else { "IPv4" }
}

fn referral(mut referral: Object) -> Result<Endpoint> {
    referral.label("referral", "name")?;
    if !referral.flag("enable")? {
        return Err(referral.error("it is disabled"));
    }
    let target = endpoint(&mut referral)?;
    if target.ip.is_none() {
        return Err(referral.error("its address names no machine"));
    }
    if target.tls {
        return Err(referral.error("it needs TLS, which a referral of Pollux cannot say"));
    }
    referral.finish();
    Ok(target)
}

fn ana_states(port: &mut Object) -> Result<BTreeMap<u32, AnaState>> {
    let mut states = BTreeMap::new();
    for mut group in port.objects("ana_groups")? {
        let id = group.identify("ANA group", "grpid")?;
        let Ok(id) = id.parse() else {
            return Err(
                group.error("grpid must be a whole number; correct it, or save the file again")
            );
        };
        let mut ana = group.object("ana")?;
        let state = ana.text("state")?.map_or(default_ana_state(id), |name| {
            let mut all = AnaState::ALL.into_iter();
            let known = all.find(|it| name.eq_ignore_ascii_case(it.name()));
            known.unwrap_or_else(|| {
                ana.note(format!(
                    "state: Pollux has no {name:?}, so the group is inaccessible"
                ));
                AnaState::Inaccessible
            })
        });
        states.insert(id, state);
        ana.finish();
        group.finish();
    }
    Ok(states)
}
