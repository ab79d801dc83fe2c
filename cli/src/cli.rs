//! The commands and their flags.

use std::path::PathBuf;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use kernel::config::is_lvm_name;
use nvmet_import::{Address, Mapping};

/// An NVMe-oF appliance for Alibaba's erdma adapter, and a lab that runs it on a model of one.
///
/// Without a command, runs the demo.
#[derive(Parser)]
#[command(name = "pollux", version = runner::VERSION, args_conflicts_with_subcommands = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    demo: runner::Appliances,
}

impl Cli {
    /// Reads the command line, or exits with its help or its mistake.
    pub(crate) fn read() -> Command {
        let matches = with_lab_apart(Self::command()).get_matches();
        let cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        (cli.command).unwrap_or(Command::Lab(runner::Command::Demo(cli.demo)))
    }
}

/// clap has one heading for all commands, so the lab's are hidden there and listed here.
fn with_lab_apart(mut all: clap::Command) -> clap::Command {
    let lab = runner::Command::augment_subcommands(clap::Command::new("lab"));
    let lab = lab.subcommands(all.find_subcommand("new").cloned());
    let mut list = String::new();
    for command in lab.get_subcommands().filter(|it| !it.is_hide_set()) {
        let about = command.get_about().cloned().unwrap_or_default();
        list += &format!("  {:13}{about}\n", command.get_name());
        all = all.mut_subcommand(command.get_name(), |it| it.hide(true));
    }
    all.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n\
         Commands for operators:\n{{subcommands}}\n\n\
         Commands for the lab:\n{list}\nOptions of the demo:\n{{options}}"
    ))
}

#[derive(Subcommand)]
pub(crate) enum Command {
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
        #[arg(long, value_name = "FILE", required_unless_present = "upgrade")]
        out: Option<PathBuf>,
        /// Put this command's firmware on a stopped machine's boot disk, and keep all that is saved
        #[arg(long, value_name = "DISK", conflicts_with_all = ["config", "out"])]
        upgrade: Option<PathBuf>,
        /// Keep that firmware without a trial, for a disk that is neither NVMe nor virtio
        #[arg(long, conflicts_with = "out")]
        no_trial: bool,
    },
    /// Convert a saved nvmetcli configuration, and print the result
    Import {
        /// What `nvmetcli save` wrote
        file: PathBuf,
        /// The serial number of the drive that was at a device path, or vg:NAME=SERIAL,SERIAL for
        /// the drives of an LVM2 group
        #[arg(long, value_name = "PATH=SERIAL[,namespace=N]")]
        map: Vec<Mapping>,
        /// The address of the ports to carry over, with its subnet's prefix length
        #[arg(long, value_name = "IP/LENGTH")]
        address: Option<Address>,
        /// What `nvme tls-key --export` printed on the target
        #[arg(long, value_name = "FILE")]
        tls_keys: Option<PathBuf>,
    },
    /// Change a running appliance to a configuration, and show the difference
    Apply(Apply),
    /// Show a running appliance's hosts, namespaces, drives and recent log
    Status {
        #[command(flatten)]
        remote: Remote,
        /// Print the appliance's own JSON
        #[arg(long)]
        json: bool,
        /// Print only what is wrong, and exit with 3 if anything is
        #[arg(long, conflicts_with = "json")]
        check: bool,
    },
    /// List a running appliance's volume groups, volumes and free space, or delete a volume
    Volume {
        /// What to do
        #[arg(value_parser = ["list", "delete"], default_value = "list")]
        action: String,
        /// The volume to delete for good, which must not be exported
        #[arg(value_name = "GROUP/NAME", required_if_eq("action", "delete"), value_parser = parse_volume)]
        volume: Option<String>,
        #[command(flatten)]
        remote: Remote,
        /// Print the appliance's own JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a running appliance's configuration, with its secrets masked
    Config(Remote),
    /// Print a running appliance's log
    Logs {
        #[command(flatten)]
        remote: Remote,
        /// Keep printing new lines, also after a restart
        #[arg(short, long)]
        follow: bool,
    },
    /// Close a running appliance's connections, flush its drives and restart it
    Reboot(Remote),
    /// Send a running appliance this command's firmware, which it keeps only if it then serves
    Upgrade {
        #[command(flatten)]
        remote: Remote,
        /// Go back to the firmware that it ran before
        #[arg(long)]
        rollback: bool,
        /// Send this pollux.elf instead
        #[arg(long, value_name = "FILE", conflicts_with = "rollback")]
        firmware: Option<PathBuf>,
    },
    /// Print the certificate with which curl, Prometheus or a browser verifies an appliance
    Certificate {
        /// A file that holds the token which that client will send, or a configuration that does
        /// [default: $POLLUX_TOKEN]
        #[arg(long, value_name = "FILE", visible_alias = "config")]
        token_file: Option<PathBuf>,
    },
    /// Make a project for a kernel of your own, which `cargo run` boots in the lab
    New {
        /// The new folder, whose last part names the kernel
        name: PathBuf,
    },
    #[command(flatten)]
    Lab(runner::Command),
    /// Print the completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The flags that reach a running appliance.
#[derive(Args)]
pub(crate) struct Remote {
    /// The appliance: HOST, HOST:PORT or its URL, with http:// if it has no TLS [default port:
    /// the file's, or 8080]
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
    /// Exit with 3 if the dry run finds a difference
    #[arg(long, requires = "dry_run")]
    pub(crate) exit_code: bool,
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

fn parse_volume(text: &str) -> Result<String, String> {
    match text.split_once('/') {
        Some((group, name)) if is_lvm_name(group) && is_lvm_name(name) => Ok(text.into()),
        _ => Err("name it as `pollux volume` does, such as vg0/alpha".into()),
    }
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
