//! Shares the memory for sockets out among the addresses that connect.

use alloc::collections::BTreeMap;

use dma::PAGE_SIZE;
use nvmf::Origin;

/// The most connections without a queue: those before their first command, and closing ones.
const MAX_UNBOUND: usize = 1024;
const MAX_UNBOUND_PER_ADDRESS: usize = 512;
/// The frames of a socket's two buffers while half of the budget is left, and after that.
const LARGE_SOCKET: usize = 64;
const SMALL_SOCKET: usize = 8;

#[derive(Clone, Copy, Default)]
struct Usage {
    frames: usize,
    unbound: usize,
}

pub(super) struct Budget {
    frames: usize,
    in_all: Usage,
    by_address: BTreeMap<Origin, Usage>,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        Self {
            frames: (bytes as usize / PAGE_SIZE).max(2 * LARGE_SOCKET),
            in_all: Usage::default(),
            by_address: BTreeMap::new(),
        }
    }

    fn of(&self, peer: Origin) -> Usage {
        self.by_address.get(&peer).copied().unwrap_or_default()
    }

    /// The sizes, in frames, that a new socket for `peer` may have, largest first. It takes `extra`
    /// frames beside those.
    pub fn sizes_for(&self, peer: Origin, extra: usize) -> impl Iterator<Item = usize> {
        let own = self.of(peer);
        let may_have_one = self.in_all.unbound < MAX_UNBOUND
            && own.unbound < MAX_UNBOUND_PER_ADDRESS
            && own.frames < self.frames / 4 * 3;
        let sizes = [(LARGE_SOCKET, self.frames / 2), (SMALL_SOCKET, self.frames)].into_iter();
        let allowed = sizes.filter(move |&(size, limit)| {
            may_have_one && self.in_all.frames + size + extra <= limit
        });
        allowed.map(|(size, _)| size)
    }

    /// The address with the most connections that have no queue, if that is far more than `peer`.
    pub fn greediest_beside(&self, peer: Origin) -> Option<Origin> {
        let (&address, usage) = self.by_address.iter().max_by_key(|it| it.1.unbound)?;
        (usage.unbound > 2 * self.of(peer).unbound + 1).then_some(address)
    }

    pub fn has_unbound(&self, peer: Origin) -> bool {
        self.of(peer).unbound > 0
    }

    fn change(&mut self, peer: Origin, change: impl Fn(&mut Usage)) {
        change(&mut self.in_all);
        let own = self.by_address.entry(peer).or_default();
        change(own);
        if own.frames == 0 {
            self.by_address.remove(&peer);
        }
    }

    /// Counts a socket that has no queue yet.
    pub fn add(&mut self, peer: Origin, frames: usize) {
        self.change(peer, |it| {
            (it.frames, it.unbound) = (it.frames + frames, it.unbound + 1)
        });
    }

    pub fn remove(&mut self, peer: Origin, frames: usize) {
        self.change(peer, |it| {
            (it.frames, it.unbound) = (it.frames - frames, it.unbound - 1)
        });
    }

    pub fn bind(&mut self, peer: Origin) {
        self.change(peer, |it| it.unbound -= 1);
    }

    pub fn unbind(&mut self, peer: Origin) {
        self.change(peer, |it| it.unbound += 1);
    }
}
