//! Links the firmware as a freestanding image.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `boot` sets this, and is a dependency only with the `virtio` feature.
    if let Ok(link) = std::env::var("DEP_BOOT_LINK") {
        println!("cargo::rustc-link-arg-bins={link}");
    }
}
