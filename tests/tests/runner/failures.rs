//! Whatever goes wrong, the runner names it, fails, and leaves nothing behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use end_to_end::{Outcome, Pollux, TempDir, pollux_binary, tempdir, test_kernel, wait_until};
use rustix::process::{Pid, Signal, kill_process};

/// A temporary folder for one run. Its name in their environment marks all that run's processes.
struct Traces(TempDir);

impl Traces {
    fn of(pollux: Pollux) -> (Pollux, Self) {
        let folder = tempdir().unwrap();
        (pollux.env("TMPDIR", folder.path()), Self(folder))
    }

    /// Each process of the run, with its command line.
    fn processes(&self) -> Vec<(u32, String)> {
        let mark = format!("TMPDIR={}\0", self.0.path().display());
        let marked = |entry: fs::DirEntry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            let read = |name| fs::read_to_string(entry.path().join(name)).ok();
            read("environ")?
                .contains(&mark)
                .then_some((id, read("cmdline")?))
        };
        fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(marked)
            .collect()
    }

    /// Waits for the process with `word` in its command line.
    fn find(&self, word: &str) -> u32 {
        let mut found = None;
        wait_until(&format!("a process has {word:?}"), || {
            found = self
                .processes()
                .into_iter()
                .find(|(_, line)| line.contains(word));
            found.is_some()
        });
        found.unwrap().0
    }

    fn assert_none_stay(&self) {
        wait_until("every process has gone", || self.processes().is_empty());
        assert_eq!(fs::read_dir(self.0.path()).unwrap().count(), 0);
    }
}

const APPLIANCE_QEMU: &str = "appliance0.console";

/// Sends `signal` to a process of a whole lab, or to the runner.
fn disturb(victim: Option<&str>, signal: Signal) -> Outcome {
    let (pollux, traces) = Traces::of(Pollux::new("host").script_text("sleep 1000"));
    let running = pollux.start();
    // The appliance starts last.
    traces.find(APPLIANCE_QEMU);
    let id = victim.map_or(running.id(), |word| traces.find(word));
    kill_process(Pid::from_raw(id.cast_signed()).unwrap(), signal).unwrap();
    let outcome = running.finish();
    traces.assert_none_stay();
    outcome
}

#[test]
fn ctrl_c_ends_everything() {
    disturb(None, Signal::INT)
        .assert_status(130)
        .assert_failure("interrupted");
}

#[test]
fn a_killed_runner_takes_everything_with_it() {
    assert_eq!(disturb(None, Signal::KILL).status.code(), None);
}

#[test]
fn a_part_that_dies_is_named() {
    for (victim, signal, name) in [
        ("serve-model", Signal::KILL, "the adapter model"),
        (APPLIANCE_QEMU, Signal::KILL, "the QEMU of the appliance"),
        // QEMU then exits with 0, just as after a power-off.
        (APPLIANCE_QEMU, Signal::TERM, "the QEMU of the appliance"),
        ("host.console", Signal::KILL, "the QEMU of the Linux host"),
        (
            "host-root\0--shared-dir",
            Signal::KILL,
            "the file server of the Linux host",
        ),
    ] {
        disturb(Some(victim), signal).assert_failure(&format!("pollux: {name} failed"));
    }
}

/// Runs `pollux up` with a shell script as the model. `"$POLLUX" serve-model` is the real one.
fn up_with_model(script: &str) -> Outcome {
    let folder = tempdir().unwrap();
    let model = folder.path().join("model");
    fs::write(&model, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&model, Permissions::from_mode(0o755)).unwrap();
    let (pollux, traces) = Traces::of(Pollux::new("up").env("POLLUX", pollux_binary()));
    let outcome = pollux.arg("--model").arg(model).run();
    traces.assert_none_stay();
    outcome
}

#[test]
fn a_violation_on_either_stream_fails_the_command() {
    for stream in [1, 2] {
        // Without `exec`, the real model is a grandchild, and must go all the same.
        let script = format!(r#"echo "VIOLATION of $1" >&{stream}; "$POLLUX" serve-model "$@""#);
        let outcome = up_with_model(&script);
        outcome.assert_failure("VIOLATION of --function\n");
        outcome.assert_failure("break the adapter's rules");
    }
}

#[test]
fn a_model_that_does_not_start_is_quoted() {
    let outcome = up_with_model("echo no luck; exit 3");
    outcome.assert_failure("the adapter model failed (exit status: 3)\n    no luck");
}

#[test]
fn what_stops_the_firmware_is_one_message() {
    let folder = tempdir().unwrap();
    let bad = folder.path().join("bad.toml");
    fs::write(&bad, "[netwrok]").unwrap();
    let host = || Pollux::new("host").script_text("echo the script ran");
    for (pollux, complaint) in [
        // The runner would refuse this file itself, so go around it.
        (
            host().qemu_args(["-initrd", bad.to_str().unwrap()]),
            "configuration: line 1",
        ),
        (
            host().qemu_args(["-global", "vfio-user-pci.x-pci-vendor-id=0x1234"]),
            "no erdma adapter",
        ),
        (host().args(["--memory", "64MiB"]), "memory"),
    ] {
        let outcome = pollux.run();
        outcome
            .assert_failure("pollux: the appliance stopped: ")
            .assert_failure(complaint);
        assert!(
            outcome.stderr.matches("stopped").count() == 1 && outcome.stdout.is_empty(),
            "{outcome}"
        );
    }
}

#[test]
fn a_panic_fails_the_command() {
    let kernel = test_kernel("machine");
    let swap = [
        "-kernel",
        kernel.to_str().unwrap(),
        "-append",
        "do=restart-after-panic,panic",
    ];
    let outcome = Pollux::new("up").qemu_args(swap).run();
    outcome
        .assert_failure("the appliance panicked")
        .assert_failure("] panic: ");
}

#[test]
fn qemu_refuses_a_bad_argument_in_its_own_words() {
    let outcome = Pollux::new("up").qemu_args(["-no-such-option"]).run();
    outcome.assert_failure("the QEMU of the appliance failed");
    outcome.assert_failure("-no-such-option: invalid option");
}

#[test]
fn a_mirror_without_debian_is_named_with_the_cure() {
    // The temporary folder may be too small for a cache.
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let outcome = Pollux::new("demo")
        .env("POLLUX_CACHE", folder.path().join("cache"))
        .env("POLLUX_MIRROR", format!("file:{}", folder.path().display()))
        .run();
    outcome.assert_failure("check the network, or set POLLUX_MIRROR");
}
