//! The parts of a kernel that must exist only in its image: entry code, handlers and symbols.

/// Makes `main` the kernel's main function, and supplies what a freestanding image lacks: the
/// entry points, the panic handler, the allocator and the `mem*` functions.
///
/// `main` takes a [`System`](crate::System) and returns a [`Verdict`](crate::Verdict).
/// A panic or an exception is printed, and then ends the run as a failure:
///
/// ```no_run
/// boot::entry!(run);
///
/// fn run(system: boot::System) -> Result<(), &'static str> {
///     system.modules.first().map(drop).ok_or("no module was loaded")
/// }
/// # fn main() {}
/// ```
///
/// `on_panic` names something else to do:
///
/// ```no_run
/// boot::entry!(serve, on_panic = boot::power::restart);
/// # fn serve(_: boot::System) {}
/// # fn main() {}
/// ```
///
/// A kernel without `panic = "abort"` or a build script gets an error that says what to add. In a
/// program that has `std` and unwinds, the macro only checks its arguments' types.
#[macro_export]
macro_rules! entry {
    ($main:expr) => {
        $crate::entry!($main, on_panic = || $crate::power::exit(false));
    };
    ($main:expr, on_panic = $on_panic:expr) => {
        #[used]
        static BOOT_KERNEL: $crate::__private::Kernel = $crate::__private::Kernel {
            main: |system| {
                #[cfg(all(test, panic = "abort"))]
                if let Some(test) = $crate::__private::chosen_test(&system) {
                    return (test.run)(system);
                }
                $crate::__passed!($main(system))
            },
            on_panic: $on_panic,
        };

        $crate::__check_project!();

        #[cfg(panic = "abort")]
        mod boot_image {
            #[global_allocator]
            static ALLOCATOR: $crate::__private::Allocator = $crate::__private::Allocator;

            #[panic_handler]
            fn panic(info: &::core::panic::PanicInfo) -> ! {
                $crate::__private::panic(info)
            }

            $crate::__loader_headers!();
            $crate::__entry_code!(super::BOOT_KERNEL);
            $crate::__c_symbols!();
        }
    };
}

/// The two headers by which loaders recognise the image.
#[doc(hidden)]
#[macro_export]
macro_rules! __loader_headers {
    () => {
        ::core::arch::global_asm!(
            r#"
            .pushsection .note.pvh, "a", @note
            .balign 4
            .long 4, 8, 18                  # name size, value size, XEN_ELFNOTE_PHYS32_ENTRY
            .asciz "Xen"
            .quad boot_needs_build_rs_to_pass_DEP_BOOT_LINK_to_the_linker
            .popsection

            .pushsection .boot.multiboot2, "a"
            .balign 8
        2:  .long 0xe85250d6, 0, 3f - 2b    # magic, i386, length
            .long 0x100000000 - 0xe85250d6 - (3f - 2b)
            .short 4, 1                     # optional: VGA text will do
            .long 12, 2, 0
            .short 5, 1                     # optional: a framebuffer of any size, 32 bits deep
            .long 20, 0, 0, 32, 0
            .short 0, 0                     # the end
            .long 8
        3:  .popsection
            "#,
            options(att_syntax)
        );
    };
}

