//! Charges every buffer of a poll group to a host, so that none can take them all.
//!
//! A host has one account for each *lane*: one lane is for RAM and the control core, and each drive
//! has another. So a drive that stalls holds only the pages of its own lane.
//!
//! An account may grow for as long as it holds no more than is still free. A host that is alone
//! gets half of the pool, and hosts that compete get equal parts. An account that holds nothing
//! may always run one command, which is the floor that nobody can take from it.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::message::Tag;

/// How many pages past the pool's maximum the floors may add up to.
const HOSTS_OVERDRAFT: i64 = 4096;
const STRANGERS_OVERDRAFT: i64 = 1024;

/// Whom a queue's buffers are charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    /// By [`nvmf::Binding::host`].
    Host(u32),
    /// A stranger can give any name, so it is known by its address.
    Stranger(nvmf::Origin),
}

/// Pages that an account holds, or asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Charge {
    pub account: u32,
    pub pages: u32,
}

impl Charge {
    /// As a buffer's tag, in which form it travels with a reply.
    #[inline]
    pub fn into_tag(self) -> u64 {
        zerocopy::transmute!([self.account, self.pages])
    }

    #[inline]
    pub fn from_tag(tag: u64) -> Self {
        let [account, pages] = zerocopy::transmute!(tag);
        Self { account, pages }
    }
}

#[derive(Default)]
struct Account {
    held: i64,
    /// Strictly in order, so that small commands never starve a large one.
    waiting: VecDeque<(Tag, u32)>,
}

pub(crate) struct Accounts {
    lanes: usize,
    /// Each owner has `lanes` in a row.
    accounts: Vec<Account>,
    /// With the number of queues of each.
    owners: Vec<(Owner, usize)>,
    /// The accounts in which commands may wait.
    blocked: Vec<u32>,
    max: i64,
    /// The maximum less all that is held. Floors can take it below zero.
    free: i64,
}

impl Accounts {
    pub fn new(lanes: usize, max_pages: usize) -> Self {
        Self {
            lanes,
            accounts: Vec::new(),
            owners: Vec::new(),
            blocked: Vec::new(),
            max: max_pages as i64,
            free: max_pages as i64,
        }
    }

    pub fn max_pages(&self) -> u64 {
        self.max as u64
    }

    pub fn pages_held(&self) -> u64 {
        (self.max - self.free) as u64
    }

    /// Drives that are plugged in get the spare lanes, and then share with others.
    pub fn lane_for(&self, wanted: u32) -> u32 {
        wanted
            .checked_sub(1)
            .map_or(0, |drive| 1 + drive % (self.lanes as u32 - 1))
    }

    /// Adds a queue of `owner`, and gives the owner's first account. Add a lane to get the others.
    pub fn open(&mut self, owner: Owner) -> u32 {
        let mut all = self.owners.iter().zip(self.accounts.chunks(self.lanes));
        let is_settled =
            |lanes: &[Account]| lanes.iter().all(|it| it.held == 0 && it.waiting.is_empty());
        let known = self.owners.iter().position(|it| it.0 == owner);
        let found = known.or_else(|| all.position(|(it, lanes)| it.1 == 0 && is_settled(lanes)));
        let index = found.unwrap_or_else(|| {
            self.owners.push((owner, 0));
            self.accounts
                .resize_with(self.owners.len() * self.lanes, Account::default);
            self.owners.len() - 1
        });
        self.owners[index] = (owner, self.owners[index].1 + 1);
        (index * self.lanes) as u32
    }

    /// Undoes one [`open`](Self::open).
    pub fn close(&mut self, account: u32) {
        self.owners[account as usize / self.lanes].1 -= 1;
    }

    pub fn owner(&self, account: u32) -> Owner {
        self.owners[account as usize / self.lanes].0
    }

    /// Makes the charge, unless that would overtake a command or exceed the account's share.
    #[inline(always)]
    pub fn charge(&mut self, charge: Charge) -> bool {
        let (account, pages) = (
            &mut self.accounts[charge.account as usize],
            i64::from(charge.pages),
        );
        let (held, free) = (account.held + pages, self.free - pages);
        if !account.waiting.is_empty() || held > free {
            core::hint::cold_path();
            return account.waiting.is_empty() && self.charge_in_turn(charge);
        }
        (account.held, self.free) = (held, free);
        true
    }

    #[inline(never)]
    fn charge_in_turn(&mut self, Charge { account, pages }: Charge) -> bool {
        let held = self.accounts[account as usize].held + i64::from(pages);
        let free = self.free - i64::from(pages);
        if held > free && !self.is_floor(account, free) {
            return false;
        }
        (self.accounts[account as usize].held, self.free) = (held, free);
        true
    }

    #[cold]
    fn is_floor(&self, account: u32, free_after: i64) -> bool {
        let overdraft = match self.owner(account) {
            Owner::Host(_) => HOSTS_OVERDRAFT,
            Owner::Stranger(_) => STRANGERS_OVERDRAFT,
        };
        self.accounts[account as usize].held == 0 && free_after >= -overdraft
    }

    #[inline(always)]
    pub fn refund(&mut self, Charge { account, pages }: Charge) {
        self.accounts[account as usize].held -= i64::from(pages);
        self.free += i64::from(pages);
    }

