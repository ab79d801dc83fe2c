//! From flags to a checked description of the machines, before anything is fetched or started.

mod config_file;
mod drive;
mod station;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use erdma_model::Fabric;
use kernel::config::{Address, Config, Transport};

pub use self::config_file::{ConfigFile, read_file};
pub(crate) use self::drive::{Bus, Drive};
use self::station::MOST_APPLIANCES;
pub(crate) use self::station::Station;
use crate::cache::Linux;
use crate::cli::{self, Boot, Card, Hardware, Target};

const MIB: u64 = 1 << 20;
/// Memory for code, heap and queues. A guest costs only what it touches.
const BASE_MEMORY: u64 = 256 * MIB;

/// The whole lab.
pub(crate) struct Plan {
    pub(crate) appliances: Vec<Appliance>,
    pub(crate) host: Option<Host>,
    pub(crate) model: Model,
    /// Whether every adapter is in RoCEv2 mode.
    pub(crate) is_roce: bool,
}

/// Where the adapter model runs.
pub(crate) enum Model {
    /// In a process of its own: the user's program, if there is one.
    Program(Option<PathBuf>),
    /// In the runner, which then takes the host's place.
    Fabric(Fabric),
}

/// A machine under test.
pub(crate) struct Appliance {
    /// What messages call it.
    pub(crate) name: String,
    pub(crate) software: Software,
    /// SPDK's target, if Linux runs that in the place of nvmet.
    pub(crate) spdk: Option<PathBuf>,
    pub(crate) station: Station,
    pub(crate) card: Card,
    pub(crate) has_adapter: bool,
    pub(crate) boot: Boot,
    /// Whether the lab gives it a place to save.
    pub(crate) has_store: bool,
    pub(crate) cores: u8,
    pub(crate) memory: u64,
    pub(crate) drives: Vec<Drive>,
    /// The files of those drives that another appliance has too.
    pub(crate) shared_files: Vec<PathBuf>,
    pub(crate) qemu_args: Vec<OsString>,
}

pub(crate) enum Software {
    Firmware(ConfigFile),
    Linux(ConfigFile),
    TestKernel(TestKernel),
}

pub(crate) struct TestKernel {
    pub(crate) path: PathBuf,
    pub(crate) elf: Vec<u8>,
    pub(crate) command_line: String,
    pub(crate) await_debugger: bool,
}

/// The Linux host.
pub(crate) struct Host {
    /// Without one, it gives the user a shell.
    pub(crate) script: Option<Vec<u8>>,
    pub(crate) share: Option<PathBuf>,
}

impl Plan {
    pub(crate) fn of_appliances(flags: &cli::Appliances, host: Option<Host>) -> Result<Self> {
        let mut drives = Vec::new();
        for drive in &flags.drive {
            drives.push(drive.resolve(&drives)?);
        }
        let transport = match flags.hardware.fabric {
            cli::Fabric::None => Transport::Tcp,
            _ => Transport::Rdma,
        };
        let files = config_files(&flags.config, transport, &drives)?;

        let count = files.len();
        let mut appliances = Vec::new();
        for (number, file) in files.into_iter().enumerate() {
            let name = match count {
                1 => "the appliance".to_owned(),
                _ => format!("appliance {number}"),
            };
            let station = Station::appliance(number).configured(&file.config.network);
            check_is_free(&name, station, &appliances)?;
            let software = match flags.target {
                Target::Pollux => Software::Firmware(file),
                Target::Linux => {
                    check_suits_nvmet(&file.config, &flags.hardware)?;
                    Software::Linux(file)
                }
            };
            let own_drives = drives.iter().filter(|drive| drive.appliance == number);
            let is_shared = |own: &&Drive| {
                (drives.iter()).any(|other| other.appliance != number && other.has_file_of(own))
            };
            let shared = own_drives.clone().filter(is_shared);
            appliances.push(Appliance {
                shared_files: shared.map(|drive| drive.file.clone()).collect(),
                drives: own_drives.cloned().collect(),
                has_store: !flags.no_store,
                ..Appliance::new(name, software, station, &flags.hardware)
            });
        }
        Ok(Self::new(appliances, host, &flags.hardware))
    }

