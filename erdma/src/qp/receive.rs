//! The receive ring.

use super::cursor::Cursor;
use crate::abi::doorbell::RqDoorbell;
use crate::abi::work::Rqe;
use crate::memory::ring::Ring;
use crate::memory::try_defaults;
use crate::{Error, Result, Sge};
use alloc::boxed::Box;

pub(super) struct ReceiveQueue {
    pub ring: Ring,
    pub cursor: Cursor,
    tokens: Box<[u32]>,
}

impl ReceiveQueue {
    pub fn new(ring: Ring) -> Result<Self> {
        Ok(Self {
            tokens: try_defaults(ring.depth())?,
            ring,
            cursor: Cursor::default(),
        })
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.ring.depth() - self.cursor.used()
    }

    #[inline(always)]
    pub fn push(&mut self, qp_number: u32, buffer: Sge<'_>, token: u32) -> Result<()> {
        if self.cursor.used() >= self.ring.depth() {
            core::hint::cold_path();
            return Err(Error::QueueFull);
        }
        let index = u32::from(self.cursor.posted);
        let posted = self.cursor.posted.wrapping_add(1);
        let rqe = Rqe {
            header: RqDoorbell::new().with_qpn(qp_number).with_producer(posted),
            reserved: 0,
            buffer: buffer.raw,
        };
        self.ring.store(index, zerocopy::transmute!(rqe));
        self.tokens[self.ring.slot(index)] = token;
        self.cursor.posted = posted;
        Ok(())
    }

    /// Retires the oldest receive, if that is the one at `index`. Gives its token.
    #[inline]
    pub fn retire(&mut self, index: u16) -> Option<u32> {
        if index != self.cursor.retired || !self.cursor.has_rung() {
            return None;
        }
        self.cursor.retired = index.wrapping_add(1);
        self.tokens.get(self.ring.slot(index.into())).copied()
    }
}
