//! The images of `pollux image` boot, and serve the configuration inside them.
//!
//! `--boot` brings a disk of its own, with another configuration. The image
//! under test comes before it in the boot order.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use end_to_end::{Pollux, tempdir};

const NVME: &str = "nvme,serial=image";
const VIRTIO: &str = "virtio-blk-pci";
const CD: &str = "ide-cd";

fn write_image(path: &Path, config: &str) {
    Pollux::new("image")
        .config(config)
        .arg("--out")
        .arg(path)
        .run()
        .assert_success();
}

fn set_size(path: &Path, size: u64) {
    let file = File::options().create(true).append(true).open(path);
    file.unwrap().set_len(size).unwrap();
}

fn boot(command: &str, firmware: &str, device: &str, image: &Path) -> Pollux {
    let drive = format!("if=none,id=image,format=raw,file={}", image.display());
    let device = format!("{device},drive=image,bootindex=0");
    Pollux::new(command)
        .args(["--boot", firmware])
        .qemu_args(["-drive", &drive, "-device", &device])
}

/// The image is on a larger disk, in a machine with 8 GiB, DHCP, and its drive behind a bridge.
fn serves_io(firmware: &str, device: &str) {
    let config = r#"
        network.address = "dhcp"
        [[subsystem]]
        nqn = "nqn.2026-12.example:image"
        allow_any_host = true
        namespace = [{ id = 1, drive = "data" }]"#;
    let folder = tempdir().unwrap();
    let (image, data) = (folder.path().join("pollux.img"), folder.path().join("data"));
    write_image(&image, config);
    set_size(&image, 20 << 30);
    set_size(&data, 16 << 20);

    let outcome = boot("host", firmware, device, &image)
        .config("network.address = 'dhcp'")
        .args(["--memory", "8GiB"])
        .qemu_args(["-device", "pcie-root-port,id=bridge,chassis=1"])
        .qemu_args([
            "-drive",
            &format!("if=none,id=data,format=raw,file={}", data.display()),
        ])
        .qemu_args(["-device", "nvme,drive=data,serial=data,bus=bridge"])
        .script("image.sh")
        .run();
    outcome.assert_success();
    assert!(fs::read(data).unwrap().starts_with(b"through the image\n"));
}

#[test]
fn serves_io_after_booting_on_seabios_from_virtio() {
    serves_io("bios", VIRTIO);
}

#[test]
fn serves_io_after_booting_on_ovmf_from_nvme() {
    serves_io("uefi", NVME);
}

#[test]
fn boots_from_the_other_media() {
    let folder = tempdir().unwrap();
    let (disk, cd) = (
        folder.path().join("pollux.img"),
        folder.path().join("pollux.iso"),
    );
    for image in [&disk, &cd] {
        write_image(image, "network.address = '192.0.2.77/24'");
    }
    for (firmware, device, image) in [
        ("bios", NVME, &disk),
        ("uefi", VIRTIO, &disk),
        ("bios", CD, &cd),
        ("uefi", CD, &cd),
    ] {
        let mut running = boot("up", firmware, device, image).start();
        running.await_output("] serving on ");
        let console = running.stdout();
        assert!(
            console.contains("] serving on 192.0.2.77"),
            "{firmware}, {device}:\n{console}"
        );
    }
}

#[test]
fn an_image_with_a_secret_is_for_its_owner_alone() {
    let folder = tempdir().unwrap();
    let image = folder.path().join("pollux.img");
    for earlier in [None, Some(0o644)] {
        if let Some(mode) = earlier {
            fs::set_permissions(&image, fs::Permissions::from_mode(mode)).unwrap();
        }
        write_image(&image, "management.token = 'a-secret-of-the-tests'");
        let mode = image.metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
    }
}

#[test]
fn an_image_without_a_configuration_exports_nothing() {
    let folder = tempdir().unwrap();
    let image = folder.path().join("pollux.img");
    let outcome = Pollux::new("image").arg("--out").arg(&image).run();
    assert!(outcome.assert_success().stderr.contains("exports nothing"));
    // The partition that holds pollux.toml.
    let partition = String::from_utf8_lossy(&fs::read(image).unwrap()[55 << 20..]).into_owned();
    assert!(partition.contains("# Nothing is exported") && !partition.contains("subsystem"));
}

#[test]
fn an_empty_configuration_boots_as_far_as_dhcp() {
    for firmware in ["pvh", "bios"] {
        let mut running = Pollux::new("up")
            .args(["--boot", firmware])
            .config("")
            .start();
        running.await_output("] waiting for an address");
        assert!(running.stderr().contains("dnsmasq"));
    }
}

#[test]
fn the_boot_flag_alone_serves_the_lab_s_configuration() {
    for firmware in ["bios", "uefi"] {
        let mut running = Pollux::new("up").args(["--boot", firmware]).start();
        running.await_output("] serving on 192.0.2.10");
        assert_eq!(
            running.stdout().contains("BdsDxe"),
            firmware == "uefi",
            "OVMF's own lines"
        );
    }
}
