//! The reservations in the store, on a boot disk and on a state drive.

use super::super::format::{MARK_OFFSET, RESERVATIONS};
use super::*;

const ON_STATE_DRIVE: &str = "management.token = 't'\nstate.drive = 'state'
    subsystem = [{ nqn = 'first', allow_any_host = true }]";

/// The saved form, spelled out as the manual gives it: each drive is held by its one registrant.
fn state(number: u8, drives: usize) -> Vec<u8> {
    let entry = |drive| {
        let name = format!("drive/1/{drive:04}");
        let head = [&[12], name.as_bytes(), &[number, 0, 0, 0], &[1, 0, 1]];
        [&head[..], &[&[number; 8], &[7; 16], b"\x03db1"]]
            .concat()
            .concat()
    };
    (0..drives).flat_map(entry).collect()
}

fn machine() -> Function {
    Fabric::new().add_function([2; 6], 1 << 20)
}

impl Stick {
    /// Boots from this stick, with a loader that reads only the configuration area.
    fn open_among(&self, file: &str, drives: &mut [Drive<Self>]) -> (Config, Store<Self>) {
        let disk = self.as_read();
        let mut boot = Boot::choose(file.as_bytes(), Some(&disk[START..][..AREA_SIZE])).unwrap();
        let store = boot.open_store(&machine(), drives);
        (boot.config, store)
    }

    fn open(&self) -> (Config, Store<Self>) {
        self.open_among(FILE, &mut [self.drive("boot")])
    }

    fn blank(block_shift: u8) -> Self {
        let stick = Self::new(0, block_shift);
        let mut platter = stick.platter.lock().unwrap();
        platter.durable.fill(0);
        platter.writable = 0..STORE_SIZE;
        drop(platter);
        stick
    }

