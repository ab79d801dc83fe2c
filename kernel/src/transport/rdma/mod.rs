//! NVMe over RDMA, on the erdma adapter.

mod adapter;
mod batch;
mod connection;
mod cqs;
mod listener;
mod poller;
mod setup;
mod teardown;
mod turns;
mod window;

use alloc::boxed::Box;
use alloc::vec::Vec;

use erdma::{Cq, FastRegion};
use nvmf::QueueId;

pub(crate) use adapter::Adapter;
pub(crate) use connection::RdmaConnection;
pub(crate) use listener::Listener;
pub(crate) use poller::Poller;

pub(crate) enum ToPoller<M> {
    AddCq(Box<Cq<M>>),
    /// No queue uses the completion queue with this number any more.
    DropCq(u32),
    /// More fast-registration MRs. An empty list means that there are no more to be had.
    AddKeys(QueueId, Vec<FastRegion>),
}

pub(crate) enum ToListener {
    /// A fetch waits for a fast-registration MR.
    WantKeys(QueueId),
}
