//! Child processes that cannot outlive the runner.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::{interrupt, tail};

/// How long a process gets to end by itself before it is killed.
const GRACE: Duration = Duration::from_secs(3);
/// How long a server gets to create its socket.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(60);
/// A socket's whole path must fit in 108 bytes.
const LONGEST_TEMP_DIR: usize = 50;

/// A process group with a private folder. Both end with this value or with the runner.
pub(crate) struct Group {
    reaper: Child,
    folder: PathBuf,
}

impl Group {
    pub(crate) fn new() -> Result<Self> {
        let parent = temp_dir();
        let folder = tempfile::Builder::new()
            .prefix("pollux-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&parent)
            .with_context(|| format!("cannot write in {}: set TMPDIR", parent.display()))?;
        let reaper = Command::new("/bin/sh")
            .args(["-c", include_str!("reaper.sh"), "pollux-reaper"])
            .arg(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start /bin/sh")?;
        let folder = folder.keep();
        Ok(Self { reaper, folder })
    }

    /// A path in the group's folder.
    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    /// Starts a process. All its output is added to the file `log` of the group's folder.
    pub(crate) fn spawn(&self, name: &str, log: &str, command: &mut Command) -> Result<Part> {
        command.stdin(Stdio::null()).stdout(self.open_log(log)?);
        self.spawn_redirected(name, log, command)
    }

    /// Like [`Self::spawn`], when the caller has set standard input and output.
    pub(crate) fn spawn_redirected(
        &self,
        name: &str,
        log: &str,
        command: &mut Command,
    ) -> Result<Part> {
        let child = command
            .stderr(self.open_log(log)?)
            .process_group(Pid::from_child(&self.reaper).as_raw_nonzero().get())
            .spawn()
            .with_context(|| format!("cannot start {name} ({:?})", command.get_program()))?;
        let (name, log) = (name.to_owned(), self.path(log));
        Ok(Part { name, child, log })
    }

    pub(crate) fn open_log(&self, name: &str) -> Result<File> {
        Ok(File::options()
            .create(true)
            .append(true)
            .open(self.path(name))?)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // This closes the reaper's input first, which is its signal.
        let _ = self.reaper.wait();
    }
}

/// The temporary folder, unless its name would not do in a socket's address or a list of options.
fn temp_dir() -> PathBuf {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
    let usable = |name: &str| name.len() <= LONGEST_TEMP_DIR && name.chars().all(plain);
    Some(env::temp_dir())
        .filter(|folder| folder.is_absolute() && folder.to_str().is_some_and(usable))
        .unwrap_or_else(|| "/tmp".into())
}

/// One process, with the name by which the user knows it. Dropping it stops it.
pub(crate) struct Part {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Part {
    pub(crate) fn input(&mut self) -> Option<&mut ChildStdin> {
        self.child.stdin.as_mut()
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// How the process ended, if it has.
    pub(crate) fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// Says that the process ended so, with its last words.
    pub(crate) fn failure(&self, status: ExitStatus) -> anyhow::Error {
        anyhow!(
            "{} failed ({status}){}",
            self.name,
            tail::excerpt(&self.log)
        )
    }

    /// Waits for the process to succeed, doing something in between.
    pub(crate) fn finish(&mut self, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        loop {
            interrupt::pause()?;
            let status = self.status()?;
            meanwhile()?;
            match status {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(self.failure(status)),
                None => {}
            }
        }
    }

    /// Waits for the process to create a socket.
    pub(crate) fn await_socket(&mut self, socket: &Path) -> Result<()> {
        let start = Instant::now();
        while !socket.exists() {
            if let Some(status) = self.status()? {
                return Err(self.failure(status));
            }
            if start.elapsed() > LISTEN_TIMEOUT {
                bail!("{} did not listen on {}", self.name, socket.display());
            }
            interrupt::pause()?;
        }
        Ok(())
    }

    /// Ends the process without warning.
    pub(crate) fn kill(&mut self) {
        // These fail only when the process has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Ends the process, after a chance to finish its files.
    pub(crate) fn stop(&mut self) {
        let running = |child: &mut Child| matches!(child.try_wait(), Ok(None));
        if running(&mut self.child) {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        }
        let start = Instant::now();
        while running(&mut self.child) && start.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(2));
        }
        self.kill();
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.stop();
    }
}
