//! Short tokens, and wrong ones.

use super::*;

fn guess<'a>(client: &Client<'a>) -> Stream<'a> {
    let stream = client.connect(PORT).expect("a socket is spare");
    stream.send(head("GET /metrics", "s3cret-guess", "").as_bytes());
    stream
}

fn logged_lines() -> Vec<String> {
    let console = console();
    assert!(!console.contains("s3cret"));
    let lines = console.lines().filter(|it| it.contains("wrong token"));
    lines.map(String::from).collect()
}

#[test]
fn a_short_token_that_is_stored_serves_and_lets_a_longer_one_in() {
    let (lab, _) = start(Setup::standard(3, &MANAGEMENT.replace(TOKEN, "short")));
    assert!(console().contains("fewer than 16"));
    lab.connect().io[0].ok(RAM.read(0, 1));
    let client = Client::new(&lab, 50);
    let put = |token| {
        let new = standard().replace(TOKEN, token);
        let length = format!("Content-Length: {}\r\n", new.len());
        client.ask(&(head("PUT /api/v1/config?force&no_save", "short", &length) + &new))
    };
    for token in ["short", "<unchanged>", "...", "fifteen-letters"] {
        let answer = put(token);
        assert!(
            answer.code == 422 && answer.body.contains("openssl rand"),
            "{answer:?}"
        );
    }
    assert_eq!(put(TOKEN).code, 200);
    client.get("/metrics");
}

#[test]
fn a_wrong_token_waits_longer_than_the_right_one_from_its_address() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let (start, wrong) = (lab.fabric.time(), guess(&client));
    lab.turns(20);
    let metrics = client.get("/metrics").body;
    assert!(metrics.contains("pollux_management_wrong_tokens_total 1\n"));
    assert_eq!(client.ask("GET /favicon.ico HTTP/1.1\r\n\r\n").code, 401);
    assert!(wrong.receive().is_empty());
    assert_eq!(
        logged_lines(),
        ["management: a wrong token from 192.0.2.50"]
    );
    assert_eq!(Answer::parse(wrong.receive_to_end()).code, 401);
    assert!(lab.fabric.time() >= start + seconds(1));
}

#[test]
fn wrong_tokens_that_fill_the_server_are_not_answered_sooner_and_keep_nobody_out() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    // Its request is slow to come, as from far away.
    let early = client.connect(PORT).unwrap();
    let mut guesses = Vec::new();
    for _ in 0..10 {
        guesses.extend((0..10).map(|_| guess(&client)));
        client.get("/api/v1/config");
    }
    early.send(head("GET /api/v1/config", TOKEN, "").as_bytes());
    assert_eq!(Answer::parse(early.receive_to_end()).code, 200);
    assert!(!guesses.iter().any(Stream::has_ended));
    lab.pass(seconds(2));
    let answered = guesses.iter().filter(|it| !it.receive().is_empty()).count();
    assert!((1..=16).contains(&answered), "{answered}");
}

#[test]
fn a_crowd_from_one_address_displaces_only_itself() {
    let lab = managed();
    let (crowd, operator) = (Client::new(&lab, 51), Client::new(&lab, 50));
    let early = operator.connect(PORT).unwrap();
    let _silent = Vec::from_iter((0..60).map(|_| crowd.connect(PORT)));
    early.send(head("GET /api/v1/config", TOKEN, "").as_bytes());
    assert_eq!(Answer::parse(early.receive_to_end()).code, 200);
}

#[test]
fn the_log_counts_every_wrong_token_in_a_few_lines() {
    let lab = managed();
    let clients = Vec::from_iter((50..56).map(|number| Client::new(&lab, number)));
    for client in clients.iter().cycle().take(18) {
        let stream = guess(client);
        lab.turns(20);
        stream.abort();
    }
    assert_eq!(logged_lines().len(), 4);
    lab.pass(seconds(61));
    let sums = logged_lines();
    assert_eq!(sums.len(), 5);
    assert!(sums[0].contains("2 more wrong tokens from 192.0.2.50"));
    assert!(sums[4].contains("6 wrong tokens") && sums[4].ends_with("192.0.2.55"));
    let _again = guess(&clients[5]);
    lab.turns(20);
    assert_eq!(
        logged_lines(),
        ["management: a wrong token from 192.0.2.55"]
    );
}

