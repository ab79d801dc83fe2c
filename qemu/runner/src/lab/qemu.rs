//! QEMU's command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Command;

use super::Rack;
use super::accelerator::Accelerator;
use crate::cache::Cache;
use crate::cli::Card;
use crate::plan::{Bus, Drive, Station};

/// High slots, so that a device added with `--qemu-arg` comes first on the bus.
const ERDMA_SLOT: u8 = 0x1b;
pub(super) const STATE_SLOT: u8 = 0x1c;
pub(super) const BAY_SLOT: u8 = 0x1d;
/// The data network's card, and management's.
const CARD_SLOTS: [u8; 2] = [0x1a, 0x1e];
/// An igb card keeps the two slots that lie 16 higher, for its virtual functions.
const IGB_SLOTS: [u8; 2] = [0x06, 0x08];
const CARD_IDS: [&str; 2] = ["card", "management"];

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
    /// QEMU itself. A virtio card then has one queue pair and no offloads.
    Plain(Card),
    /// The runner, for a virtio card with offloads and so many queue pairs.
    Offloading(usize),
}

impl Link {
    /// That of a host.
    pub(super) const VIRTIO: Self = Self::Plain(Card::Virtio);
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
    // The rack's paths have no character that JSON or an option list would escape.
    let socket = format!(
        r#"{{"type":"unix","path":{:?}}}"#,
        rack.function_socket(station)
    );
    let erdma = format!(
        r#"{{"driver":"vfio-user-pci","id":"erdma","addr":"{ERDMA_SLOT:x}","socket":{socket}}}"#
    );
    let options = [["-object", &memory], ["-machine", "memory-backend=memory"]];
    let adapter = has_adapter.then_some(["-device", &erdma]);
    let options = options.into_iter().chain(adapter).flatten();
    (options.map(String::from))
        .chain(card(rack, 0, station, link))
        .collect()
}

/// Adds a second card on the same switch, for management.
pub(super) fn add_management_card(qemu: &mut Command, rack: &Rack, station: &Station, kind: Card) {
    qemu.args(card(rack, 1, station, Link::Plain(kind)));
}

/// The arguments for a machine's network card with this number.
fn card(rack: &Rack, number: usize, station: &Station, link: Link) -> Vec<String> {
    let mut arguments = Vec::new();
    let (device, back_end) = match link {
        Link::Plain(kind) => {
            let device = match kind {
                Card::Virtio => "virtio-net-pci",
                Card::Igb => "igb",
                Card::E1000e => "e1000e",
            };
            let switch = rack.switch_socket();
            let stream = format!("stream,addr.type=unix,addr.path={}", switch.display());
            (device.to_owned(), stream)
        }
        Link::Offloading(pairs) => {
            let socket = format!("socket,id=nic,path={}", rack.nic_socket(station).display());
            arguments.extend(["-chardev".into(), socket]);
            (
                format!("virtio-net-pci,mq=on,vectors={}", 2 * pairs + 2),
                format!("vhost-user,chardev=nic,queues={pairs}"),
            )
        }
    };
    let slot = match link {
        Link::Plain(Card::Igb) => IGB_SLOTS[number],
        _ => CARD_SLOTS[number],
    };
    let (id, mac, link) = (
        CARD_IDS[number],
        station.mac_text(),
        format!("link{number}"),
    );
    let device = format!("{device},id={id},netdev={link},mac={mac},romfile=,addr={slot:x}");
    arguments.extend(["-netdev".into(), format!("{back_end},id={link}")]);
    arguments.extend(["-device".into(), device]);
    arguments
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
