//! The reference for a block that all hosts read and write at once.
//!
//! The block must behave as if each command took effect at one moment between its sending and its
//! answer. No two writes have the same stamp, so each sight of the block tells of one write that it
//! had landed by then, and that it was still there when the look began. Write A came before write B
//! if A had landed while B was still to come or still there. It is a breach if each came before the
//! other. Nothing here depends on how the appliance orders its commands.

use crate::content::Stamp;
use crate::reference::{NEVER, Tick};
use crate::reservation::{Access, Reservation};
use crate::scene::{Checked, Promise};

#[derive(Clone, Copy, Debug)]
struct Write {
    stamp: Stamp,
    /// `None` for what the block held at the start.
    host: Option<usize>,
    sent: Tick,
    /// When it was answered. It lands by then or never.
    ended: Tick,
    has_failed: bool,
    /// It has landed by this moment.
    landed_by: Tick,
    /// It had not been overwritten by this one.
    lasted_until: Tick,
    /// What its fused Compare expects.
    replaces: Option<Stamp>,
}

impl Write {
    fn new(stamp: Stamp, host: Option<usize>, sent: Tick) -> Self {
        Self {
            stamp,
            host,
            sent,
            ended: NEVER,
            has_failed: false,
            landed_by: NEVER,
            lasted_until: sent,
            replaces: None,
        }
    }

    fn precedes(&self, other: &Self) -> bool {
        self.stamp != other.stamp && self.landed_by < other.lasted_until
    }
}

pub struct History {
    /// The namespace and the block.
    place: (u32, u64),
    writes: Vec<Write>,
    /// Commands from before this moment may have met a block that has since lost its contents.
    began: Tick,
    /// What it was last seen to hold, which a host that wants its Compare to succeed expects.
    pub latest: Stamp,
}

impl History {
    pub fn new(place: (u32, u64)) -> Self {
        let mut history = Self {
            place,
            writes: Vec::new(),
            began: 0,
            latest: Stamp::ZEROES,
        };
        history.begin(Stamp::ZEROES, 0);
        history
    }

    /// Starts again from what a power cut or a drive's reset has left.
    pub fn restart(&mut self, left: Stamp, now: Tick) -> Checked {
        self.check_origin(left)?;
        self.begin(left, now);
        Ok(())
    }

    fn begin(&mut self, stamp: Stamp, now: Tick) {
        (self.writes).retain(|it| it.host.is_some() && it.ended == NEVER && it.stamp != stamp);
        for write in &mut self.writes {
            (write.landed_by, write.lasted_until) = (NEVER, write.sent);
        }
        self.writes.push(Write {
            landed_by: now,
            ..Write::new(stamp, None, now)
        });
        (self.began, self.latest) = (now, stamp);
    }

    /// No write that is on its way will land.
    pub fn forget_pending(&mut self) {
        self.writes.clear();
    }

    pub fn send(&mut self, stamp: Stamp, replaces: Option<Stamp>, host: usize, sent: Tick) {
        self.writes.push(Write {
            replaces,
            ..Write::new(stamp, Some(host), sent)
        });
    }

    fn sent_at(&self, sent: Tick) -> Option<usize> {
        (self.writes.iter()).position(|it| it.host.is_some() && it.sent == sent)
    }

    pub fn write_ended(
        &mut self,
        (sent, now): (Tick, Tick),
        has_failed: bool,
        reservation: &Reservation,
    ) -> Checked {
        let Some(index) = self.sent_at(sent) else {
            return Ok(());
        };
        let write = &mut self.writes[index];
        (write.ended, write.has_failed) = (now, has_failed);
        match (has_failed, write.stamp) {
            (true, _) => Ok(()),
            (false, stamp) => self.see(stamp, (sent, now), reservation),
        }
    }

    /// The Compare that is fused to the write sent then has ended.
    pub fn compare_ended(
        &mut self,
        (sent, now): (Tick, Tick),
        matched: bool,
        reservation: &Reservation,
    ) -> Checked {
        let Some(index) = self.sent_at(sent).filter(|_| sent > self.began) else {
            return Ok(());
        };
        let expected = self.writes[index].replaces.unwrap();
        if matched {
            return self.see(expected, (sent, now), reservation);
        }
        let write = self.writes.swap_remove(index);
        let was_gone = |old: &Write| {
            let old = Write {
                landed_by: old.landed_by.min(old.ended),
                ..*old
            };
            (self.writes.iter()).any(|new| old.precedes(new) && new.landed_by < sent)
        };
        if write.landed_by != NEVER {
            self.broken(
                Promise::NoBrokenPair,
                &write,
                "landed, though its Compare failed",
            )
        } else if self
            .writes
            .iter()
            .all(|it| it.stamp == expected || was_gone(it))
        {
            self.broken(
                Promise::NoLostWrite,
                &write,
                "was denied by a Compare that was right",
            )
        } else {
            Ok(())
        }
    }

    /// The block held `stamp` at some moment from `asked` to `now`.
    pub fn see(
        &mut self,
        stamp: Stamp,
        (asked, now): (Tick, Tick),
        reservation: &Reservation,
    ) -> Checked {
        self.check_origin(stamp)?;
        if asked < self.began {
            return Ok(());
        }
        let write = self.note(stamp, (asked, now))?;
        if let Some(host) = write.host.filter(|_| write.sent > self.began) {
            let landing = (self.landed_after(stamp), write.landed_by);
            if reservation.fences(host, Access::Write, landing) {
                return self.broken(Promise::NoBrokenFence, &write, "is from a fenced host");
            }
            if let Some(expected) = write.replaces {
                self.check_pair(&write, expected)?;
            }
        }
        Ok(())
    }

