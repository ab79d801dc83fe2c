//! The least that a driver must do, in pieces that a test can get wrong on purpose.

mod hardware;
mod ring;
pub mod wqe;

use erdma::Machine;
use erdma::abi::command::*;
use erdma::abi::completion::{Aeqe, AsyncType, CommandCqe, Cqe, CqeHeader, Syndrome};
use erdma::abi::doorbell::{self, CqDoorbell, RqDoorbell, SqDoorbell};
use erdma::abi::limits::WQEBB_SIZE;
use erdma::abi::register::*;
use erdma::abi::work::{Rights, Rqe, Sge, Stag, WqeHeader};
use erdma_model::{Fabric, Function, Rule};
use zerocopy::{Immutable, IntoBytes};

pub use hardware::{Buffer, write32, write64};
pub use ring::Ring;

pub const PAGE: usize = erdma::PAGE_SIZE;
/// Every ring has this many entries.
pub const DEPTH: u16 = 128;
pub const PD: u32 = 7;
pub const EQN: u8 = 1;
pub const CQN: u32 = 1;
pub const QPN: u32 = 1;
pub const KEY: u8 = 0x33;
/// The address by which work requests know the start of a region.
pub const START: u64 = 0x7000_0000_0000;

/// A function with its rings. [`Node::new`] also gives it an EQ, a CQ and a QP.
pub struct Node {
    pub function: Function,
    pub command_sq: Ring,
    pub command_cq: Ring,
    pub command_eq: Ring,
    pub aeq: Ring,
    pub eq: Ring,
    pub cq: Ring,
    pub sq: Ring,
    pub rq: Ring,
    /// The QP that `post` and `receive` use.
    pub qpn: u32,
    pub cookie: u32,
    pub rings_command_cq: bool,
    local_dma_key: u32,
    next_mr: u32,
}

/// Two nodes whose QPs are connected.
pub fn pair() -> (Fabric, Node, Node) {
    let (fabric, mut a, mut b) = unconnected_pair();
    connect(&mut a, &mut b);
    (fabric, a, b)
}

pub fn unconnected_pair() -> (Fabric, Node, Node) {
    let fabric = Fabric::new();
    fabric.configure(|settings| settings.remote_fault_is_violation = true);
    let (a, b) = (Node::new(&fabric, 1), Node::new(&fabric, 2));
    (fabric, a, b)
}

pub fn connect(a: &mut Node, b: &mut Node) {
    a.rdma(RdmaOpcode::ModifyQp, a.connection(b)).unwrap();
    b.rdma(RdmaOpcode::ModifyQp, b.connection(a)).unwrap();
}

impl Node {
    /// A function that has not been touched.
    pub fn cold(fabric: &Fabric, id: u8) -> Self {
        let function = fabric.add_function([2, 0, 0, 0, 0, id], 4 << 20);
        let ring = || Ring::new(&function);
        Self {
            command_sq: ring(),
            command_cq: ring(),
            command_eq: ring(),
            aeq: ring(),
            eq: ring(),
            cq: ring(),
            sq: ring(),
            rq: ring(),
            function,
            qpn: QPN,
            cookie: 0,
            rings_command_cq: true,
            local_dma_key: 0,
            next_mr: 0,
        }
    }

    pub fn new(fabric: &Fabric, id: u8) -> Self {
        let mut node = Self::without_qp(fabric, id);
        node.create_qp(node.qp_command(QPN));
        node
    }

    pub fn without_qp(fabric: &Fabric, id: u8) -> Self {
        let mut node = Self::cold(fabric, id);
        node.program();
        write32(&node.function, CONTROL, CONTROL_INIT);
        assert_eq!(node.function.read32(STATUS), STATUS_INIT_DONE);
        let [_, second] = node.rdma(RdmaOpcode::QueryDevice, ()).unwrap();
        node.local_dma_key = Capabilities1::from(second).local_dma_key();
        node.common(CommonOpcode::CreateEq, node.eq_command(EQN))
            .unwrap();
        node.rdma(RdmaOpcode::CreateCq, node.cq_command(CQN))
            .unwrap();
        node
    }

    /// Writes every register that start-up needs.
    pub fn program(&self) {
        for (ring, low, high, record) in [
            (
                &self.command_sq,
                COMMAND_SQ_LOW,
                COMMAND_SQ_HIGH,
                COMMAND_SQ_RECORD,
            ),
            (
                &self.command_cq,
                COMMAND_CQ_LOW,
                COMMAND_CQ_HIGH,
                COMMAND_CQ_RECORD,
            ),
            (
                &self.command_eq,
                COMMAND_EQ_LOW,
                COMMAND_EQ_HIGH,
                COMMAND_EQ_RECORD,
            ),
            (&self.aeq, AEQ_LOW, AEQ_HIGH, AEQ_RECORD),
        ] {
            let [low_half, high_half] = halves(ring.page.bus());
            write32(&self.function, low, low_half);
            write32(&self.function, high, high_half);
            write64(&self.function, record, ring.record.bus());
        }
        for depth in [COMMAND_DEPTH, COMMAND_EQ_DEPTH, AEQ_DEPTH] {
            write32(&self.function, depth, DEPTH.into());
        }
    }

