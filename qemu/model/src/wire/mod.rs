//! What joins functions: the order in which their work runs, connections, and transfers.

mod compat;
mod connect;
mod request;
mod roce;
mod transfer;

use std::collections::VecDeque;

use erdma::abi::command::RdmaOpcode;

use crate::device::{Answer, Command, Device, Effect, Operation, Qp};
use crate::memory::Extent;
use crate::violation::Checked;
use crate::{CommandFault, Settings};

/// A few milliseconds of copying.
const SLICE_BYTES: u64 = 8 << 20;

/// A QP by its function and its number.
#[derive(Clone, Copy, PartialEq, Eq)]
struct QpId {
    device: usize,
    qpn: u32,
}

#[derive(Default)]
pub(crate) struct Wire {
    pub settings: Settings,
    pub devices: Vec<Device>,
    /// Whether a thread has taken on running slices until no work is left.
    pub draining: bool,
    bytes_moved: u64,
    cookies: connect::Cookies,
    /// QPs whose next WQE may be able to run, in the order of their turns.
    ready: VecDeque<QpId>,
    /// QPs whose next WQE waits for the peer.
    held: Vec<QpId>,
    /// The two ends of the transfer in hand, kept to save allocating them.
    source: Vec<Extent>,
    sink: Vec<Extent>,
}

impl Wire {
    pub fn add_device(&mut self, mac: [u8; 6]) -> usize {
        self.devices.push(Device::new(mac, self.settings));
        self.devices.len() - 1
    }

    pub fn configure(&mut self, settings: Settings) {
        self.settings = settings;
        self.devices
            .iter_mut()
            .for_each(|device| device.settings = settings);
        self.retry_held();
    }

    /// A write to a function's BAR 0, which may leave work to run.
    pub fn write(&mut self, device: usize, offset: usize, bytes: &[u8]) {
        match self.devices[device].write(offset, bytes) {
            Effect::None => {}
            Effect::Sends(qpn) => self.schedule(QpId { device, qpn }),
            Effect::Receives(_) if self.settings.roce => self.retry_held(),
            Effect::Receives(qpn) => self.wake_peer(QpId { device, qpn }),
            Effect::Stopped => self.retry_held(),
        }
    }

    /// Runs a slice of what the settings do not defer, and says whether there may be more.
    pub fn run_slice(&mut self) -> bool {
        while !self.settings.defer_commands && self.step_command() {}
        self.bytes_moved = 0;
        while !self.settings.defer_work_requests && self.step_qp() {
            if self.bytes_moved >= SLICE_BYTES {
                return true;
            }
        }
        false
    }

    pub fn step(&mut self) -> bool {
        self.step_command() || self.step_qp()
    }

    fn qp(&self, id: QpId) -> Option<&Qp> {
        self.devices[id.device].qps.find(id.qpn)
    }

    fn qp_mut(&mut self, id: QpId) -> Option<&mut Qp> {
        self.devices[id.device].qps.find_mut(id.qpn)
    }

    fn schedule(&mut self, id: QpId) {
        if let Some(qp) = self
            .qp_mut(id)
            .filter(|qp| !qp.scheduled && qp.next_wqe().is_some())
        {
            qp.scheduled = true;
            self.ready.push_back(id);
        }
    }

    fn hold(&mut self, id: QpId) {
        if !self.held.contains(&id) {
            self.held.push(id);
        }
    }

    fn wake_peer(&mut self, id: QpId) {
        let peer = self.qp(id).and_then(|qp| self.by_cookie(qp.suitor?));
        if let Some(at) = self.held.iter().position(|&held| Some(held) == peer) {
            let peer = self.held.swap_remove(at);
            self.schedule(peer);
        }
    }

    /// Gives each held QP another turn, in case its peer has connected, stopped or vanished.
    pub fn retry_held(&mut self) {
        while let Some(id) = self.held.pop() {
            self.schedule(id);
        }
    }

    fn step_qp(&mut self) -> bool {
        let Some(id) = self.ready.pop_front() else {
            return false;
        };
        if let Some(qp) = self.qp_mut(id) {
            qp.scheduled = false;
            self.run_next_wqe(id);
        }
        true
    }

    fn step_command(&mut self) -> bool {
        let Some(device) = self.devices.iter().position(Device::has_command) else {
            return false;
        };
        if let Some(command) = self.devices[device].fetch_command() {
            self.run_command(device, &command);
            self.retry_held();
        }
        true
    }

    fn run_command(&mut self, device: usize, command: &Command) {
        let operation = command.operation();
        let fault = self.devices[device]
            .faults
            .strike(operation.as_ref().ok().copied());
        let answer = match fault {
            Some(CommandFault::Refuse | CommandFault::Ignore) => Ok(None),
            _ => operation.and_then(|operation| {
                let answer = self.execute(device, operation, command);
                answer.map_err(|breach| breach.on(format_args!("{operation:?}")))
            }),
        };
        let answer = self.devices[device].note(answer).flatten();
        let counters = &mut self.devices[device].counters;
        counters.refused_commands += u64::from(fault == Some(CommandFault::Refuse));
        let answer = match fault {
            None | Some(CommandFault::Refuse) => answer,
            Some(CommandFault::Garble(results)) => answer.map(|_| results),
            Some(CommandFault::Ignore | CommandFault::LoseAnswer) => {
                counters.unanswered_commands += 1;
                return;
            }
        };
        self.devices[device].answer(command, answer);
    }

    fn execute(&mut self, device: usize, op: Operation, command: &Command) -> Checked<Answer> {
        match op {
            Operation::Rdma(RdmaOpcode::CreateQp) => self.create_qp(device, command.body()),
            Operation::Rdma(RdmaOpcode::ModifyQp) if self.settings.roce => {
                self.devices[device].modify_roce_qp(command.body())
            }
            Operation::Rdma(RdmaOpcode::ModifyQp) => self.modify_qp(device, command.body()),
            _ => self.devices[device].execute(op, command),
        }
    }
}
