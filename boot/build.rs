//! Offers kernels one linker argument, `DEP_BOOT_LINK`, that makes a freestanding image.
//!
//! Cargo does not pass link arguments on from a dependency, but it does pass metadata.

use std::path::PathBuf;
use std::{env, fs, io};

const ARGUMENTS: &str = "-nostartfiles -nostdlib -static -no-pie \
    -Wl,--build-id=none -Wl,-z,norelro -Wl,-z,max-page-size=4096";

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let script = out.join("linker.ld");
    fs::write(&script, include_bytes!("linker.ld"))?;

    let quoted = script.to_string_lossy().replace('\\', r"\\");
    let quoted = quoted.replace('"', "\\\"");
    let response_file = out.join("link-arguments");
    fs::write(&response_file, format!("{ARGUMENTS} -T \"{quoted}\"\n"))?;

    println!("cargo::metadata=link=@{}", response_file.display());
    println!("cargo::rerun-if-changed=linker.ld");

    println!("cargo::rustc-check-cfg=cfg(frame_pointers)");
    if has_frame_pointers() {
        println!("cargo::rustc-cfg=frame_pointers");
    }
    Ok(())
}

/// Whether every function keeps a frame pointer, so that a crash can list its callers exactly.
fn has_frame_pointers() -> bool {
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let last = (flags.rsplit('\x1f')).find_map(|flag| flag.split_once("force-frame-pointers"));
    last.is_some_and(|(_, value)| ["", "=y", "=yes", "=on", "=true"].contains(&value))
}
