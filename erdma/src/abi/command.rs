//! Commands and their results.
//!
//! A command is a [`CommandHeader`] and then a body, so offset 0 of a body is offset 8 of its slot.

use zerocopy::big_endian::U16 as Be16;

/// The first field of every [`OutputHeader`].
pub const OUTPUT_MAGIC: u16 = 0x5566;
/// The room that a driver gives a command that writes to memory.
pub const OUTPUT_SIZE: usize = 256;
/// The bit of [`ExtendedAttributes::mask`] for `delayed_acks`.
pub const ATTRIBUTE_DELAYED_ACKS: u32 = 1 << 0;

codes! {
    pub enum Module {
        Rdma = 0,
        Common = 1,
    }

    pub enum CommonOpcode {
        CreateEq = 0,
        DestroyEq = 1,
        QueryFirmware = 2,
        ConfigureMtu = 3,
        GetStats = 4,
        ConfigureDevice = 5,
        QueryEqContext = 6,
        SetRetransmissions = 7,
        AllocateDoorbells = 8,
        FreeDoorbells = 9,
        SetExtendedAttributes = 10,
        GetExtendedAttributes = 11,
    }

    pub enum RdmaOpcode {
        QueryDevice = 0,
        CreateQp = 1,
        DestroyQp = 2,
        ModifyQp = 3,
        CreateCq = 4,
        DestroyCq = 5,
        Reflush = 6,
        RegisterMr = 8,
        DeregisterMr = 9,
        QueryQpContext = 11,
        QueryCqContext = 12,
        SetGid = 14,
        CreateAh = 15,
        DestroyAh = 16,
        QueryQp = 17,
    }

    pub enum EqType {
        Async = 0,
        Completion = 1,
    }

    pub enum MrType {
        Normal = 0,
        FastRegister = 1,
        Dma = 2,
    }

    /// QP states in iWARP mode.
    pub enum IwarpState {
        Idle = 0,
        ReadyToReceive = 1,
        ReadyToSend = 2,
        Closing = 3,
        Terminate = 4,
        Error = 5,
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DeviceFlags: u8 {
        const EXTENDED_DOORBELLS = 1 << 3;
        const IPV6 = 1 << 4;
        const MULTI_LEVEL_MTT = 1 << 5;
        const DEBUG_DUMPS = 1 << 6;
        const ATOMICS = 1 << 7;
    }

    /// Which pages ALLOC_DB and FREE_DB are about.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DoorbellKinds: u32 {
        const SQ = 1 << 0;
        const RQ = 1 << 1;
        const CQ = 1 << 2;
    }
}

words! {
    pub struct CommandHeader: u64 {
        /// The producer index after this command.
        pub producer: u16,
        pub opcode: u8,
        #[bits(2)] pub module: u8,
        #[bits(6)] __: u8,
        pub tag: u16,
        #[bits(4)] __: u8,
        /// The WQEBB count minus 1.
        #[bits(3)] pub extra_wqebbs: u8,
        #[bits(9)] __: u16,
    }

    /// R0 of QUERY_DEVICE.
    pub struct Capabilities0: u64 {
        pub log_max_mr_size: u8,
        pub log_address_handles: u8,
        pub log_max_rq: u8,
        /// [`DeviceFlags`].
        pub flags: u8,
        __: u8,
        pub log_max_cq: u8,
        #[bits(4)] pub log_gids: u8,
        #[bits(12)] __: u16,
    }

    /// R1 of QUERY_DEVICE.
    pub struct Capabilities1: u64 {
        pub log_memory_windows: u8,
        __: u8,
        #[bits(12)] pub qp_blocks: u16,
        #[bits(4)] pub congestion_control: u8,
        pub local_dma_key: u32,
    }

    /// R0 of ALLOC_DB, named as commands name the pages. Linux rings RQs in the page that it
    /// calls `cq` here, and CQs in the page that it calls `rq`.
    pub struct DoorbellPages: u64 {
        pub sq: u16,
        __: u16,
        pub cq: u16,
        pub rq: u16,
    }

    /// The body of CONF_DEVICE.
    pub struct ConfigureDevice: u32 {
        #[bits(5)] pub page_shift: u8,
        #[bits(26)] __: u32,
        pub enable: bool,
    }

    pub struct CqShape: u32 {
        #[bits(20)] pub cqn: u32,
        /// Minus 12.
        #[bits(4)] pub page_shift: u8,
        pub log_depth: u8,
    }

    pub struct CqMtt: u32 {
        #[bits(10)] pub eqn: u16,
        __: bool,
        pub extended_doorbell: bool,
        #[bits(3)] __: u8,
        #[bits(1)] pub level: u8,
        pub page_count: u16,
    }

    pub struct RingShape: u32 {
        /// The QPN in the SQ's word, and the PD in the RQ's.
        #[bits(20)] pub number: u32,
        #[bits(12)] pub log_depth: u16,
    }

    pub struct RingCq: u32 {
        #[bits(24)] pub cqn: u32,
        __: bool,
        /// In the SQ's word only.
        pub extended_doorbells: bool,
        #[bits(2)] __: u8,
        /// Minus 12.
        #[bits(4)] pub page_shift: u8,
    }

    pub struct RingMtt: u32 {
        #[bits(1)] pub level: u8,
        #[bits(11)] pub page_count: u16,
        /// In units of 4 KiB.
        #[bits(20)] pub first_page_offset: u32,
    }

    pub struct QpTransition: u32 {
        #[bits(20)] pub qpn: u32,
        #[bits(4)] pub congestion_control: u8,
        /// An [`IwarpState`], or its like in RoCEv2 mode.
        pub state: u8,
    }

    /// Also the body of DEREG_MR, which uses `index` and `key` alone.
    pub struct MrIdentity: u32 {
        #[bits(20)] pub index: u32,
        pub key: u8,
        #[bits(3)] pub version: u8,
        pub valid: bool,
    }

    pub struct MrAccess: u32 {
        __: bool,
        #[bits(5)] pub rights: u8,
        /// An [`MrType`].
        #[bits(2)] pub kind: u8,
        #[bits(4)] __: u8,
        #[bits(20)] pub pd: u32,
    }

    pub struct MrMtt: u32 {
        #[bits(20)] pub page_count: u32,
        #[bits(2)] pub level: u8,
        #[bits(2)] __: u8,
        /// Minus 12. Version 1 only.
        #[bits(3)] pub table_page_shift: u8,
        /// The whole shift.
        #[bits(5)] pub page_shift: u8,
    }

    /// `pages[1]` of a version 1 REG_MR.
    pub struct MrHighBits: u64 {
        pub length: u32,
        /// Bits 20 and up of the page count.
        pub page_count: u32,
    }
}

