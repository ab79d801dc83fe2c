//! `pollux run-kernel`.

use std::io::Write;
use std::os::unix::net::UnixStream;

use end_to_end::{Pollux, test_kernel, wait_until};

/// Boots the kernel that tests `boot`, with the steps that it should take.
fn kernel(steps: &str) -> Pollux {
    let pollux = Pollux::new("run-kernel").arg(test_kernel("machine"));
    pollux.args(["--append", &format!("do={steps}")])
}

#[test]
fn two_kernels_learn_each_other_s_address() {
    let outcome = kernel("describe")
        .arg("--peer")
        .arg(test_kernel("machine"))
        .run();
    outcome.assert_success();
    let line = |addresses| {
        outcome
            .stdout
            .lines()
            .find(|line| line.contains(addresses))
            .unwrap()
    };
    assert!(line("address=192.0.2.10/24 peer=192.0.2.1 ").starts_with('['));
    assert!(line("address=192.0.2.1/24 peer=192.0.2.10 ").starts_with("peer: ["));
}

#[test]
fn a_failure_a_crash_and_a_hang_each_show_in_the_status() {
    kernel("panic")
        .run()
        .assert_status(1)
        .assert_failure("the kernel failed")
        .assert_printed(" boot::cpu::smp::secondary_start\n");
    let filtered = kernel("describe").arg("describe").run();
    filtered.assert_failure("has no tests to pick from");
    kernel("restart-after-panic,panic")
        .run()
        .assert_failure("the kernel crashed or restarted");
    let hang = kernel("button").args(["--timeout", "1"]).run();
    hang.assert_status(124)
        .assert_failure("the kernel timed out");
}

#[test]
fn the_script_of_a_linux_peer_has_a_say() {
    let script = "until appliance log | grep -q 'cores: 2'; do sleep 0.1; done; echo seen; exit 5";
    let outcome = kernel("describe").script_text(script).run();
    outcome.assert_status(5).assert_failure("the script failed");
    assert_eq!(outcome.stdout, "seen\n");
}

#[test]
fn gdb_holds_the_kernel_until_it_is_told_to_continue() {
    let mut running = kernel("describe").arg("--gdb").with_monitor().start();
    running.await_output("'target remote ");
    let status = running.monitor().execute("query-status", "{}");
    assert!(status.contains("prelaunch"), "{status}");

    let stderr = running.stderr();
    let (_, rest) = stderr.split_once("'target remote ").unwrap();
    let (socket, _) = rest.split_once('\'').unwrap();
    let mut debugger = None;
    wait_until("QEMU listens", || {
        debugger = UnixStream::connect(socket).ok();
        debugger.is_some()
    });
    // "Continue", in the remote protocol.
    debugger.as_ref().unwrap().write_all(b"$c#63").unwrap();
    running.finish().assert_success();
}
