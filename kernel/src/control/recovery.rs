//! Resets an adapter that has failed, and serves again. RAM namespaces keep their data.
//!
//! No step waits for the adapter, so TCP and management go on meanwhile.

use alloc::boxed::Box;
use core::mem;
use core::time::Duration;

use erdma::cm::Attaching;
use erdma::{Closing, Device, DeviceOptions, Error, Machine, Opening, Pending};
use nvmf::Transport;

use super::network::Network;
use super::{Card, Control, State};
use crate::drive::DriveQueue;

/// How often the adapter is started after a reset before the machine restarts, and how far apart.
const ATTEMPTS: u8 = 5;
const ATTEMPT_GAP: Duration = Duration::from_secs(1);
/// How often an idle adapter is asked for a sign of life.
const HEARTBEAT: Duration = Duration::from_secs(2);

pub(super) enum Recovery<M: Machine> {
    /// Workers may still ring the adapter's doorbells.
    Stopping,
    Resetting(Closing<M>),
    Waiting {
        until: Duration,
        attempts_left: u8,
    },
    Starting {
        start: Start<M>,
        attempts_left: u8,
    },
    /// Only a restart of the machine can help.
    Abandoned,
}

/// One attempt to bring the adapter up, as far as it can take connections.
pub(super) enum Start<M: Machine> {
    Opening(Opening<M>),
    SettingMtu(Box<Device<M>>, Pending<()>),
    Attaching(Box<Device<M>>, Attaching<M>),
    /// A step has failed, and the adapter is being reset again.
    Undoing(Closing<M>, Error),
    Ended,
}

impl<M: Machine> Start<M> {
    fn new(adapter: &M) -> Self {
        let mut options = DeviceOptions::default();
        options.heartbeat = Some(HEARTBEAT);
        Self::Opening(Device::begin_open(adapter.clone(), options))
    }

    /// Takes the next step if the adapter is ready for it. Gives the outcome after the last.
    fn poll(&mut self, network: &mut Network<M, impl Card>) -> Option<erdma::Result<Device<M>>> {
        if let Self::SettingMtu(device, _) | Self::Attaching(device, _) = self {
            device.step();
        }
        *self = match mem::replace(self, Self::Ended) {
            Self::Opening(mut opening) => match opening.poll() {
                None => Self::Opening(opening),
                Some(Ok(device)) => {
                    let pending = device.set_mtu(network.mtu());
                    Self::SettingMtu(Box::new(device), pending)
                }
                Some(Err(error)) => return Some(Err(error)),
            },
            Self::SettingMtu(device, mut pending) => match pending.poll() {
                None => Self::SettingMtu(device, pending),
                Some(Ok(())) => Self::Attaching(device, Attaching::new()),
                Some(Err(error)) => Self::Undoing(device.begin_close(), error),
            },
            Self::Attaching(device, mut attaching) => {
                match attaching.poll(network.manager(), &device) {
                    None => Self::Attaching(device, attaching),
                    Some(Ok(())) => return Some(Ok(*device)),
                    Some(Err(error)) => Self::Undoing(device.begin_close(), error),
                }
            }
            Self::Undoing(mut closing, error) => match closing.poll() {
                None => Self::Undoing(closing, error),
                Some(_) => return Some(Err(error)),
            },
            Self::Ended => return Some(Err(Error::Gone)),
        };
        None
    }
}

/// Brings the adapter up at the boot, when there is nothing else to do.
pub(super) fn open<M: Machine, C: Card>(
    adapter: &M,
    network: &mut Network<M, C>,
) -> erdma::Result<Device<M>> {
    let mut start = Start::new(adapter);
    loop {
        if let Some(outcome) = start.poll(network) {
            return outcome;
        }
    }
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// How often the adapter has been reset since the boot.
    pub fn adapter_resets(&self) -> u64 {
        self.adapter_resets
    }

    pub(super) fn on_adapter_failure(&mut self, error: Error) {
        if self.recovery.is_none() {
            log::error!("the erdma adapter failed: {error}; resetting it");
            self.recovery = Some(Recovery::Stopping);
            self.target.close_all_of(Transport::Rdma);
        }
    }

    #[cold]
    pub(super) fn continue_recovery(&mut self, now: Duration) {
        let Some(recovery) = &mut self.recovery else {
            return;
        };
        match recovery {
            Recovery::Stopping if self.connections.have_left_adapter() => {
                if let Some(device) = self.device.take() {
                    *recovery = Recovery::Resetting(device.begin_close());
                }
            }
            Recovery::Resetting(closing) => match closing.poll() {
                Some(Ok(())) => {
                    *recovery = Recovery::Starting {
                        start: Start::new(&self.adapter),
                        attempts_left: ATTEMPTS - 1,
                    };
                    self.adapter_resets += 1;
                    self.release_after_reset();
                }
                // The adapter may still write to the queues' buffers, so they stay held.
                Some(Err(error)) => self.abandon_recovery(error),
                None => {}
            },
            &mut Recovery::Waiting {
                until,
                attempts_left,
            } if now >= until => {
                *recovery = Recovery::Starting {
                    start: Start::new(&self.adapter),
                    attempts_left: attempts_left - 1,
                };
            }
            &mut Recovery::Starting {
                ref mut start,
                attempts_left,
            } => match start.poll(&mut self.network) {
                Some(Ok(device)) => {
                    log::info!("the erdma adapter has been reset, and serves again");
                    (self.device, self.recovery) = (Some(device), None);
                }
                Some(Err(error)) if attempts_left == 0 => self.abandon_recovery(error),
                Some(Err(error)) => {
                    log::warn!("the erdma adapter did not start: {error}; trying again");
                    *recovery = Recovery::Waiting {
                        until: now + ATTEMPT_GAP,
                        attempts_left,
                    };
                }
                None => {}
            },
            Recovery::Stopping | Recovery::Waiting { .. } | Recovery::Abandoned => {}
        }
    }

    fn abandon_recovery(&mut self, error: Error) {
        (self.state, self.recovery) = (State::Failed(error), Some(Recovery::Abandoned));
    }
}
