//! Tests that run in the kernel, each in a boot of its own.

use super::System;

/// Makes these functions the tests of a kernel. Each has the form of a main function.
///
/// Under `cargo test`, [`entry!`](crate::entry) runs the one that `test=NAME` on the command line
/// names, in place of the main function. `pollux run-kernel` boots the kernel once for each. Any
/// module may list its own.
///
/// ```no_run
/// boot::tests!(there_is_a_second_core);
///
/// fn there_is_a_second_core(system: boot::System) {
///     assert!(!system.cores.is_empty());
/// }
/// # fn main() {}
/// ```
///
/// The binary needs `harness = false`, and `-C panic=abort` among its `rustflags`. A project from
/// `pollux new` has both.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => {$(
        const _: () = {
            #[cfg_attr(all(test, panic = "abort"), used, unsafe(link_section = ".boot.tests"))]
            #[allow(dead_code)]
            static BOOT_TEST: $crate::__private::Test = $crate::__private::Test {
                name: concat!(module_path!(), "::", stringify!($test)),
                run: |system| $crate::__passed!($test(system)),
            };
        };

        // This is for whoever boots the kernel, and is not loaded.
        #[cfg(all(test, panic = "abort"))]
        ::core::arch::global_asm!(
            r#".pushsection .boot.test_names, "", @progbits"#,
            concat!(".asciz \"", module_path!(), "::", stringify!($test), "\""),
            ".popsection",
        );
    )*};
}

/// One function of a `tests!`.
pub struct Test {
    /// Its path, from the crate's name on.
    pub name: &'static str,
    /// Runs it, and tells whether it passed.
    pub run: fn(System) -> bool,
}

/// The test that the command line names, if the kernel has any tests.
pub fn chosen_test(system: &System) -> Option<&'static Test> {
    let tests = Some(all()).filter(|tests| !tests.is_empty())?;
    let name = system.argument("test");
    let chosen = tests.iter().find(|test| Some(test.name) == name);
    Some(chosen.unwrap_or_else(|| {
        crate::fatal(format_args!(
            "name one of this kernel's tests on its command line, as in test={}",
            tests[0].name
        ))
    }))
}

fn all() -> &'static [Test] {
    unsafe extern "C" {
        safe static boot_tests_start: u8;
        safe static boot_tests_end: u8;
    }
    let (start, end) = (&raw const boot_tests_start, &raw const boot_tests_end);
    let count = (end.addr() - start.addr()) / size_of::<Test>();
    // SAFETY: the linker script puts only the statics of `tests!` between these, aligned.
    unsafe { core::slice::from_raw_parts(start.cast(), count) }
}
