//! What the adapter says about itself.

use super::{Device, DeviceOptions};
use crate::abi::command::{
    Capabilities0, Capabilities1, CommonOpcode, DeviceFlags, OUTPUT_MAGIC, OUTPUT_SIZE, Query,
    Stats, TrafficStats,
};
use crate::abi::limits::{CQS_PER_QP, MAX_PDS, MRS_PER_QP, QPS_PER_BLOCK};
use crate::abi::register;
use crate::lifecycle::{Answer, Command};
use crate::{DmaKey, Error, Machine, Memory, Pending, Result};

/// Commands have 20 bits for a number.
const NUMBER_LIMIT: u32 = 1 << 20;
/// A receive queue's indexes have 16 bits, which must tell full from empty.
const MAX_LOG_RQ: u8 = 15;
/// The most that the 16-bit page count of CREATE_CQ can describe.
const MAX_LOG_CQ: u8 = 22;

/// The protocol that the adapter speaks. The platform chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Connections are made over TCP, on the partner network card.
    Iwarp,
    /// Connections are made with datagrams, on the adapter itself.
    RoceV2,
}

impl Mode {
    pub(super) fn read(machine: &impl Machine) -> Result<Self> {
        match machine.read32(register::PROTOCOL) {
            register::PROTOCOL_IWARP => Ok(Self::Iwarp),
            register::PROTOCOL_ROCE_V2 => Ok(Self::RoceV2),
            _ => Err(Error::Unsupported(
                "an adapter that is in neither iWARP nor RoCEv2 mode",
            )),
        }
    }
}

impl core::fmt::Display for Mode {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(match self {
            Self::Iwarp => "iWARP",
            Self::RoceV2 => "RoCEv2",
        })
    }
}

/// The adapter's identity, features and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The version register.
    pub hardware_version: u32,
    /// The firmware's version.
    pub firmware_version: u32,
    /// The port's address. The network card with the same one is the adapter's partner, which
    /// carries connection set-up and has the link's state.
    pub mac: [u8; 6],
    /// The most QPs. They are numbered from 1 to this.
    pub max_qps: u32,
    /// The most CQs. They are numbered from 1 to this.
    pub max_cqs: u32,
    /// The most regions of all kinds.
    pub max_regions: u32,
    /// The most protection domains.
    pub max_pds: u32,
    /// The most entries in a CQ.
    pub max_cq_entries: usize,
    /// The most receives on a QP.
    pub max_receives: usize,
    /// The most bytes in a region.
    pub max_region_size: usize,
    /// The completion event queues that were created.
    pub event_queues: u8,
    /// The adapter's code for its default congestion control.
    pub congestion_control: u8,
    /// Whether it has compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Whether large regions can do without one contiguous table.
    pub multi_level_mtt: bool,
    /// Whether it offers [`DeviceOptions::extended_doorbells`].
    pub extended_doorbells: bool,
    /// The key that names bus addresses in any protection domain.
    pub dma_key: DmaKey,
    /// Its protocol.
    pub mode: Mode,
    /// The entries in its GID table. Zero in iWARP mode.
    pub max_gids: u16,
    /// The most address handles. Zero in iWARP mode.
    pub max_address_handles: u32,
}

pub(super) fn read_mac(machine: &impl Machine) -> [u8; 6] {
    let [.., mac0, mac1] = machine.read32(register::MAC_HIGH).to_be_bytes();
    let [mac2, mac3, mac4, mac5] = machine.read32(register::MAC_LOW).to_be_bytes();
    [mac0, mac1, mac2, mac3, mac4, mac5]
}

impl Info {
    pub(super) fn decode(
        machine: &impl Machine,
        [first, second]: Answer,
        firmware_version: u32,
        options: &DeviceOptions,
    ) -> Result<Self> {
        let first = Capabilities0::from_bits(first);
        let second = Capabilities1::from_bits(second);
        let flags = DeviceFlags::from_bits_truncate(first.flags());
        let qps = u32::from(second.qp_blocks()) * QPS_PER_BLOCK;
        if qps == 0 {
            return Err(Error::Garbage("that it has no QPs"));
        }
        // Number 0 is never used.
        let usable = |count: u32| count.min(NUMBER_LIMIT) - 1;
        let max_region_size = 1usize.checked_shl(first.log_max_mr_size().into());
        let mode = Mode::read(machine)?;
        let is_roce = mode == Mode::RoceV2;
        let address_handles = 1u32.checked_shl(first.log_address_handles().into());
        Ok(Self {
            mode,
            max_gids: u16::from(is_roce) << first.log_gids(),
            max_address_handles: u32::from(is_roce) * usable(address_handles.unwrap_or(u32::MAX)),
            hardware_version: machine.read32(register::VERSION),
            firmware_version,
            mac: read_mac(machine),
            max_qps: usable(qps),
            max_cqs: usable(qps * CQS_PER_QP),
            max_regions: usable(qps * MRS_PER_QP),
            max_pds: usable(MAX_PDS),
            max_cq_entries: 1 << first.log_max_cq().min(MAX_LOG_CQ),
            max_receives: 1 << first.log_max_rq().min(MAX_LOG_RQ),
            max_region_size: max_region_size.unwrap_or(usize::MAX),
            event_queues: options.event_queues,
            congestion_control: second.congestion_control(),
            atomics: flags.contains(DeviceFlags::ATOMICS),
            multi_level_mtt: flags.contains(DeviceFlags::MULTI_LEVEL_MTT),
            extended_doorbells: flags.contains(DeviceFlags::EXTENDED_DOORBELLS),
            dma_key: DmaKey(second.local_dma_key()),
        })
    }
}

/// A count of each kind of object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Objects {
    /// Queue pairs.
    pub qps: usize,
    /// Completion queues.
    pub cqs: usize,
    /// Regions of all kinds.
    pub regions: usize,
    /// Protection domains.
    pub pds: usize,
    /// Address handles.
    pub address_handles: usize,
}

/// The adapter's own counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests to send.
    pub send_requests: u64,
    /// What went out.
    pub sent: Traffic,
    /// What came in.
    pub received: Traffic,
}

/// The counters of one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Packets.
    pub packets: u64,
    /// Bytes.
    pub bytes: u64,
    /// Packets dropped.
    pub drops: u64,
    /// Packets dropped by the limit on bytes per second.
    pub byte_rate_drops: u64,
    /// Packets dropped by the limit on packets per second.
    pub packet_rate_drops: u64,
}

impl Traffic {
    fn decode(stats: TrafficStats) -> Self {
        Self {
            packets: stats.packets,
            bytes: stats.bytes,
            drops: stats.drops,
            byte_rate_drops: stats.byte_rate_drops,
            packet_rate_drops: stats.packet_rate_drops,
        }
    }
}

impl<M: Machine> Device<M> {
    /// Reads the adapter's counters.
    pub fn counters(&self) -> Pending<Counters> {
        Pending::start(|| {
            let output = Memory::allocate(self.machine(), OUTPUT_SIZE)?;
            let query = Query {
                output: output.bus(),
                output_length: OUTPUT_SIZE as u32,
                ..Query::default()
            };
            let command = Command::common(CommonOpcode::GetStats, query);
            let held = output.share(self.machine().bus_domain())?;
            Ok(self.context().request(command, held, move |_| {
                let stats: Stats = output.read_value(0)?;
                if stats.header.magic != OUTPUT_MAGIC {
                    return Err(Error::Garbage("counters without their header"));
                }
                Ok(Counters {
                    send_requests: stats.send_requests,
                    sent: Traffic::decode(stats.sent),
                    received: Traffic::decode(stats.received),
                })
            }))
        })
    }
}
