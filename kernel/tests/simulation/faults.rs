//! Brings faults upon a world.

use std::time::Duration;

use drivers::DriveError;
use erdma::abi::command::{CommonOpcode, RdmaOpcode::*};
use erdma::abi::roce::GSI_QPN;
use erdma_model::{CommandFault, Commands, Crash};

use crate::ailments::{Ailments, COMMAND_TIMEOUT, HEARTBEAT, RECOVERY};
use crate::appliance::LONGEST_CORE_DELAY;
use crate::drive::{LONGEST_HOLD, Spell};
use crate::harness::seconds;
use crate::nvme::Ailment;
use crate::scene::{Checked, tell};
use crate::tally::Count::{self, *};
use crate::world::World;

/// Those that leave the hardest cases are here more than once.
pub const FAULTS: &[Count] = &[
    Disconnect,
    Disconnect,
    QueueDisconnect,
    SilentDeath,
    SilentDeath,
    Failover,
    Failover,
    DeathInBacklog,
    DeathInBacklog,
    DeathInSlowCore,
    Withholding,
    Withholding,
    Withholding,
    Abort,
    Abort,
    ControllerReset,
    Shutdown,
    HostPowerCut,
    DriveError,
    SlowRequest,
    SlowRequest,
    SlowRequest,
    DriveStall,
    DriveTimeout,
    DriveFatal,
    DriveStuck,
    DriveAbsent,
    EmptyPool,
    NoMemory,
    SlowCore,
    QpError,
    CqError,
    BadDatagrams,
    BadDatagrams,
    AdapterRefusal,
    AdapterTimeout,
    AdapterCrash,
    LiveChange,
    LiveChange,
    EmptyPool,
    PowerCut,
    PowerCut,
];

const ERRORS: &[DriveError] = &[
    DriveError::Failed,
    DriveError::Medium,
    DriveError::Refused,
    DriveError::Full,
];
/// Which commands may time out, beside any one that comes soon.
const SLOW_COMMANDS: &[Commands] = &[
    Commands::Rdma(CreateQp),
    Commands::Rdma(ModifyQp),
    Commands::Rdma(DestroyQp),
    Commands::Rdma(RegisterMr),
    Commands::Rdma(DeregisterMr),
    Commands::Rdma(CreateCq),
    Commands::Rdma(DestroyCq),
    Commands::Rdma(CreateAh),
    Commands::Rdma(DestroyAh),
    Commands::Common(CommonOpcode::QueryFirmware),
];
/// A hold that only the driver's reset ends.
const FOR_EVER: Duration = seconds(100_000);

impl World {
    /// Counts the fault only if the world was in a state for it.
    pub fn inject(&mut self, fault: Count) -> Checked {
        tell!(self.scene.now, "fault: {}", fault.label());
        let host = self.scene.rng.usize(..self.hosts.len());
        let struck = match fault {
            DriveError | SlowRequest | DriveStall | DriveTimeout => {
                self.afflict_drive(fault);
                true
            }
            DriveFatal => self.afflict_controller(Ailment::Fatal),
            DriveStuck => self.afflict_controller(Ailment::Stuck),
            DriveAbsent => self.afflict_controller(Ailment::Absent),
            EmptyPool => self.empty_pool(),
            DeathInBacklog => self.kill_in_backlog(host).is_some(),
            DeathInSlowCore => self.kill_in_slow_core(host).is_some(),
            Seizure => self.seize_from(host).is_some(),
            StoreFault if self.appliance.is_on() => {
                let until = self.scene.now + self.scene.span(seconds(2));
                self.appliance.store.afflict(self.scene.rng.bool(), until);
                true
            }
            // It is counted when it strikes.
            CutInSave => {
                self.appliance.store.cut_in = Some(self.scene.rng.u8(..24));
                self.hosts[host].seize();
                false
            }
            SlowCore => {
                let core = self.scene.rng.usize(..self.appliance.awake_at.len());
                self.delay_core(core)
            }
            BadDatagrams => {
                let rng = &mut self.scene.rng;
                let adapter = if rng.bool() {
                    &self.appliance.adapter
                } else {
                    self.hosts[host].adapter()
                };
                let copies = [(); 3].map(|()| rng.u8(..3));
                adapter.copy_datagrams(copies);
                self.scene.is_roce
            }
            LiveChange => self.appliance.begin_change(true, &mut self.scene)?,
            NoMemory | QpError | CqError | AdapterRefusal | AdapterTimeout | AdapterCrash => {
                self.appliance.is_on() && self.afflict_adapter(fault)
            }
            PowerCut => self.appliance.is_on() && self.cut_power().map(|()| true)?,
            _ => self.hosts[host].suffer(fault, &mut self.scene)?,
        };
        self.scene.tally[fault] += u64::from(struck);
        Ok(())
    }

