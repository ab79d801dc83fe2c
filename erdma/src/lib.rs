//! A no_std driver for Alibaba's Elastic RDMA adapter.
#![no_std]

#[doc(hidden)]
pub mod abi;
mod machine;

pub use machine::{Frames, Machine, PAGE_SIZE};
