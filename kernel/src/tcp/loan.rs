//! A command's bytes, on loan from its worker to the control core.
#![allow(unsafe_code)]

use alloc::sync::Arc;

use erdma::{Memory, Page};
use smallvec::SmallVec;

use crate::Span;

enum Pages {
    /// The pool bounds how many are listed. A command of up to 4 KiB needs no allocation.
    Listed(SmallVec<[Page; 2]>),
    /// Nothing bounds the reads of a RAM volume, so those take none.
    Of(Arc<Memory>),
}

pub(crate) struct Loan {
    pages: Pages,
    offset: usize,
    len: usize,
}

impl Loan {
    /// # Safety
    ///
    /// The pages of `bytes` stay allocated until the server has reported the work that the loan
    /// goes with, or has closed the connection.
    pub unsafe fn new(bytes: Span<'_>) -> Self {
        Self {
            pages: Pages::Listed(bytes.pages().into()),
            offset: bytes.offset(),
            len: bytes.len(),
        }
    }

    pub fn of(memory: Arc<Memory>, offset: usize, len: usize) -> Self {
        let pages = Pages::Of(memory);
        Self { pages, offset, len }
    }

    pub(super) fn bytes(&self) -> Span<'_> {
        let whole = match &self.pages {
            // SAFETY: the pages are those of a span, and the lender keeps them.
            Pages::Listed(pages) => unsafe { Span::new(pages) },
            Pages::Of(memory) => Span::of(memory),
        };
        whole.slice(self.offset, self.len)
    }
}
