//! A fence on a drive lasts: through restarts, power cuts, changes and faults of the store.

use drivers::DriveError;
use kernel::RefusalKind;
use kernel::config::Config;
use kernel::store::{AREA_SIZE, STORE_SIZE};

use super::*;

const INTERNAL_ERROR: u16 = 0x006 | DO_NOT_RETRY;
const NOT_CHANGEABLE: u16 = 0x10e | DO_NOT_RETRY;
const NOT_READY: u16 = 0x082;

const DISK: On = On(FULL);
const ON_DISK: &str = r#"{ id = 3, drive = "FULL", drive_namespace = 1 },"#;
const ANA_GROUP: &str = "ana_group = [{ id = 1 }]\n";

/// Host 1 takes a Write Exclusive reservation, and never asks for persistence.
fn fence(lab: &Lab) {
    let [mut holder] = hosts(lab);
    holder.io[0].ok(DISK.register(1));
    holder.io[0].ok(DISK.acquire(1, WRITE_EXCLUSIVE));
}

fn fenced_lab() -> Lab {
    let lab = Lab::standard();
    fence(&lab);
    lab
}

#[track_caller]
fn is_fenced(lab: &Lab) -> bool {
    let mut other = lab.connect_with(options(lab, 2));
    match other.io[0].status(FULL.write(0, &FULL.pattern(1, 1))) {
        SUCCESS => false,
        CONFLICT => true,
        status => panic!("{status:#x}"),
    }
}

/// Cuts the power, and boots with a changed machine or file.
fn restart(mut lab: Lab, change: impl FnOnce(&mut Setup)) -> Lab {
    change(&mut lab.setup);
    lab.power_cycle()
}

/// Why the change needs force, if it does. It is made in either case.
fn change(lab: &Lab, text: &str) -> Option<String> {
    let file = format!("network.address = {:?}\n{text}", lab.setup.address);
    let config = Config::parse(file.as_bytes()).unwrap();
    let refusal = lab.control().check_change(&config, false).err();
    assert!((refusal.as_ref()).is_none_or(|it| it.kind == RefusalKind::NeedsForce));
    (lab.control().begin_change(config, refusal.is_some())).unwrap();
    lab.until(|| lab.control().change_outcome().is_some_and(|it| it.is_ok()));
    refusal.map(|it| it.to_string())
}

fn wipe_reservations(lab: &Lab, byte: u8) {
    for block in AREA_SIZE / 4096..STORE_SIZE / 4096 {
        lab.store().preload(1, block as u64, &[byte; 4096]);
    }
}

#[test]
fn a_fenced_host_stays_fenced_after_a_power_cut() {
    let lab = fenced_lab();
    assert!(console().contains("is reserved (Write Exclusive) by host"));
    let [mut holder, mut other] = hosts(&lab);
    other.io[0].ok(DISK.register(2));
    holder.io[0].ok(IT.register(1));
    holder.io[0].ok(IT.acquire(1, EXCLUSIVE));
    let before = holder.io[0].data(DISK.report(4096));
    drop((holder, other));
    assert!(lab.full_drive().history().is_empty());

    let lab = lab.power_cycle();
    assert!(console().contains("restored reservations: drive/1/FULL is reserved"));
    let [mut holder, mut other] = hosts(&lab);
    assert_access(&mut other, FULL, true, false);
    assert_access(&mut holder, FULL, true, true);
    let after = holder.io[0].data(DISK.report(4096));
    // The controllers have other ids now.
    let lasting = |it: &[u8]| [&it[..64], &it[66..128], &it[130..]].concat();
    assert_eq!(lasting(&after), lasting(&before));
    assert_eq!(IT.state(&mut other), (0, vec![]));

    holder.io[0].ok(DISK.clear(1));
    drop((holder, other));
    assert!(!is_fenced(&lab.power_cycle()));
}

