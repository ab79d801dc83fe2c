//! The ways in which a kernel gets into a machine: `--boot`. Each gives the firmware a store.

use std::ffi::OsString;
use std::fs::{self, File};

use anyhow::Result;
use kernel::store::STORE_SIZE;

use super::{Rack, qemu};
use crate::cli::Boot;
use crate::image::{self, Medium, Payload};
use crate::plan::Appliance;

const UEFI_CODE: &str = "usr/share/OVMF/OVMF_CODE_4M.fd";
const UEFI_VARIABLES: &str = "usr/share/OVMF/OVMF_VARS_4M.fd";
/// A medium that `--qemu-arg` adds with `bootindex=0` goes before it.
const BOOT_DISK: &str = "virtio-blk-pci,drive=boot,serial=pollux-boot,bootindex=1";
const STATE_SERIAL: &str = "pollux-state";

/// Writes the files that boot `payload`, named after `id`, and gives QEMU's arguments for them.
pub(super) fn prepare(
    rack: &Rack,
    id: &str,
    plan: &Appliance,
    payload: Payload,
) -> Result<Vec<OsString>> {
    let lacks_store = plan.config().is_some_and(|config| config.state.is_none());
    let disk = || boot_disk(rack, id, &payload, plan.has_store);
    Ok(match plan.boot {
        Boot::Pvh if lacks_store && plan.has_store => {
            // The firmware gets the user's file unchanged, so the command line names the drive.
            let payload = Payload {
                command_line: &format!("state={STATE_SERIAL}"),
                ..payload
            };
            [direct(rack, id, &payload)?, state_drive(rack, id)?].concat()
        }
        Boot::Pvh => direct(rack, id, &payload)?,
        Boot::Bios => disk()?,
        Boot::Uefi => [uefi(rack, id)?, disk()?].concat(),
    })
}

/// A blank drive, in a slot after those of the user's drives.
fn state_drive(rack: &Rack, id: &str) -> Result<Vec<OsString>> {
    let file = rack.group.path(format!("{id}.state"));
    File::create(&file)?.set_len(STORE_SIZE as u64)?;
    let device = format!(
        "virtio-blk-pci,drive=state,serial={STATE_SERIAL},num-queues=1,addr={:x}",
        qemu::STATE_SLOT
    );
    Ok(vec![
        "-drive".into(),
        qemu::ending_in("if=none,id=state,format=raw,file=", file),
        "-device".into(),
        device.into(),
    ])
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

fn boot_disk(rack: &Rack, id: &str, payload: &Payload, is_writable: bool) -> Result<Vec<OsString>> {
    let disk = image::build(&rack.cache, &rack.group, id, Medium::Disk, payload)?;
    let read_only = if is_writable { "off" } else { "on" };
    let options = format!("if=none,id=boot,format=raw,readonly={read_only},file=");
    let back_end = qemu::ending_in(options, disk);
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
