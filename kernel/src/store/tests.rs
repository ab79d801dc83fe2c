//! Saves on a drive that tears, drops and fails writes, and boots from what is left.
#![allow(unsafe_code)]

extern crate std;

mod reservations;

use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::time::Duration;
use std::sync::Mutex;

use erdma_model::{Fabric, Function};
use fastrand::Rng;

use super::format::BLOCK;
use super::*;
use dma::Span;
use drivers::{Action, Disk, DriveError, Geometry, QueueFull, Request};

const START: usize = 2 * BLOCK;
const FILE: &str = "management.token = 't'\nsubsystem = [{ nqn = 'first', allow_any_host = true }]";

/// A drive's contents.
#[derive(Clone)]
struct Platter {
    durable: Vec<u8>,
    /// Writes that no flush has covered, with their offsets.
    cached: Vec<(usize, Vec<u8>)>,
    /// The number of requests that succeed before one fails.
    fails_after: Option<usize>,
    writable: core::ops::Range<usize>,
}

#[derive(Clone)]
struct Stick {
    platter: Arc<Mutex<Platter>>,
    block_shift: u8,
    finished: Option<Result<(), DriveError>>,
}

// SAFETY: it is done with the data when `submit` returns.
unsafe impl DriveQueue for Stick {
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        let offset = (request.extent.start << self.block_shift) as usize;
        let mut bytes = vec![0; (request.extent.blocks << self.block_shift) as usize];
        if request.action == Action::Read {
            // SAFETY: this stands in for the drive, which has the pages.
            unsafe { data.write(0, &self.read(offset, bytes.len())) };
        }
        let platter = &mut *self.platter.lock().unwrap();
        let fails = platter.fails_after == Some(0);
        platter.fails_after = platter.fails_after.and_then(|left| left.checked_sub(1));
        match request.action {
            Action::Write => {
                assert!(
                    offset >= platter.writable.start
                        && offset + bytes.len() <= platter.writable.end
                );
                data.read(0, &mut bytes);
                platter.cached.push((offset, bytes));
            }
            Action::Flush if !fails => {
                for (offset, bytes) in platter.cached.drain(..) {
                    platter.durable[offset..][..bytes.len()].copy_from_slice(&bytes);
                }
            }
            _ => {}
        }
        self.finished = Some(if fails {
            Err(DriveError::Failed)
        } else {
            Ok(())
        });
        Ok(())
    }

    fn poll(&mut self, _: Duration, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        self.finished
            .take()
            .into_iter()
            .for_each(|result| finished(0, result));
    }
}

impl Stick {
    fn new(id: u8, block_shift: u8) -> Self {
        let mut durable = vec![0; START];
        durable.extend(label([id; 16], START as u64));
        durable.resize(START + STORE_SIZE + BLOCK, 0);
        let platter = Platter {
            durable,
            cached: Vec::new(),
            fails_after: None,
            writable: START + BLOCK..START + STORE_SIZE,
        };
        Self {
            platter: Arc::new(platter.into()),
            block_shift,
            finished: None,
        }
    }

    fn read(&self, start: usize, length: usize) -> Vec<u8> {
        let platter = self.platter.lock().unwrap();
        let mut all = platter.durable[start..][..length].to_vec();
        for (offset, bytes) in &platter.cached {
            let (from, to) = (
                start.max(*offset),
                (start + length).min(offset + bytes.len()),
            );
            if from < to {
                all[from - start..to - start].copy_from_slice(&bytes[from - offset..to - offset]);
            }
        }
        all
    }

    fn as_read(&self) -> Vec<u8> {
        self.read(0, START + STORE_SIZE + BLOCK)
    }

    /// Each cached sector lands, is lost, or turns to noise.
    fn cut_power(&self, rng: &mut Rng) {
        let platter = &mut *self.platter.lock().unwrap();
        let luck = rng.u8(..);
        for (offset, bytes) in platter.cached.drain(..) {
            let targets = platter.durable[offset..].chunks_mut(512);
            for (target, sector) in targets.zip(bytes.chunks(512)) {
                match (luck < 80 || rng.u8(..) > luck, rng.bool()) {
                    (true, _) => target.copy_from_slice(sector),
                    (false, true) => rng.fill(target),
                    (false, false) => {}
                }
            }
        }
    }

    fn damage(&self, slot: usize) {
        self.platter.lock().unwrap().durable[START + CONFIGURATION.offset(slot) + 100] ^= 1;
    }

