//! What hosts have done with each volume, counted by each core for itself.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use nvmf::Usage;

use crate::drive::DriveError;

/// Written by one core, so an addition needs no locked instruction. Read by any.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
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
    errors: Counter,
    read_latency: Latency,
    write_latency: Latency,
}

/// The upper bounds of a latency histogram's buckets, in microseconds. One more takes the rest.
pub(crate) const LATENCY_BOUNDS: [u32; 10] = [
    16,
    64,
    256,
    1 << 10,
    1 << 12,
    1 << 14,
    1 << 16,
    1 << 18,
    1 << 20,
    1 << 22,
];

/// How long commands took, from the turn that took them to the turn that answered them.
#[derive(Default)]
struct Latency {
    /// All buckets but the first, which is what they leave of the count. So a command that is
    /// answered at once costs nothing here.
    slower: [Counter; LATENCY_BOUNDS.len()],
    micros: Counter,
}

/// A reading of one core's latencies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Histogram {
    /// Not cumulative.
    pub buckets: [u64; LATENCY_BOUNDS.len() + 1],
    pub micros: u64,
}

impl Latency {
    fn read(&self, count: &Counter) -> Histogram {
        let mut buckets = [0; _];
        for (bucket, counter) in buckets[1..].iter_mut().zip(&self.slower) {
            *bucket = counter.get();
        }
        buckets[0] = count.get().saturating_sub(buckets.iter().sum());
        let micros = self.micros.get();
        Histogram { buckets, micros }
    }
}

/// What one worker shows of itself.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Gauges {
    pub pool_pages: Counter,
    pub pool_pages_in_use: Counter,
    pub pool_pages_max: Counter,
    /// The time in turns that had something to do.
    pub busy_nanos: Counter,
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

    pub fn usage(&self) -> Usage {
        Usage {
            reads: self.reads.get(),
            writes: self.writes.get(),
            bytes_read: self.bytes_read.get(),
            bytes_written: self.bytes_written.get(),
            media_errors: self.media_errors.get(),
        }
    }

    /// The commands that ended with any error.
    pub fn errors(&self) -> u64 {
        self.errors.get()
    }

    pub fn read_latency(&self) -> Histogram {
        self.read_latency.read(&self.reads)
    }

    pub fn write_latency(&self) -> Histogram {
        self.write_latency.read(&self.writes)
    }
}
