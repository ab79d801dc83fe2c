//! `boot` on many kinds of machine. The `machine` kernel checks itself, and says what it saw.

use std::fs;
use std::time::Duration;

use end_to_end::{Outcome, Pollux, test_kernel};

const PASSED: i32 = 33;
const FAILED: i32 = 35;

const COMMON: &str = "-nodefaults -display none -accel tcg,thread=multi
    -device isa-debug-exit,iobase=0xf4,iosize=4";

/// A disk of each virtio kind, the modern one behind two bridges, and an NVMe drive.
const DRIVES: &str = "
    -blockdev null-co,node-name=a,size=3298534883328 -blockdev null-co,node-name=b
    -blockdev null-co,node-name=c -device nvme,drive=c,serial=C
    -device pci-bridge,id=outer,chassis_nr=1 -device pci-bridge,id=inner,chassis_nr=2,bus=outer,addr=1
    -device virtio-blk-pci,drive=a,serial=A,disable-legacy=on,bus=inner,addr=3
    -device virtio-blk-pci,drive=b,serial=B,disable-modern=on,queue-size=1024";

/// A card of each virtio kind, on one hub. The first has no mergeable buffers, and the second RSS.
const CARDS: &str = "
    -netdev hubport,id=x,hubid=0 -netdev hubport,id=y,hubid=0
    -device virtio-net-pci,netdev=x,romfile=,host_mtu=8500,disable-modern=on,rx_queue_size=1024,mrg_rxbuf=off,any_layout=off
    -device virtio-net-pci,netdev=y,romfile=,host_mtu=8500,disable-legacy=on,rss=on";

/// Boots the kernel directly, with those steps, on a machine that `options` complete.
fn machine(steps: &str, options: &str) -> Pollux {
    Pollux::new("bare-qemu")
        .args(COMMON.split_whitespace().chain(options.split_whitespace()))
        .args(["-serial", "stdio"])
        .args(["-append", &format!("do={steps}"), "-kernel"])
        .arg(test_kernel("machine"))
}

fn small_machine(steps: &str, cores: u8) -> Pollux {
    machine(
        steps,
        &format!("-machine q35 -cpu max -m 32M -smp {cores} -no-reboot"),
    )
}

/// What follows `label` on each line that has it.
fn values<'a>(console: &'a str, label: &str) -> Vec<&'a str> {
    let values = console.lines().filter_map(|line| line.split_once(label));
    values.map(|(_, value)| value).collect()
}

#[track_caller]
fn assert_devices_work(outcome: &Outcome) {
    outcome
        .assert_printed("disk A: modern, 6442450944 sectors, 64 descriptors")
        .assert_printed("disk B: legacy, 2097152 sectors, 1024 descriptors");
}

#[test]
fn a_large_machine_with_x2apic_sparse_ids_and_ecam() {
    // Three cores in a socket take four ids.
    let options = "-machine q35 -cpu max -m 8G -smp 6,sockets=2,cores=3 -no-reboot";
    let steps = "describe,cores,pci,net,msix,frames";
    let outcome = machine(steps, &[options, DRIVES, CARDS].concat()).run();
    assert_devices_work(outcome.assert_status(PASSED));
    outcome
        .assert_printed("memory: 8190 MiB")
        .assert_printed("frames reach 10239 MiB")
        .assert_printed("6 cores ran")
        .assert_printed("core 5 took the interrupt")
        .assert_printed("] secret: ")
        .assert_printed("random from cpu");
    assert_eq!(values(&outcome.stdout, "up to its MTU of "), ["8500"; 4]);
    outcome.assert_printed("1 queue pairs, RSS");
}

#[test]
fn an_old_small_machine_with_xapic_and_legacy_pci_access() {
    let folder = end_to_end::tempdir().unwrap();
    let module = folder.path().join("module");
    fs::write(&module, "two\nlines").unwrap();
    let options = "-machine pc -cpu qemu64,x2apic=off -m 32M -smp 6,sockets=2,cores=3 -no-reboot";
    let steps = "describe,cores,pci,net,msix,heap,frames";
    let machine = machine(steps, &[options, DRIVES, CARDS].concat());
    let outcome = machine.arg("-initrd").arg(module).run();
    assert_devices_work(outcome.assert_status(PASSED));
    outcome
        .assert_printed(r"module: two\nlines")
        .assert_printed("6 cores ran")
        .assert_printed("core 5 took the interrupt")
        .assert_printed("no secret: the CPU has no working random number generator")
        .assert_printed("the heap grew");
}

