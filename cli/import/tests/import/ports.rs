//! Which ports and subsystems are carried over, and at which address.

use nvmet_import::{Import, Keyring, convert};
use serde_json::{Value, json};

use crate::{MAP, assert_says, import, import_at, with};

/// From `TRANSPORT ADDRESS SERVICE SUBSYSTEM...`.
fn port(words: &str) -> Value {
    let words = Vec::from_iter(words.split(' '));
    let addr = json!({"trtype": words[0], "traddr": words[1], "trsvcid": words[2]});
    json!({"addr": addr, "subsystems": words[3..]})
}

/// Imports these ports, with the subsystems `a`, `b` and `c`, of one drive each and open to all.
fn serve(ports: &[Value], address: Option<&str>) -> Import {
    let subsystems = ["a", "b", "c"].map(|nqn| {
        let namespace =
            json!({"nsid": 1, "enable": 1, "device": {"path": format!("/dev/sd{nqn}")}});
        json!({"nqn": nqn, "attr": {"allow_any_host": "1"}, "namespaces": [namespace]})
    });
    let mut file = json!({"ports": ports, "subsystems": subsystems});
    for index in 0..ports.len() {
        file["ports"][index]["portid"] = json!(index + 1);
    }
    let maps = ["/dev/sda=A", "/dev/sdb=B", "/dev/sdc=C"];
    import_at(file.to_string().as_bytes(), &maps, address).unwrap()
}

/// As `ADDRESS: TRANSPORT SERVICE [ITS LIST], ...: SUBSYSTEM ...`.
fn summary(result: &Import) -> String {
    let config = &result.config;
    let ports = config.ports.iter().map(|it| {
        let listed = it.subsystems.iter().flatten().map(|nqn| format!(" {nqn}"));
        let listed = String::from_iter(listed);
        format!("{} {}{listed}", it.transport.name(), it.service)
    });
    let nqns = Vec::from_iter(config.subsystems.iter().map(|it| it.nqn.as_str()));
    let ports = Vec::from_iter(ports).join(", ");
    format!("{}: {ports}: {}", config.network.address, nqns.join(" "))
}

#[test]
fn what_only_a_closed_or_foreign_port_served_is_left_out() {
    for (key, value, words) in [
        ("trtype", "loop", "a loop port"),
        ("trtype", "fc", "\"fc\""),
        ("trtype", "pci", "\"pci\""),
        ("trtype", "", "its transport"),
        ("traddr", "127.0.0.1", "own machine"),
        ("traddr", "127.8.9.10", "own machine"),
        ("traddr", "::1", "IPv4"),
        ("traddr", "::", "IPv4"),
        ("traddr", "fd00::10", "IPv4"),
        ("traddr", "localhost", "IPv4"),
        ("traddr", "224.0.0.1", "IPv4"),
        ("traddr", "", "IPv4"),
        ("adrfam", "ib", "\"ib\""),
        ("adrfam", "ipv6", "IPv6"),
        ("trsvcid", "", "not a port number"),
        ("trsvcid", "0", "not a port number"),
        ("tsas", "TLS1.2", "only TLS 1.3"),
        ("tsas", "anything new", "only TLS 1.3"),
        ("treq", "required", "no secure channel"),
        ("interface", "eth1", "may restrict access"),
    ] {
        let mut closed = port("tcp 0.0.0.0 4421 a b c");
        closed["addr"][key] = json!(value);
        let result = serve(&[closed, port("rdma 0.0.0.0 4420 b c")], None);
        assert_eq!(summary(&result), "dhcp: rdma 4420: b c", "{key} = {value}");
        assert_says(&result.report.left_out, &[words, "subsystem \"a\""]);

        let alone = import(&with("/ports/0/addr", key, json!(value)), &[MAP]);
        let message = alone.unwrap_err().to_string();
        assert!(
            message.starts_with("nothing can be carried over") && message.contains(words),
            "{message}"
        );
    }
}