#[test]
fn a_moment_of_silence_tells_a_guesser_nothing() {
    let lab = managed();
    let (guesser, operator) = (Client::new(&lab, 51), Client::new(&lab, 50));
    let wrong = guess(&guesser);
    lab.turns(20);
    wrong.abort();
    let ask = |client: &Client, path: &str, code| {
        let start = lab.fabric.time();
        let answer = client.ask(&head(&format!("GET {path}"), TOKEN, ""));
        assert_eq!(answer.code, code);
        (lab.fabric.time() - start).as_millis()
    };
    for (path, code) in [("/api/v1/config", 200), ("/nothing", 404)] {
        assert!((100..300).contains(&ask(&guesser, path, code)));
        assert!(ask(&operator, path, code) < 50);
    }
    lab.pass(seconds(61));
    assert!(ask(&guesser, "/api/v1/config", 200) < 50);
}

#[test]
fn the_right_token_keeps_its_socket_while_it_waits_in_a_flood_from_its_address() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let mut guesses = Vec::from_iter((0..20).map(|_| guess(&client)));
    let right = client.connect(PORT).unwrap();
    right.send(head("GET /api/v1/config", TOKEN, "").as_bytes());
    guesses.extend((0..60).map(|_| guess(&client)));
    assert_eq!(Answer::parse(right.receive_to_end()).code, 200);
}

#[test]
fn the_read_token_opens_only_what_reads() {
    const READER: &str = "s3cret-of-a-reader";
    let config = format!("{MANAGEMENT}read_token = '{READER}'\n");
    let (lab, _) = start(Setup::standard(3, &config));
    let client = Client::new(&lab, 50);
    let ask = |line| {
        client
            .ask(&head(line, READER, "Content-Length: 0\r\n"))
            .code
    };
    for (line, code) in [
        ("GET /api/v1/status", 200),
        ("GET /api/v1/log", 200),
        ("GET /metrics", 200),
        ("GET /api/v1/config", 403),
        ("PUT /api/v1/config?force", 403),
        ("POST /api/v1/reboot", 403),
    ] {
        assert_eq!(ask(line), code, "{line}");
    }
    let shown = client.get("/api/v1/config").body;
    assert_eq!(client.put("", &shown).1["changes"], serde_json::json!([]));
    for token in ["short", TOKEN] {
        let (code, refusal) = client.put("", &format!("{}read_token = '{token}'", standard()));
        assert!(code == 422 && refusal["cure"].as_str().unwrap().contains("read_token"));
    }
    assert_eq!(client.put("", &standard()).0, 200);
    assert_eq!(ask("GET /metrics"), 401);
}

#[test]
fn deaf_readers_do_not_keep_the_operator_out() {
    const READER: &str = "s3cret-of-a-reader";
    let namespaces = String::from_iter((1..=100).map(|id| format!("{{ id = {id}, ram = '4K' }},")));
    let (lab, _) = start(Setup::new(&format!(
        "{MANAGEMENT}read_token = '{READER}'\n\
         [[subsystem]]\nnqn = 'a'\nallowed_hosts = []\nnamespace = [{namespaces}]\n"
    )));
    let reader = Client::new(&lab, 51);
    let _deaf = Vec::from_iter((0..30).map(|_| {
        let stream = reader.connect(PORT).expect("a socket listens");
        stream.send(head("GET /metrics", READER, "").as_bytes());
        lab.turns(50);
        stream
    }));
    Client::new(&lab, 50).get("/api/v1/config");
}
