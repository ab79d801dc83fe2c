//! Reservations, as an operator sees and ends them.

use kernel::store::{AREA_SIZE, STORE_SIZE};
use serde_json::json;

use super::*;
use crate::reservations::On;

fn fenced() -> Lab {
    let lab = managed();
    let mut holder = lab.connect();
    holder.io[0].ok(On(FULL).register(1));
    holder.io[0].ok(On(FULL).acquire(1, 1));
    drop(holder);
    lab
}

fn reservations(lab: &Lab, it: Namespace) -> Value {
    lab.turns(10);
    let status = Client::new(lab, 51).status();
    let mut namespaces = status["namespaces"].as_array().unwrap().iter();
    namespaces.find(|each| each["id"] == it.id).unwrap()["reservations"].clone()
}

#[test]
fn the_status_shows_reservations_or_why_there_are_none() {
    let mut lab = fenced().power_cycle();
    let expected = json!({
        "type": "Write Exclusive",
        "holder": lab.options().host,
        "registrants": 1,
        "persistent": true,
        "problem": null,
    });
    assert_eq!(reservations(&lab, FULL), expected);
    lab.setup.store = None;
    let lab = lab.power_cycle();
    let shown = reservations(&lab, FULL);
    assert!(shown["problem"].to_string().contains("[state] drive") && shown["persistent"] == false);
}

#[test]
fn a_reservation_that_a_change_drops_is_gone_for_good_once_that_is_saved() {
    let shared = file(&format!("{STANDARD}shared = true\n{MANAGEMENT}"));
    for (query, registrants) in [("?force", 0), ("?force&no_save", 1)] {
        let lab = fenced();
        let client = Client::new(&lab, 50);
        let (code, reply) = client.put("", &shared);
        assert!(
            code == 409
                && reply["cause"]
                    .to_string()
                    .contains("would lose its reservations")
        );
        assert_eq!(client.put(query, &shared).0, 200);
        lab.turns(200);
        drop(client);
        assert_eq!(
            reservations(&lab.power_cycle(), FULL)["registrants"],
            registrants
        );
    }
}

#[test]
fn the_running_file_applied_with_force_gives_up_damaged_reservations() {
    let lab = fenced();
    for block in AREA_SIZE / 4096..STORE_SIZE / 4096 {
        lab.store().preload(1, block as u64, &[1; 4096]);
    }
    let lab = lab.power_cycle();
    assert!(
        reservations(&lab, FULL)["problem"]
            .to_string()
            .contains("--force")
    );
    let client = Client::new(&lab, 50);
    assert_eq!(client.put("", &standard()).1["error"], "needs_force");
    assert_eq!(client.put("?force", &standard()).0, 200);
    lab.connect().io[0].ok(FULL.write(0, &FULL.pattern(1, 1)));
}

#[test]
fn a_host_that_keeps_changing_its_key_does_not_hold_up_a_configuration() {
    let lab = fenced();
    let (mut host, client) = (lab.connect(), Client::new(&lab, 50));
    let new = standard() + "[[referral]]\naddress = '192.0.2.11'\n";
    let mut keys = 1..;
    let mut replace = |queue: &mut Queue| {
        let key = keys.next().unwrap();
        queue.submit(On(FULL).replace(key, key + 1)).unwrap();
    };
    (0..16).for_each(|_| replace(&mut host.io[0]));
    let stream = client.connect(PORT).unwrap();
    stream.send((put_head("", new.len()) + &new).as_bytes());
    let mut replaced = 0;
    lab.until(|| {
        while let Some(reply) = host.io[0].poll().unwrap() {
            assert_eq!(status_of(&reply), SUCCESS);
            replace(&mut host.io[0]);
            replaced += 1;
        }
        stream.has_ended()
    });
    assert_eq!(Answer::parse(stream.receive()).json()["unsaved"], false);
    assert!((1..100).contains(&replaced), "{replaced}");
}
