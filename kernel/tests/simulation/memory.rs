//! The memory of a simulated machine.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use erdma::Machine;
use erdma_model::{Fabric, Function};

use crate::harness::mac;

const MADV_HUGEPAGE: c_int = 14;

unsafe extern "C" {
    fn madvise(start: *mut c_void, bytes: usize, advice: c_int) -> c_int;
}

/// The machine at 192.0.2.`number`. It asks for huge pages, as faulting small ones in would take
/// as long as all the rest of a run.
pub fn machine(fabric: &Fabric, number: u8, bytes: usize) -> Function {
    let function = fabric.add_function(mac(number), bytes);
    let first = function.allocate(1).expect("the memory is new");
    // SAFETY: the advice changes no contents, and may be refused. The frame was never used.
    unsafe {
        madvise(first.cpu.as_ptr().cast(), bytes, MADV_HUGEPAGE);
        function.release(first);
    }
    function
}
