//! Exponentiation in a group, a few multiplications at a time.
//!
//! Neither the order of the operations nor the memory that they touch depends on the exponent.

use alloc::vec::Vec;

use crypto_bigint::ctutils::{Choice, CtAssign};
use crypto_bigint::modular::{BoxedMontyForm, BoxedMontyParams};
use crypto_bigint::{BoxedUint, Odd};

use super::Group;

/// The exponent is taken in digits of this many bits.
const DIGIT_BITS: usize = 4;
/// A slice does the work of one multiplication of values of this many bytes.
const SLICE_WIDTH: usize = Group::Ffdhe8192.length();

/// A power that is being computed.
pub(super) struct Power {
    group: Group,
    base: BoxedUint,
    exponent: Vec<u8>,
    /// The base to the power of each digit.
    table: Vec<BoxedMontyForm>,
    /// `None` until the first slice.
    product: Option<BoxedMontyForm>,
    /// How many operations `product` has had: for each digit, its squarings and a multiplication.
    operations: usize,
}

fn number(group: Group, bytes: &[u8]) -> BoxedUint {
    BoxedUint::from_be_slice_truncated(bytes, group.length() as u32 * 8)
}

fn prime(group: Group) -> Odd<BoxedUint> {
    let parsed = BoxedUint::from_be_hex(group.parameters().0, group.length() as u32 * 8);
    let odd = parsed.into_option().and_then(|p| p.to_odd().into_option());
    odd.expect("each prime is an odd hexadecimal number")
}

impl Power {
    /// Starts on `base` to the power of `exponent`, both big-endian. Refuses a base outside the
    /// group, and one whose powers anyone could guess.
    pub fn new(group: Group, base: &[u8], exponent: &[u8]) -> Option<Self> {
        let (base, one) = (number(group, base), number(group, &[1]));
        (base > one && base < prime(group).wrapping_sub(&one)).then(|| Self {
            group,
            base,
            exponent: exponent.into(),
            table: Vec::new(),
            product: None,
            operations: 0,
        })
    }

    /// Does one slice of the work. The last gives the power, big-endian and of the group's length.
    pub fn advance(&mut self) -> Option<Vec<u8>> {
        let Some(mut product) = self.product.take() else {
            let modulus = BoxedMontyParams::new_vartime(prime(self.group));
            let one = BoxedMontyForm::one(&modulus);
            self.table = [
                one.clone(),
                BoxedMontyForm::new(self.base.clone(), &modulus),
            ]
            .into();
            self.product = Some(one);
            return None;
        };
        for _ in 0..SLICE_WIDTH.pow(2) / self.group.length().pow(2) {
            if self.table.len() < 1 << DIGIT_BITS {
                let next = self.table[self.table.len() - 1].mul(&self.table[1]);
                self.table.push(next);
                continue;
            }
            let Some(digit) = self.digit(self.operations / (DIGIT_BITS + 1)) else {
                return Some(product.retrieve().to_be_bytes().into());
            };
            product = match self.operations % (DIGIT_BITS + 1) {
                DIGIT_BITS => product.mul(&self.look_up(digit)),
                _ => product.square(),
            };
            self.operations += 1;
        }
        self.product = Some(product);
        None
    }

    fn digit(&self, index: usize) -> Option<u8> {
        let shift = (1 - index % 2) * DIGIT_BITS;
        Some(self.exponent.get(index / 2)? >> shift & 0xf)
    }

    fn look_up(&self, digit: u8) -> BoxedMontyForm {
        let mut found = self.table[0].clone();
        for (entry, index) in self.table.iter().zip(0..) {
            let value = found.as_montgomery_mut();
            value.ct_assign(entry.as_montgomery(), Choice::from_u8_eq(index, digit));
        }
        found
    }
}
