//! A raw disk image with a GUID partition table.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kernel::store::{self, AREA_SIZE, STORE_SIZE};
use kernel::upgrade::{Choice, PARTITION_START, SLOT_SIZE};

use super::{BIOS_MODULES, CONFIG_FILE, MIB, Payload, SECTOR, Workshop, slots};

pub(super) struct Partition {
    pub name: &'static str,
    pub type_guid: &'static str,
    pub start: u64,
    pub size: u64,
}

const BIOS: Partition = Partition {
    name: "pollux-bios",
    type_guid: "21686148-6449-6E6F-744E-656564454649",
    start: MIB,
    size: MIB,
};
pub(super) const SYSTEM: Partition = Partition {
    name: "pollux-system",
    type_guid: "C12A7328-F81F-11D2-BA4B-00A0C93EC93B",
    start: BIOS.start + BIOS.size,
    size: PARTITION_START - 2 * MIB,
};
/// The choice of a firmware, and the two slots. It has no file system.
pub(super) const SLOTS: Partition = Partition {
    name: "pollux-firmware",
    type_guid: "6F1D3B54-9C47-4E0A-B8D5-706F6C6C7578",
    start: PARTITION_START,
    size: 2 * MIB + 2 * SLOT_SIZE,
};
/// Where the firmware saves what is applied, and reservations. It has no file system.
pub(super) const SAVED: Partition = Partition {
    name: "pollux-saved",
    type_guid: "6F1D3B53-9C47-4E0A-B8D5-706F6C6C7578",
    start: SLOTS.start + SLOTS.size,
    size: STORE_SIZE as u64,
};
/// Apart from all that boots the machine, so that rewriting it can harm none of that.
const CONFIG: Partition = Partition {
    name: "pollux-config",
    type_guid: "6F1D3B52-9C47-4E0A-B8D5-706F6C6C7578",
    start: SAVED.start + SAVED.size,
    size: 8 * MIB,
};
/// The last MiB is for the table's second copy.
const DISK_SIZE: u64 = CONFIG.start + CONFIG.size + MIB;

// GRUB reads only from the disk that it was started from. A search by label or
// UUID could find a copy that a host has written to an exported drive.
const PREFIX: &str = "(,gpt2)/";
const FIND_OWN_DISK: &str = "regexp --set=disk '^([^,]+)' \"$root\"\n";
const CONFIG_DEVICE: &str = "($disk,gpt3)";
const SAVED_DEVICE: &str = "($disk,gpt4)";

/// The boot sector's code ends where the disk's own data begins.
const BOOT_CODE_LENGTH: usize = 440;
/// Where GRUB's boot sector keeps the address of the core's first sector.
const BOOT_LINK: usize = 0x5c;
/// Where that first sector keeps the address of the rest.
const CORE_LINK: u64 = 0x1f4;

pub(super) fn build(workshop: &Workshop, payload: &Payload, image: &Path) -> Result<()> {
    let disk = (File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(true))
    .open(image)?;
    disk.set_len(DISK_SIZE)?;
    let entries = [BIOS, SYSTEM, CONFIG, SAVED, SLOTS].map(|it| it.entry());
    edit_table(
        workshop,
        image,
        &[],
        &format!("label: gpt\n{}", entries.concat()),
    )?;
    disk.write_all_at(&store::label(medium_id()?, SAVED.start), SAVED.start)?;
    SYSTEM.fill(&disk, &build_system(workshop, payload)?)?;
    install_for_bios(workshop, &disk)?;
    slots::write_first_choice(&disk, Choice::default())?;

    let config = workshop.path("config");
    payload.write_config(&config)?;
    CONFIG.fill(&disk, &workshop.fat(&config, "POLLUX-CONF", CONFIG.size)?)
}

/// The contents of the system partition: GRUB for UEFI, its script, and the kernel.
pub(super) fn build_system(workshop: &Workshop, payload: &Payload) -> Result<PathBuf> {
    // A module without a label tells the firmware that the area could not be read.
    let area = format!(
        "if ! module2 --nounzip {SAVED_DEVICE}0+{}; then module2 {CONFIG_DEVICE}/{CONFIG_FILE}; fi\n",
        AREA_SIZE as u64 / SECTOR
    );
    let load_kernel = payload
        .config
        .map_or_else(|| payload.load_kernel(), |_| slots::load_firmware());
    let system = workshop.path("system");
    payload.write_boot_files(
        &system,
        format!("{FIND_OWN_DISK}{load_kernel}"),
        CONFIG_DEVICE,
        &area,
    )?;
    workshop.grub_for_uefi(PREFIX, &system)?;
    workshop.fat(&system, "POLLUX", SYSTEM.size)
}

/// A host that could guess it could make an exported drive pose as the boot medium.
fn medium_id() -> Result<[u8; 16]> {
    let mut id = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut id)?;
    Ok(id)
}

/// Gives `sfdisk` these `options` and `entries`.
pub(super) fn edit_table(
    workshop: &Workshop,
    image: &Path,
    options: &[&str],
    entries: &str,
) -> Result<()> {
    let script = workshop.path("table");
    fs::write(&script, entries)?;
    let script = File::open(script)?;
    workshop.run("usr/sbin/sfdisk", |sfdisk| {
        sfdisk.args(["--quiet", "--no-reread", "--no-tell-kernel"]);
        sfdisk.args(options).arg(image).stdin(script)
    })
}

/// Does what `grub-install` would, which wants a real disk and root. The core goes in the half of
/// its partition that is not in use, so that the one write of the boot sector changes the loader.
pub(super) fn install_for_bios(workshop: &Workshop, disk: &File) -> Result<()> {
    let core = workshop.path("core.img");
    workshop.grub_for_bios("i386-pc", PREFIX, &core)?;
    let mut link = [0; 8];
    disk.read_exact_at(&mut link, BOOT_LINK as u64)?;
    let (size, is_first_used) = (BIOS.size / 2, link == (BIOS.start / SECTOR).to_le_bytes());
    let start = BIOS.start + u64::from(is_first_used) * size;
    Partition {
        start,
        size,
        ..BIOS
    }
    .fill(disk, &core)?;
    disk.write_all_at(&(start / SECTOR + 1).to_le_bytes(), start + CORE_LINK)?;
    disk.sync_all()?;

    let mut boot_sector = fs::read(workshop.cache.tool_file(BIOS_MODULES).join("boot.img"))?;
    boot_sector[BOOT_LINK..][..link.len()].copy_from_slice(&(start / SECTOR).to_le_bytes());
    Ok(disk.write_all_at(&boot_sector[..BOOT_CODE_LENGTH], 0)?)
}

impl Partition {
    /// Its line for `sfdisk`.
    pub fn entry(&self) -> String {
        let (start, size) = (self.start / SECTOR, self.size / SECTOR);
        format!(
            "start={start}, size={size}, type={}, name={}\n",
            self.type_guid, self.name
        )
    }

    pub fn fill(&self, disk: &File, contents: &Path) -> Result<()> {
        let bytes = fs::read(contents)?;
        ensure!(
            bytes.len() as u64 <= self.size,
            "the partition {} is too small",
            self.name
        );
        Ok(disk.write_all_at(&bytes, self.start)?)
    }
}