#[test]
fn the_clock_keeps_time_with_and_without_acpi() {
    for acpi in ["on", "off"] {
        let options = format!("-machine pc,acpi={acpi} -rtc clock=vm -m 32M -no-reboot");
        let outcome = machine("clock", &options).run();
        outcome
            .assert_status(PASSED)
            .assert_printed("the clock keeps time");
    }
}

#[test]
fn each_fault_is_described() {
    let faults = [
        ("overflow", "(stack overflow into the guard page), at 0x"),
        ("write-code", "(code is read-only), at 0x"),
        ("run-data", "(data is not executable), at 0x"),
    ];
    for ((fault, description), cores) in faults.into_iter().zip([1, 2, 2]) {
        let outcome = small_machine(fault, cores).run();
        outcome
            .assert_status(FAILED)
            .assert_printed(&format!("] panic: core {}: page fault: ", cores - 1))
            .assert_printed(description)
            .assert_printed("  rsp ffff")
            .assert_printed("likely callers: 0x");
    }
}

#[test]
fn a_stuck_core_is_reported_but_a_busy_one_is_not() {
    for cores in [1, 2] {
        let outcome = small_machine("hang", cores).run();
        outcome
            .assert_status(FAILED)
            .assert_printed("] hanging")
            .assert_printed(&format!("] panic: core {}: stuck for 2.0 s", cores - 1));
    }
}

#[test]
fn a_panic_can_restart_the_machine_and_random_numbers_then_differ() {
    let options = "-machine q35 -cpu qemu64 -m 32M -smp 2";
    let run = machine("describe,restart-after-panic,panic", options).start();
    let panics = || values(&run.stdout(), r"] panic: core 1: two\nlines, at ").len();
    end_to_end::wait_until("the machine has panicked twice", || panics() >= 2);
    let console = run.stdout();
    let numbers = values(&console, "random from timing: ");
    assert_ne!(numbers[0], numbers[1]);
}

#[test]
fn running_out_of_memory_is_fatal_only_while_booting() {
    let exhaust = |steps| lab(steps).args(["--memory", "32MiB"]).run();
    exhaust("exhaust").assert_failure("out of memory for the heap (30 MiB usable); give the");
    (exhaust("booted,exhaust").assert_status(1)).assert_printed("] panic: core 1: memory alloc");
    let too_many_cores = lab("cores").args(["--memory", "18MiB", "--cores", "128"]);
    (too_many_cores.run()).assert_failure("out of memory for a core's stacks");
}

/// Boots the kernel as `pollux run-kernel` does for any other.
fn lab(steps: &str) -> Pollux {
    let kernel = Pollux::new("run-kernel").arg(test_kernel("machine"));
    kernel.args(["--append", &format!("do={steps}")])
}

#[test]
fn grub_boots_it_on_bios_and_on_uefi() {
    for firmware in ["bios", "uefi"] {
        let steps = "describe,cores,pci,msix";
        let machine = lab(steps).args(["--boot", firmware, "--memory", "5GiB"]);
        let outcome = machine.qemu_args(DRIVES.split_whitespace()).run();
        assert_devices_work(outcome.assert_success());
        outcome
            .assert_printed(&format!("peer=192.0.2.1 do={steps}"))
            .assert_printed("2 cores ran");
    }
}

