//! The `mem*` functions.
//!
//! They are assembly, because the compiler would turn the same loops in Rust into calls to
//! themselves. They avoid `rep movs`, which an emulator runs many times slower when the two pages
//! share an entry of its TLB.

use core::arch::naked_asm;

/// From this many bytes on, a copy moves words. Memory is then the limit on
/// hardware, and an emulator takes longer over one wide move than over two narrow ones.
const LONG_COPY: usize = 512;

/// `memmove`, and so `memcpy`.
///
/// # Safety
///
/// As for [`core::ptr::copy`].
#[unsafe(naked)]
#[unsafe(link_section = ".text.boot_mem")]
pub unsafe extern "C" fn copy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    naked_asm!(
        "
        mov rax, rdi
        cmp rdx, 16
        jb 4f
        cmp rdx, 32
        ja 2f
        movups xmm0, [rsi]              # 16 to 32 bytes: two moves that may overlap
        movups xmm1, [rsi + rdx - 16]
        movups [rdi], xmm0
        movups [rdi + rdx - 16], xmm1
        ret

    2:  mov rcx, rdi
        sub rcx, rsi
        cmp rcx, rdx
        jb 3f                           # the destination starts inside the source
        movups xmm4, [rsi + rdx - 16]
        lea r8, [rdi + rdx - 16]
        cmp rdx, {long}
        jae 25f
    21: cmp rdx, 64
        jb 23f
    22: .irp n, 0, 1, 2, 3
        movups xmm\\n, [rsi + 16 * \\n]
        .endr
        .irp n, 0, 1, 2, 3
        movups [rdi + 16 * \\n], xmm\\n
        .endr
        add rsi, 64
        add rdi, 64
        sub rdx, 64
        cmp rdx, 64
        jae 22b
    23: cmp rdi, r8
        jae 24f
        movups xmm0, [rsi]
        movups [rdi], xmm0
        add rsi, 16
        add rdi, 16
        jmp 23b
    24: movups [r8], xmm4
        ret

    25: .irp n, 0, 32, 64, 96
        mov rcx, [rsi + \\n]
        mov r9, [rsi + \\n + 8]
        mov r10, [rsi + \\n + 16]
        mov r11, [rsi + \\n + 24]
        mov [rdi + \\n], rcx
        mov [rdi + \\n + 8], r9
        mov [rdi + \\n + 16], r10
        mov [rdi + \\n + 24], r11
        .endr
        add rsi, 128
        add rdi, 128
        sub rdx, 128
        cmp rdx, 128
        jae 25b
        jmp 21b

    3:  movups xmm4, [rsi]              # backwards
    32: movups xmm0, [rsi + rdx - 16]
        movups [rdi + rdx - 16], xmm0
        sub rdx, 16
        cmp rdx, 16
        ja 32b
        movups [rdi], xmm4
        ret

    4:  cmp edx, 8
        jb 5f
        mov rcx, [rsi]                  # 8 to 15 bytes
        mov rsi, [rsi + rdx - 8]
        mov [rdi], rcx
        mov [rdi + rdx - 8], rsi
        ret
    5:  cmp edx, 4
        jb 6f
        mov ecx, [rsi]                  # 4 to 7 bytes
        mov esi, [rsi + rdx - 4]
        mov [rdi], ecx
        mov [rdi + rdx - 4], esi
        ret
    6:  test edx, edx
        jz 7f
        mov r8d, edx                    # 1 to 3 bytes: the first, middle and last
        shr r8d, 1
        mov cl, [rsi]
        mov r9b, [rsi + r8]
        mov sil, [rsi + rdx - 1]
        mov [rdi], cl
        mov [rdi + r8], r9b
        mov [rdi + rdx - 1], sil
    7:  ret
        ",
        long = const LONG_COPY,
    )
}

