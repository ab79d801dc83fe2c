//! The port's PHY (IEEE 802.3, clause 22), which the card's own firmware may use too.

use dma::Registers;

use super::models::Family;
use super::registers::*;
use super::{Error, Port};

const CONTROL: u32 = 0;
const CONTROL_RESTART: u16 = 1 << 9;
const CONTROL_POWER_DOWN: u16 = 1 << 11;
const CONTROL_NEGOTIATE: u16 = 1 << 12;
const PHY_STATUS: u32 = 1;
const PHY_STATUS_NEGOTIATED: u16 = 1 << 5;

const CLAIM: &str = "hand over its PHY";

impl<M: Registers> Port<M> {
    /// Has the link negotiated, unless it has been: a management controller may be using it.
    pub(super) fn negotiate(&self) -> Result<(), Error> {
        self.with_phy(|| {
            let control = self.mdio(MDIC_READ, CONTROL, 0)?;
            let wanted = control & !CONTROL_POWER_DOWN | CONTROL_NEGOTIATE;
            let status = self.mdio(MDIC_READ, PHY_STATUS, 0)?;
            if control != wanted || status & PHY_STATUS_NEGOTIATED == 0 {
                self.mdio(MDIC_WRITE, CONTROL, wanted | CONTROL_RESTART)?;
            }
            Ok(())
        })
    }

    fn mdio(&self, operation: u32, register: u32, value: u16) -> Result<u16, Error> {
        const STEP: &str = "reach its PHY";
        let command = operation | MDIC_FIRST_PHY | register << 16;
        self.write(MDIC, command | u32::from(value));
        self.wait(STEP, || self.read(MDIC) & MDIC_READY != 0)?;
        let answer = self.read(MDIC);
        (answer & MDIC_ERROR == 0)
            .then_some(answer as u16)
            .ok_or(Error::TimedOut(STEP))
    }

    /// Keeps the card's firmware from the PHY meanwhile (82576, section 4.6; 82574, section 4.5.2).
    fn with_phy(&self, work: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        use e1000e::{EXTCNF_CTRL, EXTCNF_CTRL_MDIO_SW};
        use igb::{SW_FW_SYNC, SW_PHY};

        if self.family() == Family::E1000e {
            let claimed = self.claim(EXTCNF_CTRL, EXTCNF_CTRL_MDIO_SW);
            let result = claimed.and_then(|()| work());
            self.change(EXTCNF_CTRL, EXTCNF_CTRL_MDIO_SW, 0);
            return result;
        }
        let ours = SW_PHY[(self.read(STATUS) >> STATUS_LAN_ID_SHIFT) as usize % SW_PHY.len()];
        // Nobody else drives this port, so a claim of software's is left from an earlier boot.
        let take = || {
            let is_free = self.read(SW_FW_SYNC) & ours << 16 == 0;
            self.change(SW_FW_SYNC, 0, if is_free { ours } else { 0 });
            is_free
        };
        self.wait(CLAIM, || self.with_semaphore(take) == Ok(true))?;
        let result = work();
        self.with_semaphore(|| self.change(SW_FW_SYNC, ours, 0))?;
        result
    }

    /// Holds the semaphore that guards SW_FW_SYNC. A read that finds SMBI clear sets it.
    fn with_semaphore<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        use igb::{SWSM, SWSM_SMBI, SWSM_SWESMBI};

        // One core starts all ports, so software that holds it for so long is that of an earlier boot.
        _ = self.wait(CLAIM, || self.read(SWSM) & SWSM_SMBI == 0);
        let result = self.claim(SWSM, SWSM_SWESMBI).map(|()| work());
        self.change(SWSM, SWSM_SMBI | SWSM_SWESMBI, 0);
        result
    }

    /// Sets a bit that stays clear while the card's firmware has what it stands for.
    fn claim(&self, register: Register, bit: u32) -> Result<(), Error> {
        self.wait(CLAIM, || {
            self.change(register, 0, bit);
            self.read(register) & bit != 0
        })
    }
}
