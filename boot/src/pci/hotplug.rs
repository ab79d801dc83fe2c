//! Notices functions that come and go after the boot, and gives their BARs addresses.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;

use pci_types::{ConfigRegionAccess, HeaderType, MAX_BARS, PciHeader};

use super::function::{Window, bar_offset};
use super::{Address, ConfigSpace, Error, Function, headers_on};

/// Only AML tells a root bus's windows. These lie within them on every virtual PC that we know.
const ROOT: Windows = Windows {
    memory: 0xf800_0000..0xfec0_0000,
    ports: 0xc000..0x1_0000,
};
const MOST_PORTS: u64 = 256;
const PAGE: u64 = 4096;
/// The registers of a bridge.
const BUS_NUMBERS: u16 = 0x18;
const PORT_WINDOW: u16 = 0x1c;
const MEMORY_WINDOWS: [u16; 2] = [0x20, 0x24];

struct Windows {
    memory: Range<u64>,
    ports: Range<u64>,
}

/// A function or a bridge, as it was found.
struct Occupant {
    /// Its ids and its BARs. Another function in its place has others, or has none set.
    signature: [u32; 1 + MAX_BARS],
    /// What it decodes, or may. Ports lie below every memory address.
    claims: Vec<Range<u64>>,
}

struct Bus {
    space: ConfigSpace,
    number: u8,
    windows: Windows,
    occupants: BTreeMap<Address, Occupant>,
}

/// Polls the buses that the firmware has numbered. It raises no interrupt, and powers no slot.
///
/// ```no_run
/// # fn run(mut system: boot::System) {
/// let mut watcher = boot::pci::Watcher::new(&mut system.pci);
/// loop {
///     for address in watcher.look() {
///         boot::log::info!("{address} has left");
///     }
///     if let Some((address, Ok(function))) = watcher.admit() {
///         boot::log::info!("{function} is at {address}");
///     }
/// }
/// # }
/// ```
pub struct Watcher {
    buses: Vec<Bus>,
    next: usize,
    /// With the index of each one's bus.
    arrivals: VecDeque<(usize, Address)>,
}

impl Watcher {
    /// Call it before any driver has taken one of the `functions`.
    pub fn new(functions: &mut [Function]) -> Self {
        let mut buses = Vec::<Bus>::new();
        for function in functions {
            let address = function.address();
            let is_own =
                |it: &Bus| (it.space.segment(), it.number) == (address.segment(), address.bus());
            // The functions come in order, so a bus that no bridge has led to is a root.
            if !buses.iter().any(is_own) {
                add_bus(&mut buses, function.space, address.bus(), ROOT);
            }
            // A root bus has the chipset's functions, which must not be measured.
            let bus = (buses.iter_mut()).find(|it| is_own(it) && it.windows.memory != ROOT.memory);
            if let Some(bus) = bus {
                bus.occupants.insert(address, Occupant::measured(function));
            }
        }
        Self {
            buses,
            next: 0,
            arrivals: VecDeque::new(),
        }
    }

    /// So many calls of [`look`](Self::look) see every bus.
    pub fn bus_count(&self) -> usize {
        self.buses.len()
    }

    /// Looks at the next bus, and gives the addresses of the functions that have left it.
    pub fn look(&mut self) -> Vec<Address> {
        let index = self.next;
        let Some(Bus {
            space,
            number,
            occupants,
            ..
        }) = self.buses.get_mut(index)
        else {
            return Vec::new();
        };
        let has_left =
            |&address: &Address, it: &mut Occupant| it.signature != signature(*space, address);
        let left = Vec::from_iter(
            occupants
                .extract_if(.., has_left)
                .map(|(address, _)| address),
        );
        self.arrivals.retain(|&(bus, _)| bus != index);
        let present =
            headers_on(*space, *number).filter(|it| it.header_type(*space) == HeaderType::Endpoint);
        let new = present
            .map(|it| it.address())
            .filter(|it| !occupants.contains_key(it));
        self.arrivals.extend(new.map(|address| (index, address)));
        self.next = (index + 1) % self.buses.len();
        left
    }

    /// Takes a function that has arrived, and places the BARs that nobody has.
    ///
    /// It may get the address and the registers' place of one that has left. So first see that
    /// their drivers have stopped.
    pub fn admit(&mut self) -> Option<(Address, Result<Function, Error>)> {
        let (index, address) = self.arrivals.pop_front()?;
        let bus = &mut self.buses[index];
        let placed = bus.place(&mut Function::new(bus.space, address));
        let mut function = Function::new(bus.space, address);
        (bus.occupants).insert(address, Occupant::measured(&mut function));
        Some((address, placed.map(|()| function)))
    }
}

