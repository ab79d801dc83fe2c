//! The ways in which a kernel gets into a machine: `--boot`.

use std::ffi::OsString;
use std::fs;

use anyhow::Result;

use super::{Rack, qemu};
use crate::cli::Boot;
use crate::image::{self, Medium, Payload};

const UEFI_CODE: &str = "usr/share/OVMF/OVMF_CODE_4M.fd";
const UEFI_VARIABLES: &str = "usr/share/OVMF/OVMF_VARS_4M.fd";
/// A medium that `--qemu-arg` adds with `bootindex=0` goes before it.
const BOOT_DISK: &str = "virtio-blk-pci,drive=boot,serial=pollux-boot,bootindex=1";

/// Writes the files that boot `payload`, named after `id`, and gives QEMU's arguments for them.
pub(super) fn prepare(
    rack: &Rack,
    id: &str,
    boot: Boot,
    payload: &Payload,
) -> Result<Vec<OsString>> {
    Ok(match boot {
        Boot::Pvh => direct(rack, id, payload)?,
        Boot::Bios => boot_disk(rack, id, payload)?,
        Boot::Uefi => [uefi(rack, id)?, boot_disk(rack, id, payload)?].concat(),
    })
}

fn direct(rack: &Rack, id: &str, payload: &Payload) -> Result<Vec<OsString>> {
    let mut arguments = vec!["-append".into(), payload.command_line.into()];
    let module = payload.config.map(|config| ("-initrd", config));
    for (option, bytes) in [("-kernel", payload.kernel)].into_iter().chain(module) {
        let path = rack.group.path(format!("{id}{option}"));
        fs::write(&path, bytes)?;
        arguments.extend([option.into(), path.into()]);
    }
    Ok(arguments)
}

fn boot_disk(rack: &Rack, id: &str, payload: &Payload) -> Result<Vec<OsString>> {
    let disk = image::build(&rack.cache, &rack.group, id, Medium::Disk, payload)?;
    let back_end = qemu::ending_in("if=none,id=boot,format=raw,file=", disk);
    Ok(vec![
        "-drive".into(),
        back_end,
        "-device".into(),
        BOOT_DISK.into(),
    ])
}

fn uefi(rack: &Rack, id: &str) -> Result<Vec<OsString>> {
    let variables = rack.group.path(format!("{id}.variables"));
    fs::copy(rack.cache.tool_file(UEFI_VARIABLES), &variables)?;
    let code = rack.cache.tool_file(UEFI_CODE);
    let code = qemu::ending_in("if=pflash,format=raw,readonly=on,file=", code);
    let variables = qemu::ending_in("if=pflash,format=raw,file=", variables);
    Ok(vec!["-drive".into(), code, "-drive".into(), variables])
}
