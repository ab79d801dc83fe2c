//! Namespaces on GPT partitions and LVM2 volumes.

use std::ops::Range;

use drivers::{Action, DriveError};
use fastrand::Rng;
use kernel::config::Config;
use kernel::{Refusal, RefusalKind};
use labels::testing::{AREA, Image, LINUX_DATA, group, volume};
use uuid::Uuid;

use crate::harness::*;

const MIB: u64 = 1 << 20;
const WRITE_FAULT: u16 = 0x280 | DO_NOT_RETRY;
const CONFLICT: u16 = 0x083 | DO_NOT_RETRY;
const UUIDS: [&str; 2] = [
    "0a1b2c3d-0000-4000-8000-000000000001",
    "0a1b2c3d-0000-4000-8000-000000000002",
];
const GROUP: &str = "volume_group = [{ name = 'vg0', drives = ['PV0', 'PV1'] }]";

/// The first blocks of each of the two partitions, and the end of the second.
const BOUNDS: [u64; 3] = [2048, 4096, 8192];
const FIRST: Namespace = Namespace::new(1, 512, MIB);
const SECOND: Namespace = Namespace::new(2, 512, 2 * MIB);
const MIXED: Namespace = Namespace::new(3, 512, 4 * MIB);
const LINEAR: Namespace = Namespace::new(4, 512, MIB);
const ALL: &str = "{ id = 1, drive = 'GPT', partition = 1 },
    { id = 2, drive = 'GPT', partition = '0a1b2c3d-0000-4000-8000-000000000002' },
    { id = 3, volume = 'vg0/mixed' }, { id = 4, volume = 'vg0/linear' }";

fn load(drive: &SimulatedDrive, image: &Image) {
    (image.written.iter()).for_each(|(&block, bytes)| drive.preload(1, block, bytes));
}

fn table(bounds: [u64; 3]) -> Image {
    let mut image = Image::new(0, DISK_BYTES, 9);
    let entry = |it: usize| {
        (
            LINUX_DATA,
            UUIDS[it].parse().unwrap(),
            bounds[it]..bounds[it + 1],
        )
    };
    image.write_gpt(&[entry(0), entry(1)]);
    image
}

/// `GPT` has two partitions, and `PV0` and `PV1` a group. `mixed` has a linear segment on each of
/// those, and between them one that is striped over both.
pub fn drives(has_every_command: bool) -> Vec<SimulatedDrive> {
    let text = group(
        1,
        2,
        &[
            volume(
                "mixed",
                &[(1, &[(1, 5)]), (1, &[(0, 1), (1, 0)]), (1, &[(0, 3)])],
            ),
            volume("linear", &[(1, &[(0, 2)])]),
            volume("thin", &[(1, &[(0, 9)])]).replace("striped", "thin"),
        ],
    );
    let mut images = vec![table(BOUNDS)];
    for number in [0, 1] {
        let image = images.push_mut(Image::new(number, DISK_BYTES, 9));
        image.write_physical_volume(0, text.as_bytes(), 512);
    }
    let drive = |(serial, image): (&'static str, Image)| {
        let mut drive = SimulatedDrive::basic();
        if has_every_command {
            drive = SimulatedDrive::full();
            (drive.geometry.blocks, drive.geometry.block_shift) = (DISK_BYTES >> 9, 9);
        }
        drive.serial = serial;
        load(&drive, &image);
        drive
    };
    Vec::from_iter(["GPT", "PV0", "PV1"].into_iter().zip(images).map(drive))
}

/// The drive and the block that hold a block of a namespace.
fn place(namespace: Namespace, block: u64) -> (usize, u64) {
    match (namespace.id, block) {
        (1, _) => (0, BOUNDS[0] + block),
        (2, _) => (0, BOUNDS[1] + block),
        (3, ..2048) => (2, 6 * 2048 + block),
        (3, 2048..6144) => {
            let (chunk, within) = ((block - 2048) / 32, block % 32);
            let (drive, first) = [(1, 2 * 2048), (2, 2048)][chunk as usize % 2];
            (drive, first + chunk / 2 * 32 + within)
        }
        (3, _) => (1, 4 * 2048 + block - 6144),
        _ => (1, 3 * 2048 + block),
    }
}

