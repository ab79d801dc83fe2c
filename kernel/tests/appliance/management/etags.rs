//! A caller can say which configuration it expects to replace.

use super::*;

fn etag(client: &Client) -> String {
    client.get("/api/v1/config").header("ETag").into()
}

fn put_if(client: &Client, query: &str, tags: &str, file: &str) -> Answer {
    let more = format!("If-Match: {tags}\r\nContent-Length: {}\r\n", file.len());
    let line = format!("PUT /api/v1/config?no_save{query}");
    client.ask(&(head(&line, TOKEN, &more) + file))
}

fn referring(to: u8) -> String {
    standard() + &format!("[[referral]]\naddress = '192.0.2.{to}'\n")
}

#[test]
fn the_second_operator_does_not_undo_the_first() {
    let lab = managed();
    let (first, second) = (Client::new(&lab, 50), Client::new(&lab, 51));
    let seen = etag(&second);
    let dry_run = put_if(&first, "&dry_run", &seen, &referring(11));
    assert_eq!(dry_run.json()["etag"], seen);
    let applied = put_if(&first, "", &seen, &referring(11));
    let now = etag(&first);
    assert!(applied.json()["etag"] == now && applied.header("ETag") == now && now != seen);
    assert_eq!(first.status()["configuration"]["etag"], now);

    for tags in [&seen, &format!("W/{now}"), "", "\"*\""] {
        for query in ["", "&force", "&dry_run"] {
            assert_eq!(put_if(&second, query, tags, &referring(12)).code, 412);
        }
        let more = format!("If-Match: {tags}\r\n");
        assert_eq!(
            second.ask(&head("GET /api/v1/config", TOKEN, &more)).code,
            412
        );
    }
    for tags in [&now, "*", &format!("{seen} , {now}"), now.trim_matches('"')] {
        let same = put_if(&second, "", tags, &referring(11));
        assert!(same.code == 200 && same.header("ETag") == now, "{same:?}");
    }
}

#[test]
fn an_etag_follows_a_secret_without_depending_on_it() {
    const KEYS: [&str; 2] = [
        KEY,
        "DHHC-1:00:AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgJvwX3v:",
    ];
    let host = |key| format!("[[host]]\nnqn = 'db1'\nkey = '{key}'\n");
    let [one, other] = [0, 1].map(|first| {
        let (lab, _) = start(Setup::standard(
            3,
            &(MANAGEMENT.to_owned() + &host(KEYS[first])),
        ));
        let client = Client::new(&lab, 50);
        let before = etag(&client);
        let new = standard() + &host(KEYS[1 - first]);
        assert_eq!(put_if(&client, "", &before, &new).code, 200);
        [before, etag(&client)]
    });
    assert!(one == other && one[0] != one[1], "{one:?} {other:?}");
}

#[test]
fn an_etag_does_not_outlast_a_restart() {
    let lab = managed();
    let before = etag(&Client::new(&lab, 50));
    let lab = lab.power_cycle();
    lab.turns(10);
    let answer = put_if(&Client::new(&lab, 50), "", &before, &referring(11));
    assert_eq!(answer.code, 412);
}
