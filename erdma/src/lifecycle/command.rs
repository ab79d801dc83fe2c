//! A command, encoded and ready for a slot of the command ring.

use crate::abi::command::{CommandHeader, CommonOpcode, Module, RdmaOpcode};
use crate::abi::limits::WQEBBS_PER_COMMAND;
use crate::memory::ring::Block;
use zerocopy::{Immutable, IntoBytes};

/// R0 and R1.
pub(crate) type Answer = [u64; 2];

#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub name: &'static str,
    header: CommandHeader,
    blocks: [Block; WQEBBS_PER_COMMAND],
}

impl Command {
    pub fn common(opcode: CommonOpcode, body: impl IntoBytes + Immutable) -> Self {
        Self::new(opcode.name(), Module::Common, opcode as u8, body.as_bytes())
    }

    pub fn rdma(opcode: RdmaOpcode, body: impl IntoBytes + Immutable) -> Self {
        Self::new(opcode.name(), Module::Rdma, opcode as u8, body.as_bytes())
    }

    fn new(name: &'static str, module: Module, opcode: u8, body: &[u8]) -> Self {
        let mut blocks = [Block::default(); WQEBBS_PER_COMMAND];
        blocks.as_mut_bytes()[size_of::<CommandHeader>()..][..body.len()].copy_from_slice(body);
        let header = CommandHeader::new()
            .with_module(module as u8)
            .with_opcode(opcode)
            .with_extra_wqebbs(WQEBBS_PER_COMMAND as u8 - 1);
        Self {
            name,
            header,
            blocks,
        }
    }

    /// The slot's contents, given the producer index after it.
    pub fn encode(&self, producer: u16) -> [Block; WQEBBS_PER_COMMAND] {
        let mut blocks = self.blocks;
        blocks[0][0] = self.header.with_producer(producer).into_bits();
        blocks
    }
}
