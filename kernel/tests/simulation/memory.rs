//! The memory of a simulated machine.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{c_int, c_void};

use erdma::Machine;
use erdma_model::{Fabric, Function};

use crate::harness::mac;

const MADV_DONTNEED: c_int = 4;
const MADV_HUGEPAGE: c_int = 14;

unsafe extern "C" {
    fn madvise(start: *mut c_void, bytes: usize, advice: c_int) -> c_int;
}

/// An appliance that loses its power leaks what a device may still use, and with that its whole
/// machine. So the pages go back to the workstation when the seed's thread ends.
struct Arena {
    _owner: Function,
    start: *mut c_void,
    bytes: usize,
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the owner keeps the memory allocated, and the run that used it has ended.
        unsafe { madvise(self.start, self.bytes, MADV_DONTNEED) };
    }
}

thread_local! {
    static ARENAS: RefCell<Vec<Arena>> = const { RefCell::new(Vec::new()) };
}

/// The machine at 192.0.2.`number`. It asks for huge pages, as faulting small ones in would take
/// as long as all the rest of a run.
pub fn machine(fabric: &Fabric, number: u8, bytes: usize) -> Function {
    let function = fabric.add_function(mac(number), bytes);
    let first = function.allocate(1).expect("the memory is new");
    let (_owner, start) = (function.clone(), first.cpu.as_ptr().cast());
    ARENAS.with_borrow_mut(|it| {
        it.push(Arena {
            _owner,
            start,
            bytes,
        })
    });
    // SAFETY: the advice changes no contents, and may be refused. The frame was never used.
    unsafe {
        madvise(start, bytes, MADV_HUGEPAGE);
        function.release(first);
    }
    function
}
