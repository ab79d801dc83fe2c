//! A saved file, and changes to it that must be carried over, named or refused.

use serde_json::{Value, json};

use super::*;

const SAMPLE: &str = include_str!("sample.json");
const MAP: &str = "/dev/nvme0n1=S4EW";
const NAMESPACE: &str = "/subsystems/0/namespaces/0";
const DEVICE: &str = "/subsystems/0/namespaces/0/device";

fn import(file: &[u8], maps: &[&str]) -> Result<Import> {
    let mappings: Vec<Mapping> = maps.iter().map(|map| map.parse().unwrap()).collect();
    convert(file, &mappings)
}

/// The sample, with `key` of the object at `pointer` set to `value`.
fn with(pointer: &str, key: &str, value: Value) -> Vec<u8> {
    let mut file: Value = serde_json::from_str(SAMPLE).unwrap();
    file.pointer_mut(pointer).unwrap()[key] = value;
    file.to_string().into_bytes()
}

#[test]
fn hosts_see_the_same_disks() {
    let expected = r#"
        port = [{ service = 4421 }]
        referral = [{ address = "192.0.2.11" }]
        [[subsystem]]
        nqn = "storage"
        allowed_hosts = ["nqn.2026-12.example:db1"]
        controller_ids = [10, 99]
        serial = "00c0ffee"
        model = "Shelf 7"
        [[subsystem.namespace]]
        id = 3
        drive = "S4EW"
        drive_namespace = 2
        uuid = "0a1b2c3d-0000-4000-8000-00000000000f"
        nguid = "11111111-2222-3333-4444-555555555555"
    "#;
    let from_windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let from_windows: Vec<u8> = from_windows
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let rewritten = with(NAMESPACE, "nsid", json!(3.0));
    let nameless = with("/ports/0/referrals/0", "name", Value::Null);
    for file in [SAMPLE.as_bytes(), &from_windows, &rewritten, &nameless] {
        let result = import(file, &["/dev/nvme0n1=S4EW,namespace=2"]).unwrap();
        assert_eq!(result.config, Config::parse(expected.as_bytes()).unwrap());
        assert_eq!(result.notes, [""; 0]);
    }
}

#[test]
fn tcp_ports_are_kept_apart_from_rdma_s_and_never_lose_their_tls() {
    let with_second_port = |service: &str, tsas: &str| {
        let mut file: Value = serde_json::from_str(SAMPLE).unwrap();
        let addr = json!({"trtype": "tcp", "traddr": "0.0.0.0", "trsvcid": service, "tsas": tsas});
        let port = json!({"portid": 2, "addr": addr, "subsystems": ["storage"]});
        file["ports"].as_array_mut().unwrap().push(port);
        let result = import(file.to_string().as_bytes(), &[MAP]).unwrap();
        let ports = result.config.ports.iter();
        let ports = ports.map(|it| format!("{} {}", it.transport.name(), it.service));
        (Vec::from_iter(ports).join(", "), result.notes.len())
    };
    assert_eq!(
        with_second_port("8009", "none"),
        ("rdma 4421, tcp 8009".into(), 0)
    );
    assert_eq!(
        with_second_port("4421", ""),
        ("rdma 4421, tcp 4422".into(), 1)
    );
    assert_eq!(with_second_port("8009", "tls1.3"), ("rdma 4421".into(), 1));
}

#[test]
fn whatever_is_lost_is_named_and_secrets_are_not() {
    for (pointer, key, value, words) in [
        (
            "/hosts/0",
            "dhchap",
            json!({"ctrl_key": "DHHC-1:secret"}),
            "dhchap.ctrl_key",
        ),
        ("/hosts/0", "psk", json!("secret"), "db1\": psk: "),
        ("/ports/0/addr", "trtype", json!("fc"), "transport \"fc\""),
        (
            "/ports/0/addr",
            "traddr",
            json!("2001:db8::1"),
            "RDMA over IPv4",
        ),
        (
            "/ports/0/addr",
            "traddr",
            json!("192.0.2.10"),
            "\"192.0.2.10/LENGTH\"",
        ),
        (
            "/ports/0/addr",
            "treq",
            json!("required"),
            "port \"1\": addr.treq",
        ),
        (
            "/ports/0/ana_groups/0/ana",
            "state",
            json!("persistent-loss"),
            "ana.state",
        ),
        (
            "/ports/0/referrals/0",
            "enable",
            json!(0),
            "referral \"peer\": left out",
        ),
        (
            "/subsystems/0/attr",
            "pi_enable",
            json!("1"),
            "attr.pi_enable",
        ),
        (
            "/subsystems/0",
            "passthru",
            json!([{"enable": 1}]),
            "passthru",
        ),
        (
            DEVICE,
            "nguid",
            json!("00000000-0000-0000-0000-000000000000"),
            "device.nguid",
        ),
        ("", "new\n[pool]", json!(1), "new\\n[pool]"),
    ] {
        let result = import(&with(pointer, key, value), &[MAP]).unwrap();
        assert!(
            matches!(&result.notes[..], [note] if note.contains(words)),
            "{result}"
        );
        let printed = result.to_string();
        assert!(
            printed.contains(words) && !printed.contains("secret"),
            "{printed}"
        );
        assert_eq!(Config::parse(printed.as_bytes()), Ok(result.config));
    }
}

