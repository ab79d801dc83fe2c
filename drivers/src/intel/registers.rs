//! The registers and their bits, by the data sheets' names (82576, chapter 8; 82574, chapter 10).

/// A register that holds neither an address in memory nor a ring's length or tail.
#[derive(Clone, Copy)]
pub(super) struct Register(pub usize);

impl Register {
    /// The entry with this index, if the register is the first of a table.
    pub fn at(self, index: usize) -> Self {
        Self(self.0 + 4 * index)
    }

    /// This register of the queue whose registers start at `queue`.
    pub fn of(self, queue: usize) -> Self {
        Self(queue + self.0)
    }
}

pub(super) const CTRL: Register = Register(0x0000);
pub(super) const CTRL_MASTER_DISABLE: u32 = 1 << 2;
pub(super) const CTRL_SLU: u32 = 1 << 6;
pub(super) const CTRL_FORCE_SPEED_AND_DUPLEX: u32 = 0b11 << 11;
pub(super) const CTRL_RST: u32 = 1 << 26;
pub(super) const CTRL_FLOW_CONTROL: u32 = 0b11 << 27;
pub(super) const CTRL_VME: u32 = 1 << 30;

pub(super) const STATUS: Register = Register(0x0008);
pub(super) const STATUS_LU: u32 = 1 << 1;
pub(super) const STATUS_LAN_ID_SHIFT: u32 = 2;
pub(super) const STATUS_MASTER_ENABLE: u32 = 1 << 19;

pub(super) const EEC: Register = Register(0x0010);
pub(super) const EEC_AUTO_RD: u32 = 1 << 9;

pub(super) const CTRL_EXT: Register = Register(0x0018);
pub(super) const CTRL_EXT_DRV_LOAD: u32 = 1 << 28;

pub(super) const MDIC: Register = Register(0x0020);
pub(super) const MDIC_FIRST_PHY: u32 = 1 << 21;
pub(super) const MDIC_WRITE: u32 = 1 << 26;
pub(super) const MDIC_READ: u32 = 1 << 27;
pub(super) const MDIC_READY: u32 = 1 << 28;
pub(super) const MDIC_ERROR: u32 = 1 << 30;

pub(super) const IMC: Register = Register(0x00d8);

pub(super) const RCTL: Register = Register(0x0100);
pub(super) const RCTL_EN: u32 = 1 << 1;
pub(super) const RCTL_MPE: u32 = 1 << 4;
pub(super) const RCTL_LPE: u32 = 1 << 5;
pub(super) const RCTL_BAM: u32 = 1 << 15;
pub(super) const RCTL_SECRC: u32 = 1 << 26;

pub(super) const TCTL: Register = Register(0x0400);
pub(super) const TCTL_EN: u32 = 1 << 1;
pub(super) const TCTL_PSP: u32 = 1 << 3;

pub(super) const RXCSUM: Register = Register(0x5000);
pub(super) const RXCSUM_TUOFL: u32 = 1 << 9;
pub(super) const RXCSUM_PCSD: u32 = 1 << 13;

pub(super) const RAL: Register = Register(0x5400);
pub(super) const RAH: Register = Register(0x5404);
pub(super) const RAH_AV: u32 = 1 << 31;

pub(super) const MRQC: Register = Register(0x5818);
/// TCP over IPv4, and over IPv6 with and without extension headers.
pub(super) const MRQC_HASH_TCP: u32 = 1 << 16 | 1 << 18 | 1 << 21;
pub(super) const RETA: Register = Register(0x5c00);
pub(super) const RETA_WORDS: usize = 32;
pub(super) const RSSRK: Register = Register(0x5c80);

/// A queue's RXDCTL or TXDCTL.
pub(super) const DCTL: Register = Register(0x28);
pub(super) const DCTL_WRITE_BACK_EACH: u32 = 1 << 16;

pub(super) mod igb {
    use super::Register;

    pub const MRQC_RSS: u32 = 0b010;

    pub const SWSM: Register = Register(0x5b50);
    pub const SWSM_SMBI: u32 = 1 << 0;
    pub const SWSM_SWESMBI: u32 = 1 << 1;
    pub const SW_FW_SYNC: Register = Register(0x5b5c);
    /// Software's claim on each port's PHY. The card's firmware has the bit 16 places higher.
    pub const SW_PHY: [u32; 4] = [1 << 1, 1 << 2, 1 << 5, 1 << 6];

    pub const SRRCTL: Register = Register(0x0c);
    pub const SRRCTL_ADVANCED: u32 = 1 << 25;
    pub const SRRCTL_DROP_EN: u32 = 1 << 31;

    /// Fetches more descriptors when it has fewer than eight.
    pub const DCTL_PREFETCH: u32 = 8 | 1 << 8;
    pub const DCTL_ENABLE: u32 = 1 << 25;
}

pub(super) mod e1000e {
    use super::Register;

    pub const MRQC_RSS: u32 = 0b01;
    pub const RETA_QUEUE_SHIFT: u32 = 7;

    pub const EXTCNF_CTRL: Register = Register(0x0f00);
    pub const EXTCNF_CTRL_MDIO_SW: u32 = 1 << 5;

    pub const RFCTL: Register = Register(0x5008);
    pub const RFCTL_EXSTEN: u32 = 1 << 15;

    pub const TCTL_MULR: u32 = 1 << 28;

    /// The data sheet asks for bit 22, and gives it no name.
    pub const TXDCTL_REQUIRED: u32 = 1 << 22;
    pub const TXDCTL_GRAN: u32 = 1 << 24;

    pub const TARC: Register = Register(0x40);
    pub const TARC_ENABLE: u32 = 1 << 10;
    pub const TARC_ERRATA: u32 = 1 << 26;
    /// Compensation mode, and the errata of two queues.
    pub const TARC_TWO_QUEUES: u32 = 1 << 7 | 0b111 << 23;

    /// The bits that Intel's own drivers set against the card's errata, each with its register.
    pub const ERRATA: [(Register, u32); 3] = [
        (super::CTRL_EXT, 1 << 22),
        (Register(0x5b00), 1 << 22),
        (Register(0x5b64), 1 << 0),
    ];
}
