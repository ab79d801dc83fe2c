//! ANA states, their log and their notices, and what a shared subsystem does not offer.

use kernel::config::Config;

use crate::harness::*;

/// Without do-not-retry, so that the host tries another path.
const INACCESSIBLE: u16 = 0x302;
const ANA_NOTICES: u32 = 1 << 11;
const ANA_CHANGED: u64 = 0x000c_0302;
const GROUPS_ONLY: u32 = 1 << 8;
const RETAIN_EVENT: u32 = 1 << 15;

/// Starts to change the configuration after the address to `text`.
fn begin(lab: &Lab, text: &str) {
    let text = format!("network.address = {:?}\n{text}", lab.setup.address);
    let config = Config::parse(text.as_bytes()).unwrap();
    lab.control().begin_change(config, true).unwrap();
}

fn has_changed(lab: &Lab) -> bool {
    lab.control().change_outcome().map(Result::unwrap).is_some()
}

pub fn apply(lab: &Lab, text: &str) {
    begin(lab, text);
    lab.until(|| has_changed(lab));
}

/// `RAM` and `FULL` are in group 1, `RAM_4K` in `group`, and groups 1 and 2 have these states.
fn config([first, second]: [&str; 2], group: u32) -> String {
    format!(
        r#"[[subsystem]]
        nqn = "{SUBSYSTEM}"
        allow_any_host = true
        shared = false
        ana_group = [{{ id = 1, state = "{first}" }}, {{ id = 2, state = "{second}" }}]
        namespace = [
            {{ id = 1, ram = "4MiB" }},
            {{ id = 2, ram = "4MiB", block_size = 4096, ana_group = {group} }},
            {{ id = 3, drive = "FULL", drive_namespace = 1 }},
        ]
        "#
    )
}

fn first_group(state: &str) -> String {
    config([state, "non-optimized"], 2)
}

fn log() -> Request {
    Request::log(0x0c, 0, 4096)
}

/// Each group's id, state and namespaces.
fn groups(log: &[u8]) -> Vec<(u64, u8, Vec<u64>)> {
    let mut rest = &log[16..];
    let group = |_| {
        let (group, after) = rest.split_at(32 + 4 * rest.number(4, 4) as usize);
        rest = after;
        let members = group[32..].chunks(4).map(|id| id.number(0, 4));
        (group.number(0, 4), group[16], members.collect())
    };
    let groups = (0..log.number(8, 2)).map(group).collect();
    assert!(rest.is_zero());
    groups
}

fn notice(lab: &Lab, controller: &mut Controller) -> Option<u64> {
    lab.turns(200);
    let reply = controller.admin.poll().unwrap()?;
    Some(reply.ok().unwrap().result())
}

#[test]
fn identify_and_the_log_agree_and_pass_the_checks_of_linux() {
    let lab = Setup::new(&config(["optimized", "inaccessible"], 128)).start();
    let admin = &mut lab.connect().admin;
    let it = admin.data(identify_controller());
    assert_eq!((it[76] & 0b1010, it[343]), (0b1010, 0b111));
    assert_ne!(it.number(92, 4) & u64::from(ANA_NOTICES), 0);
    let (highest_group, most_groups) = (it.number(344, 4), it.number(348, 4));
    let most_namespaces = it.number(540, 4);
    assert!(it[342] > 0 && highest_group >= 128);
    assert!((1..=it.number(516, 4)).contains(&most_namespaces));

    let size = 16 + 32 * most_groups + 4 * most_namespaces;
    let whole = admin.data(Request::log(0x0c, 0, size as usize));
    let expected = [(1, 1, vec![1, 3]), (2, 3, vec![]), (128, 1, vec![2])];
    assert_eq!(groups(&whole), expected);
    assert_eq!(admin.data(Request::log(0x0c, 48, 40)), whole[48..88]);
    let bare = admin.data(log().dword::<10>(GROUPS_ONLY));
    assert_eq!(
        groups(&bare),
        expected.map(|(id, state, _)| (id, state, vec![]))
    );
    for (namespace, group) in [(1, 1), (2, 128), (3, 1)] {
        let it = admin.data(Request::identify(0, namespace));
        assert_eq!(it.number(92, 4), group);
    }
}

