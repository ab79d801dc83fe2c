//! The token, the status, the metrics and the configuration that is read back.

use serde_json::json;

use super::*;

#[test]
fn nothing_listens_without_a_token() {
    let lab = Lab::standard();
    assert!(Client::new(&lab, 50).connect(PORT).is_none());
}

#[test]
fn every_route_but_the_page_needs_the_whole_token() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    for line in [
        "GET /api/v1/status",
        "GET /api/v1/config",
        "GET /metrics",
        "PUT /api/v1/config",
        "GET /other",
        "POST /",
    ] {
        for token in [
            "",
            "s3cret-token-of-test",
            "s3cret-token-of-tests2",
            "S3CRET-TOKEN-OF-TESTS",
            "<unchanged>",
        ] {
            assert_eq!(
                client.ask(&head(line, token, "")).code,
                401,
                "{line} {token}"
            );
        }
        let answer = client.ask(&format!("{line}?token={TOKEN} HTTP/1.1\r\n\r\n"));
        assert!(answer.code == 401 && answer.head.contains("WWW-Authenticate: Bearer"));
    }
    for path in ["/", "/status.js", "/status.css"] {
        let page = client.ask(&format!("GET {path} HTTP/1.1\r\n\r\n"));
        assert!(page.code == 200 && !page.body.contains(SUBSYSTEM) && !page.body.contains("://"));
    }
    let old_style = client.ask(&format!(
        "GET /api/v1/status HTTP/1.0\nauthorization: bearer  {TOKEN} \n\n"
    ));
    assert!(old_style.json()["hosts"].is_array() && !old_style.head.contains("chunked"));
    assert_eq!(client.ask(&head("GET /other", TOKEN, "")).code, 404);
    assert_eq!(
        client.ask(&head("DELETE /api/v1/config", TOKEN, "")).code,
        405
    );
}

#[test]
fn the_status_shows_hosts_namespaces_drives_and_the_log() {
    let namespaces =
        "[{ id = 1, ram = '4MiB' }, { id = 3, drive = 'FULL' }, { id = 4, drive = 'GONE' }]";
    let config = format!(
        "[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\nnamespace = {namespaces}\n{MANAGEMENT}"
    );
    let (lab, _) = start(Setup::new(&config));
    let mut options = lab.options();
    (options.io_queues, options.host) = (2, "<b>\"\\\u{202e}é".into());
    let mut controller = lab.connect_with(options);
    controller.io[0].ok(RAM.write(0, &RAM.pattern(1, 8)));
    controller.io[1].ok(RAM.read(0, 1));
    controller.io[0].ok(RAM.read(0, 2));

    let answer = Client::new(&lab, 50).get("/api/v1/status");
    let is_unsafe = |it: char| it.is_control() || it == '\u{202e}';
    assert!(!answer.body.trim_end().contains(is_unsafe));
    let status = answer.json();
    let host = json!({
        "nqn": "<b>\"\\\u{202e}é", "address": "192.0.2.1", "subsystem": SUBSYSTEM,
        "transport": "rdma", "controller": 1, "io_queues": 2, "authenticated": false, "tls": false,
    });
    assert_eq!(status["hosts"], json!([host]));
    assert_eq!(status["queues"], json!({"connections": 3, "io": 2}));
    let [ram, drive, missing] = &status["namespaces"].as_array().unwrap()[..] else {
        panic!("{status}")
    };
    let counts = ["bytes", "reads", "bytes_read", "writes", "bytes_written"].map(|key| &ram[key]);
    assert_eq!(counts, [4 << 20, 2, 1536, 1, 4096]);
    assert_eq!(
        (&drive["drive"], &drive["bytes"]),
        (&json!("FULL"), &json!(DISK_BYTES))
    );
    assert!(missing["served"] == false && missing["problem"].to_string().contains("missing"));

    let metrics = Client::new(&lab, 51).get("/metrics").body;
    assert!(metrics.contains("pollux_drive_healthy{drive=\"missing\",serial=\"GONE\"} 0\n"));

    let drives = status["drives"].as_array().unwrap();
    let exported: Vec<_> = drives.iter().filter(|it| it["exported"] == true).collect();
    assert!(matches!(exported[..], [it] if it["serial"] == "FULL" && it["namespace"] == 1));
    assert!(drives.iter().any(|it| it["serial"] == "BASIC"));
    assert_eq!(
        status["log"][1],
        json!({"number": 6, "seconds": 6.0, "time": null, "level": "warning", "text": "line \"6\"\n\x1b"})
    );
    assert_eq!(status["configuration"]["unsaved"], false);
}

