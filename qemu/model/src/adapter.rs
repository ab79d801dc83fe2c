//! A test's view of one function, whoever drives it.

use erdma::abi::completion::AsyncType;

use crate::device::Device;
use crate::{CommandFault, Commands, Counters, Crash, Fabric, Inbox, Objects, Tuning, Violation};

/// Watches one function and injects faults into it.
#[derive(Clone)]
pub struct Adapter {
    fabric: Fabric,
    pub(crate) index: usize,
}

impl Adapter {
    pub(crate) fn new(fabric: &Fabric, mac: [u8; 6]) -> Self {
        let index = fabric.wire().add_device(mac);
        Self {
            fabric: fabric.clone(),
            index,
        }
    }

    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Device) -> T) -> T {
        action(&mut self.fabric.wire().devices[self.index])
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        self.fabric
            .act(|wire| wire.write(self.index, offset, bytes));
    }

    /// Changes the function in a way that may end its peers' waiting.
    pub(crate) fn disturb(&self, action: impl FnOnce(&mut Device)) {
        self.fabric.act(|wire| {
            action(&mut wire.devices[self.index]);
            wire.retry_held();
        });
    }

    /// The fabric that the function is on.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// The function's address.
    pub fn mac(&self) -> [u8; 6] {
        self.with(|device| device.mac)
    }

    /// What the driver has asked of the function since it was added. A reset does not clear it.
    pub fn counters(&self) -> Counters {
        self.with(|device| device.counters)
    }

    /// How many objects of each kind exist now.
    pub fn objects(&self) -> Objects {
        self.with(|device| device.objects())
    }

    /// The numbers of the QPs that exist now, in order.
    pub fn qp_numbers(&self) -> Vec<u32> {
        self.with(|device| device.qps.numbers().collect())
    }

    /// The numbers of the CQs that exist now, in order.
    pub fn cq_numbers(&self) -> Vec<u32> {
        self.with(|device| device.cq_numbers())
    }

    /// The key, address and length of each region that a peer could use now.
    pub fn valid_keys(&self) -> Vec<(u32, u64, u64)> {
        self.with(|device| device.valid_keys())
    }

    /// The MTU that the driver last set, or 1,500.
    pub fn mtu(&self) -> u32 {
        self.with(|device| device.mtu)
    }

    /// What the driver has set of the transport since the last reset.
    pub fn tuning(&self) -> Tuning {
        self.with(|device| device.tuning)
    }

    /// Removes and returns this function's violations so far.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.with(|device| std::mem::take(&mut device.violations))
    }

    /// Makes `commands` suffer `fault`, from now until [`clear_faults`](Self::clear_faults).
    pub fn fail_commands(&self, commands: Commands, fault: CommandFault) {
        self.with(|device| device.faults.add(commands, fault));
    }

    /// Makes the function ignore the control register until [`clear_faults`](Self::clear_faults),
    /// so that neither a reset nor a start ever finishes.
    pub fn ignore_control(&self) {
        self.with(|device| device.faults.ignore_control = true);
    }

    /// Makes each reset, start and command wait for [`let_one_pass`](Self::let_one_pass), from now until
    /// [`clear_faults`](Self::clear_faults). Meanwhile the function goes on as before.
    pub fn hold(&self) {
        self.with(|device| device.faults.is_slow = true);
    }

    /// Whether a reset, a start or a command is being held.
    pub fn is_holding(&self) -> bool {
        self.with(|device| device.is_holding())
    }

    /// Lets one of those go on. Returns false if there is none.
    pub fn let_one_pass(&self) -> bool {
        let mut was_holding = false;
        self.disturb(|device| was_holding = device.let_one_pass());
        was_holding
    }

    /// Makes each of the function's next datagrams arrive as often as its entry in `copies` says.
    /// Zero loses it.
    pub fn copy_datagrams(&self, copies: impl IntoIterator<Item = u8>) {
        self.with(|device| device.faults.datagrams.extend(copies));
    }

    /// Sets the byte at `offset` of the function's next datagram, which must be that long.
    pub fn edit_datagram(&self, offset: usize, value: u8) {
        self.with(|device| device.faults.datagram_edits.push((offset, value)));
    }

    /// Withdraws every injected fault. Commands that went unanswered stay so.
    pub fn clear_faults(&self) {
        self.with(|device| device.faults = Default::default());
    }

    /// Posts an asynchronous event about a QP or, for [`AsyncType::Cq`], a CQ. It changes no state.
    pub fn inject_event(&self, kind: AsyncType, number: u32) {
        self.with(|device| device.post_async(kind, number));
    }

    /// Stops a QP as an internal error would: a fatal event, then a flush.
    pub fn break_qp(&self, qpn: u32) {
        self.disturb(|device| device.abort_qp(qpn, AsyncType::QpFatal));
    }

    /// Fails a CQ: an event says so, and every later completion for it is lost.
    pub fn break_cq(&self, cqn: u32) {
        self.with(|device| device.break_cq(cqn));
    }

    /// Appends any bytes to a ring, with the owner bit that makes them new. An event ring takes
    /// the first 16. It changes no other state. Returns false if there is no such ring.
    pub fn inject_entry(&self, inbox: Inbox, entry: [u8; 32]) -> bool {
        self.with(|device| device.inject_entry(inbox, entry))
    }

    /// Fails the function until its next reset. Commands and work stop where they are, nothing is
    /// flushed, doorbells are ignored, and peers find its QPs gone.
    pub fn crash(&self, crash: Crash) {
        self.disturb(|device| device.crash(crash));
    }

    /// Cuts the power. Every object is gone, registers read as all ones, and writes are ignored.
    /// The driver's frames stay allocated.
    pub fn power_off(&self) {
        self.disturb(Device::power_off);
    }

    /// Brings the power back. The function is as it was when new.
    pub fn power_on(&self) {
        self.with(|device| device.powered = true);
    }
}