#[test]
fn an_inaccessible_group_sends_every_command_to_another_path_and_keeps_its_data() {
    let lab = Setup::new(&first_group("optimized")).start();
    let mut controller = lab.connect_queues(2, 32);
    for it in [RAM, FULL] {
        controller.io[0].ok(it.write(0, &it.pattern(1, 1)));
    }
    apply(&lab, &first_group("inaccessible"));
    let mut latecomer = lab.connect();
    for queue in controller.io.iter_mut().chain(&mut latecomer.io) {
        for it in [RAM, FULL] {
            let block = it.pattern(2, 1);
            let reservations = [
                Request::new(0x0d).send([1; 16]),
                Request::new(0x0e).receive(4),
                Request::new(0x11).send([1; 16]),
                Request::new(0x15).send([1; 8]),
            ];
            let commands = crate::reservations::reading(it)
                .into_iter()
                .chain(crate::reservations::writing(it))
                .chain(it.swap(0, &block, &block))
                .chain(reservations.map(|request| request.namespace(it.id)));
            for reply in queue.together(commands) {
                assert_eq!(status_of(&reply), INACCESSIBLE);
            }
        }
        // A path that is merely not optimized serves.
        queue.ok(RAM_4K.write(0, &RAM_4K.pattern(3, 1)));
    }
    let admin = &mut controller.admin;
    for feature in [0x82, 0x83] {
        for request in [
            Request::get_feature(feature),
            Request::set_feature(feature, 0),
        ] {
            assert_eq!(admin.status(request.clone().namespace(1)), INACCESSIBLE);
            admin.ok(request.namespace(2));
        }
    }
    let it = admin.data(Request::identify(0, RAM.id));
    assert_eq!((it.number(0, 8), it.number(16, 8)), (RAM.blocks, 0));

    apply(&lab, &first_group("non-optimized"));
    for it in [RAM, FULL] {
        assert_same(&controller.io[1].data(it.read(0, 1)), &it.pattern(1, 1));
    }
}

#[test]
fn a_notice_needs_enabling_and_is_masked_until_the_log_is_read() {
    let lab = Setup::new(&first_group("optimized")).start();
    let [mut keen, mut deaf] = [(); 2].map(|()| lab.connect());
    keen.admin
        .ok(Request::set_feature(0x0b, ANA_NOTICES | 1 << 8));
    for controller in [&mut keen, &mut deaf] {
        controller.admin.submit(event_request()).unwrap();
    }
    let before = keen.admin.data(log());
    apply(&lab, &first_group("optimized"));
    assert_eq!(notice(&lab, &mut keen), None);
    assert_eq!(keen.admin.data(log()), before);

    apply(&lab, &first_group("inaccessible"));
    assert_eq!(notice(&lab, &mut keen), Some(ANA_CHANGED));
    keen.admin.submit(event_request()).unwrap();
    let after = keen.admin.data(log().dword::<10>(RETAIN_EVENT));
    assert_eq!(groups(&after), [(1, 3, vec![1, 3]), (2, 2, vec![2])]);
    // The counts of the log and of each group.
    let growth = [0, 24, 64].map(|at| after.number(at, 8) - before.number(at, 8));
    assert_eq!(growth, [1, 1, 0]);

    apply(&lab, &first_group("optimized"));
    assert_eq!(notice(&lab, &mut keen), None);
    keen.admin.ok(log());
    apply(&lab, &config(["optimized", "non-optimized"], 1));
    assert_eq!(notice(&lab, &mut keen), Some(ANA_CHANGED));
    let moved = [(1, 1, vec![1, 2, 3]), (2, 2, vec![])];
    assert_eq!(groups(&keen.admin.data(log())), moved);
    // None of this was a change of the namespaces themselves.
    keen.admin.submit(event_request()).unwrap();
    assert_eq!(notice(&lab, &mut keen), None);
    assert_eq!(notice(&lab, &mut deaf), None);
}

