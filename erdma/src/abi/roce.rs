//! The commands and fields that exist in RoCEv2 mode only.

use super::command::QpTransition;

/// The QP that takes connection management's messages.
pub const GSI_QPN: u32 = 1;
/// What comes before the message in a datagram's receive buffer: an IPv6 header, or 20 bytes of
/// junk and an IPv4 header.
pub const ROUTING_HEADER_SIZE: usize = 40;
pub const IPV4_HEADER_OFFSET: usize = 20;
/// Packet sequence numbers have 24 bits.
pub const PSN_MASK: u32 = (1 << 24) - 1;

codes! {
    pub enum RoceState {
        Reset = 0,
        Init = 1,
        ReadyToReceive = 2,
        ReadyToSend = 3,
        SendDrain = 4,
        SendError = 5,
        Error = 6,
    }

    /// The low four bits of the last word of CREATE_QP.
    pub enum QpKind {
        Reliable = 0,
        Datagram = 1,
    }
}

bitflags::bitflags! {
    /// The fields of a [`ModifyRoceQp`] that count.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct QpFields: u32 {
        const STATE = 1 << 0;
        const QKEY = 1 << 1;
        const ADDRESS = 1 << 2;
        const SEND_PSN = 1 << 3;
        const RECEIVE_PSN = 1 << 4;
        const PEER_QPN = 1 << 5;
    }
}

words! {
    pub struct GidSlot: u32 {
        pub index: u16,
        pub ipv6: bool,
        #[bits(14)] __: u16,
        pub delete: bool,
    }

    pub struct Flow: u32 {
        #[bits(20)] pub label: u32,
        pub ipv6: bool,
        #[bits(11)] __: u16,
    }

    pub struct PeerQpn: u32 {
        #[bits(20)] pub qpn: u32,
        #[bits(12)] __: u16,
    }

    /// R0 of QUERY_QP, whose body is the QPN.
    pub struct QpReport: u64 {
        #[bits(24)] pub send_psn: u32,
        #[bits(24)] pub receive_psn: u32,
        /// A [`RoceState`].
        pub state: u8,
        pub draining: bool,
        #[bits(7)] __: u8,
    }

    /// The last word of a datagram's CQE. Stored big-endian.
    pub struct DatagramSource: u32 {
        #[bits(20)] pub qpn: u32,
        pub service_level: u8,
        #[bits(3)] __: u8,
        pub ipv6: bool,
    }
}

layouts! {
    pub struct SetGid [20] {
        pub slot: GidSlot,
        pub gid: [u8; 16],
    }

    pub struct AddressVector [36] {
        pub flow: Flow,
        pub traffic_class: u8,
        pub hop_limit: u8,
        pub service_level: u8,
        pub reserved: u8,
        pub source_port: u16,
        pub gid_index: u16,
        pub mac: [u8; 6],
        pub padding: [u8; 2],
        pub gid: [u8; 16],
    }

    /// CREATE_AH, and DESTROY_AH, which uses `pd` and `number` alone.
    pub struct AhCommand [44] {
        pub pd: u32,
        pub number: u32,
        pub address: AddressVector,
    }

    pub struct ModifyRoceQp [60] {
        /// Its state is a [`RoceState`].
        pub transition: QpTransition,
        pub peer: PeerQpn,
        /// [`QpFields`].
        pub fields: u32,
        pub qkey: u32,
        pub receive_psn: u32,
        pub send_psn: u32,
        pub address: AddressVector,
    }
}