    fn afflict_drive(&mut self, fault: Count) {
        let scene = &mut self.scene;
        let mut drive = self.appliance.drives[scene.rng.usize(..2)].state();
        let (requests, lasts) = match fault {
            DriveError => (scene.pick(&[1, 3, usize::MAX]), scene.span(seconds(10))),
            SlowRequest => (
                scene.rng.usize(1..4),
                LONGEST_HOLD / scene.pick(&[1, 4, 100, 2000]),
            ),
            DriveStall => (usize::MAX, scene.span(LONGEST_HOLD)),
            _ if drive.front.is_some() => (scene.pick(&[1, usize::MAX]), FOR_EVER),
            _ => (usize::MAX, LONGEST_HOLD),
        };
        let error = match fault {
            DriveError => Some(scene.pick(ERRORS)),
            DriveTimeout => Some(DriveError::Failed),
            _ => None,
        };
        drive.spell = Spell {
            requests,
            until: scene.now + lasts,
            holds: fault != DriveError,
            error,
        };
    }

    fn afflict_controller(&mut self, ailment: Ailment) -> bool {
        let scene = &mut self.scene;
        let drive = &mut *self.appliance.drives[scene.rng.usize(..2)].state();
        let Some(front) = &mut drive.front else {
            return false;
        };
        front.afflict(ailment, scene.now + seconds(scene.rng.u64(..10)));
        true
    }

    /// A path dies with writes in the appliance, and often in a drive too.
    fn kill_in_backlog(&mut self, host: usize) -> Option<()> {
        let any = self.scene.rng.usize(..self.scene.reference.volumes.len());
        let volume = self
            .scene
            .pick(&[any, self.mix.favourite, self.mix.favourite]);
        let slot = self.hosts[host].send_burst(volume, &mut self.scene)?;
        self.hosts[host].doom(slot, self.scene.rng.u8(2..16));
        if !self.appliance.is_throttled() {
            self.hold_requests(volume);
        }
        Some(())
    }

    /// Returns false if the core has only just had a delay.
    fn delay_core(&mut self, core: usize) -> bool {
        let awake_at = &mut self.appliance.awake_at[core];
        let was_awake = *awake_at + LONGEST_CORE_DELAY < self.scene.now;
        if was_awake {
            *awake_at = self.scene.now + LONGEST_CORE_DELAY;
        }
        was_awake
    }

    /// A path dies with writes that a polling core has yet to see, and its host connects again.
    fn kill_in_slow_core(&mut self, host: usize) -> Option<()> {
        let cores = self.appliance.awake_at.len();
        let core = (cores > 2).then(|| self.scene.rng.usize(1..cores))?;
        let slot = self.hosts[host].send_burst(self.mix.favourite, &mut self.scene)?;
        self.hosts[host].doom(slot, 2);
        self.delay_core(core).then_some(())
    }