    /// Posts a command whose unused bytes are junk.
    pub fn submit(&mut self, module: Module, opcode: u8, body: &[u8]) {
        let producer = self.command_sq.index.wrapping_add(4);
        let header = CommandHeader::new()
            .with_producer(producer)
            .with_extra_wqebbs(3);
        let header = header.with_module(module as u8).with_opcode(opcode);
        let mut slot = [header.as_bytes(), body].concat();
        slot.resize(4 * WQEBB_SIZE, 0xee);
        self.command_sq.append(&slot);
        self.ring(&self.command_sq, doorbell::COMMAND_SQ, producer.into());
    }

    /// `None` if there is no answer, and `Some(None)` for a refusal.
    pub fn answer(&mut self) -> Option<Option<[u64; 2]>> {
        let entry: CommandCqe = self.command_cq.take_completion()?;
        if self.rings_command_cq && self.command_cq.index.is_multiple_of(DEPTH / 2) {
            let read = CqDoorbell::new().with_consumer(self.command_cq.index.into());
            write64(&self.function, doorbell::COMMAND_CQ, read.into_bits());
        }
        let words = entry
            .results
            .map(|[low, high]| u64::from(high) << 32 | u64::from(low));
        Some((CqeHeader::from(entry.header.get()).syndrome() == 0).then_some(words))
    }

    pub fn rdma(&mut self, op: RdmaOpcode, body: impl IntoBytes + Immutable) -> Option<[u64; 2]> {
        self.submit(Module::Rdma, op as u8, body.as_bytes());
        self.answer().expect("an answer")
    }

    pub fn common(
        &mut self,
        op: CommonOpcode,
        body: impl IntoBytes + Immutable,
    ) -> Option<[u64; 2]> {
        self.submit(Module::Common, op as u8, body.as_bytes());
        self.answer().expect("an answer")
    }

    pub fn ring(&self, ring: &Ring, offset: usize, value: u64) {
        ring.record.put(0, &value);
        write64(&self.function, offset, value);
    }

    pub fn eq_command(&self, eqn: u8) -> EqCommand {
        let [record_low, record_high] = halves(self.eq.record.bus());
        let (ring, log_depth) = (self.eq.page.bus(), DEPTH.ilog2() as u8);
        let kind = EqType::Completion as u8;
        EqCommand {
            ring,
            vector: eqn,
            eqn,
            log_depth,
            kind,
            record_low,
            record_high,
            reserved: 0,
        }
    }

    pub fn cq_command(&self, cqn: u32) -> CreateCq {
        let [address_low, address_high] = halves(self.cq.page.bus());
        CreateCq {
            shape: CqShape::new()
                .with_cqn(cqn)
                .with_log_depth(DEPTH.ilog2() as u8),
            address_low,
            address_high,
            mtt: CqMtt::new().with_eqn(EQN.into()).with_page_count(1),
            record: self.cq.record.bus(),
            ..Default::default()
        }
    }

    pub fn qp_command(&self, qpn: u32) -> CreateQp {
        let shape = RingShape::new().with_log_depth(DEPTH.ilog2() as u16);
        CreateQp {
            shape: [shape.with_number(qpn), shape.with_number(PD)],
            cq: [RingCq::new().with_cqn(CQN); 2],
            address: [self.sq.page.bus(), self.rq.page.bus()],
            mtt: [RingMtt::new().with_page_count(1); 2],
            record: [self.sq.record.bus(), self.rq.record.bus()],
            ..Default::default()
        }
    }

    /// Creates a QP, which `post` and `receive` use from now on.
    pub fn create_qp(&mut self, command: CreateQp) {
        self.cookie = self.rdma(RdmaOpcode::CreateQp, command).unwrap()[0] as u32;
        (self.qpn, self.sq.index, self.rq.index) = (command.shape[0].number(), 0, 0);
    }

    fn transition(&self, state: IwarpState) -> QpTransition {
        QpTransition::new()
            .with_qpn(self.qpn)
            .with_state(state as u8)
    }

    /// The command that connects this node's QP to that of `peer`.
    pub fn connection(&self, peer: &Node) -> ModifyQp {
        let address = |node: &Node| [192, 0, 2, node.function.mac()[5]];
        ModifyQp {
            transition: self.transition(IwarpState::ReadyToSend),
            peer_cookie: peer.cookie,
            remote_address: address(peer),
            local_address: address(self),
            local_port: (self.cookie as u16).into(),
            remote_port: (peer.cookie as u16).into(),
            send_next: self.cookie * 1000,
            receive_next: peer.cookie * 1000,
        }
    }

    pub fn move_to(&mut self, state: IwarpState) -> Option<[u64; 2]> {
        self.rdma(RdmaOpcode::ModifyQp, self.transition(state))
    }

