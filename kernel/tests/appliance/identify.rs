//! Identify, and the identity of namespaces.

use crate::harness::*;

fn active_ids(admin: &mut Queue, after: u32) -> Vec<u64> {
    let list = admin.data(Request::identify(0x02, after));
    list.chunks(4)
        .map(|id| id.number(0, 4))
        .take_while(|&id| id != 0)
        .collect()
}

/// The value of the descriptor of this `kind`: 2 for the NGUID, 3 for the UUID.
fn descriptor(admin: &mut Queue, namespace: u32, kind: u8) -> Vec<u8> {
    let list = admin.data(Request::identify(0x03, namespace));
    let mut rest = &list[..];
    while rest[0] != kind {
        assert_ne!(rest[1], 0, "no descriptor of kind {kind}");
        rest = &rest[4 + usize::from(rest[1])..];
    }
    rest[4..][..rest[1].into()].into()
}

#[test]
fn the_controller_passes_every_check_of_linux() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    let data = controller.admin.data(identify_controller());
    assert_eq!(&data[4..24], b"SERIAL-1            ");
    assert_eq!(
        (data.text(24, 40), data.text(768, 256)),
        ("Test shelf", SUBSYSTEM)
    );
    assert_eq!(data[768 + SUBSYSTEM.len()], 0);
    let version = controller.admin.result(Request::get_property(VS));
    for (name, offset, width, value) in [
        ("MDTS", 77, 1, 8),
        ("CNTLID", 78, 2, controller.id.into()),
        ("VER", 80, 4, version),
        ("CNTRLTYPE", 111, 1, 1),
        ("OACS", 256, 2, 0),
        ("SQES", 512, 1, 0x66),
        ("CQES", 513, 1, 0x44),
        ("MAXCMD", 514, 2, 128),
        (
            "ONCS: Compare, DSM, Write Zeroes, Reservations, Verify, Copy",
            520,
            2,
            0x1ad,
        ),
        ("FUSES", 522, 2, 1),
        ("OCFS", 534, 2, 1),
        ("SGLS", 536, 4, 1 | 1 << 2 | 1 << 20),
        ("IOCCSZ", 1792, 4, 260),
        ("IORCSZ", 1796, 4, 1),
        ("ICDOFF", 1800, 2, 0),
    ] {
        assert_eq!(data.number(offset, width), value, "{name}");
    }
    assert_eq!(data[76] & 0b1010, 0b1010, "CMIC: several controllers, ANA");
    assert_eq!(data[525] & 1, 1, "VWC");
    assert!(
        data.number(320, 2) > 0 && data.number(516, 4) >= 9,
        "KAS and NN"
    );
}

#[test]
fn without_write_back_there_is_no_volatile_cache() {
    let lab = Setup::new(&STANDARD.replace("write_back = true", "write_back = false")).start();
    let admin = &mut lab.connect().admin;
    assert_eq!(admin.data(identify_controller())[525] & 1, 0);
    assert_eq!(admin.status(Request::get_feature(0x06)), INVALID_FIELD);
}

#[test]
fn namespaces_have_their_shapes() {
    let lab = Lab::standard();
    let admin = &mut lab.connect().admin;
    for namespace in WRITABLE.into_iter().chain([READ_ONLY]) {
        let data = admin.data(Request::identify(0x00, namespace.id));
        assert_eq!(
            [data.number(0, 8), data.number(8, 8)],
            [namespace.blocks; 2],
            "NSZE and NCAP"
        );
        assert_eq!(
            (data[25], data[26], data.number(128, 2)),
            (0, 0, 0),
            "one format, no metadata"
        );
        assert_eq!(1 << data[130], namespace.block);
        assert_eq!(
            (data[30] & 1, data[99] & 1 == 1),
            (1, namespace == READ_ONLY),
            "NMIC and NSATTR"
        );
        assert_eq!(data[104..120], descriptor(admin, namespace.id, 2));
    }
    assert_eq!(active_ids(admin, 0), [1, 2, 3, 4, 5, 6, 9]);
    assert_eq!(active_ids(admin, 6), [9]);
    assert!(
        admin.data(Request::identify(0x00, 7)).is_zero(),
        "an inactive namespace"
    );
    let beyond = admin.data(identify_controller()).number(516, 4) as u32 + 1;
    for (cns, id) in [
        (0, 0),
        (0, beyond),
        (0, u32::MAX),
        (2, u32::MAX - 1),
        (3, 0),
        (3, beyond),
    ] {
        assert_eq!(
            admin.status(Request::identify(cns, id)),
            INVALID_NAMESPACE,
            "{cns} {id}"
        );
    }
    assert_eq!(admin.status(Request::identify(0xff, 0)), INVALID_FIELD);
}

#[test]
fn a_long_list_of_namespaces_comes_in_pages() {
    let ids: Vec<u64> = (1..=1100).map(|n| 3 * n).chain([0xffff_fffe]).collect();
    let namespaces = ids
        .iter()
        .map(|id| format!("[[subsystem.namespace]]\nid = {id}\nram = 512\n"));
    let subsystem = format!("[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\n");
    let lab = Setup::new(&(subsystem + &String::from_iter(namespaces))).start();
    let mut controller = lab.connect();
    assert_eq!(active_ids(&mut controller.admin, 0), ids[..1024]);
    assert_eq!(
        active_ids(&mut controller.admin, ids[1023] as u32),
        ids[1024..]
    );
    controller.io[0].ok(Namespace {
        id: 0xffff_fffe,
        ..RAM
    }
    .read(0, 1));
}

#[test]
fn a_drive_keeps_its_identity_in_any_slot_and_ram_does_not() {
    let identities = |lab: &Lab, kind| {
        let admin = &mut lab.connect().admin;
        WRITABLE.map(|namespace| descriptor(admin, namespace.id, kind))
    };
    for kind in [2, 3] {
        let mut lab = Lab::standard();
        let before = identities(&lab, kind);
        assert!(before.iter().all(|id| id.len() == 16 && !id.is_zero()));
        assert_eq!(
            std::collections::BTreeSet::from_iter(&before).len(),
            before.len()
        );

        lab.setup.drives.reverse();
        let after = identities(&lab.power_cycle(), kind);
        assert_eq!(after[2..], before[2..]);
        assert!(after[..2].iter().all(|id| !before.contains(id)));
    }
}

#[test]
fn pinned_identifiers_hold_across_a_restart() {
    let pins = "id = 1, uuid = '000102030405060708090a0b0c0d0e0f',";
    let config = STANDARD.replace("id = 1,", pins).replace(
        "id = 3,",
        "id = 3, nguid = '07070707070707070707070707070707',",
    );
    let lab = Setup::new(&config).start();
    let nguid = descriptor(&mut lab.connect().admin, 1, 2);
    let lab = lab.power_cycle();
    let admin = &mut lab.connect().admin;
    assert_eq!(descriptor(admin, 1, 3), Vec::from_iter(0..16));
    assert_eq!(descriptor(admin, 1, 2), nguid);
    assert_eq!(descriptor(admin, 3, 2), [7; 16]);
}
