//! Asks a drive that serves for its SMART log now and then, and never waits for the answer.
#![allow(unsafe_code)]

use core::time::Duration;

use dma::Registers;
use nvmf::Smart;
use nvmf::wire::codes::{ALL_NAMESPACES, admin, log};

use super::ring::{Command, Ring};

const PERIOD: Duration = Duration::from_secs(10);

/// It has the admin ring, which nothing else uses until the drive is reset.
pub(super) struct SmartReader {
    ring: Ring,
    is_waiting: bool,
    /// The first poll sets it. Until then the figures from the bring-up, or before the reset, stand.
    due: Option<Duration>,
}

impl SmartReader {
    /// The drive runs with `ring`, and has answered all its commands.
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            is_waiting: false,
            due: None,
        }
    }

    /// Gives the figures, if new ones have come.
    pub(super) fn poll(&mut self, now: Duration, machine: &impl Registers) -> Option<Smart> {
        if !self.is_waiting && now >= *self.due.get_or_insert(now + PERIOD) {
            let request = request(&self.ring);
            // SAFETY: the ring is empty, and the command names only the ring's own page.
            unsafe { self.ring.push(request) };
            self.ring.announce(machine);
            (self.is_waiting, self.due) = (true, Some(now + PERIOD));
        }
        if !self.is_waiting {
            return None;
        }
        let completion = self.ring.pop()?;
        self.ring.acknowledge(machine);
        self.is_waiting = false;
        (completion.status.code() == 0).then(|| answer(&self.ring))
    }
}

/// Get Log Page, into the scratch page of the admin ring.
pub(super) fn request(ring: &Ring) -> Command {
    const LAST_DWORD: u32 = Smart::SIZE as u32 / 4 - 1;
    Command {
        opcode: admin::GET_LOG_PAGE,
        id: ring.position(),
        namespace: ALL_NAMESPACES,
        data: [ring.scratch.bus, 0],
        dwords: [LAST_DWORD << 16 | u32::from(log::SMART), 0, 0],
    }
}

/// What the drive has answered to a [`request`].
pub(super) fn answer(ring: &Ring) -> Smart {
    // SAFETY: the admin ring's scratch area is a page, and any bytes are valid.
    Smart::parse(&unsafe { ring.scratch.cpu.cast().read_volatile() })
}
