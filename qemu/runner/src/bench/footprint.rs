//! How little memory a target needs, and the firmware's size.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Racer;
use super::Stage;
use super::contents::Contents;
use super::figures::Figures;
use super::load::Access;
use super::load::sweep;
use super::native::{BOOT_PATIENCE, Session};
use super::stand::DRIVE_NAMESPACE;
use crate::image::FIRMWARE;
use crate::interrupt;

/// The machines that are tried, in MiB.
const SIZES: [u64; 15] = [
    8, 12, 16, 20, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256,
];
/// A machine that is too small may hang in silence. It gets this many times its usual boot,
const BOOTS_OF_PATIENCE: f64 = 2.0;
/// and this much more.
const EXTRA_PATIENCE: Duration = Duration::from_secs(2);

/// A machine serves if a host can connect to it and read the whole drive.
pub(super) fn smallest_machine(stage: &Stage, target: Racer, figures: &mut Figures) -> Result<()> {
    let serve = |mebibytes: u64, patience| {
        interrupt::check()?;
        let plan = stage.stand.small_plan(target, mebibytes << 20)?;
        Session::run(plan, patience, |session| {
            let mut drive = Contents::new(DRIVE_NAMESPACE);
            sweep(&mut session.connect("first")?, Access::Read, &mut drive)
        })
    };
    // The largest must serve, so that no other failure passes for a lack of memory.
    let [smaller @ .., largest] = SIZES;
    let start = Instant::now();
    serve(largest, BOOT_PATIENCE)?;
    let patience = start.elapsed().mul_f64(BOOTS_OF_PATIENCE) + EXTRA_PATIENCE;
    let too_small = smaller.partition_point(|&size| serve(size, patience).is_err());
    interrupt::check()?;
    figures.add("smallest_machine_mib", target, SIZES[too_small] as f64);
    Ok(())
}

pub(super) fn firmware(stage: &Stage, figures: &mut Figures) -> Result<()> {
    let file = stage.stand.path("firmware");
    fs::write(&file, FIRMWARE)?;
    let status = Command::new("strip").arg(&file).status();
    let status = status.context("cannot run strip: install binutils")?;
    ensure!(status.success(), "strip failed ({status})");
    let kibibytes = fs::metadata(file)?.len() as f64 / 1024.0;
    figures.add("firmware_kib", Racer::Pollux, kibibytes);
    Ok(())
}
