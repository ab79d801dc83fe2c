//! The receive ring.

use super::cursor::Cursor;
use super::holds::Holds;
use crate::abi::doorbell::RqDoorbell;
use crate::abi::work::Rqe;
use crate::memory::records::Records;
use crate::memory::ring::Ring;
use crate::{Error, Result, Sge};
use alloc::sync::Arc;

pub(super) struct ReceiveQueue {
    pub ring: Ring,
    pub cursor: Cursor,
    tokens: Records<u32>,
    /// Retiring leaves these alone, so that it costs other receives nothing.
    pub holds: Arc<Holds>,
}

impl ReceiveQueue {
    pub fn new(ring: Ring) -> Result<Self> {
        Ok(Self {
            tokens: Records::new(ring.depth())?,
            ring,
            cursor: Cursor::default(),
            holds: Arc::default(),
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
        self.tokens[index] = token;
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
        Some(self.tokens[index.into()])
    }
}