    /// Has the command wait for a charge that was refused.
    pub fn wait(&mut self, tag: Tag, charge: Charge) {
        let waiting = &mut self.accounts[charge.account as usize].waiting;
        if waiting.is_empty() && !self.blocked.contains(&charge.account) {
            self.blocked.push(charge.account);
        }
        waiting.push_back((tag, charge.pages));
    }

    /// Takes waiting commands of one account off its list.
    pub fn withdraw(&mut self, account: u32, is_gone: impl Fn(Tag) -> bool) {
        self.accounts[account as usize]
            .waiting
            .retain(|&(tag, _)| !is_gone(tag));
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// The accounts in which commands wait.
    pub fn waiting(&self) -> impl Iterator<Item = u32> {
        self.blocked.iter().copied()
    }

    /// Whether the owner of `account` holds more than another, whose commands wait in `waiter`.
    /// So neither greed nor a stranger can have a host dropped. Strangers at one address share an
    /// account, and so are in each other's way.
    pub fn is_in_the_way(&self, account: u32, waiter: u32) -> bool {
        let held = |account: u32| {
            let lanes = &self.accounts[account as usize / self.lanes * self.lanes..][..self.lanes];
            lanes.iter().map(|it| it.held).sum::<i64>()
        };
        match (self.owner(account), self.owner(waiter)) {
            (Owner::Host(_), Owner::Stranger(_)) => false,
            (Owner::Stranger(_), Owner::Host(_)) => true,
            (Owner::Stranger(own), Owner::Stranger(other)) if own == other => true,
            _ => held(account) > held(waiter),
        }
    }

    /// Charges the waiting commands that now fit, one of each account in turn, and lists them.
    pub fn admit(&mut self, admitted: &mut Vec<(Tag, Charge)>) {
        let mut blocked = core::mem::take(&mut self.blocked);
        loop {
            let before = admitted.len();
            for &account in &blocked {
                if let Some(&(tag, pages)) = self.accounts[account as usize].waiting.front()
                    && self.charge_in_turn(Charge { account, pages })
                {
                    self.accounts[account as usize].waiting.pop_front();
                    admitted.push((tag, Charge { account, pages }));
                }
            }
            if admitted.len() == before {
                break;
            }
        }
        blocked.retain(|&account| !self.accounts[account as usize].waiting.is_empty());
        self.blocked = blocked;
    }
}

#[cfg(test)]
mod tests {
    use nvmf::QueueId;

    use super::*;

    const TAG: Tag = Tag {
        queue: QueueId(0),
        slot: 0,
    };

    fn fill(accounts: &mut Accounts, account: u32, pages: u32) -> u32 {
        let charge = Charge { account, pages };
        pages * core::iter::from_fn(|| accounts.charge(charge).then_some(())).count() as u32
    }

    #[test]
    fn hosts_that_never_give_back_leave_each_newcomer_a_command() {
        let mut accounts = Accounts::new(2, 1024);
        let taken = [1, 2, 3, 4, 5, 6].map(|host| {
            let account = accounts.open(Owner::Host(host));
            fill(&mut accounts, account, 256)
        });
        assert_eq!(taken, [512, 256, 256, 256, 256, 256]);
        assert_eq!(
            fill(&mut accounts, 1, 256),
            256,
            "the first host's other lane"
        );
    }

    #[test]
    fn strangers_cannot_use_up_the_floors_of_hosts() {
        let mut accounts = Accounts::new(1, 512);
        for address in 0..100 {
            let account = accounts.open(Owner::Stranger(nvmf::Origin::V4(address)));
            fill(&mut accounts, account, 256);
        }
        assert_eq!(accounts.pages_held(), 512 + STRANGERS_OVERDRAFT as u64);
        let host = accounts.open(Owner::Host(1));
        assert_eq!(fill(&mut accounts, host, 256), 256);
    }

    #[test]
    fn greedy_hosts_come_to_equal_shares() {
        let mut accounts = Accounts::new(1, 900);
        let [first, second] = [1, 2].map(|host| accounts.open(Owner::Host(host)));
        let one = |account| Charge { account, pages: 1 };
        let held = fill(&mut accounts, first, 1) as usize;
        let mut running = VecDeque::from_iter(core::iter::repeat_n(one(first), held));
        (0..1000).for_each(|_| {
            [first, second]
                .into_iter()
                .for_each(|it| accounts.wait(TAG, one(it)))
        });
        for _ in 0..5000 {
            let (mut admitted, done) = (Vec::new(), running.pop_front().unwrap());
            accounts.refund(done);
            accounts.wait(TAG, done);
            accounts.admit(&mut admitted);
            running.extend(admitted.into_iter().map(|it| it.1));
        }
        for account in [first, second] {
            let share = running.iter().filter(|it| it.account == account).count();
            assert!(share.abs_diff(300) <= 2, "{share}");
        }
    }

    #[test]
    fn an_account_passes_to_another_owner_only_once_it_holds_nothing() {
        let mut accounts = Accounts::new(1, 8);
        let account = accounts.open(Owner::Host(1));
        assert!(accounts.charge(Charge { account, pages: 1 }));
        accounts.close(account);
        assert_ne!(accounts.open(Owner::Host(2)), account);
        accounts.refund(Charge { account, pages: 1 });
        assert_eq!(accounts.open(Owner::Host(3)), account);
    }
}