/// `memset`.
///
/// # Safety
///
/// As for [`core::ptr::write_bytes`].
#[unsafe(naked)]
#[unsafe(link_section = ".text.boot_mem")]
pub unsafe extern "C" fn fill(to: *mut u8, byte: i32, length: usize) -> *mut u8 {
    naked_asm!(
        "
        mov rax, rdi
        cmp rdx, 16
        jb 5f
        movzx esi, sil
        imul esi, esi, 0x01010101
        movd xmm0, esi
        pshufd xmm0, xmm0, 0
        movups [rdi + rdx - 16], xmm0   # the tail, which the loops may leave
        cmp rdx, 64
        jb 3f
    2:  .irp n, 0, 1, 2, 3
        movups [rdi + 16 * \\n], xmm0
        .endr
        add rdi, 64
        sub rdx, 64
        cmp rdx, 64
        jae 2b
    3:  sub rdx, 16
        jbe 6f
        movups [rdi], xmm0
        add rdi, 16
        jmp 3b

    4:  mov [rdi + rdx], sil
    5:  sub rdx, 1
        jae 4b
    6:  ret
        "
    )
}

/// `memcmp`, and so `bcmp`.
///
/// # Safety
///
/// Both pointers are valid for reading `length` bytes.
#[unsafe(naked)]
#[unsafe(link_section = ".text.boot_mem")]
pub unsafe extern "C" fn compare(left: *const u8, right: *const u8, length: usize) -> i32 {
    naked_asm!(
        "
    2:  cmp rdx, 8                      # skip equal words
        jb 3f
        mov rax, [rdi]
        cmp rax, [rsi]
        jne 3f
        add rdi, 8
        add rsi, 8
        sub rdx, 8
        jmp 2b

    3:  xor eax, eax
    4:  sub rdx, 1
        jb 5f
        movzx eax, byte ptr [rdi]
        movzx ecx, byte ptr [rsi]
        inc rdi
        inc rsi
        sub eax, ecx
        jz 4b
    5:  ret
        "
    )
}

/// `strlen`.
///
/// # Safety
///
/// `text` is valid for reading up to a zero byte.
#[unsafe(naked)]
#[unsafe(link_section = ".text.boot_mem")]
pub unsafe extern "C" fn length(text: *const u8) -> usize {
    naked_asm!(
        "
        mov rax, -1
    2:  inc rax
        cmp byte ptr [rdi + rax], 0
        jne 2b
        ret
        "
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPAN: usize = 1200;

    fn noise() -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..SPAN).map(|_| random.u8(..)).collect()
    }

    #[test]
    fn copy_agrees_with_the_library_at_every_length_and_overlap() {
        let (original, from) = (noise(), 100);
        for size in (0..200).chain(LONG_COPY - 1..LONG_COPY + 145) {
            for to in 0..SPAN - size {
                let (mut ours, mut expected) = (original.clone(), original.clone());
                expected.copy_within(from..from + size, to);
                let base = ours.as_mut_ptr();
                // SAFETY: both ranges lie in `ours`.
                unsafe { assert_eq!(copy(base.add(to), base.add(from), size), base.add(to)) };
                assert_eq!(ours, expected, "{size} bytes to {to}");
            }
        }
    }

    #[test]
    fn fill_writes_exactly_its_range() {
        for size in 0..300 {
            let (mut ours, mut expected) = (noise(), noise());
            expected[3..3 + size].fill(0xa5);
            // SAFETY: the range lies in `ours`.
            unsafe { fill(ours.as_mut_ptr().add(3), 0x1a5, size) };
            assert_eq!(ours, expected, "{size} bytes");
        }
    }

    #[test]
    fn compare_orders_by_the_first_difference() {
        let left = noise();
        for size in 0..40 {
            for changed in 0..40 {
                let mut right = noise();
                right[changed] ^= 0x80;
                right[changed + 1] ^= 0x80;
                // SAFETY: both vectors are longer than `size`.
                let sign = unsafe { compare(left.as_ptr(), right.as_ptr(), size) };
                assert_eq!(sign.cmp(&0), left[..size].cmp(&right[..size]));
            }
        }
    }

    #[test]
    fn length_stops_at_the_zero() {
        for text in [c"", c"pollux"] {
            // SAFETY: a `CStr` ends in a zero.
            assert_eq!(unsafe { length(text.as_ptr().cast()) }, text.count_bytes());
        }
    }
}
