//! Boot media: GRUB for BIOS and UEFI, a Multiboot2 kernel, and its configuration as a module.

mod cd;
mod disk;
mod slots;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::cache::Cache;
use crate::process::Group;
use crate::shell::quote;
pub use slots::upgrade_disk;

/// The firmware's ELF file, which `build.rs` builds.
pub static FIRMWARE: &[u8] = include_bytes!(env!("POLLUX_FIRMWARE"));
/// Its version, which names the commit.
pub const VERSION: &str = env!("POLLUX_VERSION");
const KERNEL_FILE: &str = "pollux.elf";
const CONFIG_FILE: &str = "pollux.toml";
const BIOS_MODULES: &str = "usr/lib/grub/i386-pc";
const UEFI_MODULES: &str = "usr/lib/grub/x86_64-efi";
/// Built into GRUB, so that it loads nothing but its script.
const MODULES: &str = "normal multiboot2 all_video regexp part_gpt fat iso9660 loadenv tar test";
const SECTOR: u64 = 512;
const MIB: u64 = 1 << 20;

/// What an image is for.
#[derive(Clone, Copy)]
pub enum Medium {
    /// A raw disk.
    Disk,
    /// A CD.
    Cd,
}

/// A boot image of the firmware, in a temporary folder that goes with this value.
pub struct FirmwareImage {
    _group: Group,
    path: PathBuf,
}

impl FirmwareImage {
    /// Makes one with `config` inside.
    pub fn new(medium: Medium, config: &[u8]) -> Result<Self> {
        let (cache, group) = (Cache::open_tools()?, Group::new()?);
        let path = build(&cache, &group, "image", medium, &Payload::firmware(config))?;
        Ok(Self {
            _group: group,
            path,
        })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// What an image boots.
pub(crate) struct Payload<'a> {
    pub(crate) kernel: &'a [u8],
    pub(crate) command_line: &'a str,
    pub(crate) config: Option<&'a [u8]>,
}

/// Makes an image in the new folder `name` of `group`, and gives its path.
pub(crate) fn build(
    cache: &Cache,
    group: &Group,
    name: &str,
    medium: Medium,
    payload: &Payload,
) -> Result<PathBuf> {
    let workshop = Workshop::new(cache, group, name)?;
    let image = workshop.path("image");
    match medium {
        Medium::Disk => disk::build(&workshop, payload, &image)?,
        Medium::Cd => cd::build(&workshop, payload, &image)?,
    }
    Ok(image)
}

impl<'a> Payload<'a> {
    pub(crate) fn firmware(config: &'a [u8]) -> Self {
        // An empty file is valid, but a loader would take it for no module at all.
        let config = if config.is_empty() { b"\n" } else { config };
        Self {
            kernel: FIRMWARE,
            command_line: "",
            config: Some(config),
        }
    }

    /// GRUB's command that loads the kernel from its file.
    fn load_kernel(&self) -> String {
        let words = self.command_line.split_whitespace();
        let arguments: String = words.map(|word| format!(" {}", quote(word))).collect();
        format!("multiboot2 /{KERNEL_FILE}{arguments}\n")
    }

    /// Writes the kernel and GRUB's script, which starts with `load_kernel`. `config_device` is
    /// where GRUB finds the configuration, and `load_area` the command that loads what is saved.
    fn write_boot_files(
        &self,
        folder: &Path,
        load_kernel: String,
        config_device: &str,
        load_area: &str,
    ) -> Result<()> {
        let mut script = load_kernel;
        if self.config.is_some() {
            script += &format!("module2 {config_device}/{CONFIG_FILE}\n{load_area}");
        }
        fs::create_dir_all(folder)?;
        fs::write(folder.join("grub.cfg"), script + "boot\n")?;
        Ok(fs::write(folder.join(KERNEL_FILE), self.kernel)?)
    }

    fn write_config(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let write = |config| fs::write(folder.join(CONFIG_FILE), config);
        Ok(self.config.map_or(Ok(()), write)?)
    }
}

/// The cache's tools, and a folder to use them in.
struct Workshop<'a> {
    cache: &'a Cache,
    group: &'a Group,
    folder: PathBuf,
}

impl<'a> Workshop<'a> {
    fn new(cache: &'a Cache, group: &'a Group, name: &str) -> Result<Self> {
        let folder = group.path(name);
        fs::create_dir(&folder)?;
        Ok(Self {
            cache,
            group,
            folder,
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Runs a tool to its end, with the arguments that `prepare` gives it.
    fn run(&self, tool: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Result<()> {
        let mut command = self.cache.tool(tool);
        prepare(&mut command).stdout(self.group.open_log("image.log")?);
        let name = tool.rsplit('/').next().unwrap_or(tool);
        let mut process = self
            .group
            .spawn_redirected(name, "image.log", &mut command)?;
        process.finish(|| Ok(()))
    }

    /// Links GRUB for BIOS in this `format`. It looks for its script at `prefix`.
    fn grub_for_bios(&self, format: &str, prefix: &str, out: &Path) -> Result<()> {
        self.grub(format, BIOS_MODULES, prefix, out, &["biosdisk"])
    }

    /// Puts GRUB where UEFI looks for it, in a folder that will be a file system's root.
    fn grub_for_uefi(&self, prefix: &str, root: &Path) -> Result<()> {
        let folder = root.join("EFI/BOOT");
        fs::create_dir_all(&folder)?;
        self.grub(
            "x86_64-efi",
            UEFI_MODULES,
            prefix,
            &folder.join("BOOTX64.EFI"),
            &[],
        )
    }

    fn grub(
        &self,
        format: &str,
        library: &str,
        prefix: &str,
        out: &Path,
        more: &[&str],
    ) -> Result<()> {
        self.run("usr/bin/grub-mkimage", |grub| {
            grub.args(["--format", format, "--prefix", prefix]);
            grub.arg("--directory").arg(self.cache.tool_file(library));
            grub.arg("--output").arg(out);
            grub.args(MODULES.split(' ')).args(more)
        })
    }

    /// Makes a FAT file system of `size` bytes out of what `folder` holds.
    fn fat(&self, folder: &Path, label: &str, size: u64) -> Result<PathBuf> {
        let image = folder.with_extension("fat");
        let sectors = (size / SECTOR).to_string();
        self.run("usr/bin/mformat", |format| {
            // 64 heads of 32 sectors make a cylinder one MiB.
            format.args(["-C", "-h", "64", "-s", "32", "-T", &sectors, "-v", label]);
            format.arg("-i").arg(&image).arg("::")
        })?;
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            self.run("usr/bin/mcopy", |copy| {
                copy.args(["-s", "-i"]).arg(&image).arg(path).arg("::")
            })?;
        }
        Ok(image)
    }
}
