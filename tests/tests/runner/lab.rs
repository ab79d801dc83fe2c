//! The lab as its user sees it: the demo, scripts, and what the flags do.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use end_to_end::{Pollux, tempdir};

/// Makes an empty drive, and gives the value of `--drive` for it.
fn drive(path: &Path, size: u64, options: &str) -> String {
    File::create(path).unwrap().set_len(size).unwrap();
    format!("{},{options}", path.display())
}

#[test]
fn the_demo_verifies_its_data_in_32_mib_and_leaves_a_drive_as_it_was() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("drive");
    let contents = b"precious".repeat(1 << 17);
    fs::write(&file, &contents).unwrap();

    let outcome = Pollux::new("demo")
        .args(["--memory", "32MiB", "--drive"])
        .arg(&file)
        .run();
    outcome.assert_success().assert_printed("Wrote 1.0MiB");
    outcome.assert_printed("verified every byte");
    assert!(fs::read(file).unwrap() == contents);
}

#[test]
fn a_script_has_its_tools_its_output_and_its_status() {
    let first = r#"
        network.address = "192.0.2.10/24"
        [[subsystem]]
        nqn = "nqn.2026-12.example:it's-$(first)"
        allow_any_host = true"#;
    let second = r#"
        network = { address = "10.1.2.3/16", mac = "02:00:00:00:00:07" }
        [[subsystem]]
        nqn = "nqn.2026-12.example:second"
        allow_any_host = true
        namespace = [{ id = 1, drive = "S" }]"#;
    let folder = tempdir().unwrap();
    let share = folder.path().join("a share, with a comma");
    fs::create_dir(&share).unwrap();
    fs::write(share.join("in"), "from the workstation").unwrap();
    let file = folder.path().join("a drive, too");

    let outcome = (Pollux::new("host").config(first).config(second))
        .args(["--drive", &drive(&file, 1 << 20, "serial=S,appliance=1")])
        .share(&share)
        .script("lab.sh")
        .run();
    outcome
        .assert_status(7)
        .assert_failure("to standard error\n");
    assert!(outcome.stdout == format!("one\r\n\0two{}", "x".repeat(300_000)));
    assert_eq!(fs::read(share.join("out")).unwrap(), b"from the host\n");
    assert!(fs::read(file).unwrap().starts_with(b"on the drive\n"));
}

#[test]
fn the_linux_target_follows_the_configuration() {
    let config = r#"
        network.address = "192.0.2.10/24"
        port = [{ service = 4421 }]
        referral = [{ address = "192.0.2.77" }]
        [[subsystem]]
        nqn = "nqn.2026-12.example:ours"
        allowed_hosts = ["nqn.2026-12.example.pollux:host"]
        controller_ids = [100, 100]
        serial = "S1"
        model = "It's $mine"
        namespace = [
            { id = 1, ram = "8MiB", uuid = "00112233-4455-6677-8899-aabbccddeeff" },
            { id = 2, ram = "1536" },
            { id = 3, ram = "12KiB", block_size = 4096 },
            { id = 4, drive = "N" },
            { id = 5, drive = "V" },
        ]
        [[subsystem]]
        nqn = "nqn.2026-12.example:theirs"
        allowed_hosts = ["nqn.2026-12.example:stranger"]"#;
    let folder = tempdir().unwrap();
    let (nvme, virtio) = (folder.path().join("nvme"), folder.path().join("virtio"));

    let outcome = (Pollux::new("host")
        .args(["--target", "linux"])
        .config(config))
    .args(["--drive", &drive(&nvme, 1 << 20, "serial=N")])
    .args(["--drive", &drive(&virtio, 2 << 20, "serial=V,bus=virtio")])
    .script("linux_target.sh")
    .run();
    outcome.assert_success();
    assert!(fs::read(nvme).unwrap().starts_with(b"namespace 4"));
    assert!(fs::read(virtio).unwrap().starts_with(b"namespace 5"));
}

#[test]
fn up_forwards_nvme_over_tcp_to_the_loopback_address() {
    let mut running = Pollux::new("up").args(["--fabric", "none"]).start();
    running.await_output("] serving on 192.0.2.10:4420 over TCP");
    let said = running.stdout();
    let (_, rest) = said
        .split_once("nvme connect -t tcp -a 127.0.0.1 -s ")
        .unwrap();
    let port: u16 = rest.split_once(' ').unwrap().0.parse().unwrap();
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    // An ICReq, and its ICResp.
    let mut pdu = [0; 128];
    (pdu[2], pdu[4]) = (128, 128);
    stream.write_all(&pdu).unwrap();
    stream.read_exact(&mut pdu).unwrap();
    assert_eq!(pdu[..8], [1, 0, 128, 0, 128, 0, 0, 0]);
}

#[test]
fn up_shows_the_console_until_the_power_button() {
    let size = ["--cores", "3", "--memory", "700MiB"];
    let mut running = Pollux::new("up").args(size).with_monitor().start();
    running.await_output("] serving on 192.0.2.10");
    let mut monitor = running.monitor();
    let cores = monitor.execute("query-cpus-fast", "{}");
    assert_eq!(cores.matches("cpu-index").count(), 3);
    let memory = monitor.execute("query-memory-size-summary", "{}");
    assert!(memory.contains(&(700 << 20).to_string()), "{memory}");
    monitor.execute("system_powerdown", "{}");

    let outcome = running.finish();
    outcome.assert_success().assert_printed("vfio-user-pci");
    assert!(
        outcome.stderr.contains("the appliance powered off"),
        "{outcome}"
    );
}