#[test]
fn identify_the_report_and_the_feature_say_what_persists() {
    const CLEAR_PTPL: u32 = 2 << 30;
    const SET_PTPL: u32 = 3 << 30;
    let lab = Lab::standard();
    let [mut host] = hosts(&lab);
    for (it, persists) in [(FULL, 1), (RAM, 0)] {
        for control in [0, SET_PTPL, CLEAR_PTPL] {
            host.io[0].ok(On(it).register(1).dword::<10>(control));
            assert_eq!(host.io[0].data(On(it).report(64))[9], persists);
        }
        let identity = host.admin.data(Request::identify(0, it.id));
        assert_eq!(identity[31], 0xfe | persists);
        let get = Request::get_feature(0x83).namespace(it.id);
        assert_eq!(host.admin.result(get), u64::from(persists));
        let set = |value: u8| Request::set_feature(0x83, value.into()).namespace(it.id);
        host.admin.ok(set(persists));
        assert_eq!(host.admin.status(set(1 - persists)), NOT_CHANGEABLE);
    }
    drop(host);
    let lab = lab.power_cycle();
    assert_eq!(DISK.state(&mut hosts::<1>(&lab)[0]), (0, vec![(1, false)]));
}

#[test]
fn a_command_that_has_completed_outlasts_a_power_cut_in_any_turn() {
    let mut unanswered = [0; 2];
    for requests in 0.. {
        let lab = fenced_lab();
        let [holder, mut heir] = hosts(&lab);
        heir.io[0].ok(DISK.register(2));
        let before = lab.store().history().len();
        heir.io[0].submit(DISK.preempt(2, EXCLUSIVE, 1)).unwrap();
        let mut reply = None;
        lab.until(|| {
            reply = heir.io[0].poll().unwrap();
            reply.is_some() || lab.store().history().len() >= before + requests
        });
        lab.store().stall();
        drop((holder, heir));
        let store = lab.store().clone();
        let lab = restart(lab, |_| store.resume());
        let state = DISK.state(&mut hosts::<1>(&lab)[0]);
        let is_new = state == (EXCLUSIVE, vec![(2, true)]);
        assert!(is_new || state == (WRITE_EXCLUSIVE, vec![(1, true), (2, false)]));
        if reply.is_some() {
            assert!(is_new);
            break;
        }
        unanswered[usize::from(is_new)] += 1;
    }
    assert!(unanswered.iter().all(|&count| count > 0), "{unanswered:?}");
}

#[test]
fn a_change_is_neither_answered_nor_enforced_before_it_is_durable() {
    let lab = fenced_lab();
    let [mut holder] = hosts(&lab);
    lab.store().stall();
    let release = (holder.io[0].submit(DISK.release(1, WRITE_EXCLUSIVE))).unwrap();
    lab.turns(1000);
    assert!(holder.io[0].poll().unwrap().is_none() && is_fenced(&lab));
    holder.io[1].ok(FULL.read(0, 1));
    holder.io[1].ok(IT.register(1));
    lab.store().resume();
    holder.io[0].wait(release).unwrap().ok().unwrap();
    assert!(!lab.store().is_dirty() && !is_fenced(&lab));
}

#[test]
fn what_a_host_is_told_of_a_failing_save_holds_now_and_after_a_restart() {
    let mut statuses = Vec::new();
    // A stall holds the request after the one that the store has.
    let faults = (0..5)
        .map(|it| (it, false))
        .chain((0..4).map(|it| (it, true)));
    for (requests, hangs) in faults {
        let lab = fenced_lab();
        let ([mut holder], store) = (hosts(&lab), lab.store());
        let before = store.history().len();
        let release = (holder.io[0].submit(DISK.release(1, WRITE_EXCLUSIVE))).unwrap();
        lab.until(|| store.history().len() >= before + requests);
        if hangs {
            store.stall();
            lab.pass(seconds(16));
        } else {
            store.fail(Some(DriveError::Failed));
        }
        let status = status_of(&holder.io[0].wait(release).unwrap());
        assert_eq!(is_fenced(&lab), status != SUCCESS);
        assert!(console().contains("the store failed a write"));
        store.fail(None);
        store.resume();
        lab.pass(seconds(2));
        drop(holder);
        assert_eq!(is_fenced(&lab.power_cycle()), status != SUCCESS);
        statuses.push(status);
    }
    statuses.dedup();
    assert_eq!(statuses, [INTERNAL_ERROR, SUCCESS].repeat(2));
}

