//! Resets a drive that has stopped answering, and brings it back. Its first queue drives this, a
//! step at a time, while the others wait for the orders in the [`Monitor`].
//!
//! A command is failed only once the drive can no longer reach its data, and no new one is sent
//! before a reset has succeeded. So a write that timed out never lands after a later one.
#![allow(unsafe_code)]

use core::fmt::Display;
use core::task::Poll;
use core::time::Duration;

use log::{error, info, warn};

use super::monitor::{Health, Monitor, Phase};
use super::slots::Slots;

/// Commands age by one at each look, so a pause of the whole machine does not count.
pub(super) const LOOK_PERIOD: Duration = Duration::from_millis(250);
/// From this age, a second, a command makes the drive's status worth a register read.
pub(super) const SUSPECT_AGE: u8 = 5;
/// After this, a drive that is still resetting is cut off, so that its commands can fail.
const RESET_LIMIT: Duration = Duration::from_secs(5);
/// How long commands fail before the drive is started, so that all that queued behind it ends.
const DRAIN_TIME: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How often a drive is asked for its size.
pub(super) const SIZE_PERIOD: Duration = Duration::from_secs(2);
/// Keeps register reads from slowing the core's other work.
const STEP_PERIOD: Duration = Duration::from_millis(1);

/// What a drive's status shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Fatal,
    Removed,
}

/// A driver's part in recovery. No method blocks. Each `ring` is the first queue's, unless the
/// method has no `self`.
pub(super) trait Device {
    type Ring;
    type Error: Display;

    /// Takes back the commands that the drive has not been told of.
    fn retract(ring: &mut Self::Ring);

    /// Makes the ring as new.
    ///
    /// # Safety
    ///
    /// The drive is reset, or cannot reach memory until it is.
    unsafe fn clear(ring: &mut Self::Ring);

    fn fault(&mut self) -> Option<Fault>;

    /// Tells the monitor of the drive's size and health. It is called only while the drive serves.
    fn report(&mut self, now: Duration, monitor: &Monitor);

    fn begin_reset(&mut self);

    /// How long a reset must be left alone, and how long the drive says that it may take.
    fn reset_times(&self) -> [Duration; 2] {
        [Duration::ZERO; 2]
    }

    fn is_reset(&mut self) -> bool;

    /// Lets the drive reach memory or not. Returns whether that took effect.
    fn set_bus_mastering(&mut self, on: bool) -> bool;

    /// Starts the drive with the queues that it had.
    ///
    /// # Safety
    ///
    /// The drive is reset, and all its rings are as new.
    unsafe fn begin_restart(&mut self, ring: &mut Self::Ring) -> Result<(), Self::Error>;

    /// Ends in bounded time, and succeeds only for the same drive in the same shape, or larger.
    fn poll_restart(&mut self, ring: &mut Self::Ring) -> Poll<Result<(), Self::Error>>;

    /// Reads a block into the driver's own memory.
    fn send_probe(&mut self, ring: &mut Self::Ring);

    /// Whether that read has ended, however it did.
    fn probe_answered(&mut self, ring: &mut Self::Ring) -> bool;
}

#[derive(Clone, Copy)]
enum Stage {
    Serving,
    /// Waits for the queues to leave the drive alone.
    Stopping,
    Resetting {
        since: Duration,
    },
    /// The drive is reset. Waits for the queues to clear their rings.
    Draining {
        until: Duration,
    },
    Starting,
    Probing {
        deadline: Duration,
    },
    /// An attempt has failed.
    Resting {
        until: Duration,
    },
    /// The drive has been unplugged. Whatever is at its address later is not touched.
    Gone,
}

pub(super) struct Recovery<D> {
    device: D,
    stage: Stage,
    next_step: Duration,
    cache_lost: bool,
}

impl<D: Device> Recovery<D> {
    pub(super) fn new(device: D) -> Self {
        Self {
            device,
            stage: Stage::Serving,
            next_step: Duration::ZERO,
            cache_lost: false,
        }
    }

