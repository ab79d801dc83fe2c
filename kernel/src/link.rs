//! A connection as its worker uses it, over either transport.

use alloc::boxed::Box;

use erdma::{Error, Machine};
use nvmf::QueuePlan;
use nvmf::wire::Keyed;

use crate::rdma::{self, Shortage};
use crate::{Span, tcp};

/// The tag is a byte of its own, since the short ways test it for every command.
#[repr(u8)]
#[expect(
    clippy::large_enum_variant,
    reason = "the RDMA path follows no pointer"
)]
pub(crate) enum Link<M> {
    Rdma(rdma::Link<M>),
    Tcp(Box<tcp::Link>),
}

impl<M: Machine> Link<M> {
    pub fn plan(&self) -> &QueuePlan {
        match self {
            Self::Rdma(link) => link.plan(),
            Self::Tcp(link) => link.plan(),
        }
    }

    pub fn qp_number(&self) -> Option<u32> {
        match self {
            Self::Rdma(link) => Some(link.handle().number()),
            Self::Tcp(_) => None,
        }
    }

    /// The first thing that went wrong, if anything has.
    pub fn fault(&self) -> Option<Error> {
        match self {
            Self::Rdma(link) => link.fault(),
            Self::Tcp(link) => link.fault(),
        }
    }

    pub fn fail(&mut self, error: Error) {
        match self {
            Self::Rdma(link) => link.fail(error),
            Self::Tcp(link) => link.fail(error),
        }
    }

    /// A count that grows whenever the oldest send completes.
    pub fn sent(&self) -> u64 {
        match self {
            Self::Rdma(link) => link.sent(),
            Self::Tcp(link) => link.sent(),
        }
    }

    /// What [`sent`](Self::sent) reaches with the sends that are under way, if any are.
    pub fn mark_sends(&self) -> Option<u64> {
        let posted = match self {
            Self::Rdma(link) => link.posted(),
            Self::Tcp(link) => link.posted(),
        };
        (posted > self.sent()).then_some(posted)
    }

    /// Brings the data of the command in `slot` from the host into `sink`.
    ///
    /// # Safety
    ///
    /// The pages of `sink` stay allocated until the fetch has been reported, or the transport has
    /// let go of the link.
    #[expect(unsafe_code, reason = "passes the promise on to the transport")]
    pub unsafe fn fetch(
        &mut self,
        slot: u16,
        source: Keyed,
        sink: Span<'_>,
    ) -> Result<(), Shortage> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Rdma(link) => return link.fetch(slot, source, sink),
                Self::Tcp(link) => link.fetch(slot, sink),
            }
        }
        Ok(())
    }

    /// Whether it takes a reply whose payload lies in this many `pages`.
    #[inline]
    pub fn has_room_to_reply(&self, pages: usize) -> bool {
        match self {
            Self::Rdma(link) => link.has_room_to_reply(pages),
            Self::Tcp(link) => link.has_room_to_reply(pages),
        }
    }
}