#[test]
fn changes_that_keep_the_drive_keep_its_fence_without_force() {
    let with = |keys: &str| STANDARD.replace("= 1 },", &format!("= 1, {keys} }},"));
    let on_disk = |keys| STANDARD.replace(ON_DISK, &ON_DISK.replace(" }", keys));
    for text in [
        format!("{STANDARD}[[subsystem]]\nnqn = 'other'\nallow_any_host = true"),
        with("max_iops = 500"),
        with("write_back = true"),
        with("ana_group = 2"),
        STANDARD.replace("SERIAL-1", "other"),
        STANDARD.replace(", drive_namespace = 1", ""),
        on_disk(", uuid = '11111111-1111-1111-1111-111111111111' }"),
        on_disk(", nguid = '11111111-1111-1111-1111-111111111111' }"),
        format!("{STANDARD}shared = false\n{ANA_GROUP}"),
    ] {
        let lab = fenced_lab();
        assert_eq!(change(&lab, &text), None);
        assert!(is_fenced(&lab), "{text}");
        assert!(is_fenced(&restart(lab, |it| it.config = text)));
    }
}

#[test]
fn a_fence_follows_its_drive_and_stays_off_the_ids_next_one() {
    let lab = fenced_lab();
    let swapped = (STANDARD.replace("id = 3,", "id = 0,"))
        .replace("id = 4,", "id = 3,")
        .replace("id = 0,", "id = 4,");
    assert!(!change(&lab, &swapped).unwrap().contains("reservation"));
    let assert_moved = |lab: &Lab| {
        assert!(!is_fenced(lab));
        assert_access(&mut hosts::<2>(lab)[1], FULL_CACHED, true, false);
    };
    assert_moved(&lab);
    assert_moved(&restart(lab, |it| it.config = swapped));
}

#[test]
fn a_change_that_drops_a_reservation_needs_force_and_says_so() {
    for text in [
        format!("{STANDARD}{ANA_GROUP}"),
        format!("{STANDARD}shared = true"),
        STANDARD.replace(ON_DISK, ""),
        STANDARD.replace(ON_DISK, "{ id = 3, ram = '1MiB' },"),
    ] {
        let lab = fenced_lab();
        let why = change(&lab, &text).unwrap();
        assert!(why.contains("drive/1/FULL is reserved") && why.contains("--force"));
        change(&lab, STANDARD);
        assert!(!is_fenced(&lab));
        assert!(!is_fenced(&lab.power_cycle()));

        // A restart undoes a change that is not saved, and so needs the fence again.
        let lab = fenced_lab();
        change(&lab, &text);
        hosts::<1>(&lab)[0].io[0].status(On(BASIC).register(1));
        assert!(is_fenced(&lab.power_cycle()));
    }
    let (lab, shared) = (Lab::standard(), format!("{STANDARD}{ANA_GROUP}"));
    assert_eq!(
        (change(&lab, &shared), change(&lab, STANDARD)),
        (None, None)
    );
    registrants::<1>(&lab);
    assert!(change(&lab, &shared).unwrap().contains("1 registrant"));
}

#[test]
fn a_fence_outlasts_boots_that_do_not_serve_its_drive() {
    let absences: [fn(&mut Setup); 2] = [
        |setup| drop(setup.drives.remove(0)),
        |setup| setup.config = STANDARD.replace(ON_DISK, ""),
    ];
    for absence in absences {
        let lab = fenced_lab();
        let setup = lab.setup.clone();
        let lab = restart(lab, absence);
        hosts::<1>(&lab)[0].io[0].ok(On(BASIC).register(1));
        assert!(is_fenced(&restart(lab, |it| *it = setup)));
    }
    let lab = restart(fenced_lab(), |it| it.config += ANA_GROUP);
    assert!(is_fenced(&lab) && console().contains("no host can change it"));
}

#[test]
fn a_damaged_store_closes_every_drive_until_its_reservations_are_given_up() {
    for byte in [0, 0x5a] {
        let lab = fenced_lab();
        wipe_reservations(&lab, byte);
        let lab = lab.power_cycle().power_cycle();
        assert!(console().contains("NO HOST CAN USE A DRIVE"));
        let [mut host] = hosts(&lab);
        assert_access(&mut host, FULL, false, false);
        assert_access(&mut host, BASIC, false, false);
        assert_access(&mut host, RAM, true, true);
        for request in [DISK.register(1), DISK.report(64)] {
            assert_eq!(host.io[0].status(request), INTERNAL_ERROR);
        }
        assert!(change(&lab, STANDARD).unwrap().contains("given up"));
        assert_access(&mut host, FULL, true, true);
        drop(host);
        assert!(!is_fenced(&lab.power_cycle()));
    }
}