// DESTROY_QP, DESTROY_CQ, CONF_MTU and SET_RETRANS_NUM have one `u32` for a body.
layouts! {
    /// CREATE_EQ, and DESTROY_EQ, which uses `vector`, `eqn` and `kind` alone.
    pub struct EqCommand [24] {
        pub ring: u64,
        pub vector: u8,
        pub eqn: u8,
        pub log_depth: u8,
        /// An [`EqType`].
        pub kind: u8,
        pub record_low: u32,
        pub record_high: u32,
        pub reserved: u32,
    }

    /// GET_STATS, and the other commands that answer in memory.
    pub struct Query [24] {
        pub reserved: u32,
        pub index: u32,
        pub output: u64,
        pub output_length: u32,
        pub reserved_tail: u32,
    }

    pub struct OutputHeader [16] {
        pub magic: u16,
        pub version: u8,
        pub length: u8,
        pub index: u32,
        pub reserved: u64,
    }

    /// The output of GET_STATS.
    pub struct Stats [104] {
        pub header: OutputHeader,
        pub send_requests: u64,
        pub sent: TrafficStats,
        pub received: TrafficStats,
    }

    pub struct TrafficStats [40] {
        pub packets: u64,
        pub bytes: u64,
        pub drops: u64,
        pub byte_rate_drops: u64,
        pub packet_rate_drops: u64,
    }

    /// SET_EXT_ATTR.
    pub struct ExtendedAttributes [8] {
        /// The fields that count.
        pub mask: u32,
        pub delayed_acks: u8,
        pub reserved: [u8; 3],
    }

    /// FREE_DB, and ALLOC_DB, which uses `kinds` alone. Pages are named as in [`DoorbellPages`].
    pub struct DoorbellCommand [12] {
        /// [`DoorbellKinds`].
        pub kinds: u32,
        pub rq: u16,
        pub sq: u16,
        pub reserved: u16,
        pub cq: u16,
    }

    pub struct CreateCq [32] {
        pub shape: CqShape,
        /// The only page, or the MTT.
        pub address_low: u32,
        pub address_high: u32,
        pub mtt: CqMtt,
        pub record: u64,
        /// In bytes.
        pub first_page_offset: u32,
        pub doorbell_page: u16,
        pub reserved: u16,
    }

    /// Each pair holds the SQ's value, then the RQ's. R0 is the QP's cookie.
    pub struct CreateQp [112] {
        pub shape: [RingShape; 2],
        pub cq: [RingCq; 2],
        /// The first page, or the MTT.
        pub address: [u64; 2],
        pub mtt: [RingMtt; 2],
        pub record: [u64; 2],
        /// Pages 1 to 3 at level 0.
        pub more_pages: [[u64; 3]; 2],
        pub rq_doorbell_page: u16,
        pub sq_doorbell_page: u16,
        /// Meaningful in RoCEv2 mode only.
        pub kind: u32,
    }

    /// MODIFY_QP in iWARP mode. All but `transition` matter only on the way to RTS.
    pub struct ModifyQp [28] {
        pub transition: QpTransition,
        pub peer_cookie: u32,
        pub remote_address: [u8; 4],
        pub local_address: [u8; 4],
        pub local_port: Be16,
        pub remote_port: Be16,
        pub send_next: u32,
        pub receive_next: u32,
    }

    pub struct Reflush [12] {
        pub qpn: u32,
        pub sq_producer: u32,
        pub rq_producer: u32,
    }

    pub struct RegisterMr [56] {
        pub identity: MrIdentity,
        pub access: MrAccess,
        pub start: u64,
        pub length: u32,
        pub mtt: MrMtt,
        /// The pages at level 0. Otherwise the top table, then [`MrHighBits`].
        pub pages: [u64; 4],
    }
}
