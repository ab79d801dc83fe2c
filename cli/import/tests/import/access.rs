//! Random targets: no host reaches a byte that it could not reach before, or in the clear what was
//! encrypted.
//!
//! Each side's access is worked out here, from the target and from the printed file. Neither uses
//! the importer's rules.

use std::collections::BTreeSet;

use config::{Address, Backing, Config};
use fastrand::Rng;
use nvmf::AnaState;
use serde_json::{Value, json};

use crate::{KEY, import_at};

const SEEDS: u64 = 1500;
/// The addresses at which a client may knock. DHCP may give any of them.
const NETWORKS: [&str; 3] = ["10.0.0.1", "192.0.2.10", "203.0.113.7"];
/// The last is in no file.
const HOSTS: [&str; 3] = ["one", "two", "stranger"];

/// A path, what `--map` gives for it, and its blocks if Pollux has a name for just those.
const DEVICES: [(&str, &str, Option<&str>); 11] = [
    ("/dev/nvme0n1", "A", Some("A/1")),
    ("/dev/nvme0n1p1", "A", Some("A/1/1")),
    ("/dev/nvme1n2", "B", Some("B/3")),
    ("/dev/disk/by-id/nvme-Shelf_C_2", "C", Some("C/2")),
    ("/dev/disk/by-id/nvme-Shelf_C_2-part1", "C", Some("C/2/1")),
    ("/dev/sdd", "D", Some("D/1")),
    ("/dev/vde", "E", Some("E/1")),
    ("/dev/vg0/data", "F", None),
    ("/dev/vg1/data", "I", Some("vg1/data")),
    ("/dev/md0", "G", None),
    ("/srv/disk.img", "H", None),
];

/// One way, in the clear, for one client to a drive's namespace, a partition or a volume.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Access {
    /// The address, the transport and the port number.
    door: (String, String, u16),
    host: &'static str,
    has_key: bool,
    subsystem: String,
    blocks: String,
}

fn clients() -> impl Iterator<Item = (&'static str, bool)> {
    HOSTS.into_iter().flat_map(|it| [(it, false), (it, true)])
}

/// Mostly the first.
fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    let among = if rng.bool() { 1 } else { choices.len() };
    choices[rng.usize(..among)]
}

fn some<'a>(rng: &mut Rng, names: &[&'a str]) -> Vec<&'a str> {
    Vec::from_iter(names.iter().copied().filter(|_| rng.u8(..3) > 0))
}

fn target(rng: &mut Rng) -> Value {
    let nqns = &["a", "b", "c"][..rng.usize(1..=3)];
    let hosts = HOSTS[..2].iter();
    let hosts = Vec::from_iter(hosts.map(|nqn| {
        json!({"nqn": nqn, "dhchap": {"key": pick(rng, &["", KEY, KEY, "DHHC-1:03:unreadable:"])}})
    }));
    let subsystems = Vec::from_iter(nqns.iter().map(|nqn| subsystem(rng, nqn)));
    let ports = Vec::from_iter((0..rng.u8(..6)).map(|id| port(rng, id, nqns)));
    json!({"hosts": hosts, "subsystems": subsystems, "ports": ports})
}

fn subsystem(rng: &mut Rng, nqn: &str) -> Value {
    let namespaces = Vec::from_iter((1..=rng.u8(1..4)).map(|id| {
        let path = DEVICES[rng.usize(..DEVICES.len())].0;
        let (enable, group) = (pick(rng, &[1, 0]), pick(rng, &[1, 2]));
        json!({"nsid": id, "enable": enable, "ana_grpid": group, "device": {"path": path}})
    }));
    json!({
        "nqn": nqn,
        "attr": {"allow_any_host": pick(rng, &["0", "1", "1"])},
        "allowed_hosts": if rng.bool() { some(rng, &HOSTS[..2]) } else { Vec::new() },
        "passthru": [{"enable": u8::from(rng.u8(..10) == 0)}],
        "namespaces": namespaces,
    })
}

