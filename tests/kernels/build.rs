//! Links the kernels as freestanding images.

use std::env;

fn main() {
    let link = env::var("DEP_BOOT_LINK").expect("`boot` is a dependency");
    for kernel in ["hello", "machine", "self-test", "verbs"] {
        println!("cargo::rustc-link-arg-bin={kernel}={link}");
    }

    // This one takes nothing from `boot`.
    let folder = env::var("CARGO_MANIFEST_DIR").expect("Cargo sets it");
    let script = format!("{folder}/src/bin/standalone/linker.ld");
    for argument in ["-nostdlib", "-static", "-no-pie", "-T", &script] {
        println!("cargo::rustc-link-arg-bin=standalone={argument}");
    }
    println!("cargo::rerun-if-changed={script}");
}
