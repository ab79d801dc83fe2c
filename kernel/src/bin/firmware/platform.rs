//! The machine's memory, console, clock and drives, as the appliance sees them.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use boot::memory::{self, FRAME_SIZE};
use drivers::{Drive, DriveQueue, Monitor};
use kernel::mgmt::{LogLine, Platform};
use kernel::store::Past;

use crate::{aside, record};

/// The frames that queues and buffers leave to the heap. A connection that finds no frames is
/// refused, whereas an exhausted heap would restart the machine.
pub const HEAP_RESERVE: usize = (4 << 20) / FRAME_SIZE;
/// What a file must leave of that, for the rest of the appliance.
const HEAP_FLOOR: usize = HEAP_RESERVE / 2;

#[derive(Clone)]
pub struct BareMetal {
    /// With the description of each drive that was there at the boot.
    monitors: Vec<(String, Arc<Monitor>)>,
    cores: usize,
    pub past: Option<Past>,
}

impl BareMetal {
    pub fn new(drives: &[Drive<impl DriveQueue>], cores: usize) -> Self {
        let monitors =
            (drives.iter()).filter_map(|it| Some((it.description.clone(), it.monitor()?)));
        Self {
            monitors: monitors.collect(),
            cores,
            past: None,
        }
    }
}

impl Platform for BareMetal {
    fn free_memory(&self) -> u64 {
        (memory::free_frames() * FRAME_SIZE) as u64
    }

    fn set_aside(&self, bytes: usize) -> bool {
        let needed = HEAP_FLOOR + bytes.div_ceil(FRAME_SIZE);
        // First, so that no other core takes the frames once they have been counted.
        memory::set_heap_reserve(needed.max(HEAP_RESERVE));
        let fits = memory::free_frames() >= needed;
        if !fits {
            memory::set_heap_reserve(HEAP_RESERVE);
        }
        fits
    }

    fn log_line(&self, from: u64) -> Option<LogLine> {
        crate::recent::line(from)
    }

    fn log_length(&self) -> u64 {
        crate::recent::length()
    }

    fn run_aside(&self, work: aside::Work) {
        match self.cores {
            1 => work(),
            _ => aside::submit(work),
        }
    }

    fn has_random_source(&self) -> bool {
        boot::random::fill_secret(&mut [0; 16]).is_ok()
    }

    fn version(&self) -> &str {
        record::version()
    }

    fn boot_time(&self) -> Option<Duration> {
        record::boot_time()
    }

    fn set_boot_time(&self, time: Duration) {
        record::set_boot_time(time);
    }

    fn past(&self) -> Option<&Past> {
        self.past.as_ref()
    }

    fn monitor(&self, description: &str) -> Option<&Monitor> {
        let found = self.monitors.iter().find(|(of, _)| of == description);
        found.map(|(_, monitor)| &**monitor)
    }
}
