//! The log pages of an I/O controller.

use drivers::DriveError;

use crate::harness::*;

/// Data units read and written, read and write commands, media errors and logged errors.
fn counters(admin: &mut Queue, namespace: u32) -> [u64; 6] {
    let page = admin.data(Request::log(0x02, 0, 512).namespace(namespace));
    assert_eq!(page[0], 0, "critical warnings");
    [32, 48, 64, 80, 160, 176].map(|offset| page.number(offset, 8))
}

#[test]
fn smart_counts_what_every_core_has_done() {
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect_queues(2, 32);
    assert_eq!(counters(admin, u32::MAX), [0; 6]);
    // A data unit is 1,000 times 512 bytes, rounded up.
    for queue in io.iter_mut() {
        queue.ok(RAM.write(0, &RAM.pattern(1, 1000)));
        queue.ok(RAM.read(0, 1));
        queue.ok(FULL.read(0, 250));
    }
    io[0].ok(RAM.compare(0, &RAM.pattern(1, 1)));
    lab.full_drive().fail(Some(DriveError::Medium));
    assert_ne!(io[1].status(FULL.read(0, 1)), SUCCESS);
    assert_eq!(counters(admin, RAM.id)[..5], [1, 2, 3, 2, 0]);
    assert_eq!(counters(admin, FULL.id)[..5], [4, 0, 2, 0, 1]);
    assert_eq!(counters(admin, u32::MAX), [5, 2, 5, 2, 1, 1]);
    assert_eq!(
        admin.status(Request::log(0x02, 0, 512).namespace(7)),
        INVALID_NAMESPACE
    );
}

#[test]
fn the_error_log_keeps_the_newest_failures_of_its_own_controller() {
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect_queues(2, 32);
    let entries = usize::from(admin.data(identify_controller())[262]) + 1;
    let log = Request::log(0x01, 0, 64 * entries);
    let failures: Vec<_> = (0..300)
        .map(|n| io[1].execute(RAM.read(1 << 40 | n, 1)).unwrap())
        .collect();
    for (entry, (n, failure)) in admin
        .data(log.clone())
        .chunks(64)
        .zip((0..300).zip(&failures).rev())
    {
        let fields =
            [(0, 8), (8, 2), (10, 2), (16, 8), (24, 4)].map(|(at, width)| entry.number(at, width));
        assert_eq!(
            fields,
            [n as u64 + 1, 2, failure.id().into(), 1 << 40 | n as u64, 1]
        );
        assert_eq!(entry.number(12, 2) >> 1, u64::from(OUT_OF_RANGE));
    }
    assert!(lab.connect().admin.data(log).is_zero());
}

#[test]
fn the_effects_log_lists_just_the_commands_that_exist() {
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect();
    let effects = admin.data(Request::log(0x05, 0, 4096));
    for (table, queue) in [(0, admin), (1024, &mut io[0])] {
        // An event request would never be answered, and Fabrics commands are not listed.
        for opcode in (0..=255).filter(|&opcode| (table, opcode) != (0, 0x0c) && opcode != 0x7f) {
            let entry = effects.number(table + 4 * usize::from(opcode), 4);
            let exists = queue.status(Request::new(opcode).namespace(1)) != INVALID_OPCODE;
            let changes_blocks = table != 0 && [0x01, 0x08, 0x09, 0x19].contains(&opcode);
            assert_eq!(
                (entry & 1 != 0, entry & 2 != 0),
                (exists, changes_blocks),
                "{table} {opcode:#x}"
            );
        }
    }
}

#[test]
fn the_small_logs_and_their_errors() {
    let lab = Lab::standard();
    let admin = &mut lab.connect().admin;
    let slots = admin.data(Request::log(0x03, 0, 512));
    assert_eq!(slots[0] & 7, 1, "the active slot");
    assert_eq!(slots[8..16], admin.data(identify_controller())[64..72]);
    assert_eq!(admin.data(Request::log(0x03, 8, 8)), slots[8..16]);
    assert!(
        admin.data(Request::log(0x04, 0, 4096)).is_zero(),
        "changed namespaces"
    );
    assert_eq!(admin.status(Request::log(0xc0, 0, 512)), INVALID_FIELD);
    assert_eq!(
        admin.status(Request::log(0x02, 0, 512).receive(508)),
        SGL_LENGTH
    );
    assert_eq!(
        admin.status(Request::log(0x02, 0, 512).dword::<11>(0xffff)),
        SGL_LENGTH
    );
}
