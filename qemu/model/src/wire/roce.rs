//! Finds where packets go in RoCEv2 mode, and carries datagrams there.

use std::net::Ipv6Addr;

use erdma::abi::completion::Syndrome;
use erdma::abi::roce::{
    AddressVector, DatagramSource, IPV4_HEADER_OFFSET, PSN_MASK, ROUTING_HEADER_SIZE, RoceState,
};
use erdma::abi::work::{Opcode, Rights, Sge};
use erdma::smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr};
use zerocopy::IntoBytes;

use super::connect::Peer;
use super::request::{Datagram, Payload, sges};
use super::transfer::{End, Outcome, Setback, syndromes};
use super::{QpId, Wire};
use crate::device::{Delivery, Denied, Gid, Qp};
use crate::memory::Cursor;
use crate::violation::breach;

/// InfiniBand's largest packet, which a datagram must fit.
const LARGEST_DATAGRAM: u32 = 4096;
/// UDP's header, the two transport headers, and the checksum.
const DATAGRAM_OVERHEAD: usize = 8 + 12 + 8 + 4;

impl Wire {
    /// The function that a packet reaches, and the GID that it comes from. The link has no router.
    fn route(&self, from: usize, address: &AddressVector) -> Option<(usize, Gid)> {
        let source = self.devices[from].addresses.source(address)?;
        let mut devices = self.devices.iter();
        let to = devices.position(|it| {
            it.mac == address.mac && it.is_alive() && it.addresses.has(address.gid)
        })?;
        Some((to, source))
    }

    /// The other end of a reliable connection. It must name this end, and expect its next packet.
    pub(super) fn roce_peer(&self, us: QpId) -> Peer {
        let found = || {
            let ours = &self.qp(us)?.roce;
            let (device, source) = self.route(us.device, &ours.address)?;
            let qpn = ours.peer_qpn;
            let id = QpId { device, qpn };
            let peer = self.qp(id).filter(|peer| !peer.roce.is_datagram)?;
            if matches!(
                peer.state.in_roce_terms(),
                RoceState::Reset | RoceState::Init
            ) {
                return Some(Peer::NotYet);
            }
            let theirs = &peer.roce;
            let answers = self.route(device, &theirs.address)
                == Some((us.device, ours.address.gid))
                && (theirs.address.gid, theirs.peer_qpn) == (source, us.qpn)
                && theirs.receive_psn == ours.send_psn;
            (answers && is_receiving(peer)).then_some(Peer::Ready { id, pd: peer.pd })
        };
        found().unwrap_or(Peer::Gone)
    }

    pub(super) fn count_packets(&mut self, requester: QpId, responder: QpId, packets: u32) {
        let advance = |psn: &mut u32| *psn = psn.wrapping_add(packets) & PSN_MASK;
        if let Some(qp) = self.qp_mut(requester) {
            advance(&mut qp.roce.send_psn);
        }
        if let Some(qp) = self.qp_mut(responder) {
            advance(&mut qp.roce.receive_psn);
        }
    }

    /// The sender never learns whether a datagram arrived.
    pub(super) fn send_datagram(&mut self, us: End, datagram: Datagram) -> Outcome {
        let malformed = |breach| Setback::Local(Syndrome::SendBadWqe, breach);
        let (length, number) = (datagram.body.length, datagram.body.address_handle);
        let device = &self.devices[us.id.device];
        let handle = *device.addresses.handles.get(number).map_err(malformed)?;
        if handle.pd != us.pd {
            return Err(malformed(breach!(
                WorkRequest,
                "AH {number} is in another PD"
            )));
        }
        if length > device.mtu.min(LARGEST_DATAGRAM) {
            return Err(malformed(breach!(
                WorkRequest,
                "{length} bytes fit no packet"
            )));
        }
        let mut message = self.gather(us, datagram.payload, length)?;

        let device = &mut self.devices[us.id.device];
        for (offset, value) in device.faults.datagram_edits.drain(..) {
            message[offset] = value;
        }
        device.stats.send_requests += 1;
        device.stats.sent.packets += 1;
        device.stats.sent.bytes += u64::from(length);
        let copies = device.faults.datagram_copies();
        device.counters.lost_datagrams += u64::from(copies == 0);
        let address = &handle.address;
        let Some((device, source)) = self.route(us.id.device, address) else {
            return Ok(length);
        };
        let packet = [
            &routing_header(source, address, message.len()),
            &message[..],
        ]
        .concat();
        let sender = DatagramSource::new()
            .with_qpn(us.id.qpn)
            .with_service_level(address.service_level)
            .with_ipv6(address.flow.ipv6());
        let qpn = datagram.body.qpn;
        for _ in 0..copies {
            self.deliver(QpId { device, qpn }, &datagram, sender, &packet);
        }
        Ok(length)
    }

