//! What a connection takes of the target's limited resources.

use core::ops::{Add, AddAssign, Sub, SubAssign};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub connections: u64,
    pub controllers: u64,
    pub bytes: u64,
}

impl Load {
    fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            connections: operation(self.connections, other.connections),
            controllers: operation(self.controllers, other.controllers),
            bytes: operation(self.bytes, other.bytes),
        }
    }

    pub fn scaled(self, numerator: u64, denominator: u64) -> Self {
        self.combine(self, |it, _| it.saturating_mul(numerator) / denominator)
    }

    /// Whether no part of it is over the limit.
    pub fn fits(self, limit: Self) -> bool {
        self - limit == Self::default()
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

/// It stops at zero, because a new catalog can lower a capacity below what is in use.
impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
