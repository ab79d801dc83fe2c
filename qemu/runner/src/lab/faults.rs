//! What a script has done to an appliance's drives and cable, as commands for its QEMU.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// How many commands a slow drive takes in a second.
const SLOW_IOPS: u32 = 100;
const EIO: i32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DriveFault {
    Slow,
    Stalled,
    Failing,
}

/// The faults that are in force. They outlast a power cut.
#[derive(Default)]
pub(super) struct Faults {
    drives: BTreeMap<usize, DriveFault>,
    is_unplugged: bool,
}

impl Faults {
    /// Notes a drive's new state, and gives the commands that lead there.
    pub(super) fn set_drive(&mut self, drive: usize, fault: Option<DriveFault>) -> Vec<Value> {
        let old = self.drives.remove(&drive);
        self.drives.extend(fault.map(|fault| (drive, fault)));
        if old == fault {
            return Vec::new();
        }
        let mut commands = old.map_or_else(Vec::new, |old| old.end(drive));
        commands.extend(fault.into_iter().flat_map(|new| new.begin(drive)));
        commands
    }

    /// The same for the network cable.
    pub(super) fn set_unplugged(&mut self, is_unplugged: bool) -> Vec<Value> {
        self.is_unplugged = is_unplugged;
        vec![set_link(!is_unplugged)]
    }

    /// The commands that give a new QEMU these faults.
    pub(super) fn at_power_on(&self) -> Vec<Value> {
        let drives = (self.drives.iter()).flat_map(|(&drive, fault)| fault.begin(drive));
        drives
            .chain(self.is_unplugged.then(|| set_link(false)))
            .collect()
    }
}

impl DriveFault {
    fn begin(self, drive: usize) -> Vec<Value> {
        match self {
            Self::Slow => vec![throttle(drive, SLOW_IOPS, 0)],
            // One byte a second. QEMU lets the first request pass on credit, so that one is ours.
            Self::Stalled => {
                let read = format!("qemu-io drive{drive} \"aio_read -q 0 512\"");
                vec![throttle(drive, 0, 1), human(read)]
            }
            // The layer is there only while it is needed, so that it slows no healthy drive.
            Self::Failing => {
                // Not flushes: QEMU takes the layer out only after one has succeeded.
                let errors = ["read", "write", "write-zeroes", "discard"]
                    .map(|kind| json!({ "event": "none", "iotype": kind, "errno": EIO }));
                let layer = json!({
                    "driver": "blkdebug",
                    "node-name": format!("fault{drive}"),
                    "image": format!("file{drive}"),
                    "inject-error": errors,
                });
                vec![command("blockdev-add", layer), rest_on(drive, "fault")]
            }
        }
    }

    fn end(self, drive: usize) -> Vec<Value> {
        match self {
            Self::Slow | Self::Stalled => vec![throttle(drive, 0, 0)],
            Self::Failing => {
                let layer = json!({ "node-name": format!("fault{drive}") });
                vec![rest_on(drive, "file"), command("blockdev-del", layer)]
            }
        }
    }
}

/// Zero is no limit.
fn throttle(drive: usize, iops: u32, bytes_a_second: u32) -> Value {
    let limits = json!({
        "device": format!("drive{drive}"),
        "iops": iops, "iops_rd": 0, "iops_wr": 0,
        "bps": bytes_a_second, "bps_rd": 0, "bps_wr": 0,
    });
    command("block_set_io_throttle", limits)
}

/// Makes the drive's data go through another of its block nodes.
fn rest_on(drive: usize, node: &str) -> Value {
    let format = json!({
        "driver": "raw",
        "node-name": format!("raw{drive}"),
        "file": format!("{node}{drive}"),
        "discard": "unmap",
    });
    command("blockdev-reopen", json!({ "options": [format] }))
}

fn set_link(is_up: bool) -> Value {
    command("set_link", json!({ "name": "card", "up": is_up }))
}

pub(super) fn human(line: String) -> Value {
    command("human-monitor-command", json!({ "command-line": line }))
}

pub(super) fn command(name: &str, arguments: Value) -> Value {
    json!({ "execute": name, "arguments": arguments })
}
