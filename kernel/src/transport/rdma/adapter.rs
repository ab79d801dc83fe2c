//! The erdma adapter: its start, and its reset when it has failed.
//!
//! No step waits for the adapter, so TCP and management go on meanwhile.

use alloc::boxed::Box;
use core::mem;
use core::time::Duration;

use erdma::cm::{Attaching, Manager};
use erdma::{Closing, Device, DeviceOptions, Error, Machine, Opening, Pending};

/// How often the adapter is started after a reset before the machine restarts, and how far apart.
const ATTEMPTS: u8 = 5;
const ATTEMPT_GAP: Duration = Duration::from_secs(1);
/// How far apart the attempts are for an adapter that has never started. They go on for ever.
const FIRST_START_GAP: Duration = Duration::from_secs(5);
/// How often an idle adapter is asked for a sign of life.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// One refusal must not leave the adapter with an MTU that the link cannot carry.
const MTU_RETRIES: u8 = 3;
/// How many QP numbers may be the first. Each poll group's table reaches to the greatest in use.
const FIRST_QP_NUMBERS: u32 = 4093;

enum Recovery<M: Machine> {
    /// Poll groups may still ring the adapter's doorbells.
    Stopping,
    Resetting(Closing<M>),
    Waiting {
        until: Duration,
        /// `None` if it has never started, which a restart of the machine would not mend.
        attempts_left: Option<u8>,
    },
    Starting {
        start: Start<M>,
        attempts_left: Option<u8>,
    },
    /// Only a restart of the machine can help.
    Abandoned(Error),
}

/// One attempt to bring the adapter up, as far as it can take connections.
enum Start<M: Machine> {
    Opening(Opening<M>),
    /// With the number of tries that are left.
    SettingMtu(Box<Device<M>>, Pending<()>, u8),
    Attaching(Box<Device<M>>, Attaching<M>),
    /// A step has failed, and the adapter is being reset again.
    Undoing(Closing<M>, Error),
    Ended,
}

impl<M: Machine> Start<M> {
    fn new(adapter: &M, settings: &config::Adapter, seed: u16) -> Self {
        let mut options = DeviceOptions::default();
        options.heartbeat = Some(HEARTBEAT);
        // Every interrupt is masked, so this only makes the driver arm its queues as Linux does.
        options.interrupts = true;
        options.start_delay = Duration::from_millis(settings.start_delay_ms.into());
        options.flush_delay = Duration::from_micros(settings.flush_delay_us.into());
        options.retransmissions = Some(settings.retransmissions).filter(|&count| count > 0);
        options.delayed_acks = settings.delayed_acks;
        options.batch_receives = settings.batch_receives;
        options.watch_status = settings.watch_status;
        // In compatibility mode a QP's number gives its ports and sequence numbers, so those of
        // the last start should not come again. The seed tells boots apart, and the time resets.
        let random = u32::from(seed) + adapter.now().subsec_micros();
        options.first_qp_number = 2 + random % FIRST_QP_NUMBERS;
        Self::Opening(Device::begin_open(adapter.clone(), options))
    }

    /// Takes the next step if the adapter is ready for it. Gives the outcome after the last.
    fn poll(&mut self, manager: &mut Manager, mtu: u32) -> Option<erdma::Result<Device<M>>> {
        if let Self::SettingMtu(device, ..) | Self::Attaching(device, _) = self {
            device.step();
        }
        *self = match mem::replace(self, Self::Ended) {
            Self::Opening(mut opening) => match opening.poll() {
                None => Self::Opening(opening),
                Some(Ok(device)) => {
                    let pending = device.set_mtu(mtu);
                    Self::SettingMtu(Box::new(device), pending, MTU_RETRIES)
                }
                Some(Err(error)) => return Some(Err(error)),
            },
            Self::SettingMtu(device, mut pending, retries) => match pending.poll() {
                None => Self::SettingMtu(device, pending, retries),
                Some(Err(_)) if retries > 0 => {
                    let pending = device.set_mtu(mtu);
                    Self::SettingMtu(device, pending, retries - 1)
                }
                Some(outcome) => {
                    // The vendor's driver goes on too.
                    if let Err(error) = outcome {
                        log::warn!("the erdma adapter did not take an MTU of {mtu}: {error}");
                    }
                    Self::Attaching(device, Attaching::new())
                }
            },
            Self::Attaching(device, mut attaching) => match attaching.poll(manager, &device) {
                None => Self::Attaching(device, attaching),
                Some(Ok(())) => return Some(Ok(*device)),
                Some(Err(error)) => Self::Undoing(device.begin_close(), error),
            },
            Self::Undoing(mut closing, error) => match closing.poll() {
                None => Self::Undoing(closing, error),
                Some(_) => return Some(Err(error)),
            },
            Self::Ended => return Some(Err(Error::Gone)),
        };
        None
    }
}

/// Proves that the adapter has been reset, and so reaches no buffer that it was given before.
pub(super) struct WasReset(());

