//! An open device node, and the `ioctl` that carries each command.

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use ringbell_fuzz::Heap;

use crate::abi::*;

pub enum Attribute {
    Word(u64),
    In(Vec<u8>),
    Out(usize),
}

pub struct File(OwnedFd);

/// The bytes of one of the kernel's structs.
pub fn bytes<T: Default>(value: T) -> Vec<u8> {
    // SAFETY: those structs spell out their padding.
    unsafe { std::slice::from_raw_parts((&raw const value).cast(), size_of::<T>()) }.to_vec()
}

impl File {
    pub fn open(minor: usize) -> Self {
        let path = CString::new(format!("/dev/infiniband/uverbs{minor}")).unwrap();
        // SAFETY: the path is a C string.
        let fd = unsafe { libc::open(path.as_ptr(), libc::O_RDWR) };
        assert!(fd >= 0);
        // SAFETY: the descriptor is new.
        Self(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// For each attribute, its words after the call, padded with zeros. `None` is a refusal.
    pub fn call(&self, method: [u32; 2], list: &[(u32, Attribute)]) -> Option<Vec<[u32; 8]>> {
        const HEADER: usize = size_of::<ib_uverbs_ioctl_hdr>();
        let message = Heap::new(HEADER + 16 * list.len(), 8);
        let header = ib_uverbs_ioctl_hdr {
            object_id: method[0] as u16,
            method_id: method[1] as u16,
            num_attrs: list.len() as u16,
            ..Default::default()
        };
        message.write(0, &bytes(header));
        let mut buffers = Vec::new();
        for (at, (id, attribute)) in (HEADER..).step_by(16).zip(list) {
            let contents = match attribute {
                Attribute::Word(word) => word.to_ne_bytes().to_vec(),
                Attribute::In(contents) => contents.clone(),
                Attribute::Out(len) => vec![0; *len],
            };
            let buffer = Heap::new(contents.len(), 8);
            buffer.write(0, &contents);
            message.write(at, &bytes([*id as u16, contents.len() as u16]));
            let inline = contents.len() <= 8 && !matches!(attribute, Attribute::Out(_));
            message.write(
                at + 8,
                &if inline {
                    contents
                } else {
                    bytes(buffer.address())
                },
            );
            buffers.push((at, inline, buffer));
        }
        let request = libc::_IOWR::<ib_uverbs_ioctl_hdr>(RDMA_IOCTL_MAGIC, 1);
        // SAFETY: each attribute has the bytes that it claims. Addresses in commands are the
        // arena's, or unmapped.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), request, message.at::<u8>(0)) } != 0 {
            let errno = std::io::Error::last_os_error().raw_os_error();
            assert!(!matches!(errno, Some(0 | libc::ENOTTY)), "{errno:?}");
            return None;
        }
        let words = |(at, inline, buffer): (usize, bool, Heap)| {
            let mut all = if inline {
                message.read(at + 8, 8)
            } else {
                buffer.all()
            };
            all.resize(32, 0);
            std::array::from_fn(|nth| u32::from_ne_bytes(all.as_chunks().0[nth]))
        };
        Some(buffers.into_iter().map(words).collect())
    }

    /// A classic command, with room for a reply of `room` bytes. It gives the core's reply and the
    /// driver's.
    pub fn command(&self, code: u32, [core, driver]: [Vec<u8>; 2], room: usize) -> Option<Reply> {
        let list = [
            (UVERBS_ATTR_CORE_OUT, Attribute::Out(room)),
            (UVERBS_ATTR_UHW_OUT, Attribute::Out(room)),
            (UVERBS_ATTR_WRITE_CMD, Attribute::Word(code.into())),
            (UVERBS_ATTR_CORE_IN, Attribute::In(core)),
            (UVERBS_ATTR_UHW_IN, Attribute::In(driver)),
        ];
        let replies = self.call([UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE], &list)?;
        Some([replies[0], replies[1]])
    }
}

pub type Reply = [[u32; 8]; 2];
