//! Runs a long computation on a polling core, while the control core takes over its poll group.

use alloc::boxed::Box;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use spin::mutex::SpinMutex;

pub type Work = Box<dyn FnOnce() + Send>;
/// Takes one turn of a poll group.
pub type Turn = Box<dyn FnMut(Duration) -> bool + Send>;

// The flags spare each turn a lock.
static HAS_WORK: AtomicBool = AtomicBool::new(false);
static WORK: SpinMutex<Option<Work>> = SpinMutex::new(None);
static IS_LENT: AtomicBool = AtomicBool::new(false);
static LENT: SpinMutex<Option<Turn>> = SpinMutex::new(None);

pub fn submit(work: Work) {
    *WORK.lock() = Some(work);
    HAS_WORK.store(true, Release);
}

/// One polling core calls this between its turns.
#[inline]
pub fn work_if_any(mut turn: Turn) -> Turn {
    if HAS_WORK.load(Relaxed) && HAS_WORK.swap(false, Acquire) {
        let work = WORK.lock().take();
        *LENT.lock() = Some(turn);
        IS_LENT.store(true, Release);
        work.into_iter().for_each(|work| work());
        IS_LENT.store(false, Release);
        turn = LENT.lock().take().expect("nothing else takes it");
    }
    turn
}

/// The control core calls this in each of its turns. Returns whether there was anything to do.
#[inline]
pub fn stand_in(now: Duration) -> bool {
    IS_LENT.load(Acquire) && LENT.lock().as_mut().is_some_and(|turn| turn(now))
}
