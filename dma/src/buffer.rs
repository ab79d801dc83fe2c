//! The owned buffer, and the store of empty ones that spares the heap.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::queue::{Link, Stack};
use crate::{PAGE_SIZE, Page, Span};

/// Bytes in scattered pages, which stay as they are unless the buffer's holder changes them.
///
/// Give it back with [`Pool::release`](crate::Pool::release). If it is dropped, its pages leak.
#[must_use = "its pages leak unless it is released"]
pub struct Buffer(pub(crate) Box<Parts>);

pub(crate) struct Parts {
    /// Exactly the pages that the bytes touch.
    pub pages: Vec<Page>,
    pub offset: u32,
    pub len: u32,
    pub origin: Origin,
    /// The id of the [`Spares`] that made it, and so of its pool.
    home: usize,
    /// The list has room for two to this power of pages.
    class: u8,
    tag: u64,
    /// Means something only while a list holds it.
    pub next: Link,
}

/// What keeps a buffer's pages alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The buffer owns them.
    Pool,
    /// They are a table's, and their core has counted the buffer in this phase.
    Pinned(bool),
    /// They are a table's, and the domain lists each one as in use.
    Listed,
    /// They are a slot's, which is lent while this flag is set.
    Lent(NonNull<AtomicBool>),
}

// SAFETY: of its pointers, only the one to an atomic flag is followed without its target's owner.
unsafe impl Send for Parts {}

impl Buffer {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    /// Whether there are no bytes, as after a table has taken the pages over.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The bytes, to read them or to name them to a device.
    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: every origin keeps the pages alive, and unchanged by others, until the release.
        unsafe { Span::within(&self.0.pages, self.0.offset as usize, self.len()) }
    }

    /// Whether the holder, or a device on its behalf, may change the bytes.
    #[inline]
    pub fn is_writable(&self) -> bool {
        matches!(self.0.origin, Origin::Pool)
    }

    /// Copies `bytes` to `start`.
    ///
    /// # Panics
    ///
    /// Unless the buffer is writable and they fit.
    pub fn write(&mut self, start: usize, bytes: &[u8]) {
        assert!(self.is_writable(), "only a pool's buffer is written");
        // SAFETY: the buffer owns the pages.
        unsafe { self.span().write(start, bytes) }
    }

    /// Sets the bytes from `start` on to zero. Panics like [`write`](Self::write).
    pub fn zero_from(&mut self, start: usize) {
        assert!(self.is_writable(), "only a pool's buffer is written");
        // SAFETY: the buffer owns the pages.
        unsafe { self.span().slice(start, self.len() - start).zero() }
    }

    /// The number that was last attached to it.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.0.tag
    }

    /// Attaches a number of the holder's, which travels with the buffer.
    #[inline]
    pub fn set_tag(&mut self, tag: u64) {
        self.0.tag = tag;
    }
}

/// Buffers without pages, by the size of their lists.
pub(crate) struct Spares {
    id: usize,
    by_class: [Stack; 32],
}

impl Spares {
    pub fn new() -> Self {
        static LAST_ID: AtomicUsize = AtomicUsize::new(0);
        Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed),
            by_class: Default::default(),
        }
    }

    #[inline]
    pub fn id(&self) -> usize {
        self.id
    }

    /// Makes the buffer of `len` bytes that start `offset` bytes into the first of `count` pages.
    ///
    /// # Safety
    ///
    /// `page` gives exactly those that the bytes touch, and `origin` says what keeps them alive.
    #[inline(always)]
    pub unsafe fn make(
        &mut self,
        origin: Origin,
        (offset, len): (usize, u32),
        count: usize,
        page: impl Fn(usize) -> Page,
    ) -> Buffer {
        // The commonest size gets a copy of the code that has no loop.
        let mut parts = match count {
            1 => self.filled(1, page),
            _ => self.filled(count, page),
        };
        (parts.offset, parts.len) = ((offset % PAGE_SIZE) as u32, len);
        parts.origin = origin;
        Buffer(parts)
    }

    #[inline(always)]
    fn filled(&mut self, count: usize, page: impl Fn(usize) -> Page) -> Box<Parts> {
        let class = (count.max(2) - 1).ilog2() as usize % 31 + 1;
        let spare = self.by_class[class].pop();
        let mut parts = spare.unwrap_or_else(|| self.new_parts(class));
        let list = parts.pages.as_mut_ptr();
        // SAFETY: a buffer's length is a `u32`, so its class gives the list room for all its pages.
        unsafe {
            for nth in 0..count {
                list.add(nth).write(page(nth));
            }
            parts.pages.set_len(count);
        }
        parts
    }

    #[cold]
    fn new_parts(&self, class: usize) -> Box<Parts> {
        Box::new(Parts {
            pages: Vec::with_capacity(1 << class),
            offset: 0,
            len: 0,
            origin: Origin::Pool,
            home: self.id,
            class: class as u8,
            tag: 0,
            next: None,
        })
    }

    /// Panics if `buffer` is another pool's, whose counts this one would upset.
    #[inline(always)]
    pub fn check(&self, buffer: &Buffer) {
        assert!(buffer.0.home == self.id, "a buffer stays with its pool");
    }

    #[inline(always)]
    pub fn keep(&mut self, Buffer(parts): Buffer) {
        self.by_class[usize::from(parts.class % 32)].push(parts);
    }

    /// Gives the heap that a burst took back.
    pub fn trim(&mut self) {
        const KEPT: usize = 128;
        for (class, spares) in self.by_class.iter_mut().enumerate() {
            let mut all = core::mem::take(spares);
            let kept = core::iter::from_fn(|| all.pop()).take(KEPT >> (class / 4));
            kept.for_each(|it| spares.push(it));
        }
    }
}
