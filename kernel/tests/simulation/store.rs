//! The drive on which the appliance saves reservations, and its faults.

use std::time::Duration;

use drivers::{Drive, DriveError};
use erdma_model::{Fabric, Function};
use kernel::store::{self, Boot};

use crate::harness::{SimulatedDrive, mac};
use crate::queue::Queue;
use crate::scene::Scene;

const MEMORY: usize = 2 << 20;

pub struct Store {
    drive: SimulatedDrive,
    /// Apart from the appliance's, since a buffer that the drive holds at a power cut is never freed.
    memory: Function,
    /// Until then it holds or fails every request.
    pub ails_until: Option<Duration>,
    is_failing: bool,
    /// The power fails once a save has been under way for this many turns.
    pub cut_in: Option<u8>,
}

impl Store {
    pub fn new(fabric: &Fabric) -> Self {
        Self {
            drive: SimulatedDrive::store(),
            memory: fabric.add_function(mac(11), MEMORY),
            ails_until: None,
            is_failing: false,
            cut_in: None,
        }
    }

    /// Reads what has been saved, as a boot does.
    pub fn open(&self, boot: &mut Boot<'_>) -> store::Store<Queue> {
        let drive = self.drive.attach(1);
        boot.default_to_state_drive(self.drive.serial);
        let drive = Drive {
            serial: drive.serial,
            description: drive.description,
            disks: drive.disks,
            queues: drive.queues.into_iter().map(Queue::Store).collect(),
        };
        boot.open_store(&self.memory, &mut [drive])
    }

    pub fn afflict(&mut self, fails: bool, until: Duration) {
        self.heal();
        (self.ails_until, self.is_failing) = (Some(until), fails);
        match fails {
            true => self.drive.fail(Some(DriveError::Failed)),
            false => self.drive.stall(),
        }
    }

    fn heal(&mut self) {
        (self.ails_until, self.is_failing) = (None, false);
        self.drive.fail(None);
        self.drive.resume();
    }

    /// Comes before the cores' turns. Returns whether the power is to fail now.
    pub fn turn(&mut self, scene: &mut Scene) -> bool {
        if self.ails_until.is_some_and(|until| scene.now >= until) {
            self.heal();
        }
        if self.drive.outstanding() == 0 {
            return false;
        }
        if self.is_failing {
            scene.store_failed_at = Some(scene.now);
        }
        scene.active |= self.ails_until.is_none() || self.is_failing;
        let is_due = self.cut_in == Some(0);
        self.cut_in = self.cut_in.and_then(|turns| turns.checked_sub(1));
        is_due
    }

    pub fn cut_power(&mut self, rng: &mut fastrand::Rng) {
        self.heal();
        self.drive.cut_power(|| rng.bool());
    }
}
