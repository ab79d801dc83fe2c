//! The Pollux storage appliance, on any machine that implements [`erdma::Machine`].
//!
//! [`Control::start`] turns a [`config::Config`] and the [`Hardware`] into one [`Control`] loop and
//! a [`PollGroup`] for each other core. The caller steps each with the time. The firmware does
//! that on bare cores, and tests do it in one thread against the adapter model.
#![no_std]

extern crate alloc;

mod accounts;
mod bdev;
mod cancel;
mod channel;
mod contention;
mod control;
mod fair;
mod fused;
mod gather;
mod intake;
mod message;
pub mod mgmt;
mod net;
mod poll_group;
mod qpair;
mod ration;
mod request;
mod resources;
mod rest;
pub mod store;
mod tasks;
mod transport;
pub mod upgrade;
mod wall_clock;

pub use bdev::may_export;
pub use config;
pub use control::{
    Control, Ending, Hardware, Refusal, RefusalKind, StartError, State, polling_cores,
};
pub use net::{Card, CardQueue};
pub use poll_group::PollGroup;
pub use rest::Rest;
