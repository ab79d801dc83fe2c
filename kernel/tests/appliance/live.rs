//! Changes of the configuration while hosts are served: what they do to data and to memory.

use kernel::config::Config;
use kernel::{Refusal, RefusalKind};

use crate::harness::*;

const MIB: u64 = 1 << 20;
const NOT_READY: u16 = 0x082;

fn file(namespaces: &str, more: &str) -> String {
    format!(
        "management.token = 'a-token'\n{more}\n\
         [[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\nnamespace = [{namespaces}]"
    )
}

fn start(cores: usize, namespaces: &str) -> Lab {
    let mut setup = Setup::new(&file(namespaces, ""));
    setup.cores = cores;
    setup.start()
}

fn parse(file: &str) -> Config {
    Config::parse(format!("network.address = '192.0.2.10/24'\n{file}").as_bytes()).unwrap()
}

fn begin(lab: &Lab, namespaces: &str, force: bool) -> Result<(), Refusal> {
    (lab.control()).begin_change(parse(&file(namespaces, "")), force)
}

pub fn outcome(lab: &Lab) -> Result<(), Refusal> {
    let mut outcome = None;
    lab.until(|| {
        outcome = lab.control().change_outcome();
        outcome.is_some()
    });
    outcome.unwrap()
}

fn apply(lab: &Lab, namespaces: &str, force: bool) -> Result<(), Refusal> {
    begin(lab, namespaces, force).and_then(|()| outcome(lab))
}

fn ram(size: u64) -> String {
    format!("{{ id = 1, ram = '{}KiB' }}", size / 1024)
}

fn uuid(controller: &mut Controller, id: u32) -> Vec<u8> {
    controller.admin.data(Request::identify(0x03, id))[..64].to_vec()
}

#[test]
fn ram_keeps_its_data_and_identity_as_it_is_resized_and_what_it_gains_is_zero() {
    let mut random = fastrand::Rng::with_seed(7);
    let lab = start(3, &ram(MIB));
    let mut controller = lab.connect_queues(2, 32);
    let identity = uuid(&mut controller, 1);
    let mut expected = vec![0; MIB as usize];
    for round in 0..12 {
        let size = 1024 * random.u64(1..5000);
        apply(&lab, &ram(size), size < expected.len() as u64).unwrap();
        expected.resize(size as usize, 0);
        let queue = &mut controller.io[round % 2];
        for (part, first) in expected.chunks_mut(MIB as usize).zip((0..).step_by(2048)) {
            let blocks = part.len() as u32 / 512;
            assert_same(&queue.data(RAM.read(first, blocks)), part);
            random.fill(part);
            queue.ok(RAM.write(first, part));
        }
        assert_eq!(queue.status(RAM.read(size / 512, 1)), OUT_OF_RANGE);
        assert_eq!(uuid(&mut controller, 1), identity);
    }
}

#[test]
fn a_change_that_could_lose_data_needs_force() {
    let drive = "{ id = 3, drive = 'FULL' }";
    let lab = start(2, &format!("{}, {drive}", ram(4 * MIB)));
    let mut controller = lab.connect();
    controller.io[0].ok(RAM.write(8191, &RAM.pattern(1, 1)));
    let before = lab.control().config().clone();
    for namespaces in [
        drive.to_owned(),
        format!("{}, {drive}", ram(MIB)),
        format!("{{ id = 1, ram = '4MiB', block_size = 4096 }}, {drive}"),
        format!("{{ id = 2, ram = '4MiB' }}, {drive}"),
        format!("{{ id = 1, drive = 'BASIC' }}, {drive}"),
        format!("{}, {{ id = 3, drive = 'BASIC' }}", ram(4 * MIB)),
    ] {
        let refusal = apply(&lab, &namespaces, false).unwrap_err();
        assert_eq!(refusal.kind, RefusalKind::NeedsForce, "{namespaces}");
        assert!(refusal.cure.contains("--force"));
        let forced = parse(&file(&namespaces, ""));
        assert_eq!(lab.control().check_change(&forced, true), Ok(()));
    }
    assert_eq!(*lab.control().config(), before);
    assert_eq!(controller.io[0].data(RAM.read(8191, 1)), RAM.pattern(1, 1));
}

