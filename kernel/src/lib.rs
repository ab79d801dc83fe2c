//! The Pollux storage appliance, on any machine that implements [`erdma::Machine`].
//!
//! [`Control::start`] turns a [`config::Config`] and the [`Hardware`] into one [`Control`] loop and
//! a [`Worker`] loop for each other core. The caller steps each with the time. The firmware does
//! that on bare cores, and tests do it in one thread against the adapter model.
#![no_std]

extern crate alloc;

mod buffers;
mod channel;
mod control;
pub mod drive;
mod inbox;
mod link;
pub mod manage;
mod message;
mod rdma;
mod rest;
pub mod saved;
mod span;
mod storage;
mod tcp;
mod worker;

pub use config;
pub use control::{
    Card, Control, Hardware, Refusal, RefusalKind, StartError, State, polling_cores,
};
pub use erdma::Page;
pub use rest::Rest;
pub use span::{Segment, Span};
pub use storage::may_export;
pub use worker::Worker;
