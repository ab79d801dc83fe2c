//! Creating a QP.

use super::receive::ReceiveQueue;
use super::send::{SendQueue, Slots};
use super::state::Status;
use super::{Kind, Legacy, Qp, QpHandle, SharedSendRing, WideIds};
use crate::abi::command::{CreateQp, RdmaOpcode, RingCq, RingMtt, RingShape};
use crate::abi::limits::{
    MAX_INLINE_PAGES, MAX_QP_PAGE_SHIFT, MAX_SQ_WQEBBS, MAX_WQEBBS_PER_WQE, MIN_PAGE_SHIFT,
};
use crate::abi::roce::QpKind;
use crate::abi::work::WqeHeader;
use crate::doorbell::Doorbell;
use crate::lifecycle::{Command, Object};
use crate::memory::mtt::RingPages;
use crate::memory::ring::Ring;
use crate::{CqHandle, Device, Error, Machine, Memory, Mode, Pd, Pending, Result};
use alloc::sync::Arc;

/// The places of the two rings in each pair of fields of [`CreateQp`].
const SQ: usize = 0;
const RQ: usize = 1;

enum SendRing {
    Private(usize),
    Shared(SharedSendRing),
}

/// How to create a [`Qp`]. Sizes are rounded up to powers of two.
pub struct QpOptions {
    send_ring: SendRing,
    send_memory: Option<Memory>,
    receives: usize,
    receive_memory: Option<Memory>,
    receive_cq: Option<CqHandle>,
    qkey: Option<u32>,
    is_gsi: bool,
    signals_all: bool,
}

impl QpOptions {
    /// A QP with a send ring of `send_wqebbs`, of which a request takes one to four, and room for
    /// `receives`.
    pub fn new(send_wqebbs: usize, receives: usize) -> Self {
        Self::with_send_ring(SendRing::Private(send_wqebbs), receives)
    }

    /// A QP that takes turns on a shared send ring, with room for `receives`.
    pub fn sharing(ring: &SharedSendRing, receives: usize) -> Self {
        Self::with_send_ring(SendRing::Shared(ring.clone()), receives)
    }

    fn with_send_ring(send_ring: SendRing, receives: usize) -> Self {
        Self {
            send_ring,
            send_memory: None,
            receives,
            receive_memory: None,
            receive_cq: None,
            qkey: None,
            is_gsi: false,
            signals_all: false,
        }
    }

    /// Puts a private send ring, of 32 bytes a WQEBB, in `memory`, which no region may cover.
    /// Creating a QP that is [`sharing`](Self::sharing) then fails.
    ///
    /// Adjacent frames, as from [`Memory::allocate_runs`], make large pages of up to 1 MiB. That
    /// holds for a receive ring and a shared ring too.
    #[must_use]
    pub fn send_memory(mut self, memory: Memory) -> Self {
        self.send_memory = Some(memory);
        self
    }

    /// Puts the receive ring, of 32 bytes an entry, in `memory`, which no region may cover.
    #[must_use]
    pub fn receive_memory(mut self, memory: Memory) -> Self {
        self.receive_memory = Some(memory);
        self
    }

    /// Makes every request [`signalled`](crate::Request::signalled).
    #[must_use]
    pub fn signal_all(mut self) -> Self {
        self.signals_all = true;
        self
    }

    /// Completes receives on a CQ of their own.
    #[must_use]
    pub fn receive_cq(mut self, cq: &CqHandle) -> Self {
        self.receive_cq = Some(cq.clone());
        self
    }

    /// Makes a QP for datagrams, which is ready to send at once and takes those that have `qkey`.
    /// RoCEv2 mode only. See [`Request::send_to`](crate::Request::send_to) and
    /// [`Cq::poll_datagram`](crate::Cq::poll_datagram).
    #[must_use]
    pub fn datagram(mut self, qkey: u32) -> Self {
        self.qkey = Some(qkey);
        self
    }

    /// The same for the general services QP, number 1, unless a connection manager has it.
    #[must_use]
    pub fn general_services(mut self, qkey: u32) -> Self {
        self.is_gsi = true;
        self.datagram(qkey)
    }

