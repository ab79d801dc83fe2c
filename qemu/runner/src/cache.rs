//! The cache of QEMU, GRUB, the Linux guest and the tests' tools, made from Debian's packages.
//!
//! Each stage is a folder named after a hash of its recipe. It gets that name
//! only when it is whole, so a run that finds it needs neither lock nor network.

use std::env;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::process::Group;
use crate::tail::Tail;
use crate::{interrupt, note};

const COMMON: &str = include_str!("../recipes/debian.sh");
const PREPARE: &str = include_str!("../recipes/prepare.sh");
const TOOLS: &str = include_str!("../recipes/tools.sh");
const KERNEL: &str = include_str!("../recipes/kernel.sh");
const STABLE: &str = "suite=trixie\n";
const BACKPORTS: &str = "suite=trixie-backports\n";
const GUEST: &str = include_str!("../recipes/guest.sh");
const TEST_TOOLS: &str = include_str!("../recipes/test-tools.sh");
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

/// Which of Debian's kernels the guests run.
#[derive(Clone, Copy)]
pub(crate) enum Linux {
    Stable,
    /// Its erdma driver has RoCEv2 mode, which came with 6.14.
    Backported,
}

/// One folder of the cache, and how to make it.
struct Stage {
    title: &'static str,
    recipe: String,
    folder: PathBuf,
}

/// A cache that is ready for use.
pub(crate) struct Cache {
    root: PathBuf,
    tools: Stage,
    kernel: Stage,
    guest: Stage,
    test_tools: Stage,
}

impl Cache {
    /// Finds the cache, and makes whatever it lacks.
    pub(crate) fn open(linux: Linux) -> Result<Self> {
        Self::with(linux, |cache| {
            vec![&cache.tools, &cache.kernel, &cache.guest]
        })
    }

    /// Like [`Self::open`], for a caller that boots no Linux and need not wait for it.
    pub(crate) fn open_tools() -> Result<Self> {
        Self::with(Linux::Stable, |cache| vec![&cache.tools])
    }

    /// The folder with `chromium` and `promtool`, which only the tests wait for.
    pub(crate) fn test_tools() -> Result<PathBuf> {
        let cache = Self::with(Linux::Stable, |cache| vec![&cache.test_tools])?;
        Ok(cache.test_tools.folder)
    }

    fn with(linux: Linux, needs: fn(&Self) -> Vec<&Stage>) -> Result<Self> {
        let root = location()?;
        let kernel = match linux {
            Linux::Stable => [STABLE, KERNEL].concat(),
            Linux::Backported => [BACKPORTS, KERNEL].concat(),
        };
        let stage = |name, title, recipe: &str, inputs: &str| Stage {
            title,
            recipe: recipe.into(),
            folder: root.join(keyed(name, &[COMMON, inputs, recipe].concat())),
        };
        let cache = Self {
            tools: stage("tools", "QEMU and GRUB", TOOLS, ""),
            kernel: stage("kernel", "the Linux kernel", &kernel, ""),
            guest: stage("guest", "the Linux guest's tools", GUEST, &kernel),
            test_tools: stage("test-tools", "Chromium and promtool", TEST_TOOLS, ""),
            root,
        };
        let stages = needs(&cache);
        if missing(&stages).next().is_some() {
            let failed = || format!("cannot set up the lab in {}", cache.root.display());
            cache.provision(&stages).with_context(failed)?;
        }
        Ok(cache)
    }

    /// A file among the programs for the workstation.
    pub(crate) fn tool_file(&self, path: &str) -> PathBuf {
        self.tools.folder.join(path)
    }

    /// Runs one of those programs, on the cache's own libraries.
    pub(crate) fn tool(&self, path: &str) -> Command {
        let libraries = self.tool_file(LIBRARIES);
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(&libraries);
        command.arg(self.tool_file(path));
        command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
        command.env("GCONV_PATH", libraries.join("gconv"));
        command
    }

