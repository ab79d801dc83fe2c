//! A waiting list in which owners take turns, however much each has queued.

use alloc::collections::VecDeque;

/// Each owner's items keep their order.
pub(crate) struct FairQueue<T> {
    /// The owners that have items, starting with the one whose turn it is.
    owners: VecDeque<(u32, VecDeque<T>)>,
    /// An empty list, so that an owner who comes and goes costs no allocation.
    spare: VecDeque<T>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        let (owners, spare) = Default::default();
        Self { owners, spare }
    }
}

impl<T> FairQueue<T> {
    /// One owner can queue this many items before it costs an allocation.
    pub fn with_capacity(items: usize) -> Self {
        Self {
            owners: VecDeque::with_capacity(1),
            spare: VecDeque::with_capacity(items),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    pub fn push(&mut self, owner: u32, item: T) {
        match self.owners.iter_mut().find(|it| it.0 == owner) {
            Some((_, items)) => items.push_back(item),
            None => {
                self.spare.push_back(item);
                self.owners
                    .push_back((owner, core::mem::take(&mut self.spare)));
            }
        }
    }

    /// The item whose turn it is. A push never changes that.
    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.owners.front()?.1.front()
    }

    /// Each owner's first item.
    pub fn fronts(&self) -> impl Iterator<Item = &T> {
        self.owners.iter().filter_map(|it| it.1.front())
    }

    pub fn pop(&mut self) -> Option<T> {
        let (owner, mut items) = self.owners.pop_front()?;
        let item = items.pop_front();
        match items.is_empty() {
            true => self.spare = items,
            false => self.owners.push_back((owner, items)),
        }
        item
    }

    /// Removes those of one owner's items that `is_gone` picks.
    pub fn remove(&mut self, owner: u32, mut is_gone: impl FnMut(&T) -> bool) {
        self.owners.retain_mut(|(of, items)| {
            if *of == owner {
                items.retain(|item| !is_gone(item));
            }
            !items.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn a_latecomer_waits_for_one_item_of_each_owner() {
        let mut queue = FairQueue::default();
        (10..15).for_each(|item| queue.push(1, item));
        (20..22).for_each(|item| queue.push(2, item));
        queue.push(3, 30);
        queue.remove(1, |&item| item == 11 || item == 30);
        let order = Vec::from_iter(core::iter::from_fn(|| queue.pop()));
        assert_eq!(order, [10, 20, 30, 12, 21, 13, 14]);
        assert!(queue.is_empty());
    }
}
