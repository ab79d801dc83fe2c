//! The features that NVMe 1.4 makes mandatory, but that change nothing here. A host reads back what
//! it has set. The two about interrupts do not apply to Fabrics.

use crate::wire::codes::feature;
use crate::wire::{Command, Status};

/// The burst and the three weights.
const ARBITRATION_FIELDS: u32 = 0xffff_ff07;
/// Power state 0, which is the only one, with each of the workload hints.
const POWER_CHOICES: [u32; 3] = [0, 1 << 5, 2 << 5];
const COMPOSITE_TEMPERATURE: u32 = 0;
const ALL_SENSORS: u32 = 0xf;
/// DULBE asks for errors from deallocated blocks, which no namespace offers.
const DEALLOCATED_BLOCK_ERRORS: u32 = 1 << 16;

#[derive(Debug)]
pub(super) struct Hints {
    /// Section 5.21.1.1.
    arbitration: u32,
    /// Section 5.21.1.2.
    power_management: u32,
    /// Section 5.21.1.4: over and under, in kelvins.
    temperature_thresholds: [u16; 2],
    /// Section 5.21.1.5. The target never retries a command, so one limit serves all namespaces.
    error_recovery_time: u16,
    /// Section 5.21.1.10.
    disables_normal_atomicity: bool,
}

impl Default for Hints {
    fn default() -> Self {
        Self {
            arbitration: 0,
            power_management: 0,
            temperature_thresholds: [u16::MAX, 0],
            error_recovery_time: 0,
            disables_normal_atomicity: false,
        }
    }
}

/// Which threshold THSEL names, if TMPSEL is one of `sensors`.
fn threshold(value: u32, sensors: &[u32]) -> Result<usize, Status> {
    match value >> 20 & 3 {
        kind @ (0 | 1) if sensors.contains(&(value >> 16 & 0xf)) => Ok(kind as usize),
        _ => Err(Status::INVALID_FIELD),
    }
}

impl Hints {
    pub fn get(&self, id: u8, command: &Command) -> Result<u32, Status> {
        Ok(match id {
            feature::ARBITRATION => self.arbitration,
            feature::POWER_MANAGEMENT => self.power_management,
            feature::TEMPERATURE_THRESHOLD => {
                let kind = threshold(command.dword::<11>(), &[COMPOSITE_TEMPERATURE])?;
                u32::from(self.temperature_thresholds[kind]) | (kind as u32) << 20
            }
            feature::ERROR_RECOVERY => self.error_recovery_time.into(),
            feature::WRITE_ATOMICITY => self.disables_normal_atomicity.into(),
            _ => return Err(Status::INVALID_FIELD),
        })
    }

    pub fn set(&mut self, id: u8, value: u32) -> Result<(), Status> {
        match id {
            feature::ARBITRATION => self.arbitration = value & ARBITRATION_FIELDS,
            feature::POWER_MANAGEMENT if POWER_CHOICES.contains(&(value & 0xff)) => {
                self.power_management = value & 0xff;
            }
            feature::TEMPERATURE_THRESHOLD => {
                let kind = threshold(value, &[COMPOSITE_TEMPERATURE, ALL_SENSORS])?;
                self.temperature_thresholds[kind] = value as u16;
            }
            feature::ERROR_RECOVERY if value & DEALLOCATED_BLOCK_ERRORS == 0 => {
                self.error_recovery_time = value as u16;
            }
            feature::WRITE_ATOMICITY => self.disables_normal_atomicity = value & 1 != 0,
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(())
    }
}
