//! A device, its network and its connections in one value, with calls that block.

use super::poll::instant;
use super::{ConnectionId, Event, Manager};
use crate::abi::limits::MAX_WQEBBS_PER_WQE;
use crate::cq::CqId;
use crate::device::EVENT_DEPTH;
use crate::{
    Access, Completion, Cq, CqOptions, Device, DeviceOptions, Error, Machine, Memory, Pd, Qp,
    QpOptions, QpState, Region, Result,
};
use alloc::{collections::BTreeMap, vec::Vec};
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy;
use smoltcp::wire::{EthernetAddress, IpCidr};

/// How long [`Endpoint::connect_within`] waits between attempts.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// All that a simple kernel needs to connect and exchange messages, in either mode.
///
/// ```
/// use core::time::Duration;
/// use erdma::{Access, Machine, cm::Endpoint, smoltcp::phy};
///
/// fn receive_one(machine: impl Machine, card: impl phy::Device) -> erdma::Result<[u8; 5]> {
///     let patience = Duration::from_secs(30);
///     let mut node = Endpoint::open(machine, card, [192, 0, 2, 10].into(), 24)?;
///     let (mut qp, mut cq) = node.create_queues(16)?;
///     let (memory, region) = node.create_buffer(4096, Access::LOCAL_WRITE)?;
///     qp.post_receive(region.sge(..)?, 0)?;
///     qp.ring();
///     node.accept(&qp, 7471, &[], patience)?;
///     node.complete(&mut qp, &mut cq, patience)?;
///     memory.read_value(0)
/// }
/// ```
#[non_exhaustive]
pub struct Endpoint<M: Machine, C> {
    /// The adapter. Its events stay in it, although the endpoint acts on them too.
    pub device: Device<M>,
    /// The domain of the queues and buffers made here.
    pub pd: Pd,
    /// The connections. Events that no call here waited for stay in it.
    pub manager: Manager,
    /// The adapter's partner network card.
    pub card: C,
    /// The interface on that card.
    pub interface: Interface,
    /// The interface's sockets. The caller may add its own.
    pub sockets: SocketSet<'static>,
    /// The number of each CQ that has failed, and an id that only later CQs exceed.
    failed_cqs: BTreeMap<u32, CqId>,
}

impl<M: Machine, C: phy::Device> Endpoint<M, C> {
    /// Opens the adapter, and gives its partner Ethernet card a static address.
    pub fn open(machine: M, card: C, address: Ipv4Addr, prefix_length: u8) -> Result<Self> {
        let device = Device::open(machine, DeviceOptions::default())?;
        Self::new(device, card, address, prefix_length)
    }

    /// As [`open`](Self::open), with a device that is open already.
    pub fn new(
        mut device: Device<M>,
        mut card: C,
        address: Ipv4Addr,
        prefix_length: u8,
    ) -> Result<Self> {
        Error::check_limit(
            "bits in a prefix",
            prefix_length.into(),
            Ipv4Addr::BITS as usize,
        )?;
        if address.is_multicast() || address.is_broadcast() {
            return Err(Error::Invalid("the address must be that of one host"));
        }
        let mac = EthernetAddress(device.info().mac);
        if !mac.is_unicast() {
            return Err(Error::Garbage("a MAC address that is not unicast"));
        }
        device.wait(device.set_mtu(card.capabilities().ip_mtu() as u32))?;
        let now = device.machine().now();
        let mut config = Config::new(mac.into());
        config.random_seed = now.as_nanos() as u64 ^ u64::from(address.to_bits());
        let mut interface = Interface::new(config, &mut card, instant(now));
        let network = IpCidr::new(address.into(), prefix_length);
        interface.update_ip_addrs(|addresses| addresses.extend([network]));
        let mut manager = Manager::default();
        manager.attach(&mut device)?;
        // The card keeps a request until the first step. The adapter does so once it has a GID.
        while let Some(attachment) = &mut manager.attachment
            && attachment.follow_addresses(&interface)?
        {
            device.step();
        }
        let mut endpoint = Self {
            pd: device.create_pd()?,
            device,
            manager,
            card,
            interface,
            sockets: SocketSet::new(Vec::new()),
            failed_cqs: BTreeMap::new(),
        };
        endpoint.follow_events();
        Ok(endpoint)
    }

