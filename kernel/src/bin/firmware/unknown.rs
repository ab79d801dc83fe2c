//! Names the devices that have no driver, when the operator may have meant one of them.

use boot::pci::Function;

const STORAGE: u8 = 0x01;
const NETWORK: u8 = 0x02;

/// `functions` are those that no driver has taken.
pub fn list_drive_controllers(functions: &[Function]) {
    for function in functions {
        let kind = match function.class() {
            (STORAGE, 0x00, _) => "a SCSI controller",
            (STORAGE, 0x01, _) => "an IDE controller",
            (STORAGE, 0x04, _) => "a RAID controller",
            (STORAGE, 0x06, _) => "a SATA controller",
            (STORAGE, 0x07, _) => "a SAS controller",
            (STORAGE, ..) => "a storage controller",
            _ => continue,
        };
        warn(function, kind, "attach drives as NVMe or virtio-blk");
    }
}

/// `functions` are those that no driver has taken. A machine that has no card at all lists every one,
/// since there is no other way to learn what it has.
pub fn list_cards(functions: &[Function], has_any: bool) {
    for function in functions.iter().filter(|_| !has_any) {
        let (class, subclass, interface) = function.class();
        log::info!("PCI device {function}, of class {class:02x}{subclass:02x}{interface:02x}");
    }
    for function in functions.iter().filter(|it| it.class().0 == NETWORK) {
        let kind = match function.ids() {
            (0x8086, _) => "an Intel network card",
            _ => "a network card",
        };
        warn(function, kind, "use a card that the manual lists");
    }
}

fn warn(function: &Function, kind: &str, cure: &str) {
    let (address, (vendor, device)) = (function.address(), function.ids());
    log::warn!("{address} is {kind} ({vendor:04x}:{device:04x}), which has no driver: {cure}");
}
