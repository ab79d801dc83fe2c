//! The memory behind one command's data.

use erdma::cm::Endpoint;
use erdma::smoltcp::phy;
use erdma::{Access, FastRegion, Machine, Memory, PAGE_SIZE, Region};

use crate::Result;

pub(crate) struct Buffer {
    pub memory: Memory,
    /// For sending the memory as a capsule, and for the target too if `is_open`.
    pub region: Region,
    is_open: bool,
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
        is_open: bool,
    ) -> Result<Buffer> {
        let size = bytes.next_power_of_two().max(PAGE_SIZE);
        let fits = |spare: &Buffer| spare.memory.size() == size && spare.is_open == is_open;
        if let Some(index) = self.0.iter().rposition(fits) {
            return Ok(self.0.swap_remove(index));
        }
        let access = match is_open {
            true => Access::REMOTE_READ | Access::REMOTE_WRITE | Access::LOCAL_WRITE,
            false => Access::empty(),
        };
        let (memory, region) = endpoint.create_buffer(size, access)?;
        let pending = endpoint
            .device
            .create_fast_region(&endpoint.pd, size / PAGE_SIZE);
        let window = endpoint.device.wait(pending)?;
        Ok(Buffer {
            memory,
            region,
            is_open,
            window,
        })
    }

    pub fn give_back(&mut self, buffer: Option<Buffer>) {
        self.0.extend(buffer);
    }
}
