//! The Pollux storage appliance.
#![no_std]
