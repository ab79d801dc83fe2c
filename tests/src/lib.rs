//! The harness of the end-to-end tests: it builds `pollux`, runs it, and checks what came out.
//!
//! ```no_run
//! use end_to_end::Pollux;
//!
//! let outcome = Pollux::new("host").args(["--cores", "4"]).script("lab.sh").run();
//! outcome.assert_success();
//! ```
//!
//! Only one `pollux` runs at a time, even across test processes, so a test must
//! finish one run before it starts the next.

mod build;
mod monitor;
mod run;
mod tools;

pub use build::{pollux_binary, test_kernel};
pub use monitor::Monitor;
pub use run::{Outcome, Pollux, Running, wait_until};
pub use tempfile::{TempDir, tempdir};
pub use tools::test_tool;
