//! Where the linker script put the parts of the image.

use core::ops::Range;

unsafe extern "C" {
    safe static boot_text_start: u8;
    safe static boot_rodata_start: u8;
    safe static boot_data_start: u8;
    safe static boot_image_end: u8;
}

pub(crate) fn code() -> Range<u64> {
    between(&raw const boot_text_start, &raw const boot_rodata_start)
}

pub(crate) fn constants() -> Range<u64> {
    between(&raw const boot_rodata_start, &raw const boot_data_start)
}

pub(crate) fn variables() -> Range<u64> {
    between(&raw const boot_data_start, &raw const boot_image_end)
}

pub(crate) fn whole() -> Range<u64> {
    code().start..variables().end
}

fn between(start: *const u8, end: *const u8) -> Range<u64> {
    start as u64..end as u64
}
