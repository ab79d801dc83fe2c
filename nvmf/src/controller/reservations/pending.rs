//! The reservation commands that have not been answered: a bounded number for each host.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;

use crate::QueueId;
use crate::controller::state::ControllerKey;
use crate::reservation::{Change, HostIdentity, Offer};

const MAX_PER_HOST: usize = 64;
/// Hosts take turns in a batch, so none can keep another out of it.
const PER_HOST_IN_A_BATCH: usize = 4;
/// Each command may have a notification for every registrant, and no host is charged for those.
const MAX_BATCH: usize = 64;

/// A command that changes a namespace's reservations.
#[derive(Clone)]
pub(super) struct Request {
    pub queue: QueueId,
    pub tag: u16,
    pub controller: ControllerKey,
    pub namespace: u32,
    pub volume: u32,
    pub host: HostIdentity,
    pub current_key: Option<u64>,
    pub change: Change,
}

/// The commands of one volume that wait for an `Action::Settle`. One is under way at a time.
#[derive(Default)]
struct Settling {
    covered: BTreeSet<u64>,
    later: BTreeSet<u64>,
}

/// Each command has a number, which is never used again.
#[derive(Default)]
pub(in crate::controller) struct Pending {
    requests: BTreeMap<u64, Request>,
    last_number: u64,
    /// By NQN, since a host can make up identifiers.
    by_host: BTreeMap<Arc<str>, Vec<u64>>,
    /// Those that wait to go into a save.
    unsaved: BTreeSet<u64>,
    /// Those for RAM namespaces that wait to be executed.
    volatile: BTreeSet<u64>,
    /// The volumes of the last such batch that have yet to settle.
    unsettled: BTreeSet<u32>,
    settling: BTreeMap<u32, Settling>,
}

impl Pending {
    pub(super) fn has_room_for(&self, nqn: &str) -> bool {
        (self.by_host.get(nqn)).is_none_or(|numbers| numbers.len() < MAX_PER_HOST)
    }

    pub(super) fn add(&mut self, request: Request) -> u64 {
        self.last_number += 1;
        let numbers = self.by_host.entry(request.host.nqn.clone()).or_default();
        numbers.push(self.last_number);
        self.requests.insert(self.last_number, request);
        self.last_number
    }

    /// `None` if its queue has closed.
    pub(super) fn remove(&mut self, number: u64) -> Option<Request> {
        let request = self.requests.remove(&number)?;
        let numbers = self.by_host.get_mut(&request.host.nqn)?;
        numbers.retain(|&it| it != number);
        if numbers.is_empty() {
            self.by_host.remove(&request.host.nqn);
        }
        self.unsaved.remove(&number);
        self.volatile.remove(&number);
        if let Some(settling) = self.settling.get_mut(&request.volume) {
            settling.covered.remove(&number);
            settling.later.remove(&number);
        }
        Some(request)
    }

    /// Forgets the commands of a queue that is closing.
    pub fn close_queue(&mut self, nqn: &str, queue: QueueId) {
        for number in self.by_host.get(nqn).cloned().unwrap_or_default() {
            if self.requests[&number].queue == queue {
                self.remove(number);
            }
        }
    }

    pub(super) fn await_save(&mut self, number: u64) {
        self.unsaved.insert(number);
    }

    #[inline]
    pub(super) fn awaits_save(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn await_batch(&mut self, number: u64) {
        self.volatile.insert(number);
    }

    /// A batch gives out new views, so it waits until every queue has dropped the older ones.
    #[inline]
    pub fn has_volatile_batch(&self) -> bool {
        !self.volatile.is_empty() && self.unsettled.is_empty()
    }

    /// Holds the next batch for RAM back until the Settles of these volumes have ended.
    pub(super) fn hold_batch_for(&mut self, volumes: impl IntoIterator<Item = u32>) {
        let volumes = volumes.into_iter();
        (self.unsettled).extend(volumes.filter(|it| self.settling.contains_key(it)));
    }

    /// The next commands for the namespaces with this offer, in the order in which they came.
    pub(super) fn take_batch(&mut self, offer: Offer) -> BTreeMap<u64, Request> {
        let waiting = match offer {
            Offer::Persistent => &mut self.unsaved,
            _ => &mut self.volatile,
        };
        let mut ranked = Vec::new();
        for numbers in self.by_host.values() {
            let numbers = numbers.iter().copied().filter(|it| waiting.contains(it));
            ranked.extend(numbers.take(PER_HOST_IN_A_BATCH).enumerate());
        }
        ranked.sort_unstable();
        let taken = ranked.into_iter().take(MAX_BATCH).map(|(_, number)| {
            waiting.remove(&number);
            (number, self.requests[&number].clone())
        });
        taken.collect()
    }

    /// Returns whether a Settle must start for the volume.
    pub(super) fn await_settle(&mut self, number: u64, volume: u32) -> bool {
        if !self.requests.contains_key(&number) {
            return false;
        }
        let is_idle = !self.settling.contains_key(&volume);
        let Settling { covered, later } = self.settling.entry(volume).or_default();
        (if is_idle { covered } else { later }).insert(number);
        is_idle
    }

    /// The commands that a Settle has completed, and whether another must start.
    pub(super) fn settled(&mut self, volume: u32) -> (BTreeSet<u64>, bool) {
        let Some(Settling { covered, later }) = self.settling.get_mut(&volume) else {
            return Default::default();
        };
        let completed = mem::replace(covered, mem::take(later));
        let goes_on = !covered.is_empty();
        if !goes_on {
            self.settling.remove(&volume);
            self.unsettled.remove(&volume);
        }
        (completed, goes_on)
    }
}
