//! The lab's commands and their flags.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Subcommand, ValueEnum, value_parser};
use kernel::config::Size;

use crate::plan::Drive;

/// The commands that run a lab.
#[derive(Subcommand)]
#[expect(missing_docs, reason = "clap would show a field's comment as help")]
pub enum Command {
    /// Boot an appliance and a Linux host, connect, write and verify
    Demo(Appliances),
    /// Boot the same machines, with a shell or a script on the Linux host
    Host {
        #[command(flatten)]
        host: Host,
        #[command(flatten)]
        appliances: Appliances,
    },
    /// Boot the appliance alone, and print how to attach a VM of your own
    Up(Appliances),
    /// Boot a test kernel with an erdma function; its verdict is the exit status
    RunKernel(RunKernel),
    /// Measure Pollux against Linux's nvmet, and print a table
    Bench(crate::bench::Flags),
    /// Send the same commands to Pollux and to nvmet, and check how their answers differ
    #[command(hide = true)]
    Compare(crate::compare::Flags),
    /// Run the cache's QEMU, for tests that need a machine unlike the lab's
    #[command(hide = true, disable_help_flag = true)]
    BareQemu {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Fetch the programs that only the tests need, and print their folder
    #[command(hide = true)]
    TestTools,
    /// Serve the adapter model; the runner runs itself for this
    #[command(name = MODEL_COMMAND, hide = true, disable_help_flag = true)]
    Model {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

pub(crate) const MODEL_COMMAND: &str = "serve-model";

/// The flags that describe appliances.
#[derive(Args)]
pub struct Appliances {
    /// A configuration; each makes one appliance [default: one open subsystem]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Vec<PathBuf>,
    /// A drive; without --config, each is exported
    #[arg(
        long,
        value_name = "FILE[,serial=S][,bus=nvme|virtio][,appliance=N]",
        value_parser = OsStringValueParser::new().try_map(Drive::parse)
    )]
    pub(crate) drive: Vec<Drive>,
    /// Leave each appliance with nowhere to save its configuration and reservations
    #[arg(long)]
    pub(crate) no_store: bool,
    /// What serves the configuration
    #[arg(long, value_enum, default_value_t)]
    pub(crate) target: Target,
    #[command(flatten)]
    pub(crate) hardware: Hardware,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Card {
    /// virtio-net, the only one that an erdma adapter works with
    #[default]
    Virtio,
    /// Intel's 82576
    Igb,
    /// Intel's 82574L
    E1000e,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Fabric {
    /// erdma in iWARP mode
    #[default]
    Iwarp,
    /// erdma in RoCEv2 mode; Linux guests then run a newer kernel
    Roce,
    /// No adapter; without --config, the port is then for TCP
    None,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Target {
    /// The firmware
    #[default]
    Pollux,
    /// Linux's nvmet
    Linux,
}

/// The flags that describe the machine of an appliance or a test kernel.
#[derive(Args)]
pub(crate) struct Hardware {
    /// The machine's cores
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..))]
    pub(crate) cores: u8,
    /// The machine's memory, such as 512MiB [default: what the configuration needs]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub(crate) memory: Option<u64>,
    /// The machine's network card
    #[arg(long, value_enum, default_value_t)]
    pub(crate) card: Card,
    /// The machine's RDMA adapter; beside an Intel card, the default is none
    #[arg(
        long,
        value_enum,
        default_value_t,
        default_value_ifs = [("card", "igb", "none"), ("card", "e1000e", "none")]
    )]
    pub(crate) fabric: Fabric,
    /// How the machine boots
    #[arg(long, value_enum, default_value_t)]
    pub(crate) boot: Boot,
    /// Run this program in place of erdma-model
    #[arg(long, value_name = "PROGRAM")]
    pub(crate) model: Option<PathBuf>,
    /// One more argument for the machine's QEMU
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub(crate) qemu_arg: Vec<OsString>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Boot {
    /// Directly, with no loader
    #[default]
    Pvh,
    /// From a disk image, through SeaBIOS and GRUB
    Bios,
    /// From a disk image, through OVMF and GRUB
    Uefi,
}

/// The flags that describe the Linux host.
#[derive(Args)]
#[group(skip)]
pub struct Host {
    /// Run this bash script on the Linux host
    #[arg(long, value_name = "FILE")]
    pub(crate) script: Option<PathBuf>,
    /// Mount this folder at /share, writable
    #[arg(long, value_name = "DIR")]
    pub(crate) share: Option<PathBuf>,
}

#[derive(Args)]
pub struct RunKernel {
    /// The kernel
    pub(crate) elf: PathBuf,
    /// If the kernel has tests, run only those whose names hold this
    pub(crate) filter: Option<String>,
    /// Cargo's users pass this from habit. A kernel's output is always shown.
    #[arg(long = "nocapture", alias = "no-capture", hide = true)]
    _nocapture: bool,
    /// Boot a second copy as its peer, unless --peer or --script gives it one
    #[arg(long)]
    pub(crate) twin: bool,
    /// Boot this kernel as its peer
    #[arg(long, value_name = "ELF", conflicts_with_all = ["script", "share"])]
    pub(crate) peer: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) host: Host,
    /// More text for the command line of each kernel
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) append: Option<String>,
    /// Give up after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u64).range(1..))]
    pub(crate) timeout: u64,
    /// Wait for a debugger before the first instruction, and never time out
    #[arg(long)]
    pub(crate) gdb: bool,
    #[command(flatten)]
    pub(crate) hardware: Hardware,
}

fn parse_memory(text: &str) -> Result<u64, String> {
    const MIB: u64 = 1 << 20;
    match Size::parse(text) {
        Some(Size(bytes)) if bytes >= MIB && bytes.is_multiple_of(MIB) => Ok(bytes),
        _ => Err("give a whole number of MiB with its unit, such as 512MiB or 2GiB".into()),
    }
}
