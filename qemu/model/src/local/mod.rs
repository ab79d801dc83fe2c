//! The in-process face: what a driver needs of a machine, without the machine.

mod clock;
mod frames;
mod function;
mod switch;

pub(crate) use clock::Clock;
pub(crate) use frames::FramePool;
pub use function::Function;
pub(crate) use switch::Switch;
pub use switch::{Port, Steering};
