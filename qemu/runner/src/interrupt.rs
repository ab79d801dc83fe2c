//! Ctrl-C and its kin, turned into an error at the runner's next wait.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fmt, io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// How often the runner looks at its processes and files.
const TICK: Duration = Duration::from_millis(20);
/// Shells report death by a signal as this plus its number.
const SIGNAL_STATUS_BASE: u8 = 128;

static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// A signal asked the runner to end.
#[derive(Debug)]
pub struct Interrupted(u8);

impl Interrupted {
    /// The status that a shell would give for the signal.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(SIGNAL_STATUS_BASE + self.0)
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// Makes the first signal an error of [`pause`]. A second one ends the runner at once.
pub fn catch() -> io::Result<()> {
    let seen = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&seen))?;
        flag::register(signal, Arc::clone(&seen))?;
        flag::register_usize(signal, Arc::clone(&SIGNAL), signal as usize)?;
    }
    Ok(())
}

/// Waits a moment. Every polling loop calls this.
pub(crate) fn pause() -> Result<(), Interrupted> {
    thread::sleep(TICK);
    check()
}

/// For a loop that keeps its own pace.
pub(crate) fn check() -> Result<(), Interrupted> {
    match SIGNAL.load(Ordering::Relaxed) {
        0 => Ok(()),
        signal => Err(Interrupted(signal as u8)),
    }
}
