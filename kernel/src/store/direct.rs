//! Reads and writes of a store's disk that are no part of a save. Saves go first.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::future::poll_fn;
use core::task::Poll;
use core::time::Duration;

use drivers::{Action, DriveError};

/// One request at a time. A new one forgets the outcome of the last.
pub(super) trait Transfers {
    fn reach(&self) -> usize;
    /// Returns false if the disk is busy.
    fn begin(&self, action: Action, place: u64, length: usize, data: &[u8]) -> bool;
    fn outcome(&self) -> Option<Result<Vec<u8>, DriveError>>;
    fn tend(&self, now: Duration);
    fn seize(&self) -> bool;
}

/// Places count from the start of the disk. They and all lengths are whole blocks.
#[derive(Clone)]
pub(crate) struct Direct(pub(super) Rc<dyn Transfers>);

impl Direct {
    /// Polls the drive. Nothing ends without it.
    pub fn tend(&self, now: Duration) {
        self.0.tend(now);
    }

    /// Gives every save up, and frees nothing. Returns false if a failure has struck within one.
    pub fn seize(&self) -> bool {
        self.0.seize()
    }

    pub async fn read(&self, place: u64, length: usize) -> Result<Vec<u8>, DriveError> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let (place, part) = (
                place + bytes.len() as u64,
                self.0.reach().min(length - bytes.len()),
            );
            bytes.extend(self.run(Action::Read, place, part, &[]).await?);
        }
        Ok(bytes)
    }

    /// It allocates nothing.
    pub async fn write(&self, place: u64, bytes: &[u8]) -> Result<(), DriveError> {
        let reach = self.0.reach();
        for (part, place) in bytes.chunks(reach).zip((place..).step_by(reach)) {
            self.run(Action::Write, place, part.len(), part).await?;
        }
        Ok(())
    }

    pub async fn flush(&self) -> Result<(), DriveError> {
        self.run(Action::Flush, 0, 0, &[]).await.map(drop)
    }

    async fn run(
        &self,
        action: Action,
        place: u64,
        length: usize,
        data: &[u8],
    ) -> Result<Vec<u8>, DriveError> {
        let mut has_begun = false;
        poll_fn(|_| {
            has_begun = has_begun || self.0.begin(action, place, length, data);
            let outcome = has_begun.then(|| self.0.outcome()).flatten();
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Waits for `work`, as only a machine that does not serve may. `None` if it fails or is late.
    pub fn finish<T>(
        &self,
        clock: &dyn Fn() -> Duration,
        work: impl Future<Output = Result<T, DriveError>>,
    ) -> Option<T> {
        const PATIENCE: Duration = Duration::from_secs(5);
        let (mut work, deadline) = (core::pin::pin!(work), clock() + PATIENCE);
        while clock() < deadline {
            self.tend(clock());
            if let Poll::Ready(outcome) = drivers::poll_once(work.as_mut()) {
                return outcome.ok();
            }
        }
        None
    }
}
