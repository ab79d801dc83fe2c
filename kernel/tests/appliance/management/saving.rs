//! Changes that are saved on the boot medium.

use kernel::saved::{self, AREA_SIZE, Boot};

use super::*;

const BLOCK: usize = 4096;

fn area_on(medium: &SimulatedDrive) -> Vec<u8> {
    let block = |number| medium.durable_block(1, number).unwrap_or(vec![0; BLOCK]);
    (0..(AREA_SIZE / BLOCK) as u64).flat_map(block).collect()
}

#[test]
fn the_power_button_waits_for_a_save() {
    let old = file(&format!("{STANDARD}{MANAGEMENT}"));
    let new = format!("{old}[[referral]]\naddress = '192.0.2.11'\n");
    let (lab, free) = start(Setup::standard(3, MANAGEMENT));
    let mut medium = SimulatedDrive::full();
    medium.serial = "BOOT";
    let mut label = saved::label([7; 16], 0);
    label.resize(BLOCK, 0);
    medium.preload(1, 0, &label);
    let area = area_on(&medium);
    let boot = Boot::choose(old.as_bytes(), Some(&area)).unwrap();
    let saving = boot.find_medium(&lab.adapter, &mut [medium.attach(1)]);
    lab.control().use_platform(Machine(free), saving);
    lab.turns(10);

    medium.stall();
    let client = TcpClient::new(&lab, 50);
    let stream = client.connect(PORT).unwrap();
    stream.send((put_head("", new.len()) + &new).as_bytes());
    lab.until(|| medium.outstanding() == 1);
    lab.control().shut_down();
    lab.pass(seconds(5));
    assert_ne!(lab.control().state(), kernel::State::Down);

    medium.resume();
    lab.until(|| lab.control().state() == kernel::State::Down);
    let area = area_on(&medium);
    let next = Boot::choose(old.as_bytes(), Some(&area)).unwrap();
    assert_eq!(next.config.referrals.len(), 1);
}
