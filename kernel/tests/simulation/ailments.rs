//! Watches which of the faults that were armed in the appliance's adapter and memory have struck,
//! and grants the excuses for them.

use std::time::Duration;

use erdma_model::{CommandFault, Commands, Counters, Function};

use crate::excuses::{EVERY_TRANSPORT, Harm, RDMA, Transport};
use crate::harness::seconds;
use crate::scene::{Checked, Promise, Scene, tell};
use crate::tally::Count;

/// Enough to see a failure that the adapter reports and reset it, or to try its start again.
pub const RECOVERY: Duration = seconds(3);
/// The driver's time-out for a command.
pub const COMMAND_TIMEOUT: Duration = seconds(15);
pub const HEARTBEAT: Duration = seconds(2);

#[derive(Default)]
pub struct Ailments {
    /// A fault for one of the commands that start the adapter after its next reset.
    pub relapse: Option<(Commands, CommandFault)>,
    /// When an allocation last failed.
    pub out_of_memory_at: Option<Duration>,
    /// The number of the allocation that is to fail.
    doomed_allocation: Option<u64>,
    /// Until then the adapter may be out of service, and may be reset.
    ails_until: Option<Duration>,
    counters: Counters,
}

impl Ailments {
    pub fn fail_allocation(&mut self, adapter: &Function, nth: u64) {
        self.doomed_allocation = Some(adapter.allocations() + nth);
        adapter.fail_allocation(Some(nth));
    }

    /// Withdraws the faults that have yet to strike.
    pub fn disarm(&mut self, adapter: &Function) {
        (self.relapse, self.doomed_allocation) = (None, None);
        adapter.clear_faults();
        adapter.fail_allocation(None);
    }

    /// The whole adapter may be out of service for this long.
    pub fn strike(&mut self, lasts: Duration, scene: &mut Scene) {
        self.ails_until = self.ails_until.max(Some(scene.now + lasts));
        Self::strike_queues(lasts, scene);
    }

    /// Any QP may stop in this time, and in RoCEv2 mode the connection manager's is one of them.
    pub fn strike_queues(lasts: Duration, scene: &mut Scene) {
        let span = (scene.now, lasts);
        scene.excuses.grant(Harm::Loss, RDMA, span);
        (scene.excuses).grant(Harm::MissedClose, &[Transport::Roce], span);
    }

    pub fn may_be_restarting(&self, now: Duration) -> bool {
        self.ails_until >= Some(now)
    }

    pub fn was_reset(&mut self, adapter: &Function, scene: &mut Scene) -> Checked {
        if self.ails_until.take() < Some(scene.now) {
            return Err(Promise::NoDisturbance.broken("a sound adapter was reset"));
        }
        scene.tally[Count::AdapterReset] += 1;
        scene.active = true;
        scene.excuses.end_adapter_faults(scene.now);
        self.strike(RECOVERY, scene);
        adapter.clear_faults();
        if let Some((commands, fault)) = self.relapse.take() {
            scene.tally[Count::Relapse] += 1;
            adapter.fail_commands(commands, fault);
        }
        Ok(())
    }

    /// Follows a turn of the cores, in which the clock has moved only if one of them blocked.
    pub fn observe(&mut self, adapter: &Function, scene: &mut Scene) -> Checked {
        let (now, counters) = (adapter.fabric().time(), adapter.counters());
        if now != scene.now {
            let how = format!("a core blocked for {:?}", now - scene.now);
            return Err(Promise::NoHang.broken(how));
        }
        let before = std::mem::replace(&mut self.counters, counters);
        if counters.unanswered_commands != before.unanswered_commands {
            tell!(now, "the adapter leaves a command unanswered");
            // A fault that struck every start of the adapter would rightly end the appliance.
            adapter.clear_faults();
            self.strike(COMMAND_TIMEOUT + RECOVERY, scene);
        }
        if counters.refused_commands != before.refused_commands {
            tell!(now, "the adapter refuses a command");
            self.strike(RECOVERY, scene);
        }
        if counters.lost_datagrams != before.lost_datagrams {
            scene.lose_datagram();
        }
        let has_failed = |number: &mut u64| adapter.allocations() > *number;
        if self.doomed_allocation.take_if(has_failed).is_some() {
            tell!(now, "an allocation fails");
            self.out_of_memory_at = Some(now);
            (scene.excuses).grant(Harm::Refusal, EVERY_TRANSPORT, (now, Duration::ZERO));
            if self.may_be_restarting(now) {
                self.strike(RECOVERY, scene);
            }
        }
        Ok(())
    }
}
