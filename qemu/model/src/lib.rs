//! A strict model of the erdma adapter.

use std::ffi::OsString;
use std::process::ExitCode;

/// Serves one erdma function for each `--function SOCKET,MAC` in `args`, until killed.
pub fn serve(_args: impl IntoIterator<Item = OsString>) -> ExitCode {
    eprintln!("erdma-model: this build has no vfio-user server");
    ExitCode::FAILURE
}
