//! The driver in test kernels, against Linux and against itself.

use std::fs;
use std::os::unix::fs::PermissionsExt;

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
    let outcome = two_kernels("self-test")
        .args(["--append", "doorbells=extended"])
        .run();
    outcome
        .assert_success()
        .assert_printed("end of report: 18 hold, 0 differ");
}

#[test]
fn the_self_test_breaks_just_the_rules_that_it_means_to() {
    // The same model, with its complaints going to a file and not to the runner.
    let folder = end_to_end::tempdir().unwrap();
    let (model, log) = (folder.path().join("model"), folder.path().join("log"));
    fs::write(
        &model,
        "#!/bin/sh\nexec \"/proc/$PPID/exe\" serve-model \"$@\" >\"$LOG\" 2>&1\n",
    )
    .unwrap();
    fs::set_permissions(&model, fs::Permissions::from_mode(0o755)).unwrap();
    let provoking = two_kernels("self-test").args(["--append", "provoke=yes", "--model"]);
    let outcome = provoking.arg(model).env("LOG", &log).run();
    outcome
        .assert_success()
        .assert_printed("end of report: 24 hold, 0 differ");

    let log = fs::read_to_string(log).unwrap();
    let rules: Vec<_> = log
        .lines()
        .filter_map(|line| line.split(' ').nth(2))
        .collect();
    let expected =
        "ReadSink: RemoteAccess: RemoteAccess: ReceiveTooShort: FastRegistration: LocalAccess:";
    assert_eq!(rules.join(" "), expected, "{log}");
}