    /// Another host reaches for the reservation while commands of the `victim` are held up.
    fn seize_from(&mut self, victim: usize) -> Option<()> {
        let (volume, scene) = (self.mix.favourite, &mut self.scene);
        if scene.reference.volumes[volume].disk.is_none() || scene.one_in(4) {
            self.hosts[victim].send_slow_read(scene)?;
        } else {
            self.hosts[victim].send_burst(volume, scene)?;
            self.hold_requests(volume);
        }
        let other = (victim + 1) % self.hosts.len();
        self.hosts[other].seize();
        Some(())
    }

    fn hold_requests(&mut self, volume: usize) {
        let scene = &mut self.scene;
        let spell = Spell {
            requests: scene.rng.usize(1..3),
            until: scene.now + Duration::from_millis(scene.pick(&[2, 50])),
            holds: true,
            error: None,
        };
        if let Some(disk) = &scene.reference.volumes[volume].disk {
            disk.drive.state().spell = spell;
        }
    }

    /// A stalled drive keeps the pages of its commands, until its lane has none for the rest.
    fn empty_pool(&mut self) -> bool {
        let scene = &mut self.scene;
        let volume = scene.rng.usize(1..scene.reference.volumes.len());
        let mut hosts = self.hosts.iter_mut();
        let flooded = hosts.any(|host| host.flood(volume, scene).is_some());
        let until = scene.now + 5 * LONGEST_CORE_DELAY + scene.span(LONGEST_HOLD);
        if let (true, Some(disk)) = (flooded, &scene.reference.volumes[volume].disk) {
            disk.drive.state().spell = Spell {
                requests: usize::MAX,
                until,
                holds: true,
                error: None,
            };
        }
        flooded
    }

    /// A fault that is only armed here gets its excuse when it strikes.
    fn afflict_adapter(&mut self, fault: Count) -> bool {
        let scene = &mut self.scene;
        let (adapter, ailments) = (&self.appliance.adapter, &mut self.appliance.ailments);
        let nth = scene.rng.u64(..8);
        let silence = scene.pick(&[CommandFault::Ignore, CommandFault::LoseAnswer]);
        match fault {
            QpError => {
                let Some(number) = scene.rng.choice(adapter.qp_numbers()) else {
                    return false;
                };
                adapter.break_qp(number);
                // If the connection manager's QP will not start again, the adapter is reset.
                match scene.is_roce && number == GSI_QPN {
                    true => ailments.strike(RECOVERY, scene),
                    false => Ailments::strike_queues(seconds(1), scene),
                }
            }
            CqError => {
                let Some(number) = scene.rng.choice(adapter.cq_numbers()) else {
                    return false;
                };
                adapter.break_cq(number);
                // The connection manager's CQ takes the adapter with it.
                match scene.is_roce {
                    true => ailments.strike(RECOVERY, scene),
                    false => Ailments::strike_queues(seconds(1), scene),
                }
            }
            NoMemory => ailments.fail_allocation(adapter, nth * nth),
            AdapterRefusal => adapter.fail_commands(Commands::Nth(nth), CommandFault::Refuse),
            AdapterTimeout if scene.one_in(4) => adapter.fail_commands(Commands::Nth(nth), silence),
            AdapterTimeout => adapter.fail_commands(scene.pick(SLOW_COMMANDS), silence),
            _ if scene.rng.bool() => {
                adapter.crash(Crash::Reported);
                // An adapter that is starting reports to nobody.
                let is_heard = !ailments.may_be_restarting(scene.now);
                ailments.strike(RECOVERY + COMMAND_TIMEOUT * u32::from(!is_heard), scene);
            }
            _ => {
                adapter.crash(Crash::Silent);
                ailments.strike(HEARTBEAT + COMMAND_TIMEOUT + RECOVERY, scene);
            }
        }
        if matches!(fault, AdapterTimeout | AdapterCrash) && scene.one_in(3) {
            let fault = scene.pick(&[silence, silence, CommandFault::Refuse]);
            ailments.relapse = Some((Commands::Nth(nth), fault));
        }
        true
    }
}
