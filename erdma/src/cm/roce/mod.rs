//! Connections that are made with InfiniBand's messages. In RoCEv2 mode the adapter carries those.
//! In compatibility mode the network card does, and the QPs are iWARP's.

mod datagram;
mod gids;
mod gsi;
mod link;
mod message;
mod path;
mod post;
mod table;

pub(super) use table::Table;

use super::ingress::Ends;
use crate::abi::roce::GSI_QPN;
use crate::{Device, Error, Machine, Pd, Result};
use alloc::boxed::Box;
use core::net::Ipv4Addr;
use core::time::Duration;
use gids::Gids;
use gsi::{Mailbox, Making};
use smoltcp::iface::Interface;

/// The most bytes that go with a request.
pub(super) const MAX_REQUEST_DATA: usize = message::MAX_REQUEST_DATA;

/// The two machines of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Hosts {
    local: Ipv4Addr,
    peer: Ipv4Addr,
}

impl Hosts {
    fn of(ends: Ends) -> Self {
        let (local, peer) = (*ends.local.ip(), *ends.peer.ip());
        Self { local, peer }
    }
}

/// What the manager has on one opening of a device in RoCEv2 mode.
pub(super) struct Attachment {
    /// The lock is never taken but to read. It lets a manager be shared, as in iWARP mode.
    mailbox: spin::Mutex<Box<dyn Mailbox>>,
    gids: Gids,
    /// Since when no send has completed, with all of them outstanding.
    full_since: Option<Duration>,
    failure: Option<Error>,
}

/// An attachment for which the adapter is making the queues.
pub(super) struct NewAttachment<M> {
    pd: Pd,
    gsi: Making<M>,
}

impl<M: Machine> NewAttachment<M> {
    pub fn start(device: &Device<M>) -> Result<Self> {
        Ok(Self {
            pd: device.create_pd()?,
            gsi: Making::start(device),
        })
    }

    pub fn advance(&mut self, device: &Device<M>) -> Result<Option<Attachment>> {
        device.check_own(&self.pd.context)?;
        Ok(self.gsi.advance(device, &self.pd)?.map(|gsi| Attachment {
            mailbox: spin::Mutex::new(Box::new(gsi)),
            gids: Gids::new(device.address_book.clone(), self.pd.clone()),
            full_since: None,
            failure: None,
        }))
    }
}

impl Attachment {
    /// Takes a step towards giving the adapter the interface's addresses. Says if more are needed.
    pub fn follow_addresses(&mut self, interface: &Interface) -> Result<bool> {
        self.gids.follow(interface)?;
        Ok(self.gids.is_behind(interface))
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure
    }

    pub fn needs_turn(&mut self) -> bool {
        self.failure.is_none() && self.mailbox.get_mut().needs_turn()
    }

    pub fn is_due(&self, interface: &Interface) -> bool {
        self.failure.is_none()
            && (self.mailbox.lock().needs_turn() || self.gids.is_behind(interface))
    }

    pub fn notice(&mut self, event: crate::Event) {
        let mailbox = self.mailbox.get_mut();
        match event {
            crate::Event::CqError { cq_number, .. } if cq_number == mailbox.cq_number() => {
                self.failure = Some(Error::Garbage("an error on the connection manager's CQ"));
            }
            crate::Event::QpError {
                qp_number: GSI_QPN, ..
            } => mailbox.restart(),
            _ => {}
        }
    }

    fn check_sends(&mut self, now: Duration, timeout: Duration) -> Result<()> {
        let is_full = self.mailbox.get_mut().is_full();
        self.full_since = self.full_since.or(Some(now)).filter(|_| is_full);
        match self.full_since {
            Some(since) if now.saturating_sub(since) >= timeout => {
                Err(Error::Timeout("the adapter to send a datagram"))
            }
            _ => Ok(()),
        }
    }
}
