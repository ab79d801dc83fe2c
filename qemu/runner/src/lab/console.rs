//! What a machine reports on its serial console.

use std::path::PathBuf;

use anyhow::{Result, anyhow};

use crate::tail::{self, Tail};

/// A line that means something to the runner.
pub(super) enum Report<'a> {
    /// It is serving, or lacks only an address from DHCP.
    Booted,
    /// The machine halts, for this cause.
    Fatal(&'a str),
    /// An account of a crash begins.
    Panic,
    /// It restarts on purpose.
    Restarting,
    /// Whether another firmware is on trial from now on, which may crash and restart.
    Trial(bool),
}

impl<'a> Report<'a> {
    /// Only what follows the time stamp counts: the rest may quote a host's text.
    pub(super) fn parse(line: &'a str) -> Option<Self> {
        let (_, text) = line.split_once("] ")?;
        if text.starts_with("serving on ") || text.starts_with("waiting for an address") {
            Some(Self::Booted)
        } else if text.starts_with("panic: ") {
            Some(Self::Panic)
        } else if text.trim_end() == "restarting" {
            Some(Self::Restarting)
        } else if text.starts_with("firmware: trying slot") {
            Some(Self::Trial(true))
        } else if text.starts_with("firmware: kept")
            || text.starts_with("warning: firmware: gave up")
        {
            Some(Self::Trial(false))
        } else {
            text.strip_prefix("fatal: ").map(Self::Fatal)
        }
    }
}

/// The file that a machine's console goes to, across power cuts.
pub(super) struct Console {
    pub(super) file: PathBuf,
    pub(super) tail: Tail,
}

impl Console {
    pub(super) fn create(file: PathBuf) -> Result<Self> {
        let tail = Tail::create(&file)?;
        Ok(Self { file, tail })
    }

    /// Says what a machine did, with the console's last lines.
    pub(super) fn failure(&self, machine: &str, what: &str) -> anyhow::Error {
        anyhow!("{machine} {what}{}", tail::excerpt(&self.file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_is_no_report() {
        assert!(matches!(
            Report::parse("[  0.5] fatal: why"),
            Some(Report::Fatal("why"))
        ));
        assert!(Report::parse("[  0.5] host \"] fatal: x\" connected").is_none());
    }
}