#[test]
fn with_nowhere_to_save_a_drive_offers_no_reservations_and_says_why() {
    let lab = restart(Lab::standard(), |it| it.store = None);
    assert!(console().contains("drives offer no reservations"));
    let [mut host] = hosts(&lab);
    assert_eq!(host.admin.data(Request::identify(0, FULL.id))[31], 0);
    for request in [DISK.register(1), DISK.report(64)] {
        assert_eq!(host.io[0].status(request), INVALID_OPCODE);
    }
    assert!(console().contains("[state] drive"));
    assert_access(&mut host, FULL, true, true);
    host.io[0].ok(IT.register(1));
}

#[test]
fn a_state_drive_is_taken_if_it_is_blank_and_is_never_exported() {
    let mut setup = Setup::new(&format!("state.drive = 'SPARE'\n{STANDARD}"));
    let mut spare = SimulatedDrive::basic();
    spare.serial = "SPARE";
    setup.drives.push(spare);
    setup.store = None;
    let lab = setup.start();
    fence(&lab);
    let lab = lab.power_cycle();
    assert!(is_fenced(&lab));
    let exporting = STANDARD.replace(ON_DISK, "{ id = 3, drive = 'SPARE' },");
    let config = Config::parse(exporting.as_bytes()).unwrap();
    let refusal = lab.control().check_change(&config, true).unwrap_err();
    assert_eq!(refusal.kind, RefusalKind::Impossible);
}

#[test]
fn a_host_that_keeps_changing_its_key_holds_up_no_other() {
    let lab = Lab::standard();
    let mut options = options(&lab, 1);
    // Each queue passes one such command on at a time.
    (options.io_queues, options.io_entries) = (10, 4);
    let mut busy = Vec::from_iter((0..7).map(|_| lab.connect_with(options.clone())));
    let [_, mut other] = hosts(&lab);
    lab.store().stall();
    let queues = busy.iter_mut().flat_map(|it| &mut it.io);
    let sent = Vec::from_iter(queues.zip(0..).map(|(queue, key)| {
        let id = queue.submit(On(BASIC).replace(0, key).dword::<10>(IGNORE_KEY));
        lab.turns(20);
        (queue, id.unwrap())
    }));
    let register = other.io[0].submit(DISK.register(2)).unwrap();
    lab.turns(1000);
    let before = lab.store().history().len();
    lab.store().resume();
    other.io[0].wait(register).unwrap().ok().unwrap();
    // The save under way and the next, of at most seven requests each, and the start of a third.
    assert!(lab.store().history().len() - before <= 21);
    let statuses = sent
        .into_iter()
        .map(|(queue, id)| status_of(&queue.wait(id).unwrap()));
    let statuses: Vec<_> = statuses.collect();
    assert_eq!(
        statuses,
        [[SUCCESS; 64].as_slice(), &[NOT_READY; 6]].concat()
    );
    assert_eq!(On(BASIC).state(&mut other), (0, vec![(63, false)]));
}

#[test]
fn neither_a_host_nor_a_namespace_takes_the_room_of_others() {
    let lab = Lab::standard();
    let register = |it: On, name: u8, id: u8| {
        let mut options = options(&lab, id);
        (options.host, options.io_queues, options.io_entries) = (format!("{name:0223}"), 1, 2);
        lab.connect_with(options).io[0].status(it.register(id.into())) == SUCCESS
    };
    let of_one_host = (1..=40).take_while(|&id| register(DISK, 0, id)).count();
    let of_others = (1..=128).take_while(|&it| register(DISK, it, it)).count();
    assert_eq!((of_one_host, of_others), (25, 78));
    assert!(register(On(BASIC), 0, 1));
    let lab = lab.power_cycle();
    let report = hosts::<1>(&lab)[0].io[0].data(DISK.report(64));
    assert_eq!(report.number(5, 2), 25 + 78);
}

#[test]
fn a_drive_that_leaves_during_a_save_fails_the_command() {
    let lab = Lab::standard();
    let [mut host] = hosts(&lab);
    lab.store().stall();
    let ids = [(); 8].map(|()| host.io[0].submit(DISK.register(1)).unwrap());
    lab.turns(100);
    change(&lab, &STANDARD.replace(ON_DISK, ""));
    lab.store().resume();
    for id in ids {
        assert_eq!(status_of(&host.io[0].wait(id).unwrap()), INVALID_NAMESPACE);
    }
    lab.turns(100);
    drop(host);
    let lab = lab.power_cycle();
    assert_eq!(DISK.state(&mut hosts::<1>(&lab)[0]), (0, vec![]));
}
