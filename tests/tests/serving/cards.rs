//! Intel's cards as QEMU has them, and a machine with no card that has a driver.

use std::collections::BTreeSet;
use std::fs;

use end_to_end::{Pollux, tempdir};

const CONFIG: &str = "
[network]
address = '192.0.2.10/24'
address6 = '2001:db8::10/64'
mtu = 9000

[management]
token = 'the-token-of-the-tests'
tls = false
network = { mac = '52:54:00:00:07:01', address = '198.51.100.10/24' }

[[port]]
transport = 'tcp'

[[subsystem]]
nqn = 'nqn.2026-12.example.pollux:test'
allow_any_host = true
namespace = [{ id = 1, ram = '16MiB' }]
";

/// QEMU's trace event for a frame that either card has put on a queue, whose number ends it.
const ARRIVAL: &str = "e1000e_rx_written_to_guest";

fn serves_a_stock_host(card: &str, pairs: usize) {
    let folder = tempdir().unwrap();
    let trace = folder.path().join("trace");
    let outcome = Pollux::new("host")
        .args(["--card", card, "--cores", "3"])
        .qemu_args(["-trace", &format!("{ARRIVAL},file={}", trace.display())])
        .config(CONFIG)
        .script("serving/cards.sh")
        .run();
    let tuning = format!("{pairs} queue pairs, RSS, checksums, segmentation");
    outcome.assert_success().assert_printed(&tuning);
    let trace = fs::read_to_string(trace).unwrap();
    let arrivals = trace.lines().filter(|it| it.contains(ARRIVAL));
    let queues = BTreeSet::from_iter(arrivals.map(|it| it.rsplit(' ').next()));
    assert_eq!(queues.len(), pairs, "frames arrived on {queues:?}");
}

#[test]
fn igb_serves_from_a_queue_for_each_core_and_is_managed_on_a_second_card() {
    serves_a_stock_host("igb", 3);
}

#[test]
fn e1000e_serves_from_its_two_queues_and_is_managed_on_a_second_card() {
    serves_a_stock_host("e1000e", 2);
}

#[test]
fn a_machine_with_no_usable_card_lists_its_devices() {
    let folder = tempdir().unwrap();
    let image = folder.path().join("pollux.img");
    let written = Pollux::new("image").config(CONFIG).arg("--out").arg(&image);
    written.run().assert_success();
    let options = "-nodefaults -display none -serial stdio -machine q35 -m 128M -no-reboot \
                   -device e1000,romfile= -drive";
    let mut running = Pollux::new("bare-qemu")
        .args(options.split_whitespace())
        .arg(format!("if=virtio,format=raw,file={}", image.display()))
        .start();
    running.await_output("fatal: no network card: attach");
    for text in [
        "PCI device 0000:00:1f.2 [8086:2922], of class 010601",
        "is an Intel network card (8086:100e), which has no driver",
    ] {
        assert!(running.stdout().contains(text), "{}", running.stdout());
    }
}
