//! A file that `nvmetcli` saved. What is converted must print as a valid configuration, whatever
//! text the notes in its comments quote.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;

use kernel::config::Config;

/// Stands in for the runner's module, so that the importer neither reads a file nor prints.
pub mod plan {
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;

    use anyhow::{Error, Result, bail};

    /// The "path" is the file's contents. The printed result comes back as an error.
    pub fn read_file<T: ToString>(
        path: &Path,
        parse: impl FnOnce(Vec<u8>) -> Result<T>,
    ) -> Result<T> {
        match parse(path.as_os_str().as_bytes().into()) {
            Ok(import) => Err(Error::msg(Box::<str>::from(import.to_string()))),
            Err(error) => bail!("{error:#}"),
        }
    }
}

pub fn note(_: impl Display) {}

pub fn run(file: &[u8]) -> bool {
    let mappings = ["/dev/nvme0n1=S4EW".parse().expect("well formed")];
    let outcome = crate::import::run(OsStr::from_bytes(file).as_ref(), &mappings);
    let Ok(printed) = outcome.expect_err("see `plan`").downcast::<Box<str>>() else {
        return false;
    };
    let config = Config::parse(printed.as_bytes()).unwrap_or_else(|e| panic!("{e}: {printed}"));
    let notes = printed
        .strip_suffix(&config.to_string())
        .expect("canonical");
    assert!(
        notes
            .lines()
            .all(|line| line.is_empty() || line.starts_with('#'))
    );
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![include_bytes!("../../../qemu/runner/src/import/sample.json").into()]
}
