//! What the target serves, in variants that a script can switch between.

use nvmf::auth::{Group, Hash, Key};
use nvmf::{AnaState, Catalog, KnownHost, Namespace, Subsystem, Transport};

pub const OPEN_NQN: &str = "open";
pub const CLOSED_NQN: &str = "shut";
pub const CLOSED_VOLUME: u32 = 9;
/// The hosts that have a key: one without a Diffie-Hellman group, and one with.
pub const KEYED_HOSTS: [&str; 2] = ["keyed", "group"];
pub const SECRET: [u8; 32] = [1; 32];
const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

// The bits of a variant.
pub const WITHOUT_KEYS: u8 = 1;
pub const INACCESSIBLE: u8 = 1 << 1;
pub const SHARED: u8 = 1 << 2;
pub const OTHER_STORAGE: u8 = 1 << 3;
pub const ONE_NAMESPACE: u8 = 1 << 4;
pub const ONLY_KEYED_HOSTS: u8 = 1 << 5;
pub const WITHOUT_OPEN: u8 = 1 << 6;

pub fn catalog(variant: u8) -> Catalog {
    let is = |bit| variant & bit != 0;
    let namespace = |id, volume, block_shift| Namespace {
        id,
        volume,
        blocks: 1000,
        block_shift,
        read_only: id == 7,
        write_back: id == 1,
        ana_group: id,
        uuid: [volume as u8; 16],
        ..Namespace::default()
    };
    let subsystem = |nqn: &str, allowed_hosts, namespaces: &[Namespace]| Subsystem {
        nqn: nqn.into(),
        serial: "1".into(),
        model: "Pollux".into(),
        allowed_hosts,
        controller_ids: 1..=2,
        ana_states: (is(INACCESSIBLE).then_some((1, AnaState::Inaccessible)))
            .into_iter()
            .collect(),
        shared: is(SHARED),
        namespaces: namespaces.into(),
    };
    let closed = [namespace(1, CLOSED_VOLUME, 9)];
    let mut subsystems = vec![subsystem(CLOSED_NQN, Some(Vec::new()), &closed)];
    if !is(WITHOUT_OPEN) {
        let first = namespace(1, is(OTHER_STORAGE).into(), 9);
        let open = &[first, namespace(7, 2, 12)][..2 - usize::from(is(ONE_NAMESPACE))];
        let allowed = is(ONLY_KEYED_HOSTS).then(|| KEYED_HOSTS.map(String::from).into());
        subsystems.push(subsystem(OPEN_NQN, allowed, open));
    }
    let key = Key::parse(KEY, nvmf::auth::KeyKind::Chap).expect("a key");
    let known = |(nqn, dh_group): (&str, _)| KnownHost {
        nqn: nqn.into(),
        keys: vec![key.clone()],
        tls_keys: Vec::new(),
        controller_key: (dh_group == Group::None).then(|| key.clone()),
        hash: Hash::Sha256,
        dh_group,
    };
    let hosts = KEYED_HOSTS.into_iter().zip([Group::None, Group::Ffdhe2048]);
    Catalog {
        subsystems,
        ports: vec![
            nvmf::Port::for_all(Transport::Rdma, 4420),
            nvmf::Port::for_all(Transport::Tcp, 4421),
        ],
        referrals: vec![(
            Transport::Rdma,
            "192.0.2.11:4420".parse().expect("an address"),
        )],
        connection_memory: 1 << 30,
        in_capsule_budget: 1 << 20,
        drives: Default::default(),
        hosts: hosts.filter(|_| !is(WITHOUT_KEYS)).map(known).collect(),
    }
}
