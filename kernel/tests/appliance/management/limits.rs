//! Slow, huge, many and malformed requests.

use super::*;

#[test]
fn huge_and_malformed_requests_are_refused_before_any_body() {
    let (lab, free_memory) = start(Setup::standard(3, MANAGEMENT));
    let client = Client::new(&lab, 50);
    let put = |token, more| head("PUT /api/v1/config", token, more);
    for (request, code) in [
        (put_head("", (1 << 20) + 1), 413),
        (
            put(TOKEN, "Content-Length: 99999999999999999999999\r\n"),
            413,
        ),
        (
            put("wrong", "Content-Length: 9\r\nExpect: 100-continue\r\n"),
            401,
        ),
        (put(TOKEN, "Content-Length: -1\r\n"), 400),
        (
            put(TOKEN, "Content-Length: 1\r\nContent-Length: 2\r\n"),
            400,
        ),
        (
            put(TOKEN, "Transfer-Encoding: chunked\r\nContent-Length: 1\r\n"),
            411,
        ),
        (put(TOKEN, ""), 411),
        (format!("GET /{}", "a".repeat(100_000)), 431),
        (head("GET /metrics", TOKEN, &"A: b\r\n".repeat(64)), 431),
        ("\x16\x03\x01".into(), 400),
    ] {
        let start = lab.fabric.time();
        assert_eq!(client.ask(&request).code, code, "{request:.100}");
        let penalty = seconds((code == 401).into());
        assert!(lab.fabric.time() - start < penalty + seconds(1));
    }
    free_memory.set(900 << 10);
    assert_eq!(client.ask(&put_head("", 1 << 20)).code, 507);
    assert_eq!(client.put("", &"\n".repeat(10_000)).0, 507);
    assert_eq!(
        client.put("", &file(&format!("{STANDARD}{MANAGEMENT}"))).0,
        200
    );
}

#[test]
fn slow_clients_are_refused_after_five_seconds() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let [silent, dripping, uploading] = [(); 3].map(|()| client.connect(PORT).unwrap());
    uploading.send(put_head("", 100).as_bytes());
    for _ in 0..4 {
        dripping.send(b"G");
        lab.pass(seconds(1));
    }
    assert!(!silent.has_ended() && !dripping.has_ended() && !uploading.has_ended());
    assert_eq!(client.put("", "").0, 503);
    lab.pass(Duration::from_millis(1200));
    for stream in [silent, dripping, uploading] {
        assert!(stream.has_ended());
        assert_eq!(Answer::parse(stream.receive()).code, 408);
    }
    assert_eq!(client.put("", "").0, 409);
}

#[test]
fn a_crowd_without_the_token_keeps_out_neither_the_operator_nor_io() {
    let (lab, _) = start(Setup::standard(1, MANAGEMENT));
    let (crowd, operator) = (Client::new(&lab, 51), Client::new(&lab, 50));
    let mut controller = lab.connect();
    let upload = operator.connect(PORT).unwrap();
    let new = file(&format!("{STANDARD}{MANAGEMENT}"));
    upload.send(put_head("", new.len()).as_bytes());
    lab.turns(20);
    let mut streams = Vec::new();
    for round in 0..6 {
        streams.extend((0..30).map(|_| crowd.tcp.dial(PORT)));
        lab.turns(60);
        controller.io[0].ok(RAM.read(round, 1));
        controller.admin.ok(keep_alive());
        assert_eq!(operator.status()["queues"]["io"], 1);
    }
    assert!(streams.iter().filter(|it| !it.has_ended()).count() <= 16);
    upload.send(new.as_bytes());
    assert_eq!(Answer::parse(upload.receive_to_end()).code, 200);
}

#[test]
fn a_long_reply_shares_the_core_and_outlasts_a_change_but_not_a_deaf_client() {
    let namespaces: String = (1..=1000)
        .map(|id| format!("{{ id = {id}, ram = '4K' }},\n"))
        .collect();
    let config = format!(
        "[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\nnamespace = [{namespaces}]\n{MANAGEMENT}"
    );
    let (lab, _) = start(Setup {
        cores: 1,
        ..Setup::new(&config)
    });
    let client = Client::new(&lab, 50);
    let mut controller = lab.connect();
    let [deaf, metrics, status] = ["/metrics", "/metrics", "/api/v1/status"].map(|path| {
        let stream = client.connect(PORT).unwrap();
        stream.send(head(&format!("GET {path}"), TOKEN, "").as_bytes());
        stream
    });
    // A turn writes one slice, so a command gets through while the reply is young.
    let mut reply = Vec::new();
    for _ in 0..20 {
        controller.io[0].ok(RAM.read(0, 1));
        lab.turns(1);
        reply.extend(metrics.receive());
    }
    assert!(!reply.is_empty() && !metrics.has_ended());
    reply.extend(metrics.receive_to_end());
    let counts = Answer::parse(reply)
        .body
        .matches("latency_seconds_count")
        .count();
    assert_eq!(counts, 2000);

    let (code, reply) = client.put("?force&no_save", &file(MANAGEMENT));
    let listed = reply["changes"].as_array().unwrap().len() as u64;
    assert_eq!(
        (code, listed + reply["more_changes"].as_u64().unwrap()),
        (200, 1002)
    );
    let status = Answer::parse(status.receive_to_end()).json();
    assert_eq!(status["namespaces"].as_array().unwrap().len(), 1000);
    lab.pass(seconds(6));
    assert!(deaf.has_ended());
}

#[test]
fn any_bytes_end_in_a_reply_or_a_closed_connection() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let mut rng = fastrand::Rng::with_seed(1);
    let requests = [
        put_head("?dry_run", 5) + "a = 1",
        head("GET /api/v1/config", TOKEN, ""),
    ];
    for _ in 0..300 {
        let mut bytes = rng.choice(&requests).unwrap().clone().into_bytes();
        let place = rng.usize(..bytes.len());
        match rng.u8(..3) {
            0 => bytes[place] = rng.u8(..),
            1 => bytes.truncate(place),
            _ => drop(bytes.remove(place)),
        }
        let stream = client.connect(PORT).unwrap();
        let (first, second) = bytes.split_at(rng.usize(..=bytes.len()));
        stream.send(first);
        lab.turns(rng.usize(..4));
        stream.send(second);
        if rng.u8(..4) == 0 {
            stream.abort();
            lab.turns(20);
        } else {
            stream.close();
            Answer::parse(stream.receive_to_end());
        }
    }
    assert_eq!(
        client.put("", &file(&format!("{STANDARD}{MANAGEMENT}"))).0,
        200
    );
}
