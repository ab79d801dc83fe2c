//! The servers that the appliance itself turns to: NTP (RFC 4330) and syslog (RFC 5424 and 5426).

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec;
use core::net::SocketAddr;
use core::time::Duration;

use log::Level;
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::udp;
use smoltcp::wire::IpEndpoint;
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Card, Network};
use crate::config::Config;
use crate::mgmt::{LogLine, Platform};
use crate::wall_clock::Timestamp;

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(16);
const NTP_PERIOD: Duration = Duration::from_secs(1024);
/// Version 4, from a client.
const NTP_REQUEST: u8 = 4 << 3 | 3;
const SECONDS_TO_1970: u32 = 2_208_988_800;
/// The facility `daemon`.
const FACILITY: u8 = 3;
/// So many lines wait for the server's hardware address, or for the card.
const QUEUED_LINES: usize = 16;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NtpPacket {
    flags: u8,
    stratum: u8,
    unused: [u8; 22],
    originate: U64,
    receive: U64,
    transmit: U64,
}

/// A socket for one server. It is made anew for another, so that nothing waits for the old one.
struct Outlet {
    server: SocketAddr,
    socket: SocketHandle,
}

impl Outlet {
    /// Returns whether the server has changed.
    fn follow(
        own: &mut Option<Self>,
        server: Option<SocketAddr>,
        port: u16,
        sockets: &mut SocketSet<'static>,
    ) -> bool {
        if own.as_ref().map(|it| it.server) == server {
            return false;
        }
        own.take().map(|it| sockets.remove(it.socket));
        let buffer = |count: usize| {
            udp::PacketBuffer::new(
                vec![udp::PacketMetadata::EMPTY; count],
                vec![0; count << 10],
            )
        };
        *own = server.map(|server| {
            let mut socket = udp::Socket::new(buffer(2), buffer(QUEUED_LINES));
            socket
                .bind(port)
                .expect("a new socket takes any port but 0");
            Self {
                server,
                socket: sockets.add(socket),
            }
        });
        true
    }

    fn send(&self, bytes: &[u8], sockets: &mut SocketSet<'static>) -> bool {
        let socket = sockets.get_mut::<udp::Socket>(self.socket);
        socket
            .send_slice(bytes, IpEndpoint::from(self.server))
            .is_ok()
    }
}

pub(crate) struct Servers {
    /// An answer must repeat it, which one from off the path cannot.
    nonce: u64,
    first_port: u16,
    ntp: Option<Outlet>,
    asked_at: Option<Duration>,
    next_question: Duration,
    pub has_ntp_time: bool,
    syslog: Option<Outlet>,
    next_line: u64,
}

impl Servers {
    pub fn new(nonce: u64) -> Self {
        Self {
            nonce,
            first_port: 0xc000 | (nonce >> 48) as u16 & !1,
            ntp: None,
            asked_at: None,
            next_question: Duration::ZERO,
            has_ntp_time: false,
            syslog: None,
            next_line: 0,
        }
    }

    /// Sends what is due. Call it a few times a second.
    pub fn send(
        &mut self,
        now: Duration,
        config: &Config,
        network: &mut Network<impl Card>,
        platform: &dyn Platform,
    ) {
        let own = network
            .standing_apart()
            .unwrap_or(network.standing())
            .addresses();
        let sockets = network.sockets();
        if Outlet::follow(
            &mut self.ntp,
            config.time.map(|it| it.ntp),
            self.first_port,
            sockets,
        ) {
            (self.next_question, self.asked_at) = (now, None);
        }
        if Outlet::follow(
            &mut self.syslog,
            config.log.map(|it| it.syslog),
            self.first_port + 1,
            sockets,
        ) {
            self.next_line = 0;
        }
        let mut has_sent = false;
        let reachable = |it: &&Outlet| own.like(it.server.ip()).is_some();
        if let Some(ntp) = self
            .ntp
            .as_ref()
            .filter(reachable)
            .filter(|_| now >= self.next_question)
        {
            self.nonce = self.nonce.wrapping_add(now.as_nanos() as u64);
            let mut request = NtpPacket::new_zeroed();
            (request.flags, request.transmit) = (NTP_REQUEST, self.nonce.into());
            has_sent = ntp.send(request.as_bytes(), sockets);
            (self.asked_at, self.next_question) = (Some(now), now + ASK_AGAIN_AFTER);
        }
        while let Some(syslog) = &self.syslog
            && let Some(address) = own.like(syslog.server.ip())
            && let Some(line) = platform.log_line(self.next_line)
            && syslog.send(
                message(&line, platform.boot_time(), &address.to_string()).as_bytes(),
                sockets,
            )
        {
            (self.next_line, has_sent) = (line.number + 1, true);
        }
        if has_sent {
            network.wake();
        }
    }

