use std::ops::Range;

use labels::testing::{AREA, Image, LINUX_DATA, finish, group, id, volume};
use labels::{Fault, gpt, lvm};
use uuid::Uuid;

use crate::{MIB, assert_says};

fn volumes() -> Vec<String> {
    vec![
        volume("one", &[(2, &[(0, 0)])]),
        volume("both", &[(1, &[(1, 9)]), (2, &[(0, 2), (1, 0)])]),
    ]
}

fn physical(number: u8, text: &str) -> Image {
    let mut disk = Image::new(number, 64 * MIB, 9);
    disk.write_physical_volume(0, text.as_bytes(), 512);
    disk
}

fn pair(text: &str) -> [Image; 2] {
    [0, 1].map(|number| physical(number, text))
}

fn find(disks: &[Image], name: &str) -> Result<lvm::Volume<u8>, Fault> {
    finish(lvm::read("vg0", disks, &[name].into()))?.volume(name)
}

/// In MiB.
fn runs(disks: &[Image], name: &str) -> Vec<(u8, Range<u64>)> {
    let (map, shift) = (find(disks, name).unwrap().map, 20 - disks[0].block_shift);
    let runs = map.runs();
    Vec::from_iter(runs.map(|(disk, run)| (disk, run.start >> shift..run.end >> shift)))
}

#[test]
fn volumes_are_found_wherever_the_text_lies_in_its_ring() {
    let text = group(1, 2, &volumes());
    let size = AREA.end - AREA.start;
    for offset in (1..text.len() as u64).step_by(7).map(|back| size - back) {
        let disks = [1, 0].map(|number| {
            let mut disk = Image::new(number, 64 * MIB, 9 + offset as u8 % 2 * 3);
            disk.write_physical_volume(0, text.as_bytes(), offset);
            disk
        });
        assert_eq!(runs(&disks, "both"), [(1, 10..11), (0, 3..5), (1, 1..3)]);
    }
    let found = find(&pair(&text), "one").unwrap();
    assert_eq!(
        found.id.to_string(),
        "oneZZZ-ZZZZ-ZZZZ-ZZZZ-ZZZZ-ZZZZ-ZZZZZZ"
    );
    assert!(found.is_writable);
    let locked = text.replace("\"WRITE\", ", "");
    assert!(!find(&pair(&locked), "one").unwrap().is_writable);
    assert_says(find(&pair(&text), "other").err(), "no such volume");
}

#[test]
fn the_newest_whole_copy_counts() {
    let old = group(1, 2, &volumes());
    let new = group(2, 2, &[volume("one", &[(3, &[(0, 0)])])]);
    for texts in [[&old, &new], [&new, &old]] {
        let disks = [0, 1].map(|number| physical(number, texts[usize::from(number)]));
        assert_eq!(runs(&disks, "one"), [(0, 1..4)]);
    }
    let mut disks = pair(&old);
    *disks[0].byte(AREA.start + 600) ^= 1;
    assert_eq!(runs(&disks, "one"), [(0, 1..3)]);
    let mut read = finish(lvm::read("vg0", &disks, &[].into())).unwrap();
    assert_says(read.warnings.pop(), "disk 0 has a wrong checksum");

    for (other, words) in [
        (new.replace("seqno = 2", "seqno = 1"), "disagree"),
        (new.replace(&id("vg0"), &id("twin")), "two groups"),
    ] {
        let disks = [physical(0, &old), physical(1, &other)];
        assert_says(find(&disks, "one").err(), words);
    }
}

#[test]
fn a_group_without_a_drive_has_the_volumes_that_are_whole() {
    let text = group(1, 2, &volumes());
    let [first, second] = pair(&text);
    let alone = [first.clone()];
    assert_eq!(runs(&alone, "one"), [(0, 1..3)]);
    assert_says(
        find(&alone, "both").err(),
        "missing physical volume pv1ZZZ-",
    );
    let twice = [first, second.clone(), second];
    assert_eq!(runs(&twice, "one"), [(0, 1..3)]);
    assert_says(find(&twice, "both").err(), "copies of one physical volume");
    let marked = pair(&text.replace("flags = []", "flags = [\"MISSING\"]"));
    assert_says(find(&marked, "one").err(), "marked as missing");
    let mut mixed = [physical(0, &text), Image::new(1, 64 * MIB, 12)];
    mixed[1].write_physical_volume(0, text.as_bytes(), 512);
    assert_says(find(&mixed, "both").err(), "whole blocks of one size");
}