fn port(rng: &mut Rng, id: u8, nqns: &[&str]) -> Value {
    let mut addr = json!({
        "trtype": pick(rng, &["tcp", "rdma", "rdma"]),
        "traddr": pick(rng, &["0.0.0.0", NETWORKS[0], NETWORKS[0], NETWORKS[1]]),
        "trsvcid": rng.u16(4420..4424).to_string(),
    });
    let oddities = [
        ("trtype", "loop"),
        ("trtype", "fc"),
        ("traddr", "127.0.0.1"),
        ("traddr", "fd00::1"),
        ("tsas", "tls1.3"),
        ("treq", "required"),
    ];
    if let Some(&(key, value)) = oddities.get(rng.usize(..3 * oddities.len())) {
        addr[key] = json!(value);
    }
    let states = ["optimized", "non-optimized", "inaccessible", "change"];
    let groups =
        (1..=rng.u8(..3)).map(|id| json!({"grpid": id, "ana": {"state": pick(rng, &states)}}));
    let groups = Vec::from_iter(groups);
    json!({"portid": id, "addr": addr, "ana_groups": groups, "subsystems": some(rng, nqns)})
}

fn list<'a>(object: &'a Value, key: &str) -> &'a [Value] {
    object[key].as_array().unwrap()
}

fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

fn nvmet_admits(file: &Value, subsystem: &Value, (host, has_key): (&str, bool)) -> bool {
    let allowed = list(subsystem, "allowed_hosts");
    if allowed.is_empty() {
        return subsystem["attr"]["allow_any_host"] == "1";
    }
    let needs_key = |it: &Value| it["nqn"] == host && it["dhchap"]["key"] != "";
    allowed.contains(&json!(host)) && (has_key || !list(file, "hosts").iter().any(needs_key))
}

/// What nvmet serves through `port`.
fn nvmet_blocks(port: &Value, subsystem: &Value) -> Vec<String> {
    if !list(port, "subsystems").contains(&subsystem["nqn"])
        || subsystem["passthru"][0]["enable"] == 1
    {
        return Vec::new();
    }
    let served = list(subsystem, "namespaces").iter().filter(|namespace| {
        let group = &namespace["ana_grpid"];
        let listed = list(port, "ana_groups")
            .iter()
            .find(|it| it["grpid"] == *group);
        let is_open = listed.map_or(*group == 1, |it| {
            text(&it["ana"], "state").ends_with("optimized")
        });
        namespace["enable"] == 1 && is_open
    });
    Vec::from_iter(served.filter_map(|namespace| {
        let (_, _, blocks) = DEVICES
            .iter()
            .find(|it| namespace["device"]["path"] == it.0)?;
        blocks.map(String::from)
    }))
}

fn before(file: &Value) -> BTreeSet<Access> {
    let mut all = BTreeSet::new();
    for port in list(file, "ports") {
        let addr = &port["addr"];
        let (transport, bound) = (text(addr, "trtype"), text(addr, "traddr"));
        let has_tls = addr["tsas"] == "tls1.3" && transport == "tcp";
        let is_known = has_tls || addr["tsas"].is_null() && addr["treq"].is_null();
        let transport = if has_tls { "tls" } else { transport };
        let networks = NETWORKS.into_iter();
        for ip in networks.filter(|ip| is_known && [ip, "0.0.0.0"].contains(&bound)) {
            let service = text(addr, "trsvcid").parse().unwrap();
            for subsystem in list(file, "subsystems") {
                for (host, has_key) in clients().filter(|&it| nvmet_admits(file, subsystem, it)) {
                    all.extend(
                        nvmet_blocks(port, subsystem)
                            .into_iter()
                            .map(|blocks| Access {
                                door: (ip.into(), transport.into(), service),
                                host,
                                has_key,
                                subsystem: text(subsystem, "nqn").into(),
                                blocks,
                            }),
                    );
                }
            }
        }
    }
    all
}

