//! A machine on the lab's link that speaks plain TCP.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::rc::Rc;

use erdma::smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use erdma::smoltcp::phy::{Device, RxToken, TxToken};
use erdma::smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use erdma::smoltcp::time::Instant;
use erdma::smoltcp::wire::{
    EthernetAddress, IpCidr, IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr,
    TcpSeqNumber,
};
use erdma_model::Port;

use super::{Duration, Lab, TARGET};

const BUFFER_BYTES: usize = 16 << 10;

pub(super) struct Stack {
    port: Port,
    interface: Interface,
    sockets: SocketSet<'static>,
    last_local_port: u16,
    turns_with_frames: usize,
}

impl Stack {
    pub fn poll(&mut self, now: Duration) {
        let now = Instant::from_micros(now.as_micros() as i64);
        self.turns_with_frames += usize::from(self.port.has_frame());
        self.interface.poll(now, &mut self.port, &mut self.sockets);
    }
}

/// Its stack runs in each of the lab's turns, but not while an initiator waits.
#[derive(Clone)]
pub struct TcpClient<'a> {
    lab: &'a Lab,
    target: Ipv4Addr,
    stack: Rc<RefCell<Stack>>,
}

impl<'a> TcpClient<'a> {
    /// Boots a machine at 192.0.2.`number`.
    pub fn new(lab: &'a Lab, number: u8) -> Self {
        let mac = super::mac(number);
        let mut port = lab.fabric.port(mac);
        let config = Config::new(EthernetAddress(mac).into());
        let mut interface = Interface::new(config, &mut port, Instant::ZERO);
        let address = IpCidr::new(Ipv4Addr::new(192, 0, 2, number).into(), 24);
        interface.update_ip_addrs(|addresses| addresses.extend([address]));
        let stack = Rc::new(RefCell::new(Stack {
            port,
            interface,
            sockets: SocketSet::new(Vec::new()),
            last_local_port: 40_000,
            turns_with_frames: 0,
        }));
        lab.add_stack(&stack);
        let target = *TARGET.ip();
        Self { lab, target, stack }
    }

    /// Follows the appliance to another address.
    pub fn aim_at(&mut self, target: Ipv4Addr) {
        self.target = target;
    }

    /// Starts to connect to a port of the appliance.
    pub fn dial(&self, service: u16) -> TcpStream<'a> {
        let stack = &mut *self.stack.borrow_mut();
        let buffer = || SocketBuffer::new(vec![0; BUFFER_BYTES]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        stack.last_local_port += 1;
        let to = SocketAddrV4::new(self.target, service);
        socket
            .connect(stack.interface.context(), to, stack.last_local_port)
            .unwrap();
        TcpStream {
            lab: self.lab,
            stack: self.stack.clone(),
            socket: stack.sockets.add(socket),
        }
    }

    /// Connects to a port of the appliance, or gives `None` if that refuses.
    pub fn connect(&self, service: u16) -> Option<TcpStream<'a>> {
        let stream = self.dial(service);
        self.lab.until(|| stream.state() != State::SynSent);
        (stream.state() != State::Closed).then_some(stream)
    }

    /// Connects by hand, with window scaling, and first of all sends the byte at `offset`.
    pub fn send_far_ahead(&self, service: u16, offset: usize) {
        // The appliance learns our MAC address.
        self.connect(service).unwrap().abort();
        let (mut port, local, from) = {
            let stack = &mut *self.stack.borrow_mut();
            stack.last_local_port += 1;
            let from = stack.interface.ipv4_addr().unwrap();
            (stack.port.clone(), stack.last_local_port, from)
        };
        self.lab.turns(20);
        let mut segment = TcpRepr {
            src_port: local,
            dst_port: service,
            control: TcpControl::Syn,
            seq_number: TcpSeqNumber(0),
            ack_number: None,
            window_len: 1000,
            window_scale: Some(7),
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        let trade = |port: &mut Port, segment: &TcpRepr| {
            send_segment(port, from, segment);
            (0..3).for_each(|_| _ = self.lab.control().step(self.lab.fabric.time()));
            let (answer, _) = port.receive(Instant::ZERO).unwrap();
            answer.consume(|frame| TcpPacket::new_checked(&frame[34..]).unwrap().seq_number())
        };
        segment.ack_number = Some(trade(&mut port, &segment) + 1);
        (segment.control, segment.window_scale) = (TcpControl::None, None);
        (segment.seq_number, segment.payload) = (TcpSeqNumber(1) + offset, &[0]);
        trade(&mut port, &segment);
    }

    /// In how many turns it has heard anything.
    pub fn turns_with_frames(&self) -> usize {
        self.stack.borrow().turns_with_frames
    }

    /// Pulls the cable, or plugs it in again.
    pub fn set_link(&self, up: bool) {
        self.stack.borrow().port.set_link(up);
    }
}