#[test]
fn keys_and_ana_states_are_carried_over() {
    const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";
    let chap =
        |key| json!({"key": key, "ctrl_key": KEY, "hash": "hmac(sha512)", "dhgroup": "null"});
    let result = import(&with("/hosts/0", "dhchap", chap(KEY)), &[MAP]).unwrap();
    let expected =
        format!("key = {KEY:?}\ncontroller_key = {KEY:?}\nhash = \"sha512\"\ndh_group = \"none\"");
    assert!(
        result.to_string().contains(&expected) && result.notes.is_empty(),
        "{result}"
    );
    let refused = import(&with("/hosts/0", "dhchap", chap(&KEY[1..])), &[MAP]);
    let message = refused.err().unwrap().to_string();
    assert!(
        message.contains("a host's key") && !message.contains("AQEB"),
        "{message}"
    );

    let unnumbered = with("/ports/0/ana_groups/0", "grpid", json!("n/a"));
    let message = import(&unnumbered, &[MAP]).err().unwrap().to_string();
    assert!(message.contains("must be a whole number"), "{message}");

    for (file, group, state) in [
        (
            with("/ports/0/ana_groups/0/ana", "state", json!("non-optimized")),
            1,
            "non-optimized",
        ),
        (
            with(NAMESPACE, "ana", json!({"grpid": "07"})),
            7,
            "inaccessible",
        ),
    ] {
        let subsystem = &import(&file, &[MAP]).unwrap().config.subsystems[0];
        let listed: Vec<_> = subsystem
            .ana_groups
            .iter()
            .map(|it| (it.id, it.state.name()))
            .collect();
        assert_eq!(
            (subsystem.namespaces[0].ana_group, listed),
            (group, vec![(group, state)])
        );
    }
}

#[test]
fn nothing_is_exported_that_nvmet_kept_back() {
    let disabled = import(&with(NAMESPACE, "enable", json!(0)), &[]).unwrap();
    assert_eq!(disabled.config.subsystems[0].namespaces, []);
    let unlinked = import(&with("/ports/0", "subsystems", json!([])), &[]).unwrap();
    assert_eq!(unlinked.config.subsystems, []);
    let closed = import(&with("/subsystems/0", "allowed_hosts", json!([])), &[MAP]).unwrap();
    assert!(!closed.config.subsystems[0].allow_any_host);
}

#[test]
fn part_of_a_drive_gets_a_warning() {
    for (path, warned) in [
        ("/dev/sdb", false),
        ("/dev/disk/by-id/nvme-Shelf_S4EW", false),
        ("/dev/disk/by-id/nvme-Shelf_S4EW-part1", true),
        ("/dev/nvme0n1p2", true),
        ("/dev/vda1", true),
        ("/dev/vg/lv", true),
        ("/srv/a=b.img", true),
    ] {
        let result = import(
            &with(DEVICE, "path", json!(path)),
            &[&format!("{path}=S4EW")],
        );
        assert_eq!(
            result.unwrap().to_string().contains("WHOLE"),
            warned,
            "{path}"
        );
    }
}

#[test]
fn a_host_cannot_write_to_other_blocks_under_the_old_identity() {
    for (path, drive_namespace, read_only) in [
        ("/dev/nvme0n1", None, false),
        ("/dev/nvme3n2", Some(2), false),
        ("/dev/disk/by-id/nvme-Shelf_20261225", None, false),
        ("/dev/disk/by-id/nvme-Shelf_S4EW_7", Some(7), false),
        ("/dev/disk/by-id/nvme-Shelf_S4EW-part1", None, true),
        ("/dev/nvme0n1p2", None, true),
        ("/dev/sdp", None, false),
        ("/dev/sda1", None, true),
        ("/dev/loop0", None, false),
    ] {
        let result = import(
            &with(DEVICE, "path", json!(path)),
            &[&format!("{path}=S4EW")],
        )
        .unwrap();
        let namespace = &result.config.subsystems[0].namespaces[0];
        let backing = kernel::config::Backing::Drive {
            serial: "S4EW".into(),
            namespace: drive_namespace,
        };
        assert_eq!(
            (&namespace.backing, namespace.read_only),
            (&backing, read_only),
            "{path}"
        );
    }
}

#[test]
fn refusals_name_the_cause() {
    let namespace = |id, path| json!({"nsid": id, "enable": 1, "device": {"path": path}});
    let two = |path| {
        with(
            "/subsystems/0",
            "namespaces",
            json!([namespace(1, "/dev/nvme0n1"), namespace(2, path)]),
        )
    };
    for (file, maps, words) in [
        (
            two("/dev/sdb"),
            &[][..],
            "--map /dev/nvme0n1=SERIAL\n  --map /dev/sdb=SERIAL",
        ),
        (
            two("/dev/sdb"),
            &[MAP, "/dev/sdb=S4EW"],
            "drive = \"S4EW\": this drive is there twice",
        ),
        (SAMPLE.into(), &[MAP, MAP], "twice"),
        (
            with(DEVICE, "uuid", json!("xyz")),
            &[MAP],
            "`uuid` cannot be \"xyz\"",
        ),
        (
            with(NAMESPACE, "enable", json!("maybe")),
            &[MAP],
            "enable must be 0 or 1",
        ),
        (
            with(NAMESPACE, "nsid", Value::Null),
            &[MAP],
            "namespaces[0].nsid must be set",
        ),
        (
            with("/subsystems/0/attr", "allow_any_host", json!(1)),
            &[MAP],
            "contradicts",
        ),
        (
            with("", "subsystems", json!({})),
            &[],
            "subsystems must be a list",
        ),
        (b"{\n\"hosts\": [,".into(), &[], "line 2"),
        (b"{\"name\": 1}".into(), &[], "nvmetcli save"),
        (vec![b'['; 100_000], &[], "not valid JSON"),
    ] {
        let message = import(&file, maps).err().expect(words).to_string();
        assert!(message.contains(words), "{message}");
    }
}
