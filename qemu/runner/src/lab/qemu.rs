//! QEMU's command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Command;

use super::Rack;
use super::accelerator::Accelerator;
use crate::cache::Cache;
use crate::plan::{Bus, Drive, Station};

/// High slots, so that a device added with `--qemu-arg` comes first on the bus.
const CARD_SLOT: u8 = 0x1a;
const ERDMA_SLOT: u8 = 0x1b;
pub(super) const STATE_SLOT: u8 = 0x1c;
pub(super) const BAY_SLOT: u8 = 0x1d;

/// QEMU, told only where its firmware is.
pub(crate) fn program(cache: &Cache) -> Command {
    let mut qemu = cache.tool("usr/bin/qemu-system-x86_64");
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(cache.tool_file(firmware));
    }
    qemu
}

/// A machine with nothing in it. A reset ends QEMU, so that a crash cannot go unseen.
pub(super) fn bare(cache: &Cache, accelerator: Accelerator) -> Command {
    let mut qemu = program(cache);
    qemu.args(["-nodefaults", "-no-user-config", "-display", "none"]);
    qemu.args(["-machine", "q35", "-action", "reboot=shutdown"]);
    qemu.args(accelerator.arguments());
    qemu
}

/// What carries a card's frames to the switch.
#[derive(Clone, Copy)]
pub(super) enum Link {
    /// QEMU itself, with one queue pair and no offloads.
    Plain,
    /// The runner, with offloads and so many queue pairs.
    Offloading(usize),
}

/// The arguments that give a machine its memory and network card, and perhaps an erdma function.
pub(super) fn attachment(
    rack: &Rack,
    station: &Station,
    link: Link,
    memory: u64,
    has_adapter: bool,
) -> Vec<String> {
    // The model maps the guest's memory, so it must be shared.
    let memory = format!(
        "memory-backend-memfd,id=memory,size={}M,share=on",
        memory >> 20
    );
    let mac = station.mac_text();
    let mut card =
        format!("virtio-net-pci,id=card,netdev=link,mac={mac},romfile=,addr={CARD_SLOT:x}");
    let (link, back_end) = match link {
        Link::Plain => {
            let switch = rack.switch_socket();
            (
                format!(
                    "stream,id=link,addr.type=unix,addr.path={}",
                    switch.display()
                ),
                None,
            )
        }
        Link::Offloading(pairs) => {
            card += &format!(",mq=on,vectors={}", 2 * pairs + 2);
            let socket = format!("socket,id=nic,path={}", rack.nic_socket(station).display());
            (
                format!("vhost-user,id=link,chardev=nic,queues={pairs}"),
                Some(socket),
            )
        }
    };
    // The rack's paths have no character that JSON or an option list would escape.
    let socket = format!(
        r#"{{"type":"unix","path":{:?}}}"#,
        rack.function_socket(station)
    );
    let erdma = format!(
        r#"{{"driver":"vfio-user-pci","id":"erdma","addr":"{ERDMA_SLOT:x}","socket":{socket}}}"#
    );
    let options = [
        ["-object", &memory],
        ["-machine", "memory-backend=memory"],
        ["-netdev", &link],
        ["-device", &card],
    ];
    let adapter = has_adapter.then_some(["-device", &erdma]);
    options
        .into_iter()
        .chain(adapter)
        .chain(back_end.as_deref().map(|it| ["-chardev", it]))
        .flatten()
        .map(String::from)
        .collect()
}

/// Adds a drive. Its back end has the id `driveN`, and its device `diskN`. `options` are more of
/// the device's, each with a comma after it.
pub(crate) fn add_drive(qemu: &mut Command, number: usize, drive: &Drive, options: &str) {
    qemu.arg("-drive").arg(back_end(number, drive));
    let device = format!(
        "{},id=disk{number},drive=drive{number},{options}serial=",
        driver(drive)
    );
    qemu.arg("-device").arg(ending_in(device, &drive.serial));
}

pub(super) fn back_end(number: usize, drive: &Drive) -> OsString {
    let nodes = format!("node-name=raw{number},file.node-name=file{number}");
    ending_in(
        format!("if=none,id=drive{number},format=raw,discard=unmap,{nodes},file="),
        &drive.file,
    )
}

pub(super) fn driver(drive: &Drive) -> &'static str {
    match drive.bus {
        Bus::Nvme => "nvme",
        Bus::Virtio => "virtio-blk-pci",
    }
}

/// Ends a list of options with a value that may hold commas.
pub(super) fn ending_in(options: impl Into<Vec<u8>>, value: impl AsRef<OsStr>) -> OsString {
    let mut bytes = options.into();
    for &byte in value.as_ref().as_bytes() {
        bytes.push(byte);
        if byte == b',' {
            bytes.push(byte);
        }
    }
    OsString::from_vec(bytes)
}
