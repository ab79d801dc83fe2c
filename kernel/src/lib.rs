//! The Pollux storage appliance.
#![no_std]

extern crate alloc;

pub mod config;
