//! A native NVMe-oF host on the `erdma` driver and smoltcp, for load and for odd requests.
//!
//! | To do this | Use |
//! |---|---|
//! | Join the network | [`Host`] |
//! | Connect as Linux does | [`Controller`] |
//! | Open one connection, with any private data | [`Queue`] |
//! | Send any command, well formed or not | [`Request`], [`Reply`] |
//!
//! [`Host::step`], [`Queue::post`], [`Queue::ring`] and [`Queue::poll`] never wait for the target.
//! The calls that do wait have a deadline, and run [`Host::while_waiting`] meanwhile, so a target
//! can share their thread.
//!
//! ```
//! use erdma::{Machine, smoltcp::phy};
//! use initiator::{Controller, ControllerOptions, Host, Request};
//!
//! fn first_block(machine: impl Machine, card: impl phy::Device) -> initiator::Result<Vec<u8>> {
//!     let host = Host::open(machine, card, [192, 0, 2, 2].into(), 24)?;
//!     let target = "192.0.2.10:4420".parse().unwrap();
//!     let options = ControllerOptions::new(target, "nqn.2026-12.example.pollux:demo");
//!     let mut controller = Controller::connect(&host, options)?;
//!     Ok(controller.io[0].run(Request::read(1, 0, 1, 512))?.data)
//! }
//! ```

mod buffer;
mod commands;
mod controller;
mod error;
mod host;
mod queue;
mod rdma;
mod request;
mod tcp;
mod tls;

pub use controller::{Controller, ControllerOptions};
pub use error::{Error, Result};
pub use host::Host;
pub use queue::{Queue, QueueOptions, State};
pub use request::{Carriage, Reply, Request};
pub use tls::Psk;
