//! One port of a card: reaching its registers, and stopping and resetting it.

use core::time::Duration;

use dma::Registers;

use super::Error;
use super::models::{Family, Model};
use super::registers::*;

/// For any one step. Each should take a few milliseconds at most.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long the card is left alone before a reset, for its last frames, and after it.
const RESET_PAUSE: Duration = Duration::from_millis(10);
/// A card without a flash chip never says that it has read one.
const NVM_TIME: Duration = Duration::from_millis(20);

/// A port that has been reset, and so reaches no memory until it is started.
pub struct Port<M> {
    pub(super) machine: M,
    pub(super) model: &'static Model,
    pub(super) mac: [u8; 6],
}

impl<M: Registers> Port<M> {
    /// Takes the port over, in whatever state the boot firmware left it, and has its link
    /// negotiated (82576, sections 4.5.3 to 4.5.7; 82574, sections 4.6.1 to 4.6.3).
    #[cold]
    #[inline(never)]
    pub fn reset(machine: M, model: &'static Model) -> Result<Self, Error> {
        let mut port = Self {
            machine,
            model,
            mac: [0; 6],
        };
        // The reset is the cure for a port that will not stop.
        _ = port.stop();
        _ = port.wait_for(RESET_PAUSE, &|| false);
        port.change(CTRL, 0, CTRL_RST);
        _ = port.wait_for(RESET_PAUSE, &|| false);
        port.wait("finish its reset", || port.read(CTRL) & CTRL_RST == 0)?;
        _ = port.wait_for(NVM_TIME, &|| port.read(EEC) & EEC_AUTO_RD != 0);
        port.write(IMC, u32::MAX);

        // The reset has loaded the first receive address from the card's own memory.
        let (low, high) = (port.read(RAL), port.read(RAH));
        let ([a, b, c, d], [e, f, ..]) = (low.to_le_bytes(), high.to_le_bytes());
        port.mac = [a, b, c, d, e, f];
        if high & RAH_AV == 0 || port.mac == [0; 6] || a & 1 != 0 {
            return Err(Error::NoMac);
        }

        let unwanted = CTRL_FORCE_SPEED_AND_DUPLEX | CTRL_FLOW_CONTROL | CTRL_VME;
        port.change(CTRL, CTRL_MASTER_DISABLE | unwanted, CTRL_SLU);
        port.change(CTRL_EXT, 0, CTRL_EXT_DRV_LOAD);
        if port.family() == Family::E1000e {
            (e1000e::ERRATA.iter()).for_each(|&(register, bits)| port.change(register, 0, bits));
        }
        // A PHY negotiates by itself after a power-on, so the link may well come up regardless.
        if let Err(error) = port.negotiate() {
            log::warn!("an Intel {}'s link may stay down: {error}", model.name);
        }
        Ok(port)
    }

    /// Another handle, for a ring. Nobody else gets one, or a running port could be started again.
    pub(super) fn share(&self) -> Self {
        Self {
            machine: self.machine.clone(),
            ..*self
        }
    }

    /// Once this has succeeded, the port touches no memory until it has been reset.
    #[cold]
    pub(super) fn stop(&self) -> Result<(), Error> {
        self.write(IMC, u32::MAX);
        self.write(RCTL, 0);
        self.change(TCTL, TCTL_EN, 0);
        self.change(CTRL, 0, CTRL_MASTER_DISABLE);
        self.wait("stop", || self.read(STATUS) & STATUS_MASTER_ENABLE == 0)
    }

    pub(super) fn family(&self) -> Family {
        self.model.family
    }

    pub(super) fn read(&self, register: Register) -> u32 {
        self.machine.read32(register.0)
    }

    #[inline(never)]
    #[expect(unsafe_code, reason = "writes a register")]
    pub(super) fn write(&self, register: Register, value: u32) {
        // SAFETY: a `Register` names no memory.
        unsafe { self.machine.write32(register.0, value) }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn change(&self, register: Register, cleared: u32, set: u32) {
        self.write(register, self.read(register) & !cleared | set);
    }

    /// `step` names what the card then has failed to do.
    pub(super) fn wait(&self, step: &'static str, is_done: impl Fn() -> bool) -> Result<(), Error> {
        (self.wait_for(PATIENCE, &is_done)).ok_or(Error::TimedOut(step))
    }

    #[inline(never)]
    fn wait_for(&self, time: Duration, is_done: &dyn Fn() -> bool) -> Option<()> {
        let deadline = self.machine.now() + time;
        loop {
            // The clock comes first, so that a core that was held up looks once more.
            let is_late = self.machine.now() >= deadline;
            match is_done() {
                true => return Some(()),
                false if is_late => return None,
                false => core::hint::spin_loop(),
            }
        }
    }
}
