//! What the user asks of the benchmark.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// Write the figures here, and their chart beside it, ending in .svg
    #[arg(long, value_name = "FILE")]
    pub(super) json: Option<PathBuf>,
    /// Make fewer and shorter runs
    #[arg(long)]
    pub(super) quick: bool,
    /// Measure only these, given with commas between
    #[arg(long, value_enum, value_name = "TOPIC", value_delimiter = ',')]
    pub(super) only: Vec<Topic>,
    /// Make this many rounds of each target
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    pub(super) rounds: Option<u8>,
}

/// Measures that are taken together.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Topic {
    /// 4 KiB random reads of RAM
    Read,
    /// 4 KiB random writes to RAM
    Write,
    /// 128 KiB sequential reads and writes
    Large,
    /// One 4 KiB read at a time, alone and beside large writes
    Latency,
    /// 4 KiB random reads of a drive
    Drive,
    /// What an idle appliance uses
    Idle,
    /// Power-on to first connect
    Boot,
    /// Reads and writes of RAM over NVMe/TCP, against nvmet-tcp
    Tcp,
    /// The same with TLS
    Tls,
    /// Reads and writes of RAM in RoCEv2 mode, against iWARP mode
    Roce,
    /// A stock Linux host with fio
    Fio,
    /// The smallest machine that serves a drive
    Smallest,
    /// Instructions, doorbells and bytes
    Counts,
}

impl Topic {
    /// Those that share a boot, with the native initiator.
    pub(super) const NATIVE: [Self; 7] = [
        Self::Read,
        Self::Write,
        Self::Large,
        Self::Latency,
        Self::Drive,
        Self::Idle,
        Self::Boot,
    ];
}
