//! Completion queues and their arming.

use erdma::abi::command::CreateCq;
use erdma::abi::completion::{AsyncType, Cqe, CqeHeader, QueueType, Syndrome};
use erdma::abi::doorbell::CqDoorbell;
use erdma::abi::limits::CQE_SIZE;
use erdma::abi::roce::DatagramSource;
use zerocopy::IntoBytes;

use super::doorbell_pages::Owner;
use super::ring::{OwnerRing, PageList, Ring, RingLayout, join};
use super::{Device, LOG_MAX_CQ};
use crate::memory::Memory;
use crate::violation::{Checked, breach, require};

/// Doorbells and events carry 24 bits of a CQ's indexes.
pub(super) const INDEX_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Arming {
    Disarmed,
    Solicited,
    Any,
}

/// What a CQE says, besides its queue and its place.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pub opcode: u8,
    pub syndrome: Syndrome,
    pub length: u32,
    pub immediate: [u8; 4],
    pub solicited: bool,
    pub source: DatagramSource,
}

impl Delivery {
    pub fn new(opcode: u8, syndrome: Syndrome, length: u32) -> Self {
        let solicited = syndrome != Syndrome::Success;
        Self {
            opcode,
            syndrome,
            length,
            immediate: [0; 4],
            solicited,
            source: DatagramSource::new(),
        }
    }
}

pub(super) struct Cq {
    pub entries: OwnerRing,
    pub eqn: u32,
    pub doorbells: Owner,
    /// How many work queues complete here.
    pub users: u32,
    /// Whether it has failed, and so loses every completion.
    broken: bool,
    arming: Arming,
    /// The producer index just after the newest solicited entry.
    after_solicited: u32,
}

impl Cq {
    pub fn new(ring: Ring, eqn: u32, doorbells: Owner) -> Self {
        let entries = OwnerRing::new(ring);
        Self {
            entries,
            eqn,
            doorbells,
            users: 0,
            broken: false,
            arming: Arming::Disarmed,
            after_solicited: 0,
        }
    }

    /// Appends an entry, and says whether it calls for an event.
    pub fn push(&mut self, memory: &Memory, entry: &[u8], solicited: bool) -> Checked<bool> {
        self.entries.push(memory, entry)?;
        if solicited {
            self.after_solicited = self.entries.producer;
        }
        Ok(self.fire(solicited))
    }

    /// Takes a doorbell, and says whether entries that the driver has not read call for an event.
    pub fn arm(&mut self, doorbell: CqDoorbell) -> bool {
        if !doorbell.arm() {
            return false;
        }
        let narrow = doorbell.solicited_only() && self.arming != Arming::Any;
        self.arming = if narrow {
            Arming::Solicited
        } else {
            Arming::Any
        };
        let since = |index: u32| self.entries.producer.wrapping_sub(index) & INDEX_MASK;
        let unread = since(doorbell.consumer());
        unread > 0 && self.fire(since(self.after_solicited) < unread)
    }

    fn fire(&mut self, solicited: bool) -> bool {
        let fires = self.arming == Arming::Any || self.arming == Arming::Solicited && solicited;
        if fires {
            self.arming = Arming::Disarmed;
        }
        fires
    }
}

impl Device {
    pub(super) fn create_cq(&mut self, command: CreateCq) -> Checked {
        let CreateCq { shape, mtt, .. } = command;
        let log_depth = shape.log_depth();
        require!(
            log_depth <= LOG_MAX_CQ,
            Command,
            "a CQ cannot have 2^{log_depth} entries"
        );
        let eqn = mtt.eqn().into();
        self.eqs.get(eqn)?;
        let doorbells = match mtt.extended_doorbell() {
            true => self.doorbell_pages.owner_for_cq(command.doorbell_page)?,
            false => Owner::Shared,
        };
        let address = [join(command.address_low, command.address_high)];
        let layout = RingLayout {
            depth: 1 << log_depth,
            entry_size: CQE_SIZE,
            page_shift: shape.page_shift(),
            first_page_offset: command.first_page_offset.into(),
            page_count: mtt.page_count().into(),
            pages: match mtt.level() {
                0 => PageList::Inline(&address),
                _ => PageList::Table(address[0]),
            },
            record: command.record,
        };
        let ring = Ring::new(&self.memory, layout)?;
        self.cqs.insert(shape.cqn(), Cq::new(ring, eqn, doorbells))
    }

    pub(super) fn destroy_cq(&mut self, cqn: u32) -> Checked {
        require!(
            self.cqs.get(cqn)?.users == 0,
            Number,
            "a QP still uses CQ {cqn}"
        );
        let cq = self.cqs.remove(cqn)?;
        let intact = cq.entries.ring.check_intact(&self.memory);
        self.note(intact.map_err(|breach| breach.on(format_args!("destroying CQ {cqn}"))));
        Ok(())
    }

    pub fn cq_numbers(&self) -> Vec<u32> {
        self.cqs.numbers().collect()
    }

    pub fn break_cq(&mut self, cqn: u32) {
        if let Some(cq) = self.cqs.find_mut(cqn) {
            cq.broken = true;
            self.post_async(AsyncType::Cq, cqn);
        }
    }

    pub(super) fn ring_cq(&mut self, doorbell: CqDoorbell, rung_by: Owner) -> Checked {
        let cqn = doorbell.cqn();
        let cq = self
            .cqs
            .find_mut(cqn)
            .ok_or_else(|| breach!(Doorbell, "there is no CQ {cqn}"))?;
        require!(
            cq.doorbells == rung_by,
            Doorbell,
            "CQ {cqn} was rung in another's page"
        );
        if cq.arm(doorbell) {
            let (eqn, producer) = (cq.eqn, cq.entries.producer);
            self.post_cq_event(eqn, cqn, producer);
        }
        Ok(())
    }

    /// Writes the CQE for entry `index` of one of a QP's queues.
    pub(super) fn complete(
        &mut self,
        cqn: u32,
        (qpn, queue, index): (u32, QueueType, u16),
        delivery: Delivery,
    ) {
        let cq = self
            .cqs
            .find_mut(cqn)
            .expect("a CQ outlives the QPs that use it");
        if cq.broken {
            return;
        }
        let header = CqeHeader::new()
            .with_owner(cq.entries.owner())
            .with_opcode(delivery.opcode)
            .with_queue_type(queue as u8)
            .with_syndrome(delivery.syndrome as u8);
        let entry = Cqe {
            header: header.into_bits().into(),
            index: u32::from(index).into(),
            qpn: qpn.into(),
            immediate: delivery.immediate,
            length: delivery.length.into(),
            datagram: delivery.source.into_bits().into(),
            ..Cqe::default()
        };
        self.counters.cqes += 1;
        match cq.push(&self.memory, entry.as_bytes(), delivery.solicited) {
            Ok(false) => {}
            Ok(true) => {
                let (eqn, producer) = (cq.eqn, cq.entries.producer);
                self.post_cq_event(eqn, cqn, producer);
            }
            Err(breach) => {
                self.report(breach.on(format_args!("CQ {cqn}")));
                self.post_async(AsyncType::Cq, cqn);
            }
        }
    }
}
