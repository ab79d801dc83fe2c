//! NVMe/TCP.
//!
//! A socket starts at the [`Listener`], which reads as far as the first command. It then moves to
//! its queue's poll group, which does all its TCP, TLS and PDUs. When the queue stops, it moves
//! back to be closed.

mod budget;
mod checksum;
mod connection;
mod listener;
mod poller;
mod socket;
mod stack;
mod stream;
mod tls;
mod unbound;

pub(crate) use connection::TcpConnection;
pub(crate) use listener::{Destination, Listener};
pub(crate) use poller::Poller;
pub(crate) use stack::Stack;
