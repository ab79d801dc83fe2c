//! Builds the firmware, which the runner embeds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const BINARY: &str = "pollux-firmware";
/// The crates of the firmware, whose manifests Cargo's list of sources leaves out.
const CRATES: [&str; 9] = [
    "boot", "config", "dma", "drivers", "erdma", "kernel", "labels", "nvmf", "tls-psk",
];
/// What Cargo sets for this build, such as clippy or coverage, and a freestanding image must not get.
const INHERITED: [&str; 7] = [
    "CARGO_BUILD_TARGET",
    "CARGO_ENCODED_RUSTFLAGS",
    "CARGO_INCREMENTAL",
    "CLIPPY_ARGS",
    "RUSTC_WORKSPACE_WRAPPER",
    "RUSTC_WRAPPER",
    "RUSTFLAGS",
];
/// How the variables begin that describe this package. `ring` is built anew whenever they differ.
const OF_THIS_PACKAGE: [&str; 4] = ["CARGO_CFG_", "CARGO_MANIFEST_", "CARGO_PKG_", "OUT_DIR"];
/// `ring` has some C. Where a distribution's compiler hardens it by default, it would need libc.
const CFLAGS: &str = "-fno-stack-protector -U_FORTIFY_SOURCE";

fn main() {
    let workspace = folder("CARGO_MANIFEST_DIR", 2);
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out, and all profiles share one firmware.
    let target = folder("OUT_DIR", 4).join("firmware");
    let firmware = target.join("image").join(BINARY);

    build(&workspace, &target);
    println!("cargo::rustc-env=POLLUX_FIRMWARE={}", firmware.display());
    watch_sources(&firmware);
    for file in ["Cargo.toml", "Cargo.lock", "linker.ld"] {
        watch(&workspace.join(file));
    }
    for name in CRATES {
        watch(&workspace.join(name).join("Cargo.toml"));
    }
}

/// The folder `levels` above the one that `variable` names.
fn folder(variable: &str, levels: usize) -> PathBuf {
    let start = PathBuf::from(env::var_os(variable).expect("Cargo sets it"));
    let found = start.ancestors().nth(levels);
    found.expect("it lies that deep").to_owned()
}

fn build(workspace: &Path, target: &Path) {
    let mut cargo = Command::new(env::var_os("CARGO").expect("Cargo sets it"));
    cargo.current_dir(workspace);
    cargo.args(["build", "--package", "kernel", "--bin", BINARY]);
    cargo.args(["--features", "image", "--profile", "image"]);
    cargo.arg("--target-dir").arg(target);
    for variable in INHERITED {
        cargo.env_remove(variable);
    }
    for (name, _) in env::vars_os() {
        if (OF_THIS_PACKAGE.iter()).any(|start| name.to_string_lossy().starts_with(start)) {
            cargo.env_remove(name);
        }
    }
    cargo.env("CFLAGS", CFLAGS);
    let status = cargo.status().expect("Cargo runs");
    assert!(status.success(), "the firmware failed to build");
}

/// Watches the files that Cargo lists, in Make's syntax, as the sources of `binary`.
fn watch_sources(binary: &Path) {
    let rule = fs::read_to_string(binary.with_extension("d")).expect("Cargo writes it");
    let rule = rule.replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1) {
        watch(Path::new(&source.replace('\0', " ")));
    }
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}
