//! Keeps one drive's commands from taking a core's whole pool, so that a drive which stalls holds
//! up no other namespace.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use nvmf::QueueId;

use crate::message::Tag;

/// The bytes that a command counts against its drive's quota.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub drive: usize,
    pub bytes: usize,
}

#[derive(Clone, Default)]
struct Account {
    claimed: usize,
    /// Served strictly in order, like those that wait for the pool itself.
    waiting: VecDeque<(Tag, usize)>,
}

impl Account {
    /// A drive that holds nothing may pass the limit, so that no command is too large.
    #[inline]
    fn has_room(&self, bytes: usize, limit: usize) -> bool {
        self.claimed == 0 || self.claimed + bytes <= limit
    }
}

pub(super) struct Quotas {
    limit: usize,
    /// By drive.
    accounts: Vec<Account>,
}

impl Quotas {
    pub fn new(drives: usize, limit: usize) -> Self {
        Self {
            limit,
            accounts: alloc::vec![Account::default(); drives],
        }
    }

    /// Grants the claim, or else has it wait for [`next_granted`](Self::next_granted).
    #[inline]
    pub fn claim(&mut self, tag: Tag, Claim { drive, bytes }: Claim) -> bool {
        let account = &mut self.accounts[drive];
        let granted = account.waiting.is_empty() && account.has_room(bytes, self.limit);
        if granted {
            account.claimed += bytes;
        } else {
            account.waiting.push_back((tag, bytes));
        }
        granted
    }

    #[inline]
    pub fn release(&mut self, claim: Claim) {
        self.accounts[claim.drive].claimed -= claim.bytes;
    }

    #[inline]
    pub fn next_granted(&mut self) -> Option<(Tag, Claim)> {
        self.accounts
            .iter_mut()
            .enumerate()
            .find_map(|(drive, account)| {
                let &(tag, bytes) = account.waiting.front()?;
                account.has_room(bytes, self.limit).then(|| {
                    account.waiting.pop_front();
                    account.claimed += bytes;
                    (tag, Claim { drive, bytes })
                })
            })
    }

    /// Drops the waiting claims of a queue that has stopped.
    pub fn forget(&mut self, queue: QueueId) {
        for account in &mut self.accounts {
            account.waiting.retain(|(tag, _)| tag.queue != queue);
        }
    }
}
