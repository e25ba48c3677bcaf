//! The exported `dlsym` and `dlvsym`.
//!
//! glibc takes the meaning of `RTLD_NEXT` and `RTLD_DEFAULT` from its return address. So a lookup is
//! passed on by a jump, with the stack as the caller left it, which Rust cannot promise.

use crate::lookups::{route_dlsym, route_dlvsym};

/// Calls `route` with the three arguments and the return address. If the first word of its result is
/// null this returns the second, and otherwise it jumps there.
#[cfg(target_arch = "x86_64")]
macro_rules! instructions {
    () => {
        "endbr64
        push rdi
        .cfi_adjust_cfa_offset 8
        push rsi
        .cfi_adjust_cfa_offset 8
        push rdx
        .cfi_adjust_cfa_offset 8
        mov rcx, [rsp + 24]
        call {route}
        mov r11, rax
        mov rax, rdx
        pop rdx
        .cfi_adjust_cfa_offset -8
        pop rsi
        .cfi_adjust_cfa_offset -8
        pop rdi
        .cfi_adjust_cfa_offset -8
        test r11, r11
        jz 2f
        jmp r11
    2:  ret"
    };
}

/// As for x86-64. `hint 34` is `bti c`, and x16 is a register through which a jump may land on one.
#[cfg(target_arch = "aarch64")]
macro_rules! instructions {
    () => {
        "hint 34
        stp x29, x30, [sp, -48]!
        .cfi_def_cfa_offset 48
        .cfi_offset x29, -48
        .cfi_offset x30, -40
        mov x29, sp
        stp x0, x1, [sp, 16]
        str x2, [sp, 32]
        mov x3, x30
        bl {route}
        mov x16, x0
        mov x17, x1
        ldp x0, x1, [sp, 16]
        ldr x2, [sp, 32]
        ldp x29, x30, [sp], 48
        .cfi_def_cfa_offset 0
        .cfi_restore x29
        .cfi_restore x30
        cbz x16, 2f
        br x16
    2:  mov x0, x17
        ret"
    };
}

/// The version that the function had in libdl, before glibc 2.34 moved it to libc.
#[cfg(target_arch = "x86_64")]
macro_rules! first_version {
    () => {
        "GLIBC_2.2.5"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! first_version {
    () => {
        "GLIBC_2.17"
    };
}

macro_rules! trampoline {
    ($name:literal, $route:ident) => {
        core::arch::global_asm!(
            concat!(".pushsection .text.", $name, ", \"ax\", %progbits"),
            ".p2align 4",
            concat!(".globl old_", $name, ", new_", $name),
            concat!(".type old_", $name, ", %function"),
            concat!(".type new_", $name, ", %function"),
            concat!(".symver old_", $name, ", ", $name, "@", first_version!()),
            concat!(".symver new_", $name, ", ", $name, "@@GLIBC_2.34"),
            concat!("old_", $name, ":"),
            concat!("new_", $name, ":"),
            ".cfi_startproc",
            instructions!(),
            ".cfi_endproc",
            concat!(".size old_", $name, ", . - old_", $name),
            concat!(".size new_", $name, ", . - new_", $name),
            ".popsection",
            route = sym $route,
        );
    };
}

trampoline!("dlsym", route_dlsym);
trampoline!("dlvsym", route_dlvsym);