    pub(crate) fn of_kernels(flags: &cli::RunKernel) -> Result<Self> {
        let kernel = |name: &str, path: &Path, own: Station, peer: Station, await_debugger| {
            let mut command_line = format!("address={own} peer={}", peer.ip);
            command_line.extend(flags.append.iter().flat_map(|text| [" ", text]));
            let software = Software::TestKernel(TestKernel {
                path: path.to_owned(),
                elf: read_elf(path)?,
                command_line,
                await_debugger,
            });
            anyhow::Ok(Appliance::new(name.into(), software, own, &flags.hardware))
        };
        let (first, second) = (Station::appliance(0), Station::HOST);
        let mut appliances = vec![kernel("the kernel", &flags.elf, first, second, flags.gdb)?];
        if let Some(elf) = &flags.peer {
            appliances.push(kernel("the peer", elf, second, first, false)?);
        }
        let host = Host::new(&flags.host)?;
        ensure!(
            host.script.is_some() || host.share.is_none(),
            "--share is for the Linux peer: give it a --script"
        );
        let host = host.script.is_some().then_some(host);
        Ok(Self::new(appliances, host, &flags.hardware))
    }

    fn new(appliances: Vec<Appliance>, host: Option<Host>, hardware: &Hardware) -> Self {
        Self {
            appliances,
            host,
            model: Model::Program(hardware.model.clone()),
            is_roce: hardware.fabric == cli::Fabric::Roce,
        }
    }

    /// The kernel that Linux guests need. A lab without one takes the usual, for its trial of KVM.
    pub(crate) fn linux(&self) -> Linux {
        let is_linux = |each: &Appliance| matches!(each.software, Software::Linux(_));
        match self.is_roce && (self.host.is_some() || self.appliances.iter().any(is_linux)) {
            true => Linux::Backported,
            false => Linux::Stable,
        }
    }

    /// The host's own address, then one in each other subnet that an appliance is in.
    pub(crate) fn host_addresses(&self) -> Vec<Station> {
        let taken: Vec<_> = self.appliances.iter().map(|each| each.station.ip).collect();
        let mut addresses = vec![Station::HOST];
        for appliance in &self.appliances {
            let gateway = appliance.config().and_then(|config| config.network.gateway);
            let neighbour = appliance.station.neighbour(gateway, &taken);
            addresses.extend(neighbour.filter(|address| !addresses.contains(address)));
        }
        addresses
    }

    /// The runner's own place beside an appliance, from which it forwards connections there.
    pub(crate) fn forwarder(&self, number: usize) -> Option<Station> {
        let appliances = self.appliances.iter().map(|each| each.station);
        let machines = appliances.chain(self.host_addresses());
        let mut taken: Vec<_> = machines.map(|each| each.ip).collect();
        let mut forwarder = None;
        for (number, appliance) in self.appliances[..=number].iter().enumerate() {
            forwarder = appliance.station.forwarder(number, &taken);
            taken.extend(forwarder.map(|station| station.ip));
        }
        forwarder
    }
}

impl Appliance {
    fn new(name: String, software: Software, station: Station, hardware: &Hardware) -> Self {
        let mut appliance = Self {
            name,
            software,
            spdk: None,
            station,
            card: hardware.card,
            has_adapter: hardware.fabric != cli::Fabric::None,
            boot: hardware.boot,
            has_store: true,
            cores: hardware.cores,
            memory: BASE_MEMORY,
            drives: Vec::new(),
            shared_files: Vec::new(),
            qemu_args: hardware.qemu_arg.clone(),
        };
        let needed = appliance.config().map(memory_needed);
        appliance.memory = hardware.memory.or(needed).unwrap_or(BASE_MEMORY);
        appliance
    }

    /// The MAC address of a second card, if the configuration gives management one of its own.
    pub(crate) fn management_card(&self) -> Option<[u8; 6]> {
        let mac = self.config()?.management_network()?.mac;
        mac.filter(|&it| it != self.station.mac && matches!(self.software, Software::Firmware(_)))
    }

    pub(crate) fn uses_dhcp(&self) -> bool {
        self.config()
            .is_some_and(|config| config.network.address == Address::Dhcp)
    }

    /// A test kernel's file. It is empty for other software.
    pub(crate) fn elf(&self) -> &[u8] {
        match &self.software {
            Software::TestKernel(kernel) => &kernel.elf,
            Software::Firmware(_) | Software::Linux(_) => &[],
        }
    }

