//! A dma-buf of any exporter, with no CUDA.

use std::os::fd::AsFd;

use ringbell::verbs::Error;
use ringbell::{Access, PostError, WindowType};
use ringbell_sim::{Platform, Profile};

use crate::rig::{Rig, alone, open_dma_bufs};

const SIZE: usize = 128 << 10;

#[test]
fn a_part_of_a_dma_buf_outlives_its_descriptor() {
    alone(None, || {
        let rig = Rig::on_sim(Profile::ROCE);
        let memory = rig.sim().device_memory(SIZE).unwrap();
        let fd = rig.sim().export_dma_buf(memory.address(), SIZE).unwrap();
        let (offset, address) = (0x1_0007, 0x7000_0007);
        let region = (rig.device).register_dma_buf(fd.as_fd(), offset, 9, address, Access::all());
        let region = region.unwrap();
        assert_eq!(open_dma_bufs(), 1);
        drop(fd);
        assert_eq!(open_dma_bufs(), 0);
        rig.deliver(&region, 2, b"dma-buf");
        assert_eq!(memory.read(offset as usize, 10), b"\0\0dma-buf\0");
    });
}

#[test]
fn a_dma_buf_takes_the_options_of_host_memory_and_no_window() {
    alone(None, || {
        let rig = Rig::on_sim(Profile::ROCE);
        let memory = rig.sim().device_memory(SIZE).unwrap();
        let fd = rig.sim().export_dma_buf(memory.address(), SIZE).unwrap();
        let register = |options| {
            let access = Access::all() | options;
            (rig.device
                .register_dma_buf(fd.as_fd(), 0, SIZE, 0x7000_0000, access))
            .unwrap()
        };
        let old = register(Access::empty()).remote();
        let new = register(Access::RELAXED_ORDERING);
        assert!(old.key == new.remote().key && new.remote().address >= old.address + old.len);
        let flags = rig.sim().access_flags(old.key.0).unwrap();
        assert_eq!(flags, 0xf | Access::RELAXED_ORDERING.bits());
        assert_eq!(
            register(Access::VIRTUAL_ADDRESS).remote().address,
            0x7000_0000
        );

        let mut window = rig.device.window(WindowType::One).unwrap();
        let binding = window.binding(&new, .., Access::REMOTE_READ);
        assert_eq!(binding.unwrap_err(), PostError::NotBindable);
    });
}

#[test]
fn an_offset_above_four_gibibytes_keeps_its_high_bits() {
    alone(None, || {
        let (rig, size) = (Rig::on_sim(Profile::ROCE), (4 << 30) + SIZE);
        let memory = rig.sim().device_memory(size).unwrap();
        let fd = rig.sim().export_dma_buf(memory.address(), size).unwrap();
        let (offset, address) = ((4 << 30) + 0x1100, 0x7000_0100);
        let region = (rig.device).register_dma_buf(fd.as_fd(), offset, 9, address, Access::all());
        rig.deliver(&region.unwrap(), 2, b"dma-buf");
        assert_eq!(memory.read(offset as usize, 10), b"\0\0dma-buf\0");
        assert_eq!(memory.read(0x1100, 10), [0; 10]);
    });
}

#[test]
fn what_cannot_be_registered_is_named() {
    alone(None, || {
        let rig = Rig::on_sim(Profile::default());
        let memory = rig.sim().device_memory(SIZE).unwrap();
        let fd = rig.sim().export_dma_buf(memory.address(), SIZE).unwrap();
        let register = |fd, offset, len, address| {
            (rig.device).register_dma_buf(fd, offset, len, address, Access::all())
        };
        let fd = fd.as_fd();
        assert_refused!(register(fd, 8, 1, 0), Error::Mismatch(_), "host page");
        assert_refused!(register(fd, 8, SIZE, 8), Error::OutOfRange { .. }, "end");
        assert_refused!(register(fd, 8, 0, 8), Error::OutOfRange { .. }, "length");
        let at_the_top = register(fd, 0xffff, 2, u64::MAX);
        assert_refused!(at_the_top, Error::OutOfRange { .. }, "address");
        let file = std::fs::File::open("/dev/null").unwrap();
        let other = register(file.as_fd(), 0, 1, 0);
        assert_refused!(other, Error::Call { .. }, "ibv_reg_dmabuf_mr");

        assert!(rig.device.supports_dma_buf());
        rig.sim().set_platform(Platform {
            dma_buf: false,
            ..Default::default()
        });
        assert!(!rig.device.supports_dma_buf());
        assert_refused!(register(fd, 0, 1, 0), Error::NoDmaBuf, "Linux 5.12");
    });
}