#[test]
fn metrics_count_what_hosts_did() {
    let odd = "[[subsystem]]\nnqn = 'a\"b\\c}'\nallowed_hosts = []\nnamespace = [{ id = 7, ram = '4K' }]\n";
    let (lab, _) = start(Setup::standard(3, &format!("{odd}{MANAGEMENT}")));
    let mut controller = lab.connect();
    let queue = &mut controller.io[0];
    queue.ok(FULL.write(0, &FULL.pattern(1, 2)));
    assert_eq!(queue.status(FULL.read(FULL.blocks, 1)), OUT_OF_RANGE);
    lab.full_drive().stall();
    let slow = queue.post(FULL.read(0, 1)).unwrap();
    queue.ring();
    lab.pass(Duration::from_millis(100));
    lab.full_drive().resume();
    queue.wait(slow).unwrap();

    let metrics = Client::new(&lab, 50).get("/metrics").body;
    let value = |name: &str| -> f64 {
        let found = metrics
            .lines()
            .find_map(|line| line.strip_prefix(&format!("pollux_{name} ")));
        found
            .unwrap_or_else(|| panic!("{name}\n{metrics}"))
            .parse()
            .unwrap()
    };
    let of_drive = |name, more| {
        value(&format!(
            "namespace_{name}{{subsystem=\"{SUBSYSTEM}\",nsid=\"3\"{more}}}"
        ))
    };
    assert_eq!(of_drive("operations_total", ",operation=\"write\""), 1.0);
    assert_eq!(of_drive("bytes_total", ",operation=\"write\""), 8192.0);
    assert_eq!(of_drive("errors_total", ""), 1.0);
    assert_eq!(
        of_drive(
            "latency_seconds_bucket",
            ",operation=\"read\",le=\"0.065536\""
        ),
        0.0
    );
    assert_eq!(
        of_drive(
            "latency_seconds_bucket",
            ",operation=\"read\",le=\"0.262144\""
        ),
        1.0
    );
    assert!((0.07..0.13).contains(&of_drive("latency_seconds_sum", ",operation=\"read\"")));
    assert_eq!(
        value(r#"namespace_size_bytes{subsystem="a\"b\\c}",nsid="7"}"#),
        4096.0
    );
    assert_eq!((value("io_queues"), value("controllers")), (1.0, 1.0));
    assert!(value("pool_bytes") > 0.0);
    assert!(value("adapter_bytes_total{direction=\"received\"}") >= 8192.0);
}

#[test]
fn what_is_read_back_can_be_applied_and_keeps_the_secrets() {
    let host = format!("[[host]]\nnqn = 'db1'\nkey = '{KEY}'\n");
    let (lab, _) = start(Setup::standard(3, &format!("{host}{MANAGEMENT}")));
    let client = Client::new(&lab, 50);
    let read_back = client.get("/api/v1/config").body;
    assert_eq!(read_back, lab.control().config().redacted().to_string());
    let (code, reply) = client.put("", &read_back);
    assert_eq!(
        (code, &reply["changes"], &reply["unsaved"]),
        (200, &json!([]), &json!(false))
    );

    assert_eq!(
        client
            .put("?no_save", &read_back.replace("sha256", "sha512"))
            .0,
        200
    );
    assert_eq!(lab.control().config().hosts[0].key[0].reveal(), KEY);
    let (code, reply) = client.put("", &read_back.replace("db1", "db2"));
    assert!(
        code == 422 && reply["cause"].to_string().contains("none to keep"),
        "{reply}"
    );
    assert!(!console().contains("s3cret"));
}
