//! Which namespaces are carried over, and on which blocks.

use config::Backing;
use nvmet_import::Import;
use serde_json::{Value, json};

use crate::{DEVICE, MAP, assert_says, import, with};

fn on(path: &str, target: &str) -> Import {
    let file = with(DEVICE, "path", json!(path));
    import(&file, &[&format!("{path}={target}")]).unwrap()
}

#[test]
fn a_path_that_is_not_known_to_be_servable_is_left_out() {
    let paths = "/dev/nvme0p2 /dev/sdap1p1 /dev/sda99999999999 /dev/mmcblk0p1 /dev/vg0/data \
        /dev/mapper/vg0-data /dev/mapper/mpatha /dev/dm-3 /dev/md0 /dev/md/home /dev/md127p1 \
        /dev/loop0 /dev/zvol/tank/vm /dev/zd16 /dev/rbd0 /dev/drbd0 /dev/nbd0 /dev/bcache0 \
        /dev/ram0 /dev/nullb0 /dev/pmem0 /srv/a=b.img /srv/dev/sdb sdb /dev/sd /dev/sdb/ \
        /dev/sdb.img /dev/sdata/lv /dev/sdimage /dev/vdisks/a /dev/nvme /dev/nvme0 /dev/nvmen \
        /dev/nvme0n /dev/nvme0n1n1 /dev/nvme0c0n1 /dev/nvmevg/n1 /dev/ng0n1 /dev/block/259:1 \
        /dev/disk/by-id/ /dev/disk/by-id/nvme-Shelf_S4EW-part1-part1 /dev/disk/by-id/dm-name-vg0-data \
        /dev/disk/by-id/md-uuid-1:2:3:4 /dev/disk/by-id/lvm-pv-uuid-abc /dev/disk/by-id/raid-data \
        /dev/disk/by-id/nvme-Shelf/../../../sda1 /dev/disk/by-uuid/1234-ABCD /dev/disk/by-label/sdb \
        /dev/disk/by-partuuid/0a1b-01 /dev/disk/by-partlabel/data \
        /dev/disk/by-path/pci-0000:01:00.0-nvme-1-part/by-partnum/2";
    for path in paths.split_whitespace() {
        let unmapped = import(&with(DEVICE, "path", json!(path)), &[]).unwrap();
        for result in [on(path, "S4EW"), on(path, "S4EW,namespace=1"), unmapped] {
            assert_eq!(result.config.subsystems[0].namespaces, [], "{path}");
            assert_says(&result.report.left_out, &[path]);
        }
    }
}

#[test]
fn a_whole_drive_is_carried_over_with_the_namespace_that_its_name_states() {
    for (path, namespace) in [
        ("/dev/nvme12n1", None),
        ("/dev/sdp", None),
        ("/dev/sdab", None),
        ("/dev/vdb", None),
        ("/dev/disk/by-id/nvme-Shelf_S4EW", None),
        ("/dev/disk/by-id/nvme-Shelf_20261225", None),
        ("/dev/disk/by-id/nvme-Shelf_S4EW_1", None),
        ("/dev/disk/by-id/nvme-Shelf_S4EW_7", Some(7)),
        ("/dev/disk/by-id/nvme-Shelf_S4EW_1024", Some(1024)),
        ("/dev/disk/by-id/nvme-nvme.1b36-5334-5368-00000001", None),
        ("/dev/disk/by-id/wwn-0x5000c500a1b2c3d4", None),
        ("/dev/disk/by-id/virtio-S4EW", None),
        ("/dev/disk/by-path/pci-0000:01:00.0-nvme-2", Some(2)),
    ] {
        let result = on(path, "S4EW");
        assert_says(&result.report.left_out, &[]);
        let serial = "S4EW".into();
        assert_eq!(
            result.config.subsystems[0].namespaces[0].backing,
            Backing::Drive { serial, namespace },
            "{path}"
        );
    }
}

#[test]
fn a_namespace_that_may_not_be_its_drive_s_first_is_not_guessed() {
    for path in [
        "/dev/nvme3n2",
        "/dev/disk/by-id/nvme-eui.0025385b21406f2a",
        "/dev/disk/by-id/nvme-uuid.0a1b2c3d-0000-4000-8000-000000000001",
        "/dev/disk/by-id/wwn-eui.0025385b21406f2a",
        "/dev/disk/by-id/nvme-Shelf_OTHER_2",
        "/dev/disk/by-id/nvme-nvme.1b36-5334-5368-0000000a",
    ] {
        let result = on(path, "S4EW");
        assert_eq!(result.config.subsystems[0].namespaces, []);
        assert_says(&result.report.left_out, &["=S4EW,namespace=NSID"]);
        let told = on(path, "S4EW,namespace=5");
        assert!(told.to_string().contains("drive_namespace = 5"), "{told}");
    }
}

