//! Fuzz targets, one for each source of input. `docs/fuzzing.md` tells how to run them.

// The importer lives in the runner's binary, so it is compiled here again.
#[path = "../../qemu/runner/src/import/mod.rs"]
mod import;
mod input;
mod targets;

use targets::import::{note, plan};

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
