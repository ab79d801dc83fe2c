//! The driver in test kernels, against Linux and against itself.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use end_to_end::{Pollux, test_kernel};

const LINUX_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/linux");

fn kernel(name: &str) -> Pollux {
    let patience = ["--timeout", "600"];
    Pollux::new("run-kernel")
        .arg(test_kernel(name))
        .args(patience)
}

fn two_kernels(name: &str) -> Pollux {
    kernel(name).arg("--peer").arg(test_kernel(name))
}

#[test]
fn rping_and_every_user_space_request_cross_to_linux_and_back() {
    cross_to_linux("iwarp");
}

#[test]
#[ignore = "sets up a second Linux kernel"]
fn roce_connections_are_made_to_linux_and_from_it() {
    cross_to_linux("roce");
}

fn cross_to_linux(fabric: &str) {
    let outcome = kernel("verbs")
        .args(["--fabric", fabric])
        .args(["--append", "with=linux", "--script"])
        .arg(format!("{LINUX_FILES}/linux-peer.sh"))
        .share(LINUX_FILES)
        .run();
    outcome
        .assert_success()
        .assert_printed("rping served the kernel")
        .assert_printed("rping verified the kernel's answers")
        .assert_printed("pyverbs checked 58 work requests");
}

#[test]
fn two_kernels_use_every_request_interrupts_and_the_deepest_qp_in_scattered_frames() {
    // A card with no adapter comes first on the bus, and the partner has only the legacy interface.
    // It takes its receive buffers in one piece, and wants headers apart in what it sends.
    let cards = "-device virtio-net-pci,romfile= -global virtio-net-pci.disable-modern=on \
                 -global virtio-net-pci.any_layout=off";
    let outcome = two_kernels("verbs")
        .args(["--append", "with=kernel", "--memory", "32MiB"])
        .qemu_args(cards.split(' '))
        .run();
    outcome
        .assert_success()
        .assert_printed("58 work requests crossed")
        .assert_printed("fast registrations were invalidated in all three ways")
        .assert_printed("armed CQs interrupted, and only those")
        .assert_printed(
            "36864 WQEs in scattered frames: 576 straddled pages, and 2 the ring's end",
        );
}

#[test]
fn the_driver_runs_without_boot_at_addresses_that_are_not_the_bus_s() {
    let outcome = kernel("standalone").run();
    outcome
        .assert_success()
        .assert_printed("wrote from 0xffff8000");
}

#[test]
fn the_self_test_finds_that_the_model_is_as_assumed() {
    for (fabric, doorbells, held) in [("iwarp", "extended", 20), ("roce", "common", 21)] {
        let outcome = two_kernels("self-test")
            .args(["--fabric", fabric, "--append"])
            .arg(format!("doorbells={doorbells}"))
            .run();
        outcome
            .assert_success()
            .assert_printed("holds: 41: an inline send")
            .assert_printed(&format!("end of report: {held} hold, 0 differ"));
    }
}

/// A program in `folder` that runs the usual model, with `more` after `serve-model`.
fn model_with(folder: &Path, more: &str) -> PathBuf {
    let model = folder.join("model");
    let script = format!("#!/bin/sh\nexec \"/proc/$PPID/exe\" serve-model {more}\n");
    fs::write(&model, script).unwrap();
    fs::set_permissions(&model, fs::Permissions::from_mode(0o755)).unwrap();
    model
}

#[test]
fn a_dead_function_with_the_same_address_is_passed_over() {
    let folder = end_to_end::tempdir().unwrap();
    let socket = folder.path().join("dead");
    // The MAC address follows the comma of the first `--function`.
    let model = model_with(folder.path(), r#"--dead-function "$DEAD,${2##*,}" "$@""#);
    let socket_json = format!(r#"{{"type":"unix","path":{socket:?}}}"#);
    let device = format!(r#"{{"driver":"vfio-user-pci","addr":"5","socket":{socket_json}}}"#);
    let outcome = kernel("self-test")
        .args(["--append", "alone=yes", "--model"])
        .arg(model)
        .env("DEAD", &socket)
        .qemu_args(["-device", &device])
        .run();
    outcome
        .assert_success()
        .assert_printed("0000:00:05.0 has no version")
        .assert_printed(" 0 differ");
}

#[test]
fn the_self_test_breaks_just_the_rules_that_it_means_to() {
    // The same model, with its complaints going to a file and not to the runner.
    let folder = end_to_end::tempdir().unwrap();
    let log = folder.path().join("log");
    let model = model_with(folder.path(), r#""$@" >"$LOG" 2>&1"#);
    let provoking = two_kernels("self-test").args(["--append", "provoke=yes", "--model"]);
    let outcome = provoking.arg(model).env("LOG", &log).run();
    outcome
        .assert_success()
        .assert_printed("end of report: 26 hold, 0 differ");

    let log = fs::read_to_string(log).unwrap();
    let rules: Vec<_> = log
        .lines()
        .filter_map(|line| line.split(' ').nth(2))
        .collect();
    let expected =
        "ReadSink: RemoteAccess: RemoteAccess: ReceiveTooShort: FastRegistration: LocalAccess:";
    assert_eq!(rules.join(" "), expected, "{log}");
}
