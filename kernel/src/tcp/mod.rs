//! The TCP transport. It moves capsules and data, and knows nothing of what commands mean.
//!
//! The control core has the sockets, and does for a worker what the adapter does over RDMA: the
//! worker's [`Link`] posts [`Work`], and the [`Server`] carries it out and sends [`News`].

mod frame;
mod link;
mod loan;
mod server;
mod session;
mod socket;
mod stream;

use nvmf::wire::Response;

pub(crate) use frame::Ends;
pub(crate) use link::Link;
pub(crate) use loan::Loan;
pub(crate) use server::{Event, Server};

/// From a worker to its connection.
pub(crate) enum Work {
    /// Ask the host for the data of the command in this slot.
    Fetch(u16, Loan),
    /// Send the data, if there is any, and then the response. The slot is free again.
    Reply(u16, Loan, Response),
    /// Free the slot without a response.
    Forget(u16),
}

/// From a connection to its worker. Data that is not intact did not match its digest.
#[derive(Clone, Copy)]
pub(crate) enum News {
    /// A command is in the inbox, with this many bytes behind it.
    Arrived {
        slot: u16,
        data_bytes: u32,
        is_intact: bool,
    },
    Fetched {
        slot: u16,
        is_intact: bool,
    },
    /// This many more replies have left their pages.
    Sent(usize),
}
