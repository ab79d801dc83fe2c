//! One bare copy of a large command's data, as the yardstick for a write into RAM.

use std::hint::black_box;

use erdma::PAGE_SIZE;

use crate::scenario::Tally;
use crate::{account, callgrind};

pub(crate) const NAME: &str = "large-copy";
const PAGES: usize = (128 << 10) / PAGE_SIZE;

#[repr(align(4096))]
struct Page([u8; PAGE_SIZE]);

pub(crate) fn run() -> Tally {
    let (source, mut target) = (Page([1; PAGE_SIZE]), Page([0; PAGE_SIZE]));
    let mut copy_page = || black_box(&mut target.0[..]).copy_from_slice(black_box(&source.0[..]));
    // The first call looks the C library's routine up.
    copy_page();
    callgrind::instrument();
    account::charged(|| (0..PAGES).for_each(|_| copy_page()));
    Tally {
        commands: 1.0,
        ..Tally::default()
    }
}
