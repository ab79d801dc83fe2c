//! A boot disk's slots for firmware: how GRUB picks one, and how a stopped machine's are filled.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kernel::store;
use kernel::upgrade::{CHOICE_SIZE, CHOICE_START, Choice, SLOT_SIZE, Slot};
use serde_json::Value;

use super::disk::{Partition, SAVED, SLOTS, SYSTEM, build_system, edit_table, install_for_bios};
use super::{KERNEL_FILE, Payload, SECTOR, Workshop};
use crate::cache::Cache;
use crate::process::Group;

/// The partition's, in the table.
const NUMBER: &str = "5";
const SYSTEM_NUMBER: &str = "2";
const CHOICE_FILE: &str = "grubenv";

/// Starts the partition with an archive of one file, the choice.
pub(super) fn write_first_choice(disk: &File, choice: Choice) -> Result<()> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    header.set_size(CHOICE_SIZE as u64);
    archive.append_data(&mut header, CHOICE_FILE, &choice.to_bytes()[..])?;
    Ok(disk.write_all_at(&archive.into_inner()?, SLOTS.start)?)
}

/// GRUB's commands. A trial runs only once it is marked as tried, so it cannot run twice.
pub(super) fn load_firmware() -> String {
    let blocks = |start: u64, size: u64| format!("($disk){}+{}", start / SECTOR, size / SECTOR);
    let choice = format!("($disk,gpt{NUMBER})/{CHOICE_FILE}");
    let [a, b] = [Slot::A, Slot::B].map(|it| blocks(it.start().unwrap_or_default(), SLOT_SIZE));
    format!(
        r#"function load {{
    set file=/{KERNEL_FILE}
    if [ "$1" = a ]; then set file={a}; fi
    if [ "$1" = b ]; then set file={b}; fi
    multiboot2 $file slot=$1 trial=$2
}}
set kept=base
load_env -f {choice} kept trial
set loaded=
if [ -n "$trial" ]; then
    set tried=$trial
    set trial=
    if save_env -f {choice} trial tried; then
        if load $tried yes; then set loaded=yes; fi
    fi
fi
if [ -z "$loaded" ]; then
    if ! load $kept no; then load base no; fi
fi
"#
    )
}

/// Puts `firmware` in the spare slot of a stopped machine's disk, and has the next boot try it or
/// keep it. It touches neither the boot file nor what is saved.
pub fn upgrade_disk(path: &Path, firmware: &[u8], is_trial: bool) -> Result<Slot> {
    let disk = File::options().read(true).write(true).open(path)?;
    let expected = store::label([0; 16], SAVED.start);
    let mut label = vec![0; expected.len()];
    // The label's middle is the disk's own id.
    let is_ours = disk.read_exact_at(&mut label, SAVED.start).is_ok()
        && label[..16] == expected[..16]
        && label[32..] == expected[32..];
    ensure!(
        is_ours,
        "it is not a boot disk of Pollux: name the whole disk, or its raw image"
    );

    let mut block = [0; CHOICE_SIZE];
    disk.read_exact_at(&mut block, CHOICE_START)?;
    let choice = match Choice::parse(&block) {
        Some(choice) => choice,
        None => add_slots(path, &disk).context("cannot add the slots")?,
    };
    let (spare, start, meanwhile) = choice.vacate();
    let last = match is_trial {
        true => meanwhile.trying(spare, None),
        false => meanwhile.keeping(spare),
    };
    for (bytes, place) in [
        (&meanwhile.to_bytes()[..], CHOICE_START),
        (firmware, start),
        (&last.to_bytes(), CHOICE_START),
    ] {
        disk.write_all_at(bytes, place)?;
        disk.sync_all()?;
    }
    Ok(spare)
}

/// Takes the slots out of the system partition. The old firmware stays as the base.
///
/// The disk boots after a cut at any step: the new system partition is first written where slot b
/// will be, and the table names only one that is whole.
fn add_slots(path: &Path, disk: &File) -> Result<Choice> {
    let (cache, group) = (Cache::open_tools()?, Group::new()?);
    let workshop = Workshop::new(&cache, &group, "upgrade")?;
    // mtools would misread a name with `@@` or `:` in it.
    let (link, old) = (workshop.path("disk"), workshop.path("old"));
    std::os::unix::fs::symlink(fs::canonicalize(path)?, &link)?;
    let mut sfdisk = cache.tool("usr/sbin/sfdisk");
    let table: Value = serde_json::from_slice(&sfdisk.arg("--json").arg(&link).output()?.stdout)
        .context("its partition table is damaged: mend it with `sfdisk`")?;
    let entry = |number: &str| {
        let mut entries = table["partitiontable"]["partitions"].as_array()?.iter();
        entries.find(|it| it["node"] == format!("{}{number}", link.display()))
    };
    ensure!(
        entry(NUMBER).is_none_or(|it| it["name"] == SLOTS.name),
        "they need partition number {NUMBER}, so give that partition another"
    );
    let start = entry(SYSTEM_NUMBER).and_then(|it| it["start"].as_u64());
    let start = SECTOR * start.context("it has no system partition")?;
    workshop.run("usr/bin/mcopy", |it| {
        let system = format!("{}@@{start}", link.display());
        it.args(["-i", &system, &format!("::{KERNEL_FILE}")])
            .arg(&old)
    })?;
    let payload = Payload {
        kernel: &fs::read(old)?,
        ..Payload::firmware(b"")
    };
    let system = build_system(&workshop, &payload)?;

    install_for_bios(&workshop, disk)?;
    let interim = Partition {
        start: Slot::B.start().expect("it is not the base"),
        ..SYSTEM
    };
    for place in [interim, SYSTEM].iter().skip_while(|it| it.start == start) {
        place.fill(disk, &system)?;
        disk.sync_all()?;
        edit_table(&workshop, &link, &["-N", SYSTEM_NUMBER], &place.entry())?;
    }
    edit_table(&workshop, &link, &["-N", NUMBER], &SLOTS.entry())?;
    let choice = Choice {
        has_old_base: true,
        ..Choice::default()
    };
    write_first_choice(disk, choice)?;
    Ok(choice)
}