    fn gather(&mut self, us: End, payload: Payload, length: u32) -> Result<Vec<u8>, Denied> {
        let list = match payload {
            Payload::Inline(bytes) => return Ok(bytes.to_vec()),
            Payload::Gather(list) => list,
        };
        let device = &self.devices[us.id.device];
        self.source.clear();
        for sge in sges(list) {
            device.resolve(us.local(), Rights::LOCAL_READ, sge, &mut self.source)?;
        }
        let mut message = vec![0; length as usize];
        let mut rest = &mut message[..];
        for extent in &self.source {
            let piece;
            (piece, rest) = rest.split_at_mut(extent.len);
            device.memory.read(extent.bus, piece)?;
        }
        Ok(message)
    }

    fn deliver(&mut self, id: QpId, datagram: &Datagram, sender: DatagramSource, packet: &[u8]) {
        let takes_it = |qp: &&Qp| {
            qp.roce.is_datagram && is_receiving(qp) && qp.roce.qkey == datagram.body.qkey
        };
        let receiver = self.qp(id).filter(takes_it);
        let found = receiver.and_then(|qp| Some((End { id, pd: qp.pd }, qp.next_receive()?)));
        let Some((receiver, buffer)) = found else {
            self.devices[id.device].stats.received.drops += 1;
            return;
        };
        let length = packet.len() as u32;
        let syndrome = match length <= buffer.length {
            // It is no fault of the receiver's, which still loses its QP.
            false => Syndrome::ReceiveOutOfBounds,
            true => match self.scatter(receiver, Sge { length, ..buffer }, packet) {
                Ok(()) => Syndrome::Success,
                Err(Denied { denial, breach }) => {
                    self.devices[id.device].note_on_qp(id.qpn, Err(breach));
                    syndromes(denial).1
                }
            },
        };
        let opcode = match datagram.has_immediate {
            true => Opcode::ReceiveWithImmediate,
            false => Opcode::Receive,
        };
        let mut delivery = Delivery::new(opcode as u8, syndrome, length);
        delivery.source = sender;
        delivery.solicited |= datagram.body.header.solicited();
        if datagram.has_immediate {
            delivery.immediate = datagram.body.immediate.get().to_le_bytes();
        }
        let device = &mut self.devices[id.device];
        device.stats.received.packets += 1;
        device.stats.received.bytes += u64::from(datagram.body.length);
        device.finish_receive(id.qpn, delivery);
        if syndrome != Syndrome::Success {
            device.stop_qp(id.qpn);
        }
    }

    fn scatter(&mut self, receiver: End, buffer: Sge, packet: &[u8]) -> Result<(), Denied> {
        let device = &self.devices[receiver.id.device];
        self.sink.clear();
        device.resolve(
            receiver.local(),
            Rights::LOCAL_WRITE,
            buffer,
            &mut self.sink,
        )?;
        Ok(Cursor::new(&device.memory, &self.sink).write(packet)?)
    }
}

fn is_receiving(qp: &Qp) -> bool {
    use RoceState::{ReadyToReceive, ReadyToSend, SendDrain};
    matches!(
        qp.state.in_roce_terms(),
        ReadyToReceive | ReadyToSend | SendDrain
    )
}

fn routing_header(source: Gid, to: &AddressVector, length: usize) -> [u8; ROUTING_HEADER_SIZE] {
    let payload_len = length + DATAGRAM_OVERHEAD;
    let mut header = [0; ROUTING_HEADER_SIZE];
    let ipv4 = |gid: Gid| Ipv6Addr::from(gid).to_ipv4_mapped();
    if let (Some(src_addr), Some(dst_addr)) = (ipv4(source), ipv4(to.gid)) {
        let repr = Ipv4Repr {
            src_addr,
            dst_addr,
            next_header: IpProtocol::Udp,
            payload_len,
            hop_limit: to.hop_limit,
        };
        let mut packet = Ipv4Packet::new_unchecked(&mut header[IPV4_HEADER_OFFSET..]);
        repr.emit(&mut packet, &Default::default());
    } else {
        let first = 6 << 28 | u32::from(to.traffic_class) << 20 | to.flow.label();
        let [high, low] = (payload_len as u16).to_be_bytes();
        let second = [high, low, IpProtocol::Udp.into(), to.hop_limit];
        header[..8].copy_from_slice([first.to_be_bytes(), second].as_bytes());
        header[8..].copy_from_slice([source, to.gid].as_bytes());
    }
    header
}
