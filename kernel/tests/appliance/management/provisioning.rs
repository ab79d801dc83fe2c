//! Volumes that `apply` makes and grows, and drives that are plugged in.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;

use super::*;

const MIB: u64 = 1 << 20;
const SERIALS: [&str; 3] = ["A", "B", "C"];

fn blank(serial: &'static str) -> SimulatedDrive {
    let mut drive = SimulatedDrive::full();
    (drive.serial, drive.geometry.blocks) = (serial, (32 * MIB) >> 12);
    drive
}

/// A group on the first few drives, with a namespace on a volume of each size in MiB.
fn wish(drives: usize, sizes: &[u64]) -> String {
    let group = match drives {
        0 => String::new(),
        _ => format!(
            "volume_group = [{{ name = 'vg0', drives = {:?} }}]",
            &SERIALS[..drives]
        ),
    };
    let namespaces = (1..)
        .zip(sizes)
        .map(|(id, size)| format!("{{ id = {id}, volume = 'vg0/v{id}', size = '{size}MiB' }},"));
    let namespaces = String::from_iter(namespaces);
    format!(
        "{group}\n[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\nnamespace = [{namespaces}]\n{MANAGEMENT}"
    )
}

/// Each has an address of its own, since it knows nothing of the last one's ports.
fn client(lab: &Lab) -> Client<'_> {
    thread_local!(static MADE: Cell<u8> = const { Cell::new(0) });
    MADE.set((MADE.get() + 1) % 100);
    Client::new(lab, 50 + MADE.get())
}

/// New UUIDs follow from the seed, so each boot has another.
fn boot(drives: Vec<SimulatedDrive>, config: &str) -> Lab {
    let seed = 1 + 2 * writes(&drives) as u64;
    let lab = start(Setup {
        drives,
        seed,
        ..Setup::new(config)
    })
    .0;
    settle(&lab);
    lab
}

fn settle(lab: &Lab) {
    lab.turns(10);
    let client = client(lab);
    while client.status()["configuration"]["changing"] == true {}
}

#[track_caller]
fn apply(lab: &Lab, query: &str, config: &str) -> Value {
    let (code, reply) = client(lab).put(query, &file(config));
    assert_eq!(code, 200, "{reply}");
    reply
}

#[track_caller]
fn refuse(lab: &Lab, config: &str, cause: &str) {
    let (code, reply) = client(lab).put("", &file(config));
    assert!(
        code != 200 && reply["cause"].as_str().unwrap().contains(cause),
        "{reply}"
    );
}

/// In MiB, by name, as the drives have them.
fn volumes(lab: &Lab) -> BTreeMap<String, u64> {
    let reply = client(lab).get("/api/v1/volumes").json();
    let all = reply["groups"][0]["volumes"].as_array().unwrap().iter();
    all.map(|it| {
        (
            it["name"].as_str().unwrap().into(),
            it["bytes"].as_u64().unwrap() / MIB,
        )
    })
    .collect()
}

fn delete(lab: &Lab, volume: &str) -> Answer {
    client(lab).ask(&head(
        &format!("DELETE /api/v1/volumes?volume={volume}"),
        TOKEN,
        "",
    ))
}

fn writes(drives: &[SimulatedDrive]) -> usize {
    let all = drives.iter().flat_map(SimulatedDrive::history);
    all.filter(|it| it.action != drivers::Action::Read).count()
}

/// The first block of each MiB.
fn sample(controller: &mut Controller, id: u32, size: u64) -> Vec<u8> {
    let namespace = Namespace::new(id, 4096, size * MIB);
    Vec::from_iter((0..size).map(|it| controller.io[0].data(namespace.read(it * 256, 1))[0]))
}

fn mark(controller: &mut Controller, id: u32, size: u64) {
    let namespace = Namespace::new(id, 4096, size * MIB);
    (0..size).for_each(|it| controller.io[0].ok(namespace.write(it * 256, &[id as u8; 4096])));
}

#[test]
fn volumes_are_made_grown_kept_and_deleted_and_never_show_old_data() {
    let lab = boot(vec![blank("A"), blank("B")], &wish(0, &[]));
    let reply = apply(&lab, "?dry_run=1", &wish(1, &[8, 5]));
    assert!(
        reply["changes"]
            .to_string()
            .contains("volume v2 is made with 8MiB"),
        "{reply}"
    );
    assert_eq!(writes(&lab.setup.drives), 0);
    apply(&lab, "", &wish(1, &[8, 5]));
    let mut controller = lab.connect();
    (1..=2).for_each(|id| mark(&mut controller, id, 8));

    refuse(&lab, &wish(1, &[40, 5]), "lacks 20MiB");
    refuse(&lab, &wish(1, &[4, 5]), "shrink");
    assert_eq!(delete(&lab, "vg0/v2").code, 422);
    apply(&lab, "?force=1", &wish(1, &[8]));
    assert_eq!(json!(volumes(&lab)), json!({"v1": 8, "v2": 8}));
    assert_eq!(delete(&lab, "vg0/v9").code, 422);
    assert_eq!(delete(&lab, "vg0%2Fv2").code, 200);

    // It takes the deleted volume's extents, and more from a second drive.
    apply(&lab, "", &wish(2, &[40]));
    let expected = [[1; 8].as_slice(), &[0; 32]].concat();
    assert_eq!(sample(&mut controller, 1, 40), expected);
    drop(controller);
    let lab = lab.power_cycle();
    assert_eq!(sample(&mut lab.connect(), 1, 40), expected);
}

