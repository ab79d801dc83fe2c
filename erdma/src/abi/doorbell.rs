//! Doorbells: where in BAR 0 they are, and the 64-bit values that name a queue and its index.

use core::ops::Range;

pub const AEQ: usize = 0x50;
/// EQ `n` is rung at `EQ + n * EQ_STRIDE`. EQ 0 is the command EQ.
pub const EQ: usize = 0x100;
pub const EQ_STRIDE: usize = 8;
pub const COMMAND_SQ: usize = 0x200;
pub const COMMAND_CQ: usize = 0x300;

pub const SQ_SPACE: Range<usize> = 0x0_1000..0x6_1000;
pub const RQ_SPACE: Range<usize> = 0x6_1000..0x7_9000;
pub const CQ_SPACE: Range<usize> = 0x7_9000..0x7_a000;

/// Where a kernel rings every SQ.
pub const SQ: usize = 0x5_f000;
pub const RQ: usize = RQ_SPACE.start;
pub const CQ: usize = CQ_SPACE.start;

words! {
    /// Also rings the command SQ, with QPN 0.
    pub struct SqDoorbell: u64 {
        /// In WQEBBs.
        pub producer: u16,
        __: u16,
        #[bits(20)] pub qpn: u32,
        #[bits(12)] __: u16,
    }

    /// Also the first word of an RQE, where `producer` is the entry's index plus 1.
    pub struct RqDoorbell: u64 {
        pub producer: u16,
        __: u16,
        pub qpn: u32,
    }

    /// Also rings the command CQ, with CQN 0.
    pub struct CqDoorbell: u64 {
        #[bits(24)] pub consumer: u32,
        #[bits(4)] __: u8,
        #[bits(2)] pub event_count: u8,
        pub solicited_only: bool,
        pub arm: bool,
        #[bits(24)] pub cqn: u32,
        pub doorbell_count: u8,
    }

    pub struct EqDoorbell: u64 {
        #[bits(24)] pub consumer: u32,
        #[bits(7)] __: u8,
        pub arm: bool,
        __: u32,
    }
}
