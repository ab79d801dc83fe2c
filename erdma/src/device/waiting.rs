//! Lets a sequence of waits be written as an `async fn`, and be polled without an executor.

use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Context, Poll, Waker};

/// Waits until `poll` gives a value. It is asked once each time that the future is polled.
pub(super) async fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| poll().map_or(Poll::Pending, Poll::Ready)).await
}

/// Runs `future` as far as it goes without waiting.
pub(super) fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Option<F::Output> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => Some(outcome),
        Poll::Pending => None,
    }
}

pub(super) fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    loop {
        if let Some(outcome) = poll_once(future.as_mut()) {
            return outcome;
        }
        core::hint::spin_loop();
    }
}
