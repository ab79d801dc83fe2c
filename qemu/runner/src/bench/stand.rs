//! The machine that both targets get, and the files behind it.

use std::fs;
use std::net::SocketAddrV4;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Racer;
use super::contents::{Contents, NAMESPACE_BYTES};
use crate::cli::{Appliances, Boot, Card, Fabric, Hardware, Target};
use crate::plan::{Bus, Drive, Host, Plan, Station};
use crate::process::Group;

pub(crate) const NQN: &str = "nqn.2026-12.example.pollux:bench";
pub(crate) const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Station::appliance(0).ip, 4420);
pub(super) const TCP_ADDRESS: SocketAddrV4 = SocketAddrV4::new(*ADDRESS.ip(), 4421);
pub(super) const TLS_HOST: &str = "nqn.2026-12.example.pollux:bench-host";
pub(super) const TLS_KEY: &str =
    "NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
pub(crate) const RAM_NAMESPACE: u32 = 1;
pub(crate) const DRIVE_NAMESPACE: u32 = 2;

const CORES: u8 = 1;
const MEMORY: u64 = 512 << 20;
const SERIAL: &str = "bench";
/// SPDK keeps half of it in huge pages.
const SPDK_MEMORY: u64 = 2 * MEMORY;
const QEMU_ARGUMENTS: [[&str; 2]; 2] = [
    // The benchmark finds the core's thread by its name.
    ["-name", "bench,debug-threads=on"],
    // QEMU's drive ignores FUA, and only Pollux knows to flush it. That must not wait for a real disk.
    ["-set", "drive.drive0.cache.no-flush=on"],
];

pub(crate) struct Stand {
    pub(super) group: Group,
    spdk: Option<PathBuf>,
}

impl Stand {
    pub(crate) fn new(spdk: Option<PathBuf>) -> Result<Self> {
        let group = Group::new()?;
        Ok(Self { group, spdk })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.group.path(name)
    }

    /// Gives the racer's own drive its first contents.
    pub(super) fn drive(&self, racer: Racer) -> Result<Drive> {
        let (contents, mut data) = (Contents::new(DRIVE_NAMESPACE), vec![0; NAMESPACE_BYTES]);
        for (page, bytes) in data.as_chunks_mut().0.iter_mut().enumerate() {
            contents.expected(page, bytes);
        }
        let file = self.path(&format!("{}.img", racer.key()));
        fs::write(&file, data).context("cannot make the drive's file")?;
        Ok(Drive {
            file,
            serial: SERIAL.into(),
            bus: Bus::Nvme,
            appliance: 0,
        })
    }

    /// An appliance that serves the drive and RAM.
    pub(super) fn plan(&self, target: Racer, host: Option<Host>) -> Result<Plan> {
        self.plan_with(target, MEMORY, ["", &ram()], host)
    }

    /// The same in another size, with `more` at the end of its configuration.
    pub(crate) fn plan_and(&self, target: Racer, memory: u64, more: &str) -> Result<Plan> {
        self.plan_with(target, memory, ["", &(ram() + more)], None)
    }

    /// The same with a port for TCP too, and jumbo frames. Smaller ones would cost a target with
    /// offloads no more, but the lab would set the pace.
    pub(super) fn tcp_plan(&self, target: Racer, has_tls: bool) -> Result<Plan> {
        let port = format!(
            "[[port]]\ntransport = 'tcp'\nservice = {}\n",
            TCP_ADDRESS.port()
        );
        let tls = has_tls
            .then(|| format!("tls = true\n[[host]]\nnqn = {TLS_HOST:?}\ntls_key = {TLS_KEY:?}\n"));
        let more = format!("{}\n{port}{}", ram(), tls.unwrap_or_default());
        self.plan_with(target, MEMORY, ["mtu = 9000", &more], None)
    }

    /// An appliance that serves only the drive.
    pub(super) fn small_plan(&self, target: Racer, memory: u64) -> Result<Plan> {
        self.plan_with(target, memory, ["", ""], None)
    }

    /// `network` has more keys for that table, and `more` ends the configuration.
    fn plan_with(
        &self,
        target: Racer,
        memory: u64,
        [network, more]: [&str; 2],
        host: Option<Host>,
    ) -> Result<Plan> {
        let (address, port) = (Station::appliance(0), ADDRESS.port());
        let drive = namespace(DRIVE_NAMESPACE, &format!("drive = {SERIAL:?}"));
        let text = format!(
            "[network]\naddress = \"{address}\"\n{network}\n[[port]]\nservice = {port}\n\
             [[subsystem]]\nnqn = {NQN:?}\nallow_any_host = true\n{drive}{more}"
        );
        let config = self.path("config.toml");
        fs::write(&config, text)?;
        let flags = Appliances {
            config: vec![config],
            drive: vec![self.drive(target)?],
            no_store: false,
            target: match target {
                Racer::Pollux => Target::Pollux,
                Racer::Nvmet | Racer::Spdk => Target::Linux,
            },
            hardware: Hardware {
                card: Card::Virtio,
                fabric: Fabric::Iwarp,
                cores: CORES,
                memory: Some(memory),
                boot: Boot::Pvh,
                model: None,
                qemu_arg: QEMU_ARGUMENTS
                    .as_flattened()
                    .iter()
                    .map(Into::into)
                    .collect(),
            },
        };
        let mut plan = Plan::of_appliances(&flags, host)?;
        for appliance in plan.appliances.iter_mut().filter(|_| target == Racer::Spdk) {
            (appliance.spdk, appliance.memory) = (self.spdk.clone(), SPDK_MEMORY);
        }
        Ok(plan)
    }
}

fn namespace(id: u32, backing: &str) -> String {
    format!("[[subsystem.namespace]]\nid = {id}\n{backing}\n")
}

fn ram() -> String {
    namespace(RAM_NAMESPACE, &format!("ram = {NAMESPACE_BYTES}"))
}
