//! The firmware sets memory aside before it reads a file, so the estimates must be high enough.
#![allow(unsafe_code)]

extern crate std;

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use alloc::{format, vec};
use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;
use std::alloc::System;

use crate::{Config, MAX_FILE_SIZE, Purpose, decode, memory_to_decode, memory_to_parse};

/// Within what the management service adds for itself.
const SLACK: usize = 16 << 10;

std::thread_local! {
    /// This thread's bytes in use, and the most that they have been.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// It has no `realloc` of its own, so a block that grows counts twice, as one that moves does.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (used, most) = HEAP.get();
    HEAP.set((used + bytes, most.max(used + bytes)));
}

// SAFETY: every call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

fn peak<T>(work: impl FnOnce() -> T) -> (T, usize) {
    HEAP.set((0, 0));
    (work(), HEAP.get().1 as usize)
}

#[test]
fn reading_a_file_takes_no_more_memory_than_was_estimated() {
    let list = |count, item: &dyn Fn(usize) -> String| (1..=count).map(item).collect::<String>();
    let subsystem = "[[subsystem]]\nnqn='a'\n";
    let namespaces = list(2048, &|id| format!("{{id={id},drive='{id}'}},"));
    let mut files: Vec<Vec<u8>> = [
        "\n".repeat(MAX_FILE_SIZE),
        "=".repeat(1 << 16),
        "[".repeat(1 << 16),
        "a\n".repeat(1 << 16),
        "a=1\n".repeat(1 << 14),
        format!("a=\"{}\"", "\\q".repeat(1 << 16)),
        format!("#{}", "\x01".repeat(1 << 16)),
        format!("a=[{}]", "1,".repeat(32_769)),
        format!("a=[{}]", "{a=1},".repeat(8000)),
        format!("a=[{}]", "[[1]],".repeat(4000)),
        "[[a]]\nb=1\n".repeat(8000),
        list(60_000, &|key| format!("{key}=1\n")),
        list(1000, &|key| format!("{key}.a.a.a.a.a.a.a=1\n")),
        format!(
            "{subsystem}allowed_hosts=[{}]",
            list(60_000, &|host| format!("'{host}',"))
        ),
        format!("{subsystem}allow_any_host=true\nnamespace=[{namespaces}]"),
    ]
    .map(String::into_bytes)
    .into();
    let full = Config::parse(files.last().unwrap()).unwrap().to_string();
    files.extend([full.into(), vec![0xff; (1 << 16) + 1], vec![0x80; 99_999]]);
    files.push([&[0xff, 0xfe][..], &[0x4e; 1 << 17]].concat());
    files.push([&b"a\0"[..], &[0x4e; 1 << 17]].concat());
    for file in files {
        let start = String::from_utf8_lossy(&file[..40]);
        let (text, taken) = peak(|| decode(&file).unwrap());
        let estimate = memory_to_decode(&file);
        assert!(
            taken <= estimate + SLACK,
            "decoding {start:?}: {taken} > {estimate}"
        );
        let (_, taken) = peak(|| Config::parse_text(&text, Purpose::Boot));
        let estimate = memory_to_parse(&text);
        assert!(
            taken <= estimate + SLACK,
            "parsing {start:?}: {taken} > {estimate}"
        );
    }
}