pub fn file(namespaces: &str) -> String {
    let namespaces = namespaces.replace('\n', " ");
    format!(
        "{GROUP}\n[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\n\
         namespace = [{namespaces}]\n[management]\ntoken = 's3cret-token-of-tests'\n"
    )
}

fn start(drives: Vec<SimulatedDrive>, namespaces: &str) -> Lab {
    Setup {
        drives,
        ..Setup::new(&file(namespaces))
    }
    .start()
}

fn cached(namespaces: &str) -> String {
    namespaces.replace(" }", ", write_back = true }")
}

fn parse(namespaces: &str) -> Config {
    let file = format!("network.address = '192.0.2.10/24'\n{}", file(namespaces));
    Config::parse(file.as_bytes()).unwrap()
}

fn apply(lab: &Lab, namespaces: &str, force: bool) -> Result<(), Refusal> {
    let config = parse(namespaces);
    lab.control().read_labels(&config);
    lab.until(|| !lab.control().is_reading_labels());
    lab.control().begin_change(config, force)?;
    crate::live::outcome(lab)
}

#[track_caller]
fn assert_refused(outcome: Result<(), Refusal>, kind: RefusalKind, words: &str) {
    let refusal = outcome.unwrap_err();
    assert!(
        refusal.kind == kind && refusal.to_string().contains(words),
        "{refusal}"
    );
}

fn bytes(first: u64, blocks: u32) -> Range<usize> {
    first as usize * 512..(first as usize + blocks as usize) * 512
}

#[test]
fn random_commands_reach_their_own_blocks_and_no_others() {
    for (seed, namespace) in (0..).zip([FIRST, MIXED, MIXED, MIXED, LINEAR, SECOND]) {
        let lab = start(drives(seed % 2 == 0), ALL);
        let (rng, io) = (&mut Rng::with_seed(seed), &mut lab.connect_queues(2, 32).io);
        let label_reads = Vec::from_iter(lab.setup.drives.iter().map(|it| it.history().len()));
        let mut model = vec![0; namespace.blocks as usize * 512];
        for _ in 0..120 {
            let (blocks, io) = (rng.u32(1..=300), &mut io[rng.usize(..2)]);
            let last = namespace.blocks - u64::from(blocks);
            let first = [0, last, rng.u64(..=last), rng.u64(..=last)][rng.usize(..4)];
            let own = bytes(first, blocks);
            match rng.u8(..8) {
                0..=2 => {
                    rng.fill(&mut model[own.clone()]);
                    io.ok(namespace.write(first, &model[own]));
                }
                3 => assert_same(&io.data(namespace.read(first, blocks)), &model[own]),
                4 => {
                    io.ok(namespace.verify(first, blocks));
                    let mut expected = model[own].to_vec();
                    io.ok(namespace.compare(first, &expected));
                    *expected.last_mut().unwrap() ^= 1;
                    assert_eq!(
                        io.status(namespace.compare(first, &expected)),
                        COMPARE_FAILURE
                    );
                }
                5 => {
                    model[own].fill(0);
                    io.ok(namespace.write_zeroes(first, blocks));
                }
                6 => {
                    let source = rng.u64(..=last);
                    if source.abs_diff(first) >= blocks.into() {
                        model.copy_within(bytes(source, blocks), own.start);
                        io.ok(namespace.copy(&[(source, blocks)], first));
                    }
                }
                // The simulated drives keep what is discarded.
                _ => io.ok(namespace.deallocate(&[(first, blocks)])),
            }
        }
        io[0].ok(namespace.deallocate(&[(0, namespace.blocks as u32)]));

        let mut own = std::collections::BTreeSet::new();
        for (block, expected) in (0..).zip(model.chunks(512)) {
            let (drive, block) = place(namespace, block);
            let durable = lab.setup.drives[drive].durable_block(1, block);
            assert_same(&durable.unwrap_or(vec![0; 512]), expected);
            own.insert((drive, block));
        }
        for (index, drive) in lab.setup.drives.iter().enumerate() {
            let history = drive.history();
            let (at_boot, later) = history.split_at(label_reads[index]);
            assert!(at_boot.iter().all(|it| it.action == Action::Read));
            for request in later {
                let mut blocks = request.extent.range();
                assert!(request.disk == 1 && blocks.all(|it| own.contains(&(index, it))));
            }
        }
    }
}