fn after(config: &Config) -> BTreeSet<Access> {
    let mut addresses = match config.network.address {
        Address::Dhcp => NETWORKS.map(String::from).into(),
        Address::Static { ip, .. } => vec![ip.to_string()],
        Address::None => Vec::new(),
    };
    addresses.extend(config.network.address6.map(|(ip, _)| ip.to_string()));
    let mut all = BTreeSet::new();
    for subsystem in &config.subsystems {
        let doors = Vec::from_iter(addresses.iter().flat_map(|ip| {
            let ports = config.ports.iter().filter(|it| it.serves(&subsystem.nqn));
            ports.map(|it| {
                (
                    ip.clone(),
                    if it.tls.0 { "tls" } else { it.transport.name() }.to_owned(),
                    it.service,
                )
            })
        }));
        let admitted = clients().filter(|&(host, has_key)| {
            (subsystem.allow_any_host || subsystem.allowed_hosts.iter().any(|it| it == host))
                && (has_key || config.hosts.iter().all(|it| it.nqn != host))
        });
        let open = subsystem.namespaces.iter().filter(|namespace| {
            let mut groups = subsystem.ana_groups.iter();
            !groups.any(|it| it.id == namespace.ana_group && it.state == AnaState::Inaccessible)
        });
        for (host, has_key) in admitted {
            for backing in open.clone().map(|it| &it.backing) {
                let (serial, id) = backing.disk().unwrap_or_default();
                let blocks = match backing {
                    Backing::Drive { .. } => format!("{serial}/{id}"),
                    Backing::Partition { partition, .. } => format!("{serial}/{id}/{partition}"),
                    Backing::Volume { group, name } => format!("{group}/{name}"),
                    Backing::Ram { .. } => panic!("nvmet has no namespace in RAM"),
                };
                all.extend(doors.iter().map(|door| Access {
                    door: door.clone(),
                    host,
                    has_key,
                    subsystem: subsystem.nqn.clone(),
                    blocks: blocks.clone(),
                }));
            }
        }
    }
    all
}

#[test]
fn no_host_gains_access_and_none_loses_it_unannounced() {
    let maps = DEVICES.map(|(path, serial, _)| format!("{path}={serial}"));
    let maps = Vec::from_iter(maps.iter().map(String::as_str).chain(["vg:vg1=J,K"]));
    let (mut serving, mut on_several_ports) = (0, 0);
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let file = target(&mut rng);
        let address = pick(&mut rng, &[None, Some("10.0.0.1/8"), Some("192.0.2.10/24")]);
        let old = before(&file);
        let result = match import_at(file.to_string().as_bytes(), &maps, address) {
            Ok(result) => result,
            Err(error) => {
                let is_lost = |it: &Access| {
                    ["tcp", "tls", "rdma"].contains(&it.door.1.as_str())
                        && address.is_none_or(|ours| ours.starts_with(&it.door.0))
                };
                assert!(!old.iter().any(is_lost), "seed {seed}: {error}\n{file:#}");
                continue;
            }
        };
        let config = Config::parse(result.to_string().as_bytes()).unwrap();
        let new = after(&config);
        let gained = new.difference(&old).next();
        assert_eq!(gained, None, "seed {seed}\n{file:#}\n{result}");

        // Pollux asks for a host's key on every subsystem, and has one address.
        let is_lost = |it: &&Access| it.has_key && new.iter().all(|kept| kept.blocks != it.blocks);
        let lost = old.iter().find(is_lost);
        assert!(
            lost.is_none() || !result.report.left_out.is_empty(),
            "seed {seed}: {lost:?}\n{file:#}\n{result}"
        );
        serving += u64::from(!new.is_empty());
        on_several_ports += u64::from(!new.is_empty() && config.ports.len() > 1);
    }
    // An importer that carried nothing over would widen nothing either.
    assert!(serving > SEEDS / 5, "{serving}");
    assert!(on_several_ports > SEEDS / 50, "{on_several_ports}");
}
