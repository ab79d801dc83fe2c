//! Lists the files of `boot` and `erdma`, which `pollux new` copies into a project.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const CRATES: [&str; 2] = ["boot", "erdma"];

fn main() -> io::Result<()> {
    let folder = |variable| PathBuf::from(env::var_os(variable).expect("Cargo sets it"));
    let workspace = folder("CARGO_MANIFEST_DIR").join("..");
    let mut files = Vec::new();
    for root in CRATES.map(|name| workspace.join(name)) {
        println!("cargo::rerun-if-changed={}", root.display());
        collect(&root, &mut files)?;
    }
    files.sort();

    let mut list = String::new();
    for file in &files {
        let name = file.strip_prefix(&workspace).expect("it was found there");
        writeln!(list, "({name:?}, include_str!({file:?})),").expect("a string takes any text");
    }
    fs::write(folder("OUT_DIR").join("crates.rs"), format!("&[{list}]"))
}

/// Leaves out what editors and builds leave behind, and the tests that need the workspace.
fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_source = [".rs", ".toml", ".ld", ".md"].map(|end| name.ends_with(end));
        if name.starts_with('.') {
            continue;
        } else if path.is_dir() {
            if name == "src" || !folder.join("Cargo.toml").exists() {
                collect(&path, files)?;
            }
        } else if is_source.contains(&true) || name.starts_with("LICENSE") {
            files.push(path);
        }
    }
    Ok(())
}
