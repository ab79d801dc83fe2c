//! The cards that the driver accepts, and where their two families differ.

const VENDOR: u16 = 0x8086;

/// Named after Linux's drivers, as the field does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Igb,
    E1000e,
}

/// One of Intel's controllers.
#[derive(Debug)]
pub struct Model {
    /// Intel's name for it.
    pub name: &'static str,
    pub(super) family: Family,
    pub(super) queue_pairs: u8,
    ids: &'static [u16],
}

/// Only those for copper, since fibre and external PHYs bring their links up in other ways.
static MODELS: [Model; 6] = [
    Model::new("82574", Family::E1000e, 2, &[0x10d3, 0x10f6]),
    Model::new("82576", Family::Igb, 16, &[0x10c9, 0x10e8, 0x150a, 0x1526]),
    Model::new("82580", Family::Igb, 8, &[0x150e, 0x1516]),
    Model::new("I350", Family::Igb, 8, &[0x1521]),
    Model::new("I210", Family::Igb, 4, &[0x1533, 0x157b]),
    Model::new("I211", Family::Igb, 2, &[0x1539]),
];

impl Model {
    const fn new(name: &'static str, family: Family, queue_pairs: u8, ids: &'static [u16]) -> Self {
        Self {
            name,
            family,
            queue_pairs,
            ids,
        }
    }

    /// The model with this PCI vendor id and device id.
    pub fn of((vendor, device): (u16, u16)) -> Option<&'static Self> {
        (MODELS.iter()).find(|it| vendor == VENDOR && it.ids.contains(&device))
    }
}

impl Family {
    pub fn largest_mtu(self) -> u16 {
        match self {
            Self::Igb => 9216,
            Self::E1000e => 9000,
        }
    }

    /// Where the registers start of a pair's receive queue, and of its transmit queue.
    pub fn queue_registers(self, pair: usize) -> [usize; 2] {
        match self {
            Self::Igb => [0xc000, 0xe000].map(|it| it + 0x40 * pair),
            Self::E1000e => [0x2800, 0x3800].map(|it| it + 0x100 * pair),
        }
    }
}
