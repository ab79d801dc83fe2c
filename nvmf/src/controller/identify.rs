//! The Identify command (NVMe 1.4, section 5.15). Each field carries its name in the specification.

use alloc::vec::Vec;

use super::Target;
use super::abort::MAX_ABORTS;
use super::events::MAX_EVENT_REQUESTS;
use super::logs::ErrorLog;
use super::properties::VERSION;
use super::record::Record;
use super::state::{Controller, ControllerKey};
use crate::io::{MAX_COPY_BLOCKS, MAX_COPY_RANGES, MAX_FUSED_BLOCKS};
use crate::reservation::Offer;
use crate::wire::codes::{ALL_NAMESPACES, identify};
use crate::wire::{Command, DISCOVERY_NQN, Status};
use crate::{
    Access, IN_CAPSULE_BYTES, MAX_ANA_GROUPS, MAX_NAMESPACES, MAX_QUEUE_DEPTH, MAX_TRANSFER,
    Namespace, Subsystem, Transport,
};

pub(super) const FIRMWARE_REVISION: &str = env!("CARGO_PKG_VERSION");

const SIZE: usize = 4096;
/// In units of 100 ms. Linux tries five more times, so it rides out a fault of 15 s.
const RETRY_DELAY: u16 = 30;
/// In microseconds: how long a host should wait for a shutdown, which flushes the drives.
const SHUTDOWN_LATENCY: u32 = 60_000_000;
/// CQT, in milliseconds: how long after a keep-alive time-out a controller's commands can still take
/// effect. A host waits so long before it sends them again. The timer's period is well within it,
/// and later commands are ordered behind what a drive already holds.
const QUIESCE_TIME: u16 = 1000;
/// Another appliance cannot order its commands behind ours, so here the host must also outwait the
/// 26 s after which a drive's command has ended or the drive has been reset.
const SHARED_QUIESCE_TIME: u16 = QUIESCE_TIME + 26_000;

