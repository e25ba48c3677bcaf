//! Tells which instructions are fences, from their bytes in this process.
//!
//! A fence is a barrier instruction or an atomic read-modify-write. Both hold up the stores or loads
//! around them, and libmlx5 uses its spin lock's exchange as the barrier before a doorbell.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// What [`is_fence`] takes for one, in words.
pub const MEANING: &str = match cfg!(target_arch = "aarch64") {
    true => "dmb, dsb and atomic read-modify-writes",
    false => "sfence, lfence, mfence and locked instructions",
};

/// `code` starts with an instruction.
pub fn is_fence(code: &[u8]) -> bool {
    match cfg!(target_arch = "aarch64") {
        true => (code.first_chunk()).is_some_and(|&word| on_aarch64(u32::from_le_bytes(word))),
        false => on_x86_64(code),
    }
}

fn on_x86_64(code: &[u8]) -> bool {
    const LOCK: u8 = 0xf0;
    let is_prefix = |byte: &&u8| match **byte {
        0x40..=0x4f | 0x64..=0x67 => true,
        byte => [0x26, 0x2e, 0x36, 0x3e, LOCK, 0xf2, 0xf3].contains(&byte),
    };
    match code.split_at(code.iter().take_while(is_prefix).count()) {
        (prefixes, _) if prefixes.contains(&LOCK) => true,
        ([], [0x0f, 0xae, 0xe8..=0xff, ..]) => true,
        // An exchange with memory is locked without saying so.
        (_, [0x86 | 0x87, ..0xc0, ..]) => true,
        _ => false,
    }
}

fn on_aarch64(word: u32) -> bool {
    let is = |mask: u32, bits: u32| word & mask == bits;
    let barrier = is(0xffff_f0df, 0xd503_309f);
    let store_exclusive = is(0x3fe0_0000, 0x0800_0000);
    let compare_and_swap = is(0x3fa0_7c00, 0x08a0_7c00);
    // The group of `ldadd` and `swp` has a plain load too, `ldapr`.
    let arithmetic = is(0x3f20_0c00, 0x3820_0000) && !is(0xf000, 0xc000);
    barrier || store_exclusive || compare_and_swap || arithmetic
}

/// The program, or one of its libraries.
struct Object {
    file: PathBuf,
    /// What the loader added to its addresses.
    bias: usize,
    code: Vec<Range<usize>>,
}

/// The machine code that this process has loaded.
pub struct Code(Vec<Object>);

/// Without symbolic links, as valgrind names it. A library that the command carries has been deleted,
/// with its directory.
fn resolved(file: &Path) -> PathBuf {
    match (file.canonicalize(), file.parent(), file.file_name()) {
        (Ok(real), ..) => real,
        (_, Some(parent), Some(name)) => resolved(parent).join(name),
        _ => file.into(),
    }
}

impl Code {
    /// # Safety
    /// No library is unloaded while the result exists.
    pub unsafe fn of_this_process() -> Self {
        unsafe extern "C" fn add(
            info: *mut libc::dl_phdr_info,
            _: usize,
            to: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader gives an object's name and headers, and `to` is the list below.
            let (name, headers, bias, objects) = unsafe {
                (
                    CStr::from_ptr((*info).dlpi_name),
                    std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
                    (*info).dlpi_addr as usize,
                    &mut *to.cast::<Vec<Object>>(),
                )
            };
            const CODE: u32 = libc::PF_R | libc::PF_X;
            let code = (headers.iter())
                .filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & CODE == CODE)
                .map(|it| bias + it.p_vaddr as usize..bias + (it.p_vaddr + it.p_memsz) as usize);
            let file = match name.to_bytes() {
                [] => std::env::current_exe().unwrap_or_default(),
                name => resolved(OsStr::from_bytes(name).as_ref()),
            };
            let code = code.collect();
            objects.push(Object { file, bias, code });
            0
        }
        let mut objects = Vec::<Object>::new();
        // SAFETY: `add` takes that list, and only during the call.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut objects).cast()) };
        Self(objects)
    }

    /// The code from `address` on, as callgrind gives it: within a file, or absolute where it names none.
    pub fn at(&self, file: &str, address: usize) -> Option<&[u8]> {
        let address = match file {
            "???" => address,
            _ => address + self.0.iter().find(|it| it.file.as_os_str() == file)?.bias,
        };
        let mut segments = self.0.iter().flat_map(|object| &object.code);
        let end = segments.find(|it| it.contains(&address))?.end;
        let start = std::ptr::with_exposed_provenance(address);
        // SAFETY: it is part of a readable segment, which stays loaded and which nothing writes.
        Some(unsafe { std::slice::from_raw_parts(start, end - address) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn x86_64_fences_are_told_from_their_neighbours() {
        for (text, code, expected) in [
            ("sfence", &[0x0f, 0xae, 0xf8][..], true),
            ("lfence", &[0x0f, 0xae, 0xe8], true),
            ("mfence", &[0x0f, 0xae, 0xf0], true),
            ("lock dec word ptr [rdi]", &[0x66, 0xf0, 0xff, 0x0f], true),
            ("xchg [rdi], rax", &[0x48, 0x87, 0x07], true),
            ("xchg rbx, rcx", &[0x48, 0x87, 0xcb], false),
            ("clflush [rdi]", &[0x0f, 0xae, 0x3f], false),
            ("incsspq rax", &[0xf3, 0x48, 0x0f, 0xae, 0xe8], false),
            ("pause", &[0xf3, 0x90], false),
            ("mov [rdi], rax", &[0x48, 0x89, 0x07], false),
        ] {
            assert_eq!(on_x86_64(code), expected, "{text}");
        }
    }

    #[test]
    fn aarch64_fences_are_told_from_their_neighbours() {
        for (text, word, expected) in [
            ("dmb oshst", 0xd503_32bf, true),
            ("dsb st", 0xd503_3e9f, true),
            ("stlxr w0, x1, [x2]", 0xc800_fc41, true),
            ("casa w0, w1, [x2]", 0x88e0_7c41, true),
            ("swpa w0, w1, [x2]", 0xb8a0_8041, true),
            ("ldadd x0, x1, [x2]", 0xf820_0041, true),
            ("hint #6", 0xd503_20df, false),
            ("isb", 0xd503_3fdf, false),
            ("ldaxr x0, [x1]", 0xc85f_fc20, false),
            ("ldapr x0, [x1]", 0xf8bf_c020, false),
            ("stlr x0, [x1]", 0xc89f_fc20, false),
            ("str x0, [x1, x2]", 0xf822_6820, false),
        ] {
            assert_eq!(on_aarch64(word), expected, "{text}");
        }
    }
}
