//! PCI, MSI-X and virtio, on QEMU's own devices.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use boot::log::info;
use boot::memory::{Frames, free_frames};
use boot::pci::{Function, Msix};
use boot::smoltcp::phy::{Device, RxToken, TxToken};
use boot::virtio::{self, Buffer, DeviceType, Net, Transport};
use boot::{System, clock, cpu};
use test_kernels::wait_until;

pub const NVME: (u8, u8, u8) = (1, 8, 2);

/// Asks each virtio disk for its serial number, which takes registers, rings and DMA.
pub fn drives_answer(system: &mut System) {
    const GET_ID: u8 = 8;
    const SERIAL: core::ops::Range<usize> = 16..36;

    let is_disk = |it: &mut Function| virtio::device_type(it) == Some(DeviceType::Block);
    for function in system.pci.extract_if(.., is_disk) {
        let mut transport = Transport::new(function, 0).unwrap();
        let mut page = Frames::zeroed(1).unwrap();
        let mut queue = transport.queue(0, 64).unwrap();
        assert_eq!(
            transport.queue(0, 64).err(),
            Some(virtio::Error::NoQueue(0))
        );
        assert_eq!(
            transport.queue(9, 64).err(),
            Some(virtio::Error::NoQueue(9))
        );
        transport.start();

        page[0] = GET_ID;
        let request = [
            Buffer::readable(page.address(), SERIAL.start as u32),
            Buffer::writable(page.address() + SERIAL.start as u64, SERIAL.len() as u32),
            Buffer::writable(page.address() + SERIAL.end as u64, 1),
        ];
        // SAFETY: the page outlives the queue, and is left alone until the request is back.
        let id = unsafe { queue.push(request) }.unwrap();
        queue.notify();
        wait_until(|| queue.has_used());
        assert_eq!(queue.pop().unwrap().unwrap().id, id);

        let serial = core::str::from_utf8(&page[SERIAL]).unwrap();
        let sectors = u64::from_le_bytes(transport.config(0));
        let (serial, size) = (serial.trim_end_matches('\0'), queue.size());
        let kind = if transport.is_legacy() {
            "legacy"
        } else {
            "modern"
        };
        info!("disk {serial}: {kind}, {sectors} sectors, {size} descriptors");
    }
}

/// Sends frames of every size between two cards on one hub, for several laps of their rings.
pub fn cards_reach_each_other(system: &mut System) {
    // An earlier kernel may have left MSI-X on, which moves a legacy card's MAC address and MTU.
    let is_card = |it: &&mut Function| virtio::device_type(it) == Some(DeviceType::Network);
    for card in system.pci.iter_mut().filter(is_card) {
        let mut msix = Msix::new(card).unwrap();
        msix.route(0, 0, || ()).unwrap();
        core::mem::forget(msix);
    }
    let mut cards: [Net; 2] = Net::take_all(&mut system.pci).try_into().unwrap();
    for lap in 0..4 {
        if lap == 2 {
            cards = cards.map(|it| it.tune(2).unwrap().0);
        }
        let [from, to] = &mut cards;
        let (mac, mtu) = (from.mac(), from.mtu());
        assert!(from.link_is_up() && !to.frame_waiting());
        let largest = from.capabilities().max_transmission_unit;
        for size in (60..=largest).rev().step_by(largest / 700) {
            send_one(from, to, size, lap >= 2);
        }
        info!("card {mac:02x?} sent up to its MTU of {mtu}");
        cards.reverse();
    }
    let before = free_frames();
    drop(cards);
    assert!(free_frames() > before + 100, "the cards kept their buffers");
}

fn send_one(from: &mut Net, to: &mut Net, size: usize, is_tuned: bool) {
    let mut frame: Vec<u8> = (0..size).map(|index| (index + size) as u8).collect();
    frame[..6].copy_from_slice(&to.mac());
    let room = from.transmit(clock::instant()).unwrap();
    room.consume(size, |buffer| buffer.copy_from_slice(&frame));
    if is_tuned {
        from.flush();
        to.flush();
    }
    wait_until(|| to.frame_waiting());
    let (received, _) = to.receive(clock::instant()).unwrap();
    assert!(received.consume(|bytes| bytes == frame), "{size} bytes");
}

/// Gives an NVMe controller one command, and takes the interrupt on the last core.
pub fn a_drive_interrupts(system: &mut System) {
    const CONFIGURATION: usize = 0x14;
    const STATUS: usize = 0x1c;
    const QUEUE_SIZES: usize = 0x24;
    const SUBMISSIONS: usize = 0x28;
    const COMPLETIONS: usize = 0x30;
    const DOORBELL: usize = 0x1000;
    const ENABLE: u32 = 0x0046_0001;
    const KEEP_ALIVE: u8 = 0x18;
    static INTERRUPTED_CORE: AtomicUsize = AtomicUsize::new(usize::MAX);

    let drive = system.pci.iter_mut().find(|it| it.class() == NVME).unwrap();
    let registers = drive.memory_bar(0).unwrap();
    drive.enable_bus_mastering();
    let (mut msix, last_core) = (Msix::new(drive).unwrap(), cpu::count() - 1);
    assert!(msix.route(msix.entries(), 0, || ()).is_err());
    assert!(msix.route(0, cpu::count(), || ()).is_err());
    let handler = || INTERRUPTED_CORE.store(cpu::current(), SeqCst);
    msix.route(0, last_core, handler).unwrap();

    let [mut submissions, completions] = [1; 2].map(|count| Frames::zeroed(count).unwrap());
    submissions[0] = KEEP_ALIVE;
    let switch = |configuration: u32| {
        // SAFETY: the controller is on only while it has the two queues.
        unsafe { registers.write(CONFIGURATION, configuration) };
        wait_until(|| registers.read::<u32>(STATUS) & 1 == configuration & 1);
    };
    switch(0);
    // SAFETY: both queues live until the controller is off again.
    unsafe {
        registers.write(QUEUE_SIZES, 0x0001_0001_u32);
        registers.write(SUBMISSIONS, submissions.address());
        registers.write(COMPLETIONS, completions.address());
        switch(ENABLE);
        registers.write(DOORBELL, 1_u32);
    }
    wait_until(|| INTERRUPTED_CORE.load(SeqCst) != usize::MAX);
    switch(0);
    info!("core {} took the interrupt", INTERRUPTED_CORE.load(SeqCst));
}
