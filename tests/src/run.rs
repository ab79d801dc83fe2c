//! One run of `pollux`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use tempfile::TempDir;

use crate::{Monitor, build};

/// Only there to end a hang. The first run also sets up the lab.
const TIMEOUT: Duration = Duration::from_secs(15 * 60);
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts");
const MONITOR_SOCKET: &str = "monitor";

/// Polls until `condition` holds, and panics if it never does.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_at_most(TIMEOUT, what, condition);
}

#[track_caller]
fn wait_at_most(timeout: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < timeout, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A command line for `pollux`.
#[must_use]
pub struct Pollux {
    command: Command,
    files: TempDir,
    configs: usize,
}

/// For a program that runs `pollux` in its turn, as Cargo does in a kernel's project.
impl From<Command> for Pollux {
    fn from(mut command: Command) -> Self {
        command.stdin(Stdio::null());
        let files = tempfile::tempdir().unwrap();
        Self {
            command,
            files,
            configs: 0,
        }
    }
}

impl Pollux {
    /// Starts with a command's name, such as `host`.
    pub fn new(name: &str) -> Self {
        Self::from(Command::new(build::pollux_binary())).arg(name)
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Adds arguments.
    pub fn args(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        arguments.into_iter().fold(self, Self::arg)
    }

    /// Adds each argument with `--qemu-arg`.
    pub fn qemu_args(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        arguments
            .into_iter()
            .fold(self, |this, each| this.arg("--qemu-arg").arg(each))
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Adds `--config` with a file that holds `text`.
    pub fn config(mut self, text: &str) -> Self {
        let name = format!("config{}.toml", self.configs);
        self.configs += 1;
        self.file("--config", &name, text)
    }

    /// Adds `--script` with a file of `tests/scripts`, after that folder's `common.sh`.
    pub fn script(self, name: &str) -> Self {
        let read = |name| fs::read_to_string(Path::new(SCRIPTS).join(name)).unwrap();
        // One line for the whole prelude, so that line numbers in errors are the file's own.
        let prelude = read("common.sh").replace('\\', r"\\").replace('\'', r"\'");
        self.script_text(&format!(
            "eval $'{}'; {}",
            prelude.replace('\n', r"\n"),
            read(name)
        ))
    }

    /// Adds `--script` with just this text.
    pub fn script_text(self, text: &str) -> Self {
        self.file("--script", "script.sh", text)
    }

    /// Adds `--share`.
    pub fn share(self, folder: impl AsRef<Path>) -> Self {
        self.arg("--share").arg(folder.as_ref())
    }

    /// Gives the appliance's QEMU a socket for [`Running::monitor`].
    pub fn with_monitor(self) -> Self {
        let socket = self.files.path().join(MONITOR_SOCKET);
        self.qemu_args([
            "-qmp",
            &format!("unix:{},server=on,wait=off", socket.display()),
        ])
    }

    fn file(self, flag: &str, name: &str, text: &str) -> Self {
        let path = self.files.path().join(name);
        fs::write(&path, text).unwrap();
        self.arg(flag).arg(path)
    }

    /// Runs it to its end.
    pub fn run(self) -> Outcome {
        self.start().finish()
    }

    /// Starts it, once no other test is running one.
    pub fn start(mut self) -> Running {
        let turn = File::create(build::target_folder().join("end-to-end.lock")).unwrap();
        turn.lock().unwrap();
        let create = |name| File::create(self.files.path().join(name)).unwrap();
        self.command
            .stdout(create("stdout"))
            .stderr(create("stderr"));
        let child = self.command.spawn().unwrap();
        Running {
            child,
            files: self.files,
            _turn: turn,
        }
    }
}

/// A running `pollux`. Dropping it kills it.
pub struct Running {
    child: Child,
    files: TempDir,
    _turn: File,
}

impl Running {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// Waits until its standard output or error holds `text`.
    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        let mut found = false;
        wait_until(&format!("pollux prints {text:?}"), || {
            let ended = self.child.try_wait().unwrap().is_some();
            found = self.stdout().contains(text) || self.stderr().contains(text);
            found || ended
        });
        assert!(found, "pollux never printed {text:?}\n{}", self.outcome());
    }

    /// Connects to the appliance's QEMU. It needs [`Pollux::with_monitor`].
    pub fn monitor(&self) -> Monitor {
        Monitor::connect(&self.path(MONITOR_SOCKET))
    }

    /// Waits for its end.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.finish_within(TIMEOUT)
    }

    /// The same for a run that may take longer.
    #[track_caller]
    pub fn finish_within(mut self, timeout: Duration) -> Outcome {
        let has_ended = || self.child.try_wait().unwrap().is_some();
        wait_at_most(timeout, "pollux ends", has_ended);
        self.outcome()
    }

    fn outcome(&mut self) -> Outcome {
        let status = self.child.wait().unwrap();
        Outcome {
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.child.kill();
            // The test harness shows this only for a test that fails.
            eprintln!("pollux was still running\n{}", self.outcome());
        }
    }
}

/// What a run of `pollux` left.
#[must_use]
pub struct Outcome {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Outcome {
    /// Checks that it succeeded.
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        self.assert_status(0)
    }

    /// Checks its exit status.
    #[track_caller]
    pub fn assert_status(&self, status: i32) -> &Self {
        assert!(
            self.status.code() == Some(status),
            "expected status {status}\n{self}"
        );
        self
    }

    /// Checks that it failed, and that its standard error holds `text`.
    #[track_caller]
    pub fn assert_failure(&self, text: &str) -> &Self {
        assert!(!self.status.success(), "expected a failure\n{self}");
        assert!(
            self.stderr.contains(text),
            "expected the complaint {text:?}\n{self}"
        );
        self
    }

    /// Checks that its standard output holds `text`.
    #[track_caller]
    pub fn assert_printed(&self, text: &str) -> &Self {
        assert!(
            self.stdout.contains(text),
            "expected the output {text:?}\n{self}"
        );
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            status,
            stdout,
            stderr,
        } = self;
        write!(f, "--- {status}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
