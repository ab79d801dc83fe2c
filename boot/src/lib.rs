//! From an x86-64 loader to Rust on every core.
#![no_std]
