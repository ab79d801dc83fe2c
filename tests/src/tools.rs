//! Others' programs that the tests run on the workstation. They come from the lab's cache.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::pollux_binary;

/// It starts no lab, so it does not wait for a turn.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let output = Command::new(pollux_binary()).arg("test-tools").output();
    let output = output.unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let folder = String::from_utf8(output.stdout).unwrap();
    folder.trim_end_matches('\n').into()
});

/// Fetches `chromium` or `promtool` if the cache lacks it, and gives its path.
pub fn test_tool(name: &str) -> PathBuf {
    FOLDER.join(name)
}