#[test]
fn a_change_that_cannot_be_made_whole_changes_nothing() {
    let lab = start(2, &ram(MIB));
    let mut controller = lab.connect();
    let before = (lab.control().config().clone(), lab.holdings());
    let sound = format!("{}, {{ id = 3, drive = 'FULL' }}", ram(8 * MIB));
    for (bad, cause) in [
        ("{ id = 4, drive = 'ABSENT' }", "is missing"),
        (
            "{ id = 4, drive = 'FULL', drive_namespace = 77 }",
            "has no such namespace",
        ),
        ("{ id = 4, ram = '1GiB' }", "too small"),
    ] {
        let refusal = apply(&lab, &format!("{sound}, {bad}"), true).unwrap_err();
        assert_eq!(refusal.kind, RefusalKind::Impossible);
        assert!(refusal.cause.contains(cause), "{refusal}");
    }
    let other_card = parse(&file(&sound, "network.mac = '52:54:00:00:00:77'"));
    assert!(lab.control().begin_change(other_card, true).is_err());

    let hoard = erdma::Memory::allocate_runs(&lab.adapter, 200 << 20).unwrap();
    let refusal = apply(
        &lab,
        &format!("{sound}, {{ id = 4, ram = '100MiB' }}"),
        true,
    );
    assert!(refusal.unwrap_err().cause.contains("too little memory"));
    drop(hoard);

    assert_eq!((lab.control().config().clone(), lab.holdings()), before);
    assert_eq!(controller.io[0].status(RAM.read(2048, 1)), OUT_OF_RANGE);
    assert_eq!(controller.io[0].status(FULL.read(0, 1)), INVALID_NAMESPACE);
}

#[test]
fn a_namespace_that_comes_back_is_empty_and_has_a_new_identity() {
    let lab = start(1, "");
    let before = lab.holdings();
    let mut controller = lab.connect();
    let mut identities = std::collections::BTreeSet::new();
    for round in 0..4 {
        apply(&lab, &ram(5 * MIB), false).unwrap();
        assert!(identities.insert(uuid(&mut controller, 1)));
        assert!(controller.io[0].data(RAM.read(0, 256)).is_zero());
        controller.io[0].ok(RAM.write(0, &RAM.pattern(round, 256)));
        apply(&lab, "", true).unwrap();
        assert_eq!(controller.io[0].status(RAM.read(0, 1)), INVALID_NAMESPACE);
    }
    drop(controller);
    lab.assert_returns_to(before);
}

#[test]
fn a_drive_is_drained_and_flushed_before_its_removal_is_reported() {
    let cached = "{ id = 4, drive = 'FULL', drive_namespace = 2, write_back = true }";
    let lab = start(3, &format!("{}, {cached}", ram(MIB)));
    let mut controller = lab.connect_queues(2, 32);
    controller.io[0].ok(FULL_CACHED.write(0, &FULL_CACHED.pattern(1, 1)));
    assert!(lab.full_drive().is_dirty());
    lab.full_drive().stall();
    (controller.io[1].submit(FULL_CACHED.write(1, &FULL_CACHED.pattern(2, 1)))).unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);

    begin(&lab, &ram(MIB), true).unwrap();
    lab.pass(seconds(1));
    assert_eq!(lab.control().change_outcome(), None);
    assert_eq!(begin(&lab, "", true).unwrap_err().kind, RefusalKind::Busy);
    controller.io[1].ok(RAM.read(0, 1));
    controller.admin.ok(keep_alive());

    lab.full_drive().resume();
    outcome(&lab).unwrap();
    assert_eq!(lab.full_drive().outstanding(), 0);
    assert!(!lab.full_drive().is_dirty());
}

/// The model would report a read of a page that has been freed.
#[test]
fn a_shutdown_flushes_a_cache_that_a_change_is_still_turning_off() {
    let lab = start(3, "{ id = 3, drive = 'FULL', write_back = true }");
    let (mut leaving, mut other) = (lab.connect(), lab.connect());
    leaving.io[0].ok(FULL.write(0, &[1; 4096]));
    lab.full_drive().stall();
    other.io[0].submit(FULL.read(9, 1)).unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);
    lab.full_drive().let_new_requests_pass();
    begin(&lab, "{ id = 3, drive = 'FULL' }", false).unwrap();
    lab.turns(50);
    assert!(lab.full_drive().is_dirty());
    leaving.shut_down().unwrap();
    assert!(!lab.full_drive().is_dirty());
}

