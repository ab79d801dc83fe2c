//! The firmware's version, the time of day, and the record of how a run ends.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use boot::{Failure, clock, power};
use kernel::store::{Cause, History};
use spin::mutex::SpinMutex;

/// `qemu/runner/build.rs` writes the version over the spaces, so that a commit needs no new link.
static STAMP: [u8; 64] = *b"Pollux firmware, version:                                       ";
const STAMP_LABEL: usize = 26;

pub static IS_ON_TRIAL: AtomicBool = AtomicBool::new(false);
/// In microseconds since 1970, or 0 if it is unknown.
static BOOT_TIME: AtomicU64 = AtomicU64::new(0);
static HISTORY: SpinMutex<Option<Lent>> = SpinMutex::new(None);

/// It shares the store's drive with the control core.
struct Lent(History);

#[expect(unsafe_code, reason = "a failing core takes the store over")]
// SAFETY: another core uses it only after a failure, which has stopped the control core for good.
unsafe impl Send for Lent {}

pub fn version() -> &'static str {
    let stamp = str::from_utf8(&core::hint::black_box(&STAMP)[STAMP_LABEL..]);
    stamp.unwrap_or_default().trim()
}

pub fn boot_time() -> Option<Duration> {
    Some(Duration::from_micros(BOOT_TIME.load(Relaxed))).filter(|it| !it.is_zero())
}

pub fn set_boot_time(time: Duration) {
    BOOT_TIME.store(time.as_micros() as u64, Relaxed);
}

/// Call it, and [`end`], on the control core.
pub fn keep(history: History) {
    *HISTORY.lock() = Some(Lent(history));
}

pub fn end(cause: Cause) {
    if let Some(Lent(history)) = &mut *HISTORY.lock() {
        history.end(cause, &clock::now);
    }
}

pub fn on_failure(failure: Failure, lines: &str) {
    let cause = match failure {
        Failure::Fatal => Cause::FailedBoot,
        Failure::Panic => Cause::Panic,
        Failure::Stuck => Cause::Watchdog,
    };
    if let Some(Some(Lent(history))) = HISTORY.try_lock().as_deref_mut() {
        history.note_crash(
            cause,
            boot_time().map(|it| it + clock::now()),
            version(),
            lines,
        );
        history.end(cause, &clock::now);
    }
    // What a restart would not cure, the old firmware may.
    if IS_ON_TRIAL.load(Relaxed) {
        power::restart();
    }
}
