//! What a run did, so that a pass shows what it is worth.

use std::fmt;
use std::ops::{Index, IndexMut};

macro_rules! counts {
    ($($name:ident: $label:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Count {
            $($name,)*
        }

        impl Count {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn label(self) -> &'static str {
                match self {
                    $(Self::$name => $label,)*
                }
            }
        }
    };
}

counts! {
    Turn: "turns",
    Controller: "controllers connected",
    TcpController: "of those, over TCP",
    RoceController: "of those, over RoCEv2",
    Write: "writes acknowledged",
    FusedWrite: "of those, halves of a fused pair",
    SharedWrite: "writes acknowledged on shared blocks",
    Flush: "flushes acknowledged",
    BlockRead: "blocks read and checked",
    SharedRead: "of those, shared",
    BlockDurable: "blocks checked for durability at an acknowledgement",
    BlockAfterCut: "written blocks checked after a power cut",
    Unanswered: "writes left unanswered by a dead connection",
    GivenUp: "writes given up while their connection lived",
    Rewritten: "blocks of those, written again by a successor",
    FailedCommand: "commands that ended with an error",
    ReservationCommand: "reservation commands answered",
    Fence: "of those, that fenced a host",
    FencedCommand: "commands of a host that was surely fenced",
    FencedAfterCut: "of those, by a fence from before a power cut",
    Reordered: "drive completions out of order",
    Disconnect: "disconnects of a controller",
    QueueDisconnect: "disconnects of one I/O queue",
    SilentDeath: "controllers that died without a word",
    Failover: "deaths with another path left to take over",
    DeathInBacklog: "controllers forsaken just after a burst of writes",
    DeathInSlowCore: "the same, before a slow core had seen them",
    Seizure: "reservations sought while another host's commands were held up",
    Withholding: "queues that took and gave no data for a time",
    Abort: "Aborts of an I/O command",
    ControllerReset: "controller resets",
    Shutdown: "controller shutdowns",
    HostPowerCut: "power cuts of a host",
    DriveError: "bursts of drive errors",
    SlowRequest: "drive requests held while later ones pass",
    DriveStall: "drive stalls",
    DriveTimeout: "drive time-outs",
    DriveFatal: "NVMe drives in a fatal state",
    DriveStuck: "NVMe drives that ignore a reset",
    DriveAbsent: "NVMe drives off the bus",
    DriveReset: "drive resets that followed",
    EmptyPool: "empty pools",
    NoMemory: "allocations set to fail",
    SlowCore: "cores held up",
    QpError: "QP errors",
    CqError: "CQ errors",
    BadDatagrams: "bursts of lost and repeated datagrams",
    AdapterRefusal: "adapter commands set to be refused",
    AdapterTimeout: "adapter commands set to time out",
    AdapterCrash: "adapter crashes",
    AdapterReset: "adapter resets that followed",
    Relapse: "of those, with a fault set for the restart",
    LiveChange: "live changes",
    StoreFault: "stalls and failures of the store",
    PowerCut: "power cuts of the appliance",
    CutInSave: "power cuts in the middle of a save",
    CutInMetadata: "power cuts in the middle of a change to LVM2 volumes",
    TenantWrite: "writes acknowledged beside such changes",
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tally([u64; Count::ALL.len()]);

impl Default for Tally {
    fn default() -> Self {
        Self([0; Count::ALL.len()])
    }
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        for &count in Count::ALL {
            self[count] += other[count];
        }
    }
}

impl Index<Count> for Tally {
    type Output = u64;

    fn index(&self, count: Count) -> &u64 {
        &self.0[count as usize]
    }
}

impl IndexMut<Count> for Tally {
    fn index_mut(&mut self, count: Count) -> &mut u64 {
        &mut self.0[count as usize]
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counts = Count::ALL.iter();
        counts.try_for_each(|&count| writeln!(f, "{:>12} {}", self[count], count.label()))
    }
}
