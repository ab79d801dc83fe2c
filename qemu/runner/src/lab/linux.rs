//! What the Linux host and the Linux target have in common.
//!
//! A guest has no disk and no initramfs. Its root is the cache's tree, read-only
//! over virtio-fs, and the runner talks to it through files in a second folder.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::machine::Assembly;
use super::{Rack, tsc};
use crate::plan::Station;
use crate::shell::quote;

const COMMON_FILES: [(&str, &str); 3] = [
    ("init", include_str!("../../guest/init.sh")),
    ("appliance", include_str!("../../guest/appliance.sh")),
    ("job", include_str!("../../guest/job.sh")),
];
const FSTAB: &str = include_str!("../../guest/fstab");
const FSTAB_SHARE: &str = "share /share virtiofs X-mount.mkdir\n";

const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 net.ifnames=0 \
    root=root rootfstype=virtiofs ro init=/usr/bin/sh";
/// Work that a guest can do without, and that is slow or misled under emulation.
/// With `norandmaps`, QEMU can use its translation of a library again for the next program.
const SHORTCUTS: &str = "mitigations=off cryptomgr.notests audit=0 no_timer_check \
    tsc=reliable init_on_alloc=0 nowatchdog i8042.noaux norandmaps";

const READ_ONLY: [&str; 2] = ["--cache=always", "--readonly"];
/// Every access goes to the workstation, so that all sides see the same files at once.
const COHERENT: [&str; 2] = ["--cache=never", "--allow-mmap"];

/// One Linux guest, before it boots.
pub(super) struct Guest<'a> {
    /// Its host name, and the name of its own folder in the exchange.
    pub(super) id: &'a str,
    /// What messages call it.
    pub(super) name: &'a str,
    /// The script that takes over from `init.sh`.
    pub(super) role: &'a str,
    pub(super) addresses: &'a [Station],
    pub(super) environment: &'a [(&'a str, String)],
    pub(super) share: Option<&'a Path>,
}

/// Writes the files that all guests use.
pub(super) fn prepare(rack: &Rack) -> Result<()> {
    for (name, text) in COMMON_FILES {
        fs::write(rack.exchange(name), text)?;
    }
    Ok(())
}

impl Guest<'_> {
    /// Makes `machine` boot this guest.
    pub(super) fn install(&self, rack: &Rack, machine: &mut Assembly) -> Result<()> {
        self.write_files(rack)?;
        self.serve(rack, machine, "root", rack.cache.linux_root(), READ_ONLY)?;
        self.serve(rack, machine, "lab", &rack.exchange(""), COHERENT)?;
        if let Some(share) = self.share {
            self.serve(rack, machine, "share", share, COHERENT)?;
        }
        let init = format!(
            "mount -t virtiofs lab /mnt && exec bash /mnt/init {}",
            self.id
        );
        let clock = format!("tsc_early_khz={}", *tsc::KILOHERTZ);
        let command_line = format!("{KERNEL_OPTIONS} {SHORTCUTS} {clock} -- -c \"{init}\"");
        machine.qemu.arg("-kernel").arg(rack.cache.linux_kernel());
        machine.qemu.args(["-append", &command_line]);
        Ok(())
    }

    fn write_files(&self, rack: &Rack) -> Result<()> {
        let addresses = self.addresses.iter().map(Station::to_string);
        let addresses = [("LAB_ADDRESSES", addresses.collect::<Vec<_>>().join(" "))];
        let variables = self.environment.iter().chain(&addresses);
        let assignments = variables.map(|(name, value)| format!("{name}={}\n", quote(value)));

        let folder = rack.exchange(self.id);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("environment"), assignments.collect::<String>())?;
        fs::write(folder.join("role"), self.role)?;
        let share = self.share.map_or("", |_| FSTAB_SHARE);
        Ok(fs::write(folder.join("fstab"), [FSTAB, share].concat())?)
    }

    /// Offers `folder` to the guest as the virtio file system `tag`.
    fn serve(
        &self,
        rack: &Rack,
        machine: &mut Assembly,
        tag: &str,
        folder: &Path,
        mode: [&str; 2],
    ) -> Result<()> {
        let stem = format!("{}-{tag}", self.id);
        let socket = rack.group.path(&stem);
        // After a power cut, the last server's socket may still be there.
        let _ = fs::remove_file(&socket);
        let mut server = rack.cache.tool("usr/libexec/virtiofsd");
        server.args([
            "--sandbox=none",
            "--inode-file-handles=never",
            "--log-level=error",
        ]);
        server.args(mode).arg("--socket-path").arg(&socket);
        server.arg("--shared-dir").arg(folder);
        let name = format!("the file server of {}", self.name);
        let mut server = rack
            .group
            .spawn(&name, &format!("{stem}.log"), &mut server)?;
        server.await_socket(&socket)?;
        machine.helpers.push(server);

        let back_end = format!("socket,id=fs-{tag},path={}", socket.display());
        let device = format!("vhost-user-fs-pci,chardev=fs-{tag},tag={tag}");
        machine
            .qemu
            .args(["-chardev", &back_end, "-device", &device]);
        Ok(())
    }
}