#[test]
fn a_drive_with_data_joins_only_by_force_and_a_shared_group_never_changes() {
    let drives = vec![blank("A"), blank("B")];
    drives[1].preload(1, 16, &[7; 4096]);
    let lab = boot(drives.clone(), &wish(2, &[4]));
    assert_eq!(writes(&drives[1..]), 0);
    drop(lab);

    let lab = boot(drives.clone(), &wish(1, &[4]));
    refuse(&lab, &wish(2, &[4]), "not blank");
    assert_eq!(writes(&drives[1..]), 0);
    apply(&lab, "?force=1", &wish(2, &[48]));
    drop(lab);

    let before = writes(&drives);
    let shared = |it: String| {
        it.replace(
            "allow_any",
            "shared = true\ncontroller_ids = [1, 99]\nallow_any",
        )
    };
    let lab = boot(
        drives.clone(),
        &shared(wish(2, &[48]).replace(", size = '48MiB'", "")),
    );
    let (code, reply) = client(&lab).put("", &file(&shared(wish(2, &[52]))));
    assert!(
        code == 422 && reply.to_string().contains("shared"),
        "{reply}"
    );
    assert_eq!(writes(&drives), before);
}

#[test]
fn a_group_that_has_lost_its_label_is_not_taken_for_blank() {
    let drives = vec![blank("A")];
    drop(boot(drives.clone(), &wish(1, &[4])));
    drives[0].preload(1, 0, &[0; 4096]);
    let before = writes(&drives);
    let lab = boot(drives.clone(), &wish(1, &[4]));
    assert_eq!(client(&lab).status()["namespaces"][0]["served"], false);
    assert!(before > 0 && writes(&drives) == before);
    drop(lab);
    let lab = boot(drives, &wish(0, &[]));
    refuse(&lab, &wish(1, &[4]), "LVM metadata whose label is gone");
}

#[test]
fn a_drive_never_fails_to_join_or_leaves_the_list_unnoticed() {
    let lab = boot(vec![blank("A"), blank("B")], &wish(2, &[4]));
    let problem = || client(&lab).get("/api/v1/volumes").json()["groups"][0]["problem"].clone();
    assert_eq!(problem(), Value::Null);
    refuse(&lab, &wish(3, &[4]), r#"drive "C" cannot join"#);
    refuse(&lab, &wish(1, &[4]), "no longer be listed");
    apply(&lab, "?force=1", &wish(1, &[4]));
    assert!(problem().to_string().contains("missing"));
    apply(&lab, "", &wish(2, &[4]));
    for (name, rule) in [("-v", "starts with \"-\""), ("a_tdata", "has \"_tdata\"")] {
        refuse(&lab, &wish(2, &[4, 4]).replace("v2", name), rule);
    }
}

#[test]
fn a_drive_that_is_plugged_in_serves_what_the_file_puts_on_it() {
    let drives = vec![blank("A")];
    drop(boot(drives.clone(), &wish(1, &[4])));
    let lab = boot(drives, &wish(2, &[4]));
    lab.control().add_drive(blank("B").attach(2));
    settle(&lab);
    let listing = client(&lab).get("/api/v1/volumes").json();
    assert_eq!(listing["groups"][0]["bytes"], 56 * MIB);
    apply(&lab, "", &wish(2, &[48]));
    let mut controller = lab.connect();
    mark(&mut controller, 1, 48);
    assert_eq!(sample(&mut controller, 1, 48), [1; 48]);
}

/// Each cut keeps a random part of what the drives have cached.
#[test]
fn a_power_cut_at_any_write_leaves_the_old_volumes_or_the_new() {
    for cut in 0.. {
        let mut rng = Rng::with_seed(cut as u64);
        let drives = Vec::from(SERIALS.map(blank));
        let lab = boot(drives.clone(), &wish(1, &[8]));
        mark(&mut lab.connect(), 1, 8);
        // What an earlier tenant left in the free extents.
        (9..29).for_each(|it| drives[0].preload(1, it * 256, &[9; 4096]));
        let (before, new) = (writes(&drives), file(&wish(2, &[12, 4])));
        let client = client(&lab);
        let stream = client.connect(PORT).unwrap();
        stream.send((put_head("", new.len()) + &new).as_bytes());
        let mut has_ended = false;
        while writes(&drives) < before + cut && !has_ended {
            lab.turns(1);
            has_ended = lab.control().config().namespaces().count() == 2;
        }
        drives.iter().for_each(|it| it.cut_power(|| rng.bool()));
        drop(stream);
        drop(client);
        drop(lab);

        // This file asks for nothing, so the volumes are as the cut left them.
        let lab = boot(drives.clone(), &wish(2, &[8]));
        let found = json!(volumes(&lab));
        assert!(
            found == json!({"v1": 12, "v2": 4}) || !has_ended && found == json!({"v1": 8}),
            "cut {cut}: {found}"
        );
        drop(lab);

        // That boot has completed the change, so the second drive alone knows all of it.
        let lab = boot(drives[1..].into(), &wish(2, &[8]));
        assert_eq!(json!(volumes(&lab)), found, "cut {cut}");
        drop(lab);

        let lab = boot(drives.clone(), &wish(2, &[8]));
        apply(&lab, "", &wish(2, &[12, 4]));
        let mut controller = lab.connect();
        assert_eq!(
            sample(&mut controller, 1, 12),
            [[1; 8].as_slice(), &[0; 4]].concat(),
            "cut {cut}"
        );
        assert_eq!(sample(&mut controller, 2, 4), [0; 4], "cut {cut}");
        // This fits only if the second drive has joined.
        apply(&lab, "", &wish(2, &[12, 40]));
        if has_ended {
            assert!(cut > 20);
            break;
        }
    }
}
