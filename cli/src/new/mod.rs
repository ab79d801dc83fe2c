//! `pollux new`.

mod crates;

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use runner::{VERSION, note};

const MANIFEST: &str = include_str!("../../template/manifest.toml");
const CARGO_CONFIG: &str = include_str!("../../template/config.toml");
const VERBATIM: [(&str, &str); 5] = [
    (".gitignore", "/target/\n"),
    // The project starts with the versions that were tested. Cargo drops those it does not need.
    ("Cargo.lock", include_str!("../../../Cargo.lock")),
    ("build.rs", include_str!("../../template/build.rs")),
    ("src/main.rs", include_str!("../../template/src/main.rs")),
    ("src/tests.rs", include_str!("../../template/src/tests.rs")),
];

/// Longer names are refused by crates.io, and Cargo's files add to them.
const LONGEST_NAME: usize = 64;
const TAKEN_BY_CRATES: [&str; 6] = ["alloc", "boot", "core", "erdma", "std", "test"];
const TAKEN_BY_CARGO: [&str; 4] = ["build", "deps", "examples", "incremental"];

pub(crate) fn run(folder: &Path) -> Result<ExitCode> {
    let files = project(name_of(folder)?)?;
    // This refuses even an empty folder or a link, so all that is in it is ours.
    match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{folder:?} exists already: choose another name, or move it away")
        }
        outcome => outcome.with_context(|| {
            format!("cannot make {folder:?}, which must be in a folder that exists and is writable")
        })?,
    }
    let write = |(path, text): &(String, String)| {
        let path = folder.join(path);
        let written = fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {path:?}"))
    };
    // Half a project would only be in the way of the next try.
    (files.iter().try_for_each(write)).inspect_err(|_| _ = fs::remove_dir_all(folder))?;
    note(format_args!(
        "made {folder:?}: there, `cargo run` boots the kernel and `cargo test` tests it"
    ));
    Ok(ExitCode::SUCCESS)
}

fn name_of(folder: &Path) -> Result<&str> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '-' || it == '_';
    let name = (folder.file_name().and_then(|name| name.to_str()))
        .filter(|name| name.starts_with(|it: char| it.is_ascii_alphabetic()))
        .filter(|name| name.len() <= LONGEST_NAME && name.chars().all(is_allowed));
    let name = name.with_context(|| {
        format!(
            "{folder:?} cannot name a kernel: begin with a letter, and use at most \
             {LONGEST_NAME} letters, digits, `-` and `_`"
        )
    })?;
    ensure!(
        !TAKEN_BY_CRATES.contains(&name),
        "a crate that kernels use is called {name:?}: choose another name"
    );
    ensure!(
        !TAKEN_BY_CARGO.contains(&name),
        "Cargo keeps the name {name:?} for a folder of its own: choose another name"
    );
    Ok(name)
}

/// Each file's path in the project, and its text.
fn project(name: &str) -> Result<Vec<(String, String)>> {
    let manifest = MANIFEST.replace("@NAME@", name);
    let command = toml::Value::from(own_command()?).to_string();
    let filled_in = [
        ("Cargo.toml", manifest.replace("@VERSION@", VERSION)),
        (
            ".cargo/config.toml",
            CARGO_CONFIG.replace("@COMMAND@", &command),
        ),
    ];
    let verbatim = VERBATIM.map(|(path, text)| (path, text.to_owned()));
    let own = filled_in.into_iter().chain(verbatim);
    let own = own.map(|(path, text)| Ok((path.to_owned(), text)));
    own.chain(crates::files()).collect()
}

/// How Cargo can run this program: by name if it is installed, so that the project works on other
/// machines too, and otherwise by its path.
fn own_command() -> Result<String> {
    const NAME: &str = "pollux";
    let own = env::current_exe().and_then(fs::canonicalize);
    let own = own.context("cannot find this command's own file")?;
    let folders = env::var_os("PATH").unwrap_or_default();
    let installed = env::split_paths(&folders).find_map(|it| it.join(NAME).canonicalize().ok());
    if installed.as_ref() == Some(&own) {
        return Ok(NAME.into());
    }
    let path = own.to_str().map(str::to_owned);
    path.with_context(|| format!("Cargo cannot run {own:?}: install the command in $PATH"))
}
