//! The RDMA transport. It moves capsules and data, and knows nothing of what commands mean.

mod inbox;
mod link;
mod setup;
mod teardown;

pub(crate) use inbox::Inbox;
pub(crate) use link::{Link, Sent, Shortage};
pub(crate) use setup::{NewKeys, Setup};
pub(crate) use teardown::Teardown;