#[test]
fn a_discard_of_a_striped_volume_is_not_split_into_chunks() {
    let lab = start(drives(true), ALL);
    lab.connect().io[0].ok(MIXED.deallocate(&[(2048, 4096)]));
    for drive in &lab.setup.drives[1..] {
        let discards = drive.history().into_iter();
        let sizes = discards.filter(|it| it.action == Action::Discard);
        let mut sizes = Vec::from_iter(sizes.map(|it| it.extent.blocks));
        sizes.sort_unstable();
        assert_eq!(sizes, [48, 1000, 1000]);
    }
}

#[test]
fn no_command_passes_the_end_of_its_namespace() {
    let lab = start(drives(true), ALL);
    let io = &mut lab.connect().io[0];
    let requests = || Vec::from_iter(lab.setup.drives.iter().map(SimulatedDrive::history));
    let before = requests();
    for namespace in [FIRST, SECOND, MIXED, LINEAR] {
        let end = namespace.blocks;
        for first in [end - 1, end, 1 << 32, u64::MAX - BOUNDS[0], u64::MAX] {
            for request in [
                namespace.read(first, 2),
                namespace.write(first, &[1; 1024]),
                namespace.compare(first, &[1; 1024]),
                namespace.verify(first, 2),
                namespace.write_zeroes(first, 2),
                namespace.deallocate(&[(0, 1), (first, 2)]),
                namespace.deallocate(&[(first, u32::MAX)]),
                namespace.copy(&[(0, 1), (first, 2)], 8),
                namespace.copy(&[(0, 1), (1, 1)], first),
            ] {
                assert_eq!(io.status(request), OUT_OF_RANGE);
            }
        }
    }
    assert_eq!(requests(), before);
}

#[test]
fn what_is_durable_is_so_on_every_drive() {
    for has_fua in [false, true] {
        let lab = start(drives(has_fua), &cached(ALL));
        let io = &mut lab.connect().io[0];
        let dirty = || [1, 2].map(|it| lab.setup.drives[it].is_dirty());
        let write = MIXED.write(2048, &MIXED.pattern(1, 128));
        io.ok(write.clone());
        assert_eq!(dirty(), [true; 2]);
        io.ok(MIXED.flush());
        assert_eq!(dirty(), [false; 2]);
        io.ok(write.clone().dword::<12>(FUA | 127));
        assert_eq!(dirty(), [false; 2]);
        io.ok(write);
        apply(&lab, ALL, false).unwrap();
        assert_eq!(dirty(), [false; 2]);
    }
}

#[test]
fn a_lost_cache_is_reported_to_each_namespace_that_had_writes_in_it() {
    for (drive, namespaces) in [
        (0, &[FIRST, SECOND][..]),
        (1, &[LINEAR, MIXED]),
        (2, &[MIXED]),
    ] {
        let lab = start(drives(true), &cached(ALL));
        let io = &mut lab.connect().io[0];
        for namespace in [FIRST, SECOND, MIXED, LINEAR] {
            io.ok(namespace.write(namespace.blocks / 2, &[1; 64 * 512]));
        }
        lab.setup.drives[drive].reset();
        for namespace in [FIRST, SECOND, LINEAR, MIXED] {
            let status = [SUCCESS, WRITE_FAULT][usize::from(namespaces.contains(&namespace))];
            assert_eq!(io.status(namespace.flush()), status, "{namespace:?}");
            io.ok(namespace.flush());
        }
    }
}

