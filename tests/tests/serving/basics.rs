//! The main job, and the network around it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use end_to_end::{Pollux, pollux_binary, tempdir};

/// It comes before the lab's own card on the bus.
const UNPAIRED_CARD: &str = "virtio-net-pci,mac=52:54:00:00:09:02,romfile=";

/// More than one piece of the discovery log holds, a subsystem for another host, and a referral.
fn more_to_discover() -> String {
    let subsystem = |name: &str, host: &str| {
        format!("[[subsystem]]\nnqn = 'nqn.2026-12.example:{name}'\nallowed_hosts = ['{host}']\n")
    };
    let ours =
        (1..=9).map(|number| subsystem(&number.to_string(), "nqn.2026-12.example.pollux:host"));
    let referral = "[[referral]]\naddress = '192.0.2.11'\n".to_owned();
    ours.chain([subsystem("private", "nqn.2026-12.example:other"), referral])
        .collect()
}

fn config(network: &str, pool: &str) -> String {
    format!(
        "[network]\n{network}\n[pool]\n{pool}\n\
         [[subsystem]]\nnqn = 'nqn.2026-12.example.pollux:test'\nallow_any_host = true\n\
         [[subsystem.namespace]]\nid = 1\nram = '64MiB'\n"
    )
}

fn serves_a_stock_host(cores: &str, pool: &str) {
    let pollux = Pollux::new("host").qemu_args(["-device", UNPAIRED_CARD]);
    run_stock_host(pollux.args(["--cores", cores]), pool);
}

fn run_stock_host(pollux: Pollux, pool: &str) {
    pollux
        .config(&config("address = '192.0.2.10/24'", pool))
        .script("serving/stock-host.sh")
        .run()
        .assert_success();
}

#[test]
fn one_core_serves_a_stock_host_from_the_smallest_pool() {
    serves_a_stock_host("1", "unit = '1MiB'\nmin = '1MiB'\nmax = '1MiB'");
}

#[test]
fn two_cores_without_an_adapter_serve_a_stock_host_over_tcp() {
    let pollux = Pollux::new("host").args(["--fabric", "none"]);
    run_stock_host(pollux, "[[port]]\ntransport = 'tcp'");
}

#[test]
#[ignore = "sets up a second Linux kernel, and takes a minute"]
fn roce_serves_a_stock_host() {
    run_stock_host(Pollux::new("host").args(crate::ROCE), "");
}

#[test]
#[ignore = "sets up a second Linux kernel"]
fn roce_and_tcp_share_a_port_number() {
    let ports = "[[port]]\n[[port]]\ntransport = 'tcp'";
    (Pollux::new("host").args(crate::ROCE))
        .config(&config("address = '192.0.2.10/24'", ports))
        .script("serving/one-number.sh")
        .run()
        .assert_success();
}

#[test]
fn four_cores_serve_a_stock_host_without_in_capsule_data() {
    serves_a_stock_host("4", "in_capsule = 0");
}

#[test]
fn it_waits_for_dhcp_on_the_chosen_pair_and_powers_off_at_the_button() {
    const OTHER_MAC: &str = "52:54:00:00:09:01";
    let folder = tempdir().unwrap();
    let socket = folder.path().join("other.sock");
    let socket = socket.to_str().unwrap();
    // The runner starts this in place of the model, and it adds a function.
    let model = folder.path().join("model");
    let wrapper = format!(
        "#!/bin/sh\nexec \"$POLLUX\" serve-model --function '{socket},{OTHER_MAC}' \"$@\"\n"
    );
    fs::write(&model, wrapper).unwrap();
    fs::set_permissions(&model, fs::Permissions::from_mode(0o755)).unwrap();
    let function =
        format!(r#"{{"driver":"vfio-user-pci","socket":{{"type":"unix","path":"{socket}"}}}}"#);

    let mut running = Pollux::new("host")
        .env("POLLUX", pollux_binary())
        .arg("--model")
        .arg(&model)
        .qemu_args(["-device", UNPAIRED_CARD])
        .qemu_args([
            "-device",
            &format!("virtio-net-pci,mac={OTHER_MAC},romfile="),
        ])
        .qemu_args(["-device", &function])
        .config(&(config("address = 'dhcp'\nmac = '52:54:00:00:02:0a'", "") + &more_to_discover()))
        .script("serving/network.sh")
        .with_monitor()
        .start();
    running.await_output("press the button");
    running.monitor().execute("system_powerdown", "{}");
    running.finish().assert_success();
}
