//! What is kept, what gets a minor note, and what is refused.

use config::Config;
use serde_json::{Value, json};

use crate::{DEVICE, KEY, MAP, NAMESPACE, SAMPLE, assert_says, import, with};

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
    let unused_passthru = json!([{"enable": 0, "clear_ids": 0, "device": {"path": "(null)"}}]);
    for file in [
        SAMPLE.into(),
        from_windows,
        with(NAMESPACE, "nsid", json!(3.0)),
        with(NAMESPACE, "ana_grpid", json!(0)),
        with("/ports/0/referrals/0", "name", Value::Null),
        with("/subsystems/0", "passthru", unused_passthru),
    ] {
        let result = import(&file, &["/dev/nvme0n1=S4EW,namespace=2"]).unwrap();
        let expected = Config::parse(expected.as_bytes()).unwrap();
        assert_eq!(result.to_string(), expected.to_string());
    }
}

#[test]
fn whatever_is_lost_is_named_and_secrets_are_not() {
    let zero = json!("00000000-0000-0000-0000-000000000000");
    let referral = "/ports/0/referrals/0";
    let target = "/ports/0/referrals/0/addr";
    for (pointer, key, value, words) in [
        (
            "/hosts/0",
            "dhchap",
            json!({"ctrl_key": "DHHC-1:secret"}),
            "dhchap.ctrl_key",
        ),
        ("", "hosts", json!([]), "no key for it"),
        ("/ports/0", "psk", json!("secret"), "port \"1\": psk: "),
        (
            "/ports/0/ana_groups/0/ana",
            "state",
            json!("persistent-loss"),
            "ana.state",
        ),
        (referral, "enable", json!(0), "\"peer\": it is disabled"),
        (target, "tsas", json!("tls1.3"), "\"peer\": its tsas"),
        (target, "traddr", json!("127.0.0.1"), "\"peer\": 127.0.0.1"),
        (
            target,
            "traddr",
            json!("0.0.0.0"),
            "\"peer\": its address names no machine",
        ),
        (
            "/subsystems/0/attr",
            "pi_enable",
            json!("1"),
            "attr.pi_enable",
        ),
        (NAMESPACE, "resv", json!({"enable": "1"}), "take them again"),
        (DEVICE, "nguid", zero, "device.nguid"),
        ("", "new\n[pool]", json!(1), "new\\n[pool]"),
    ] {
        let result = import(&with(pointer, key, value), &[MAP]).unwrap();
        assert_says(&result.report.notes, &[words]);
        assert_says(&result.report.left_out, &[]);
        let printed = result.to_string();
        assert!(
            printed.contains(words) && !printed.contains("secret"),
            "{printed}"
        );
        assert_eq!(Config::parse(printed.as_bytes()), Ok(result.config));
    }
}

#[test]
fn what_is_left_out_is_said_first_and_its_minor_notes_are_not() {
    let namespaces = json!([
        {"nsid": 1, "enable": 1, "device": {"path": "/dev/nvme0n1"}},
        {"nsid": 2, "enable": 1, "device": {"path": "/srv/two.img"}},
    ]);
    let result = import(&with("/subsystems/0", "namespaces", namespaces), &[MAP]).unwrap();
    let printed = result.to_string();
    let lines = Vec::from_iter(printed.lines().take(8).map(String::from));
    assert_says(
        &lines,
        &[
            "# LEFT OUT",
            "namespace \"2\": \"/srv/two.img\"",
            "",
            "# Minor notes",
            "namespace \"1\": device.uuid",
            "namespace \"1\": device.nguid",
            "",
            "[network]",
        ],
    );
}

#[test]
fn a_long_report_leaves_the_file_valid() {
    let namespaces = (1..20_000).map(|id| json!({"nsid": id})).collect();
    let result = import(&with("/subsystems/0", "namespaces", namespaces), &[]).unwrap();
    assert_eq!(result.report.left_out.len(), 19_999);
    let printed = result.to_string();
    assert_eq!(Config::parse(printed.as_bytes()), Ok(result.config));
}

