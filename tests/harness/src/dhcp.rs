//! Just enough of a DHCP server for one client.

use std::net::Ipv4Addr;

use erdma::smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use erdma::smoltcp::socket::udp;
use erdma::smoltcp::time::Instant;
use erdma::smoltcp::wire::{DhcpMessageType, DhcpPacket, DhcpRepr, EthernetAddress, IpCidr};
use erdma_model::Port;

use super::{Duration, Lab};

const MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 254];
const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 254);
const LEASE_SECONDS: u32 = 20;

pub struct DhcpServer {
    /// The one address that it hands out and renews.
    pub offer: Ipv4Addr,
    pub leases_granted: usize,
    port: Port,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
}

impl DhcpServer {
    pub fn new(lab: &Lab, offer: Ipv4Addr) -> Self {
        let mut port = lab.fabric.port(MAC);
        let mut interface = Interface::new(
            Config::new(EthernetAddress(MAC).into()),
            &mut port,
            Instant::ZERO,
        );
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ADDRESS.into(), 24)]));
        let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 4], vec![0; 4096]);
        let mut socket = udp::Socket::new(buffer(), buffer());
        socket.bind(67).unwrap();
        let mut sockets = SocketSet::new(Vec::new());
        let socket = sockets.add(socket);
        Self {
            offer,
            leases_granted: 0,
            port,
            interface,
            sockets,
            socket,
        }
    }

    /// Answers requests while `time` passes.
    pub fn serve(&mut self, lab: &Lab, time: Duration) {
        let end = lab.fabric.time() + time;
        while lab.fabric.time() < end {
            lab.pass(Duration::from_millis(10));
            let now = Instant::from_micros(lab.fabric.time().as_micros() as i64);
            self.interface.poll(now, &mut self.port, &mut self.sockets);
            if let Ok((request, _)) = self.socket().recv() {
                let request = request.to_vec();
                let answer = self.answer(&request);
                self.socket()
                    .send_slice(&answer, (Ipv4Addr::BROADCAST, 68))
                    .unwrap();
            }
        }
    }

    fn socket(&mut self) -> &mut udp::Socket<'static> {
        self.sockets.get_mut(self.socket)
    }

    fn answer(&mut self, request: &[u8]) -> Vec<u8> {
        let packet = DhcpPacket::new_checked(request).unwrap();
        let request = DhcpRepr::parse(&packet).unwrap();
        let message_type = match request.message_type {
            DhcpMessageType::Discover => DhcpMessageType::Offer,
            _ if request.requested_ip.unwrap_or(request.client_ip) == self.offer => {
                DhcpMessageType::Ack
            }
            _ => DhcpMessageType::Nak,
        };
        self.leases_granted += usize::from(message_type == DhcpMessageType::Ack);
        let answer = DhcpRepr {
            message_type,
            your_ip: self.offer,
            subnet_mask: Some(Ipv4Addr::new(255, 255, 255, 0)),
            server_identifier: Some(ADDRESS),
            lease_duration: Some(LEASE_SECONDS),
            ..request
        };
        let mut bytes = vec![0; answer.buffer_len()];
        answer
            .emit(&mut DhcpPacket::new_unchecked(&mut bytes))
            .unwrap();
        bytes
    }
}
