//! Drives the model at the level of registers and rings, with none of our driver's logic.

mod events;
mod faults;
mod garbage;
mod object_rules;
mod queue_rules;
mod rig;
mod roce_rules;
mod server;
mod transfers;
mod work_rules;
