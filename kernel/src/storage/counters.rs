//! What hosts have done with each volume, counted by each core for itself.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use nvmf::{Usage, UsageSource};

use crate::drive::DriveError;

/// Written by one core, so an addition needs no locked instruction. Read by any.
#[derive(Default)]
struct Counter(AtomicU64);

impl Counter {
    #[inline]
    fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One core's counters for one volume, on a cache line of their own.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Counters {
    reads: Counter,
    writes: Counter,
    bytes_read: Counter,
    bytes_written: Counter,
    media_errors: Counter,
}

impl Counters {
    #[inline]
    pub fn count_read(&self, bytes: u32) {
        self.reads.add(1);
        self.bytes_read.add(bytes.into());
    }

    #[inline]
    pub fn count_write(&self, bytes: u32) {
        self.writes.add(1);
        self.bytes_written.add(bytes.into());
    }

    pub fn count_failure(&self, error: DriveError) {
        if matches!(error, DriveError::Failed | DriveError::Medium) {
            self.media_errors.add(1);
        }
    }
}

/// The counters of every polling core, by core and then by volume.
pub(crate) struct AllCounters(pub Vec<Arc<[Counters]>>);

impl UsageSource for AllCounters {
    fn usage(&self, volume: u32) -> impl Iterator<Item = Usage> {
        self.0
            .iter()
            .filter_map(move |core| core.get(volume as usize))
            .map(|counters| Usage {
                reads: counters.reads.get(),
                writes: counters.writes.get(),
                bytes_read: counters.bytes_read.get(),
                bytes_written: counters.bytes_written.get(),
                media_errors: counters.media_errors.get(),
            })
    }
}
