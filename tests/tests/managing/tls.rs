//! `pollux` and Chromium against the firmware's TLS, and against each way that it can be set.

use std::fs;

use end_to_end::{Pollux, Running, tempdir};

use crate::browser::Browser;
use crate::{TOKEN, certificate, pollux, pollux_with, url};

const READER: &str = "s3cret-of-a-reader";
const NEXT: &str = "s3cret-token-that-is-next";

fn config(token: &str, more: &str) -> String {
    format!(
        "network.address = '192.0.2.10/24'
        [management]
        token = '{token}'
        read_token = '{READER}'
        {more}"
    )
}

fn up(qemu_args: &[&str]) -> (Running, String) {
    let lab = Pollux::new("up").config(&config(TOKEN, ""));
    let mut lab = lab.args(["--cores", "1"]).qemu_args(qemu_args).start();
    lab.await_output("] serving on ");
    let url = url(&mut lab);
    (lab, url)
}

#[test]
fn pollux_verifies_by_either_token_and_never_falls_back() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("new.toml");
    let path = file.to_str().unwrap();
    let apply = |token, to: &str, text: String| {
        fs::write(&file, text).unwrap();
        pollux_with(token, to, &["apply", path, "--no-save"])
    };
    let (lab, url) = up(&[]);
    let address = url.strip_prefix("https://").unwrap();
    let plain = format!("http://{address}");

    pollux(address, &["status"]).assert_success();
    pollux_with(READER, address, &["logs"]).assert_printed("for https");
    pollux_with(READER, address, &["config"]).assert_failure("read token");
    pollux_with(NEXT, address, &["reboot"]).assert_failure("does not have this token");
    pollux(&plain, &["status"]).assert_failure("leave http:// out");

    // The reader's certificate verifies in a browser too, and outlasts a change of the other token.
    let mut browser = Browser::start(&certificate(READER));
    assert!(browser.open(&url).is_null());
    apply(TOKEN, address, config(NEXT, "")).assert_printed("a new token");
    pollux(address, &["status"]).assert_failure("does not have this token");
    assert!(browser.open(&format!("{url}status.css")).is_null());
    let stale = Browser::start(&certificate(TOKEN)).open(&url);
    assert_eq!(stale, "net::ERR_CERT_AUTHORITY_INVALID");

    apply(NEXT, address, config(NEXT, "tls = false")).assert_printed("tls = false (was true)");
    pollux_with(NEXT, address, &["status"]).assert_failure("use --to http://");
    pollux_with(NEXT, &plain, &["status"]).assert_success();
    pollux(address, &["status", "--config", path]).assert_success();
    pollux(&url, &["status", "--config", path]).assert_failure("does not speak TLS");
    apply(NEXT, address, config(NEXT, "")).assert_failure("does not speak TLS");
    apply(NEXT, &plain, config(NEXT, "")).assert_printed("tls = true (was false)");
    pollux_with(NEXT, address, &["status"]).assert_success();
    assert!(!lab.stdout().contains("a wrong token"), "one was sent");
}

#[test]
fn a_cpu_without_rdrand_serves_hosts_and_makes_no_handshake() {
    let (lab, url) = up(&["-cpu", "max,la57=off,rdrand=off,rdseed=off"]);
    assert!(lab.stdout().contains("management cannot speak HTTPS"));
    pollux(&url, &["status"]).assert_failure("RDRAND");
}

/// `ring` picks other code where the CPU has no AES or SHA instructions.
#[test]
fn a_plain_cpu_makes_handshakes_too() {
    let (_lab, url) = up(&["-cpu", "qemu64,rdrand=on"]);
    pollux(&url, &["status"]).assert_success();
}
