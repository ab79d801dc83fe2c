//! Sizes and limits that the adapter does not report.

/// A block of a send or command ring, in bytes.
pub const WQEBB_SIZE: usize = 32;
pub const RQE_SIZE: usize = 32;
pub const CQE_SIZE: usize = 32;
pub const EQE_SIZE: usize = 16;

pub const MAX_WQEBBS_PER_WQE: usize = 4;
pub const WQEBBS_PER_COMMAND: usize = 4;
pub const MAX_SEND_WRS: usize = 8192;
pub const MAX_SQ_WQEBBS: usize = MAX_SEND_WRS * MAX_WQEBBS_PER_WQE;
pub const MAX_SEND_SGES: usize = 6;
pub const MAX_INLINE_BYTES: usize = 96;
pub const MAX_OUTSTANDING_READS: usize = 128;

/// Pages that fit in a REG_MR or CREATE_QP command, or in a REG_MR WQE.
pub const MAX_INLINE_PAGES: usize = 4;
pub const MAX_INLINE_CQ_PAGES: usize = 1;
pub const MAX_QP_RING_PAGES: usize = 2047;
pub const MAX_CQ_RING_PAGES: usize = 65535;
pub const MAX_FAST_REGISTER_PAGES: usize = 512;
/// Entries in each table of an MTT of level 2 or 3.
pub const MTT_ENTRIES_PER_PAGE: usize = 512;
pub const MAX_MTT_LEVEL: u8 = 3;

/// Most page shifts are sent with this subtracted.
pub const MIN_PAGE_SHIFT: u8 = 12;
pub const MAX_MR_PAGE_SHIFT: u8 = 30;
/// The largest pages that Linux gives each kind of ring.
pub const MAX_QP_PAGE_SHIFT: u8 = 20;
pub const MAX_CQ_PAGE_SHIFT: u8 = 25;

pub const MAX_PDS: u32 = 131_072;
pub const QPS_PER_BLOCK: u32 = 1024;
pub const CQS_PER_QP: u32 = 2;
pub const MRS_PER_QP: u32 = 2;
/// Completion event queues are numbered from 1 to this.
pub const MAX_CEQS: u8 = 31;