    /// The CQ entries that the QP reserves: one for each WQEBB and each receive, since a flush
    /// completes every request.
    pub fn cq_entries(&self) -> usize {
        send_depth(self.send_wqebbs()).saturating_add(depth(self.receives))
    }

    fn send_wqebbs(&self) -> usize {
        match &self.send_ring {
            SendRing::Private(wqebbs) => *wqebbs,
            SendRing::Shared(shared) => shared.ring.depth(),
        }
    }
}

fn depth(entries: usize) -> usize {
    entries.checked_next_power_of_two().unwrap_or(usize::MAX)
}

fn send_depth(wqebbs: usize) -> usize {
    depth(wqebbs.max(MAX_WQEBBS_PER_WQE))
}

/// Fills in one ring's fields. `number` is the QPN for the SQ, and the PD for the RQ.
fn describe(
    body: &mut CreateQp,
    side: usize,
    number: u32,
    cq: &CqHandle,
    ring: &Ring,
    pages: &RingPages,
) {
    let [first, more @ ..] = pages.mtt.addresses;
    body.shape[side] = RingShape::new()
        .with_number(number)
        .with_log_depth(ring.log_depth().into());
    body.cq[side] = RingCq::new()
        .with_cqn(cq.number())
        .with_page_shift(pages.page_shift - MIN_PAGE_SHIFT);
    body.mtt[side] = RingMtt::new()
        .with_level(pages.mtt.level())
        .with_first_page_offset(pages.offset >> MIN_PAGE_SHIFT)
        .with_page_count(pages.count);
    body.address[side] = first;
    body.more_pages[side] = more;
}

impl<M: Machine> Device<M> {
    /// Creates an idle QP that completes on `cq`, or fails with [`Error::CqFull`].
    pub fn create_qp(&self, pd: &Pd, cq: &CqHandle, options: QpOptions) -> Pending<Qp<M>> {
        Pending::start(|| self.start_qp(pd, cq, options))
    }

    fn start_qp(&self, pd: &Pd, send_cq: &CqHandle, options: QpOptions) -> Result<Pending<Qp<M>>> {
        let (machine, context) = (self.machine(), self.context());
        let receive_cq = options.receive_cq.as_ref().unwrap_or(send_cq);
        for owner in [
            &pd.context,
            &send_cq.object.context,
            &receive_cq.object.context,
        ] {
            self.check_own(owner)?;
        }
        let kind = match (self.info().mode, options.qkey) {
            (Mode::Iwarp, None) => Kind::Iwarp,
            (Mode::Iwarp, Some(_)) => return Err(Error::Unsupported("datagrams in iWARP mode")),
            (Mode::RoceV2, None) => Kind::Roce,
            (Mode::RoceV2, Some(qkey)) => Kind::Datagram { qkey },
        };
        let numbers = if options.is_gsi {
            &self.gsi_number
        } else {
            &self.qp_numbers
        };
        let number = Arc::new(numbers.take()?);
        let qpn = number.value;
        let (sends, send_mtt) =
            self.build_send_queue(options.send_ring, options.send_memory, qpn, kind)?;
        let (receives, receive_mtt) =
            self.build_receive_queue(options.receives, options.receive_memory)?;
        let legacy = Arc::new(Legacy {
            send_room: send_cq.reserve(sends.ring.depth(), &number)?,
            receive_room: receive_cq.reserve(receives.ring.depth(), &number)?,
        });
        let send_doorbell = Doorbell::new(machine, context, self.doorbells.sq(qpn))?;
        let receive_doorbell = Doorbell::new(machine, context, self.doorbells.rq(qpn))?;
        let records = [&send_doorbell, &receive_doorbell].map(|bell| bell.record.clone());

        let mut body = CreateQp {
            record: [records[SQ].bus(), records[RQ].bus()],
            sq_doorbell_page: self.doorbells.pages().sq(),
            rq_doorbell_page: self.doorbells.pages().rq(),
            kind: options.qkey.map_or(QpKind::Reliable, |_| QpKind::Datagram) as u32,
            ..CreateQp::default()
        };
        describe(&mut body, SQ, qpn, send_cq, &sends.ring, &send_mtt);
        describe(
            &mut body,
            RQ,
            pd.number(),
            receive_cq,
            &receives.ring,
            &receive_mtt,
        );
        body.cq[SQ].set_extended_doorbells(self.doorbells.is_extended());

        let page_shifts = [send_mtt.page_shift, receive_mtt.page_shift];
        let rings = (
            sends.ring.backing(),
            receives.ring.backing(),
            sends.seat.clone(),
            sends.holds.clone(),
            receives.holds.clone(),
        );
        let parents = (
            pd.clone(),
            send_cq.clone(),
            receive_cq.clone(),
            self.doorbells.clone(),
        );
        let held = (
            rings,
            send_mtt,
            receive_mtt,
            records,
            legacy.clone(),
            parents,
        );
        let object = Object::new(context, Command::rdma(RdmaOpcode::DestroyQp, qpn), held);
        let create = Command::rdma(RdmaOpcode::CreateQp, body);
        let (info, batches_receives) = (self.info().clone(), self.batches_receives);
        Ok(object.create_then(
            create,
            kind.first_commands(qpn),
            move |object, [cookie, _]| Qp {
                sends,
                receives,
                identity: WqeHeader::new()
                    .with_qpn(qpn)
                    .with_signalled(options.signals_all),
                last_send: legacy.send_room.start(),
                last_receive: legacy.receive_room.start(),
                has_atomics: info.atomics,
                batches_receives,
                page_shifts,
                ids: WideIds::default(),
                dma_key: info.dma_key,
                send_doorbell,
                receive_doorbell,
                handle: QpHandle {
                    object: Arc::downgrade(&object),
                    status: Arc::new(Status::new(kind.first_state())),
                    kind,
                    number: qpn,
                    cookie: cookie as u32,
                    congestion_control: info.congestion_control,
                },
                legacy,
                object,
            },
        ))
    }

