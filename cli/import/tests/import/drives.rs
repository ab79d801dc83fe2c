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
fn a_path_that_is_not_known_to_be_a_whole_drive_is_left_out() {
    let paths = "/dev/nvme0n1p2 /dev/sda1 /dev/vdb12 /dev/xvda1 /dev/mmcblk0p1 /dev/vg0/data \
        /dev/mapper/vg0-data /dev/mapper/mpatha /dev/dm-3 /dev/md0 /dev/md/home /dev/md127p1 \
        /dev/loop0 /dev/zvol/tank/vm /dev/zd16 /dev/rbd0 /dev/drbd0 /dev/nbd0 /dev/bcache0 \
        /dev/ram0 /dev/nullb0 /dev/pmem0 /srv/a=b.img /srv/dev/sdb sdb /dev/sd /dev/sdb/ \
        /dev/sdb.img /dev/sdata/lv /dev/sdimage /dev/vdisks/a /dev/nvme /dev/nvme0 /dev/nvmen \
        /dev/nvme0n /dev/nvme0n1n1 /dev/nvme0c0n1 /dev/nvmevg/n1 /dev/ng0n1 /dev/block/259:1 \
        /dev/disk/by-id/ /dev/disk/by-id/nvme-Shelf_S4EW-part1 /dev/disk/by-id/nvme-Shelf_S4EW_1-part1 \
        /dev/disk/by-id/wwn-0x5000c500a1b2c3d4-part3 /dev/disk/by-id/dm-name-vg0-data \
        /dev/disk/by-id/md-uuid-1:2:3:4 /dev/disk/by-id/lvm-pv-uuid-abc /dev/disk/by-id/raid-data \
        /dev/disk/by-id/nvme-Shelf/../../../sda1 /dev/disk/by-uuid/1234-ABCD /dev/disk/by-label/sdb \
        /dev/disk/by-partuuid/0a1b-01 /dev/disk/by-partlabel/data \
        /dev/disk/by-path/pci-0000:01:00.0-nvme-1-part2 \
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
        ("device", device("path", "/dev/md0"), "only whole drives"),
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
