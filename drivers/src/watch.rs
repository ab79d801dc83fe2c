//! One queue's commands from start to end, whichever driver carries them: their age, the flush
//! that stands in for FUA, and their failure when the drive is reset.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::mem::take;
use core::time::Duration;

use super::monitor::{Monitor, Phase, disk_bit};
use super::recovery::{Device, LOOK_PERIOD, Recovery, SUSPECT_AGE};
use super::slots::{Role, Slots};
use super::{Action, DriveError, Request};

/// What a completion leads to.
pub(super) enum Settled {
    /// The drive holds no such command.
    Nothing,
    Finished(u64, Result<(), DriveError>),
    /// The request goes on with a flush of `disk`, as the command `id`.
    Flush {
        id: u16,
        disk: u32,
    },
}

pub(super) struct Watch<D: Device> {
    pub(super) slots: Slots,
    /// Zero while the drive does not serve, so that the I/O path has one thing to check.
    next_look: Duration,
    phase: Phase,
    /// Whether the drive itself honours FUA.
    pub(super) has_fua: bool,
    /// The [`disk_bit`] of each disk that this queue has written without FUA.
    written: u64,
    /// Since the last look: the completions, and the drive's failures among them.
    pub(super) completions: u32,
    failures: u32,
    index: usize,
    pub(super) monitor: Arc<Monitor>,
    /// The first queue has it.
    recovery: Option<Box<Recovery<D>>>,
}

impl<D: Device> Watch<D> {
    /// The watch of queue `index`, with room for `count` commands. The first gets the device.
    pub(super) fn new(monitor: Arc<Monitor>, index: usize, count: u8, device: Option<D>) -> Self {
        Self {
            slots: Slots::new(count),
            next_look: Duration::ZERO,
            phase: Phase::Serving,
            has_fua: false,
            written: 0,
            completions: 0,
            failures: 0,
            index,
            monitor,
            recovery: device.map(|device| Box::new(Recovery::new(device))),
        }
    }

    /// Gives `request` an id, if there is room.
    #[inline(always)]
    pub(super) fn admit(&mut self, request: &Request) -> Option<u16> {
        let id = self.slots.take(request.tag)?;
        match request.action {
            Action::Read | Action::Discard => {}
            Action::Flush => self.slots.assign(id, Role::Flush, request.disk),
            _ if !request.force_unit_access => self.written |= disk_bit(request.disk),
            // As one request, the pair cannot succeed with a reset between its halves.
            _ if !self.has_fua => self.slots.assign(id, Role::BeforeFlush, request.disk),
            _ => {}
        }
        Some(id)
    }

    /// Takes any completion. [`Slots::release_plain`] is quicker for most.
    #[inline(never)]
    pub(super) fn settle(&mut self, id: u16, mut result: Result<(), DriveError>) -> Settled {
        use DriveError::{Failed, Medium, Refused};
        self.failures += u32::from(matches!(result, Err(Failed | Medium | Refused)));
        match self.slots.role(id).filter(|_| result.is_ok()) {
            Some((Role::BeforeFlush, disk)) => {
                let id = self.slots.renew(id);
                return Settled::Flush { id, disk };
            }
            // An error that may pass would be retried, and the loss hidden by the next success.
            Some((Role::Flush, disk)) if self.monitor.take_loss(disk) => {
                result = Err(DriveError::CacheLost);
            }
            _ => {}
        }
        (self.slots.release(id)).map_or(Settled::Nothing, |tag| Settled::Finished(tag, result))
    }

    /// Whether the queue may give the drive commands, and take its completions.
    #[inline]
    pub(super) fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Whether it is time to [`look`](Self::look). If not, the queue is serving.
    #[inline]
    pub(super) fn is_due(&self, now: Duration) -> bool {
        now >= self.next_look
    }

    /// Ages the commands, or does this queue's part in a reset.
    pub(super) fn look(
        &mut self,
        now: Duration,
        ring: &mut D::Ring,
        mut finished: impl FnMut(u64, Result<(), DriveError>),
    ) {
        let mut fail = |tag| finished(tag, Err(DriveError::Failed));
        match self.phase {
            Phase::Serving => {
                let age = self.slots.age();
                let late = if age < SUSPECT_AGE { 0 } else { age };
                self.monitor.report_age(self.index, late);
                let [completions, failures] = [&mut self.completions, &mut self.failures].map(take);
                (self.monitor).report_outcomes(completions > failures, failures);
            }
            Phase::Released if self.slots.taken_since_emptied() => {
                D::retract(ring);
                self.slots.release_all(&mut fail);
            }
            Phase::Stopping | Phase::Released => {}
        }
        if let Some(recovery) = &mut self.recovery {
            recovery.step(now, &self.monitor, ring);
        }
        let phase = self.monitor.phase();
        if phase != self.phase {
            match phase {
                // Whatever was submitted meanwhile has failed.
                Phase::Serving => self.written = 0,
                Phase::Stopping => self.monitor.report_written(self.written),
                Phase::Released => {
                    #[expect(unsafe_code, reason = "knows that the drive has let go")]
                    // SAFETY: this phase is ordered only once the drive is reset or cut off, and
                    // the drive is not started before this queue reports it.
                    unsafe {
                        D::clear(ring);
                    }
                    self.slots.release_all(&mut fail);
                    self.monitor.report_age(self.index, 0);
                }
            }
            self.phase = phase;
            self.monitor.report_phase(self.index, Some(phase));
        }
        self.next_look = match phase {
            Phase::Serving => now + LOOK_PERIOD,
            Phase::Stopping | Phase::Released => Duration::ZERO,
        };
    }
}

impl<D: Device> Drop for Watch<D> {
    fn drop(&mut self) {
        self.monitor.report_phase(self.index, None);
        // Nothing drives the device any more.
        if self.recovery.is_some() {
            self.monitor.report_dropped();
        }
    }
}
