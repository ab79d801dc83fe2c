ENTRY(entry)

SECTIONS {
    . = 1M;
    .note.pvh : { KEEP(*(.note.pvh)) }
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
}
