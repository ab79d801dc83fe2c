//! QEMU's NVMe and virtio drives, served to the Linux host.

mod shelf;
mod write_log;

use std::fs;

use shelf::{NVME, Shelf, VIRTIO};

const MIB: u64 = 1 << 20;
const TIB: u64 = 1 << 40;
const BUSES: [(&str, &str); 2] = [("nvme", NVME), ("virtio", VIRTIO)];
const LARGE_BLOCKS: &str = "logical_block_size=4096,physical_block_size=4096";

#[test]
fn file_systems_survive_a_power_cut_and_other_drives_are_left_alone() {
    let mut shelf = Shelf::new();
    // QEMU reads this file at each power-on, so the script can move the drives.
    let slots = shelf.path("slots.cfg");
    let mut devices = String::new();
    let mut slot = 0x10..;
    for (bus, device) in BUSES {
        for (kind, slot) in ["ext4", "xfs"].into_iter().zip(&mut slot) {
            let name = format!("{kind}-{bus}");
            shelf.medium(&name, 320 * MIB).export(&name, "");
            devices += &format!(
                "[device]\ndriver = \"{device}\"\ndrive = \"{name}\"\n\
                 serial = \"{name}\"\naddr = \"{slot:x}\"\n"
            );
        }
    }
    fs::write(&slots, devices).unwrap();
    shelf.qemu("-readconfig", slots.to_str().unwrap());

    let contents: Vec<_> = (0..MIB).map(|index| (index % 251) as u8).collect();
    let mut bystanders = Vec::new();
    for (bus, device) in BUSES {
        for serial in [&format!("unnamed-{bus}"), "twin"] {
            let name = format!("bystander{}", bystanders.len());
            shelf.medium(&name, MIB);
            shelf.qemu("-device", &format!("{device},drive={name},serial={serial}"));
            let file = shelf.path(&format!("{name}.img"));
            fs::write(&file, &contents).unwrap();
            bystanders.push(file);
        }
    }
    shelf.export("twin", "").export("absent", "");

    shelf.host("power-cut.sh").run().assert_success();
    for file in bystanders {
        assert!(fs::read(&file).unwrap() == contents, "{file:?} has changed");
    }
}

#[test]
fn writes_are_durable_when_promised_and_errors_reach_the_host() {
    // The sectors that `durability.sh` writes to, and each flush that must follow.
    let modes = [
        (
            false,
            "0 flush 1 flush 2 flush 3 flush 4 flush 5 flush 6 flush 7 flush 8 flush 9 flush 10 flush",
        ),
        (
            true,
            "0 1 2 flush 3 flush 4 flush 5 flush 6 7 flush 8 flush 9 10 flush",
        ),
    ];
    let mut shelf = Shelf::new();
    let mut logs = Vec::new();
    for (bus, device) in BUSES {
        for (write_back, expected) in modes {
            let name = format!("logged-{bus}-{write_back}");
            let log = shelf.create(&format!("{name}.log"), 0);
            let logger =
                format!("driver=blklogwrites,log.filename={log},log-super-update-interval=1,file");
            shelf.medium_under(&name, MIB, &logger).drive(device, &name);
            shelf.export(&name, &format!("write_back = {write_back}"));
            logs.push((shelf.path(&format!("{name}.log")), expected));
        }
    }
    for (bus, device) in BUSES {
        let bad_sectors = [
            "event=read_aio iotype=read sector=1000",
            "event=write_aio iotype=write sector=1100",
            "event=write_aio iotype=write sector=1200 once=on",
        ];
        let bad_cache = ["event=flush_to_disk iotype=flush"];
        for (kind, faults) in [("sectors", &bad_sectors[..]), ("cache", &bad_cache)] {
            let name = format!("bad-{kind}-{bus}");
            shelf.medium_under(&name, MIB, &failing(faults));
            shelf.drive(device, &name).export(&name, "");
        }
    }

    shelf.host("durability.sh").run().assert_success();
    for (log, expected) in logs {
        assert_eq!(write_log::summary(&log), expected, "{log:?}");
    }
}

