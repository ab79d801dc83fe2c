//! A folder of `tests/scripts` whose `main.sh` runs several parts in one lab.
//!
//! Its `0.toml`, `1.toml` and so on are the appliances. Each drive that they name gets a file, on
//! virtio if its serial number ends in `-virtio`. Appliances that name the same drive share it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use end_to_end::{Pollux, TempDir, pollux_binary, tempdir};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts");
const DRIVE_BYTES: u64 = 16 << 20;
/// Only there to end a hang. Each part has a limit of its own.
const TIMEOUT: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Short,
    Full,
}

pub struct Suite {
    name: &'static str,
    /// What the scripts find in `/share`.
    share: TempDir,
    /// More flags for `pollux host`.
    flags: Vec<&'static str>,
    /// The parts to run, unless `POLLUX_PARTS` names others. Empty means all.
    parts: &'static str,
}

impl Suite {
    pub fn new(name: &'static str) -> Self {
        let share = tempdir().unwrap();
        for folder in [name, "parts"] {
            copy_files(&Path::new(SCRIPTS).join(folder), share.path()).unwrap();
        }
        fs::copy(pollux_binary(), share.path().join("pollux")).unwrap();
        Self {
            name,
            share,
            flags: Vec::new(),
            parts: "",
        }
    }

    pub fn flags(mut self, flags: &[&'static str]) -> Self {
        self.flags.extend(flags);
        self
    }

    /// Turns each appliance's port into one for TCP, and runs only these `parts`.
    pub fn over_tcp(self, parts: &'static str) -> Self {
        const PORT: &str = "[[port]]\n";
        for file in (0..).map(|number| self.path(&format!("{number}.toml"))) {
            let Ok(mut config) = fs::read_to_string(&file) else {
                break;
            };
            if !config.contains(PORT) {
                config += PORT;
            }
            let config = config.replace(PORT, &format!("{PORT}transport = \"tcp\"\n"));
            fs::write(file, config).unwrap();
        }
        Self { parts, ..self }
    }

    pub fn run(self, form: Form) {
        let parts = env::var("POLLUX_PARTS").unwrap_or(self.parts.into());
        fs::write(self.path("wanted"), parts).unwrap();
        if form == Form::Full {
            fs::write(self.path("full"), "").unwrap();
        }
        let mut pollux = Pollux::new("host").args(&self.flags).share(&self.share);
        if let Ok(card) = env::var("POLLUX_CARD") {
            pollux = pollux.args(["--card", &card]);
        }
        for number in 0.. {
            let Ok(config) = fs::read_to_string(self.path(&format!("{number}.toml"))) else {
                break;
            };
            pollux = pollux.config(&config);
            for rest in config.split("drive = \"").skip(1) {
                let (serial, _) = rest.split_once('"').unwrap();
                pollux = pollux.args(["--drive", &self.drive(serial, number)]);
            }
        }
        let running = pollux.script(&format!("{}/main.sh", self.name)).start();
        let outcome = running.finish_within(TIMEOUT);
        outcome.assert_success().assert_printed("every part passed");
        print!("{}", outcome.stdout);
    }

    /// Makes an empty drive, and gives the value of `--drive` for it.
    fn drive(&self, serial: &str, appliance: usize) -> String {
        let file = self.path(&format!("{serial}.img"));
        File::create(&file).unwrap().set_len(DRIVE_BYTES).unwrap();
        let is_virtio = serial.ends_with("-virtio");
        let bus = if is_virtio { "virtio" } else { "nvme" };
        let file = file.display();
        format!("{file},serial={serial},bus={bus},appliance={appliance}")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.share.path().join(name)
    }
}

fn copy_files(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        fs::copy(entry.path(), to.join(entry.file_name()))?;
    }
    Ok(())
}