#[test]
fn a_result_without_a_port_is_refused_and_gets_no_default_one() {
    let passthru = json!([{"enable": 1, "device": {"path": "/dev/nvme0"}}]);
    for (file, words) in [
        (with("", "ports", json!([])), ""),
        (with("", "ports", Value::Null), ""),
        (with("/ports/0", "subsystems", json!([])), "serves nothing"),
        (
            with("/ports/0", "subsystems", json!(["Storage"])),
            "serves nothing",
        ),
        (with("/subsystems/0", "passthru", passthru), "passthru"),
        (
            with("/subsystems/0/attr", "cntlid_min", json!("100")),
            "controller_ids",
        ),
        (
            with("/ports/0/ana_groups/0", "grpid", json!("n/a")),
            "whole number",
        ),
    ] {
        let message = import(&file, &[MAP]).unwrap_err().to_string();
        assert!(
            message.starts_with("nothing can be carried over") && message.contains(words),
            "{message}"
        );
    }
}

#[test]
fn no_subsystem_is_served_at_an_address_or_on_a_port_that_did_not_serve_it() {
    for (ports, address, expected, left_out) in [
        (
            &["rdma 0.0.0.0 4420 a b c", "tcp 0.0.0.0 8009 c b a"][..],
            None,
            "dhcp: rdma 4420, tcp 8009: a b c",
            &[][..],
        ),
        (
            &["tcp 10.0.0.1 4420 a b c"],
            None,
            "10.0.0.1/32: tcp 4420: a b c",
            &["--address 10.0.0.1/LENGTH"],
        ),
        (
            &["tcp 10.0.0.1 4420 a b c", "rdma 0.0.0.0 4421 a b c"],
            Some("10.0.0.1/24"),
            "10.0.0.1/24: tcp 4420, rdma 4421: a b c",
            &[],
        ),
        (
            &["tcp 10.0.0.1 4420 a", "tcp 0.0.0.0 4421 b c"],
            None,
            "dhcp: tcp 4421: b c",
            &["port \"1\": it listens on 10.0.0.1", "subsystem \"a\""],
        ),
        (
            &["tcp 10.0.0.1 4420 a", "tcp 192.0.2.1 4420 b c"],
            None,
            "192.0.2.1/32: tcp 4420: b c",
            &["the subnet", "--address 10.0.0.1/", "subsystem \"a\""],
        ),
        (
            &["tcp 10.0.0.1 4420 a b", "tcp 192.0.2.1 4420 a b c"],
            Some("10.0.0.1/8"),
            "10.0.0.1/8: tcp 4420: a b",
            &["port \"2\": it listens on 192.0.2.1", "subsystem \"c\""],
        ),
        (
            &["tcp 0.0.0.0 4421 a", "rdma 0.0.0.0 4420 a b c"],
            None,
            "dhcp: rdma 4420, tcp 4421 a: a b c",
            &[],
        ),
        (
            &["tcp 0.0.0.0 1 a", "tcp 0.0.0.0 2 b c", "tcp 0.0.0.0 3"],
            None,
            "dhcp: tcp 1 a, tcp 2 b c: a b c",
            &["port \"3\": it serves nothing"],
        ),
        (
            &["tcp 0.0.0.0 4420 a b c", "rdma 0.0.0.0 4420 a b c"],
            None,
            "dhcp: rdma 4420: a b c",
            &["port \"1\": port \"2\" already has the number 4420"],
        ),
        (
            &["tcp 0.0.0.0 4420 a b"],
            None,
            "dhcp: tcp 4420: a b",
            &["subsystem \"c\""],
        ),
    ] {
        let result = serve(&Vec::from_iter(ports.iter().map(|it| port(it))), address);
        assert_eq!(summary(&result), expected);
        assert_says(&result.report.left_out, left_out);
    }
}

#[test]
fn a_port_whose_ana_state_denied_access_does_not_gain_it() {
    for (state, expected) in [
        ("non-optimized", "dhcp: tcp 4420, tcp 4421: a b c"),
        ("inaccessible", "dhcp: tcp 4421: a b c"),
        ("persistent-loss", "dhcp: tcp 4421: a b c"),
        ("change", "dhcp: tcp 4421: a b c"),
    ] {
        let mut standby = port("tcp 0.0.0.0 4420 a b c");
        standby["ana_groups"] = json!([{"grpid": 1, "ana": {"state": state}}]);
        let result = serve(&[standby, port("tcp 0.0.0.0 4421 a b c")], None);
        assert_eq!(summary(&result), expected);
    }
}

