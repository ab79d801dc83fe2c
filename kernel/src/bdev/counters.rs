//! What hosts have done with each volume, counted by each core for itself.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use nvmf::Usage;

use drivers::DriveError;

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
    #[inline]
    fn note(&self, micros: u32) {
        self.micros.add(micros.into());
        if micros > LATENCY_BOUNDS[0] {
            // Each bound is four times the last.
            let bucket = ((micros - 1).ilog2() - LATENCY_BOUNDS[0].ilog2()) as usize / 2;
            self.slower[bucket.min(LATENCY_BOUNDS.len() - 1)].add(1);
        }
    }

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

/// What one poll group shows of itself.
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
    /// `waited` is `None` for a command that was answered in the turn that took it.
    #[inline(always)]
    pub fn count_read(&self, bytes: u32, waited: Option<u32>) {
        self.reads.add(1);
        self.bytes_read.add(bytes.into());
        waited.inspect(|&micros| self.read_latency.note(micros));
    }

    #[inline(always)]
    pub fn count_write(&self, bytes: u32, waited: Option<u32>) {
        self.writes.add(1);
        self.bytes_written.add(bytes.into());
        waited.inspect(|&micros| self.write_latency.note(micros));
    }

    pub fn count_error(&self) {
        self.errors.add(1);
    }

    pub fn count_failure(&self, error: DriveError) {
        if matches!(
            error,
            DriveError::Failed | DriveError::Medium | DriveError::CacheLost
        ) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_falls_in_the_first_bucket_whose_bound_it_does_not_pass() {
        let near_bounds = LATENCY_BOUNDS.iter().flat_map(|it| it - 1..=it + 1);
        for micros in near_bounds.chain([0, u32::MAX]) {
            let counters = Counters::default();
            counters.count_read(512, Some(micros));
            let mut expected = [0; LATENCY_BOUNDS.len() + 1];
            expected[LATENCY_BOUNDS.partition_point(|&bound| bound < micros)] = 1;
            let found = counters.read_latency();
            assert_eq!((found.buckets, found.micros), (expected, micros.into()));
        }
    }
}
