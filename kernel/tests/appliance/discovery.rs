//! The discovery service.

use crate::harness::*;

const LOG: u8 = 0x70;

fn connect(lab: &Lab, host: &str) -> Controller {
    let mut options = ControllerOptions::new(TARGET, DISCOVERY);
    options.host = host.into();
    lab.connect_with(options)
}

/// Reads the log as libnvme does: 20 bytes of header, the entries by the page, the header again.
fn entries(admin: &mut Queue) -> Vec<Vec<u8>> {
    let header = admin.data(Request::log(LOG, 0, 20));
    let end = 1024 * (1 + header.number(8, 8));
    let piece = |offset| admin.data(Request::log(LOG, offset, (end - offset).min(4096) as usize));
    let bytes: Vec<u8> = (1024..end).step_by(4096).flat_map(piece).collect();
    assert_eq!(admin.data(Request::log(LOG, 0, 20)), header);
    bytes.chunks(1024).map(Vec::from).collect()
}

/// SUBTYPE, SUBNQN, TRADDR and TRSVCID.
fn summary(entry: &[u8]) -> (u8, &str, &str, &str) {
    (
        entry[2],
        entry.text(256, 256),
        entry.text(512, 256),
        entry.text(32, 32),
    )
}

#[test]
fn the_log_lists_itself_each_subsystem_on_each_port_and_the_referrals() {
    let more =
        "[[port]]\n[[port]]\nservice = 4421\n[[referral]]\naddress = '192.0.2.11'\nservice = 8009";
    let lab = Setup::standard(1, more).start();
    let entries = entries(&mut connect(&lab, "any").admin);
    assert_eq!(
        Vec::from_iter(entries.iter().map(|entry| summary(entry))),
        [
            (3, DISCOVERY, "192.0.2.10", "4420"),
            (3, DISCOVERY, "192.0.2.10", "4421"),
            (2, SUBSYSTEM, "192.0.2.10", "4420"),
            (2, SUBSYSTEM, "192.0.2.10", "4421"),
            (1, DISCOVERY, "192.0.2.11", "8009"),
        ]
    );
    for entry in &entries {
        assert_eq!(entry[..2], [1, 1], "RDMA over IPv4");
        assert_eq!(
            (entry.number(6, 2), entry.number(8, 2)),
            (0xffff, 128),
            "CNTLID and ASQSZ"
        );
        assert_eq!(
            (entry[768], entry[770]),
            (1, 1),
            "reliable connected, by RDMA CM"
        );
    }
    assert_ne!(entries[2].number(4, 2), entries[3].number(4, 2), "PORTID");
}

#[test]
fn allow_lists_govern_both_the_log_and_connect() {
    let lab = Setup::new(
        "subsystem = [
            { nqn = 'open', allow_any_host = true },
            { nqn = 'private', allowed_hosts = ['ann', 'bob'] },
            { nqn = 'closed', allowed_hosts = [] },
        ]",
    )
    .start();
    for (host, expected) in [
        ("bob", &["open", "private"][..]),
        ("bo", &["open"]),
        ("Bob", &["open"]),
    ] {
        let entries = entries(&mut connect(&lab, host).admin);
        assert_eq!(
            Vec::from_iter(entries[1..].iter().map(|entry| summary(entry).1)),
            expected
        );
        for subsystem in ["open", "private", "closed"] {
            let mut options = ControllerOptions::new(TARGET, subsystem);
            options.host = host.into();
            let status = lab
                .open(0, 32, 0)
                .status(options.connect_command(0, 32, 0xffff));
            let refusal = 0x184 | DO_NOT_RETRY;
            assert_eq!(
                status,
                if expected.contains(&subsystem) {
                    SUCCESS
                } else {
                    refusal
                }
            );
        }
    }
}

#[test]
fn a_long_log_reads_the_same_in_any_pieces() {
    let subsystem =
        |number| format!("[[subsystem]]\nnqn = 'disk{number}'\nallow_any_host = true\n");
    let lab = Setup::new(&String::from_iter((0..512).map(subsystem))).start();
    let admin = &mut connect(&lab, "any").admin;
    let entries = entries(admin);
    assert_eq!((entries.len(), summary(&entries[512]).1), (513, "disk511"));

    let whole = admin.data(Request::log(LOG, 0, 1 << 20));
    assert_same(&whole[1024..514 * 1024], &entries.concat());
    assert!(whole[514 * 1024..].is_zero());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let (offset, length) = (4 * rng.usize(..=514 * 256), 4 * rng.usize(1..3000));
        assert_same(
            &admin.data(Request::log(LOG, offset as u64, length)),
            &whole[offset..][..length],
        );
    }
    for offset in [2, 514 * 1024 + 4, u64::MAX - 3] {
        assert_eq!(admin.status(Request::log(LOG, offset, 4)), INVALID_FIELD);
    }
}

#[test]
fn an_appliance_without_subsystems_lists_only_itself() {
    let lab = Setup::new("").start();
    assert_eq!(entries(&mut connect(&lab, "any").admin).len(), 1);
}

#[test]
fn a_discovery_controller_has_no_storage() {
    let lab = Lab::standard();
    let mut discovery = connect(&lab, "any");
    let identity = discovery.admin.data(identify_controller());
    assert_eq!(
        (identity[111], identity.text(768, 256)),
        (2, DISCOVERY),
        "CNTRLTYPE and SUBNQN"
    );
    assert_ne!(identity.number(536, 4) & 1 << 2, 0, "keyed SGLs");
    assert_ne!(identity.number(92, 4) & 1 << 31, 0, "discovery notices");
    assert_ne!(identity[261] & 1 << 2, 0, "log offsets");
    for request in [
        Request::identify(0, 1),
        Request::log(0x02, 0, 512),
        Request::set_feature(7, 0),
    ] {
        assert_eq!(discovery.admin.status(request), INVALID_FIELD);
    }
    assert!(matches!(
        discovery.connect_io_queue(1),
        Err(Error::Failed { result: 42, .. })
    ));
    assert_eq!(
        lab.connect().admin.status(Request::log(LOG, 0, 1024)),
        INVALID_FIELD
    );
}

#[test]
fn a_persistent_connection_stays_and_a_forgotten_one_is_freed() {
    let lab = Lab::standard();
    let forgotten = connect(&lab, "any");
    let mut options = ControllerOptions::new(TARGET, DISCOVERY);
    options.keep_alive = 30_000;
    let mut persistent = lab.connect_with(options);
    for _ in 0..10 {
        lab.pass(seconds(15));
        persistent.admin.ok(keep_alive());
    }
    assert!(matches!(forgotten.admin.state(), State::Closed(_)));
    assert_eq!(entries(&mut persistent.admin).len(), 2);
}
