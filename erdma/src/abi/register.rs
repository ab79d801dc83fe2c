//! The PCI function, and offsets of the registers in its BAR 0.

pub const VENDOR_ID: u16 = 0x1ded;
pub const DEVICE_ID: u16 = 0x107f;
pub const BAR0_SIZE: usize = 0x8_0000;
pub const MAX_VECTORS: usize = 32;

pub const VERSION: usize = 0x00;
pub const PROTOCOL: usize = 0x0c;
pub const CONTROL: usize = 0x10;
pub const STATUS: usize = 0x14;
/// MAC bytes 2 to 5, the first in the top bits.
pub const MAC_LOW: usize = 0x18;
/// MAC bytes 0 and 1, the first in bits 15:8.
pub const MAC_HIGH: usize = 0x1c;

pub const COMMAND_SQ_LOW: usize = 0x20;
pub const COMMAND_SQ_HIGH: usize = 0x24;
pub const COMMAND_CQ_LOW: usize = 0x28;
pub const COMMAND_CQ_HIGH: usize = 0x2c;
/// WQEBBs in the command SQ, and entries in the command CQ.
pub const COMMAND_DEPTH: usize = 0x30;
pub const COMMAND_EQ_DEPTH: usize = 0x34;
pub const COMMAND_EQ_LOW: usize = 0x38;
pub const COMMAND_EQ_HIGH: usize = 0x3c;
pub const AEQ_LOW: usize = 0x40;
pub const AEQ_HIGH: usize = 0x44;
pub const AEQ_DEPTH: usize = 0x48;
pub const DIRECT_WQE_GROUPS: usize = 0x4c;

// The rest are 64 bits wide.
pub const COMMAND_SQ_RECORD: usize = 0x60;
pub const COMMAND_CQ_RECORD: usize = 0x68;
pub const COMMAND_EQ_RECORD: usize = 0x70;
pub const AEQ_RECORD: usize = 0x78;
pub const SEND_COUNTERS: usize = 0x80;
pub const RECEIVE_COUNTERS: usize = 0xc0;

/// Version 2, big-endian: the only one that is known to report the end of a reset.
pub const VERSION_2: u32 = 2u32.swap_bytes();
pub const PROTOCOL_IWARP: u32 = 0;
pub const PROTOCOL_ROCE_V2: u32 = 1;
pub const CONTROL_RESET: u32 = 1 << 0;
pub const CONTROL_INIT: u32 = 1 << 1;
pub const STATUS_RESET_DONE: u32 = 1 << 0;
pub const STATUS_INIT_DONE: u32 = 1 << 1;