#[test]
fn one_namespace_that_cannot_be_carried_over_does_not_stop_the_rest() {
    const UUID: &str = "0a1b2c3d-0000-4000-8000-00000000000f";
    let device = |key: &str, value| json!({"path": "/dev/sdb", key: value});
    for (key, value, words) in [
        ("enable", json!(0), "it is disabled"),
        ("enable", Value::Null, "it is disabled"),
        ("enable", json!("maybe"), "enable must be 0 or 1"),
        ("nsid", Value::Null, "namespaces[1].nsid must be set"),
        ("nsid", json!(0), "`id` cannot be"),
        ("nsid", json!("01"), "the same id"),
        ("ana_grpid", json!(129), "ana_grpid is 129"),
        ("ana", json!({"grpid": "x"}), "must be a whole number"),
        ("device", json!({}), "path must be set"),
        ("device", device("path", "/dev/md0"), "exports only those"),
        (
            "device",
            device("path", "/dev/sdz"),
            "--map /dev/sdz=SERIAL",
        ),
        ("device", device("path", "/dev/nvme0n1"), "the same drive"),
        ("device", device("uuid", "xyz"), "`uuid` cannot be \"xyz\""),
        ("device", device("uuid", UUID), "the same UUID"),
        ("device", device("nguid", UUID), "the same NGUID"),
    ] {
        let mut namespaces = json!([
            {"nsid": 1, "enable": 1, "device": {"path": "/dev/nvme0n1", "uuid": UUID}},
            {"nsid": 2, "enable": 1, "device": {"path": "/dev/sdb"}, "ana": {"grpid": "1"}},
            {"nsid": 3, "enable": 1, "device": {"path": "/dev/sdc"}},
        ]);
        namespaces[1][key] = value;
        let file = with("/subsystems/0", "namespaces", namespaces);
        let result = import(&file, &[MAP, "/dev/sdb=B", "/dev/sdc=C"]).unwrap();
        let carried = result.config.subsystems[0].namespaces.iter();
        assert_eq!(Vec::from_iter(carried.map(|it| it.id)), [1, 3], "{words}");
        assert_says(&result.report.left_out, &[words]);
    }
}

/// The sample with a namespace on each of `paths`, and what those that are carried over are on.
fn carried(paths: &[&str], maps: &[&str]) -> (Import, Vec<String>) {
    let namespace = |(id, path)| json!({"nsid": id, "enable": 1, "device": {"path": path}});
    let namespaces = (1..).zip(paths).map(namespace).collect();
    let result = import(&with("/subsystems/0", "namespaces", namespaces), maps).unwrap();
    let describe = |it: &Backing| match it.disk() {
        Some((_, namespace @ 2..)) => format!("{it}, {namespace}"),
        _ => it.to_string(),
    };
    let backings = result.config.namespaces().map(|it| describe(&it.backing));
    let backings = backings.collect();
    (result, backings)
}

#[test]
fn a_partition_is_carried_over_by_its_own_map_or_its_drive_s() {
    const UUID: &str = "0a1b2c3d-0000-4000-8000-00000000000f";
    let by_uuid = format!("/dev/disk/by-partuuid/{UUID}");
    for (path, mapped, partition, namespace) in [
        ("/dev/nvme0n1p2", "/dev/nvme0n1", "2", ""),
        ("/dev/nvme0n1p2", "/dev/nvme0n1p2", "2", ""),
        ("/dev/vdb12", "/dev/vdb", "12", ""),
        (
            "/dev/disk/by-id/nvme-S_A_7-part1",
            "/dev/disk/by-id/nvme-S_A_7-part1",
            "1",
            ", 7",
        ),
        (&by_uuid, &by_uuid, UUID, ""),
    ] {
        let (result, backings) = carried(&[path], &[&format!("{mapped}=A")]);
        assert_eq!(
            backings,
            [format!("partition {partition} of drive \"A\"{namespace}")]
        );
        assert_says(&result.report.left_out, &[]);
        assert!(!result.to_string().contains("does not use it"), "{result}");
    }
    let (result, backings) = carried(&["/dev/nvme0n2p1"], &["/dev/nvme0n2p1=A"]);
    assert!(backings.is_empty());
    assert_says(
        &result.report.left_out,
        &["/dev/nvme0n2p1=A,namespace=NSID"],
    );
}

#[test]
fn no_blocks_are_carried_over_twice() {
    let paths = [
        "/dev/sda1",
        "/dev/sda",
        "/dev/sda2",
        "/dev/sda1",
        "/dev/sdb",
        "/dev/sdb1",
    ];
    let (result, backings) = carried(&paths, &["/dev/sda=A", "/dev/sdb=B"]);
    let [first, second] = [1, 2].map(|it| format!("partition {it} of drive \"A\""));
    assert_eq!(backings, [&*first, &second, "drive \"B\""]);
    assert_says(
        &result.report.left_out,
        &["overlaps", "the same partition", "overlaps"],
    );
    for other in ["/dev/sdb2=A", "/dev/sdb=A", "vg:vg0=B,A"] {
        let error = import(crate::SAMPLE.as_bytes(), &["/dev/sda1=A", other]).unwrap_err();
        assert!(error.to_string().contains("the same drive"), "{error}");
    }
    for other in ["/dev/sda2=B", "/dev/sda=B"] {
        let error = import(crate::SAMPLE.as_bytes(), &["/dev/sda1=A", other]).unwrap_err();
        assert!(error.to_string().contains("different drives"), "{error}");
    }
}

#[test]
fn a_volume_is_carried_over_if_its_group_s_drives_are_named() {
    let paths = [
        "/dev/my-vg/db",
        "/dev/mapper/my--vg-old--db",
        "/dev/disk/by-id/dm-name-my--vg-db",
        "/dev/mapper/my--vg-db-real",
        "/dev/other/db",
    ];
    let (result, backings) = carried(&paths, &["vg:my-vg=B, A", "vg:unused=C"]);
    assert_eq!(backings, ["volume \"my-vg/db\"", "volume \"my-vg/old-db\""]);
    let [group] = &result.config.volume_groups[..] else {
        panic!("{result}");
    };
    assert!(group.name == "my-vg" && group.drives.iter().eq(["A", "B"]));
    let mut left_out = result.report.left_out;
    left_out.sort();
    assert_says(
        &left_out,
        &["the same volume", "only those", "--map vg:other="],
    );
}
