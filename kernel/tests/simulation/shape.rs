//! The parts of the configuration that live changes alter.

use std::fmt::Write;

use fastrand::Rng;
use kernel::config::Config;

use crate::harness::{BOTH_PORTS, Namespace, SUBSYSTEM};
use crate::reference::Volume;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// By volume.
    pub write_back: Vec<bool>,
    /// The RAM namespace's blocks past those of the hosts.
    spare_blocks: u64,
    /// Low enough for commands to wait.
    pub is_throttled: bool,
    has_idle_namespace: bool,
    has_idle_subsystem: bool,
}

impl Shape {
    pub fn of(volumes: &[Volume], rng: &mut Rng) -> Self {
        Self {
            write_back: volumes.iter().map(|volume| volume.write_back).collect(),
            spare_blocks: 0,
            is_throttled: rng.u8(..6) == 0,
            has_idle_namespace: false,
            has_idle_subsystem: false,
        }
    }

    pub fn changed(&self, rng: &mut Rng) -> Self {
        let mut write_back = self.write_back.clone();
        write_back[rng.usize(1..self.write_back.len())] ^= true;
        Self {
            write_back,
            spare_blocks: 8 * rng.u64(..3),
            is_throttled: rng.u8(..3) == 0,
            has_idle_namespace: rng.bool(),
            has_idle_subsystem: rng.bool(),
        }
    }

    pub fn config(&self, volumes: &[Volume]) -> Config {
        Config::parse(self.file(volumes).as_bytes()).unwrap()
    }

    /// With the smallest pool, so that a few commands can empty it.
    pub fn file(&self, volumes: &[Volume]) -> String {
        let subsystem = |nqn| format!("[[subsystem]]\nnqn = '{nqn}'\nallow_any_host = true\n");
        let idle_namespace = "[[subsystem.namespace]]\nid = 9\nram = 4096\n";
        let mut text = String::from(
            "network.address = '192.0.2.10/24'\npool = { unit = '64KiB', min = '64KiB', max = '1MiB' }\n",
        );
        text += BOTH_PORTS;
        if self.has_idle_subsystem {
            text += &(subsystem("nqn.2026-12.example.pollux:idle") + idle_namespace);
        }
        text += &subsystem(SUBSYSTEM);
        if self.has_idle_namespace {
            text += idle_namespace;
        }
        for (volume, write_back) in volumes.iter().zip(&self.write_back) {
            let Namespace { id, block, blocks } = volume.namespace;
            let size = (blocks + self.spare_blocks) * block as u64;
            let backing = match &volume.disk {
                None => format!("ram = {size}\nblock_size = {block}"),
                Some(disk) => format!(
                    "drive = '{}'\ndrive_namespace = {}\nwrite_back = {write_back}",
                    disk.drive.state().serial,
                    disk.id,
                ),
            };
            writeln!(text, "[[subsystem.namespace]]\nid = {id}\n{backing}").unwrap();
            if self.is_throttled {
                text += "max_iops = 50\n";
            }
        }
        text
    }
}