/// Boots with a screen, and the first serial port if it `has_serial`. Waits until what `capture`
/// saves `shows` the kernel's last line, and presses the power button.
fn read_the_screen(
    firmware: &str,
    has_serial: bool,
    capture: (&str, &str),
    shows: impl Fn(&[u8]) -> bool,
) {
    let folder = end_to_end::tempdir().unwrap();
    let file = folder.path().join("screen");
    let port = if has_serial { 0x3f8 } else { 0x2f8 };
    let run = lab("scroll,button")
        .args(["--boot", firmware])
        .qemu_args([
            "-device",
            "VGA",
            "-global",
            &format!("isa-serial.iobase={port:#x}"),
        ])
        .with_monitor()
        .start();
    let mut monitor = run.monitor();
    end_to_end::wait_until("the screen shows the last line", || {
        std::thread::sleep(Duration::from_millis(200));
        monitor.execute(
            capture.0,
            &format!(r#"{{{}"filename":{file:?}}}"#, capture.1),
        );
        shows(&fs::read(&file).unwrap())
    });
    monitor.execute("system_powerdown", "{}");
    let outcome = run.finish();
    outcome.assert_failure("powered off");
    assert_eq!(outcome.stdout.contains(LAST_LINE), has_serial);
}

const LAST_LINE: &str = "] waiting for the button";

#[test]
fn vga_text_and_the_serial_port_both_show_the_console() {
    let text_memory = ("pmemsave", r#""val":753664,"size":4000,"#);
    read_the_screen("pvh", true, text_memory, |cells| {
        let text: String = cells.iter().step_by(2).map(|&byte| byte as char).collect();
        let last_rows = ["] line 98 ", "] line 99 ", LAST_LINE];
        let rows = last_rows.map(|line| text.find(line).map(|at| at / 80));
        matches!(rows, [Some(a), Some(b), Some(c)] if a + 1 == b && b + 1 == c)
    });
}

#[test]
fn the_uefi_framebuffer_is_the_console_without_a_serial_port() {
    read_the_screen("uefi", false, ("screendump", ""), |picture| {
        read_text(picture).contains(LAST_LINE)
    });
}

/// The text in a PPM picture of cells that are 8 pixels wide and 16 high.
fn read_text(picture: &[u8]) -> String {
    let parts: Vec<_> = picture.splitn(5, u8::is_ascii_whitespace).collect();
    let [width, height] =
        [1, 2].map(|at| str::from_utf8(parts[at]).unwrap().parse::<usize>().unwrap());
    let bits = |left: usize, y: usize| {
        let lit = |x: &usize| parts[4][3 * (y * width + left + x)] != 0;
        (0..8).filter(lit).map(|x| 1 << x).sum()
    };
    let character = |left, top| {
        let glyph: [u8; 8] = std::array::from_fn(|row| bits(left, top + 2 * row));
        (' '..='~').find(|&it| font8x8::legacy::BASIC_LEGACY[it as usize] == glyph)
    };
    let cells = (0..height / 16).flat_map(|row| (0..width / 8).map(move |column| (column, row)));
    (cells.map(|(column, row)| character(8 * column, 16 * row).unwrap_or('?'))).collect()
}

#[test]
fn a_serial_port_that_nobody_drains_stops_nothing() {
    // The listener never reads, so QEMU's buffer fills and the port then stays busy.
    let folder = end_to_end::tempdir().unwrap();
    let path = folder.path().join("serial");
    let _listener = std::os::unix::net::UnixListener::bind(&path).unwrap();
    let outcome = Pollux::new("bare-qemu")
        .args(COMMON.split_whitespace())
        .args(["-serial", &format!("unix:{}", path.display())])
        .args(["-append", "do=scroll,scroll,scroll,panic", "-kernel"])
        .arg(test_kernel("machine"))
        .run();
    outcome.assert_status(FAILED);
}

#[test]
fn the_watchdog_does_not_swallow_another_non_maskable_interrupt() {
    let mut run = lab("watched").args(["--cores", "1"]).with_monitor().start();
    run.await_output("] watched");
    let mut monitor = run.monitor();
    // One that coincides with a tick merges with it.
    let reported = || {
        run.stdout()
            .contains("] panic: core 0: non-maskable interrupt")
    };
    assert!(!run.stdout().contains("panic"));
    for _ in 0..3 {
        if !reported() {
            monitor.execute("inject-nmi", "{}");
            std::thread::sleep(Duration::from_secs(1));
        }
    }
    assert!(reported());
}