#[test]
fn commands_in_flight_meet_changes_with_their_own_data_or_an_error() {
    const STEADY: Namespace = Namespace::new(7, 512, MIB);
    for cores in [1, 3] {
        let mut random = fastrand::Rng::with_seed(cores as u64);
        let with = |others: &str| format!("{{ id = 7, ram = '1MiB' }}, {others}");
        let lab = start(cores, &with(&ram(4 * MIB)));
        let before = lab.holdings();
        let mut controller = lab.connect_queues(2, 64);
        controller.io[0].ok(STEADY.write(0, &STEADY.pattern(9, 64)));
        let mut refused = 0;
        for _ in 0..30 {
            let others = match random.u8(..4) {
                0 => String::new(),
                1 => "{ id = 1, drive = 'BASIC' }".into(),
                _ => ram(MIB * random.u64(1..=4)),
            };
            let mut sent = Vec::new();
            for (index, queue) in controller.io.iter_mut().enumerate() {
                for _ in 0..6 {
                    let first = random.u64(..7000);
                    let request = match random.u8(..5) {
                        0 => RAM.write(first, &[0; 64 << 10]),
                        1 => RAM.copy(&[(first, 500), (0, 500)], 1000),
                        2 => RAM.deallocate(&[(first, 1000), (0, 1000)]),
                        _ => RAM.read(first, 1024),
                    };
                    sent.push((index, queue.submit(request).unwrap(), false));
                    sent.push((index, queue.submit(STEADY.read(0, 64)).unwrap(), true));
                }
            }
            lab.turns(random.usize(..4));
            apply(&lab, &with(&others), true).unwrap();
            for (index, id, is_steady) in sent {
                let reply = controller.io[index].wait(id).unwrap();
                match status_of(&reply) {
                    SUCCESS if is_steady => assert_same(&reply.data, &STEADY.pattern(9, 64)),
                    SUCCESS => assert!(reply.data.is_zero()),
                    NOT_READY | OUT_OF_RANGE | INVALID_NAMESPACE if !is_steady => refused += 1,
                    status => panic!("status {status:#x}"),
                }
            }
        }
        assert!(refused > 0);
        apply(&lab, &with(&ram(4 * MIB)), true).unwrap();
        drop(controller);
        lab.assert_returns_to(before);
    }
}

#[test]
fn ports_open_and_close() {
    let lab = start(2, &ram(MIB));
    let moved = parse(&file(
        &ram(MIB),
        "port = [{ transport = 'rdma', service = 4421 }]",
    ));
    lab.control().begin_change(moved, false).unwrap();
    outcome(&lab).unwrap();
    assert!(Controller::connect(&lab.host(), lab.options()).is_err());
    let other = std::net::SocketAddrV4::new(*TARGET.ip(), 4421);
    let mut controller = lab.connect_with(ControllerOptions::new(other, SUBSYSTEM));
    controller.io[0].ok(RAM.read(0, 1));
}

#[test]
fn what_only_a_boot_acts_on_is_named() {
    let lab = start(2, &ram(MIB));
    let config = parse(&file(&ram(MIB), "polling.spin = true\npool.max = '32MiB'"));
    assert_eq!(lab.control().awaiting_restart(&config), ["pool", "polling"]);
}

#[test]
fn dropping_the_cards_address_needs_force() {
    let lab = Setup::new(&file(&ram(MIB), "network.mac = '52:54:00:00:00:0a'")).start();
    let refusal = apply(&lab, &ram(MIB), false).unwrap_err();
    assert_eq!(refusal.kind, RefusalKind::NeedsForce);
    apply(&lab, &ram(MIB), true).unwrap();
}

#[test]
fn io_to_the_blocks_that_remain_succeeds_while_ram_shrinks() {
    let with_tcp = |size| file(&ram(size), BOTH_PORTS);
    let lab = Setup::new(&with_tcp(4 * MIB)).start();
    let io = &mut lab
        .connect_with(lab.options_over_tcp(Default::default()))
        .io[0];
    // Their data comes only once the queue is polled.
    let ids = [0, 8000].map(|first| io.submit(RAM.write(first, &RAM.pattern(1, 16))).unwrap());
    lab.turns(50);
    lab.control()
        .begin_change(parse(&with_tcp(2 * MIB)), true)
        .unwrap();
    outcome(&lab).unwrap();
    assert_eq!(
        ids.map(|id| status_of(&io.wait(id).unwrap())),
        [SUCCESS, OUT_OF_RANGE]
    );
    assert_same(&io.data(RAM.read(0, 16)), &RAM.pattern(1, 16));
}

#[test]
fn a_change_that_cannot_flush_is_not_applied() {
    let lab = start(3, "{ id = 3, drive = 'FULL', write_back = true }");
    let (io, before) = (&mut lab.connect().io[0], lab.control().config().clone());
    for namespaces in ["{ id = 3, drive = 'FULL' }", ""] {
        io.ok(FULL.write(0, &[1; 4096]));
        lab.full_drive().fail(Some(drivers::DriveError::Failed));
        let refusal = apply(&lab, namespaces, true).unwrap_err();
        assert!(refusal.cause.contains("failed to flush"), "{refusal}");
        assert_eq!(*lab.control().config(), before);
        lab.full_drive().fail(None);
        io.ok(FULL.flush());
    }
    io.ok(FULL.write(0, &[2; 4096]));
    assert!(lab.full_drive().is_dirty(), "the cache is in use again");
    apply(&lab, "{ id = 3, drive = 'FULL' }", false).unwrap();
    assert!(!lab.full_drive().is_dirty());
}