    /// The command for a normal MR of one page, with a fresh index.
    pub fn mr_command(&mut self, page: &Buffer, rights: Rights) -> RegisterMr {
        self.next_mr += 1;
        RegisterMr {
            identity: MrIdentity::new()
                .with_index(self.next_mr)
                .with_key(KEY)
                .with_valid(true),
            access: MrAccess::new().with_pd(PD).with_rights(rights.bits()),
            start: START,
            length: PAGE as u32,
            mtt: MrMtt::new()
                .with_page_count(1)
                .with_page_shift(PAGE.ilog2() as u8),
            pages: [page.bus(), 0, 0, 0],
        }
    }

    /// Registers an MR, and returns all of it.
    pub fn register(&mut self, command: RegisterMr) -> Sge {
        self.rdma(RdmaOpcode::RegisterMr, command).unwrap();
        let stag = Stag::new()
            .with_index(command.identity.index())
            .with_key(KEY)
            .into_bits();
        Sge {
            address: command.start,
            length: command.length,
            stag,
        }
    }

    /// A new page, registered.
    pub fn region(&mut self, rights: Rights) -> (Buffer, Sge) {
        let page = Buffer::new(&self.function, 1);
        let command = self.mr_command(&page, rights);
        (page, self.register(command))
    }

    /// An MR for fast registration of up to 8 pages: its table, and its STag.
    pub fn fast_mr(&mut self) -> (Buffer, u32) {
        let table = Buffer::new(&self.function, 1);
        let mut command = self.mr_command(&table, Rights::empty());
        command.identity.set_valid(false);
        command.access.set_kind(MrType::FastRegister as u8);
        command.mtt = command.mtt.with_level(1).with_page_count(8);
        (table, self.register(command).stag)
    }

    /// A new page under the local DMA key.
    pub fn local(&self) -> (Buffer, Sge) {
        let page = Buffer::new(&self.function, 1);
        let sge = Sge {
            address: page.bus(),
            length: PAGE as u32,
            stag: self.local_dma_key,
        };
        (page, sge)
    }

    /// Writes a WQE to the ring, with its header completed, and returns the doorbell for it.
    pub fn stage(&mut self, mut wqe: Vec<u8>) -> u64 {
        let wqebbs = wqe.len().div_ceil(WQEBB_SIZE) as u8;
        let producer = self.sq.index.wrapping_add(wqebbs.into());
        wqe::edit(&mut wqe, |header: &mut WqeHeader| {
            *header = header
                .with_qpn(self.qpn)
                .with_producer(producer)
                .with_extra_wqebbs(wqebbs - 1);
        });
        self.sq.append(&wqe);
        SqDoorbell::new()
            .with_qpn(self.qpn)
            .with_producer(producer)
            .into_bits()
    }

    pub fn post(&mut self, wqe: Vec<u8>) {
        let value = self.stage(wqe);
        self.ring(&self.sq, doorbell::SQ, value);
    }

    /// Posts a WQE, and returns the syndrome of the one completion that must follow.
    #[track_caller]
    pub fn run(&mut self, wqe: Vec<u8>) -> Syndrome {
        self.post(wqe);
        let syndromes = self.syndromes();
        assert_eq!(syndromes.len(), 1, "{syndromes:?}");
        syndromes[0]
    }

    pub fn receive(&mut self, buffer: Sge) {
        let producer = self.rq.index.wrapping_add(1);
        let header = RqDoorbell::new().with_qpn(self.qpn).with_producer(producer);
        self.rq.append(
            Rqe {
                header,
                reserved: !0,
                buffer,
            }
            .as_bytes(),
        );
        self.ring(&self.rq, doorbell::RQ, header.into_bits());
    }

    pub fn completions(&mut self) -> Vec<Cqe> {
        std::iter::from_fn(|| self.cq.take_completion()).collect()
    }

    pub fn syndromes(&mut self) -> Vec<Syndrome> {
        let syndrome = |cqe: &Cqe| Syndrome::from_code(header(cqe).syndrome()).unwrap();
        self.completions().iter().map(syndrome).collect()
    }

    pub fn async_events(&mut self) -> Vec<(AsyncType, u32)> {
        let decode = |event: Aeqe| {
            (
                AsyncType::from_code(event.header.kind()).unwrap(),
                event.number,
            )
        };
        std::iter::from_fn(|| self.aeq.take_event())
            .map(decode)
            .collect()
    }

    /// Checks that this node has broken `rule` once since the last check, and nothing else.
    #[track_caller]
    pub fn broke(&self, rule: Rule) {
        let violations = self.function.take_violations();
        let rules: Vec<_> = violations.iter().map(|violation| violation.rule).collect();
        assert_eq!(rules, [rule], "{violations:#?}");
    }
}

/// So every test also shows that what it did not expect was not reported.
impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.function.take_violations(), []);
        }
    }
}

pub fn header(cqe: &Cqe) -> CqeHeader {
    cqe.header.get().into()
}

pub fn halves(address: u64) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}

pub fn part(sge: Sge, offset: u64, length: u32) -> Sge {
    Sge {
        address: sge.address + offset,
        length,
        ..sge
    }
}