fn send_segment(port: &mut Port, from: Ipv4Addr, segment: &TcpRepr) {
    let header = Ipv4Repr {
        src_addr: from,
        dst_addr: *TARGET.ip(),
        next_header: IpProtocol::Tcp,
        payload_len: segment.buffer_len(),
        hop_limit: 64,
    };
    let ethernet = [&super::mac(10)[..], &port.mac(), &[8, 0]].concat();
    let token = port.transmit(Instant::ZERO).unwrap();
    token.consume(34 + segment.buffer_len(), |frame| {
        frame[..14].copy_from_slice(&ethernet);
        header.emit(
            &mut Ipv4Packet::new_unchecked(&mut frame[14..]),
            &Default::default(),
        );
        let mut packet = TcpPacket::new_unchecked(&mut frame[34..]);
        segment.emit(
            &mut packet,
            &from.into(),
            &header.dst_addr.into(),
            &Default::default(),
        );
    });
}

/// Dropping it sends a FIN, and does not wait.
pub struct TcpStream<'a> {
    lab: &'a Lab,
    stack: Rc<RefCell<Stack>>,
    socket: SocketHandle,
}

impl TcpStream<'_> {
    fn with<T>(&self, action: impl FnOnce(&mut Socket<'static>) -> T) -> T {
        action(self.stack.borrow_mut().sockets.get_mut(self.socket))
    }

    pub fn state(&self) -> State {
        self.with(|socket| socket.state())
    }

    pub fn is_established(&self) -> bool {
        self.state() == State::Established
    }

    /// Whether the appliance has sent a FIN or a reset.
    pub fn has_ended(&self) -> bool {
        use State::{Established, FinWait1, FinWait2, SynSent};
        !matches!(self.state(), SynSent | Established | FinWait1 | FinWait2)
    }

    /// Waits until the stack has taken all of `bytes`. Returns false if the connection ends first.
    pub fn send(&self, mut bytes: &[u8]) -> bool {
        self.lab.until(|| {
            let taken = self.with(|socket| socket.send_slice(bytes));
            bytes = &bytes[taken.unwrap_or(0)..];
            bytes.is_empty() || taken.is_err() && self.state() != State::SynSent
        });
        bytes.is_empty()
    }

    /// Takes what has arrived so far.
    pub fn receive(&self) -> Vec<u8> {
        self.with(|socket| {
            let mut bytes = vec![0; socket.recv_queue()];
            socket.recv_slice(&mut bytes).ok();
            bytes
        })
    }

    /// Takes bytes until they are `enough`, or the appliance has ended the connection.
    #[track_caller]
    pub fn receive_until(&self, enough: impl Fn(&[u8]) -> bool) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.lab.until(|| {
            bytes.extend(self.receive());
            enough(&bytes) || self.has_ended()
        });
        bytes
    }

    #[track_caller]
    pub fn receive_to_end(&self) -> Vec<u8> {
        self.receive_until(|_| false)
    }

    /// Sends a FIN, and goes on receiving.
    pub fn close(&self) {
        self.with(Socket::close);
    }

    /// Sends a reset.
    pub fn abort(&self) {
        self.with(Socket::abort);
    }
}

impl Drop for TcpStream<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
