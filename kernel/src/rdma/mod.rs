//! The RDMA transport. It moves capsules and data, and knows nothing of what commands mean.

mod link;
mod setup;
mod teardown;

pub(crate) use link::{Link, Shortage};
pub(crate) use setup::{NewKeys, Setup};
pub(crate) use teardown::Teardown;