    #[inline]
    pub fn awaits_answer(&self) -> bool {
        self.asked_at.is_some()
    }

    /// Sets the time, if the server has answered.
    #[cold]
    pub fn hear(
        &mut self,
        now: Duration,
        sockets: &mut SocketSet<'static>,
        platform: &dyn Platform,
    ) {
        while let (Some(ntp), Some(asked_at)) = (&self.ntp, self.asked_at)
            && let Ok((bytes, from)) = sockets.get_mut::<udp::Socket>(ntp.socket).recv()
        {
            let answer =
                server_time(bytes, self.nonce).filter(|_| from.endpoint == ntp.server.into());
            let Some(boot_time) = answer.and_then(|it| it.checked_sub((asked_at + now) / 2)) else {
                continue;
            };
            platform.set_boot_time(boot_time);
            if !core::mem::replace(&mut self.has_ntp_time, true) {
                log::info!(
                    "the time is {}, says {}",
                    Timestamp(boot_time + now),
                    ntp.server
                );
            }
            (self.asked_at, self.next_question) = (None, now + NTP_PERIOD);
        }
    }
}

/// The time since 1970 halfway through the server's work, if the server knows it.
pub(crate) fn server_time(bytes: &[u8], nonce: u64) -> Option<Duration> {
    let (packet, _) = NtpPacket::read_from_prefix(bytes).ok()?;
    let (is_from_server, is_set) = (packet.flags & 7 == 4, packet.flags >> 6 != 3);
    let is_good =
        is_from_server && is_set && (1..16).contains(&packet.stratum) && packet.originate == nonce;
    // The seconds wrap in 2036, and so this is right until 2106.
    let [first, last] = [packet.receive, packet.transmit].map(|it| {
        let seconds = ((it.get() >> 32) as u32).wrapping_sub(SECONDS_TO_1970);
        Duration::new(
            seconds.into(),
            (((it.get() & 0xffff_ffff) * 1_000_000_000) >> 32) as u32,
        )
    });
    (is_good && packet.transmit != 0).then(|| (first + last) / 2)
}

fn message(line: &LogLine, boot_time: Option<Duration>, host: &str) -> String {
    /// With its headers, it then fits IPv6's smallest packet.
    const MOST_BYTES: usize = 1000;
    let severity = match line.level {
        Level::Error => 3,
        Level::Warn => 4,
        _ => 6,
    };
    let time = boot_time.map_or("-".into(), |it| Timestamp(it + line.time).to_string());
    let (priority, number) = (FACILITY * 8 + severity, line.number % i32::MAX as u64 + 1);
    let mut message =
        format!("<{priority}>1 {time} {host} pollux - - [meta sequenceId=\"{number}\"] \u{feff}");
    for character in line.text.chars() {
        match character.is_control() {
            true => message.extend(character.escape_default()),
            false => message.push(character),
        }
    }
    message.truncate(message.floor_char_boundary(MOST_BYTES));
    message
}

#[test]
fn a_line_stays_one_message() {
    let line = LogLine {
        number: 4,
        time: Duration::from_millis(1500),
        level: Level::Warn,
        text: "a\n<0>b".into(),
    };
    assert_eq!(
        message(
            &line,
            Some(Duration::from_secs(1_798_761_599)),
            "192.0.2.10"
        ),
        "<28>1 2027-01-01T00:00:00.500Z 192.0.2.10 pollux - - [meta sequenceId=\"5\"] \u{feff}a\\n<0>b"
    );
}

#[test]
fn only_a_set_server_that_repeats_the_nonce_is_believed() {
    let answer = |flags, stratum, nonce: u64, seconds: u64| {
        let time = (seconds << 32 | 1 << 31).into();
        let packet = NtpPacket {
            flags,
            stratum,
            unused: [0; 22],
            originate: nonce.into(),
            receive: time,
            transmit: time,
        };
        server_time(packet.as_bytes(), 7).map(|it| it.as_millis())
    };
    assert_eq!(answer(0x24, 2, 7, 2_208_988_801), Some(1500));
    assert_eq!(answer(0x24, 2, 7, 0), Some(2_085_978_496_500));
    for (flags, stratum, nonce) in [(0x23, 2, 7), (0xe4, 2, 7), (0x24, 0, 7), (0x24, 2, 8)] {
        assert_eq!(answer(flags, stratum, nonce, 2_208_988_801), None);
    }
}
