//! What QEMU's NVMe drive gives by itself: no processor is emulated, and there is no adapter.
//!
//! The runner is the driver. It reaches the registers through QEMU's `qtest` protocol, and the
//! stopped machine's memory through a file.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nvmf::wire::codes::nvm;
use zerocopy::IntoBytes;

use super::contents::{Contents, PAGE, PAGES};
use super::load::{BLOCKS_PER_PAGE, PATIENCE, SEED};
use super::placement::Placement;
use super::stand::DRIVE_NAMESPACE;
use super::{Racer, Stage};
use crate::cache::Cache;
use crate::lab::{add_drive, qemu_program};

const MEMORY: &str = "16M";
/// Where the rings start, two for each queue. It is above the holes in a PC's memory.
const RINGS: u64 = 1 << 20;
const BUFFERS: u64 = 2 << 20;
const ENTRIES: u32 = 256;
/// With so many commands the drive never runs dry, and doorbells are too rare to slow it.
const SATURATING_DEPTH: usize = 128;
const REPORT_EVERY: u32 = 16;
const COMMAND_SIZE: u64 = 64;
const COMPLETION_SIZE: u64 = 16;

/// The drive's configuration space, as port 0xcf8 names it: it has the first free slot.
const PCI_FUNCTION: u32 = 1 << 31 | 1 << 11;
const PCI_COMMAND: u32 = 0x04;
const PCI_BAR: u32 = 0x10;
const MEMORY_AND_BUS_MASTER: u32 = 0b110;
const REGISTERS: u32 = 0xe000_0000;

const CONFIGURATION: u32 = 0x14;
const ADMIN_SIZES: u32 = 0x24;
const ADMIN_COMMANDS: u32 = 0x28;
const ADMIN_COMPLETIONS: u32 = 0x30;
const DOORBELLS: u32 = 0x1000;
/// With the usual sizes of entries.
const ENABLED: u32 = 0x0046_0001;
const CREATE_SQ: u8 = 0x01;
const CREATE_CQ: u8 = 0x05;
const CONTIGUOUS: u32 = 1;

/// The best rate of 4 KiB random reads, at `depth` or deeper. Every byte is checked.
pub(super) fn iops(stage: &Stage, depth: usize) -> Result<f64> {
    let (socket, memory) = (stage.stand.path("qtest"), stage.stand.path("memory"));
    for file in [&socket, &memory] {
        // An earlier round's.
        let _ = fs::remove_file(file);
    }
    let (listener, backend) = (
        format!("unix:{},server=on,wait=off", socket.display()),
        format!(
            "memory-backend-file,id=memory,size={MEMORY},share=on,mem-path={}",
            memory.display()
        ),
    );
    let mut command = qemu_program(&Cache::open_tools()?);
    command.args(["-nodefaults", "-no-user-config", "-display", "none", "-S"]);
    command.args(["-machine", "q35,memory-backend=memory", "-object", &backend]);
    command.args(["-qtest", &listener, "-qtest-log", "none"]);
    add_drive(&mut command, 0, &stage.stand.drive(Racer::Pollux)?, "");
    let mut qemu = (stage.stand.group).spawn("the drive's QEMU", "drive.log", &mut command)?;
    qemu.await_socket(&socket)?;

    let monitor = UnixStream::connect(&socket)?;
    monitor.set_read_timeout(Some(PATIENCE))?;
    let mut monitor = Monitor(BufReader::new(monitor));
    monitor.enable_drive()?;
    let memory = File::options().read(true).write(true).open(memory)?;
    let mut queue = Queue {
        monitor,
        memory,
        id: 0,
        posted: 0,
        taken: 0,
        reported: 0,
    };
    queue.become_io_queue()?;
    let _placement = Placement::separate_self(qemu.id())?;
    let mut reader = Reader {
        queue,
        random: fastrand::Rng::with_seed(SEED),
        pages: Vec::new(),
    };
    let mut best = 0.0;
    for depth in [depth, SATURATING_DEPTH] {
        let new_slots = reader.pages.len()..depth;
        reader.pages.resize(depth, 0);
        new_slots.into_iter().try_for_each(|it| reader.post(it))?;
        reader.run(stage.timing.warm_up, depth)?;
        // Each doorbell costs QEMU a message, so the best size of a batch depends on the workstation.
        for batch in [depth / 4, depth / 2, depth] {
            best = reader.run(stage.timing.measured, batch)?.max(best);
        }
    }
    Ok(best)
}

struct Monitor(BufReader<UnixStream>);

impl Monitor {
    fn write(&mut self, verb: &str, address: u32, value: u32) -> Result<()> {
        let (line, mut reply) = (format!("{verb} {address} {value}\n"), String::new());
        self.0.get_mut().write_all(line.as_bytes())?;
        self.0.read_line(&mut reply)?;
        ensure!(reply == "OK\n", "QEMU answered {line:?} with {reply:?}");
        Ok(())
    }

    fn set(&mut self, register: u32, value: u32) -> Result<()> {
        self.write("writel", REGISTERS + register, value)
    }

