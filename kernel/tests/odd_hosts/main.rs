//! Hosts that break the rules or press on the limits, each beside one that must notice nothing.

mod bystander;
mod capsules;
mod garbage;
mod handshakes;
#[path = "../appliance/harness/mod.rs"]
mod harness;
mod keys;
mod late_writes;
mod limits;
mod raw;
mod streams;