/// Block drivers that give an I/O error for each fault, a list of `blkdebug` settings.
fn failing(faults: &[&str]) -> String {
    let mut drivers = String::from("driver=raw,file.driver=blkdebug,");
    for (index, fault) in faults.iter().enumerate() {
        for setting in fault.split(' ') {
            drivers += &format!("file.inject-error.{index}.{setting},");
        }
    }
    drivers + "file.image"
}

#[test]
fn drives_of_every_shape_hold_data_where_it_belongs() {
    let mut shelf = Shelf::new();
    // One queue for three polling cores, and transfers of at most 8 KiB.
    shelf.qemu(
        "-device",
        "nvme,serial=narrow,max_ioqpairs=1,mdts=1,smart_critical_warning=4",
    );
    for (id, format) in [
        (2, "logical_block_size=512"),
        (9, LARGE_BLOCKS),
        (10, "ms=8"),
    ] {
        shelf.medium(&format!("narrow{id}"), 3 * TIB);
        shelf.qemu(
            "-device",
            &format!("nvme-ns,drive=narrow{id},nsid={id},{format}"),
        );
    }
    shelf
        .export("narrow", "drive_namespace = 2")
        .export("narrow", "drive_namespace = 9");
    for (name, options) in [
        ("wide", format!("{VIRTIO},num-queues=4,{LARGE_BLOCKS}")),
        (
            "legacy",
            format!(
                "{VIRTIO},disable-modern=on,num-queues=1,queue-size=16,physical_block_size=4096,opt_io_size=65536"
            ),
        ),
        (
            "bare",
            format!("{VIRTIO},discard=off,write-zeroes=off,seg-max-adjust=off,num-queues=2"),
        ),
    ] {
        shelf
            .medium(name, 3 * TIB)
            .drive(&options, name)
            .export(name, "");
    }
    shelf.export("absent", "");
    shelf.qemu("-device", "virtio-scsi-pci");
    shelf.qemu("-global", "virtio-net-pci.disable-modern=on");

    let host = shelf.host("shapes.sh").args(["--cores", "4"]);
    host.run().assert_success();
}

#[test]
fn each_command_has_its_effect_and_its_errors() {
    let mut shelf = Shelf::new();
    for (name, device) in BUSES {
        shelf
            .medium(name, 64 * MIB)
            .drive(device, name)
            .export(name, "");
    }
    shelf.medium("locked", MIB).drive(NVME, "locked");
    shelf.export("locked", "read_only = true");
    shelf.medium_under("protected", MIB, "readonly=on,driver=raw,file");
    shelf.drive(VIRTIO, "protected").export("protected", "");
    shelf.host("commands.sh").run().assert_success();
}

#[test]
fn partitions_and_volumes_that_linux_made_are_served_with_their_data() {
    let mut shelf = Shelf::new();
    let wide = format!("{VIRTIO},{LARGE_BLOCKS}");
    for (name, device) in [
        ("parted", NVME),
        ("wide", &wide),
        ("pv0", NVME),
        ("pv1", VIRTIO),
    ] {
        shelf.medium(name, 32 * MIB).drive(device, name);
    }
    shelf
        .export("parted", "partition = 1")
        .export(
            "parted",
            "partition = '0a1b2c3d-0000-4000-8000-000000000002'",
        )
        .export("wide", "partition = 1");
    for name in "linear striped pieced locked origin snap raid thin pool".split(' ') {
        shelf.namespace(&format!("volume = 'vg0/{name}'"));
    }
    shelf.volume_group("vg0", &["pv0", "pv1"]);
    shelf
        .share("drives/lvm.sh")
        .host("volumes.sh")
        .run()
        .assert_success();
}

#[test]
fn twenty_tenants_share_volumes_that_linux_accepts_while_drives_come_grow_and_go() {
    let mut shelf = Shelf::new();
    let mut pollux = shelf.manage().share("drives/lvm.sh").host("tenants.sh");
    for (name, bus) in [("one", "nvme"), ("two", "virtio")] {
        let file = shelf
            .create(&format!("{name}.img"), 128 * MIB)
            .replace(",,", ",");
        pollux = pollux.args(["--drive", &format!("{file},serial={name},bus={bus}")]);
    }
    pollux.run().assert_success();
}
