//! The commands that a drive holds, by a small number that the drive hands back.

use alloc::boxed::Box;

#[derive(Clone, Copy)]
struct Slot {
    tag: u64,
    /// The id that the slot has, or will have next.
    id: u16,
    busy: bool,
    next_free: u8,
}

/// Ends the list of free slots.
const NONE: u8 = u8::MAX;
/// The low byte of an id is the slot. The high byte counts its uses, so that a repeated
/// completion is not taken for that of the slot's next command.
const NEXT_USE: u16 = 1 << 8;

/// Turns tags into ids and back.
pub(super) struct Slots {
    /// Any byte is a valid index.
    slots: Box<[Slot; 256]>,
    first_free: u8,
}

impl Slots {
    /// Room for `count` commands, in the slots below `count`.
    pub(super) fn new(count: u8) -> Self {
        let slots = core::array::from_fn(|index| Slot {
            tag: 0,
            id: index as u16,
            busy: false,
            next_free: (index as u8).checked_sub(1).unwrap_or(NONE),
        });
        Self {
            slots: Box::new(slots),
            first_free: count.checked_sub(1).unwrap_or(NONE),
        }
    }

    /// The slot of an id.
    #[inline]
    pub(super) fn index(id: u16) -> usize {
        usize::from(id as u8)
    }

    /// Gives `tag` an id, if there is room.
    #[inline]
    pub(super) fn take(&mut self, tag: u64) -> Option<u16> {
        if self.first_free == NONE {
            return None;
        }
        let slot = &mut self.slots[usize::from(self.first_free)];
        (slot.tag, slot.busy) = (tag, true);
        self.first_free = slot.next_free;
        Some(slot.id)
    }

    /// Frees `id` and returns its tag, unless no command has that id.
    #[inline]
    pub(super) fn release(&mut self, id: u16) -> Option<u64> {
        let slot = &mut self.slots[Self::index(id)];
        if !slot.busy || slot.id != id {
            return None;
        }
        (slot.id, slot.busy) = (id.wrapping_add(NEXT_USE), false);
        slot.next_free = core::mem::replace(&mut self.first_free, id as u8);
        Some(slot.tag)
    }
}