    fn overwrite(&self, offset: usize, bytes: &[u8]) {
        self.platter.lock().unwrap().durable[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn boot_by_network(drives: &mut [Drive<Stick>]) -> (Config, Store<Stick>) {
    let mut boot = Boot::choose(ON_STATE_DRIVE.as_bytes(), None).unwrap();
    let store = boot.open_store(&machine(), drives);
    (boot.config, store)
}

fn found(store: &Store<Stick>) -> Option<Vec<u8>> {
    store.found.saved.as_ref().map(|it| it.to_bytes())
}

fn keep(store: &mut Store<Stick>, state: &[u8], steps: usize) -> Option<Written> {
    let reservations = store.reservations.as_mut().unwrap();
    reservations.begin_saving(state.into(), Duration::ZERO);
    (0..steps).find_map(|_| reservations.poll(Duration::ZERO))
}

#[test]
fn a_power_cut_at_every_request_leaves_the_old_reservations_or_the_new() {
    let (mut old_ones, mut new_ones) = (0, 0);
    for seed in 0..6 {
        let rng = &mut Rng::with_seed(seed);
        let stick = Stick::new(1, if seed % 2 == 0 { 9 } else { 12 });
        let (mut old, mut config) = (Vec::new(), stick.open().0);
        for number in 0..3 {
            let new = state(
                number,
                rng.usize(..100) * usize::from(number == 0 || rng.bool()),
            );
            let next_config = version(number.into(), 1);
            let before = stick.platter.lock().unwrap().clone();
            for steps in 0.. {
                *stick.platter.lock().unwrap() = before.clone();
                let mut store = stick.open().1;
                // The configuration's save comes second, and goes on while either is polled.
                keep(&mut store, &new, 0);
                let saved = save(&mut store.saving, &next_config, steps);
                let reservations = store.reservations.as_mut().unwrap();
                let kept = reservations.poll(Duration::ZERO);
                stick.cut_power(rng);

                let (booted, store) = stick.open();
                let place = format!("seed {seed}, save {number}, step {steps}");
                let is_new = found(&store).expect(&place) == new;
                assert!(
                    is_new || kept.is_none() && found(&store).unwrap() == old,
                    "{place}"
                );
                assert!(
                    booted == next_config || saved.is_none() && booted == config,
                    "{place}"
                );
                if kept.is_none() && old != new {
                    *(if is_new { &mut new_ones } else { &mut old_ones }) += 1;
                }
                if saved.is_some() {
                    assert_eq!((kept, store.found.is_stale), (Some(Written::Fully), false));
                    break;
                }
            }
            (old, config) = (new, next_config);
        }
    }
    assert!(old_ones > 20 && new_ones > 20, "{old_ones} {new_ones}");
}

#[test]
fn a_failed_request_says_whether_the_new_reservations_are_durable() {
    let mut outcomes = Vec::new();
    for count in 0.. {
        let stick = Stick::new(1, 12);
        let mut store = stick.open().1;
        stick.platter.lock().unwrap().fails_after = Some(count);
        let written = keep(&mut store, &state(1, 1), 100).unwrap();
        stick.platter.lock().unwrap().fails_after = None;
        stick.cut_power(&mut Rng::with_seed(count as u64));
        assert!(written == Written::Perhaps || found(&stick.open().1) == Some(state(1, 1)));
        assert_eq!(keep(&mut store, &state(2, 1), 100), Some(Written::Fully));
        let again = stick.open().1;
        assert_eq!(
            (found(&again), again.found.is_stale),
            (Some(state(2, 1)), false)
        );
        outcomes.push(written);
        if written == Written::Fully {
            break;
        }
    }
    assert!(outcomes.contains(&Written::Perhaps) && outcomes.contains(&Written::Once));
}

#[test]
fn damage_brings_no_earlier_reservations_back_and_is_never_taken_for_none() {
    for slot in 0..2 {
        let stick = Stick::new(1, 9);
        let mut store = stick.open().1;
        keep(&mut store, &state(1, 1), 100);
        keep(&mut store, &state(2, 1), 100);
        stick.overwrite(START + RESERVATIONS.offset(slot) + 70, b"?");
        let store = stick.open().1;
        assert_eq!(
            (found(&store), store.found.is_stale),
            (Some(state(2, 1)), true)
        );

        stick.overwrite(START + RESERVATIONS.offset(1 - slot) + 70, b"?");
        assert_eq!(found(&stick.open().1), None);
        stick.overwrite(START + AREA_SIZE, &vec![0; STORE_SIZE - AREA_SIZE]);
        assert_eq!(found(&stick.open().1), None);
    }
}

#[test]
fn a_boot_disk_that_is_out_of_reach_tells_whether_it_has_reservations() {
    let stick = Stick::new(1, 9);
    for (state, expected) in [(state(1, 1), None), (vec![], Some(vec![]))] {
        keep(&mut stick.open().1, &state, 100);
        assert_eq!(found(&stick.open_among(FILE, &mut []).1), expected);
        let mut protected = stick.drive("boot");
        protected.disks[0].geometry.read_only = true;
        let store = stick.open_among(FILE, &mut [protected]).1;
        assert_eq!(found(&store), Some(state));
        assert_eq!(store.reservations.err(), Some(Unsaved::ReadOnly));
    }
    stick.overwrite(START, b"?");
    assert_eq!(found(&stick.open().1), None);
}

#[test]
fn a_boot_disk_of_the_first_release_opens_whole_and_gains_reservations() {
    // The longest text that it could save covers the block of the mark.
    for length in [200, (1 << 20) - 64] {
        let mut text = b"management.token = 't'\npolling.spin = true\n#".to_vec();
        text.resize(length, b'.');
        let length = (length as u64).to_le_bytes();
        let ancestor = Sha256::digest(FILE);
        let checked = [
            &[1, 0, 0, 0],
            &7u64.to_le_bytes()[..],
            &length,
            &ancestor,
            &text,
        ]
        .concat();
        let slot = [
            b"PolluxCS",
            &crc32fast::hash(&checked).to_le_bytes()[..],
            &checked,
        ]
        .concat();
        let stick = Stick::new(1, 9);
        stick.overwrite(START + 4096, &slot);
        stick.overwrite(START + 4096 + (1 << 20), &slot);
        let before = stick.as_read();

        let (config, mut store) = stick.open();
        assert!(config.polling.spin && stick.as_read() == before);
        assert_eq!(found(&store), Some(vec![]));
        assert_eq!(keep(&mut store, &state(1, 3), 100), Some(Written::Fully));
        let (again, store) = stick.open();
        assert_eq!((again, found(&store)), (config, Some(state(1, 3))));
        let untouched = START + MARK_OFFSET.max(4096 + (1 << 20) + slot.len());
        assert!(stick.as_read()[..untouched] == before[..untouched]);
    }
}

#[test]
fn a_blank_state_drive_keeps_the_configuration_and_the_reservations() {
    for block_shift in [9, 12] {
        let stick = Stick::blank(block_shift);
        let mut drives = [stick.drive("state")];
        let mut store = boot_by_network(&mut drives).1;
        assert!(drives[0].queues.is_empty() && store.saving.labelled == ["state"]);
        assert_eq!(save(&mut store.saving, &version(1, 300), 100), Some(Ok(())));
        keep(&mut store, &state(1, 200), 100);
        let (config, store) = boot_by_network(&mut [stick.drive("state")]);
        assert_eq!(
            (config, found(&store)),
            (version(1, 300), Some(state(1, 200)))
        );
    }
}

#[test]
fn a_state_drive_that_holds_anything_else_is_left_alone() {
    for offset in [
        0,
        510,
        1080,
        65_600,
        2 << 20,
        START + STORE_SIZE + BLOCK - 1,
    ] {
        let stick = Stick::blank(9);
        stick.overwrite(offset, b"x");
        let (before, mut drives) = (stick.as_read(), [stick.drive("state")]);
        let (config, store) = boot_by_network(&mut drives);
        assert_eq!((config.subsystems.len(), found(&store)), (1, Some(vec![])));
        assert_eq!(store.reservations.err(), Some(Unsaved::StateForeign));
        assert!(stick.as_read() == before && drives[0].queues.is_empty());
    }
    let mut small = Stick::blank(9).drive("state");
    small.disks[0].geometry.blocks = 2048;
    let store = boot_by_network(&mut [small]).1;
    assert_eq!(store.reservations.err(), Some(Unsaved::StateTooSmall));
}

#[test]
fn without_its_state_drive_an_appliance_brings_back_no_host() {
    let stick = Stick::blank(9);
    let mut store = boot_by_network(&mut [stick.drive("state")]).1;
    keep(&mut store, &state(1, 1), 100);
    let assert_closed = |drives: &mut [Drive<Stick>], why| {
        let (config, store) = boot_by_network(drives);
        assert_eq!((config.subsystems.len(), found(&store)), (0, None));
        assert_eq!(store.reservations.err(), Some(why));
    };
    assert_closed(&mut [], Unsaved::StateMissing);
    let mut twins = [stick.drive("state"), stick.drive("state")];
    assert_closed(&mut twins, Unsaved::StateMissing);
    stick.platter.lock().unwrap().fails_after = Some(0);
    assert_closed(&mut [stick.drive("state")], Unsaved::StateUnreadable);
    stick.overwrite(0, &[0; 512]);
    assert_closed(&mut [stick.drive("state")], Unsaved::StateUnreadable);
}

#[test]
fn a_new_state_drive_inherits_from_the_boot_disk_once() {
    let (disk, stick) = (Stick::new(1, 9), Stick::blank(9));
    let mut store = disk.open().1;
    keep(&mut store, &state(1, 1), 100);
    let moved = Config::parse(ON_STATE_DRIVE.replace("first", "next").as_bytes()).unwrap();
    save(&mut store.saving, &moved, 100);

    let open = || disk.open_among(FILE, &mut [disk.drive("boot"), stick.drive("state")]);
    let (config, mut store) = open();
    assert_eq!((config, found(&store)), (moved, Some(state(1, 1))));
    assert!(store.found.is_stale);
    keep(&mut store, &[], 100);
    save(&mut store.saving, &version(2, 1), 100);
    let (config, store) = open();
    assert_eq!((config, found(&store)), (version(2, 1), Some(vec![])));
}
