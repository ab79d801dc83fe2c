//! Upgrades, rollbacks and the record of a crash, through GRUB on BIOS and on UEFI.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use end_to_end::{Pollux, pollux_binary, tempdir};
use serde_json::Value;

use crate::browser::Browser;
use crate::saving::{boot, config};
use crate::{TOKEN, certificate, get, pollux, run};

const MIB: u64 = 1 << 20;
const INVALID_INSTRUCTION: [u8; 2] = [0x0f, 0x0b];
const ENDLESS_LOOP: [u8; 2] = [0xeb, 0xfe];

fn status(url: &str) -> Value {
    serde_json::from_str(&get(&format!("{url}api/v1/status"))).unwrap()
}

fn write_image(image: &Path) {
    let writing = Pollux::new("image").config(&config("'db1', 'db2'", ""));
    writing.arg("--out").arg(image).run().assert_success();
}

fn upgrade_image(image: &Path, flags: &[&str]) {
    let mut command = Command::new(pollux_binary());
    run(command.args(["image", "--upgrade"]).arg(image).args(flags)).assert_success();
}

/// The firmware, with `code` at the start of a function that the control core calls as it serves.
fn spoilt(folder: &Path, code: [u8; 2]) -> String {
    let (image, file) = (folder.join("other"), folder.join("spoilt.elf"));
    write_image(&image);
    upgrade_image(&image, &[]);
    let mut bytes = fs::read(image).unwrap()[19 * MIB as usize..][..8 * MIB as usize].to_vec();
    let elf = elf::ElfBytes::<elf::endian::LittleEndian>::minimal_parse(&bytes).unwrap();
    let (symbols, names) = elf.symbol_table().unwrap().unwrap();
    let is_wanted = |name: &str| {
        name.contains("3Bay4step") && !name.contains("closure") && !name.contains("NC")
    };
    let mut symbols = symbols
        .iter()
        .filter(|it| is_wanted(names.get(it.st_name as usize).unwrap()));
    let code_segment = elf.segments().unwrap().get(0).unwrap();
    let offset = symbols.next().unwrap().st_value - code_segment.p_vaddr + code_segment.p_offset;
    bytes[offset as usize..][..2].copy_from_slice(&code);
    fs::write(&file, bytes).unwrap();
    file.to_str().unwrap().into()
}

fn shut_out_db2(url: &str, folder: &Path) {
    let file = folder.join("new.toml");
    fs::write(&file, config("'db1'", "")).unwrap();
    pollux(url, &["apply", file.to_str().unwrap()]).assert_success();
}

fn upgrades_and_gives_way(firmware: &str, device: &str, (code, cause): ([u8; 2], &str)) {
    let folder = tempdir().unwrap();
    let (image, spoilt) = (folder.path().join("img"), spoilt(folder.path(), code));
    write_image(&image);
    let (_lab, url) = boot(firmware, device, &image, &[]);
    shut_out_db2(&url, folder.path());
    pollux(&url, &["upgrade", "--rollback"]).assert_failure("no earlier firmware");
    pollux(&url, &["upgrade"]).assert_success();
    let boot = &status(&url)["boot"];
    assert!(boot["slot"] == "a" && boot["cause"] == "upgrade", "{boot}");

    pollux(&url, &["upgrade", "--firmware", &spoilt]).assert_failure("failed its trial");
    assert_eq!(status(&url)["boot"]["slot"], "a");
    let shown = pollux(&url, &["status"]);
    shown
        .assert_printed(&format!("Last crash: {cause} at 20"))
        .assert_printed("Bay::step");
    pollux(&url, &["status", "--check"]).assert_status(3);
    let metrics = get(&format!("{url}metrics"));
    for sample in [
        &format!("{cause}\"}} 1\n"),
        "upgrade\"} 2\n",
        "power_on\"} 1\n",
    ] {
        assert!(
            metrics.contains(&format!("pollux_boots_total{{cause=\"{sample}")),
            "{metrics}"
        );
    }
    let mut browser = Browser::start(&certificate(TOKEN));
    browser.open(&format!("{url}#token={TOKEN}"));
    browser.wait_for_text("#crash", "likely callers");
    drop(browser);

    pollux(&url, &["upgrade", "--rollback"]).assert_success();
    assert_eq!(status(&url)["boot"]["slot"], "base");
    assert!(!get(&format!("{url}api/v1/config")).contains("db2"));
}