    /// A moment at which the write had surely not landed.
    pub fn landed_after(&self, stamp: Stamp) -> Tick {
        let write = self.writes.iter().find(|it| it.stamp == stamp);
        write.filter(|it| it.sent > self.began).map_or(0, |write| {
            let earlier = self.writes.iter().filter(|it| it.precedes(write));
            earlier
                .map(|it| it.lasted_until)
                .fold(write.sent, Tick::max)
        })
    }

    fn note(&mut self, stamp: Stamp, (asked, now): (Tick, Tick)) -> Checked<Write> {
        let Some(write) = self.writes.iter_mut().find(|it| it.stamp == stamp) else {
            let write = Write::new(stamp, None, now);
            return self.broken(Promise::NoLateWrite, &write, "is there, but was ruled out");
        };
        if write.landed_by == NEVER {
            self.latest = stamp;
        }
        write.landed_by = write.landed_by.min(write.ended).min(now);
        write.lasted_until = write.lasted_until.max(asked);
        let write = *write;
        match (self.writes.iter()).find(|it| it.precedes(&write) && write.precedes(it)) {
            None => Ok(write),
            Some(other) => {
                let is_late = write.has_failed || other.has_failed;
                let promise = if is_late {
                    Promise::NoLateWrite
                } else {
                    Promise::NoLostWrite
                };
                self.broken(
                    promise,
                    &write,
                    &format!("is both before and after {other:?}"),
                )
            }
        }
    }

    /// A pair's write has landed, so nothing may lie between it and what its Compare expected.
    fn check_pair(&mut self, write: &Write, expected: Stamp) -> Checked {
        let old = self.note(expected, (write.sent, write.landed_by))?;
        let is_between = |it: &&Write| {
            let is_rival = it.replaces == Some(expected) && it.sent > self.began;
            old.precedes(it) && it.precedes(write)
                || is_rival && it.landed_by != NEVER && it.stamp != write.stamp
        };
        match self.writes.iter().find(is_between) {
            None => Ok(write),
            Some(other) => {
                let how = format!("is parted from its Compare by {other:?}");
                self.broken(Promise::NoBrokenPair, write, &how)
            }
        }
        .map(drop)
    }

    fn check_origin(&self, stamp: Stamp) -> Checked {
        if stamp == Stamp::ZEROES || stamp.place() == self.place {
            return Ok(());
        }
        let write = Write::new(stamp, None, 0);
        self.broken(Promise::NoForeignBytes, &write, "was not made to it")
    }

    fn broken<T>(&self, promise: Promise, write: &Write, how: &str) -> Checked<T> {
        let (namespace, block) = self.place;
        Err(promise.broken(format_args!(
            "in shared block {namespace}:{block}, {write:?} {how}"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::SUCCESS;
    use crate::reservation::Order;

    fn stamp(write: u32) -> Stamp {
        Stamp::new(1, 0, write)
    }

    fn broken(outcome: Checked) -> Option<Promise> {
        outcome.err().map(|breach| breach.promise)
    }

    #[test]
    fn writes_that_overlap_land_in_either_order_but_in_only_one() {
        for (first, second) in [(1, 2), (2, 1)] {
            let (mut block, open) = (History::new((1, 0)), Reservation::new());
            block.send(stamp(1), None, 0, 1);
            block.send(stamp(2), None, 1, 2);
            assert_eq!(block.see(stamp(first), (3, 4), &open), Ok(()));
            assert_eq!(block.see(stamp(second), (5, 6), &open), Ok(()));
            let again = block.see(stamp(first), (7, 8), &open);
            assert_eq!(broken(again), Some(Promise::NoLostWrite));
        }
    }

    #[test]
    fn only_one_of_two_pairs_replaces_a_write() {
        let (mut block, open) = (History::new((1, 0)), Reservation::new());
        block.send(stamp(1), Some(Stamp::ZEROES), 0, 1);
        block.send(stamp(2), Some(Stamp::ZEROES), 1, 2);
        assert_eq!(block.write_ended((1, 3), false, &open), Ok(()));
        let second = block.write_ended((2, 4), false, &open);
        assert_eq!(broken(second), Some(Promise::NoBrokenPair));
    }

    #[test]
    fn a_write_may_land_before_its_host_is_fenced_but_not_after() {
        for (is_seen_absent, promise) in [(false, None), (true, Some(Promise::NoBrokenFence))] {
            let (mut block, mut reservation) = (History::new((1, 0)), Reservation::new());
            block.send(stamp(1), None, 0, 1);
            for (order, sent) in [(Order::Register, 2), (Order::Acquire(1), 4)] {
                reservation.send(1, order, sent);
                reservation.answered(sent, SUCCESS, sent + 1).unwrap();
            }
            if is_seen_absent {
                assert_eq!(block.see(Stamp::ZEROES, (6, 7), &reservation), Ok(()));
            }
            assert_eq!(broken(block.see(stamp(1), (8, 9), &reservation)), promise);
        }
    }
}
