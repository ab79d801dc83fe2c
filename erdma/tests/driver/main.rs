//! The driver against the model of the adapter, in one process.
#![allow(unsafe_code, reason = "tests lend memory, and play a faulty adapter")]

mod compat;
mod connections;
mod crashes;
mod device;
mod endings;
mod endpoints;
mod failures;
mod garbage;
mod guesses;
mod handshakes;
mod hardware;
mod identity;
mod ids;
mod kept_completions;
mod leased;
mod lifetimes;
mod network;
mod pieces;
mod placement;
mod pool;
mod redialling;
mod regions;
mod requests;
mod restarts;
mod rig;
mod rings;
mod roce;
mod roce_connections;
mod shared_rings;
mod states;
