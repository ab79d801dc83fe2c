//! Fuzz targets, one for each source of input. `docs/internals/fuzzing.md` tells how to run them.

mod input;
mod targets;

/// Feeds bytes to the parsers behind one source of input.
pub struct Target {
    /// What `fuzz/run` calls it.
    pub name: &'static str,
    /// Panics if an invariant breaks. Says whether the product accepted any of the input, if the
    /// parser tells.
    pub run: fn(&[u8]) -> Option<bool>,
    /// Inputs to start from, each of which is accepted.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub use targets::TARGETS;
