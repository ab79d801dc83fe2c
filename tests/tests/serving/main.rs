//! A stock Linux host against the firmware.

mod basics;
mod cards;
mod suite;

use suite::{Form, Suite};

const ROCE: [&str; 2] = ["--fabric", "roce"];

/// Two polling cores enforce reservations and limits together, and a boot disk takes the changes.
fn pairs() -> Suite {
    Suite::new("pairs").flags(&["--boot", "bios"])
}

fn operations() -> Suite {
    Suite::new("operations").flags(&["--cores", "3", "--boot", "bios"])
}

#[test]
fn faults_lose_no_data_and_leak_nothing() {
    Suite::new("reliability").run(Form::Short);
}

#[test]
#[ignore = "takes twenty minutes"]
fn faults_at_their_full_counts() {
    Suite::new("reliability").run(Form::Full);
}

#[test]
fn operations_change_and_guard_an_appliance_while_it_serves() {
    operations().run(Form::Short);
}

#[test]
#[ignore = "takes eight minutes"]
fn operations_in_every_variant() {
    operations().run(Form::Full);
}

#[test]
fn networks_may_have_tls_ipv6_vlans_and_odd_leases() {
    (Suite::new("networks").flags(&["--fabric", "none"])).run(Form::Short);
}

#[test]
fn pairs_of_appliances_fail_over_mirror_and_refer() {
    pairs().run(Form::Short);
}

#[test]
#[ignore = "takes four minutes"]
fn pairs_fail_over_again_and_again() {
    pairs().run(Form::Full);
}

#[test]
#[ignore = "takes two minutes"]
fn tcp_rides_out_power_cuts_and_resets() {
    (Suite::new("reliability").over_tcp("cycles resets power_cuts dead_drive")).run(Form::Short);
}

#[test]
#[ignore = "sets up a second Linux kernel, and takes five minutes"]
fn roce_rides_out_every_fault() {
    Suite::new("reliability").flags(&ROCE).run(Form::Short);
}

#[test]
#[ignore = "sets up a second Linux kernel, and takes five minutes"]
fn roce_has_every_operation() {
    operations().flags(&ROCE).run(Form::Short);
}

#[test]
#[ignore = "takes a minute"]
fn tcp_has_authentication_reservations_and_limits() {
    (operations().over_tcp("authentication reservations limits")).run(Form::Short);
}
