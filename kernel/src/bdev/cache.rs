//! Which hosts have writes in a drive's volatile cache, so that each hears if a reset empties it.

use alloc::vec::Vec;
use core::mem;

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
    /// The count of losses when one was last reported for all hosts together.
    reported: u32,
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

    /// Whether `host` has lost writes, or without one, any host. Each is told of a loss once.
    pub fn report_loss(&mut self, host: Option<u64>, losses: u32) -> bool {
        let mut lost = self.records.iter_mut().filter(|it| it.losses != losses);
        let Some(host) = host else {
            return lost.next().is_some() && mem::replace(&mut self.reported, losses) != losses;
        };
        let own = lost.filter(|it| [host, ANY_HOST].contains(&it.host));
        own.fold(false, |_, record| {
            mem::replace(&mut record.losses, losses) != losses
        })
    }

    /// Notes a flush that has succeeded. A host that has yet to hear of a loss keeps its record.
    pub fn flushed(&mut self, mark: u64, losses: u32) {
        self.records
            .retain(|it| it.losses != losses || it.newest > mark);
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
        // It covers the first host's write alone.
        cache.flushed(mark, 0);
        cache.note(3, 0);
        cache.note(3, 1);
        cache.note(4, 1);
        cache.flushed(cache.mark(), 1);
        assert!(cache.report_loss(None, 1) && !cache.report_loss(None, 1));
        for expected in [[false, true, true, false], [false; 4]] {
            let told = [1, 2, 3, 4].map(|host| cache.report_loss(Some(host), 1));
            assert_eq!(told, expected);
        }
        cache.flushed(cache.mark(), 1);
        assert!(cache.records.is_empty());
    }
}
