//! The log, and what it says of changes.

use super::*;

/// A machine that has logged 5,000 lines, and keeps the last 2,000.
struct Talkative;

impl Platform for Talkative {
    fn free_memory(&self) -> u64 {
        64 << 20
    }

    fn set_aside(&self, _: usize) -> bool {
        true
    }

    fn log_line(&self, from: u64) -> Option<LogLine> {
        (from < 5000).then(|| LogLine {
            number: from.max(3000),
            time: seconds(1),
            level: log::Level::Info,
            text: "a, b,".into(),
        })
    }

    fn log_length(&self) -> u64 {
        5000
    }
}

#[test]
fn the_log_comes_in_pages_and_the_status_has_its_end() {
    let lab = managed();
    lab.control().use_platform(Talkative);
    let client = Client::new(&lab, 50);
    let numbers = |reply: Value| {
        let lines = reply["log"].as_array().unwrap().iter();
        Vec::from_iter(lines.map(|it| it["number"].as_u64().unwrap()))
    };
    for (query, expected) in [
        ("", 3000..3200),
        ("?from=3200", 3200..3400),
        ("?from=4999", 4999..5000),
        ("?from=18446744073709551615", 0..0),
    ] {
        let page = client.get(&format!("/api/v1/log{query}")).json();
        assert_eq!(numbers(page), Vec::from_iter(expected));
    }
    assert_eq!(numbers(client.status()), Vec::from_iter(4900..5000));
    for query in ["from=-1", "from=", "form=1"] {
        let request = head(&format!("GET /api/v1/log?{query}"), TOKEN, "");
        assert_eq!(client.ask(&request).code, 400);
    }
}

#[test]
fn a_change_is_logged_with_its_client_and_without_its_secrets() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let second = "DHHC-1:00:AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgJvwX3v:";
    let with = |key: &str| format!("{}[[host]]\nnqn = 'db1'\nkey = {key}\n", standard());
    let logged = |query, key: &str| {
        let (code, _) = client.put(query, &with(key));
        let console = console();
        assert!(!console.contains("DHHC"), "{console}");
        let mut lines = console.lines();
        let line = lines.find_map(|it| it.strip_prefix("change from 192.0.2.50: "));
        (code, line.unwrap_or_default().to_owned())
    };
    assert_eq!(logged("?dry_run", &format!("'{KEY}'")), (200, "".into()));
    assert!(
        logged("", &format!("'{KEY}'"))
            .1
            .starts_with("add keys of host db1: ")
    );
    let both = logged("", &format!("['<unchanged>', '{second}']")).1;
    assert_eq!(both, "change keys of host db1: a second key");
    let shown = client.get("/api/v1/config").body;
    assert!(
        shown.contains(r#"key = ["<unchanged>", "<unchanged>"]"#),
        "{shown}"
    );
    assert_eq!(client.put("", &shown).1["changes"], serde_json::json!([]));
    assert_eq!(logged("", "'<unchanged>'"), (422, "".into()));
    let one = logged("", &format!("'{second}'")).1;
    assert_eq!(one, "change keys of host db1: one key fewer");
}
