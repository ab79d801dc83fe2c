//! What sets a queue up: RDMA private data, then the data of the Connect command.

use core::fmt;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The name of every discovery service.
pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";

/// The private data of an RDMA connection request (Fabrics, "RDMA_CM_REQUEST Private Data").
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RdmaRequest {
    /// Zero.
    pub format: U16,
    /// Zero for an admin queue.
    pub queue_id: U16,
    /// How many responses the host can receive at once.
    pub receive_entries: U16,
    /// How many commands the host may send at once, minus one.
    pub send_entries_minus_one: U16,
    /// The controller of an I/O queue. Older hosts leave it zero.
    pub controller_id: U16,
    /// Zero.
    pub reserved: [u8; 22],
}

/// The private data that accepts an RDMA connection (Fabrics, "RDMA_CM_ACCEPT Private Data").
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RdmaAccept {
    /// Zero.
    pub format: U16,
    /// How many commands the target can receive at once.
    pub receive_entries: U16,
    /// Zero.
    pub reserved: [u8; 28],
}

impl RdmaAccept {
    /// Accepts a queue with room for `entries` commands.
    pub fn new(entries: u16) -> Self {
        Self {
            receive_entries: entries.into(),
            ..Self::new_zeroed()
        }
    }
}

/// Why an RDMA connection is refused (Fabrics, "RDMA_CM_REJECT Private Data").
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RdmaReject {
    /// The private data is too short.
    Length = 1,
    /// Its format is unknown.
    Format = 2,
    /// No controller has such a queue id.
    QueueId = 3,
    /// The host's send queue is too short or too long.
    SendEntries = 4,
    /// The host's receive queue is too short.
    ReceiveEntries = 5,
    /// The target is full.
    NoResources = 6,
}

impl RdmaReject {
    /// The private data of the refusal.
    pub fn to_bytes(self) -> [u8; 4] {
        [0, 0, self as u8, 0]
    }
}

impl fmt::Display for RdmaReject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Length | Self::Format => "it is not an NVMe over Fabrics request",
            Self::QueueId => "its queue id is too high: use fewer I/O queues",
            Self::SendEntries | Self::ReceiveEntries => "a queue must have 2 to 128 entries",
            Self::NoResources => "no room for another connection: disconnect some",
        })
    }
}

/// The data of a Connect command (Fabrics, section 3.3).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ConnectData {
    /// The host's identifier.
    pub host_id: [u8; 16],
    /// [`ANY_CONTROLLER`](Self::ANY_CONTROLLER) on an admin queue.
    pub controller_id: U16,
    /// Zero.
    pub reserved: [u8; 238],
    /// The subsystem's name, ended by a zero byte.
    pub subsystem_nqn: [u8; 256],
    /// The host's name, ended by a zero byte.
    pub host_nqn: [u8; 256],
    /// Zero.
    pub reserved_tail: [u8; 256],
}

impl ConnectData {
    /// Asks the target to make a controller and choose its id.
    pub const ANY_CONTROLLER: u16 = 0xffff;
    const MAX_NQN: usize = 223;

    /// The subsystem's NQN, if the field holds one.
    pub(crate) fn subsystem(&self) -> Option<&str> {
        Self::nqn(&self.subsystem_nqn).filter(|name| !name.is_empty())
    }

    /// The host's NQN, if the field holds one. Some of SPDK's tools leave it empty.
    pub(crate) fn host(&self) -> Option<&str> {
        Self::nqn(&self.host_nqn)
    }

    fn nqn(field: &[u8; 256]) -> Option<&str> {
        let length = field.iter().position(|&byte| byte == 0)?;
        let name = str::from_utf8(&field[..length]).ok()?;
        (length <= Self::MAX_NQN && !name.contains(char::is_control)).then_some(name)
    }
}

const _: () = assert!(size_of::<RdmaRequest>() == 32);
const _: () = assert!(size_of::<RdmaAccept>() == 32);
const _: () = assert!(size_of::<ConnectData>() == 1024);
