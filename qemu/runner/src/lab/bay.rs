//! An appliance's drives, in the slots of a bridge on which they can come and go.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::faults::{command, human};
use super::machine::Machine;
use super::qemu::{self, BAY_SLOT};
use crate::plan::{self, Bus, Drive};

const SLOTS: usize = 32;
/// The ports through which a guest's ACPI code picks a bus, and ejects its slots.
const SELECT_PORT: u16 = 0xcd0;
const EJECT_PORT: u16 = 0xcc8;

struct Slot {
    drive: Drive,
    is_shared: bool,
    /// What QEMU's names for it end in, while it is in. QEMU frees a name late, so none is reused.
    number: Option<usize>,
}

/// It outlasts a power cut. A drive that is pulled out keeps its slot and its file.
pub(super) struct Bay {
    slots: Vec<Slot>,
    numbers: usize,
}

impl Bay {
    pub(super) fn new(plan: &plan::Appliance) -> Self {
        let slots = plan.drives.iter().enumerate().map(|(number, drive)| Slot {
            drive: drive.clone(),
            is_shared: plan.shared_files.contains(&drive.file),
            number: Some(number),
        });
        Self {
            slots: slots.collect(),
            numbers: plan.drives.len(),
        }
    }

    pub(super) fn install(&self, qemu: &mut Command) {
        qemu.args([
            "-device",
            &format!("pci-bridge,id=bay,chassis_nr=1,shpc=off,addr={BAY_SLOT:x}"),
        ]);
        for (index, slot) in self.slots.iter().enumerate() {
            let options = format!("bus=bay,addr={index:x},share-rw={},", slot.is_shared);
            slot.number
                .inspect(|&it| qemu::add_drive(qemu, it, &slot.drive, &options));
        }
    }

    /// The slot and the number of a drive that is in.
    pub(super) fn find(&self, serial: &str) -> Result<(usize, usize)> {
        let mut slots = self.slots.iter().enumerate();
        let found = slots.find_map(|(index, it)| {
            Some((index, it.number.filter(|_| it.drive.serial == serial)?))
        });
        found.with_context(|| {
            format!("it has no --drive with the serial {serial:?}, nor one that was attached")
        })
    }

    /// Plugs in the drive that was pulled out, or else a blank one whose file's name starts with `stem`.
    pub(super) fn attach(
        &mut self,
        machine: Option<&mut Machine>,
        serial: &str,
        (bytes, bus): (u64, Bus),
        stem: &Path,
    ) -> Result<()> {
        ensure!(
            self.find(serial).is_err(),
            "the drive {serial:?} is in already"
        );
        let known = self.slots.iter().position(|it| it.drive.serial == serial);
        let index = known.unwrap_or(self.slots.len());
        if known.is_none() {
            ensure!(index < SLOTS, "all {SLOTS} slots are taken");
            let file: PathBuf = stem.with_extension(format!("drive{index}"));
            let mut drive = Drive {
                file,
                serial: String::new(),
                bus,
                appliance: 0,
            };
            drive.set("serial", serial)?;
            File::create(&drive.file)?;
            lengthen(&drive, bytes)?;
            self.slots.push(Slot {
                drive,
                is_shared: false,
                number: None,
            });
        }
        let (slot, number) = (&mut self.slots[index], self.numbers);
        lengthen(&slot.drive, bytes)?;
        (slot.number, self.numbers) = (Some(number), number + 1);
        let Some(machine) = machine else {
            return Ok(());
        };
        let back_end = qemu::back_end(number, &slot.drive);
        let quoted = back_end
            .to_string_lossy()
            .replace('\\', r"\\")
            .replace('"', r#"\""#);
        machine.execute(human(format!("drive_add 0 \"{quoted}\"")))?;
        let device = json!({
            "driver": qemu::driver(&slot.drive), "id": format!("disk{number}"), "drive": format!("drive{number}"),
            "bus": "bay", "addr": format!("{index:x}"), "share-rw": slot.is_shared, "serial": serial,
        });
        machine.execute(command("device_add", device)).map(drop)
    }

    /// Pulls a drive out with no warning. `device_del` would wait for the guest to agree.
    pub(super) fn detach(&mut self, machine: Option<&mut Machine>, serial: &str) -> Result<()> {
        let (index, _) = self.find(serial)?;
        self.slots[index].number = None;
        let Some(machine) = machine else {
            return Ok(());
        };
        let bus = json!({ "path": "/machine/peripheral/bay/bay", "property": "acpi-pcihp-bsel" });
        let bus = machine.execute(command("qom-get", bus))?;
        machine.execute(human(format!("o /w {SELECT_PORT} {bus}")))?;
        machine
            .execute(human(format!("o /w {EJECT_PORT} {}", 1u32 << index)))
            .map(drop)
    }

    /// Grows a drive that is in. Returns false for NVMe, whose size QEMU reads only once.
    pub(super) fn grow_in_place(
        &self,
        machine: Option<&mut Machine>,
        serial: &str,
        bytes: u64,
    ) -> Result<bool> {
        let (index, number) = self.find(serial)?;
        let drive = &self.slots[index].drive;
        check_length(drive, bytes)?;
        let Some(machine) = machine.filter(|_| drive.bus == Bus::Virtio) else {
            return Ok(false);
        };
        let resize = json!({ "device": format!("drive{number}"), "size": bytes });
        machine
            .execute(command("block_resize", resize))
            .map(|_| true)
    }
}

fn check_length(drive: &Drive, bytes: u64) -> Result<()> {
    let least = drive.file.metadata()?.len().max(4096);
    ensure!(
        bytes >= least && bytes.is_multiple_of(512),
        "the size must be at least {least} bytes, in whole blocks of 512"
    );
    Ok(())
}

fn lengthen(drive: &Drive, bytes: u64) -> Result<()> {
    check_length(drive, bytes)?;
    Ok(File::options()
        .write(true)
        .open(&drive.file)?
        .set_len(bytes)?)
}
