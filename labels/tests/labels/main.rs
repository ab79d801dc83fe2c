//! Labels that are whole, damaged and hostile, and the maps that come of them.

mod gpt;
mod lvm;
mod map;

const MIB: u64 = 1 << 20;

#[track_caller]
fn assert_says(fault: Option<labels::Fault>, words: &str) {
    let fault = fault.unwrap_or_else(|| panic!("there is no fault with {words:?}"));
    assert!(fault.cause.contains(words), "{fault} lacks {words:?}");
}
