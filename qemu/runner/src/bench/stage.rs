//! The machine that both targets get, and the files behind it.

use std::fs;
use std::net::SocketAddrV4;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Timing;
use super::contents::{Contents, NAMESPACE_BYTES, PAGES};
use crate::cli::{Appliances, Boot, Hardware, Target};
use crate::plan::{Bus, Drive, Host, Plan, Station};
use crate::process::Group;

pub(super) const NQN: &str = "nqn.2026-12.example.pollux:bench";
pub(super) const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Station::appliance(0).ip, 4420);
pub(super) const RAM_NAMESPACE: u32 = 1;
pub(super) const DRIVE_NAMESPACE: u32 = 2;

const CORES: u8 = 1;
const MEMORY: u64 = 512 << 20;
const SERIAL: &str = "bench";
const DRIVE_FILE: &str = "drive.img";

pub(super) struct Stage {
    pub(super) timing: Timing,
    pub(super) group: Group,
}

impl Stage {
    pub(super) fn new(timing: Timing) -> Result<Self> {
        let group = Group::new()?;
        let data = Contents::new(DRIVE_NAMESPACE).expected(0..PAGES);
        fs::write(group.path(DRIVE_FILE), data).context("cannot make the drive's file")?;
        Ok(Self { timing, group })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.group.path(name)
    }

    /// An appliance that serves the drive and RAM.
    pub(super) fn plan(&self, target: Target, host: Option<Host>) -> Result<Plan> {
        let ram = namespace(RAM_NAMESPACE, &format!("ram = {NAMESPACE_BYTES}"));
        self.plan_with(target, MEMORY, &ram, host)
    }

    /// An appliance that serves only the drive.
    pub(super) fn small_plan(&self, target: Target, memory: u64) -> Result<Plan> {
        self.plan_with(target, memory, "", None)
    }

    fn plan_with(
        &self,
        target: Target,
        memory: u64,
        more_namespaces: &str,
        host: Option<Host>,
    ) -> Result<Plan> {
        let (address, port) = (Station::appliance(0), ADDRESS.port());
        let drive = namespace(DRIVE_NAMESPACE, &format!("drive = {SERIAL:?}"));
        let text = format!(
            "[network]\naddress = \"{address}\"\n[[port]]\nservice = {port}\n\
             [[subsystem]]\nnqn = {NQN:?}\nallow_any_host = true\n{more_namespaces}{drive}"
        );
        let config = self.path("config.toml");
        fs::write(&config, text)?;
        let flags = Appliances {
            config: vec![config],
            drive: vec![Drive {
                file: self.path(DRIVE_FILE),
                serial: SERIAL.into(),
                bus: Bus::Nvme,
                appliance: 0,
            }],
            target,
            hardware: Hardware {
                cores: CORES,
                memory: Some(memory),
                boot: Boot::Pvh,
                model: None,
                // The benchmark finds the core's thread by its name.
                qemu_arg: vec!["-name".into(), "bench,debug-threads=on".into()],
            },
        };
        Plan::of_appliances(&flags, host)
    }
}

fn namespace(id: u32, backing: &str) -> String {
    format!("[[subsystem.namespace]]\nid = {id}\n{backing}\n")
}
