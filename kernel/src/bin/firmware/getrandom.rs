//! The two functions of libc through which `ring` asks for random numbers.
#![allow(unsafe_code)]

use core::arch::global_asm;
use core::ffi::{c_int, c_long};
use core::slice;

// `syscall` is variadic, which a Rust function cannot be. The registers are the same.
global_asm!(
    ".globl syscall",
    "syscall: jmp {syscall}",
    ".globl __errno_location",
    "__errno_location: jmp {errno}",
    syscall = sym syscall,
    errno = sym errno,
);

/// # Safety
///
/// For `getrandom`, the `length` bytes at `buffer` are the caller's to write.
unsafe extern "C" fn syscall(number: c_long, buffer: *mut u8, length: usize) -> c_long {
    if number != libc::SYS_getrandom {
        return -1;
    }
    // SAFETY: the caller lends the bytes, and they are initialised before the slice is made.
    let bytes = unsafe {
        buffer.write_bytes(0, length);
        slice::from_raw_parts_mut(buffer, length)
    };
    boot::random::fill_secret(bytes).map_or(-1, |()| length as c_long)
}

/// Every failure has the same cause, and the one caller only reads it.
extern "C" fn errno() -> &'static c_int {
    &libc::ENOSYS
}
