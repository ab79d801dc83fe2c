//! The copies of `boot` and `erdma` that a new project gets, since no registry has them.

use anyhow::{Context, Result};
use toml::{Table, Value};

/// Each file's path in the workspace, and its text.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/crates.rs"));
const WORKSPACE: &str = include_str!("../../../Cargo.toml");

/// Each file's path in the project, and its text.
pub(super) fn files() -> impl Iterator<Item = Result<(String, String)>> {
    FILES.iter().map(|&(path, text)| {
        let text = match path.ends_with("/Cargo.toml") {
            true => standing_alone(text).with_context(|| format!("cannot adapt {path}"))?,
            false => text.to_owned(),
        };
        Ok((format!("pollux/{path}"), text))
    })
}

/// Rewrites a manifest so that it needs nothing of the workspace.
fn standing_alone(manifest: &str) -> Result<String> {
    let (mut manifest, root): (Table, Table) = (manifest.parse()?, WORKSPACE.parse()?);
    manifest.remove("dev-dependencies");
    manifest.remove("lints");
    let package = manifest.get_mut("package").and_then(Value::as_table_mut);
    for (key, value) in package.context("it has no package")? {
        if value.get("workspace").is_some() {
            *value = root["workspace"]["package"][key].clone();
        }
    }
    Ok(manifest.to_string())
}
