//! `pollux upgrade`.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use kernel::upgrade::SLOT_SIZE;
use runner::{FIRMWARE, note};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::client::Client;
use super::connect;
use super::report::text;
use crate::cli::Remote;

/// Enough for a slow machine to boot twice, with a whole trial between.
const PATIENCE: Duration = Duration::from_secs(900);

pub(crate) fn upgrade(remote: &Remote, file: Option<&Path>) -> Result<ExitCode> {
    let own = file
        .map(|it| read_firmware(it).with_context(|| format!("cannot send {it:?}")))
        .transpose()?;
    let firmware = own.as_deref().unwrap_or(FIRMWARE);
    change_firmware(&connect(remote)?, |client| {
        let style = ProgressStyle::with_template("sending {wide_bar} {bytes} of {total_bytes}")?;
        let bar = ProgressBar::new(firmware.len() as u64).with_style(style);
        let sha256 = base16ct::lower::encode_string(&Sha256::digest(firmware));
        client.upgrade(bar.wrap_read(firmware), firmware.len(), &sha256)
    })
}

pub(crate) fn roll_back(remote: &Remote) -> Result<ExitCode> {
    change_firmware(&connect(remote)?, |client| client.restart("rollback"))
}

fn read_firmware(file: &Path) -> Result<Vec<u8>> {
    ensure!(
        fs::metadata(file)?.len() <= SLOT_SIZE,
        "it is larger than 16MiB: give a pollux.elf"
    );
    let bytes = fs::read(file)?;
    let elf = elf::ElfBytes::<elf::endian::LittleEndian>::minimal_parse(&bytes);
    ensure!(elf.is_ok(), "it is not a whole ELF file: give a pollux.elf");
    Ok(bytes)
}

/// Makes the `request`, and waits until the next boot's firmware has been kept or has given way.
fn change_firmware(
    client: &Client,
    request: impl FnOnce(&Client) -> Result<Value>,
) -> Result<ExitCode> {
    let boot = || {
        client
            .get(&format!("log?from={}", u64::MAX))
            .map(|(_, page)| page["boot"].clone())
    };
    let before = boot()?;
    let slot = request(client)?["slot"].take();
    note(format_args!(
        "the appliance restarts, and tries the firmware in slot {}",
        text(&slot)
    ));
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(500));
        let status = boot()
            .is_ok_and(|it| it != before)
            .then(|| client.get("status").ok());
        let Some((_, status)) = status
            .flatten()
            .filter(|it| it.1["boot"]["on_trial"] != true)
        else {
            continue;
        };
        let version = text(&status["version"]);
        ensure!(
            status["boot"]["slot"] == slot,
            "that firmware failed its trial, so the appliance runs {version} again: see `pollux status` and the console"
        );
        note(format_args!("the appliance runs {version}, and keeps it"));
        return Ok(ExitCode::SUCCESS);
    }
    bail!(
        "the appliance has not come back: look at its console; after a reset it runs the old firmware"
    )
}
