//! The appliance's addresses, and hosts' as quotas see them.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// An IPv4 address, or an IPv6 /64, within which one machine can take any number of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The address.
    V4(u32),
    /// The prefix.
    V6(u64),
}

impl Origin {
    /// The one that `address` counts as.
    pub fn of(address: impl Into<IpAddr>) -> Self {
        match address.into() {
            IpAddr::V4(address) => Self::V4(address.to_bits()),
            IpAddr::V6(address) => Self::V6((address.to_bits() >> 64) as u64),
        }
    }

    /// The lowest address that counts as it.
    pub fn first(self) -> IpAddr {
        match self {
            Self::V4(address) => Ipv4Addr::from_bits(address).into(),
            Self::V6(prefix) => Ipv6Addr::from_bits(u128::from(prefix) << 64).into(),
        }
    }
}

/// The addresses of one interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    /// For every transport.
    pub v4: Option<Ipv4Addr>,
    /// For TCP alone.
    pub v6: Option<Ipv6Addr>,
}

impl Addresses {
    /// Those that it has, IPv4 first.
    pub fn iter(self) -> impl Iterator<Item = IpAddr> {
        (self.v4.map(IpAddr::from).into_iter()).chain(self.v6.map(IpAddr::from))
    }

    /// The one of `other`'s family.
    #[inline]
    pub fn like(self, other: IpAddr) -> Option<IpAddr> {
        match other {
            IpAddr::V4(_) => self.v4.map(IpAddr::from),
            IpAddr::V6(_) => self.v6.map(IpAddr::from),
        }
    }
}

#[test]
fn a_64_bit_prefix_counts_as_one_address() {
    let of = |text: &str| Origin::of(text.parse::<IpAddr>().unwrap());
    assert_eq!(of("2001:db8::1"), of("2001:db8::ffff:0:0:2"));
    assert_ne!(of("2001:db8::1"), of("2001:db8:0:1::1"));
    assert_ne!(of("192.0.2.1"), of("192.0.2.2"));
}