    pub(crate) fn linux_kernel(&self) -> PathBuf {
        self.kernel.folder.join("vmlinux")
    }

    pub(crate) fn linux_root(&self) -> &Path {
        &self.guest.folder
    }

    /// Where to keep a finding that holds for these tools under these `circumstances`.
    pub(crate) fn finding(&self, name: &str, circumstances: &str) -> PathBuf {
        self.root
            .join(keyed(name, &[TOOLS, circumstances].concat()))
    }

    fn provision(&self, stages: &[&Stage]) -> Result<()> {
        let _lock = self.lock()?;
        if missing(stages).next().is_none() {
            return Ok(());
        }
        note(format_args!(
            "setting up the lab in {}, once",
            self.root.display()
        ));
        let start = Instant::now();
        let unfinished = self.root.join("unfinished");
        // What an interrupted run left. Should some of it stay, it is in nobody's way.
        let _ = fs::remove_dir_all(&unfinished);
        fs::create_dir_all(&unfinished)?;

        self.follow("Debian's packages", PREPARE, &unfinished)?;
        for stage in missing(stages) {
            let work = tempfile::tempdir_in(&unfinished)?.keep();
            self.follow(stage.title, &stage.recipe, &work)?;
            // A power cut must not leave a stage that has its name but not its data.
            rustix::fs::syncfs(File::open(&work)?)?;
            fs::rename(work, &stage.folder)?;
        }
        fs::remove_dir_all(self.downloads())?;
        fs::remove_dir_all(unfinished)?;
        note(format_args!(
            "the lab is set up, after {} s",
            start.elapsed().as_secs()
        ));
        Ok(())
    }

    /// apt's state. It outlasts an interruption, so that no download is repeated.
    fn downloads(&self) -> PathBuf {
        self.root.join("debian")
    }

    fn lock(&self) -> Result<File> {
        let file = fs::create_dir_all(&self.root)
            .and_then(|()| File::create(self.root.join("lock")))
            .context("set POLLUX_CACHE to a folder that you can write in")?;
        let mut told = false;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Err(TryLockError::WouldBlock) if told => interrupt::pause()?,
                Err(TryLockError::WouldBlock) => {
                    note("waiting for another run to set up the lab");
                    told = true;
                }
            }
        }
    }

    /// Runs a recipe in `folder`, and shows its progress.
    fn follow(&self, title: &str, recipe: &str, folder: &Path) -> Result<()> {
        let group = Group::new()?;
        let mut progress = Tail::create(&group.path("progress"))?;
        let mut bash = Command::new("bash");
        bash.args(["-c", &[COMMON, recipe].concat(), "recipe"]);
        bash.current_dir(folder);
        bash.env("DEBIAN", self.downloads());
        bash.env("KERNEL", &self.kernel.folder);
        bash.stdin(Stdio::null())
            .stdout(group.open_log("progress")?);
        let name = format!("the recipe for {title}");
        group.spawn_redirected(&name, "log", &mut bash)?.finish(|| {
            for line in progress.lines()? {
                note(format_args!("  {title}: {line}"));
            }
            Ok(())
        })
    }
}

fn missing<'a>(stages: &[&'a Stage]) -> impl Iterator<Item = &'a Stage> {
    stages
        .iter()
        .copied()
        .filter(|stage| !stage.folder.exists())
}

fn location() -> Result<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let shared = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let root = variable("POLLUX_CACHE").or_else(|| Some(shared()?.join("pollux")));
    let root = std::path::absolute(root.context("there is no home folder: set POLLUX_CACHE")?)?;
    // The loader's list of library folders has no way to escape these.
    anyhow::ensure!(
        !root.to_string_lossy().contains([':', ';', '$']),
        "the cache's path, {root:?}, has a `:`, `;` or `$` in it: set POLLUX_CACHE to one without"
    );
    Ok(root)
}

fn keyed(name: &str, inputs: &str) -> String {
    let hash = Sha256::digest(inputs);
    let key = u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]);
    format!("{name}-{key:08x}")
}
