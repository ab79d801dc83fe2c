//! The `--drive` flag.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

/// NVMe and virtio both have room for this much.
const LONGEST_SERIAL: usize = 20;
const SECTOR: u64 = 512;

/// A file that an appliance sees as a drive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Drive {
    pub(crate) file: PathBuf,
    /// Empty until [`Drive::resolve`], if the user gave none.
    pub(crate) serial: String,
    pub(crate) bus: Bus,
    pub(crate) appliance: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bus {
    Nvme,
    Virtio,
}

impl Drive {
    /// Reads `FILE[,KEY=VALUE]...`. Options are taken from the end, so `FILE` may hold commas.
    pub(crate) fn parse(flag: OsString) -> Result<Self> {
        let mut drive = Self {
            file: PathBuf::new(),
            serial: String::new(),
            bus: Bus::Nvme,
            appliance: 0,
        };
        let mut rest = flag.as_bytes();
        while let Some(comma) = rest.iter().rposition(|&byte| byte == b',') {
            let option = String::from_utf8_lossy(&rest[comma + 1..]);
            let Some((key, value)) = option.split_once('=') else {
                break;
            };
            drive.set(key, value)?;
            rest = &rest[..comma];
        }
        ensure!(!rest.is_empty(), "the file's name comes first");
        drive.file = OsStr::from_bytes(rest).into();
        Ok(drive)
    }

    pub(crate) fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("bus", "nvme") => self.bus = Bus::Nvme,
            ("bus", "virtio") => self.bus = Bus::Virtio,
            ("bus", _) => bail!("bus must be nvme or virtio"),
            ("appliance", _) => {
                let number = value.parse().ok();
                self.appliance = number.context("appliance must be a number, counted from 0")?;
            }
            ("serial", _) => {
                let printable = value.bytes().all(|byte| (b' '..=b'~').contains(&byte));
                ensure!(
                    printable && !value.trim().is_empty() && value.len() <= LONGEST_SERIAL,
                    "serial must be 1 to {LONGEST_SERIAL} printable ASCII characters"
                );
                self.serial = value.into();
            }
            _ => bail!("{key:?} is no option of a drive: use serial, bus or appliance"),
        }
        Ok(())
    }

    /// Whether both are one file, under whatever names.
    pub(super) fn has_file_of(&self, other: &Self) -> bool {
        let identity = |drive: &Self| {
            let file = drive.file.metadata().ok()?;
            Some((file.dev(), file.ino()))
        };
        identity(self).is_some_and(|own| Some(own) == identity(other))
    }

    /// Checks the file, and completes the drive that follows `earlier` on the command line.
    pub(super) fn resolve(&self, earlier: &[Self]) -> Result<Self> {
        let file = &self.file;
        ensure!(
            file.exists(),
            "the drive {file:?} does not exist: `truncate -s 1G FILE` makes one"
        );
        let size = (File::options().read(true).write(true).open(file))
            .and_then(|mut opened| opened.seek(SeekFrom::End(0)))
            .with_context(|| format!("cannot open the drive {file:?} for writing"))?;
        ensure!(
            size > 0,
            "the drive {file:?} is empty: `truncate -s 1G FILE` gives it a size"
        );
        ensure!(
            size.is_multiple_of(SECTOR),
            "the drive {file:?} ends within a block: `truncate -s %{SECTOR} FILE` pads it"
        );
        let mut drive = self.clone();
        // QEMU would read the start of a relative name such as `nbd:x` as a protocol.
        drive.file = std::path::absolute(file)?;
        let mut twins = earlier.iter().filter(|other| other.has_file_of(self));
        ensure!(
            twins.clone().all(|twin| twin.appliance != self.appliance),
            "appliance {} has the drive {file:?} twice: add `,appliance=N` to share it",
            self.appliance
        );
        if drive.serial.is_empty() {
            let own = || format!("drive{}", earlier.len());
            drive.serial = twins.next().map_or_else(own, |twin| twin.serial.clone());
        }
        Ok(drive)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_follow_a_name_that_may_hold_commas() {
        let drive = Drive::parse("a,b.img,appliance=1,serial=S=1,bus=virtio".into()).unwrap();
        let expected = Drive {
            file: "a,b.img".into(),
            serial: "S=1".into(),
            bus: Bus::Virtio,
            appliance: 1,
        };
        assert_eq!(drive, expected);
    }

    #[test]
    fn bad_options_are_named() {
        for (flag, complaint) in [
            ("a,bus=sata", "nvme or virtio"),
            ("a,serail=S", "\"serail\" is no option"),
            ("a,serial=", "1 to 20"),
            ("a,serial=123456789012345678901", "1 to 20"),
            ("a,appliance=-1", "counted from 0"),
            (",bus=nvme", "name comes first"),
        ] {
            let error = Drive::parse(flag.into()).unwrap_err().to_string();
            assert!(error.contains(complaint), "{flag}: {error}");
        }
    }
}
