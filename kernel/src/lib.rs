//! The Pollux storage appliance.
#![no_std]

extern crate alloc;

pub mod config;
pub mod drive;
mod span;

pub use span::{Page, Segment, Span};
