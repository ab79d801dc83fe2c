//! A no_std driver for Alibaba's Elastic RDMA adapter.
#![no_std]

mod machine;

pub use machine::{Frames, Machine, PAGE_SIZE};