/// Takes each core from its loader's mode to 64-bit mode with SSE, and calls Rust.
#[doc(hidden)]
#[macro_export]
macro_rules! __entry_code {
    ($kernel:path) => {
        ::core::arch::global_asm!(
            r#"
            .pushsection .bss.boot_entry, "aw", @nobits
            .balign 4096
        boot_level4: .skip 4096
        boot_level3: .skip 4096
        boot_level2: .skip 4 * 4096
            .skip 64 * 1024
        boot_stack_top:
            .popsection

            .pushsection .rodata.boot_entry, "a"
            .balign 8
        boot_gdt:                           # marked as accessed, since the CPU cannot write here
            .quad 0
            .quad 0x00af9b000000ffff        # 0x08: 64-bit code
            .quad 0x00cf93000000ffff        # 0x10: data
            .quad 0x00cf9b000000ffff        # 0x18: 32-bit code

            # The other cores start in real mode, in a copy of this below 1 MiB. It leaves that
            # page before paging is on, so the page is never mapped as code.
            .code16
            .globl boot_trampoline, boot_trampoline_end
        boot_trampoline:
            cli
            lgdtl %cs:(boot_gdt_pointer - boot_trampoline)
            mov $0x11, %eax                 # protected mode, caches on
            mov %eax, %cr0
            ljmpl $0x18, $boot_secondary_entry
        boot_gdt_pointer:
            .short 4 * 8 - 1
            .long boot_gdt
        boot_trampoline_end:
            .popsection

            .pushsection .text.boot_entry, "ax"
            .code32
            .globl boot_multiboot2_entry
            # The PVH entry. Without its arguments, the linker's first complaint is of this name.
            .globl boot_needs_build_rs_to_pass_DEP_BOOT_LINK_to_the_linker
        boot_needs_build_rs_to_pass_DEP_BOOT_LINK_to_the_linker:
            xor %eax, %eax                  # PVH has no magic number in EAX
        boot_multiboot2_entry:
            cli
            cld
            mov %eax, %ebp

            mov $boot_bss_start, %edi
            mov $boot_image_end, %ecx
            sub %edi, %ecx
            shr $2, %ecx
            xor %eax, %eax
            rep stosl

            # Map the first 4 GiB at their own addresses, in 2 MiB pages.
            movl $boot_level3 + 3, boot_level4
            .irp gib, 0, 1, 2, 3
            movl $boot_level2 + 4096 * \gib + 3, boot_level3 + 8 * \gib
            .endr
            mov $0x83, %eax                 # present, writable, large
        2:  mov %eax, boot_level2(, %ecx, 8)
            inc %ecx
            add $0x200000, %eax
            jnc 2b

            lgdt boot_gdt_pointer
            mov $boot_level4, %eax
            mov $boot_first_core, %esi
            jmp boot_enter_long_mode

        boot_secondary_entry:
            mov %cs:{startup}, %eax
            mov $boot_other_core, %esi

            # EAX is the page table, and ESI the 64-bit code to go on with.
        boot_enter_long_mode:
            mov %eax, %cr3
            mov $0x660, %eax                # PAE, machine checks, SSE and its exceptions
            mov %eax, %cr4
            mov $0xc0000080, %ecx           # EFER
            rdmsr
            or $0x900, %eax                 # long mode, no-execute
            wrmsr
            mov $0x80010033, %eax           # paging, write protection, a real FPU
            mov %eax, %cr0
            ljmp $0x08, $3f

            .code64
        3:  mov $0x10, %eax
            .irp segment, ds, es, ss, fs, gs
            mov %eax, %\segment
            .endr
            fninit
            mov %esi, %esi
            jmp *%rsi

        boot_first_core:
            mov $boot_stack_top, %esp
            mov %ebp, %edi
            mov %ebx, %esi
            lea {kernel}(%rip), %rdx
            call {start}

        boot_other_core:
            mov {startup} + 8(%rip), %rsp
            call {secondary_start}
            .popsection
            "#,
            kernel = sym $kernel,
            start = sym $crate::__private::start,
            startup = sym $crate::__private::STARTUP,
            secondary_start = sym $crate::__private::secondary_start,
            options(att_syntax)
        );
    };
}

/// The symbols that the precompiled `core` and `alloc` expect from a C library.
#[doc(hidden)]
#[macro_export]
macro_rules! __c_symbols {
    () => {
        ::core::arch::global_asm!(
            r#"
            .pushsection .text.boot_mem, "ax"
            .globl memcpy, memmove, memset, memcmp, bcmp, strlen
            .globl rust_eh_personality, _Unwind_Resume
        memcpy:
        memmove: jmp {copy}
        memset: jmp {fill}
        bcmp:
        memcmp: jmp {compare}
        strlen: jmp {length}
        rust_eh_personality:
        _Unwind_Resume: ud2
            .popsection
            "#,
            copy = sym $crate::__private::mem::copy,
            fill = sym $crate::__private::mem::fill,
            compare = sym $crate::__private::mem::compare,
            length = sym $crate::__private::mem::length,
        );
    };
}
