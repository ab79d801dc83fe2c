//! A boot disk's slots for firmware: how GRUB picks one, and how a stopped machine's are filled.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kernel::store;
use kernel::upgrade::{CHOICE_SIZE, CHOICE_START, Choice, SLOT_SIZE, Slot};

use super::disk::{SAVED, SLOTS, SYSTEM, edit_table, install_loader};
use super::{KERNEL_FILE, Payload, SECTOR, Workshop};
use crate::cache::Cache;
use crate::process::Group;

/// The partition's, in the table.
const NUMBER: &str = "5";
const CHOICE_FILE: &str = "grubenv";

/// Starts the partition with an archive of one file, the choice.
pub(super) fn write_first_choice(disk: &File) -> Result<()> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    header.set_size(CHOICE_SIZE as u64);
    archive.append_data(&mut header, CHOICE_FILE, &Choice::default().to_bytes()[..])?;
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
        None => add_slots(path, &disk, firmware).context("cannot add the slots")?,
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

/// Takes the slots out of the system partition. The old firmware stays as the base, unless an
/// earlier attempt was cut off and has lost it.
fn add_slots(path: &Path, disk: &File, firmware: &[u8]) -> Result<Choice> {
    let (cache, group) = (Cache::open_tools()?, Group::new()?);
    let workshop = Workshop::new(&cache, &group, "upgrade")?;
    // mtools would misread a name with `@@` or `:` in it.
    let (link, old) = (workshop.path("disk"), workshop.path("old"));
    std::os::unix::fs::symlink(fs::canonicalize(path)?, &link)?;
    let table = cache
        .tool("usr/sbin/sfdisk")
        .arg("--dump")
        .arg(&link)
        .output()?;
    let (table, name) = (
        String::from_utf8_lossy(&table.stdout),
        format!("name={:?}", SLOTS.name),
    );
    let mut entries = table.lines().filter_map(|it| it.split_once(" : "));
    let is_taken = entries.any(|(device, entry)| {
        device == format!("{}{NUMBER}", link.display()) && !entry.contains(&name)
    });
    ensure!(
        !is_taken,
        "they need partition number {NUMBER}, so give that partition another"
    );
    let system = format!("{}@@{}", link.display(), SYSTEM.start);
    let copied = workshop.run("usr/bin/mcopy", |it| {
        it.args(["-i", &system, &format!("::{KERNEL_FILE}")])
            .arg(&old)
    });
    let old = copied.and_then(|()| Ok(fs::read(old)?)).ok();
    let payload = Payload {
        kernel: old.as_deref().unwrap_or(firmware),
        ..Payload::firmware(b"")
    };
    install_loader(&workshop, &payload, disk)?;
    disk.sync_all()?;
    edit_table(&workshop, &link, &["-N", "2"], &SYSTEM.entry())?;
    edit_table(&workshop, &link, &["-N", NUMBER], &SLOTS.entry())?;
    write_first_choice(disk)?;
    Ok(Choice::default())
}