pub(crate) struct Adapter<M: Machine> {
    /// `None` while it is being reset, and on a machine without one.
    device: Option<Device<M>>,
    machine: M,
    pub settings: config::Adapter,
    mtu: u32,
    /// A random number that differs on every boot.
    seed: u16,
    recovery: Option<Recovery<M>>,
    resets: u64,
}

impl<M: Machine> Adapter<M> {
    pub fn new(machine: M, settings: config::Adapter, mtu: u32, seed: u16) -> Self {
        Self {
            device: None,
            machine,
            settings,
            mtu,
            seed,
            recovery: None,
            resets: 0,
        }
    }

    /// Brings it up at the boot, when there is nothing else to do. Gives `None` if memory has run
    /// out. After any other failure it is tried again and again, while the rest serves.
    pub fn open(&mut self, manager: &mut Manager) -> Option<()> {
        let mut start = Start::new(&self.machine, &self.settings, self.seed);
        loop {
            match start.poll(manager, self.mtu) {
                None => continue,
                Some(Ok(device)) => self.put_in_service(device),
                Some(Err(Error::OutOfMemory)) => return None,
                Some(Err(error)) => {
                    log::error!(
                        "the erdma adapter did not start: {error}; check that RDMA is enabled. \
                         It is tried again, and TCP and management do not wait for it"
                    );
                    self.recovery = Some(Recovery::Waiting {
                        until: self.machine.now() + FIRST_START_GAP,
                        attempts_left: None,
                    });
                }
            }
            return Some(());
        }
    }

    fn put_in_service(&mut self, device: Device<M>) {
        match self.resets {
            0 => log::info!("the erdma adapter is in {} mode", device.info().mode),
            _ => log::info!("the erdma adapter has been reset, and serves again"),
        }
        (self.device, self.recovery) = (Some(device), None);
    }

    /// Tells the adapter of an MTU that DHCP has changed.
    pub fn follow_mtu(&mut self, mtu: u32) {
        if self.recovery.is_none() && mem::replace(&mut self.mtu, mtu) != mtu {
            self.device.iter().for_each(|it| drop(it.set_mtu(mtu)));
        }
    }

    #[inline]
    pub fn device(&self) -> Option<&Device<M>> {
        self.device.as_ref()
    }

    #[inline]
    pub fn device_mut(&mut self) -> Option<&mut Device<M>> {
        self.device.as_mut()
    }

    /// How often it has been reset since the boot.
    pub fn resets(&self) -> u64 {
        self.resets
    }

    #[inline]
    pub fn is_recovering(&self) -> bool {
        self.recovery.is_some()
    }

    /// Why it has been given up, if it has.
    #[inline]
    pub fn failure(&self) -> Option<Error> {
        match self.recovery {
            Some(Recovery::Abandoned(error)) => Some(error),
            _ => None,
        }
    }

    /// Starts a recovery, and returns true, unless one is under way.
    pub fn fail(&mut self, error: Error) -> bool {
        let is_new = self.recovery.is_none();
        if is_new {
            log::error!("the erdma adapter failed: {error}; resetting it");
            self.recovery = Some(Recovery::Stopping);
        }
        is_new
    }

    /// Takes the recovery's next step. The reset waits until the adapter `is_unused`.
    #[cold]
    pub(super) fn recover(
        &mut self,
        now: Duration,
        manager: &mut Manager,
        is_unused: impl FnOnce() -> bool,
    ) -> Option<WasReset> {
        let recovery = self.recovery.as_mut()?;
        let starting = |attempts_left| Recovery::Starting {
            start: Start::new(&self.machine, &self.settings, self.seed),
            attempts_left,
        };
        match recovery {
            Recovery::Stopping => {
                *recovery =
                    Recovery::Resetting(self.device.take_if(|_| is_unused())?.begin_close());
            }
            Recovery::Resetting(closing) => match closing.poll()? {
                Ok(()) => {
                    *recovery = starting(Some(ATTEMPTS - 1));
                    self.resets += 1;
                    return Some(WasReset(()));
                }
                // The adapter may still write to the queues' buffers, so they stay held.
                Err(error) => *recovery = Recovery::Abandoned(error),
            },
            &mut Recovery::Waiting {
                until,
                attempts_left,
            } if now >= until => *recovery = starting(attempts_left.map(|it| it - 1)),
            &mut Recovery::Starting {
                ref mut start,
                attempts_left,
            } => match start.poll(manager, self.mtu)? {
                Ok(device) => self.put_in_service(device),
                Err(error) if attempts_left == Some(0) => *recovery = Recovery::Abandoned(error),
                Err(error) => {
                    if attempts_left.is_some() {
                        log::warn!("the erdma adapter did not start: {error}; trying again");
                    }
                    *recovery = Recovery::Waiting {
                        until: now + attempts_left.map_or(FIRST_START_GAP, |_| ATTEMPT_GAP),
                        attempts_left,
                    };
                }
            },
            Recovery::Waiting { .. } | Recovery::Abandoned(_) => {}
        }
        None
    }
}