    fn build_send_queue(
        &self,
        ring: SendRing,
        memory: Option<Memory>,
        qp_number: u32,
        kind: Kind,
    ) -> Result<(SendQueue, Arc<RingPages>)> {
        match ring {
            SendRing::Private(wqebbs) => {
                let (ring, mtt, slots) = self.build_send_ring(wqebbs, memory)?;
                Ok((SendQueue::new(ring, slots, None, kind), mtt))
            }
            SendRing::Shared(_) if memory.is_some() => Err(Error::Invalid(
                "a QP that shares a send ring cannot have send memory: give it to the shared ring",
            )),
            SendRing::Shared(shared) => {
                self.check_own(&shared.context)?;
                let seat = Some(shared.seat(qp_number));
                Ok((
                    SendQueue::new(shared.ring, Slots::new(1)?, seat, kind),
                    shared.mtt,
                ))
            }
        }
    }

    pub(super) fn build_send_ring(
        &self,
        wqebbs: usize,
        memory: Option<Memory>,
    ) -> Result<(Ring, Arc<RingPages>, Slots)> {
        Error::check_limit("WQEBBs in a send ring", wqebbs, MAX_SQ_WQEBBS)?;
        let ring = Ring::new(self.machine(), send_depth(wqebbs), memory)?;
        let mtt = RingPages::new(self.machine(), &ring, MAX_INLINE_PAGES, MAX_QP_PAGE_SHIFT)?;
        let slots = Slots::new(ring.depth())?;
        Ok((ring, Arc::new(mtt), slots))
    }

    fn build_receive_queue(
        &self,
        receives: usize,
        memory: Option<Memory>,
    ) -> Result<(ReceiveQueue, RingPages)> {
        Error::check_limit("receives on a QP", receives, self.info().max_receives)?;
        let ring = Ring::new(self.machine(), depth(receives), memory)?;
        let mtt = RingPages::new(self.machine(), &ring, MAX_INLINE_PAGES, MAX_QP_PAGE_SHIFT)?;
        Ok((ReceiveQueue::new(ring)?, mtt))
    }
}