impl Target {
    pub(super) fn identify(
        &mut self,
        key: ControllerKey,
        command: &Command,
    ) -> Result<Vec<u8>, Status> {
        let selector = command.dword::<10>() as u8;
        if selector == identify::CONTROLLER {
            self.decide_in_capsule(key);
        }
        let controller = &self.controllers[&key];
        let subsystem = key.subsystem.map(|key| &self.subsystems[&key].offer);
        let (view, id) = (&*controller.view, command.namespace.get());
        let is_nvm = command.dword::<11>() >> 24 == 0;
        match (selector, subsystem) {
            (identify::CONTROLLER, None) => Ok(discovery_controller(controller)),
            (identify::CONTROLLER, Some(subsystem)) => Ok(io_controller(controller, subsystem)),
            (identify::NAMESPACE, Some(_)) => {
                let describe = |it| namespace(it, self.ledger.offer(it));
                Ok(valid_namespace(view, id)?.map_or_else(empty, describe))
            }
            (identify::ACTIVE_NAMESPACES, Some(_)) => {
                let list = active_namespaces(view, id)?;
                self.note_listing(key, id);
                Ok(list)
            }
            (identify::NAMESPACE_DESCRIPTORS, Some(_)) => controller.namespace(id).map(descriptors),
            // Zeroes say that the command set adds no limit.
            (identify::COMMAND_SET_CONTROLLER, Some(_)) if is_nvm => Ok(empty()),
            (identify::COMMAND_SET_NAMESPACE, Some(_)) if is_nvm => {
                valid_namespace(view, id).map(|_| empty())
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }
}

fn empty() -> Vec<u8> {
    Record::new(SIZE).finish()
}

fn highest_valid_id(view: &[Namespace]) -> u32 {
    view.last().map_or(0, |last| last.id).max(MAX_NAMESPACES)
}

/// `None` for an id that is valid but not in use.
fn valid_namespace(view: &[Namespace], id: u32) -> Result<Option<&Namespace>, Status> {
    if (1..=highest_valid_id(view)).contains(&id) {
        Ok(Namespace::find(view, id))
    } else {
        Err(Status::INVALID_NAMESPACE)
    }
}

fn any_controller(controller: &Controller, nqn: &str, serial: &str, model: &str) -> Record {
    const SGLS: u32 = 1;
    const KEYED_SGLS: u32 = 1 << 2;
    const OFFSET_SGLS: u32 = 1 << 20;
    const TRANSPORT_SGLS: u32 = 1 << 21;
    let in_capsule = controller.has_in_capsule_data();
    let sgls = match controller.host.transport {
        Transport::Rdma if in_capsule => KEYED_SGLS | OFFSET_SGLS,
        Transport::Rdma => KEYED_SGLS,
        Transport::Tcp => TRANSPORT_SGLS | OFFSET_SGLS,
    };
    let capsule = Command::SIZE as u32 + if in_capsule { IN_CAPSULE_BYTES } else { 0 };
    let mut record = Record::new(SIZE);
    record
        .text(4, 20, serial) // SN
        .text(24, 40, model) // MN
        .text(64, 8, FIRMWARE_REVISION) // FR
        .u8(77, (MAX_TRANSFER / 4096).ilog2() as u8) // MDTS
        .u16(78, controller.id) // CNTLID
        .u32(80, VERSION) // VER
        .u32(92, controller.supported_notices()) // OAES
        .u8(259, MAX_EVENT_REQUESTS - 1) // AERL
        .u16(320, 1) // KAS: 100 ms
        .u16(386, QUIESCE_TIME) // CQT, from NVMe 2.1
        .u16(514, MAX_QUEUE_DEPTH) // MAXCMD
        .u32(536, SGLS | sgls) // SGLS
        .nqn(768, nqn) // SUBNQN
        .u32(1792, capsule / 16) // IOCCSZ
        .u32(1796, 1) // IORCSZ
        .u8(1803, 1); // MSDBD
    record
}

fn discovery_controller(controller: &Controller) -> Vec<u8> {
    any_controller(controller, DISCOVERY_NQN, "discovery", "Pollux")
        .u8(111, 2) // CNTRLTYPE: discovery
        .u8(261, 0b100) // LPA: offsets and long lengths
        .finish()
}

fn io_controller(controller: &Controller, subsystem: &Subsystem) -> Vec<u8> {
    const COMPARE: u16 = 1;
    const DATASET_MANAGEMENT: u16 = 1 << 2;
    const WRITE_ZEROES: u16 = 1 << 3;
    const RESERVATIONS: u16 = 1 << 5;
    const VERIFY: u16 = 1 << 7;
    const COPY: u16 = 1 << 8;
    const FLUSH_NEEDS_A_NAMESPACE: u8 = 0b100;
    let reservations = if subsystem.shared { 0 } else { RESERVATIONS };
    let quiesce_time = match subsystem.shared {
        true => SHARED_QUIESCE_TIME,
        false => QUIESCE_TIME,
    };
    any_controller(
        controller,
        &subsystem.nqn,
        &subsystem.serial,
        &subsystem.model,
    )
    .u8(76, 0b1011) // CMIC: several ports, several controllers, ANA
    .u32(88, SHUTDOWN_LATENCY) // RTD3E
    .u32(96, 1) // CTRATT: 128-bit host ids
    .u8(111, 1) // CNTRLTYPE: I/O
    .u16(128, RETRY_DELAY) // CRDT1
    .u8(258, MAX_ABORTS - 1) // ACL
    .u8(260, 0b11) // FRMW: one slot, read-only
    .u8(261, 0b111) // LPA: SMART by namespace, effects log, offsets and long lengths
    .u8(262, ErrorLog::ENTRIES as u8 - 1) // ELPE
    .u8(342, 10) // ANATT: seconds, though a change takes no time
    .u8(343, 0b111) // ANACAP: optimized, non-optimized, inaccessible
    .u32(344, MAX_ANA_GROUPS) // ANAGRPMAX
    .u32(348, MAX_ANA_GROUPS) // NANAGRPID
    .u16(386, quiesce_time) // CQT
    .u8(512, 0x66) // SQES: 64 bytes
    .u8(513, 0x44) // CQES: 16 bytes
    .u32(516, highest_valid_id(&controller.view)) // NN
    .u16(
        520,
        COMPARE | DATASET_MANAGEMENT | WRITE_ZEROES | reservations | VERIFY | COPY,
    ) // ONCS
    .u16(522, (!subsystem.shared).into()) // FUSES: Compare and Write
    .u8(
        525,
        FLUSH_NEEDS_A_NAMESPACE | u8::from(controller.has_write_cache),
    ) // VWC
    .u16(532, MAX_FUSED_BLOCKS - 1) // ACWU
    .u16(534, 1) // OCFS: descriptor format 0
    .u32(540, MAX_NAMESPACES) // MNAN
    .finish()
}

fn namespace(namespace: &Namespace, offer: Offer) -> Vec<u8> {
    const READS_ZEROES_AND_WRITE_ZEROES_DEALLOCATES: u8 = 0b1001;
    let deallocation = if namespace.deallocates_to_zero {
        READS_ZEROES_AND_WRITE_ZEROES_DEALLOCATES
    } else {
        0
    };
    /// All six types, and the newer meaning of Ignore Existing Key.
    const RESERVATIONS: u8 = 0xfe;
    const PERSIST_THROUGH_POWER_LOSS: u8 = 1;
    let reservations = match offer {
        Offer::Nothing => 0,
        Offer::Volatile => RESERVATIONS,
        Offer::Persistent => RESERVATIONS | PERSIST_THROUGH_POWER_LOSS,
    };
    let is_reachable = namespace.access != Access::Inaccessible;
    const ATOMIC_SIZES_AND_OPTIMAL_SIZES: u8 = 1 << 1 | 1 << 4;
    let shape = namespace.shape;
    let features = u8::from(shape != Default::default()) * ATOMIC_SIZES_AND_OPTIMAL_SIZES;
    Record::new(SIZE)
        .u64(0, namespace.blocks) // NSZE
        .u64(8, namespace.blocks) // NCAP
        .u64(16, if is_reachable { namespace.blocks } else { 0 }) // NUSE
        .u8(24, features) // NSFEAT
        .u8(30, 1) // NMIC: shared
        .u8(31, reservations) // RESCAP
        .u8(33, deallocation) // DLFEAT
        .u16(34, shape.physical) // NAWUN
        .u16(36, shape.physical) // NAWUPF, which Linux takes for the physical block
        .u16(40, shape.physical) // NABSN
        .u16(44, shape.physical) // NABSPF
        .u16(64, shape.preferred) // NPWG
        .u16(66, shape.preferred) // NPWA
        .u16(68, shape.preferred) // NPDG
        .u16(70, shape.preferred) // NPDA
        .u16(72, shape.optimal) // NOWS
        .u16(74, MAX_COPY_BLOCKS) // MSSRL
        .u32(76, MAX_COPY_BLOCKS.into()) // MCL
        .u8(80, (MAX_COPY_RANGES - 1) as u8) // MSRC
        .u32(92, namespace.ana_group) // ANAGRPID
        .u8(99, namespace.read_only.into()) // NSATTR
        .bytes(104, &namespace.nguid) // NGUID
        .u8(130, namespace.block_shift) // LBADS of format 0
        .finish()
}

fn active_namespaces(view: &[Namespace], after: u32) -> Result<Vec<u8>, Status> {
    if after >= ALL_NAMESPACES - 1 {
        return Err(Status::INVALID_NAMESPACE);
    }
    let mut record = Record::new(SIZE);
    let ids = view
        .iter()
        .map(|namespace| namespace.id)
        .filter(|&id| id > after);
    for (offset, id) in (0..SIZE).step_by(4).zip(ids) {
        record.u32(offset, id);
    }
    Ok(record.finish())
}

fn descriptors(namespace: &Namespace) -> Vec<u8> {
    const NGUID: u8 = 2;
    const UUID: u8 = 3;
    const COMMAND_SET: u8 = 4;
    let list: [(u8, &[u8]); 3] = [
        (UUID, &namespace.uuid),
        (NGUID, &namespace.nguid),
        (COMMAND_SET, &[0]),
    ];
    let mut record = Record::new(SIZE);
    let mut offset = 0;
    for (kind, value) in list {
        record
            .u8(offset, kind)
            .u8(offset + 1, value.len() as u8)
            .bytes(offset + 4, value);
        offset += 4 + value.len();
    }
    record.finish()
}
