//! Resets an adapter that has failed, and serves again. RAM namespaces keep their data.

use core::time::Duration;

use erdma::{Device, DeviceOptions, Error, Machine};
use nvmf::Transport;

use super::network::Network;
use super::{Card, Control, State};
use crate::drive::DriveQueue;

/// How often the adapter is started after a reset before the machine restarts, and how far apart.
const ATTEMPTS: u8 = 5;
const ATTEMPT_GAP: Duration = Duration::from_secs(1);
/// How often an idle adapter is asked for a sign of life.
const HEARTBEAT: Duration = Duration::from_secs(2);

pub(super) enum Recovery {
    /// Workers may still ring the adapter's doorbells.
    Stopping,
    Starting {
        at: Duration,
        attempts_left: u8,
    },
}

pub(super) fn open<M: Machine, C: Card>(
    adapter: &M,
    network: &mut Network<M, C>,
) -> erdma::Result<Device<M>> {
    let mut options = DeviceOptions::default();
    options.heartbeat = Some(HEARTBEAT);
    let mut device = Device::open(adapter.clone(), options)?;
    device.wait(device.set_mtu(network.mtu()))?;
    network.manager().attach(&mut device)?;
    Ok(device)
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
        match self.recovery {
            Some(Recovery::Stopping) if self.connections.have_left_adapter() => self.reset(now),
            Some(Recovery::Starting { at, attempts_left }) if now >= at => {
                self.recovery = match open(&self.adapter, &mut self.network) {
                    Ok(device) => {
                        log::info!("the erdma adapter has been reset, and serves again");
                        self.device = Some(device);
                        None
                    }
                    Err(error) => {
                        if attempts_left == 0 {
                            self.state = State::Failed(error);
                        }
                        Some(Recovery::Starting {
                            at: self.adapter.now() + ATTEMPT_GAP,
                            attempts_left: attempts_left.saturating_sub(1),
                        })
                    }
                };
            }
            _ => {}
        }
    }

    fn reset(&mut self, now: Duration) {
        match self.device.take().map(Device::close) {
            Some(Ok(())) => {
                self.adapter_resets += 1;
                self.release_after_reset();
                self.recovery = Some(Recovery::Starting {
                    at: now,
                    attempts_left: ATTEMPTS - 1,
                });
            }
            // The adapter may still write to the queues' buffers, so they stay held.
            Some(Err(error)) => self.state = State::Failed(error),
            None => {}
        }
    }
}
