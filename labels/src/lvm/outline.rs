//! Where things are in a group's text, and whether all of it is understood.
//!
//! A change replaces a few stretches of the text, and keeps every other byte as Linux wrote it.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::String;
use core::ops::Range;

use super::metadata::number;
use super::syntax::{Flaw, Listener, Place};

/// The keys that a change may leave as they are, at each depth.
const GROUP_KEYS: &str =
    "id seqno format extent_size metadata_copies allocation_policy tags profile";
const PHYSICAL_KEYS: &str =
    "id device device_id device_id_type dev_size pe_start pe_count tags ba_start ba_size";
const VOLUME_KEYS: &str = "id creation_time creation_host segment_count tags read_ahead \
                           allocation_policy profile major minor";
const SEGMENT_KEYS: &str = "start_extent extent_count stripe_count stripe_size stripes tags";

#[derive(Default)]
pub(super) struct Section {
    /// From its name to its closing brace.
    pub bytes: Range<usize>,
    pub segment_count: Range<usize>,
    pub extents: u64,
}

#[derive(Default)]
pub(super) struct Outline {
    pub seqno: Range<usize>,
    /// Where the closing braces are.
    pub group_end: usize,
    pub physical_end: usize,
    pub volumes_end: Option<usize>,
    pub volumes: BTreeMap<String, Section>,
    /// The indices of the physical volumes on which extents may be allocated.
    pub allocatable: BTreeSet<u16>,
    /// The first thing that a change could get wrong.
    stranger: Option<String>,
    /// How many of WRITE and RESIZEABLE the group has.
    permissions: u8,
    physical_volumes: u16,
    place: Place,
    depth: u32,
    is_in_volumes: bool,
    open: (String, Section),
}

impl Outline {
    /// Why the group must not be changed, to follow "it has".
    pub fn obstacle(&self) -> Option<&str> {
        let is_locked = self.permissions != 2;
        (self.stranger.as_deref()).or(is_locked.then_some("no permission to be written or resized"))
    }

    fn knows(&mut self, key: &str, value: &str) -> bool {
        let keys = match (self.depth, self.is_in_volumes, key, value) {
            (0, ..) => return true,
            (1, _, "status", "WRITE" | "RESIZEABLE") => {
                self.permissions = self.permissions.saturating_add(1);
                return true;
            }
            (3, false, "status", "ALLOCATABLE") => {
                self.allocatable.insert(self.physical_volumes - 1);
                return true;
            }
            (1, _, "status", "READ")
            | (1, _, "max_lv" | "max_pv", "0")
            | (1, _, "system_id", "")
            | (1, _, "lock_type", "none")
            | (3, true, "status", "READ" | "WRITE" | "VISIBLE" | "FIXED_MINOR")
            | (3, true, "flags", "ACTIVATION_SKIP" | "NOAUTOACTIVATE")
            | (4, true, "type", "striped") => return true,
            (1, ..) => GROUP_KEYS,
            (3, false, ..) => PHYSICAL_KEYS,
            (3, true, ..) => VOLUME_KEYS,
            (4, true, ..) => SEGMENT_KEYS,
            _ => return false,
        };
        keys.split(' ').any(|it| it == key)
    }
}

impl Listener for Outline {
    fn is_at(&mut self, place: &Place) {
        self.place = place.clone();
    }

    fn open(&mut self, name: &[u8]) -> Result<(), Flaw> {
        self.depth += 1;
        let name = String::from_utf8_lossy(name);
        match (self.depth, self.is_in_volumes, &*name) {
            (2, _, "physical_volumes") | (1, ..) | (4, true, _) => {}
            (2, _, "logical_volumes") => self.is_in_volumes = true,
            (3, false, _) => self.physical_volumes = self.physical_volumes.saturating_add(1),
            (3, true, _) => {
                self.open = (name.into(), Section::default());
                self.open.1.bytes.start = self.place.key;
            }
            _ => _ = (self.stranger).get_or_insert_with(|| format!("the section {name:?}")),
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), Flaw> {
        let brace = self.place.token.end;
        match (self.depth, self.is_in_volumes) {
            (1, _) => self.group_end = brace,
            (2, false) => self.physical_end = brace,
            (2, true) => (self.volumes_end, self.is_in_volumes) = (Some(brace), false),
            (3, true) => {
                let (name, mut section) = core::mem::take(&mut self.open);
                section.bytes.end = brace;
                self.volumes.insert(name, section);
            }
            _ => {}
        }
        self.depth -= 1;
        Ok(())
    }

    fn value(&mut self, key: &[u8], value: &[u8]) -> Result<(), Flaw> {
        let section = &mut self.open.1;
        match (self.depth, key) {
            (1, b"seqno") => self.seqno = self.place.token.clone(),
            (3, b"segment_count") => section.segment_count = self.place.token.clone(),
            (4, b"extent_count") => section.extents += u64::from(number::<u32>(value)?),
            _ => {}
        }
        let [key, value] = [key, value].map(String::from_utf8_lossy);
        if !self.knows(&key, &value) {
            let describe = || format!("{} = {value:?}", key.escape_debug());
            self.stranger.get_or_insert_with(describe);
        }
        Ok(())
    }
}