#[test]
fn on_bios_a_firmware_that_hangs_gives_way() {
    upgrades_and_gives_way("bios", "nvme", (ENDLESS_LOOP, "watchdog"));
}

#[test]
fn on_uefi_a_firmware_that_crashes_gives_way() {
    upgrades_and_gives_way("uefi", "virtio-blk-pci", (INVALID_INSTRUCTION, "panic"));
}

/// In that release the system partition reached to the store, and there was no fifth.
fn give_first_table(disk: &File) {
    for header_at in [512, 64 * MIB - 512] {
        let (mut header, mut entries) = ([0; 92], [0; 128 * 128]);
        disk.read_exact_at(&mut header, header_at).unwrap();
        let entries_at = 512 * u64::from_le_bytes(header[72..80].try_into().unwrap());
        disk.read_exact_at(&mut entries, entries_at).unwrap();
        entries[128 + 40..][..8].copy_from_slice(&(52 * MIB / 512 - 1).to_le_bytes());
        entries[4 * 128..].fill(0);
        header[88..].copy_from_slice(&crc32fast::hash(&entries).to_le_bytes());
        header[16..20].fill(0);
        let checksum = crc32fast::hash(&header);
        header[16..20].copy_from_slice(&checksum.to_le_bytes());
        disk.write_all_at(&entries, entries_at).unwrap();
        disk.write_all_at(&header, header_at).unwrap();
    }
}

#[test]
fn a_disk_of_the_first_release_gets_slots_and_keeps_what_it_saved() {
    let folder = tempdir().unwrap();
    let image = folder.path().join("img");
    write_image(&image);
    let (lab, url) = boot("bios", "nvme", &image, &[]);
    shut_out_db2(&url, folder.path());
    drop(lab);

    let disk = File::options().read(true).write(true).open(&image).unwrap();
    let table = || fs::read(&image).unwrap()[1024..1024 + 5 * 128].to_vec();
    let places = |table: Vec<u8>| Vec::from_iter(table.chunks(128).map(|it| it[32..].to_vec()));
    let expected = places(table());
    give_first_table(&disk);
    disk.write_all_at(&[0; 1024], 18 * MIB).unwrap();
    let saved = || fs::read(&image).unwrap()[52 * MIB as usize..63 * MIB as usize].to_vec();
    let before = saved();
    upgrade_image(&image, &[]);
    assert!(saved() == before);
    assert_eq!(places(table()), expected);

    let (mut lab, url) = boot("uefi", "nvme", &image, &[]);
    lab.await_output("firmware: kept slot a");
    assert!(!get(&format!("{url}api/v1/config")).contains("db2"));
    pollux(&url, &["upgrade", "--rollback"]).assert_failure("no earlier firmware");
    drop(lab);

    // One that was kept without a trial gives way to the base.
    let copy = folder.path().join("copy");
    fs::copy(&image, &copy).unwrap();
    upgrade_image(&copy, &["--no-trial"]);
    let copied = File::options().write(true).open(&copy).unwrap();
    copied.write_all_at(&[0; 4096], 35 * MIB).unwrap();
    let (lab, url) = boot("uefi", "nvme", &copy, &[]);
    assert_eq!(status(&url)["boot"]["slot"], "base");
    pollux(&url, &["status", "--check"]).assert_status(3);
    drop(lab);

    // A firmware that is cut short does not even load.
    upgrade_image(&image, &[]);
    disk.write_all_at(&[0; 4096], 35 * MIB).unwrap();
    let (lab, url) = boot("bios", "nvme", &image, &[]);
    let facts = &status(&url)["boot"];
    assert!(
        facts["slot"] == "a" && facts["fell_back"] == true,
        "{facts}"
    );
    drop(lab);

    upgrade_image(&image, &[]);
    for slot in [0, 1] {
        disk.write_all_at(&[0xff; 512], (52 + slot) * MIB + 4096)
            .unwrap();
    }
    let (mut lab, url) = boot("bios", "nvme", &image, &[]);
    lab.await_output("firmware: gave up slot b");
    end_to_end::wait_until("it answers", || pollux(&url, &["status"]).status.success());
    let shown = pollux(&url, &["status"]);
    shown
        .assert_printed("Last crash: failed_boot")
        .assert_printed("it cannot read what is saved");
}