    pub(super) fn step(&mut self, now: Duration, monitor: &Monitor, ring: &mut D::Ring) {
        if now < self.next_step {
            return;
        }
        self.next_step = now + STEP_PERIOD;
        self.stage = match self.stage {
            Stage::Serving => self.check(now, monitor),
            Stage::Stopping if monitor.all_in(Phase::Stopping) => {
                self.cache_lost = monitor.lose_cache();
                self.reset(now)
            }
            Stage::Stopping | Stage::Gone => self.stage,
            _ if monitor.is_unplugged() && self.device.set_bus_mastering(false) => {
                monitor.order(Phase::Released);
                error!(
                    "drive \"{}\" is not served until it is plugged in again",
                    monitor.serial
                );
                monitor.set_health(Health::Failed);
                monitor.report_dropped();
                Stage::Gone
            }
            Stage::Resting { until } if now >= until => self.reset(now),
            Stage::Resetting { .. } if self.device.is_reset() => {
                monitor.order(Phase::Released);
                let until = now + DRAIN_TIME;
                Stage::Draining { until }
            }
            Stage::Resetting { .. } if self.device.fault() == Some(Fault::Removed) => {
                self.cut_off(now, monitor, "it has left the bus")
            }
            Stage::Resetting { since } if now >= since + RESET_LIMIT => {
                let [_, allowed] = self.device.reset_times();
                if now >= since + allowed {
                    self.cut_off(now, monitor, "it does not reset")
                } else {
                    self.release(monitor);
                    Stage::Resetting { since }
                }
            }
            Stage::Draining { until } if now >= until && monitor.all_in(Phase::Released) => {
                self.device.set_bus_mastering(true);
                // SAFETY: the drive is reset, and every other queue has cleared its ring. An
                // earlier attempt may have used this one since.
                let begun = unsafe {
                    D::clear(ring);
                    self.device.begin_restart(ring)
                };
                begun.map_or_else(|error| give_up(now, monitor, error), |()| Stage::Starting)
            }
            Stage::Starting => match self.device.poll_restart(ring) {
                Poll::Pending => Stage::Starting,
                Poll::Ready(Err(error)) => give_up(now, monitor, error),
                Poll::Ready(Ok(())) => {
                    self.device.send_probe(ring);
                    let deadline = now + monitor.timeout();
                    Stage::Probing { deadline }
                }
            },
            Stage::Probing { .. } if self.device.probe_answered(ring) => self.resume(monitor),
            Stage::Probing { deadline } if now >= deadline => {
                give_up(now, monitor, "it does not answer after a reset")
            }
            waiting => waiting,
        };
    }

    fn check(&mut self, now: Duration, monitor: &Monitor) -> Stage {
        if monitor.is_unplugged() {
            warn!("drive \"{}\" has been unplugged", monitor.serial);
            return stop(monitor);
        }
        self.device.report(now, monitor);
        let Some(looks) = Slots::looks_at_age(monitor.oldest()).checked_sub(1) else {
            return Stage::Serving;
        };
        let timeout = monitor.timeout();
        let held = format_args!("has held a command for {} s", timeout.as_secs());
        let cause: &dyn Display = match self.device.fault() {
            Some(Fault::Fatal) => &"reports a fatal error",
            Some(Fault::Removed) => &"has left the bus",
            None if LOOK_PERIOD * looks >= timeout => &held,
            None => return Stage::Serving,
        };
        warn!("drive \"{}\" {cause}; resetting it", monitor.serial);
        stop(monitor)
    }

    fn reset(&mut self, now: Duration) -> Stage {
        self.device.begin_reset();
        let [pause, _] = self.device.reset_times();
        self.next_step += pause;
        Stage::Resetting { since: now }
    }

    /// Lets the commands fail. A drive that can be neither reset nor cut off keeps them.
    fn release(&mut self, monitor: &Monitor) {
        if self.device.set_bus_mastering(false) {
            monitor.order(Phase::Released);
        }
    }

    fn cut_off(&mut self, now: Duration, monitor: &Monitor, why: &str) -> Stage {
        self.release(monitor);
        give_up(now, monitor, why)
    }

    fn resume(&mut self, monitor: &Monitor) -> Stage {
        let serial = &monitor.serial;
        if self.cache_lost {
            warn!(
                "drive \"{serial}\" serves again; it may have lost writes that were not flushed, \
                 so the next flush fails"
            );
        } else {
            info!("drive \"{serial}\" serves again");
        }
        monitor.set_health(Health::Healthy);
        monitor.order(Phase::Serving);
        Stage::Serving
    }
}

fn stop(monitor: &Monitor) -> Stage {
    monitor.set_health(Health::Resetting);
    monitor.order(Phase::Stopping);
    Stage::Stopping
}

fn give_up(now: Duration, monitor: &Monitor, why: impl Display) -> Stage {
    if monitor.health() != Health::Failed {
        let serial = &monitor.serial;
        error!("drive \"{serial}\" has failed, and is not served until it recovers: {why}");
        monitor.set_health(Health::Failed);
    }
    let until = now + RETRY_PAUSE;
    Stage::Resting { until }
}
