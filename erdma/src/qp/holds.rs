//! What work requests keep alive until they are retired.

use super::cursor::Cursor;
use alloc::{collections::VecDeque, sync::Arc};
use spin::Mutex;

/// A fast region, or a unit of a pool.
pub(super) type Kept = Arc<dyn Send + Sync>;

/// One ring's holds, each with the place of its request, oldest first.
///
/// The QP's object has them too, so those that are never retired last until the adapter has
/// destroyed the QP.
#[derive(Default)]
pub(super) struct Holds(Mutex<VecDeque<(u16, Kept)>>);

impl Holds {
    pub fn keep(&self, index: u16, kept: Kept) {
        self.0.lock().push_back((index, kept));
    }

    /// Lets go of what retired requests held. Returns whether anything is still held.
    pub fn release(&self, cursor: Cursor) -> bool {
        let mut holds = self.0.lock();
        while holds.pop_front_if(|it| !cursor.is_used(it.0)).is_some() {}
        !holds.is_empty()
    }
}
