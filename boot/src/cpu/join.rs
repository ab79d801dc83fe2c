//! Waiting for a core's work, and for its result.

use alloc::sync::Arc;
use core::fmt;
use core::time::Duration;

use spin::mutex::SpinMutex;

use super::{Core, current, sleep, wake};

/// Work that [`Core::spawn`] has started. If this is dropped, the work goes on.
pub struct JoinHandle<T> {
    core: Core,
    meeting: Arc<SpinMutex<Meeting<T>>>,
}

/// One lock covers both, so that a waiter either finds the result or is woken.
struct Meeting<T> {
    result: Option<T>,
    waiter: Option<usize>,
}

impl Core {
    /// As [`run`](Self::run), with a handle that gives the core back, and the work's result.
    ///
    /// ```no_run
    /// # fn run(core: boot::cpu::Core) {
    /// let (core, sum) = core.spawn(|| (1..=100).sum::<u32>()).join();
    /// core.run(move || boot::log::info!("the sum was {sum}"));
    /// # }
    /// ```
    pub fn spawn<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let meeting = Arc::new(SpinMutex::new(Meeting {
            result: None,
            waiter: None,
        }));
        let shared = Arc::clone(&meeting);
        self.post(move || {
            let result = work();
            let mut meeting = shared.lock();
            meeting.result = Some(result);
            if let Some(waiter) = meeting.waiter {
                wake(waiter);
            }
        });
        JoinHandle {
            core: self,
            meeting,
        }
    }
}

impl<T> JoinHandle<T> {
    /// Whether the work has ended, so that [`join`](Self::join) would not wait.
    pub fn is_finished(&self) -> bool {
        self.meeting.lock().result.is_some()
    }

    /// Sleeps until the work has ended. Gives the core, which is free again, and the result.
    ///
    /// Any core but the working one may call this. It takes interrupts meanwhile, as [`sleep`] does,
    /// and does not feed the [`watchdog`](crate::watchdog).
    pub fn join(self) -> (Core, T) {
        assert!(current() != self.core.index(), "a core cannot join itself");
        self.meeting.lock().waiter = Some(current());
        loop {
            let result = self.meeting.lock().result.take();
            match result {
                Some(result) => return (self.core, result),
                None => sleep(Duration::MAX),
            }
        }
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JoinHandle").field(&self.core).finish()
    }
}
