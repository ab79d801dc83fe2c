//! Send and receive queue entries.
//!
//! A WQE is one of the structures here, followed by its SGEs, inline bytes or pages.

use super::doorbell::RqDoorbell;
use zerocopy::big_endian::U32 as Be32;

codes! {
    /// Opcodes of WQEs and CQEs.
    pub enum Opcode {
        Write = 0,
        Read = 1,
        Send = 2,
        SendWithImmediate = 3,
        Receive = 4,
        ReceiveWriteWithImmediate = 5,
        ReceiveWithInvalidate = 6,
        WriteWithImmediate = 9,
        ReceiveWithImmediate = 12,
        SendWithInvalidate = 13,
        RegisterMr = 14,
        LocalInvalidate = 15,
        ReadWithInvalidate = 16,
        CompareAndSwap = 17,
        FetchAndAdd = 18,
    }
}

bitflags::bitflags! {
    /// The five access bits of an MR.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Rights: u8 {
        const REMOTE_ATOMIC = 1 << 0;
        const LOCAL_READ = 1 << 1;
        const LOCAL_WRITE = 1 << 2;
        const REMOTE_READ = 1 << 3;
        const REMOTE_WRITE = 1 << 4;
    }
}

words! {
    pub struct Stag: u32 {
        pub key: u8,
        #[bits(24)] pub index: u32,
    }

    pub struct WqeHeader: u64 {
        /// The producer index after this WQE.
        pub producer: u16,
        #[bits(6)] __: u8,
        pub signalled: bool,
        pub solicited: bool,
        pub fence: bool,
        pub inline: bool,
        pub direct: bool,
        #[bits(5)] pub opcode: u8,
        #[bits(20)] pub qpn: u32,
        /// The WQEBB count minus 1.
        #[bits(3)] pub extra_wqebbs: u8,
        __: bool,
        /// SGEs, or bytes if inline.
        pub count: u8,
    }

    pub struct RegisterAttributes: u32 {
        pub has_page_shift: bool,
        #[bits(5)] pub rights: u8,
        /// 0: the pages follow. 1: they are in the table named when the MR was created.
        #[bits(2)] pub mtt_level: u8,
        #[bits(4)] __: u8,
        #[bits(20)] pub page_count: u32,
    }
}

layouts! {
    pub struct Sge [16] {
        pub address: u64,
        pub length: u32,
        pub stag: u32,
    }

    pub struct SendWqe [16] {
        pub header: WqeHeader,
        /// A big-endian immediate, or the little-endian STag that the peer is to invalidate.
        pub immediate: [u8; 4],
        pub length: u32,
    }

    pub struct WriteWqe [32] {
        pub header: WqeHeader,
        pub immediate: Be32,
        pub length: u32,
        pub remote_stag: u32,
        pub remote_low: u32,
        pub remote_high: u32,
        pub reserved: u32,
    }

    /// A send on a datagram QP.
    pub struct DatagramWqe [32] {
        pub header: WqeHeader,
        pub immediate: Be32,
        pub length: u32,
        pub qkey: u32,
        pub qpn: u32,
        pub address_handle: u32,
        pub reserved: u32,
    }

    pub struct ReadWqe [48] {
        pub header: WqeHeader,
        pub invalidate_stag: u32,
        pub length: u32,
        pub local_stag: u32,
        pub local_low: u32,
        pub local_high: u32,
        pub reserved: u32,
        pub remote: Sge,
    }

    pub struct AtomicWqe [64] {
        pub header: WqeHeader,
        pub reserved: u64,
        pub swap_or_add: u64,
        pub compare: u64,
        pub remote: Sge,
        pub local: Sge,
    }

    /// REG_MR, and LOCAL_INV, which uses `stag` alone.
    pub struct RegisterWqe [32] {
        pub header: WqeHeader,
        pub start: u64,
        pub length: u32,
        pub stag: u32,
        pub attributes: RegisterAttributes,
        pub page_shift: u32,
    }

    pub struct Rqe [32] {
        pub header: RqDoorbell,
        pub reserved: u64,
        pub buffer: Sge,
    }
}
