//! What is applied outlasts a power cut, on the image that the machine booted from.

use std::fs;
use std::path::Path;

use end_to_end::{Pollux, Running, tempdir};
use serde_json::Value;

use crate::{KEY, TOKEN, assert_no_secret, get, pollux, url};

pub fn config(hosts: &str, more: &str) -> String {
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
pub fn boot(firmware: &str, device: &str, image: &Path, more: &[&str]) -> (Running, String) {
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
    // The next machine cannot do TLS.
    let plain = |hosts, keys: &str| format!("management.tls = false\n{}", config(hosts, keys));
    apply(&url, &plain("'db1'", &keys("db1"))).assert_success();
    let running = running + "tls = false\n";
    drop(lab);

    // The disk moves to another machine, whose CPU has no random number generator.
    let cpu = ["-cpu", "max,la57=off,rdrand=off,rdseed=off"];
    let (lab, url) = boot("uefi", "virtio-blk-pci", &image, &cpu);
    let url = url.replace("https:", "http:");
    assert_eq!(get(&format!("{url}api/v1/config")), running);
    let status: Value = serde_json::from_str(&pollux(&url, &["status", "--json"]).stdout).unwrap();
    let standing = &status["configuration"];
    assert!(
        standing["booted_from"] == "saved" && standing["unsaved"] == false,
        "{standing}"
    );
    assert!(lab.stdout().contains("no host with a key can connect"));
    apply(&url, &plain("'db1'", &(keys("db1") + &keys("db3")))).assert_failure("RDRAND");
    apply(&url, &config("'db1'", &keys("db1"))).assert_failure("cannot speak HTTPS");
    let applied = apply(&url, &plain("", &keys("db1")));
    assert!(applied.stderr.contains("applied and saved"), "{applied}");
    assert_no_secret(&lab.stdout());
}

#[test]
fn a_new_token_in_the_boot_file_lets_the_operator_in_and_no_host() {
    const FIRST: &str = "the-token-that-is-old";
    let folder = tempdir().unwrap();
    let (image, file) = (folder.path().join("img"), folder.path().join("new.toml"));
    let first = |hosts| config(hosts, "").replace(TOKEN, FIRST);
    let writing = Pollux::new("image").config(&first("'db1', 'db2'"));
    writing.arg("--out").arg(&image).run().assert_success();

    let (lab, url) = boot("bios", "nvme", &image, &[]);
    fs::write(&file, first("'db1', 'db3'")).unwrap();
    let path = file.to_str().unwrap();
    pollux(&url, &["apply", path, "--token-file", path]).assert_success();
    pollux(&url, &["status"]).assert_failure("does not have this token");
    assert!(!lab.stdout().contains("a wrong token"), "it was sent");
    drop(lab);

    // The file is in the last partition, and the two tokens have one length.
    let mut disk = fs::read(&image).unwrap();
    let mut places = disk.windows(FIRST.len());
    let place = places.rposition(|it| it == FIRST.as_bytes()).unwrap();
    disk[place..][..FIRST.len()].copy_from_slice(TOKEN.as_bytes());
    fs::write(&image, disk).unwrap();

    let (_lab, url) = boot("bios", "nvme", &image, &[]);
    let running = get(&format!("{url}api/v1/config"));
    assert!(
        running.contains(r#"allowed_hosts = ["db1", "db3"]"#),
        "{running}"
    );
}

#[test]
fn apply_refuses_to_undo_or_remove_what_its_caller_has_not_seen() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("new.toml");
    let mut lab = Pollux::new("up").config(&config("", "")).start();
    lab.await_output("] serving on ");
    let url = url(&mut lab);
    let apply = |text: &str, flags: &[&str]| {
        fs::write(&file, text).unwrap();
        let start = ["apply", file.to_str().unwrap(), "--no-save"];
        pollux(&url, &[&start, flags].concat())
    };
    let json = |text: &str| serde_json::from_str::<Value>(text).expect(text);

    let preview = json(&apply(&config("'db1'", ""), &["--dry-run", "--json"]).stdout);
    assert_eq!(preview["changes"][0]["what"], "access of db1 to storage");
    let seen = preview["etag"].as_str().unwrap();
    pollux(&url, &["status"]).assert_printed(seen);
    let applied = apply(&config("'db1'", ""), &["--if-match", seen]);
    assert_eq!(applied.stdout, "+ access of db1 to storage\n");
    assert!(applied.assert_success().stderr.contains("NOT SAVED"));
    apply(&config("'db2'", ""), &["--if-match", seen]).assert_failure("changed since");

    let whole = config("'db1'", "");
    let (cut_off, _) = whole.split_once("[[subsystem]]").unwrap();
    let refused = apply(cut_off, &["--json"]);
    refused.assert_status(1).assert_failure("--force");
    assert_eq!(json(&refused.stdout)["error"], "needs_force");
    assert!(get(&format!("{url}api/v1/config")).contains("db1"));
    assert_eq!(
        json(&apply(cut_off, &["--json", "--force"]).stdout)["applied"],
        true
    );
}