#[test]
fn a_host_keeps_its_key_or_is_shut_out() {
    let chap =
        |key| json!({"key": key, "ctrl_key": KEY, "hash": "hmac(sha512)", "dhgroup": "null"});
    let result = import(&with("/hosts/0", "dhchap", chap(KEY)), &[MAP]).unwrap();
    let expected =
        format!("key = {KEY:?}\ncontroller_key = {KEY:?}\nhash = \"sha512\"\ndh_group = \"none\"");
    assert!(result.to_string().contains(&expected), "{result}");
    for (key, value, words) in [
        ("dhchap", chap(&KEY[1..]), "its key"),
        ("dhchap", json!({"secret": KEY}), "dhchap.secret: "),
        ("dhchap_key", json!(KEY), "may restrict access"),
    ] {
        let result = import(&with("/hosts/0", key, value), &[MAP]).unwrap();
        assert_says(&result.report.left_out, &[words]);
        let subsystem = &result.config.subsystems[0];
        assert!(!subsystem.allow_any_host && subsystem.allowed_hosts.is_empty());
        assert!(!result.to_string().contains("AQEB"), "{result}");
    }
}

#[test]
fn only_the_hosts_that_nvmet_admitted_get_in() {
    let admitted = |pointer, key, value| {
        let mut result = import(&with(pointer, key, value), &[MAP]).unwrap();
        let subsystem = result.config.subsystems.remove(0);
        (subsystem.allow_any_host, subsystem.allowed_hosts.len())
    };
    let (subsystem, attr) = ("/subsystems/0", "/subsystems/0/attr");
    assert_eq!(admitted(subsystem, "allowed_hosts", json!([])), (false, 0));
    assert_eq!(admitted(subsystem, "attr", Value::Null), (false, 1));
    assert_eq!(admitted(attr, "allow_any_host", json!(1)), (false, 1));
}

#[test]
fn ana_states_are_carried_over_with_nvmet_s_defaults() {
    let state = |name| json!([{"grpid": 7, "ana": {"state": name}}]);
    for (groups, expected) in [
        (state("non-optimized"), "non-optimized"),
        (state("change"), "inaccessible"),
        (state(""), "inaccessible"),
        (json!([]), "inaccessible"),
    ] {
        let mut file: Value =
            serde_json::from_slice(&with("/ports/0", "ana_groups", groups)).unwrap();
        let namespace = file.pointer_mut(NAMESPACE).unwrap();
        (namespace["ana"], namespace["ana_grpid"]) = (json!({"grpid": "07"}), json!(7));
        let result = import(file.to_string().as_bytes(), &[MAP]).unwrap();
        let subsystem = &result.config.subsystems[0];
        let listed = subsystem.ana_groups.iter();
        let listed = Vec::from_iter(listed.map(|it| (it.id, it.state.name())));
        assert_eq!(subsystem.namespaces[0].ana_group, 7);
        assert_eq!(listed, [(7, expected)]);
    }
}

#[test]
fn refusals_name_the_cause() {
    let namespace = |id, path| json!({"nsid": id, "enable": 1, "device": {"path": path}});
    let three = json!([
        namespace(1, "/dev/nvme0n1"),
        namespace(2, "/dev/sdb"),
        namespace(3, "/dev/md0")
    ]);
    let three = with("/subsystems/0", "namespaces", three);
    let twins = json!([{"nqn": "storage"}, {"nqn": "storage"}]);
    for (file, maps, words) in [
        (
            three.clone(),
            &[][..],
            "add:\n  --map /dev/nvme0n1=SERIAL\n  --map /dev/sdb=SERIAL",
        ),
        (three, &[MAP, "/dev/sdb=S4EW"], "the same drive"),
        (SAMPLE.into(), &[MAP, MAP], "twice"),
        (with("", "subsystems", twins), &[], "twice"),
        (
            with("", "subsystems", json!({})),
            &[],
            "subsystems must be a list",
        ),
        (b"{\n\"hosts\": [,".into(), &[], "line 2"),
        (b"{\"name\": 1}".into(), &[], "nvmetcli save"),
        (vec![b'['; 100_000], &[], "not valid JSON"),
    ] {
        let message = import(&file, maps).expect_err(words).to_string();
        assert!(
            message.contains(words) && !message.contains("md0"),
            "{message}"
        );
    }
}

#[test]
fn a_subsystem_that_had_reservations_offers_them_whatever_its_ana_state() {
    let groups = json!([{"grpid": 1, "ana": {"state": "non-optimized"}}]);
    let mut file: Value = serde_json::from_slice(&with("/ports/0", "ana_groups", groups)).unwrap();
    for (enable, notes) in [
        (0, &[][..]),
        (1, &["take them again", "only this appliance"]),
    ] {
        file.pointer_mut(NAMESPACE).unwrap()["resv"] = json!({"enable": enable});
        let result = import(file.to_string().as_bytes(), &[MAP]).unwrap();
        assert_says(&result.report.notes, notes);
        let printed = Config::parse(result.to_string().as_bytes()).unwrap();
        assert_eq!(printed.subsystems[0].shared, enable == 0);
    }
}
