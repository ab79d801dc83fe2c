//! Builds the firmware, which the runner embeds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const BINARY: &str = "pollux-firmware";
/// The crates of the firmware, whose manifests Cargo's list of sources leaves out.
const CRATES: [&str; 10] = [
    "boot",
    "config",
    "dma",
    "drivers",
    "erdma",
    "kernel",
    "labels",
    "nvmf",
    "nvmf/castagnoli",
    "tls-psk",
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
    let (version, stamped) = (version(&workspace), folder("OUT_DIR", 0).join(BINARY));
    stamp(&firmware, &version, &stamped);
    println!("cargo::rustc-env=POLLUX_FIRMWARE={}", stamped.display());
    println!("cargo::rustc-env=POLLUX_VERSION={version}");
    watch_sources(&firmware);
    for file in ["Cargo.toml", "Cargo.lock", "linker.ld"] {
        watch(&workspace.join(file));
    }
    for name in CRATES {
        watch(&workspace.join(name).join("Cargo.toml"));
    }
}

/// The package's version, with the commit if this is a checkout.
fn version(workspace: &Path) -> String {
    let git = |arguments: &str| {
        let output = Command::new("git")
            .current_dir(workspace)
            .args(arguments.split(' '))
            .output();
        let output = output
            .ok()
            .filter(|it| it.status.success() && workspace.join(".git").exists())?;
        Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let moves = git("rev-parse --git-path logs/HEAD").map(|it| workspace.join(it));
    moves.filter(|it| it.exists()).inspect(|it| watch(it));
    let commit = git("describe --always --abbrev=10 --dirty=.edited --exclude=*");
    let version = env::var("CARGO_PKG_VERSION").expect("Cargo sets it");
    version + &commit.map_or_else(String::new, |it| format!("+{it}"))
}

/// Copies the firmware, with `version` in the place that its `record.rs` keeps for it.
fn stamp(firmware: &Path, version: &str, out: &Path) {
    const LABEL: &[u8] = b"Pollux firmware, version: ";
    let mut bytes = fs::read(firmware).expect("it has been built");
    let place = bytes.windows(LABEL.len()).position(|it| it == LABEL);
    bytes[place.expect("it has the label") + LABEL.len()..][..version.len()]
        .copy_from_slice(version.as_bytes());
    fs::write(out, bytes).expect("OUT_DIR is writable");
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