#[test]
fn other_kinds_are_named_and_leave_the_rest_alone() {
    let other = |name: &str, fields: &str| {
        let id = id(name);
        format!("{name} {{ id = \"{id}\" status = [\"VISIBLE\"] segment1 {{ {fields} }} }}\n")
    };
    let mut all = volumes();
    all.extend([
        volume("base", &[(1, &[(0, 20)])]),
        volume("cow", &[(1, &[(0, 21)])]).replace(", \"VISIBLE\"", ""),
        volume("hidden", &[(1, &[(0, 22)])]).replace(", \"VISIBLE\"", ""),
        volume("moving", &[(1, &[(0, 23)])]).replace("pv0", "pvmove0"),
        volume("locked", &[(1, &[(0, 24)])]).replace("READ", "LOCKED"),
        other(
            "s0",
            "type = \"snapshot\" origin = \"base\" cow_store = \"cow\"",
        ),
        other("thin", "type = \"thin\" thin_pool = \"pool\""),
        other("raid", "type = \"raid5_ls\" stripe_size = 128"),
        other("fast", "type = \"cache+CACHE_USES_CACHEVOL\""),
        other("later", "type = \"striped+NEW\""),
    ]);
    let disks = pair(&group(1, 2, &all));
    assert_eq!(runs(&disks, "one"), [(0, 1..3)]);
    for (name, words) in [
        ("base", "the origin of a snapshot"),
        ("cow", "it is a snapshot"),
        ("hidden", "a hidden part"),
        ("moving", "being moved"),
        ("locked", "being moved"),
        ("thin", "a thin volume"),
        ("raid", "a RAID volume"),
        ("fast", "a cached volume"),
        ("later", "an unknown kind"),
    ] {
        assert_says(find(&disks, name).err(), words);
    }
}

#[test]
fn a_text_with_a_good_checksum_can_still_be_refused() {
    let text = group(1, 2, &volumes());
    for (from, to, words) in [
        ("\"pv0\", 2", "\"pv0\", 1", "the same extents"),
        ("\"pv1\", 9", "\"pv1\", 60", "passes the end"),
        ("\"pv1\", 9", "\"pv1\", 4294967295", "passes the end"),
        ("pe_count = 60", "pe_count = 64", "pass its end"),
        ("pe_start = 2048", "pe_start = 2040", "cover its labels"),
        (
            "pe_start = 2048",
            "pe_start = 36028797018963968",
            "pass its end",
        ),
        ("start_extent = 1", "start_extent = 2", "does not add up"),
        ("extent_count = 4", "extent_count = 3", "does not add up"),
        ("stripe_count = 2", "stripe_count = 0", "does not add up"),
        ("stripe_size = 32", "stripe_size = 0", "whole blocks"),
        ("segment_count = 2", "segment_count = 3", "lacks a field"),
        ("extent_size = 2048", "extent_size = -1", "lacks a field"),
        ("pv1ZZ", "pv0ZZ", "a physical volume twice"),
        ("one {", "both {", "a volume twice"),
        ("version = 1", "version = 2", "a later format"),
        ("seqno = 1", "seqno 1", "malformed"),
        ("}\n# A", "# A", "ends too soon"),
        ("vg0 {", "vg1 {", "belongs to the group \"vg1\""),
    ] {
        assert_says(find(&pair(&text.replace(from, to)), "both").err(), words);
    }

    let terse = volume("many", &[]).replace("}\n", "s { stripes = [")
        + &"pv0,0,".repeat(lvm::MAX_STRIPES + 1)
        + "] } }";
    assert_says(find(&pair(&group(1, 2, &[terse])), "one").err(), "16384");
}

#[test]
fn every_changed_byte_of_the_labels_is_noticed() {
    let text = group(1, 1, &volumes()[..1]);
    let whole = physical(0, &text);
    for offset in (512..1024).chain(AREA.start..AREA.start + 512 + text.len() as u64) {
        let mut disk = whole.clone();
        *disk.byte(offset) ^= 0x04;
        assert_says(find(&[disk], "one").err(), "disk 0");
    }
}

#[test]
fn only_a_partition_of_lvm_s_type_is_looked_into() {
    let text = group(1, 1, &volumes()[..1]);
    let with = |kind| {
        let mut disk = Image::new(0, 128 * MIB, 9);
        disk.write_gpt(&[(kind, Uuid::max(), 4096..66 * 2048)]);
        disk.write_physical_volume(2 * MIB, text.as_bytes(), 512);
        [disk]
    };
    assert_eq!(runs(&with(gpt::LINUX_LVM), "one"), [(0, 3..5)]);
    assert_says(
        find(&with(LINUX_DATA), "one").err(),
        "no LVM physical volume",
    );
}
