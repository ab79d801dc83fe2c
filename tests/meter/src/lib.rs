//! Counts what an I/O costs the appliance: instructions, doorbells, allocations and bytes.
//!
//! Each scenario runs the kernel library against the models, in a process of its own under
//! callgrind. Nothing is timed. `docs/internals/counts.md` describes the method.

mod account;
mod callgrind;
mod copy;
mod hardware;
mod lines;
mod rig;
mod scenario;

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use callgrind::Run;
use scenario::Scenario;

/// Runs every scenario, and gives each figure with its name.
///
/// `rerun` names a program and its first arguments. That program must hand all further arguments
/// to [`workload`]. The instructions are the firmware's only if it has the `image` profile.
pub fn measure(rerun: impl Fn() -> Command) -> Result<Vec<(&'static str, f64)>> {
    let run = |name: &str| {
        Run::of(&rerun(), name).with_context(|| format!("cannot count the scenario {name}"))
    };
    let plain = ["read", "write", "drive", "idle-queues", "namespaces"].map(run);
    let [read, write, drive, idle_queues, namespaces] = plain;
    let (read, write, drive) = (read?, write?, drive?);
    let (idle_queues, namespaces) = (idle_queues?, namespaces?);
    let cores = ["cores-1", "cores-2", "cores-4", "cores-8"].map(run);
    let cores = cores.into_iter().collect::<Result<Vec<_>>>()?;

    let uncopied = ["large-read", "large-drive", "large-drive-write"].map(run);
    let uncopied = uncopied.into_iter().collect::<Result<Vec<_>>>()?;
    let (large_write, copy) = (run("large-write")?, run(copy::NAME)?);

    let (drive_write, large_drive) = (run("drive-write")?, &uncopied[1]);
    let (tcp_read, tcp_write) = (run("tcp-read")?, run("tcp-write")?);
    let tcp_cores_ratio = run("tcp-cores-8")?.instructions / run("tcp-cores-1")?.instructions;
    let tcp_control = run("tcp-control")?;
    let (cores_write, cores_drive_write) = (run("cores-write")?, run("cores-drive-write")?);

    let volumes = run("volume")?
        .instructions
        .max(run("volumes")?.instructions);

    let shared = |name| Scenario::named(name)?.shared_lines(8);
    let (shared_lines, write_shared_lines) = (shared("read")? + shared("drive")?, shared("write")?);

    let all = [
        &read,
        &write,
        &drive,
        &drive_write,
        &idle_queues,
        &namespaces,
        &large_write,
    ];
    let worst =
        |count: fn(&Run) -> f64| most(all.into_iter().chain(&cores).chain(&uncopied).map(count));
    let cores_ratio = |run: &Run| run.instructions / cores[0].instructions;
    Ok(vec![
        ("read_4k_instructions", read.instructions),
        ("drive_read_4k_instructions", drive.instructions),
        ("write_4k_instructions", write.instructions),
        ("drive_write_4k_instructions", drive_write.instructions),
        ("drive_read_128k_instructions", large_drive.instructions),
        ("tcp_read_4k_instructions", tcp_read.instructions),
        ("tcp_write_4k_instructions", tcp_write.instructions),
        ("tcp_control_instructions", tcp_control.instructions),
        ("tcp_cores_cost_ratio", tcp_cores_ratio),
        (
            "uncopied_128k_instructions",
            most(uncopied.iter().map(|it| it.instructions)),
        ),
        (
            "write_128k_copy_ratio",
            large_write.instructions / copy.instructions,
        ),
        ("doorbells_per_io", read.tally.doorbells),
        ("drive_doorbells_per_io", drive.tally.doorbells),
        ("wqes_per_io", read.tally.wqes),
        ("register_reads_per_io", worst(|it| it.tally.register_reads)),
        ("interrupts_per_io", worst(|it| it.tally.interrupts)),
        ("locks_per_io", worst(|it| it.locks)),
        ("allocations_per_io", worst(|it| it.tally.allocations)),
        (
            "idle_queues_cost_ratio",
            idle_queues.instructions / read.instructions,
        ),
        (
            "namespaces_cost_ratio",
            namespaces.instructions / read.instructions,
        ),
        ("volumes_cost_ratio", volumes / drive.instructions),
        ("idle_queue_kib", idle_queues.tally.queue_bytes / 1024.0),
        ("cores_cost_ratio", most(cores.iter().map(cores_ratio))),
        ("cores_write_locks", cores_write.locks),
        ("cores_drive_write_locks", cores_drive_write.locks),
        ("cores_queue_spread", worst(|it| it.tally.queue_spread)),
        ("cores_shared_lines", shared_lines as f64),
        ("cores_write_shared_lines", write_shared_lines as f64),
    ])
}

fn most(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}

/// Runs the one scenario that `args` names, and prints what the models counted.
pub fn workload(args: &[String]) -> ExitCode {
    let counted = match args.join(" ").as_str() {
        copy::NAME => Ok(copy::run()),
        name => Scenario::named(name).and_then(Scenario::run),
    };
    match counted {
        Ok(tally) => {
            println!("{tally}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
