//! Asks a drive that serves for its SMART log and its sizes now and then, and never waits.
#![allow(unsafe_code)]

use core::time::Duration;

use dma::{PAGE_SIZE, Registers};
use nvmf::Smart;
use nvmf::wire::codes::{ALL_NAMESPACES, admin, identify, log};

use super::ring::{Command, Ring};
use crate::recovery::SIZE_PERIOD;
use crate::{Disk, Monitor};

const SMART_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Question {
    Smart,
    Size(Disk),
}

/// It has the admin ring, which nothing else uses until the drive is reset.
pub(super) struct Inspector {
    ring: Ring,
    open: Option<Question>,
    /// When to ask for the log, and for a size. The first poll sets them.
    due: Option<[Duration; 2]>,
    next_disk: usize,
}

impl Inspector {
    /// The drive runs with `ring`, and has answered all its commands.
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            open: None,
            due: None,
            next_disk: 0,
        }
    }

    pub(super) fn poll(
        &mut self,
        now: Duration,
        machine: &impl Registers,
        disks: &[Disk],
        monitor: &Monitor,
    ) {
        if self.open.is_none() {
            self.open = self.ask(now, machine, disks);
        }
        let Some((question, completion)) = self.open.and_then(|it| Some((it, self.ring.pop()?)))
        else {
            return;
        };
        self.ring.acknowledge(machine);
        self.open = None;
        match question {
            _ if completion.status.code() != 0 => {}
            Question::Smart => monitor.report_smart(answer(&self.ring)),
            Question::Size(disk) => {
                // SAFETY: the admin ring's scratch area is a page, and the drive has finished with it.
                let page = unsafe { self.ring.scratch.cpu.cast::<[u8; PAGE_SIZE]>().read() };
                if let Ok(Some((blocks, shift))) = super::identify::size(&page)
                    && shift == disk.geometry.block_shift
                {
                    monitor.report_size(disk.id, blocks);
                }
            }
        }
    }

    fn ask(&mut self, now: Duration, machine: &impl Registers, disks: &[Disk]) -> Option<Question> {
        let [smart, size] = (self.due).get_or_insert([now + SMART_PERIOD, now + SIZE_PERIOD]);
        let (question, command) = if now >= *smart {
            *smart = now + SMART_PERIOD;
            (Question::Smart, request(&self.ring))
        } else {
            let &disk = disks.get(self.next_disk).filter(|_| now >= *size)?;
            self.next_disk = (self.next_disk + 1) % disks.len();
            *size = now + SIZE_PERIOD / disks.len() as u32;
            let command = Command {
                opcode: admin::IDENTIFY,
                namespace: disk.id,
                dwords: [identify::NAMESPACE.into(), 0, 0],
                ..request(&self.ring)
            };
            (Question::Size(disk), command)
        };
        // SAFETY: the ring is empty, and the command names only the ring's own page.
        unsafe { self.ring.push(command) };
        self.ring.announce(machine);
        Some(question)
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