#[test]
fn a_drive_that_fails_or_stalls_in_the_middle_of_a_command_loses_no_buffer() {
    let lab = start(drives(false), ALL);
    let before = lab.holdings();
    let mut controller = lab.connect();
    let (io, second) = (&mut controller.io[0], &lab.setup.drives[2]);
    let requests = [
        MIXED.read(2048, 100),
        MIXED.compare(2048, &[0; 100 * 512]),
        MIXED.copy(&[(2048, 100)], 7000),
        MIXED.write(2048, &[0; 100 * 512]),
        MIXED.write_zeroes(2048, 100),
    ];
    second.fail(Some(DriveError::Medium));
    for request in requests.clone() {
        assert_eq!(io.status(request) & !1, WRITE_FAULT);
    }
    second.fail(None);
    second.stall();
    for request in requests.iter().cycle().take(25) {
        io.submit(request.clone()).unwrap();
    }
    lab.pass(seconds(1));
    drop(controller);
    lab.pass(seconds(1));
    second.resume();
    lab.assert_returns_to(before);
}

fn uuid(lab: &Lab, namespace: Namespace) -> Uuid {
    let list = lab
        .connect()
        .admin
        .data(Request::identify(0x03, namespace.id));
    let at = list.windows(4).position(|it| it == [3, 16, 0, 0]).unwrap();
    Uuid::from_slice(&list[at + 4..][..16]).unwrap()
}

#[test]
fn identity_and_reservations_follow_the_labels_and_outlast_an_absence() {
    let mut lab = start(drives(true), ALL);
    assert_eq!(uuid(&lab, FIRST).to_string(), UUIDS[0]);
    assert_eq!(
        uuid(&lab, MIXED).to_string(),
        "2b925a76-cfa4-5e12-989a-c4e79f862ee6"
    );
    for namespace in [FIRST, MIXED] {
        let keys = |old: u64, new: u64| [old, new].map(u64::to_le_bytes).concat();
        let io = &mut lab.connect().io[0];
        io.ok(Request::new(0x0d).namespace(namespace.id).send(keys(0, 7)));
        let acquire = Request::new(0x11).namespace(namespace.id);
        io.ok(acquire.dword::<10>(1 << 8).send(keys(7, 0)));
    }
    let words = format!("partition/{} is ", UUIDS[0]);
    let without_first = ALL.split_once('\n').unwrap().1;
    assert_refused(
        apply(&lab, without_first, false),
        RefusalKind::NeedsForce,
        &words,
    );

    let mut all = std::mem::take(&mut lab.setup.drives);
    let mut lab = lab.power_cycle();
    apply(&lab, &format!("{ALL}, {{ id = 9, ram = '1MiB' }}"), false).unwrap();

    all[0].serial = "MOVED";
    lab.setup.config = file(&ALL.replace("GPT", "MOVED"));
    lab.setup.drives = all;
    let lab = lab.power_cycle();
    assert_eq!(uuid(&lab, FIRST).to_string(), UUIDS[0]);
    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:other".into();
    let io = &mut lab.connect_with(options).io[0];
    for (namespace, status) in [(FIRST, CONFLICT), (SECOND, SUCCESS), (MIXED, CONFLICT)] {
        assert_eq!(io.status(namespace.write(0, &[1; 512])), status);
    }
}

