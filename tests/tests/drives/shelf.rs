//! An appliance's drives and its configuration, put together side by side.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use end_to_end::{Pollux, TempDir, pollux_binary, tempdir};

const CONFIG: &str = r#"
[network]
address = "192.0.2.10/24"

[[subsystem]]
nqn = "nqn.2026-12.example.pollux:drives"
allow_any_host = true
"#;

/// QEMU's names for the two kinds of drive.
pub const NVME: &str = "nvme";
pub const VIRTIO: &str = "virtio-blk-pci";

/// The medium `NAME` is the file `NAME.img`, which a script finds in `/share`.
pub struct Shelf {
    folder: TempDir,
    config: String,
    namespaces: u32,
    qemu_args: Vec<String>,
}

impl Shelf {
    pub fn new() -> Self {
        Self {
            folder: tempdir().unwrap(),
            config: CONFIG.into(),
            namespaces: 0,
            qemu_args: Vec::new(),
        }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    /// Creates a sparse file, and gives its path as the value of a QEMU option.
    pub fn create(&self, file: &str, size: u64) -> String {
        let path = self.path(file);
        File::create(&path).unwrap().set_len(size).unwrap();
        path.to_str().unwrap().replace(',', ",,")
    }

    pub fn qemu(&mut self, option: &str, value: &str) -> &mut Self {
        self.qemu_args.extend([option.into(), value.into()]);
        self
    }

    pub fn medium(&mut self, name: &str, size: u64) -> &mut Self {
        self.medium_under(name, size, "driver=raw,file")
    }

    /// A medium below QEMU block drivers. `drivers` ends with the key of their file.
    pub fn medium_under(&mut self, name: &str, size: u64, drivers: &str) -> &mut Self {
        let file = self.create(&format!("{name}.img"), size);
        let options = format!("if=none,id={name},discard=unmap,{drivers}.filename={file}");
        self.qemu("-drive", &options)
    }

    /// Adds a drive whose medium and serial number are both `name`.
    pub fn drive(&mut self, device: &str, name: &str) -> &mut Self {
        self.qemu("-device", &format!("{device},drive={name},serial={name}"))
    }

    /// Exports a drive as the next namespace, counted from 1, with more lines of `settings`.
    pub fn export(&mut self, serial: &str, settings: &str) -> &mut Self {
        self.namespace(&format!("drive = {serial:?}\n{settings}"))
    }

    /// Adds the next namespace, with these lines.
    pub fn namespace(&mut self, settings: &str) -> &mut Self {
        self.namespaces += 1;
        let id = self.namespaces;
        self.config += &format!("[[subsystem.namespace]]\nid = {id}\n{settings}\n");
        self
    }

    pub fn volume_group(&mut self, name: &str, drives: &[&str]) -> &mut Self {
        self.config += &format!("[[volume_group]]\nname = {name:?}\ndrives = {drives:?}\n");
        self
    }

    /// Puts a file of `tests/scripts` where a script finds it.
    pub fn share(&mut self, script: &str) -> &mut Self {
        let from = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("scripts")
            .join(script);
        fs::copy(&from, self.folder.path().join(from.file_name().unwrap())).unwrap();
        self
    }

    /// Turns management on, and shares the command and the configuration, as `base.toml`.
    pub fn manage(&mut self) -> &mut Self {
        self.config += "[management]\ntoken = 'the-token-of-the-tests'\n";
        fs::write(self.path("base.toml"), &self.config).unwrap();
        fs::copy(pollux_binary(), self.path("pollux")).unwrap();
        self.share("parts/manage.sh")
    }

    /// The command that runs a script of `tests/scripts/drives` against these drives.
    pub fn host(&self, script: &str) -> Pollux {
        Pollux::new("host")
            .config(&self.config)
            .qemu_args(&self.qemu_args)
            .share(self.folder.path())
            .script(&format!("drives/{script}"))
    }
}
