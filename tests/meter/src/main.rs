//! Checks the counted figures against their limits. With an argument, runs that one scenario.

use std::env;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

/// The most that each figure may be. The limits on instructions keep the counts from growing, and
/// some are above the goals in `docs/internals/counts.md`.
const LIMITS: [(&str, f64); 28] = [
    ("read_4k_instructions", 640.0),
    ("drive_read_4k_instructions", 1240.0),
    ("drive_write_4k_instructions", 2100.0),
    ("drive_read_128k_instructions", 2150.0),
    // These three include the C library's copy, which differs from one workstation to the next.
    ("write_4k_instructions", 1600.0),
    ("tcp_read_4k_instructions", 9000.0),
    ("tcp_write_4k_instructions", 14000.0),
    // Its idle turns. One frame would cost it more.
    ("tcp_control_instructions", 100.0),
    ("tcp_cores_cost_ratio", 1.1),
    // Under valgrind no move is wider than 32 bytes, so one copy alone would take 8,192.
    ("uncopied_128k_instructions", 6000.0),
    // Against one bare copy, so none could fit.
    ("write_128k_copy_ratio", 0.9),
    ("doorbells_per_io", 0.125),
    ("drive_doorbells_per_io", 0.125),
    ("wqes_per_io", 2.0),
    ("register_reads_per_io", 0.0),
    ("interrupts_per_io", 0.0),
    ("locks_per_io", 0.0),
    ("allocations_per_io", 0.0),
    ("idle_queues_cost_ratio", 1.1),
    ("namespaces_cost_ratio", 1.1),
    ("volumes_cost_ratio", 1.05),
    ("idle_queue_kib", 96.0),
    ("cores_cost_ratio", 1.02),
    ("cores_queue_spread", 1.0),
    ("cores_shared_lines", 0.0),
    ("cores_write_locks", 1.1),
    ("cores_drive_write_locks", 3.0),
    ("cores_write_shared_lines", 8.0),
];

fn main() -> Result<ExitCode> {
    let args: Vec<_> = env::args().skip(1).collect();
    if !args.is_empty() {
        return Ok(meter::workload(&args));
    }
    ensure!(
        !cfg!(debug_assertions),
        "the limits are for the firmware's profile: run `cargo run -p meter --profile image`"
    );
    let program = env::current_exe()?;
    let figures = meter::measure(|| Command::new(&program))?;
    for (name, value) in &figures {
        println!("{name:<28}{value:>10.4}");
    }
    let mut outcome = ExitCode::SUCCESS;
    for (name, limit) in LIMITS {
        let figure = figures.iter().find(|figure| figure.0 == name);
        let (_, value) = figure.with_context(|| format!("{name} was not measured"))?;
        if !(0.0..=limit).contains(value) {
            eprintln!(
                "error: {name} is {value}, over its limit of {limit}; see docs/internals/counts.md"
            );
            outcome = ExitCode::FAILURE;
        }
    }
    Ok(outcome)
}