    fn drive(&self, serial: &str) -> Drive<Self> {
        let geometry = Geometry {
            blocks: (START + STORE_SIZE + BLOCK) as u64 >> self.block_shift,
            block_shift: self.block_shift,
            max_transfer_blocks: 3,
            max_zero_blocks: 0,
            max_discard_blocks: 0,
            write_cache: true,
            force_unit_access: false,
            read_only: false,
            has_one_segment: false,
            shape: Default::default(),
        };
        Drive {
            serial: serial.into(),
            description: serial.into(),
            disks: vec![Disk { id: 1, geometry }],
            queues: vec![self.clone()],
        }
    }

    /// Boots from this stick, in a machine with `drives`.
    fn boot_among(&self, file: &str, drives: &mut [Drive<Self>]) -> (Config, Saving<Self>) {
        let disk = self.as_read();
        let mut boot = Boot::choose(file.as_bytes(), Some(&disk[START..])).unwrap();
        let machine: Function = Fabric::new().add_function([2; 6], 1 << 20);
        let saving = boot.open_store(&machine, drives).saving;
        (boot.config, saving)
    }

    fn boot(&self, file: &str) -> (Config, Saving<Self>) {
        self.boot_among(file, &mut [self.drive("boot")])
    }
}

fn version(number: usize, hosts: usize) -> Config {
    let hosts: Vec<String> = (0..hosts)
        .map(|host| format!("host-{number}-{host}"))
        .collect();
    let file = format!(
        "management.token = 't'\nsubsystem = [{{ nqn = 'v{number}', allowed_hosts = {hosts:?} }}]"
    );
    Config::parse(file.as_bytes()).unwrap()
}

/// Takes at most `steps` steps of a save.
fn save(saving: &mut Saving<Stick>, config: &Config, steps: usize) -> Option<Result<(), Unsaved>> {
    let medium = saving.medium.as_mut().unwrap();
    medium.begin_saving(config.to_string() + &saving.lineage, Duration::ZERO);
    (0..steps).find_map(|_| medium.poll(Duration::ZERO))
}

fn saved_stick() -> Stick {
    let stick = Stick::new(1, 9);
    assert_eq!(
        save(&mut stick.boot(FILE).1, &version(1, 1), 100),
        Some(Ok(()))
    );
    stick
}

#[test]
fn a_power_cut_at_any_moment_leaves_the_old_configuration_or_the_new() {
    let (mut old_ones, mut new_ones) = (0, 0);
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let stick = Stick::new(1, if rng.bool() { 9 } else { 12 });
        let (first, mut saving) = stick.boot(FILE);
        // The last that was reported as saved, and those begun since.
        let mut possible = vec![first];
        for number in 0..8 {
            let config = version(number, rng.usize(..600));
            stick.platter.lock().unwrap().fails_after = (rng.u8(..4) == 0).then(|| rng.usize(..8));
            let outcome = save(&mut saving, &config, rng.usize(..16));
            stick.platter.lock().unwrap().fails_after = None;
            if outcome == Some(Ok(())) {
                possible.clear();
            }
            possible.push(config);
            if outcome.is_some() && rng.bool() {
                continue;
            }
            // Otherwise it is a restart, which the drive's cache outlasts.
            if rng.u8(..3) != 0 {
                stick.cut_power(rng);
            }
            let booted;
            (booted, saving) = stick.boot(FILE);
            assert!(possible.contains(&booted), "seed {seed}, save {number}");
            if outcome.is_none() {
                let is_new = possible.last() == Some(&booted);
                *(if is_new { &mut new_ones } else { &mut old_ones }) += 1;
            }
        }
    }
    assert!(old_ones > 20 && new_ones > 20, "{old_ones} {new_ones}");
}

#[test]
fn damage_brings_no_earlier_configuration_back() {
    for slot in 0..2 {
        let stick = saved_stick();
        save(&mut stick.boot(FILE).1, &version(2, 1), 100);
        stick.damage(slot);
        assert_eq!(stick.boot(FILE).0, version(2, 1));

        stick.damage(1 - slot);
        let (config, mut saving) = stick.boot(FILE);
        assert!(config.subsystems.is_empty() && config.management.is_some());
        assert_eq!(saving.source, Source::Rescue);
        save(&mut saving, &version(3, 1), 100);
        assert_eq!(stick.boot(FILE).0, version(3, 1));
    }
}

#[test]
fn an_edited_boot_file_gives_its_token_until_the_next_save() {
    let stick = saved_stick();
    let edited = FILE.replace("'t'", "'edited'");
    let (config, mut saving) = stick.boot(&edited);
    assert_eq!(config.subsystems, version(1, 1).subsystems);
    assert_eq!(config.management.unwrap().token.reveal(), "edited");
    save(&mut saving, &version(2, 1), 100);
    assert_eq!(stick.boot(&edited).0, version(2, 1));
}

