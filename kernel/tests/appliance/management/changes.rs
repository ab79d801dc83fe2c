//! `PUT /api/v1/config`.

use serde_json::json;

use super::*;

fn lines(reply: &Value) -> Vec<String> {
    let line = |it: &Value| {
        ["action", "what", "details"]
            .map(|key| it[key].as_str().unwrap())
            .join("|")
    };
    let changes = reply["changes"].as_array().unwrap().iter();
    changes.map(|it| line(it).replace(SUBSYSTEM, "S")).collect()
}

#[test]
fn a_dry_run_lists_what_applying_then_does() {
    let mut setup = Setup::standard(3, MANAGEMENT);
    setup.store = None;
    let (lab, _) = start(setup);
    let client = Client::new(&lab, 50);
    let more = format!(
        "[[host]]\nnqn = 'db1'\nkey = '{KEY}'\n[[referral]]\naddress = '192.0.2.11'\n[polling]\nspin = true\n"
    );
    let new = (standard() + &more)
        .replace(
            "id = 1, ram = \"4MiB\"",
            "id = 1, ram = '8MiB', max_iops = 50",
        )
        .replace("id = 9,", "id = 10,")
        .replace("allow_any_host = true", "allowed_hosts = ['db1']");
    let expected = [
        "remove|access of any host to S|",
        "add|access of db1 to S|",
        "change|namespace 1 of S|max_iops = 50, ram = \"8MiB\" (was \"4MiB\")",
        "remove|namespace 9 of S|",
        "add|namespace 10 of S|ana_group = 1, drive = \"FULL\", drive_namespace = 3, read_only = true",
        "add|keys of host db1|dh_group = \"ffdhe2048\", hash = \"sha256\", a new key",
        "add|referral to 192.0.2.11:4420|",
        "change|polling|spin = true (was false)",
    ];
    for (query, applied, size) in [
        ("?dry_run&force&no_save", false, 4 << 20),
        ("?dry_run=false&force&no_save", true, 8 << 20),
    ] {
        let (code, reply) = client.put(query, &new);
        assert_eq!(
            (code, lines(&reply)),
            (200, expected.map(String::from).into())
        );
        assert!(reply["applied"] == applied && reply["unsaved"] == applied);
        assert_eq!(reply["awaiting_restart"], json!(["polling"]));
        assert!(
            reply["cannot_save"]
                .to_string()
                .contains("without a configuration area")
        );
        let status = client.status();
        assert!(
            status["namespaces"][0]["bytes"] == size
                && status["configuration"]["unsaved"] == applied
        );
    }
    assert_eq!(
        client.put("?force=1", &standard()).1["unsaved"],
        false,
        "it is the boot file again"
    );
}

#[test]
fn a_refused_file_changes_nothing() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let before = lab.control().config().clone();
    let smaller = standard().replace("id = 1, ram = \"4MiB\"", "id = 1, ram = '1MiB'");
    for (query, new, code, words) in [
        (
            "",
            standard().replace("model", "modle"),
            422,
            "did you mean `model`",
        ),
        (
            "?force",
            standard().replace("\"BASIC\"", "'NONE'"),
            422,
            "is missing",
        ),
        ("", smaller.clone(), 409, "--force"),
        ("?dry_run", smaller.clone(), 409, "--force"),
        ("?force&dryrun", smaller.clone(), 400, "dry_run"),
        ("", file(STANDARD), 409, "no [management]"),
        ("", String::new(), 409, "no [management]"),
    ] {
        let (actual, reply) = client.put(query, &new);
        assert!(
            actual == code && reply.to_string().contains(words),
            "{reply}"
        );
        assert_eq!(*lab.control().config(), before);
    }
    assert_eq!(client.put("", "\n\nnonsense").1["line"], 3);
    assert_eq!(client.put("?force=true&no_save", &smaller).0, 200);
    assert_eq!(client.status()["namespaces"][0]["bytes"], 1 << 20);
}

#[test]
fn removing_what_is_served_needs_force_and_every_loss_is_named() {
    let with = |namespaces: &str, more: &str| {
        format!(
            "{MANAGEMENT}[[subsystem]]\nnqn = 'a'\nallowed_hosts = []\nnamespace = [{namespaces}]\n{more}"
        )
    };
    let (full, gone) = ("{ id = 1, drive = 'FULL' }", "{ id = 2, drive = 'GONE' }");
    let (both, empty) = (
        format!("{full}, {gone}"),
        "[[subsystem]]\nnqn = 'b'\nallowed_hosts = []",
    );
    let (lab, _) = start(Setup::new(&with(&both, empty)));
    let client = Client::new(&lab, 50);
    let edited = |from, to| with(&both.replace(from, to), empty);
    for (new, losses) in [
        (with(&both, ""), &["subsystem b would be removed"][..]),
        (
            with(gone, empty),
            &["1 of a is on drive \"FULL\", and would be removed"],
        ),
        (
            with(full, empty),
            &["2 of a is on drive \"GONE\", and would be removed"],
        ),
        (edited("id = 1", "id = 3"), &["namespace 1 of a"]),
        (edited("'FULL'", "'BASIC'"), &["other storage"]),
        (edited("'GONE'", "'BASIC'"), &["other storage"]),
        (
            edited("'FULL'", "'FULL', drive_namespace = 2"),
            &["other storage"],
        ),
        (edited("drive = 'FULL'", "ram = '1M'"), &["other storage"]),
        (
            String::new(),
            &[
                "a would be removed (and 1 more like it)",
                "drive \"FULL\"",
                "no [management]",
            ],
        ),
    ] {
        let (code, reply) = client.put("?no_save", &file(&new));
        assert!(code == 409 && reply["error"] == "needs_force", "{reply}");
        let cause = reply["cause"].as_str().unwrap();
        assert!(losses.iter().all(|it| cause.contains(it)), "{cause}");
        assert_eq!(client.put("?no_save&force&dry_run", &file(&new)).0, 200);
    }
    let same_disk = edited("'FULL'", "'FULL', drive_namespace = 1, read_only = true");
    assert_eq!(client.put("?no_save", &file(&same_disk)).0, 200);
}