#[test]
fn what_cannot_be_served_is_named_and_the_rest_is_served() {
    let mut all = drives(true);
    let twin = all.push_mut(drives(true).remove(0));
    twin.serial = "TWIN";
    all.remove(2);
    let more = "{ id = 5, volume = 'vg0/thin' }, { id = 6, drive = 'GPT', partition = 2 },
        { id = 7, drive = 'GPT', partition = 3 }, { id = 8, drive = 'TWIN', partition = 1 },
        { id = 9, drive = 'GPT', drive_namespace = 2, partition = 1 }";
    let lab = start(all, &format!("{ALL}, {more}"));
    let (printed, io) = (console(), &mut lab.connect().io[0]);
    for (id, words) in [
        (3, "(and drive \"PV1\" is missing): attach each"),
        (5, "it is a thin volume"),
        (6, "partition 2 of drive \"GPT\" is already exported"),
        (7, "has no such partition"),
        (8, "has the UUID of another"),
        (9, "has no GPT"),
    ] {
        let says = |line: &str| line.contains(&format!("namespace {id} ")) && line.contains(words);
        assert!(printed.lines().any(says), "{words}: {printed}");
        assert_eq!(io.status(Request::read(id, 0, 1, 512)), INVALID_NAMESPACE);
    }
    for namespace in [FIRST, SECOND, LINEAR] {
        io.ok(namespace.read(0, 1));
    }
}

#[test]
fn damaged_labels_are_reported_and_left_as_they_are() {
    let all = drives(true);
    all[0].preload(1, 2, &[1; 512]);
    all[1].preload(1, AREA.start / 512 + 1, &[1; 512]);
    let lab = start(all, ALL);
    let printed = console();
    for words in [
        "the primary GPT of drive \"GPT\" has a wrong checksum of its entries: check it in Linux",
        "the LVM metadata on drive \"PV0\" has a wrong checksum; check the group",
    ] {
        assert!(printed.contains(words), "{printed}");
    }
    let io = &mut lab.connect().io[0];
    assert_eq!(io.status(FIRST.read(0, 1)), INVALID_NAMESPACE);
    io.ok(MIXED.read(0, 1));
    let mut requests = lab.setup.drives.iter().flat_map(SimulatedDrive::history);
    assert!(requests.all(|it| it.action == Action::Read));
}

#[test]
fn a_change_reads_only_the_labels_that_it_needs_and_holds_up_no_host() {
    let first = "{ id = 1, drive = 'GPT', partition = 1 }";
    let lab = start(drives(false), first);
    let [gpt, pv0, pv1] = [0, 1, 2].map(|it| &lab.setup.drives[it]);
    assert!(pv0.history().is_empty() && pv1.history().is_empty());

    let Controller { admin, io, .. } = &mut lab.connect();
    let linear = format!("{first}, {{ id = 4, volume = 'vg0/linear' }}");
    pv0.stall();
    lab.control().read_labels(&parse(&linear));
    lab.pass(seconds(1));
    admin.ok(keep_alive());
    io[0].ok(FIRST.read(0, 1));
    assert!(lab.control().is_reading_labels());
    let late = apply(&lab, &linear, false);
    assert_refused(late, RefusalKind::Impossible, "did not answer");

    pv0.resume();
    let before = gpt.history();
    apply(&lab, &linear, false).unwrap();
    assert_eq!(gpt.history(), before);
    apply(&lab, ALL, false).unwrap();
    io[0].ok(MIXED.write(2040, &[7; 50 * 512]));
    assert_eq!(pv1.durable_block(1, 2048), Some(vec![7; 512]));
}

#[test]
fn force_is_needed_as_for_drives_and_allows_no_overlap() {
    use RefusalKind::{Impossible, NeedsForce};
    let on = |partition: &str| format!("{{ id = 1, drive = 'GPT', partition = '{partition}' }}");
    let (whole, volume) = (
        "{ id = 1, drive = 'GPT' }",
        "{ id = 1, volume = 'vg0/mixed' }",
    );
    let lab = start(drives(true), &on("1"));
    apply(&lab, &on(UUIDS[0]), false).unwrap();
    assert_refused(apply(&lab, "", false), NeedsForce, "would be removed");
    for other in [&on("2"), volume] {
        assert_refused(apply(&lab, other, false), NeedsForce, "other storage");
    }
    assert_refused(apply(&lab, whole, true), Impossible, "overlaps");

    // Another machine has moved the boundary into the partition that is served.
    load(&lab.setup.drives[0], &table([2048, 4095, 8192]));
    let both = format!("{}, {}", on(UUIDS[0]), on("2").replace("id = 1", "id = 2"));
    assert_refused(apply(&lab, &both, true), Impossible, "overlaps");

    apply(&lab, volume, true).unwrap();
    assert_refused(
        apply(&lab, "", false),
        NeedsForce,
        "is on volume \"vg0/mixed\"",
    );
    apply(&lab, whole, true).unwrap();
    let reads = lab.setup.drives[0].history();
    assert_refused(
        apply(&lab, &on("1"), true),
        Impossible,
        "a change of their own",
    );
    assert_eq!(lab.setup.drives[0].history(), reads);
}

