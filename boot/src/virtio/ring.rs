//! The split virtqueue's memory (virtio 1.2, section 2.7).
//!
//! The device can overwrite the ring, so which descriptors are free, and how they are chained,
//! is kept apart from it.

use alloc::vec::Vec;
use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};

use super::Error;
use crate::memory::FRAME_SIZE;

const DESCRIPTOR_NEXT: u16 = 1;
const DESCRIPTOR_WRITE: u16 = 2;
const AVAILABLE_NO_INTERRUPT: u16 = 1;
const USED_NO_NOTIFY: u16 = 1;
// The available ring and the used ring both start with these fields, and end with one more.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const EVENT_SIZE: usize = 2;

/// One piece of a request, by its bus address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    address: u64,
    length: u32,
    flags: u16,
}

impl Buffer {
    /// Memory that the device reads.
    pub fn readable(address: u64, length: u32) -> Self {
        Self {
            address,
            length,
            flags: 0,
        }
    }

    /// Memory that the device writes. In a chain, these come after all that it reads.
    pub fn writable(address: u64, length: u32) -> Self {
        Self {
            flags: DESCRIPTOR_WRITE,
            ..Self::readable(address, length)
        }
    }
}

/// A request that the device has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Used {
    /// What [`Queue::push`](super::Queue::push) returned for it.
    pub id: u16,
    /// How many bytes the device claims to have written. Check it before use.
    pub length: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Descriptor {
    address: u64,
    length: u32,
    flags: u16,
    next: u16,
}

/// Where a ring's parts are. This is the legacy layout, which suits modern devices too.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub size: u16,
    pub available: usize,
    pub used: usize,
    pub frames: usize,
}

impl Layout {
    pub fn new(size: u16) -> Self {
        let count = usize::from(size);
        let available = count * size_of::<Descriptor>();
        let available_end = available + ENTRIES + count * size_of::<u16>() + EVENT_SIZE;
        let used = available_end.next_multiple_of(FRAME_SIZE);
        let used_end = used + ENTRIES + count * size_of::<[u32; 2]>() + EVENT_SIZE;
        Self {
            size,
            available,
            used,
            frames: used_end.div_ceil(FRAME_SIZE),
        }
    }
}

/// The driver's own record of a descriptor.
#[derive(Clone, Copy, Debug)]
struct Link {
    /// The next descriptor of its chain, or of the free list.
    next: u16,
    /// The length of the chain that the device holds from here, or 0 if none starts here.
    chain: u16,
}

#[derive(Debug)]
pub(crate) struct Ring {
    memory: NonNull<u8>,
    layout: Layout,
    links: Vec<Link>,
    first_free: u16,
    free: u16,
    pushed: u16,
    published: u16,
    popped: u16,
}

// SAFETY: the ring's memory belongs to this value and the device, and to no core.
unsafe impl Send for Ring {}

impl Ring {
    /// # Safety
    ///
    /// `memory` is zeroed, page-aligned, as large as the layout says, and outlives the ring.
    pub unsafe fn new(memory: NonNull<u8>, layout: Layout) -> Self {
        let link = |next| Link { next, chain: 0 };
        let ring = Self {
            memory,
            layout,
            links: (1..=layout.size).map(link).collect(),
            first_free: 0,
            free: layout.size,
            pushed: 0,
            published: 0,
            popped: 0,
        };
        ring.store(layout.available + FLAGS, AVAILABLE_NO_INTERRUPT);
        ring
    }

    /// Forgets every request, and leaves the memory as that of a new ring.
    pub fn clear(&mut self) {
        // SAFETY: the memory is as `new` was promised, and has just been zeroed.
        unsafe {
            self.memory.write_bytes(0, self.layout.frames * FRAME_SIZE);
            *self = Self::new(self.memory, self.layout);
        }
    }

    pub fn size(&self) -> u16 {
        self.layout.size
    }

    pub fn free(&self) -> u16 {
        self.free
    }

    pub fn push(&mut self, chain: impl IntoIterator<Item = Buffer>) -> Option<u16> {
        let head = self.first_free;
        let (mut index, mut count) = (head, 0);
        let mut chain = chain.into_iter().peekable();
        while let Some(buffer) = chain.next() {
            if count == self.free {
                return None;
            }
            let next = self.links[usize::from(index)].next;
            let more = chain.peek().map_or(0, |_| DESCRIPTOR_NEXT);
            let descriptor = Descriptor {
                address: buffer.address,
                length: buffer.length,
                flags: buffer.flags | more,
                next,
            };
            self.store(usize::from(index) * size_of::<Descriptor>(), descriptor);
            (index, count) = (next, count + 1);
        }
        if count == 0 {
            return None;
        }
        self.links[usize::from(head)].chain = count;
        self.first_free = index;
        self.free -= count;
        self.store(self.entry::<u16>(self.layout.available, self.pushed), head);
        self.pushed = self.pushed.wrapping_add(1);
        Some(head)
    }

    /// Shows the device all that was pushed, and tells whether it needs to be notified.
    #[inline]
    pub fn publish(&mut self) -> bool {
        if self.published == self.pushed {
            return false;
        }
        self.published = self.pushed;
        fence(Ordering::Release);
        self.store(self.layout.available + INDEX, self.pushed);
        // The device clears its flag and then looks at the index, so do the same in reverse.
        fence(Ordering::SeqCst);
        self.load::<u16>(self.layout.used + FLAGS) & USED_NO_NOTIFY == 0
    }

