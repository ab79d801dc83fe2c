//! A ring that a device has been given.

use super::interface::{Doorbell, Interface};
use super::ring::{Layout, Ring};
use super::{Buffer, Error, Used};
use crate::memory::Frames;

/// A polled split virtqueue. It shares nothing with the device's other queues, so each can
/// move to a core of its own.
///
/// Dropping it resets the whole device, as nothing else makes a device let go of a ring.
///
/// ```no_run
/// use boot::{memory::Frames, virtio::Buffer};
///
/// # fn run(mut queue: boot::virtio::Queue) -> Result<(), boot::virtio::Error> {
/// let page = Frames::zeroed(1).unwrap();
/// // SAFETY: the page is left alone until the request has been popped.
/// let id = unsafe { queue.push([Buffer::writable(page.address(), 4096)]) };
/// queue.notify();
/// while !queue.has_used() {}
/// assert_eq!(queue.pop()?.map(|used| used.id), id);
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Queue {
    ring: Ring,
    index: u16,
    doorbell: Doorbell,
    interface: Interface,
    memory: Frames,
}

impl Queue {
    pub(super) fn new(interface: Interface, index: u16, limit: u16) -> Result<Self, Error> {
        let selected = interface.select_queue(index, limit);
        let (size, doorbell) = selected.ok_or(Error::NoQueue(index))?;
        let layout = Layout::new(size);
        let memory = Frames::zeroed(layout.frames).ok_or(Error::OutOfMemory)?;
        // SAFETY: the frames fit the layout, and are freed only after a reset.
        let ring = unsafe {
            let ring = Ring::new(memory.start(), layout);
            interface.enable_queue(memory.address(), layout);
            ring
        };
        Ok(Self {
            ring,
            index,
            doorbell,
            interface,
            memory,
        })
    }

    /// If this succeeds, the device has let go of every buffer.
    pub(super) fn reset_device(&self) -> Result<(), Error> {
        self.interface.reset()
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.address()
    }

    /// Forgets every request, ahead of a [`restart`](super::Transport::restart).
    ///
    /// # Safety
    ///
    /// The device has been reset, or cannot reach memory until it has.
    pub unsafe fn clear(&mut self) {
        self.ring.clear();
    }

    /// The number of descriptors. Each [`Buffer`] of a request takes one.
    pub fn size(&self) -> u16 {
        self.ring.size()
    }

    /// The number of descriptors that no request holds.
    pub fn free_descriptors(&self) -> u16 {
        self.ring.free()
    }

    /// Adds a request, which the device sees at the next [`notify`](Self::notify).
    ///
    /// It returns an id below [`size`](Self::size) that no other open request has. If the chain
    /// is empty, or longer than the free descriptors, it returns `None` and adds nothing.
    ///
    /// # Safety
    ///
    /// The device may use the buffers until [`pop`](Self::pop) returns the id, or until a
    /// [`reset`](super::Transport::reset) succeeds.
    pub unsafe fn push(&mut self, chain: impl IntoIterator<Item = Buffer>) -> Option<u16> {
        self.ring.push(chain)
    }

    /// Hands over all new requests, with at most one register write.
    #[inline]
    pub fn notify(&mut self) {
        if self.ring.publish() {
            self.doorbell.ring(self.index);
        }
    }

    /// Whether [`pop`](Self::pop) has something to return. It reads one word of RAM.
    #[inline]
    pub fn has_used(&self) -> bool {
        self.ring.has_used()
    }

    /// Takes the next finished request. After an error the queue is as it was, less the bad entry.
    pub fn pop(&mut self) -> Result<Option<Used>, Error> {
        self.ring.pop()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.reset_device().is_err() {
            self.memory.abandon();
        }
    }
}