    pub(crate) fn config(&self) -> Option<&Config> {
        match &self.software {
            Software::Firmware(file) | Software::Linux(file) => Some(&file.config),
            Software::TestKernel(_) => None,
        }
    }
}

impl Host {
    pub(crate) fn new(flags: &cli::Host) -> Result<Self> {
        let read =
            |path| fs::read(path).with_context(|| format!("cannot read the script {path:?}"));
        if let Some(share) = &flags.share {
            fs::read_dir(share).with_context(|| format!("cannot share the folder {share:?}"))?;
        }
        Ok(Self {
            script: flags.script.as_ref().map(read).transpose()?,
            share: flags.share.as_ref().map(std::path::absolute).transpose()?,
        })
    }
}

/// One configuration for each appliance.
fn config_files(
    paths: &[PathBuf],
    transport: Transport,
    drives: &[Drive],
) -> Result<Vec<ConfigFile>> {
    let count = paths.len().max(1);
    ensure!(
        count <= MOST_APPLIANCES,
        "the lab holds at most {MOST_APPLIANCES} appliances"
    );
    if let Some(Drive {
        file, appliance, ..
    }) = drives.iter().find(|d| d.appliance >= count)
    {
        bail!(
            "the drive {file:?} is for appliance {appliance}, but the last is {}: \
             give one --config for each appliance",
            count - 1
        );
    }
    if paths.is_empty() {
        let address = Station::appliance(0).to_string();
        return Ok(vec![ConfigFile::open_to_all(&address, transport, drives)?]);
    }
    paths.iter().map(|path| ConfigFile::read(path)).collect()
}

fn memory_needed(config: &Config) -> u64 {
    let sizes = config.namespaces().filter_map(|it| it.backing.ram_size());
    // The extra share is for the tables that keep track of the pages.
    let ram = sizes.map(|size| size.saturating_add(size / 32));
    let others = [BASE_MEMORY, config.pool.max, config.pool.in_capsule];
    ram.chain(others).fold(0, u64::saturating_add) / MIB * MIB
}

fn check_is_free(name: &str, station: Station, earlier: &[Appliance]) -> Result<()> {
    let others = earlier
        .iter()
        .map(|other| (other.name.as_str(), other.station));
    for (owner, other) in others.chain([("the Linux host", Station::HOST)]) {
        ensure!(
            other.ip != station.ip,
            "{name} and {owner} both have the address {}: change network.address",
            station.ip
        );
        ensure!(
            other.mac != station.mac,
            "{name} and {owner} both have the MAC {}: change network.mac",
            station.mac_text()
        );
    }
    Ok(())
}

fn check_suits_nvmet(config: &Config, hardware: &Hardware) -> Result<()> {
    ensure!(
        hardware.card == Card::Virtio,
        "--target linux has no driver for Intel's cards: leave out --card"
    );
    ensure!(
        hardware.boot == Boot::Pvh,
        "--target linux boots only directly: leave out --boot"
    );
    ensure!(
        config.network.address != Address::Dhcp,
        "--target linux has no DHCP client: set network.address, as in \"{}\"",
        Station::appliance(0)
    );
    for subsystem in &config.subsystems {
        ensure!(
            config.hosts.iter().all(|it| it.key.is_empty()) || !subsystem.allow_any_host,
            "Linux's nvmet asks for no key where any host is allowed: \
             use allowed_hosts for --target linux"
        );
        ensure!(
            subsystem.ana_groups.is_empty(),
            "--target linux sets no ANA states: remove [[subsystem.ana_group]]"
        );
        for namespace in &subsystem.namespaces {
            ensure!(
                !namespace.read_only,
                "Linux's nvmet has no read-only namespaces: remove read_only for --target linux"
            );
            ensure!(
                namespace.max_iops.is_none() && namespace.max_bandwidth.is_none(),
                "Linux's nvmet has no limits: remove max_iops and max_bandwidth for --target linux"
            );
        }
    }
    Ok(())
}

fn read_elf(path: &Path) -> Result<Vec<u8>> {
    let elf = fs::read(path).with_context(|| format!("cannot read the kernel {path:?}"))?;
    ensure!(
        elf.starts_with(b"\x7fELF"),
        "{path:?} is not an ELF file: give a kernel with a PVH entry"
    );
    Ok(elf)
}
