//! Lists that link buffers through themselves, so that joining one never needs the heap.

use alloc::boxed::Box;
use core::ptr::NonNull;

use crate::Buffer;
use crate::buffer::Parts;

/// From `Box::leak`. The list that holds it is its only owner.
pub(crate) type Link = Option<NonNull<Parts>>;

/// Last in, first out.
#[derive(Default)]
pub(crate) struct Stack(Link);

// SAFETY: it owns its buffers, which are `Send`.
unsafe impl Send for Stack {}

impl Stack {
    #[inline(always)]
    pub fn push(&mut self, mut parts: Box<Parts>) {
        parts.next = self.0;
        self.0 = Some(Box::leak(parts).into());
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Box<Parts>> {
        // SAFETY: the link was a box, and leaves the list here.
        let parts = unsafe { Box::from_raw(self.0?.as_ptr()) };
        self.0 = parts.next;
        Some(parts)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

/// Buffers, first in, first out. Those that are in it when it is dropped leak their pages.
pub struct BufferQueue {
    front: Stack,
    /// The last buffer, unless there is none.
    back: NonNull<Parts>,
}

// SAFETY: `back` points to one of its own buffers.
unsafe impl Send for BufferQueue {}

impl Default for BufferQueue {
    fn default() -> Self {
        Self {
            front: Stack(None),
            back: NonNull::dangling(),
        }
    }
}

impl BufferQueue {
    /// Whether it holds no buffer.
    pub fn is_empty(&self) -> bool {
        self.front.0.is_none()
    }

    /// Adds `buffer` at the back.
    #[inline(always)]
    pub fn push(&mut self, Buffer(mut parts): Buffer) {
        parts.next = None;
        let added = NonNull::from(Box::leak(parts));
        match self.front.0 {
            None => self.front.0 = Some(added),
            // SAFETY: the queue is not empty, so it owns `back`.
            Some(_) => unsafe { self.back.as_mut() }.next = Some(added),
        }
        self.back = added;
    }

    /// Takes the buffer at the front.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Buffer> {
        self.front.pop().map(Buffer)
    }

    /// Visits each buffer, and keeps their order.
    pub fn for_each(&mut self, mut visit: impl FnMut(&mut Buffer)) {
        let mut unvisited = core::mem::take(self);
        while let Some(mut buffer) = unvisited.pop() {
            visit(&mut buffer);
            self.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::VecDeque;

    use super::*;
    use crate::testing::Heap;
    use crate::{Domain, PoolOptions, Purpose};

    #[test]
    fn buffers_leave_in_the_order_in_which_they_came() {
        let options = PoolOptions {
            unit: 1,
            min: 0,
            max_retired: 0,
        };
        let pool = &mut Domain::new(Heap::default(), 1, options).unwrap().1[0];
        let (mut queue, mut expected) = (BufferQueue::default(), VecDeque::new());
        let mut rng = fastrand::Rng::with_seed(1);
        for tag in 0..2000 {
            if rng.bool() {
                let mut buffer = pool.allocate(0, Purpose::Data).unwrap();
                buffer.set_tag(tag);
                queue.push(buffer);
                expected.push_back(tag);
            } else {
                let buffer = queue.pop();
                assert_eq!(buffer.as_ref().map(Buffer::tag), expected.pop_front());
                buffer.into_iter().for_each(|it| pool.release(it));
            }
            let mut tags = expected.iter();
            queue.for_each(|it| assert_eq!(Some(&it.tag()), tags.next()));
            assert_eq!((tags.next(), queue.is_empty()), (None, expected.is_empty()));
        }
    }
}