/// Adds the bus, and those behind its bridges.
fn add_bus(buses: &mut Vec<Bus>, space: ConfigSpace, number: u8, windows: Windows) {
    let mut occupants = BTreeMap::new();
    for header in headers_on(space, number) {
        let address = header.address();
        let (signature, mut claims) = (signature(space, address), Vec::new());
        let is_bridge = header.header_type(space) == HeaderType::PciPciBridge;
        let bars = &signature[1..if is_bridge { 3 } else { signature.len() }];
        claims.extend(bars.iter().map(|&it| widest_claim(it)));
        if is_bridge {
            let [memory, prefetchable] =
                MEMORY_WINDOWS.map(|it| memory_window(read(space, address, it)));
            let ports = port_window(read(space, address, PORT_WINDOW));
            claims.extend([memory.clone(), prefetchable, ports.clone()]);
            let behind = (read(space, address, BUS_NUMBERS) >> 8) as u8;
            if behind > number && space.buses().contains(&behind) {
                add_bus(buses, space, behind, Windows { memory, ports });
            }
        }
        occupants.insert(address, Occupant { signature, claims });
    }
    buses.push(Bus {
        space,
        number,
        windows,
        occupants,
    });
}

impl Bus {
    fn place(&self, function: &mut Function) -> Result<(), Error> {
        let others = self.occupants.values().flat_map(|it| &it.claims).cloned();
        let mut claims = Vec::from_iter(others.chain(Occupant::measured(function).claims));
        for index in 0..MAX_BARS as u8 {
            let place = match function.window(index) {
                Some(Window::Memory { start: 0, size }) => {
                    find_room(&self.windows.memory, &claims, size.max(PAGE))
                        .ok_or(Error::NoRoom(index))?
                }
                // Many bridges pass no ports on, and most drivers need none.
                Some(Window::Ports { start: 0, size }) => {
                    find_room(&self.windows.ports, &claims, size.into()).unwrap_or(0..0)
                }
                _ => continue,
            };
            // SAFETY: the function decodes nothing yet, and no other one has these addresses.
            unsafe {
                (self.space).write(function.address(), bar_offset(index), place.start as u32)
            };
            claims.push(place);
        }
        Ok(())
    }
}

impl Occupant {
    fn measured(function: &mut Function) -> Self {
        let claims = (0..MAX_BARS as u8).filter_map(|index| match function.window(index)? {
            Window::Memory { start, size } => Some(start..start.saturating_add(size)),
            Window::Ports { start, size } => Some(start.into()..u64::from(start) + u64::from(size)),
        });
        Self {
            claims: claims.filter(|it| it.start != 0).collect(),
            signature: signature(function.space, function.address()),
        }
    }
}

fn read(space: ConfigSpace, address: Address, offset: u16) -> u32 {
    // SAFETY: reading configuration space has no effect.
    unsafe { space.read(address, offset) }
}

fn signature(space: ConfigSpace, address: Address) -> [u32; 1 + MAX_BARS] {
    // A bridge has two BARs, and then registers that change.
    let is_endpoint = PciHeader::new(address).header_type(space) == HeaderType::Endpoint;
    core::array::from_fn(|index| match index as u8 {
        0 => read(space, address, 0),
        index if is_endpoint || index <= 2 => read(space, address, bar_offset(index - 1)),
        _ => 0,
    })
}

/// A BAR is aligned to its size, so its address limits that.
fn widest_claim(bar: u32) -> Range<u64> {
    let (start, most) = match bar & 1 {
        0 => (u64::from(bar & !0xf), u64::MAX),
        _ => (u64::from(bar & !0x3), MOST_PORTS),
    };
    start..start + most.min(start & start.wrapping_neg())
}

fn memory_window(register: u32) -> Range<u64> {
    u64::from(register & 0xfff0) << 16..u64::from(register & 0xfff0_0000) + (1 << 20)
}

fn port_window(register: u32) -> Range<u64> {
    u64::from(register & 0xf0) << 8..u64::from(register & 0xf000) + (1 << 12)
}

/// The highest aligned place for `size` bytes. A window at 0 is one that was never set.
fn find_room(window: &Range<u64>, claims: &[Range<u64>], size: u64) -> Option<Range<u64>> {
    let mut end = window.end;
    loop {
        let start = end.checked_sub(size)?.checked_div(size)? * size;
        if window.start == 0 || start < window.start {
            return None;
        }
        match claims
            .iter()
            .find(|it| it.start.max(start) < it.end.min(start + size))
        {
            Some(claim) => end = claim.start,
            None => return Some(start..start + size),
        }
    }
}

#[test]
fn a_new_bar_goes_where_no_other_can_reach() {
    let claims = [0xfd00_0008, 0xfebf_0000, 0xfebe_c000, 0xc001, 0].map(widest_claim);
    assert_eq!(
        find_room(&ROOT.memory, &claims, 0x4000),
        Some(0xfebe_8000..0xfebe_c000)
    );
    assert_eq!(
        find_room(&ROOT.memory, &claims, 1 << 24),
        Some(0xfc00_0000..0xfd00_0000)
    );
    assert_eq!(
        find_room(&ROOT.ports, &claims, 0x80),
        Some(0xff80..0x1_0000)
    );
    assert_eq!(memory_window(0xfe70_fe60), 0xfe60_0000..0xfe80_0000);
    for closed in [0, 0x0000_fff0] {
        assert_eq!(find_room(&memory_window(closed), &[], PAGE), None);
    }
}
