/* The memory layout of the firmware and of test kernels.
 * Each of the three parts starts on a page, so that each gets its own rights. */

ENTRY(boot_multiboot2_entry)

PHDRS {
    text   PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data   PT_LOAD FLAGS(6);
    note   PT_NOTE FLAGS(4);
}

SECTIONS {
    /* UEFI firmware owns parts of the memory below. */
    . = 16M;

    boot_text_start = .;
    .text : {
        /* A loader looks for this header in the file's first 32 KiB. */
        KEEP(*(.boot.multiboot2))
        *(.text.boot_mem)
        *(.text .text.*)
    } :text

    . = ALIGN(4K);
    boot_rodata_start = .;
    .note.pvh : { KEEP(*(.note.pvh)) } :rodata :note
    .rodata : { *(.rodata .rodata.*) } :rodata
    .data.rel.ro : ALIGN(8) {
        boot_tests_start = .;
        KEEP(*(.boot.tests))
        boot_tests_end = .;
        *(.data.rel.ro .data.rel.ro.*)
    } :rodata
    .got : { *(.got .got.*) } :rodata

    . = ALIGN(4K);
    boot_data_start = .;
    .data : { *(.data .data.*) } :data
    .bss : ALIGN(4K) {
        boot_bss_start = .;
        *(.bss .bss.* COMMON)
        . = ALIGN(4K);
    } :data
    boot_image_end = .;

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.gnu.* .comment) }
}
