//! A transport for unit tests, in which the test plays the host.

use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ops::Range;

use dma::{Buffer, Slots};
use erdma::Machine;
use nvmf::wire::{Data, Keyed, Response};

use super::Connection;

#[derive(Default)]
pub(crate) struct Scripted<M> {
    /// By slot, the buffers that wait for the host's data.
    pub fetches: Vec<(u16, Buffer)>,
    pub replies: Vec<(Response, Option<Buffer>)>,
    /// Set to have it take no fetch and no reply.
    pub is_full: bool,
    machine: PhantomData<M>,
}

impl<M: Machine> Connection<M> for Scripted<M> {
    fn fetch(&mut self, slot: u16, _: Keyed, sink: Buffer) -> Result<(), Buffer> {
        if self.is_full {
            return Err(sink);
        }
        self.fetches.push((slot, sink));
        Ok(())
    }

    fn cancel_fetch(&mut self, slot: u16) -> Option<Buffer> {
        let index = self.fetches.iter().position(|it| it.0 == slot)?;
        Some(self.fetches.remove(index).1)
    }

    fn admit_reply(&mut self, _: usize) -> bool {
        !self.is_full
    }

    fn reply(
        &mut self,
        _: &Slots<M>,
        _: u16,
        _: Data,
        payload: Option<Buffer>,
        response: impl FnOnce() -> Response,
    ) {
        self.replies.push((response(), payload));
    }

    fn forget(&mut self, _: &Slots<M>, _: u16) {}

    fn transfers(&self) -> Range<u64> {
        0..self.fetches.len() as u64
    }

    fn for_each_payload(&mut self, visit: impl FnMut(&mut Buffer)) {
        self.replies
            .iter_mut()
            .flat_map(|it| &mut it.1)
            .for_each(visit);
    }
}
