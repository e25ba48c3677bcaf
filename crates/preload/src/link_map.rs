//! Reads the dynamic linker's list of objects.
//!
//! That is how `dlsym` and `dlvsym` are found without calling either. A sanitizer calls them before
//! it or the C library is ready, so that search neither allocates nor locks.

use libc::Elf64_Sym;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

const DT_NEEDED: i64 = 1;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// The public part of `struct link_map`.
#[repr(C)]
struct Object {
    bias: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: *const Object,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Rendezvous {
    version: c_int,
    first: *const Object,
}

unsafe extern "C" {
    static _r_debug: Rendezvous;
    static __ehdr_start: u8;
    static _end: u8;
}

/// Whether an address lies in this library.
pub fn is_ours(address: *const c_void) -> bool {
    ((&raw const __ehdr_start).addr()..(&raw const _end).addr()).contains(&address.addr())
}

/// Compares without libc, whose `strlen` may be a wrapper that is asking `dlsym` for the real one.
///
/// # Safety
/// `text` is a C string.
pub unsafe fn is_named(text: *const c_char, name: &CStr) -> bool {
    let mut bytes = name.to_bytes_with_nul().iter().enumerate();
    // SAFETY: a byte is read only if none before it was the NUL.
    bytes.all(|(at, &byte)| unsafe { text.cast::<u8>().add(at).read_volatile() } == byte)
}

impl Object {
    fn values(&self, tag: i64) -> impl Iterator<Item = usize> {
        // SAFETY: it is null or a dynamic section, which ends with a tag of 0.
        let entries = (0..).map_while(|index| unsafe { self.dynamic.add(index).as_ref() });
        let entries = entries.take_while(|entry| entry.tag != 0);
        entries.filter_map(move |entry| (entry.tag == tag).then_some(entry.value))
    }

    fn table<T>(&self, tag: i64) -> Option<*const T> {
        let value = self.values(tag).next()?;
        // The dynamic linker adds the bias only where it can write, and so not in the vDSO.
        let bias = if value < self.bias { self.bias } else { 0 };
        Some(std::ptr::with_exposed_provenance(value + bias))
    }

    /// Any version of a function that the object defines.
    fn function(&self, name: &CStr) -> Option<*mut c_void> {
        let header = self.table::<u32>(DT_GNU_HASH)?;
        let symbols = self.table::<Elf64_Sym>(DT_SYMTAB)?;
        let names = self.table::<c_char>(DT_STRTAB)?;
        let add = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, add);
        // SAFETY: the dynamic linker reads these tables in the same way. After four words and a
        // filter of double words come the buckets, and then chains that each end in an odd word.
        unsafe {
            let [bucket_count, first_hashed, filter_len] = header.cast::<[u32; 3]>().read();
            let buckets = header.add(4 + 2 * filter_len as usize);
            let chains = buckets.add(bucket_count as usize);
            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            while index != 0 {
                let link = *chains.add((index - first_hashed) as usize);
                let symbol = &*symbols.add(index as usize);
                if link | 1 == hash | 1
                    && symbol.st_shndx != 0
                    && symbol.st_info & 0xf == STT_FUNC
                    && is_named(names.add(symbol.st_name as usize), name)
                {
                    let address = self.bias + symbol.st_value as usize;
                    return Some(std::ptr::with_exposed_provenance_mut(address));
                }
                index = if link & 1 == 0 { index + 1 } else { 0 };
            }
        }
        None
    }
}

/// The first definition of a function of `dlfcn.h` after this library's, and glibc's.
pub fn definitions(name: &CStr) -> [*mut c_void; 2] {
    let (mut is_after_us, mut next) = (false, None);
    // SAFETY: the dynamic linker fills it before it runs any other code.
    let mut link = unsafe { _r_debug.first };
    // SAFETY: the walk ends at glibc, and the objects before that came with the program, so they
    // are never unloaded.
    while let Some(object) = unsafe { link.as_ref() } {
        if is_ours(object.dynamic.cast()) {
            is_after_us = true;
        } else if let Some(function) = object.function(name) {
            // Others who wrap `dlsym` have no reason to define both of these.
            if object
                .function(c"dlinfo")
                .and(object.function(c"dladdr1"))
                .is_some()
            {
                return [next.unwrap_or(function), function];
            }
            next = next.or(is_after_us.then_some(function));
        }
        link = object.next;
    }
    [next.unwrap_or(null_mut()); 2]
}

/// A loaded library, and the names of those that it was linked with.
pub struct Library {
    pub path: CString,
    pub needs: Vec<CString>,
}

/// Every object but the executable.
pub fn libraries() -> Vec<Library> {
    /// # Safety
    /// `all` points to a `Vec<Library>`, and the list is locked.
    unsafe extern "C" fn copy(_: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: no object leaves the list meanwhile. Each has a C string for its name, and gives
        // what it needs as offsets in its string table.
        unsafe {
            let next = |object: &&Object| object.next.as_ref();
            for object in std::iter::successors(_r_debug.first.as_ref(), next).skip(1) {
                let names = object.table::<c_char>(DT_STRTAB);
                let name = |at| Some(CStr::from_ptr(names?.add(at)).into());
                (*all.cast::<Vec<Library>>()).push(Library {
                    path: CStr::from_ptr(object.name).into(),
                    needs: object.values(DT_NEEDED).filter_map(name).collect(),
                });
            }
        }
        1
    }
    let mut all = Vec::new();
    // SAFETY: that is the vector which `copy` expects, and glibc locks the list around the call.
    unsafe { libc::dl_iterate_phdr(Some(copy), (&raw mut all).cast()) };
    all
}