    /// QEMU's drive is ready as soon as it is enabled.
    fn enable_drive(&mut self) -> Result<()> {
        for (register, value) in [(PCI_BAR, REGISTERS), (PCI_COMMAND, MEMORY_AND_BUS_MASTER)] {
            self.write("outl", 0xcf8, PCI_FUNCTION | register)?;
            self.write("outl", 0xcfc, value)?;
        }
        let [commands, completions] = rings(0);
        self.set(ADMIN_SIZES, (ENTRIES - 1) << 16 | (ENTRIES - 1))?;
        self.set(ADMIN_COMMANDS, commands as u32)?;
        self.set(ADMIN_COMPLETIONS, completions as u32)?;
        self.set(CONFIGURATION, ENABLED)
    }
}

/// A queue's rings of commands and of completions.
fn rings(queue: u32) -> [u64; 2] {
    [0, 1].map(|ring| RINGS + u64::from((2 * queue + ring) * ENTRIES) * COMMAND_SIZE)
}

/// The one queue that is in use.
struct Queue {
    monitor: Monitor,
    memory: File,
    id: u32,
    posted: u32,
    taken: u32,
    /// What the drive knows of `taken`.
    reported: u32,
}

impl Queue {
    fn become_io_queue(&mut self) -> Result<()> {
        let (id, [commands, completions]) = (1, rings(1));
        let shape = (ENTRIES - 1) << 16 | id;
        for (opcode, ring, flags) in [
            (CREATE_CQ, completions, CONTIGUOUS),
            (CREATE_SQ, commands, id << 16 | CONTIGUOUS),
        ] {
            self.post(opcode, 0, ring, [shape, flags, 0])?;
            self.ring()?;
            self.wait()?;
        }
        (self.id, self.posted, self.taken, self.reported) = (id, 0, 0, 0);
        Ok(())
    }

    fn post(&mut self, opcode: u8, tag: usize, data: u64, dwords: [u32; 3]) -> Result<()> {
        let mut command = [0; 16];
        // The admin queue names no namespace, and the I/O queue the first.
        (command[0], command[1]) = ((tag as u32) << 16 | u32::from(opcode), self.id);
        command[6] = data as u32;
        command[10..13].copy_from_slice(&dwords);
        let at = rings(self.id)[0] + u64::from(self.posted % ENTRIES) * COMMAND_SIZE;
        self.posted += 1;
        Ok(self.memory.write_all_at(command.as_bytes(), at)?)
    }

    fn ring(&mut self) -> Result<()> {
        let doorbells = DOORBELLS + self.id * 8;
        // QEMU reads its socket on the thread that runs the drive, so each write costs the drive.
        if self.taken >= self.reported + REPORT_EVERY || self.id == 0 {
            self.monitor.set(doorbells + 4, self.taken % ENTRIES)?;
            self.reported = self.taken;
        }
        self.monitor.set(doorbells, self.posted % ENTRIES)
    }

    /// The tag of the next command that has ended.
    fn poll(&mut self) -> Result<Option<usize>> {
        let at = rings(self.id)[1] + u64::from(self.taken % ENTRIES) * COMPLETION_SIZE;
        let mut completion = [0_u16; 8];
        self.memory.read_exact_at(completion.as_mut_bytes(), at)?;
        if u32::from(completion[7] & 1) == self.taken / ENTRIES % 2 {
            return Ok(None);
        }
        // The first copy may have overtaken QEMU's.
        self.memory.read_exact_at(completion.as_mut_bytes(), at)?;
        let [.., tag, status] = completion;
        ensure!(status >> 1 == 0, "the drive gave status {:#x}", status >> 1);
        self.taken += 1;
        Ok(Some(tag.into()))
    }

    fn wait(&mut self) -> Result<usize> {
        let start = Instant::now();
        loop {
            if let Some(tag) = self.poll()? {
                return Ok(tag);
            }
            ensure!(start.elapsed() < PATIENCE, "the drive stopped answering");
        }
    }
}

struct Reader {
    queue: Queue,
    random: fastrand::Rng,
    /// The page that each slot is reading.
    pages: Vec<usize>,
}

impl Reader {
    fn post(&mut self, slot: usize) -> Result<()> {
        self.pages[slot] = self.random.usize(..PAGES);
        let blocks = [self.pages[slot] * BLOCKS_PER_PAGE, 0, BLOCKS_PER_PAGE - 1];
        (self.queue).post(nvm::READ, slot, buffer(slot), blocks.map(|n| n as u32))
    }

    /// Gives the rate over `time`, with one doorbell for each `batch` of commands.
    fn run(&mut self, time: Duration, batch: usize) -> Result<f64> {
        let (contents, mut data) = (Contents::new(DRIVE_NAMESPACE), [0; PAGE]);
        let (start, before) = (Instant::now(), self.queue.taken);
        while start.elapsed() < time {
            self.queue.ring()?;
            for _ in 0..batch {
                let slot = self.queue.wait()?;
                let page = *self.pages.get(slot).context("a reply to no command")?;
                self.queue.memory.read_exact_at(&mut data, buffer(slot))?;
                contents.check(page, &data)?;
                self.post(slot)?;
            }
        }
        Ok(f64::from(self.queue.taken - before) / start.elapsed().as_secs_f64())
    }
}

fn buffer(slot: usize) -> u64 {
    BUFFERS + (slot * PAGE) as u64
}
