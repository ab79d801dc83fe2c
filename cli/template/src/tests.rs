//! `cargo test` boots a fresh pair of machines for each of these.

use boot::{System, cpu};

boot::tests!(the_copies_greet_each_other, another_core_does_the_work);

fn the_copies_greet_each_other(system: System) -> erdma::Result<()> {
    super::main(system)
}

fn another_core_does_the_work(mut system: System) {
    let core = system.cores.pop().expect("the lab has two cores");
    let (core, worker) = core.spawn(cpu::current).join();
    assert_eq!(worker, core.index());
}
