//! The indexes of a work ring.

/// Free-running 16-bit indexes, in the order `retired <= rung <= posted`.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub retired: u16,
    /// How far the adapter has been told.
    pub rung: u16,
    pub posted: u16,
}

impl Cursor {
    /// The entries that are posted and not retired.
    #[inline]
    pub fn used(self) -> usize {
        self.posted.wrapping_sub(self.retired).into()
    }

    #[inline]
    pub fn has_unrung(self) -> bool {
        self.posted != self.rung
    }

    /// Whether the adapter has work that it may yet complete.
    #[inline]
    pub fn has_rung(self) -> bool {
        self.rung != self.retired
    }

    /// Whether the adapter may complete the entry at `index`.
    #[inline]
    pub fn is_rung(self, index: u16) -> bool {
        index.wrapping_sub(self.retired) < self.rung.wrapping_sub(self.retired)
    }

    /// Whether the entry at `index` is posted and not retired.
    pub fn is_used(self, index: u16) -> bool {
        usize::from(index.wrapping_sub(self.retired)) < self.used()
    }
}