#[test]
fn labels_that_a_host_writes_mean_nothing() {
    let lab = start(drives(true), ALL);
    let mut forged = Image::new(0, MIB, 9);
    let text = group(99, 2, &[volume("linear", &[(9, &[(0, 0)])])]);
    forged.write_physical_volume(0, text.as_bytes(), 512);
    for namespace in [FIRST, MIXED, LINEAR] {
        let io = &mut lab.connect().io[0];
        for (&block, bytes) in &forged.written {
            io.ok(namespace.write(block, bytes));
        }
    }
    let lab = lab.power_cycle();
    let io = &mut lab.connect().io[0];
    io.ok(MIXED.read(MIXED.blocks - 1, 1));
    assert_eq!(io.status(LINEAR.read(LINEAR.blocks, 1)), OUT_OF_RANGE);
}

#[test]
fn a_drive_that_fails_keeps_a_flush_from_no_other() {
    for (failing, other) in [(1, 2), (2, 1)] {
        let lab = start(drives(true), &cached(ALL));
        let io = &mut lab.connect().io[0];
        io.ok(MIXED.write(2048, &MIXED.pattern(1, 128)));
        lab.setup.drives[failing].fail(Some(DriveError::Medium));
        assert_eq!(io.status(MIXED.flush()), WRITE_FAULT);
        assert!(!lab.setup.drives[other].is_dirty());
    }
}

#[test]
fn a_group_gains_a_drive_although_a_served_volume_has_grown_onto_it() {
    let linear = "{ id = 4, volume = 'vg0/linear' }";
    let mut lab = Setup {
        drives: drives(true),
        ..Setup::new(&file(linear).replace(", 'PV1'", ""))
    }
    .start();
    let grown = group(2, 2, &[volume("linear", &[(1, &[(0, 2)]), (1, &[(1, 7)])])]);
    for number in [0, 1] {
        let mut image = Image::new(number, DISK_BYTES, 9);
        image.write_physical_volume(0, grown.as_bytes(), 512);
        load(&lab.setup.drives[1 + number as usize], &image);
    }
    apply(&lab, linear, false).unwrap();
    let beyond = LINEAR.read(LINEAR.blocks, 1);
    lab.connect().io[0].ok(beyond.clone());
    // This `apply` does not save.
    lab.setup.config = file(linear);
    lab.power_cycle().connect().io[0].ok(beyond);
}

#[test]
fn a_drive_with_one_segment_gets_one_page_at_a_time() {
    let mut all = drives(true);
    all.iter_mut()
        .for_each(|it| it.geometry.has_one_segment = true);
    let lab = start(all, ALL);
    let io = &mut lab.connect().io[0];
    for (first, blocks) in [(0, 100), (2045, 8), (2051, 300)] {
        let data = MIXED.pattern(1, blocks);
        io.ok(MIXED.write(first, &data));
        assert_same(&io.data(MIXED.read(first, blocks)), &data);
    }
}

#[test]
fn only_a_partition_that_is_aligned_has_its_drives_physical_block() {
    let mut all = drives(true);
    all[0].geometry.shape.physical = 7;
    load(&all[0], &table([2048, 4096, 8191]));
    let lab = start(all, ALL);
    let admin = &mut lab.connect().admin;
    let atomic = [FIRST, SECOND].map(|it| admin.data(Request::identify(0, it.id))[36]);
    assert_eq!(atomic, [7, 0]);
}
