//! A CD image, with El Torito entries for BIOS and UEFI.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::{MIB, Payload, Workshop};

/// With no device in its prefix, GRUB reads from the CD that it was started from.
const PREFIX: &str = "/";
const BIOS_FILE: &str = "bios.img";
const UEFI_FILE: &str = "uefi.img";
const UEFI_SIZE: u64 = 4 * MIB;

pub(super) fn build(workshop: &Workshop, payload: &Payload, image: &Path) -> Result<()> {
    let (root, uefi) = (workshop.path("root"), workshop.path("uefi"));
    payload.write_boot_files(&root, payload.load_kernel(), "", "")?;
    payload.write_config(&root)?;
    workshop.grub_for_bios("i386-pc-eltorito", PREFIX, &root.join(BIOS_FILE))?;
    workshop.grub_for_uefi(PREFIX, &uefi)?;
    fs::rename(
        workshop.fat(&uefi, "POLLUX", UEFI_SIZE)?,
        root.join(UEFI_FILE),
    )?;

    workshop.run("usr/bin/xorriso", |xorriso| {
        xorriso.args([
            "-no_rc",
            "-as",
            "mkisofs",
            "-rational-rock",
            "-volid",
            "POLLUX",
        ]);
        xorriso.args([
            "-b",
            BIOS_FILE,
            "-no-emul-boot",
            "-boot-load-size",
            "4",
            "-boot-info-table",
        ]);
        xorriso.args(["-eltorito-alt-boot", "-e", UEFI_FILE, "-no-emul-boot"]);
        xorriso.arg("-o").arg(image).arg(&root)
    })
}