    /// Gives the device and the network one turn. A connection whose QP has failed is ended.
    pub fn step(&mut self) {
        self.device.step();
        self.follow_events();
        let now = self.device.machine().now();
        (self.manager).poll(now, &mut self.interface, &mut self.card, &mut self.sockets);
    }

    /// Why no connection can be made until the endpoint has been opened anew. The calls that
    /// connect and accept then fail with it.
    pub fn failure(&self) -> Option<Error> {
        self.check_device().err().or(self.manager.failure())
    }

    fn check_device(&self) -> Result<()> {
        match self.device.is_unresponsive() {
            true => Err(Error::Unresponsive),
            false => Ok(()),
        }
    }

    fn follow_events(&mut self) {
        // Bounded, so that an adapter that never stops writing cannot hold the core.
        for _ in 0..EVENT_DEPTH {
            let Some(event) = self.device.observe_event() else {
                break;
            };
            self.manager.notice(event);
            match event {
                crate::Event::QpError { qp_number, .. } => self.manager.fail_qp(qp_number),
                crate::Event::CqError { cq_number } if cq_number <= self.device.info().max_cqs => {
                    self.failed_cqs.insert(cq_number, CqId::new());
                }
                _ => {}
            }
        }
    }

    /// Creates a QP for `depth` requests of any size and as many receives, and a CQ for it.
    pub fn create_queues(&mut self, depth: usize) -> Result<(Qp<M>, Cq<M>)> {
        let device = &mut self.device;
        let options = QpOptions::new(depth.saturating_mul(MAX_WQEBBS_PER_WQE), depth);
        let cq = device.wait(device.create_cq(CqOptions::new(options.cq_entries())))?;
        let qp = device.wait(device.create_qp(&self.pd, cq.handle(), options))?;
        Ok((qp, cq))
    }

    /// Allocates and registers `size` zeroed bytes.
    pub fn create_buffer(&mut self, size: usize, access: Access) -> Result<(Memory, Region)> {
        let device = &mut self.device;
        let memory = Memory::allocate(device.machine(), size)?;
        let region = device.wait(device.register(&self.pd, &memory, ..size, access))?;
        Ok((memory, region))
    }

    /// Connects `qp` to a listening peer. Gives the private data of the peer's acceptance.
    pub fn connect(
        &mut self,
        qp: &Qp<M>,
        peer: SocketAddrV4,
        private_data: &[u8],
    ) -> Result<(ConnectionId, Vec<u8>)> {
        let outcome = self.attempt(qp, peer, private_data, Duration::MAX);
        outcome.map_err(|error| match error {
            Error::NoListener => Error::ConnectionClosed,
            error => error,
        })
    }

