//! What the adapter writes: completions and events.
//!
//! Rings start zeroed, and the owner bit is 1 on even laps. The word that holds it comes last.

use zerocopy::big_endian::U32 as Be32;

codes! {
    pub enum QueueType {
        Send = 0,
        Receive = 1,
        Command = 2,
    }

    /// Why a work request failed.
    #[non_exhaustive]
    pub enum Syndrome {
        Success = 0,
        General = 1,
        ReceiveBadWqe = 2,
        ReceiveBadStag = 3,
        ReceiveOutOfBounds = 4,
        ReceiveNoRight = 5,
        ReceiveWrongPd = 6,
        ReceiveAddressWrap = 7,
        SendBadWqe = 8,
        SendOrdExceeded = 9,
        SendBadStag = 10,
        SendOutOfBounds = 11,
        SendNoRight = 12,
        SendWrongPd = 13,
        SendAddressWrap = 14,
        Flushed = 15,
        RetriesExceeded = 16,
    }

    pub enum AsyncType {
        QpFatal = 0,
        QpRequest = 1,
        QpAccess = 2,
        Cq = 3,
        Other = 4,
    }
}

words! {
    /// Stored big-endian.
    pub struct CqeHeader: u32 {
        /// A [`Syndrome`], or a command's status.
        pub syndrome: u8,
        pub queue_type: u8,
        pub opcode: u8,
        #[bits(7)] __: u8,
        pub owner: bool,
    }

    pub struct CeqeHeader: u64 {
        #[bits(20)] pub cqn: u32,
        #[bits(11)] __: u16,
        pub owner: bool,
        #[bits(24)] pub producer: u32,
        #[bits(7)] __: u8,
        pub doorbell: bool,
    }

    pub struct AeqeHeader: u32 {
        pub subtype: u8,
        __: u8,
        /// An [`AsyncType`].
        pub kind: u8,
        #[bits(7)] __: u8,
        pub owner: bool,
    }
}

layouts! {
    pub struct Cqe [32] {
        /// A [`CqeHeader`].
        pub header: Be32,
        /// The WQE's first WQEBB, or the RQE, as an unmasked 16-bit count.
        pub index: Be32,
        pub qpn: Be32,
        /// The sender's four bytes, reversed: a little-endian immediate or a big-endian STag.
        pub immediate: [u8; 4],
        pub length: Be32,
        pub reserved: [u32; 2],
        pub datagram: Be32,
    }

    pub struct CommandCqe [32] {
        /// A [`CqeHeader`].
        pub header: Be32,
        /// The command's first WQEBB.
        pub index: Be32,
        /// R0 then R1, each with its low word first.
        pub results: [[Be32; 2]; 2],
        pub reserved: [u32; 2],
    }

    /// An entry of a completion EQ or of the command EQ.
    pub struct Ceqe [16] {
        pub header: CeqeHeader,
        pub reserved: u64,
    }

    pub struct Aeqe [16] {
        pub header: AeqeHeader,
        /// The CQN for [`AsyncType::Cq`], else the QPN.
        pub number: u32,
        pub data: u32,
        pub reserved: u32,
    }
}
