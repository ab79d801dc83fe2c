//! What is applied outlasts a power cut, on the image that the machine booted from.

use std::fs;
use std::path::Path;

use end_to_end::{Pollux, Running, tempdir};
use serde_json::Value;

use crate::{KEY, TOKEN, assert_no_secret, get, pollux, url};

fn config(hosts: &str, more: &str) -> String {
    format!(
        "network.address = '192.0.2.10/24'
        management.token = '{TOKEN}'
        [[subsystem]]
        nqn = 'storage'
        allowed_hosts = [{hosts}]
        namespace = [{{ id = 1, ram = '4MiB' }}]
        {more}"
    )
}

/// `--boot` brings a disk of its own, which is another image. Ours comes first in the boot order.
fn boot(firmware: &str, device: &str, image: &Path, more: &[&str]) -> (Running, String) {
    let drive = format!("if=none,id=image,format=raw,file={}", image.display());
    let device = format!("{device},serial=image,drive=image,bootindex=0");
    let mut lab = Pollux::new("up")
        .config(&config("", ""))
        .args(["--boot", firmware])
        .qemu_args(["-drive", &drive, "-device", &device])
        .qemu_args(more)
        .start();
    lab.await_output("] serving on ");
    let url = url(&mut lab);
    (lab, url)
}

#[test]
fn a_host_that_was_shut_out_stays_out_after_a_power_cut() {
    let folder = tempdir().unwrap();
    let (image, file) = (folder.path().join("img"), folder.path().join("new.toml"));
    let writing = Pollux::new("image").config(&config("'db1', 'db2'", ""));
    writing.arg("--out").arg(&image).run().assert_success();
    let apply = |url: &str, text: &str| {
        fs::write(&file, text).unwrap();
        pollux(url, &["apply", file.to_str().unwrap()])
    };
    let keys = |host| format!("[[host]]\nnqn = '{host}'\nkey = '{KEY}'\n");

    let (lab, url) = boot("bios", "nvme", &image, &[]);
    let exporting =
        "[[subsystem]]\nnqn = 'b'\nallowed_hosts = []\nnamespace = [{ id = 1, drive = 'image' }]";
    apply(&url, &config("'db1'", exporting)).assert_failure("is the boot medium");
    let applied = apply(&url, &config("'db1'", &keys("db1")));
    applied.assert_printed("- access of db2 to storage");
    assert!(applied.stderr.contains("applied and saved"), "{applied}");
    let running = get(&format!("{url}api/v1/config"));
    assert!(running.contains("db1") && !running.contains("db2"));
    drop(lab);

    // The disk moves to another machine, whose CPU has no random number generator.
    let cpu = ["-cpu", "max,la57=off,rdrand=off,rdseed=off"];
    let (lab, url) = boot("uefi", "virtio-blk-pci", &image, &cpu);
    assert_eq!(get(&format!("{url}api/v1/config")), running);
    let status: Value = serde_json::from_str(&pollux(&url, &["status", "--json"]).stdout).unwrap();
    let standing = &status["configuration"];
    assert!(
        standing["booted_from"] == "saved" && standing["unsaved"] == false,
        "{standing}"
    );
    assert!(lab.stdout().contains("no host with a key can connect"));
    apply(&url, &config("'db1'", &(keys("db1") + &keys("db3")))).assert_failure("RDRAND");
    let applied = apply(&url, &config("", &keys("db1")));
    assert!(applied.stderr.contains("applied and saved"), "{applied}");
    assert_no_secret(&lab.stdout());
}
