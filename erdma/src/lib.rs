//! A `no_std` driver for Alibaba's Elastic RDMA adapter, in iWARP or RoCEv2 mode.
//!
//! It has run against a model of the adapter only, never against a real one.
//!
//! | To do this | Use |
//! |---|---|
//! | Give the driver registers, frames and a clock | [`Machine`] |
//! | Start the adapter, and create objects on it | [`Device`], [`Opening`], [`Pending`] |
//! | Hold bytes that the adapter can reach | [`Memory`], [`Pool`] |
//! | Name those bytes in work requests | [`Region`], [`FastRegion`], [`Sge`], [`LeasedBytes`], [`Remote`] |
//! | Post work and collect it | [`Qp`], [`Request`], [`Cq`], [`Completion`] |
//! | Save the memory of idle send rings | [`SharedSendRing`], [`SendRingPool`] |
//! | Connect to peers | [`cm::Manager`], or the blocking [`cm::Endpoint`] |
//! | Send datagrams, in RoCEv2 mode | [`QpOptions::datagram`], [`AddressHandle`], [`Request::send_to`] |
//!
//! ```
//! use core::time::Duration;
//! use erdma::{Machine, Payload, Request, cm::Endpoint, smoltcp::phy};
//!
//! fn greet(machine: impl Machine, card: impl phy::Device) -> erdma::Result<()> {
//!     let mut node = Endpoint::open(machine, card, [192, 0, 2, 10].into(), 24)?;
//!     let (mut qp, mut cq) = node.create_queues(16)?;
//!     node.connect(&qp, "192.0.2.1:7471".parse().unwrap(), &[])?;
//!     qp.post(Request::send(Payload::Inline(b"hello")).signalled())?;
//!     qp.ring();
//!     node.complete(&mut qp, &mut cq, Duration::from_secs(1))?;
//!     Ok(())
//! }
//! ```
//!
//! The default feature `cm` brings [`cm`] and smoltcp.
//!
//! # Ownership
//!
//! Drop any object on any core, outside interrupt handlers. A later [`Device::step`] destroys it
//! on the adapter, after whatever depends on it. Only then do its pages and its number return.
#![no_std]
#![cfg_attr(
    not(feature = "cm"),
    allow(dead_code, reason = "QPs keep some state for `cm`")
)]

extern crate alloc;

#[doc(hidden)]
pub mod abi;
mod address;
#[cfg(feature = "cm")]
pub mod cm;
mod completion;
mod cq;
mod device;
mod doorbell;
mod error;
mod lifecycle;
mod machine;
mod memory;
mod pool;
mod qp;
mod region;
mod request;

pub use address::{Address, AddressHandle};
pub use completion::{Completion, Fault, Operation, Queue, Sender};
pub use cq::{Cq, CqHandle, CqOptions, Notify};
pub use device::{
    Closing, Counters, Device, DeviceOptions, Event, EventQueue, Info, Mode, Objects, Opening, Pd,
    Port, QpErrorKind, Traffic, reset,
};
pub use error::{BatchError, Error, Result};
pub use lifecycle::{Pending, Resource};
pub use machine::{Frames, Machine, PAGE_SIZE};
pub use memory::{Memory, Page};
pub use pool::{Lease, LeasePages, LeasedBytes, Pool, PoolOptions};
pub use qp::{
    Path, Qp, QpHandle, QpOptions, QpState, QpStatus, ResetQp, SendRingPool, SendRingPoolOptions,
    SharedSendRing,
};
pub use region::{Access, DmaKey, DmaRegion, FastRegion, Region, Remote, Sge};
pub use request::{Payload, Recipient, Request};
#[cfg(feature = "cm")]
pub use smoltcp;

/// The adapter's PCI vendor id.
pub const VENDOR_ID: u16 = abi::register::VENDOR_ID;
/// The adapter's PCI device id.
pub const DEVICE_ID: u16 = abi::register::DEVICE_ID;
/// The most SGEs in a send or a write. A receive and a read have one.
pub const MAX_SGES: usize = abi::limits::MAX_SEND_SGES;
/// The most bytes in a [`Payload::Inline`].
pub const MAX_INLINE_BYTES: usize = abi::limits::MAX_INLINE_BYTES;
/// The most reads that a QP may have outstanding. More end in [`Fault::TooManyReads`].
pub const MAX_OUTSTANDING_READS: usize = abi::limits::MAX_OUTSTANDING_READS;
/// The most pages in a [`FastRegion`].
pub const MAX_FAST_REGION_PAGES: usize = abi::limits::MAX_FAST_REGISTER_PAGES;
/// The largest send ring, in WQEBBs: blocks of 32 bytes, of which a request takes one to four.
pub const MAX_SEND_WQEBBS: usize = abi::limits::MAX_SQ_WQEBBS;
