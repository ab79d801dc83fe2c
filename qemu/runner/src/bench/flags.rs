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
    /// Race the SPDK that has been built in this folder too
    #[arg(long, value_name = "DIR", value_parser = find_spdk)]
    pub(super) spdk: Option<PathBuf>,
}

/// Gives the target's program.
fn find_spdk(folder: &str) -> Result<PathBuf, &'static str> {
    let program = PathBuf::from(folder).join("build/bin/nvmf_tgt");
    let cure = "it has no build/bin/nvmf_tgt: give the folder in which you have built SPDK";
    program.is_file().then_some(program).ok_or(cure)
}

/// Measures that are taken together.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Topic {
    /// 4 KiB random reads of RAM
    Read,
    /// 4 KiB random writes to RAM
    Write,
    /// 128 KiB and 1 MiB sequential reads and writes
    Large,
    /// 70% reads and 30% writes, and reads with a new key for each
    Mixed,
    /// One 4 KiB read at a time, alone and beside large writes
    Latency,
    /// Reads of a drive, and durable writes
    Drive,
    /// What an idle appliance uses
    Idle,
    /// Power-on to first connect
    Boot,
    /// Reads and writes of RAM over NVMe/TCP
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
    pub(super) const NATIVE: [Self; 8] = [
        Self::Read,
        Self::Write,
        Self::Large,
        Self::Mixed,
        Self::Latency,
        Self::Drive,
        Self::Idle,
        Self::Boot,
    ];
}