    pub fn has_used(&self) -> bool {
        self.load::<u16>(self.layout.used + INDEX) != self.popped
    }

    pub fn pop(&mut self) -> Result<Option<Used>, Error> {
        if !self.has_used() {
            return Ok(None);
        }
        fence(Ordering::Acquire);
        let [id, length]: [u32; 2] =
            self.load(self.entry::<[u32; 2]>(self.layout.used, self.popped));
        self.popped = self.popped.wrapping_add(1);

        let head = self.links.get_mut(id as usize);
        let count = head.map_or(0, |head| core::mem::take(&mut head.chain));
        if count == 0 {
            return Err(Error::BadCompletion);
        }
        let id = id as u16;
        let last = (1..count).fold(id, |index, _| self.links[usize::from(index)].next);
        self.links[usize::from(last)].next = self.first_free;
        self.first_free = id;
        self.free += count;
        Ok(Some(Used { id, length }))
    }

    /// The offset of the entry that a free-running index names, in the ring at `ring`.
    fn entry<T>(&self, ring: usize, index: u16) -> usize {
        ring + ENTRIES + usize::from(index & (self.layout.size - 1)) * size_of::<T>()
    }

    fn load<T: Copy>(&self, offset: usize) -> T {
        // SAFETY: every offset comes from the layout, and every field is plain integers.
        unsafe { self.memory.add(offset).cast().read_volatile() }
    }

    fn store<T: Copy>(&self, offset: usize, value: T) {
        // SAFETY: every offset comes from the layout.
        unsafe { self.memory.add(offset).cast().write_volatile(value) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(size: u16) -> Ring {
        let layout = Layout::new(size);
        let memory = vec![0_u128; layout.frames * FRAME_SIZE / 16].leak();
        // SAFETY: the memory is zeroed, large enough and leaked, and no device needs it aligned.
        unsafe { Ring::new(NonNull::from(memory).cast(), layout) }
    }

    /// Reads a chain as the device does.
    fn chain_at(ring: &Ring, mut index: u16) -> Vec<Buffer> {
        let mut chain = Vec::new();
        loop {
            let descriptor: Descriptor = ring.load(usize::from(index) * 16);
            chain.push(Buffer {
                flags: descriptor.flags & !DESCRIPTOR_NEXT,
                ..Buffer::readable(descriptor.address, descriptor.length)
            });
            if descriptor.flags & DESCRIPTOR_NEXT == 0 {
                return chain;
            }
            index = descriptor.next;
        }
    }

    /// Completes a request as the device does.
    fn complete(ring: &Ring, id: u32, length: u32) {
        let index: u16 = ring.load(ring.layout.used + 2);
        let slot = usize::from(index % ring.size());
        ring.store(ring.layout.used + 4 + 8 * slot, [id, length]);
        ring.store(ring.layout.used + 2, index.wrapping_add(1));
    }

    #[test]
    fn the_layout_is_the_legacy_one() {
        let parts = |size| Some(Layout::new(size)).map(|it| (it.available, it.used, it.frames));
        assert_eq!(parts(256), Some((4096, 8192, 3)));
        assert_eq!(parts(4096), Some((65536, 77824, 28)));
    }

    #[test]
    fn chains_stay_whole_when_completed_in_any_order_across_the_index_wrap() {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut ring, mut held, mut seen) = (ring(16), Vec::<(u16, Vec<Buffer>)>::new(), 0_u32);
        while seen < 70_000 {
            let chain: Vec<_> = (0..random.usize(..6))
                .map(|_| Buffer::writable(random.u64(..), random.u32(..)))
                .collect();
            let free = 16 - held.iter().map(|(_, chain)| chain.len()).sum::<usize>();
            let pushed = ring.push(chain.clone());
            assert_eq!(pushed.is_some(), (1..=free).contains(&chain.len()));
            assert_eq!(ring.publish(), pushed.is_some());
            if let Some(id) = pushed {
                let slot = ring.layout.available + 4 + 2 * (seen as usize % 16);
                seen += 1;
                assert_eq!(ring.load::<u16>(slot), id);
                assert_eq!(ring.load::<u16>(ring.layout.available + 2), seen as u16);
                held.push((id, chain));
            }
            if random.bool() && !held.is_empty() {
                let (id, chain) = held.swap_remove(random.usize(..held.len()));
                assert_eq!(chain_at(&ring, id), chain);
                complete(&ring, id.into(), seen);
                assert_eq!(ring.pop(), Ok(Some(Used { id, length: seen })));
            }
            assert_eq!(ring.pop(), Ok(None));
        }
    }

    #[test]
    fn a_completion_of_something_not_held_frees_nothing() {
        let mut ring = ring(4);
        let id = ring.push([Buffer::readable(0, 1); 2]).unwrap();
        for wrong in [1, 3, 4, 1 << 16, u32::MAX] {
            complete(&ring, wrong, 0);
            assert_eq!((ring.pop(), ring.free()), (Err(Error::BadCompletion), 2));
        }
        for expected in [Ok(Some(Used { id, length: 0 })), Err(Error::BadCompletion)] {
            complete(&ring, id.into(), 0);
            assert_eq!((ring.pop(), ring.free()), (expected, 4));
        }
    }
}