#[test]
fn only_the_one_boot_medium_is_saved_to_and_no_copy_of_it_is_served() {
    let (stick, other, unused_copy) = (saved_stick(), Stick::new(2, 9), Stick::new(1, 9));
    let obstacle = |drives: &mut [Drive<Stick>]| stick.boot_among(FILE, drives).1.medium.err();
    let mut drives = [other.drive("other"), stick.drive("boot")];
    assert_eq!(obstacle(&mut drives), None);
    assert_eq!(drives.map(|drive| drive.queues.len()), [1, 0]);
    assert_eq!(
        obstacle(&mut [other.drive("other")]),
        Some(Unsaved::NotFound)
    );
    assert_eq!(
        obstacle(&mut [unused_copy.drive("copy")]),
        Some(Unsaved::NotFound)
    );
    assert_eq!(
        obstacle(&mut [stick.drive("boot"), unused_copy.drive("copy")]),
        Some(Unsaved::Several)
    );
    let mut copies = [
        stick.drive("boot"),
        other.drive("other"),
        unused_copy.drive("copy"),
    ];
    assert_eq!(
        stick.boot_among(FILE, &mut copies).1.labelled,
        ["boot", "copy"]
    );
    let mut protected = stick.drive("boot");
    protected.disks[0].geometry.read_only = true;
    assert_eq!(obstacle(&mut [protected]), Some(Unsaved::ReadOnly));

    let exporting = FILE.replace("true", "true, namespace = [{ id = 1, drive = 'boot' }]");
    let mut drives = [other.drive("boot")];
    assert!(other.boot_among(&exporting, &mut drives).1.medium.is_ok());
    assert!(drives[0].queues.is_empty());
    assert_eq!(copies.map(|drive| drive.queues.len()), [0, 1, 0]);
}

#[test]
fn a_rescue_configuration_can_be_read_back() {
    let stick = saved_stick();
    (0..2).for_each(|slot| stick.damage(slot));
    let (config, saving) = stick.boot(&format!("{FILE}\nport = [{{ subsystems = ['first'] }}]"));
    assert_eq!(saving.source, Source::Rescue);
    assert_eq!(Config::parse(config.to_string().as_bytes()), Ok(config));
}

#[test]
fn a_save_that_takes_too_long_is_given_up_and_the_next_works() {
    let stick = saved_stick();
    let mut saving = stick.boot(FILE).1;
    assert_eq!(save(&mut saving, &version(2, 1), 2), None);
    let late = saving
        .medium
        .as_mut()
        .unwrap()
        .poll(Duration::from_secs(30));
    assert_eq!(late, Some(Err(Unsaved::DriveFailed)));
    assert_eq!(save(&mut saving, &version(3, 1), 100), Some(Ok(())));
    assert_eq!(stick.boot(FILE).0, version(3, 1));
}

#[test]
fn the_first_version_of_the_format_stays_readable() {
    let text = b"polling.spin = true";
    let checked = [
        &[1, 0, 0, 0][..],
        &7u64.to_le_bytes(),
        &19u64.to_le_bytes(),
        &Sha256::digest(FILE),
        text,
    ]
    .concat();
    let mut area = [
        &b"PolluxCA\x01\0\0\0\0\0\0\0"[..],
        &[9; 16],
        &4096u64.to_le_bytes(),
    ]
    .concat();
    area.resize(4096, 0);
    area.extend(
        [
            &b"PolluxCS"[..],
            &crc32fast::hash(&checked).to_le_bytes(),
            &checked,
        ]
        .concat(),
    );
    area.resize(4096 + (2 << 20), 0);
    assert!(
        Boot::choose(FILE.as_bytes(), Some(&area))
            .unwrap()
            .config
            .polling
            .spin
    );
}

#[test]
fn an_area_that_the_loader_could_not_read_brings_no_subsystem_back() {
    for unreadable in [FILE.as_bytes(), &vec![0; AREA_SIZE]] {
        let boot = Boot::choose(FILE.as_bytes(), Some(unreadable)).unwrap();
        assert_eq!(
            (boot.source, boot.config.subsystems.len()),
            (Source::Rescue, 0)
        );
    }
    let without_area = Boot::choose(FILE.as_bytes(), None).unwrap();
    assert_eq!(without_area.config.subsystems.len(), 1);
}
