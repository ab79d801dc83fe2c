//! The commands and their flags.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use kernel::config::Size;
use nvmet_import::{Address, Mapping};

use crate::plan::Drive;

/// An NVMe-oF appliance for Alibaba's erdma adapter, and a lab that runs it on a model of one.
///
/// Without a command, runs the demo.
#[derive(Parser)]
#[command(name = "pollux", version, args_conflicts_with_subcommands = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    demo: Appliances,
}

impl Cli {
    pub(crate) fn into_command(self) -> Command {
        self.command.unwrap_or(Command::Demo(self.demo))
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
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
    /// Check a configuration, and print it in full
    Check {
        /// The configuration
        file: PathBuf,
        /// Print the token and the keys, in place of "<unchanged>"
        #[arg(long)]
        show_secrets: bool,
    },
    /// Write a boot image for BIOS and UEFI, with a configuration inside
    Image {
        /// The configuration [default: DHCP, and nothing exported]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The image: a CD if the name ends in .iso, else a raw disk
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Convert a saved nvmetcli configuration, and print the result
    Import {
        /// What `nvmetcli save` wrote
        file: PathBuf,
        /// The serial number of the drive that was at a device path
        #[arg(long, value_name = "PATH=SERIAL[,namespace=N]")]
        map: Vec<Mapping>,
        /// The address of the ports to carry over, with its subnet's prefix length
        #[arg(long, value_name = "IP/LENGTH")]
        address: Option<Address>,
    },
    /// Boot a test kernel with an erdma function; its verdict is the exit status
    RunKernel(RunKernel),
    /// Measure Pollux against Linux's nvmet, and print a table
    Bench(crate::bench::Flags),
    /// Send the same commands to Pollux and to nvmet, and check how their answers differ
    #[command(hide = true)]
    Compare(crate::compare::Flags),
    /// Change a running appliance to a configuration, and show the difference
    Apply(Apply),
    /// Show a running appliance's hosts, namespaces, drives and recent log
    Status {
        #[command(flatten)]
        remote: Remote,
        /// Print the appliance's own JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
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
pub(crate) struct Appliances {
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
    /// The machine's RDMA adapter
    #[arg(long, value_enum, default_value_t)]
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
pub(crate) struct Host {
    /// Run this bash script on the Linux host
    #[arg(long, value_name = "FILE")]
    pub(crate) script: Option<PathBuf>,
    /// Mount this folder at /share, writable
    #[arg(long, value_name = "DIR")]
    pub(crate) share: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct RunKernel {
    /// The kernel
    pub(crate) elf: PathBuf,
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

/// The flags that reach a running appliance.
#[derive(Args)]
pub(crate) struct Remote {
    /// The appliance: HOST, HOST:PORT or its URL [default port: the file's, or 8080]
    #[arg(long, value_name = "ADDR")]
    pub(crate) to: String,
    /// A file that holds the token, or a configuration that does [default: $POLLUX_TOKEN, or
    /// the file that is applied]
    #[arg(long, value_name = "FILE", visible_alias = "config")]
    pub(crate) token_file: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Apply {
    /// The whole configuration
    pub(crate) file: PathBuf,
    #[command(flatten)]
    pub(crate) remote: Remote,
    /// Check it on the appliance and show the difference, but change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Apply it even if it removes what is served, loses data or ends management
    #[arg(long)]
    pub(crate) force: bool,
    /// Do not save it, so that a restart undoes it; a change that cannot be saved needs this
    #[arg(long)]
    pub(crate) no_save: bool,
    /// Apply it only in place of the configuration with this ETag, which `status` shows
    #[arg(long, value_name = "ETAG", value_parser = parse_etag)]
    pub(crate) if_match: Option<String>,
    /// Print the appliance's reply, with the difference, as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

/// Gives it with its quotes, which a shell may have taken off.
fn parse_etag(text: &str) -> Result<String, String> {
    let tag = text.trim().trim_matches('"');
    if tag.is_empty()
        || !tag
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || it == '-')
    {
        return Err("give the ETag that `pollux status` shows".into());
    }
    Ok(format!("\"{tag}\""))
}

fn parse_memory(text: &str) -> Result<u64, String> {
    const MIB: u64 = 1 << 20;
    match Size::parse(text) {
        Some(Size(bytes)) if bytes >= MIB && bytes.is_multiple_of(MIB) => Ok(bytes),
        _ => Err("give a whole number of MiB with its unit, such as 512MiB or 2GiB".into()),
    }
}
