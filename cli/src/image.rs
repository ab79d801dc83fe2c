//! `pollux image`.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use runner::{ConfigFile, FirmwareImage, Medium, interrupt, note};
use tempfile::NamedTempFile;

pub(crate) fn run(config: Option<&Path>, out: &Path) -> Result<ExitCode> {
    let file = config.map_or_else(ConfigFile::exporting_nothing, ConfigFile::read_new)?;
    check_replaceable(out, config)?;
    interrupt::catch()?;
    let cannot_write = || format!("cannot write {out:?}");
    let mode = if file.config.has_secrets() {
        0o600
    } else {
        0o666
    };
    // Fail before the slow part, if at all.
    file_beside(out, mode).with_context(cannot_write)?;

    let is_cd = out
        .extension()
        .is_some_and(|suffix| suffix.eq_ignore_ascii_case("iso"));
    let (medium, kind) = if is_cd {
        (Medium::Cd, "CD")
    } else {
        (Medium::Disk, "raw disk")
    };
    let image = FirmwareImage::new(medium, &file.bytes)?;

    replace(out, image.path(), mode).with_context(cannot_write)?;
    note(format_args!(
        "wrote {out:?}, a {kind} image for BIOS and UEFI"
    ));
    if config.is_none() {
        note("without --config, it exports nothing: its console only lists the drives");
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn upgrade(disk: &Path, is_trial: bool) -> Result<ExitCode> {
    interrupt::catch()?;
    let slot = runner::upgrade_disk(disk, runner::FIRMWARE, is_trial);
    let slot = slot
        .with_context(|| format!("cannot upgrade {disk:?}"))?
        .name();
    note(format_args!(
        "put {} in slot {slot} of {disk:?}",
        runner::VERSION
    ));
    if is_trial {
        note("the next boot tries it, and keeps it once it serves");
    }
    Ok(ExitCode::SUCCESS)
}

fn check_replaceable(out: &Path, config: Option<&Path>) -> Result<()> {
    let Ok(existing) = fs::canonicalize(out) else {
        return Ok(());
    };
    ensure!(
        existing.is_file(),
        "{out:?} is not a regular file: write the image to a file, and copy that to a disk with dd"
    );
    ensure!(
        config.and_then(|path| fs::canonicalize(path).ok()) != Some(existing),
        "{out:?} is the configuration itself: give --out another name"
    );
    Ok(())
}

/// An earlier image gives way only to a whole one, which takes over its mode as far as `mode` allows.
fn replace(out: &Path, image: &Path, mode: u32) -> io::Result<()> {
    let out = fs::canonicalize(out).unwrap_or_else(|_| out.to_owned());
    let mut unfinished = file_beside(&out, mode)?;
    let file = unfinished.as_file_mut();
    if let Ok(earlier) = fs::metadata(&out) {
        let mode = earlier.permissions().mode() & mode;
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    io::copy(&mut File::open(image)?, file)?;
    file.sync_all()?;
    unfinished.persist(out)?;
    Ok(())
}

fn file_beside(out: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let out = std::path::absolute(out)?;
    tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(out.parent().unwrap_or(&out))
}
