//! The memory behind one command's data.

use erdma::cm::Endpoint;
use erdma::smoltcp::phy;
use erdma::{Access, FastRegion, Machine, Memory, PAGE_SIZE, Region};

use crate::Result;

pub(crate) struct Buffer {
    pub memory: Memory,
    /// For sending the memory as a capsule.
    pub local: Region,
    /// For opening it to the target, for the length of one command.
    pub window: FastRegion,
}

/// Buffers that no command holds. A queue makes them as it needs them, and keeps them.
#[derive(Default)]
pub(crate) struct Buffers(Vec<Buffer>);

impl Buffers {
    pub fn take<M: Machine, C: phy::Device>(
        &mut self,
        endpoint: &mut Endpoint<M, C>,
        bytes: usize,
    ) -> Result<Buffer> {
        let size = bytes.next_power_of_two().max(PAGE_SIZE);
        if let Some(index) = self.0.iter().rposition(|spare| spare.memory.size() == size) {
            return Ok(self.0.swap_remove(index));
        }
        let (memory, local) = endpoint.create_buffer(size, Access::empty())?;
        let pending = endpoint
            .device
            .create_fast_region(&endpoint.pd, size / PAGE_SIZE);
        let window = endpoint.device.wait(pending)?;
        Ok(Buffer {
            memory,
            local,
            window,
        })
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        self.0.push(buffer);
    }
}
