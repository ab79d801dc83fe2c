//! The labels and the text of a group of two disks. No volume may have a block of another, or of
//! a label.

use labels::lvm;
use labels::testing::{AREA, Image, finish, group, volume};

use crate::input::{Input, chunk};

const BYTES: u64 = 64 << 20;
const NAMES: [&str; 3] = ["a", "b", "c"];

pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (shifts, back): (u8, u16) = (input.byte(), input.value());
    // These are laid over the first disk's label and the header of its area, under good checksums.
    let changes = [(512, 16), (AREA.start, 0)].map(|place| (place, input.chunk()));
    let mut disks = [0, 1].map(|it| Image::new(it, BYTES, 9 + (shifts >> it & 1) * 3));
    for disk in &mut disks {
        disk.write_physical_volume(0, input.0, AREA.end - AREA.start - 1 - u64::from(back));
    }
    for ((offset, crc_at), change) in changes {
        let old = (offset..offset + 512).map(|it| *disks[0].byte(it));
        let new = old.zip(change.iter().chain(&[0; 512])).map(|(a, b)| a ^ b);
        let sector = new.collect();
        disks[0].write_checked(offset, sector, crc_at);
    }
    if let Some(group) = finish(edited(&disks)) {
        has_sound_volumes(&group, &disks);
    }
    finish(lvm::read("vg0", &disks, &NAMES.into())).is_ok_and(|it| has_sound_volumes(&it, &disks))
}

/// The group as it would be with one volume grown and another made.
async fn edited(disks: &[Image]) -> Option<lvm::Group<'_, Image>> {
    let mut ids = (0..).map(|it| lvm::Id::from_random([it; 32]));
    let mut new_id = || ids.next().expect("few are needed");
    let mut editor = lvm::Editor::open("vg0", disks, new_id()).await.ok()?;
    let sizes = [("a", 9 << 20), ("c", 3 << 20)].into();
    editor.provide(&sizes, &mut new_id).await.ok()?;
    Some(editor.finish()?.0)
}

fn has_sound_volumes(group: &lvm::Group<'_, Image>, disks: &[Image]) -> bool {
    let mut runs = Vec::new();
    for lvm::Volume { map, .. } in NAMES.iter().filter_map(|it| group.volume(it).ok()) {
        let last = map.part(map.blocks() - 1, 1, 0).expect("it has blocks");
        assert!(
            map.runs()
                .any(|(disk, run)| disk == last.disk && run.contains(&last.start))
        );
        runs.extend(map.runs().map(|(disk, run)| {
            let shift = disks[usize::from(disk)].block_shift;
            (disk, run.start << shift, run.end << shift)
        }));
    }
    runs.sort_unstable();
    assert!(runs.array_windows().all(|[a, b]| a.0 != b.0 || a.2 <= b.1));
    let least = [2048, AREA.end];
    assert!(
        (runs.iter()).all(|&(disk, start, end)| least[usize::from(disk)] <= start && end <= BYTES)
    );
    !runs.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let volumes = [
        volume("a", &[(2, &[(0, 0)]), (1, &[(0, 2), (1, 0)])]),
        volume("b", &[(4, &[(1, 56)])]),
        volume("c", &[(1, &[(0, 9)])]).replace("\"striped\"", "\"snapshot\" origin = \"b\""),
    ];
    let seed = |start: &[u8], change: &[u8], volumes| {
        let text = group(7, 2, volumes).into_bytes();
        [start.into(), chunk(change), chunk(change), text].concat()
    };
    vec![
        seed(&[0, 0, 99], &[], &volumes),
        seed(&[3, 200, 0], &[0; 140], &volumes[..2]),
    ]
}