    /// As [`connect`](Self::connect), but tries again for `timeout` while the peer is silent or
    /// does not listen. So either side may start first.
    ///
    /// It then fails with [`Error::NoListener`] if the peer has said that nobody listens, and else
    /// with [`Error::Timeout`]. Any other failure ends it at once, such as
    /// [`Error::ConnectionClosed`] from a peer that listens and hangs up.
    pub fn connect_within(
        &mut self,
        qp: &Qp<M>,
        peer: SocketAddrV4,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<(ConnectionId, Vec<u8>)> {
        let deadline = self.device.machine().now().saturating_add(timeout);
        let left = |node: &Self| deadline.saturating_sub(node.device.machine().now());
        let mut failure = Error::Timeout("the peer to answer");
        loop {
            match self.attempt(qp, peer, private_data, left(self)) {
                Err(Error::NoListener) => failure = Error::NoListener,
                // A QP that has had a connection cannot have another.
                Err(Error::Timeout(_)) if qp.handle().state() == QpState::Idle => {}
                outcome => return outcome,
            }
            let rest = left(self).saturating_sub(REDIAL_PAUSE);
            while left(self) > rest {
                self.step();
            }
            if rest.is_zero() {
                return Err(failure);
            }
        }
    }

    fn attempt(
        &mut self,
        qp: &Qp<M>,
        peer: SocketAddrV4,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<(ConnectionId, Vec<u8>)> {
        self.failure().map_or(Ok(()), Err)?;
        let id = self.manager.connect(qp.handle(), peer, private_data)?;
        Ok((id, self.establish(id, timeout)?))
    }

    /// Listens on `port`, from now on, and accepts the next request there on `qp`. Gives the
    /// private data of that request.
    pub fn accept(
        &mut self,
        qp: &Qp<M>,
        port: u16,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<(ConnectionId, Vec<u8>)> {
        self.manager.listen(port)?;
        let (id, request) = self.step_until(timeout, "a connection request", |node| {
            node.failure().map_or(Ok(()), Err)?;
            Ok(node.take_event(|event| match event {
                Event::Request {
                    id,
                    local,
                    private_data,
                    ..
                } if local.port() == port => Some((*id, private_data.clone())),
                _ => None,
            }))
        })?;
        self.manager.accept(id, qp.handle(), private_data)?;
        self.establish(id, Duration::MAX)?;
        Ok((id, request))
    }

    /// Ends a connection, and waits until the peer knows or the manager gives up on it.
    pub fn disconnect(&mut self, id: ConnectionId) {
        self.manager.disconnect(id);
        while self.manager.is_winding_down(id) {
            self.step();
        }
    }

    /// Waits for the next completion on a CQ that only `qp` uses, and retires it. Gives it with
    /// its token, or [`Error::Work`] if the work failed. If the CQ or the adapter has failed, it
    /// says so once the CQ is empty.
    pub fn complete(
        &mut self,
        qp: &mut Qp<M>,
        cq: &mut Cq<M>,
        timeout: Duration,
    ) -> Result<(u32, Completion)> {
        let awaited = match qp.has_unrung() {
            true => "a completion, with work posted but not rung: call `ring()` after posting",
            false => "a completion",
        };
        let completion = self.step_until(timeout, awaited, |node| match cq.poll() {
            None => node.check_cq(cq).map(|()| None),
            completion => Ok(completion),
        })?;
        let token = qp.complete(&completion)?;
        completion.status().map_err(Error::Work)?;
        Ok((token, completion))
    }

    /// Checks that completions can still come.
    fn check_cq(&self, cq: &Cq<M>) -> Result<()> {
        match self.failed_cqs.get(&cq.number()) {
            Some(&later) if cq.position().cq < later => Err(Error::Garbage("an error on the CQ")),
            _ => self.check_device(),
        }
    }

    /// Waits for the outcome of a set-up, which the manager's own time-outs bound too.
    fn establish(&mut self, id: ConnectionId, timeout: Duration) -> Result<Vec<u8>> {
        let outcome = self.step_until(timeout, "a connection", |node| {
            node.failure().map_or(Ok(()), Err)?;
            node.take_event(|event| match event {
                _ if event.id() != id => None,
                Event::Established { private_data, .. } => Some(Ok(private_data.clone())),
                Event::Rejected { .. } => Some(Err(Error::Rejected)),
                Event::Disconnected {
                    nobody_listens: true,
                    ..
                } => Some(Err(Error::NoListener)),
                Event::Disconnected { cause, .. } => Some(Err(*cause)),
                Event::Request { .. } => None,
            })
            .transpose()
        });
        outcome.inspect_err(|_| self.manager.disconnect(id))
    }

    /// Removes the first event that `pick` makes something of.
    fn take_event<T>(&mut self, pick: impl Fn(&Event) -> Option<T>) -> Option<T> {
        let mut events = self.manager.desk.events.iter().enumerate();
        let (index, picked) = events.find_map(|(index, event)| Some((index, pick(event)?)))?;
        self.manager.desk.events.remove(index);
        Some(picked)
    }

    fn step_until<T>(
        &mut self,
        timeout: Duration,
        what: &'static str,
        mut ready: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let deadline = self.device.machine().now().saturating_add(timeout);
        loop {
            let expired = self.device.machine().now() >= deadline;
            self.step();
            match ready(self)? {
                Some(value) => return Ok(value),
                None if expired => return Err(Error::Timeout(what)),
                None => {}
            }
        }
    }
}
