//! The appliance as its hosts see it: the code that ships, the adapter model, simulated drives and
//! the native initiator, all in one thread on a clock that the test controls.
//!
//! Statuses and offsets are written as the NVMe specification numbers them, and are not taken
//! from the code under test. `POLLUX_SEED=N` makes the cores take their turns in another order.

extern crate harness;

mod ana;
mod auth;
mod bad_commands;
mod bursts;
mod commands;
mod compat;
mod connect;
mod controller;
mod discovery;
mod drives;
mod durability;
mod fairness;
mod fused;
mod identify;
mod leaks;
mod limits;
mod live;
mod load;
mod logs;
mod management;
mod network;
mod ports;
mod recovery;
mod reservations;
mod roce;
mod tcp;
mod transfers;
mod volumes;