#[test]
fn ports_past_the_limit_are_left_out() {
    let ports = (4420..4437).map(|service| port(&format!("tcp 0.0.0.0 {service} a b c")));
    let result = serve(&Vec::from_iter(ports), None);
    assert_eq!(result.config.ports.len(), 16);
    assert_says(&result.report.left_out, &["port \"17\""]);
}

#[test]
fn tls_and_ipv6_are_carried_over_and_open_no_other_way_in() {
    let mut secure = port("tcp fd00::10 4420 a b");
    secure["addr"]["adrfam"] = json!("ipv6");
    secure["addr"]["tsas"] = json!("tls1.3");
    let result = serve(&[secure, port("tcp 0.0.0.0 4421 c")], Some("fd00::10/64"));
    assert_eq!(summary(&result), "none: tcp 4420: a b");
    assert!(result.config.ports[0].tls.0);
    assert!(result.to_string().contains("address6 = \"fd00::10/64\""));
    assert_says(
        &result.report.left_out,
        &["it listens on IPv4 alone", "subsystem \"c\"", "--tls-keys"],
    );
}

#[test]
fn exported_tls_keys_go_to_their_hosts() {
    const KEY: &str = "NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
    let mut secure = port("tcp 0.0.0.0 4420 a b c");
    (secure["portid"], secure["addr"]["tsas"]) = (json!(1), json!("tls1.3"));
    let subsystems = ["a", "b", "c"].map(|it| json!({"nqn": it, "attr": {"allow_any_host": "1"}}));
    let file = json!({"ports": [secure], "subsystems": subsystems}).to_string();
    let lines =
        ["h1 a", "h1 b", "h1 c", "h2 a", "h3 gone"].map(|it| format!("NVMe0R01 {it} {KEY}"));
    let keyring = Keyring::parse(lines.join("\r\n\r\n").as_bytes()).unwrap();
    let result = convert(file.as_bytes(), &[], None, Some(&keyring)).unwrap();
    let keys = result
        .config
        .hosts
        .iter()
        .map(|it| Vec::from_iter(it.tls_key.iter().map(|it| it.reveal())));
    assert_eq!(Vec::from_iter(keys), [&lines[..3], &lines[3..4]]);
    assert_says(&result.report.left_out, &[]);
    assert!(
        result
            .report
            .notes
            .iter()
            .any(|it| it.contains("\"h3\" for \"gone\" is dropped"))
    );

    let (twice, other_hash) = (
        format!("NVMe0R01 h1 {KEY} {KEY}"),
        lines[0].replace("R01", "R02"),
    );
    for bad in [
        KEY,
        &lines[0][1..],
        &lines[0].replace("AAEC", "BAEC"),
        &twice,
        &other_hash,
    ] {
        let error = Keyring::parse(format!("\n{bad}").as_bytes()).err().unwrap();
        let error = format!("{error:#}");
        assert!(
            error.starts_with("line 2: ") && !error.contains("AwQF"),
            "{error}"
        );
    }
    let generated = format!("NVMe1G01 h1 a digest {KEY}");
    assert!(Keyring::parse(format!("{generated}\n{}", lines[0]).as_bytes()).is_ok());
    for empty in ["", &generated] {
        assert!(Keyring::parse(empty.as_bytes()).is_err());
    }

    let mut mixed: Value = serde_json::from_str(&file).unwrap();
    let mut plain = port("rdma 0.0.0.0 4421 c");
    (plain["portid"], mixed["ports"][0]["subsystems"]) = (json!(2), json!(["a", "b"]));
    mixed["ports"].as_array_mut().unwrap().push(plain);
    let mixed = convert(mixed.to_string().as_bytes(), &[], None, Some(&keyring)).unwrap();
    assert_says(
        &mixed.report.left_out,
        &["such as \"h1\", are served only over TLS"],
    );

    let moved = result.to_string().replace("nqn = \"h2\"", "nqn = \"h4\"");
    let error = config::Config::parse(moved.as_bytes()).unwrap_err();
    assert!(error.cause.contains("names another host"), "{error}");
}
