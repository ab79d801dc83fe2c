//! The general services QP, which carries connection management's messages.

use super::Hosts;
use super::message::{self, Bytes};
use crate::abi::roce::{GSI_QPN, IPV4_HEADER_OFFSET, ROUTING_HEADER_SIZE};
use crate::{
    Access, AddressHandle, Cq, CqOptions, Device, Error, Machine, Memory, Pd, Pending, Qp,
    QpOptions, Queue, Recipient, Region, Request, ResetQp, Result,
};
use alloc::{boxed::Box, collections::VecDeque};
use smoltcp::wire::Ipv4Packet;

pub(super) const QKEY: u32 = 0x8001_0000;
/// A datagram that finds no buffer is lost, and its sender repeats it after a second or more.
pub(super) const RECEIVES: usize = 128;
const SENDS: usize = 64;
const SEND_BYTES: usize = SENDS * message::SIZE;
const WQEBBS_PER_SEND: usize = 2;
const PACKET_SIZE: usize = ROUTING_HEADER_SIZE + message::SIZE;
const LARGEST_DATAGRAM: u32 = 4096;

/// The QP, without the type of its machine.
pub(super) trait Mailbox: Send {
    /// Whether [`receive`](Self::receive) has something to do.
    fn needs_turn(&self) -> bool;
    /// The next message. It also retires sends, and revives a QP that has stopped.
    fn receive(&mut self) -> Result<Option<(Hosts, Bytes)>>;
    /// Returns false if there is no room now.
    fn send(&mut self, to: &AddressHandle, message: &Bytes) -> bool;
    fn ring(&mut self);
    /// Whether every send is outstanding.
    fn is_full(&self) -> bool;
    /// Starts to revive the QP, which the adapter has stopped.
    fn restart(&mut self);
    fn cq_number(&self) -> u32;
}

enum Stage<M> {
    Running(Box<Qp<M>>),
    Resetting(Pending<ResetQp<M>>),
    Restarting(Pending<Qp<M>>),
    Failed(Error),
}

pub(super) struct Gsi<M> {
    stage: Stage<M>,
    cq: Cq<M>,
    buffers: Buffers,
    /// The address of each send that has not completed, oldest first.
    in_flight: VecDeque<AddressHandle>,
    sent: usize,
    /// Whether the adapter has stopped the QP since its restart began.
    has_relapsed: bool,
}

/// Those for sending, and then those for receiving.
struct Buffers {
    memory: Memory,
    region: Region,
    /// Any datagram fits, since one that does not may stop the QP.
    receive_size: usize,
}

impl Buffers {
    fn receive_start(&self, index: u32) -> usize {
        SEND_BYTES + index as usize * self.receive_size
    }

    fn post_receive<M: Machine>(&self, qp: &mut Qp<M>, index: u32) -> Result<()> {
        let range = self.receive_start(index)..self.receive_start(index + 1);
        qp.post_receive(self.region.sge(range)?, index)
    }

    fn start<M: Machine>(&self, mut qp: Qp<M>) -> Result<Stage<M>> {
        (0..RECEIVES as u32).try_for_each(|index| self.post_receive(&mut qp, index))?;
        qp.ring();
        Ok(Stage::Running(Box::new(qp)))
    }
}

/// The QP, its CQ and its buffers, while the adapter makes one after another.
pub(super) enum Making<M> {
    Cq(Pending<Cq<M>>),
    Qp(Cq<M>, Pending<Qp<M>>),
    Region(Cq<M>, Box<Qp<M>>, Memory, Pending<Region>),
    Done,
}

fn qp_options() -> QpOptions {
    QpOptions::new(SENDS * WQEBBS_PER_SEND, RECEIVES).general_services(QKEY)
}

impl<M: Machine> Making<M> {
    pub fn start(device: &Device<M>) -> Self {
        Self::Cq(device.create_cq(CqOptions::new(qp_options().cq_entries())))
    }

    /// Takes the next step, if the adapter has answered the last.
    pub fn advance(&mut self, device: &Device<M>, pd: &Pd) -> Result<Option<Gsi<M>>> {
        *self = match core::mem::replace(self, Self::Done) {
            Self::Cq(mut pending) => match pending.poll().transpose()? {
                Some(cq) => {
                    let qp = device.create_qp(pd, cq.handle(), qp_options());
                    Self::Qp(cq, qp)
                }
                None => Self::Cq(pending),
            },
            Self::Qp(cq, mut pending) => match pending.poll().transpose()? {
                Some(qp) => {
                    let largest = device.mtu().unwrap_or(u32::MAX).min(LARGEST_DATAGRAM) as usize;
                    let receive_size = PACKET_SIZE.max(ROUTING_HEADER_SIZE + largest);
                    let size = SEND_BYTES + RECEIVES * receive_size;
                    let memory = Memory::allocate(device.machine(), size)?;
                    let region = device.register(pd, &memory, ..size, Access::LOCAL_WRITE);
                    Self::Region(cq, Box::new(qp), memory, region)
                }
                None => Self::Qp(cq, pending),
            },
            Self::Region(cq, qp, memory, mut pending) => match pending.poll().transpose()? {
                Some(region) => return Gsi::new(cq, *qp, memory, region).map(Some),
                None => Self::Region(cq, qp, memory, pending),
            },
            Self::Done => return Err(Error::Gone),
        };
        Ok(None)
    }
}

