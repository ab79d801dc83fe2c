//! The machine that both targets get, and the files behind it.

use std::fs;
use std::net::SocketAddrV4;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::contents::{Contents, NAMESPACE_BYTES};
use crate::cli::{Appliances, Boot, Fabric, Hardware, Target};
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
const DRIVE_FILE: &str = "drive.img";
const QEMU_ARGUMENTS: [[&str; 2]; 2] = [
    // The benchmark finds the core's thread by its name.
    ["-name", "bench,debug-threads=on"],
    // Two appliances read the drive's file at once.
    ["-set", "device.disk0.share-rw=true"],
];

pub(crate) struct Stand {
    pub(super) group: Group,
}

impl Stand {
    pub(crate) fn new() -> Result<Self> {
        let group = Group::new()?;
        let (contents, mut data) = (Contents::new(DRIVE_NAMESPACE), vec![0; NAMESPACE_BYTES]);
        for (page, bytes) in data.as_chunks_mut().0.iter_mut().enumerate() {
            contents.expected(page, bytes);
        }
        fs::write(group.path(DRIVE_FILE), data).context("cannot make the drive's file")?;
        Ok(Self { group })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.group.path(name)
    }

    pub(super) fn drive(&self) -> Drive {
        Drive {
            file: self.path(DRIVE_FILE),
            serial: SERIAL.into(),
            bus: Bus::Nvme,
            appliance: 0,
        }
    }

    /// An appliance that serves the drive and RAM.
    pub(super) fn plan(&self, target: Target, host: Option<Host>) -> Result<Plan> {
        self.plan_with(target, MEMORY, &ram(), host)
    }

    /// The same in another size, with `more` at the end of its configuration.
    pub(crate) fn plan_and(&self, target: Target, memory: u64, more: &str) -> Result<Plan> {
        self.plan_with(target, memory, &(ram() + more), None)
    }

    /// The same with a port for TCP too.
    pub(super) fn tcp_plan(&self, target: Target, has_tls: bool) -> Result<Plan> {
        let port = format!(
            "[[port]]\ntransport = 'tcp'\nservice = {}\n",
            TCP_ADDRESS.port()
        );
        let tls = has_tls
            .then(|| format!("tls = true\n[[host]]\nnqn = {TLS_HOST:?}\ntls_key = {TLS_KEY:?}\n"));
        self.plan_and(
            target,
            MEMORY,
            &format!("\n{port}{}", tls.unwrap_or_default()),
        )
    }

    /// An appliance that serves only the drive.
    pub(super) fn small_plan(&self, target: Target, memory: u64) -> Result<Plan> {
        self.plan_with(target, memory, "", None)
    }

    fn plan_with(
        &self,
        target: Target,
        memory: u64,
        more: &str,
        host: Option<Host>,
    ) -> Result<Plan> {
        let (address, port) = (Station::appliance(0), ADDRESS.port());
        let drive = namespace(DRIVE_NAMESPACE, &format!("drive = {SERIAL:?}"));
        let text = format!(
            "[network]\naddress = \"{address}\"\n[[port]]\nservice = {port}\n\
             [[subsystem]]\nnqn = {NQN:?}\nallow_any_host = true\n{drive}{more}"
        );
        let config = self.path("config.toml");
        fs::write(&config, text)?;
        let flags = Appliances {
            config: vec![config],
            drive: vec![self.drive()],
            no_store: false,
            target,
            hardware: Hardware {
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
        Plan::of_appliances(&flags, host)
    }
}

fn namespace(id: u32, backing: &str) -> String {
    format!("[[subsystem.namespace]]\nid = {id}\n{backing}\n")
}

fn ram() -> String {
    namespace(RAM_NAMESPACE, &format!("ram = {NAMESPACE_BYTES}"))
}