#[test]
fn a_path_has_become_inaccessible_only_once_its_writes_have_landed() {
    let lab = Setup::new(&first_group("optimized")).start();
    let mut controller = lab.connect();
    let (queue, drive) = (&mut controller.io[0], lab.full_drive());
    drive.stall();
    let write = queue.submit(FULL.write(0, &FULL.pattern(1, 1))).unwrap();
    lab.until(|| drive.outstanding() == 1);
    begin(&lab, &first_group("inaccessible"));
    lab.turns(1000);
    assert!(!has_changed(&lab));
    // An answer would let the host write on another path, and be overwritten from this one.
    assert!(queue.poll().unwrap().is_none());
    assert_eq!(queue.status(FULL.read(0, 1)), INACCESSIBLE);
    drive.resume();
    lab.until(|| has_changed(&lab));
    assert_eq!(drive.outstanding(), 0);
    assert!([SUCCESS, INACCESSIBLE].contains(&status_of(&queue.wait(write).unwrap())));
}

#[test]
fn a_shared_subsystem_offers_neither_reservations_nor_fused_commands() {
    let alone = first_group("optimized");
    let lab = Setup::new(&alone).start();
    let mut controller = lab.connect();
    let register = Request::new(0x0d).namespace(RAM.id).send([1; 16]);
    let offers = |controller: &mut Controller| {
        let it = controller.admin.data(identify_controller());
        let effects = controller.admin.data(Request::log(0x05, 0, 4096));
        let block = [0; 512];
        let pair = controller.io[0].together(RAM.swap(0, &block, &block));
        [
            it[520] & 1 << 5 != 0,
            it[522] != 0,
            controller.admin.data(Request::identify(0, RAM.id))[31] != 0,
            effects[1024 + 4 * 0x11] != 0,
            controller.admin.status(Request::log(0x80, 0, 64)) == SUCCESS,
            controller.io[0].status(register.clone()) == SUCCESS,
            pair.iter().any(|half| status_of(half) == SUCCESS),
        ]
    };
    assert_eq!(offers(&mut controller), [true; 7]);
    // With ANA groups, that is the default.
    apply(&lab, &alone.replace("shared = false", ""));
    assert_eq!(offers(&mut controller), [false; 7]);
    assert!(console().contains("its reservations have ended"));
}

#[test]
fn namespaces_that_are_added_and_removed_are_announced_with_their_groups() {
    const NAMESPACES_CHANGED: u64 = 0x0004_0002;
    let ids = |page: Vec<u8>| {
        let ids = page.chunks(4).map(|id| id.number(0, 4));
        Vec::from_iter(ids.take_while(|&id| id != 0))
    };
    let before = first_group("optimized");
    let added = before
        .replace(
            "ana_group = [",
            "ana_group = [{ id = 3, state = 'optimized' }, ",
        )
        .replace(
            "namespace = [",
            "namespace = [{ id = 4, ram = 4096 }, { id = 5, ram = 8192 }, \
             { id = 6, ram = 4096, ana_group = 3 },",
        );
    let removed = added.replace("{ id = 4, ram = 4096 },", "");
    let lab = Setup::new(&before).start();
    let mut host = lab.connect();
    host.admin.ok(Request::set_feature(0x0b, 1 << 8));
    for (text, changed, first) in [
        (added, vec![4, 5, 6], vec![1, 3, 4, 5]),
        (removed, vec![4], vec![1, 3, 5]),
    ] {
        host.admin.submit(event_request()).unwrap();
        apply(&lab, &text);
        assert_eq!(notice(&lab, &mut host), Some(NAMESPACES_CHANGED));
        assert_eq!(ids(host.admin.data(Request::log(0x04, 0, 4096))), changed);
        let active = ids(host.admin.data(Request::identify(0x02, 0)));
        assert_eq!(active.len(), first.len() + 2);
        let expected = [(1, 1, first), (2, 2, vec![2]), (3, 1, vec![6])];
        assert_eq!(groups(&host.admin.data(log())), expected);
        host.io[0].ok(Request::read(6, 0, 1, 512));
    }
}
