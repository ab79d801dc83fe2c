//! A command's bytes, on loan from its worker to the control core.
#![allow(unsafe_code)]

use erdma::Page;
use smallvec::SmallVec;

use crate::Span;

pub(crate) struct Loan {
    /// A command of up to 4 KiB needs no allocation.
    pages: SmallVec<[Page; 2]>,
    offset: u32,
    len: u32,
}

impl Loan {
    /// # Safety
    ///
    /// The pages of `bytes` stay allocated for as long as the loan is used.
    pub(super) unsafe fn new(bytes: Span<'_>) -> Self {
        Self {
            pages: bytes.pages().into(),
            offset: bytes.offset() as u32,
            len: bytes.len() as u32,
        }
    }

    pub(super) fn bytes(&self) -> Span<'_> {
        // SAFETY: the pages are those of a span, and the lender keeps them.
        let whole = unsafe { Span::new(&self.pages) };
        whole.slice(self.offset as usize, self.len as usize)
    }
}
