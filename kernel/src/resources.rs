//! What the requests of one poll group share, and the lists in which they wait for it.

use alloc::vec::Vec;
use core::time::Duration;

use dma::Buffer;
use erdma::Machine;
use nvmf::QueueId;

use crate::accounts::{Accounts, Charge};
use crate::bdev::{Devices, Volume};
use crate::channel::Channel;
use crate::fair::FairQueue;
use crate::message::{Event, Message, Tag};
use crate::qpair::QueuePair;

/// Drives that are plugged in later get a lane of their own in the accounts, up to this many.
const SPARE_LANES: usize = 8;

pub(crate) struct Resources<M: Machine, Q> {
    pub control: Channel<Event<M>, Message<M>>,
    pub devices: Devices<M, Q>,
    pub volumes: Vec<Volume<M>>,
    pub accounts: Accounts,
    /// The requests that try again in each turn.
    pub retries: FairQueue<Tag>,
    /// The volumes on which requests may wait for a limit.
    pub throttled: Vec<u32>,
    /// The queues whose latest command may be the first half of a fused pair.
    pub half_fused: Vec<QueueId>,
    /// The queues that may have something to send.
    pub touched: Vec<QueueId>,
    /// When this turn began.
    pub now: Duration,
    /// The same in microseconds, narrow enough to keep with each request.
    pub micros: u32,
}

impl<M: Machine, Q> Resources<M, Q> {
    pub fn new(
        control: Channel<Event<M>, Message<M>>,
        devices: Devices<M, Q>,
        max_pages: usize,
    ) -> Self {
        Self {
            control,
            accounts: Accounts::new(1 + devices.drives.len() + SPARE_LANES, max_pages),
            devices,
            volumes: Vec::new(),
            retries: FairQueue::with_capacity(nvmf::MAX_QUEUE_DEPTH.into()),
            throttled: Vec::new(),
            half_fused: Vec::new(),
            touched: Vec::new(),
            now: Duration::ZERO,
            micros: 0,
        }
    }

    #[inline(always)]
    pub fn touch(&mut self, qpair: &mut QueuePair<M>) {
        if !qpair.is_touched {
            qpair.is_touched = true;
            self.touched.push(qpair.id);
        }
    }

    /// Takes back a buffer that was with a transport, and refunds the charge in its tag.
    #[inline(always)]
    pub fn reclaim(&mut self, buffer: Buffer) {
        self.accounts.refund(Charge::from_tag(buffer.tag()));
        self.devices.pool.release(buffer);
    }
}
