//! What kind of drive to model.

use std::time::Duration;

/// The fixed properties of a drive.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Up to 20 bytes.
    pub serial: &'static str,
    /// Up to 40 bytes.
    pub model: &'static str,
    /// The major and minor version of the specification.
    pub version: (u8, u8),
    /// The active namespaces, by ascending id.
    pub namespaces: Vec<Namespace>,
    /// The most I/O queue pairs.
    pub queues: u16,
    /// The most entries in an I/O ring.
    pub entries: u16,
    /// Doorbells are four bytes times two to this power apart.
    pub doorbell_stride: u8,
    /// The largest transfer is two to this power pages, or unlimited if it is zero.
    pub max_transfer: u8,
    /// Whether it has Write Zeroes and Dataset Management.
    pub optional_commands: bool,
    /// Whether it leaves a write with FUA in its cache, as QEMU's drive does.
    pub ignores_fua: bool,
    /// How long it says that it may take to start or stop.
    pub timeout: Duration,
    /// How long it takes to start.
    pub start_delay: Duration,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            serial: "MODEL0001",
            model: "Pollux drive model",
            version: (1, 4),
            namespaces: vec![Namespace::new(1, 1 << 21, 9)],
            queues: 64,
            entries: 1024,
            doorbell_stride: 0,
            max_transfer: 7,
            optional_commands: true,
            ignores_fua: false,
            timeout: Duration::from_secs(5),
            start_delay: Duration::from_millis(10),
        }
    }
}

/// One namespace of a drive. It takes memory only for the blocks that are written.
#[derive(Clone, Copy, Debug)]
pub struct Namespace {
    /// Its id.
    pub id: u32,
    /// The number of blocks.
    pub blocks: u64,
    /// The block size is two to this power.
    pub block_shift: u8,
    /// Bytes of metadata for each block.
    pub metadata: u16,
    /// Whether it is write-protected.
    pub read_only: bool,
}

impl Namespace {
    /// A writable namespace without metadata.
    pub fn new(id: u32, blocks: u64, block_shift: u8) -> Self {
        Self {
            id,
            blocks,
            block_shift,
            metadata: 0,
            read_only: false,
        }
    }
}
