//! What each host has done since the boot, by its NQN.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;

use super::Target;
use super::state::name_of;

/// Anyone can make up an NQN, so the table is bounded, and only part of it is for strangers.
const MAX_HOSTS: usize = 512;
const MAX_FOR_STRANGERS: usize = 128;

/// The figures of one host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostTotals {
    /// `None` stands for all the hosts that the table has no room for.
    pub nqn: Option<Arc<str>>,
    /// Reads and writes that succeeded.
    pub operations: [u64; 2],
    /// Their bytes.
    pub bytes: [u64; 2],
    /// Commands that failed on its queues.
    pub errors: u64,
    /// Connects in its name that were refused.
    pub refusals: u64,
    /// Authentications in its name that failed.
    pub failed_authentications: u64,
}

#[derive(Default)]
pub(super) struct Totals {
    by_name: BTreeMap<u64, HostTotals>,
    others: HostTotals,
}

impl Totals {
    pub fn of(&mut self, name: u64) -> &mut HostTotals {
        self.by_name.get_mut(&name).unwrap_or(&mut self.others)
    }

    fn enter(&mut self, nqn: &str, most: usize) -> &mut HostTotals {
        let name = name_of(nqn);
        if self.by_name.len() < most {
            self.by_name
                .entry(name)
                .or_default()
                .nqn
                .get_or_insert_with(|| nqn.into());
        }
        self.of(name)
    }

    /// For a name that its user has not proved.
    pub fn claimed(&mut self, nqn: &str) -> &mut HostTotals {
        self.enter(nqn, MAX_FOR_STRANGERS)
    }

    /// Gives a host that has been let in a place, if need be that of one that is not connected.
    pub fn admit(&mut self, nqn: &str, is_connected: impl Fn(&str) -> bool) {
        if self.by_name.len() == MAX_HOSTS && !self.by_name.contains_key(&name_of(nqn)) {
            let has_left =
                |_: &u64, it: &mut HostTotals| !it.nqn.as_deref().is_some_and(&is_connected);
            self.by_name.extract_if(.., has_left).next();
        }
        self.enter(nqn, MAX_HOSTS);
    }
}

impl Target {
    /// Adds reads and writes, and their bytes, to the host with this
    /// [`host_name`](crate::Binding::host_name).
    pub fn count_io(&mut self, host_name: u64, operations: [u64; 2], bytes: [u64; 2]) {
        let totals = self.totals.of(host_name);
        let sums = totals.operations.iter_mut().chain(&mut totals.bytes);
        (sums.zip(operations.into_iter().chain(bytes)))
            .for_each(|(sum, more)| *sum = sum.wrapping_add(more));
    }

    /// The first host whose key is at least `from`, with that key. The others come last, if any.
    pub fn host_totals(&self, from: u64) -> Option<(u64, &HostTotals)> {
        let Totals { by_name, others } = &self.totals;
        let others = (*others != HostTotals::default()).then_some((u64::MAX, others));
        by_name
            .range(from..)
            .next()
            .map(|(&key, it)| (key, it))
            .or(others)
    }
}