#[test]
fn a_file_that_is_cut_short_changes_nothing() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let new = standard() + "[[referral]]\naddress = '192.0.2.11'\n";
    let stream = client.connect(PORT).unwrap();
    stream.send((put_head("", new.len() + 1) + &new).as_bytes());
    stream.close();
    assert_eq!(Answer::parse(stream.receive_to_end()).code, 400);
    assert_eq!(lab.control().config().referrals, []);
}

#[test]
fn the_token_and_the_port_can_change_and_management_can_end() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let (code, reply) = client.put(
        "?no_save",
        &standard().replace(TOKEN, "s3cret-token-that-is-next"),
    );
    assert_eq!(
        (code, lines(&reply)),
        (200, vec!["change|management|a new token".into()])
    );
    assert_eq!(client.ask(&head("GET /metrics", TOKEN, "")).code, 401);

    let put = |port, new: String| {
        let length = format!("Content-Length: {}\r\n", new.len());
        let stream = client.connect(port).unwrap();
        stream.send(
            (head(
                "PUT /api/v1/config?force&no_save",
                "s3cret-token-that-is-next",
                &length,
            ) + &new)
                .as_bytes(),
        );
        assert_eq!(Answer::parse(stream.receive_to_end()).code, 200);
        drop(stream);
        lab.turns(20);
        assert!(client.connect(port).is_none());
    };
    put(
        PORT,
        standard().replace(TOKEN, "<unchanged>") + "service = 9000",
    );
    put(9000, file(STANDARD));
}

#[test]
fn a_change_that_waits_for_a_drive_outlasts_its_client_and_keeps_others_out() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let mut controller = lab.connect();
    lab.full_drive().stall();
    controller.io[0]
        .post(FULL.write(0, &FULL.pattern(1, 1)))
        .unwrap();
    controller.io[0].ring();
    lab.turns(100);

    let new = standard().replace("{ id = 3,", "# ");
    let stream = client.connect(PORT).unwrap();
    stream.send((put_head("?force&no_save", new.len()) + &new).as_bytes());
    lab.turns(300);
    stream.abort();
    assert_eq!(client.put("", &standard()).0, 503);
    let config = &client.status()["configuration"];
    assert!(
        config["changing"] == true && config["unsaved"] == true,
        "{config}"
    );

    lab.full_drive().resume();
    lab.turns(300);
    assert_eq!(lines(&client.put("", &standard()).1).len(), 1);
}

#[test]
fn a_file_is_refused_if_reading_it_would_leave_the_next_boot_short() {
    let (lab, _) = start(Setup {
        memory: 64 << 20,
        cores: 1,
        ..Setup::new(MANAGEMENT)
    });
    let client = Client::new(&lab, 50);
    let verdict = |kib: u64, hosts: usize| {
        let hosts = Vec::from_iter((0..hosts).map(|number| format!("'host{number}'"))).join(",");
        let subsystem = format!(
            "[[subsystem]]\nnqn = 'n'\nallowed_hosts = [{hosts}]\nnamespace = [{{ id = 1, ram = '{kib}KiB' }}]"
        );
        client.put(
            "?dry_run&no_save",
            &file(&format!("{MANAGEMENT}{subsystem}")),
        )
    };
    let mut sizes = (48 << 10..64 << 10).rev().step_by(128);
    let largest = sizes.find(|&kib| verdict(kib, 1).0 == 200).unwrap();
    let (_, reply) = verdict(largest, 1000);
    assert!(
        reply["cause"].as_str().unwrap().contains("too small"),
        "{reply}"
    );
}

#[test]
fn dropping_the_key_of_a_host_that_is_still_admitted_needs_force() {
    let with = |access: &str| format!("{MANAGEMENT}[[subsystem]]\nnqn = 'a'\n{access}\n");
    let host = format!("[[host]]\nnqn = 'db1'\nkey = '{KEY}'");
    let (lab, _) = start(Setup::new(&(with("allowed_hosts = ['db1']") + &host)));
    let client = Client::new(&lab, 50);
    for access in ["allowed_hosts = ['db1']", "allow_any_host = true"] {
        let (code, reply) = client.put("", &file(&with(access)));
        let cause = reply["cause"].to_string();
        assert!(
            code == 409 && cause.contains("db1 would lose its key"),
            "{reply}"
        );
        assert_eq!(client.put("?force&dry_run", &file(&with(access))).0, 200);
    }
    assert_eq!(
        client.put("", &file(&with("allowed_hosts = ['db2']"))).0,
        200
    );
}

#[test]
fn taking_tls_off_a_port_needs_force() {
    let plain = format!("{MANAGEMENT}[[port]]\ntransport = 'tcp'\n");
    let (lab, _) = start(Setup::new(&format!("{plain}tls = true\n")));
    let (code, reply) = Client::new(&lab, 50).put("", &file(&plain));
    assert!(
        code == 409 && reply.to_string().contains("port 4420 would lose its TLS"),
        "{reply}"
    );
}
