//! The RDMA transport. It moves capsules and data, and knows nothing of what commands mean.

mod inbox;
mod link;
mod setup;

pub(crate) use inbox::Inbox;
pub(crate) use link::{Completed, Link, Shortage};
pub(crate) use setup::{NewKeys, Setup};
