//! The handle through which the management service saves a configuration.

use alloc::rc::Rc;
use alloc::string::String;
use core::cell::RefCell;
use core::time::Duration;

use super::Unsaved;
use super::writer::{Kind, Writer, Written};
use drivers::DriveQueue;

pub(crate) struct Medium<Q> {
    pub serial: String,
    pub description: String,
    pub(super) writer: Rc<RefCell<Writer<Q>>>,
    pub(super) ancestor: [u8; 32],
    /// The store's place on the disk.
    pub(super) start: u64,
}

impl<Q: DriveQueue> Medium<Q> {
    /// `text` has at most [`MAX_TEXT`](super::MAX_TEXT) bytes.
    pub fn begin_saving(&mut self, text: String, now: Duration) {
        assert!(text.len() <= super::MAX_TEXT, "a record leaves the mark");
        let record = (self.ancestor, text.into_bytes());
        (self.writer.borrow_mut()).begin(Kind::Configuration, record, None, now);
    }

    /// Takes the save's next step, and gives its outcome at the end.
    pub fn poll(&mut self, now: Duration) -> Option<Result<(), Unsaved>> {
        let written = self.writer.borrow_mut().poll(Kind::Configuration, now)?;
        Some(
            (written == Written::Fully)
                .then_some(())
                .ok_or(Unsaved::DriveFailed),
        )
    }
}
