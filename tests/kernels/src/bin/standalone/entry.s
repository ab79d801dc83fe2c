# From QEMU's PVH loader to `start`, and the symbols that Rust expects of a C library.

.pushsection .note.pvh, "a", @note
    .balign 4
    .long 4, 8, 18
    .asciz "Xen"
    .quad entry
.popsection

.pushsection .data.tables, "aw"
    .balign 4096
level4:                                 # the first 4 GiB, at 0 and again at the window
    .quad level3 + 3
    .fill 255, 8, 0
    .quad level3 + 3
    .fill 255, 8, 0
level3:
    .quad 0x83, 0x40000083, 0x80000083, 0xc0000083
    .fill 508, 8, 0
gdt:
    .quad 0, 0x00af9b000000ffff
gdt_pointer:
    .short 15
    .long gdt
.popsection

.pushsection .bss.stack, "aw", @nobits
    .balign 16
    .skip 256 * 1024
stack_top:
.popsection

.pushsection .text.entry, "ax"
.globl entry, memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality, _Unwind_Resume
.code32
entry:
    lgdt gdt_pointer
    mov $level4, %eax
    mov %eax, %cr3
    mov $0x620, %eax                    # PAE and SSE
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    rdmsr
    or $0x100, %eax                     # long mode
    wrmsr
    mov $0x80000033, %eax               # paging
    mov %eax, %cr0
    ljmp $8, $2f
.code64
2:  mov $stack_top, %esp
    call {start}

memmove:
    cmp %rsi, %rdi
    jbe memcpy
    mov %rdi, %rax
    lea -1(%rdi, %rdx), %rdi
    lea -1(%rsi, %rdx), %rsi
    mov %rdx, %rcx
    std
    rep movsb
    cld
    ret
memcpy:
    mov %rdi, %rax
    mov %rdx, %rcx
    rep movsb
    ret
memset:
    mov %rdi, %r8
    mov %esi, %eax
    mov %rdx, %rcx
    rep stosb
    mov %r8, %rax
    ret
memcmp:
bcmp:
    mov %rdx, %rcx
    xor %eax, %eax
    repe cmpsb
    je 2f
    sbb %eax, %eax
    not %eax
    or $1, %eax
2:  ret
rust_eh_personality:
_Unwind_Resume:
    ud2
.popsection
