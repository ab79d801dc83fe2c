//! The one frame that each side sends over TCP before its adapter takes the connection.

use zerocopy::big_endian::{U16 as Be16, U32 as Be32};

pub const REQUEST_KEY: [u8; 16] = *b"MPA ID Req Frame";
pub const REPLY_KEY: [u8; 16] = *b"MPA ID Rep Frame";
pub const REVISION: u8 = 129;
pub const FLAG_MARKERS: u8 = 0x80;
pub const FLAG_CRC: u8 = 0x40;
pub const FLAG_REJECT: u8 = 0x20;
pub const MAX_PRIVATE_DATA: usize = 256;
pub const CONGESTION_CONTROL_MASK: u32 = 0xf;
/// What both sides use when their congestion controls differ.
pub const CONGESTION_CONTROL_CUBIC: u8 = 1;

layouts! {
    /// The private data follows.
    pub struct MpaHeader [28] {
        pub key: [u8; 16],
        pub flags: u8,
        pub revision: u8,
        pub private_length: Be16,
        pub cookie: Be32,
        pub congestion_control: Be32,
    }
}
