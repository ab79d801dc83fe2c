//! Hosts that break the rules or press on the limits, each beside one that must notice nothing.

extern crate harness;

mod bystander;
mod capsules;
mod garbage;
mod handshakes;
mod heap;
mod keys;
mod late_writes;
mod limits;
mod raw;
mod streams;
mod tls;
mod unruly;