impl<M: Machine> Gsi<M> {
    fn new(cq: Cq<M>, qp: Qp<M>, memory: Memory, region: Region) -> Result<Self> {
        let buffers = Buffers {
            memory,
            receive_size: (region.size() - SEND_BYTES) / RECEIVES,
            region,
        };
        Ok(Self {
            stage: buffers.start(qp)?,
            cq,
            buffers,
            in_flight: VecDeque::with_capacity(SENDS),
            sent: 0,
            has_relapsed: false,
        })
    }

    /// Takes the next step from a QP that has stopped to one that runs.
    fn revive(&mut self) -> Result<()> {
        let stage = &mut self.stage;
        *stage = match core::mem::replace(stage, Stage::Failed(Error::Gone)) {
            Stage::Running(qp) => Stage::Resetting(qp.reset()),
            Stage::Resetting(mut pending) => match pending.poll().transpose()? {
                Some(qp) => Stage::Restarting(qp.restart(&mut self.cq, None)),
                None => Stage::Resetting(pending),
            },
            Stage::Restarting(mut pending) => match pending.poll().transpose()? {
                Some(qp) if core::mem::take(&mut self.has_relapsed) => Stage::Resetting(qp.reset()),
                Some(qp) => {
                    self.in_flight.clear();
                    self.buffers.start(qp)?
                }
                None => Stage::Restarting(pending),
            },
            Stage::Failed(error) => return Err(error),
        };
        Ok(())
    }

    fn next_message(&mut self) -> Result<Option<(Hosts, Bytes)>> {
        for _ in 0..RECEIVES + SENDS {
            let Stage::Running(qp) = &mut self.stage else {
                return self.revive().map(|()| None);
            };
            let Some((completion, sender)) = self.cq.poll_datagram() else {
                break;
            };
            let (Ok(token), Ok(())) = (qp.complete(&completion), completion.status()) else {
                return self.revive().map(|()| None);
            };
            if completion.queue() == Queue::Send {
                // A completion retires the sends before it too.
                let later = self.sent.wrapping_sub(1).wrapping_sub(token as usize) % SENDS;
                self.in_flight
                    .drain(..self.in_flight.len().saturating_sub(later));
                continue;
            }
            let mut packet = [0; PACKET_SIZE];
            let buffers = &self.buffers;
            buffers
                .memory
                .read(buffers.receive_start(token), &mut packet)?;
            buffers.post_receive(qp, token)?;
            let ip = Ipv4Packet::new_unchecked(&packet[IPV4_HEADER_OFFSET..]);
            let (local, peer) = (ip.dst_addr(), ip.src_addr());
            if completion.length() as usize == PACKET_SIZE && !sender.is_ipv6 {
                return Ok(packet
                    .last_chunk()
                    .map(|bytes| (Hosts { local, peer }, *bytes)));
            }
        }
        Ok(None)
    }
}

impl<M: Machine> Mailbox for Gsi<M> {
    fn needs_turn(&self) -> bool {
        match self.stage {
            Stage::Running(_) => !self.cq.is_empty(),
            Stage::Resetting(_) | Stage::Restarting(_) => true,
            Stage::Failed(_) => false,
        }
    }

    fn receive(&mut self) -> Result<Option<(Hosts, Bytes)>> {
        let outcome = self.next_message();
        if let Err(error) = outcome {
            self.stage = Stage::Failed(error);
        }
        outcome
    }

    fn send(&mut self, to: &AddressHandle, message: &Bytes) -> bool {
        let Stage::Running(qp) = &mut self.stage else {
            return false;
        };
        let slot = self.sent % SENDS;
        let start = slot * message::SIZE;
        let mut post = || {
            self.buffers.memory.write(start, message)?;
            let bytes = self.buffers.region.sge(start..start + message.len())?;
            let request = Request::send_to(&bytes, Recipient::new(to, GSI_QPN, QKEY));
            qp.post(request.token(slot as u32).signalled())
        };
        let is_posted = self.in_flight.len() < SENDS && post().is_ok();
        if is_posted {
            self.sent = self.sent.wrapping_add(1);
            self.in_flight.push_back(to.clone());
        }
        is_posted
    }

    fn ring(&mut self) {
        if let Stage::Running(qp) = &mut self.stage {
            qp.ring();
        }
    }

    fn is_full(&self) -> bool {
        self.in_flight.len() == SENDS
    }

    fn restart(&mut self) {
        match self.stage {
            // The first step cannot fail.
            Stage::Running(_) => _ = self.revive(),
            // It may have run already, with the answer not yet taken, and nothing else would tell.
            Stage::Restarting(_) => self.has_relapsed = true,
            Stage::Resetting(_) | Stage::Failed(_) => {}
        }
    }

    fn cq_number(&self) -> u32 {
        self.cq.number()
    }
}
