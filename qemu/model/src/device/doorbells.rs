//! Turns a write to BAR 0 into the doorbell that it rings.

use erdma::abi::doorbell::{AEQ, COMMAND_CQ, COMMAND_SQ, EQ, EQ_STRIDE, SQ_SPACE};

use super::doorbell_pages::Queue;
use super::events::{EQ_COUNT, EqName};
use super::{Device, Effect};
use crate::violation::{Checked, breach, require};

const EQ_END: usize = EQ + EQ_COUNT as usize * EQ_STRIDE;
const DOORBELL_SIZE: usize = 8;

pub(super) fn is_doorbell(offset: usize) -> bool {
    (AEQ..AEQ + DOORBELL_SIZE).contains(&offset) || offset >= EQ
}

impl Device {
    pub(super) fn ring(&mut self, offset: usize, bytes: &[u8]) -> Checked<Effect> {
        self.counters.doorbells += 1;
        let whole = bytes
            .try_into()
            .ok()
            .filter(|_| offset.is_multiple_of(DOORBELL_SIZE));
        let value = whole.map(u64::from_le_bytes).ok_or_else(|| {
            breach!(
                Doorbell,
                "{} bytes at {offset:#x} are not one 64-bit write",
                bytes.len()
            )
        })?;
        if self.crashed {
            return Ok(Effect::None);
        }
        if self.admin.is_none() {
            // An interrupt handler may still be running when its driver resets the function.
            let from_handler = offset < SQ_SPACE.start && offset != COMMAND_SQ;
            let excused = from_handler && self.registers.was_running;
            require!(
                excused,
                Doorbell,
                "doorbell {offset:#x} was rung before start-up"
            );
            return Ok(Effect::None);
        }
        match offset {
            COMMAND_SQ => self.ring_command_sq(value.into())?,
            COMMAND_CQ => self.ring_command_cq(value.into())?,
            AEQ => self.ring_eq(EqName::Async, value.into())?,
            EQ..EQ_END => {
                let eqn = (offset - EQ) / EQ_STRIDE;
                self.ring_eq(EqName::Numbered(eqn as u32), value.into())?;
            }
            _ => match self.doorbell_pages.decode(offset) {
                Some((Queue::Send, owner)) => return self.ring_sq(value.into(), owner),
                Some((Queue::Receive, owner)) => return self.ring_rq(value.into(), owner),
                Some((Queue::Completion, owner)) => self.ring_cq(value.into(), owner)?,
                None => return Err(breach!(Doorbell, "there is no doorbell at {offset:#x}")),
            },
        }
        Ok(Effect::None)
    }
}
