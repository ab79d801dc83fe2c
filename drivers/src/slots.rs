//! The commands that a drive holds, by a small number that the drive hands back.

use alloc::boxed::Box;

#[derive(Clone, Copy)]
struct Slot {
    tag: u64,
    /// The id that the slot has or will have next, under its age and flags. So one comparison
    /// with an id finds a command that is held and needs nothing more.
    state: u32,
    next_free: u8,
}

/// Ends the list of free slots.
const NONE: u8 = u8::MAX;
/// The low byte of an id is the slot. The high byte counts its uses, so that a repeated
/// completion is not taken for that of the slot's next command.
const NEXT_USE: u16 = 1 << 8;
const AGE_SHIFT: u32 = 16;
const ROLE_SHIFT: u32 = 24;
const FREE: u32 = 1 << 31;
/// From this age a command ages only at one look in so many, so that a byte counts many minutes.
const OLD_AGE: u8 = 128;
const LOOKS_WHEN_OLD: u8 = 32;

/// What makes a command's completion more than the end of its request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Flush = 1,
    /// A write that a flush must follow.
    BeforeFlush = 2,
}

/// Turns tags into ids and back.
pub(super) struct Slots {
    /// Any byte is a valid index.
    slots: Box<[Slot; 256]>,
    /// The disk of each command that has a role.
    disks: Box<[u32; 256]>,
    first_free: u8,
    /// `first_free` after the last [`release_all`](Self::release_all).
    first_when_empty: u8,
    looks: u8,
}

impl Slots {
    /// Room for `count` commands, in the slots below `count`.
    pub(super) fn new(count: u8) -> Self {
        let slots = core::array::from_fn(|index| Slot {
            tag: 0,
            state: FREE | index as u32,
            next_free: (index as u8).checked_sub(1).unwrap_or(NONE),
        });
        Self {
            slots: Box::new(slots),
            disks: Box::new([0; 256]),
            first_free: count.checked_sub(1).unwrap_or(NONE),
            first_when_empty: NONE,
            looks: 0,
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
        let id = slot.state as u16;
        (slot.tag, slot.state) = (tag, id.into());
        self.first_free = slot.next_free;
        Some(id)
    }

    /// Gives the command that has just taken `id` a role on `disk`.
    #[inline]
    pub(super) fn assign(&mut self, id: u16, role: Role, disk: u32) {
        self.slots[Self::index(id)].state |= (role as u32) << ROLE_SHIFT;
        self.disks[Self::index(id)] = disk;
    }

    /// The role and disk of the command `id`, if it is held and has one.
    pub(super) fn role(&self, id: u16) -> Option<(Role, u32)> {
        let bits = self.held(id)? >> ROLE_SHIFT;
        let mut roles = [Role::Flush, Role::BeforeFlush].into_iter();
        let role = roles.find(|&role| role as u32 == bits)?;
        Some((role, self.disks[Self::index(id)]))
    }

    /// Hands the slot of `id` on to its request's next command, which has no role and the same age.
    pub(super) fn renew(&mut self, id: u16) -> u16 {
        let (slot, id) = (&mut self.slots[Self::index(id)], id.wrapping_add(NEXT_USE));
        slot.state = slot.state & (0xff << AGE_SHIFT) | u32::from(id);
        id
    }

    /// As [`release`](Self::release), but only for a command without a role or an age.
    #[inline]
    pub(super) fn release_plain(&mut self, id: u16) -> Option<u64> {
        (self.slots[Self::index(id)].state == u32::from(id)).then(|| self.free(id))
    }

    /// Frees `id` and returns its tag, unless no command has that id.
    pub(super) fn release(&mut self, id: u16) -> Option<u64> {
        self.held(id).map(|_| self.free(id))
    }

    /// Frees every slot, and reports the tags of those that were held.
    pub(super) fn release_all(&mut self, mut released: impl FnMut(u64)) {
        for index in 0..self.slots.len() {
            if let Some(tag) = self.release(self.slots[index].state as u16) {
                released(tag);
            }
        }
        self.first_when_empty = self.first_free;
    }

    /// Whether a slot has been taken since `release_all`, given that none was released.
    pub(super) fn taken_since_emptied(&self) -> bool {
        self.first_free != self.first_when_empty
    }

    /// Ages every command by one look, and returns the highest age.
    pub(super) fn age(&mut self) -> u8 {
        self.looks = (self.looks + 1) % LOOKS_WHEN_OLD;
        let limit = if self.looks == 0 { u8::MAX } else { OLD_AGE };
        let mut oldest = 0;
        for slot in self.slots.iter_mut().filter(|slot| slot.state & FREE == 0) {
            slot.state += u32::from(((slot.state >> AGE_SHIFT) as u8) < limit) << AGE_SHIFT;
            oldest = oldest.max((slot.state >> AGE_SHIFT) as u8);
        }
        oldest
    }

    /// The fewest looks that a command of this age has been through.
    pub(super) fn looks_at_age(age: u8) -> u32 {
        let old_steps = age.saturating_sub(OLD_AGE + 1);
        u32::from(age - old_steps) + u32::from(old_steps) * u32::from(LOOKS_WHEN_OLD)
    }

    fn held(&self, id: u16) -> Option<u32> {
        let state = self.slots[Self::index(id)].state;
        (state & FREE == 0 && state as u16 == id).then_some(state)
    }

    #[inline]
    fn free(&mut self, id: u16) -> u64 {
        let slot = &mut self.slots[Self::index(id)];
        // A carry out of the id lands in the age, which a free slot does not have.
        slot.state = u32::from(id) + (FREE + u32::from(NEXT_USE));
        slot.next_free = core::mem::replace(&mut self.first_free, id as u8);
        slot.tag
    }
}
