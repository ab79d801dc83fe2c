//! What the kernel's tests start from: an appliance, its drives and its hosts in one thread.
#![allow(
    missing_docs,
    reason = "most items are named after what they stand for"
)]

mod console;
mod dhcp;
mod drive;
mod lab;
mod machine;
mod namespaces;
mod tcp;
mod wire;

pub use std::time::Duration;

pub use console::{attach as attach_console, console};
pub use dhcp::DhcpServer;
pub use drive::{SimulatedDrive, SimulatedQueue, check_request};
pub use erdma_model::Steering;
pub use initiator::{Carriage, ControllerOptions, Error, QueueOptions, Reply, Request, State};
pub use lab::{BOTH_PORTS, Controller, Host, Lab, Queue, Setup, TARGET, TCP_TARGET};
pub use machine::{Card, Worker, hardware, mac};
pub use namespaces::*;
pub use tcp::{TcpClient, TcpStream};
pub use wire::*;

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// `length` bytes that only this `seed` gives.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len());
    if actual != expected {
        let first = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ, first at {first:?}", actual.len());
    }
}
