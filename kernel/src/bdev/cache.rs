//! Which hosts have writes in a drive's volatile cache, so that each hears if a reset empties it.

use alloc::vec::Vec;

/// Further hosts share one record, and the first of them to flush hears for all.
const MOST_HOSTS: usize = 256;
const ANY_HOST: u64 = 0;

struct Record {
    host: u64,
    /// The drive's count of losses at the oldest of the host's writes.
    losses: u32,
    /// The number of the newest.
    newest: u64,
}

#[derive(Default)]
pub(crate) struct Unflushed {
    records: Vec<Record>,
    writes: u64,
}

impl Unflushed {
    /// Notes a write that was submitted when the drive's count stood at `losses`.
    pub fn note(&mut self, host: u64, losses: u32) {
        self.writes += 1;
        let is_full = self.records.len() >= MOST_HOSTS;
        let is_own = |it: &&mut Record| it.host == host || is_full && it.host == ANY_HOST;
        match self.records.iter_mut().find(is_own) {
            Some(record) => {
                (record.losses, record.newest) = (record.losses.min(losses), self.writes)
            }
            None => self.records.push(Record {
                host: if is_full { ANY_HOST } else { host },
                losses,
                newest: self.writes,
            }),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The number of the last write that a flush which starts now will cover.
    pub fn mark(&self) -> u64 {
        self.writes
    }

    /// Notes a flush that has succeeded. Returns whether `host`, which sent it, has lost writes.
    pub fn flushed(&mut self, host: Option<u64>, mark: u64, losses: u32) -> bool {
        let mut has_lost = false;
        self.records.retain_mut(|record| {
            if record.losses != losses
                && host.is_some_and(|it| [it, ANY_HOST].contains(&record.host))
            {
                (has_lost, record.losses) = (true, losses);
            }
            record.losses != losses || record.newest > mark
        });
        has_lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_with_unflushed_writes_is_told_once_and_no_other() {
        let mut cache = Unflushed::default();
        cache.note(1, 0);
        let mark = cache.mark();
        cache.note(2, 0);
        assert!(
            !cache.flushed(Some(4), mark, 0),
            "it covers the first host's write alone"
        );
        cache.note(3, 0);
        cache.note(3, 1);
        cache.note(4, 1);
        assert!(!cache.flushed(None, cache.mark(), 1));
        for expected in [[false, true, true, false], [false; 4]] {
            let told = [1, 2, 3, 4].map(|host| cache.flushed(Some(host), cache.mark(), 1));
            assert_eq!(told, expected);
        }
        assert!(cache.records.is_empty());
    }
}
