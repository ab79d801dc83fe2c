//! Memory that devices can reach, with one owner at a time.
//!
//! A [`Buffer`] moves into a device and comes back with the completion. Only [`Pool::release`]
//! frees its pages, so a buffer that is dropped in flight leaks, and no device ever reaches freed
//! memory. Its pages come from one of three places:
//!
//! - a core's [`Pool`], for data on its way to or from a drive;
//! - a [`PageTable`], whose pages are replaced and never overwritten;
//! - the [`Slots`] in which a queue receives its commands.
#![no_std]
#![allow(unsafe_code)]

extern crate alloc;

mod buffer;
mod domain;
mod epoch;
mod limbo;
mod platform;
mod pool;
mod queue;
mod slots;
mod span;
mod table;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

pub use buffer::Buffer;
pub use domain::Domain;
pub use limbo::Grace;
pub use platform::{Frames, PAGE_SIZE, Page, Platform, Registers};
pub use pool::{Pool, PoolOptions, Purpose};
pub use queue::BufferQueue;
pub use slots::{HEADER_SIZE, Slots};
pub use span::{Segment, Span};
pub use table::{Mapping, PageTable};
