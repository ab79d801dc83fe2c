//! Building what the tests run, which `cargo test` alone would not.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The `pollux` binary, in the profile of the running test.
static POLLUX: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = profile_folder();
    let profile = match folder.file_name().and_then(|name| name.to_str()) {
        Some("debug") | None => "dev",
        Some(name) => name,
    };
    // With a test among the targets, features are those of `cargo test`, and its work is reused.
    let targets = ["--bin", "pollux", "--test", "packages"];
    build(
        &target_folder(),
        &[&targets[..], &["--profile", profile]].concat(),
    );
    folder.join("pollux")
});

/// Builds `pollux`, and gives its path.
pub fn pollux_binary() -> &'static Path {
    &POLLUX
}

/// Builds a binary of `tests/kernels`, and gives its path.
pub fn test_kernel(name: &str) -> PathBuf {
    // The firmware's folder, where the crates that they share are built already.
    let target = target_folder().join("firmware");
    let image = ["--profile", "image", "--features", "image"];
    build(
        &target,
        &[["--package", "test-kernels", "--bin", name], image].concat(),
    );
    target.join("image").join(name)
}

pub(crate) fn target_folder() -> PathBuf {
    profile_folder().parent().unwrap().to_owned()
}

/// A test's binary is `TARGET/PROFILE/deps/NAME`.
fn profile_folder() -> PathBuf {
    env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .to_owned()
}

fn build(target: &Path, arguments: &[&str]) {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    cargo
        .args(["build", "--quiet", "--target-dir"])
        .arg(target)
        .args(arguments);
    // They describe this package, and `ring` is built anew whenever they differ.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_MANIFEST_") || text.starts_with("CARGO_PKG_") {
            cargo.env_remove(name);
        }
    }
    let output = cargo.output().unwrap();
    assert!(
        output.status.success(),
        "{cargo:?}:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
