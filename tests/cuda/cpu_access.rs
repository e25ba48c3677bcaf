//! The CPU's copies, and small messages, by each route into GPU memory.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringbell::cuda::cudarc::driver::{CudaContext, result, sys};
use ringbell::cuda::{CpuRoute, Gpu, Region};
use ringbell::{Access, CompletionError, Inline, Outcome, Slice, verbs};
use ringbell_sim::Profile;

use crate::rig::{Loop, Rig, alone, count, on_stand_in, pattern};

const MIB: usize = 1 << 20;

/// A machine for each route: dma-buf, GDRCopy and the driver.
const ROUTES: [&str; 3] = ["mmap=1", "gdrdrv=1", ""];

on_both!(
    on ROUTES:
    a_region_takes_the_route_that_its_gpu_names,
    copies_reach_their_bytes_and_no_others,
    messages_of_each_length_reach_memory_that_came_after_the_qp,
    a_read_and_an_atomic_reach_memory_that_came_after_the_qp,
    a_message_for_a_dropped_region_or_qp_is_handed_over,
    a_message_reaches_memory_that_another_device_has_shared,
    messages_arrive_while_other_threads_register_and_drop,
);

/// The bytes as the driver sees them, with no help from ringbell.
fn seen(pointer: u64, len: usize) -> Vec<u8> {
    let (_context, mut bytes) = (CudaContext::new(0).unwrap(), vec![0; len]);
    // SAFETY: the driver checks its side, and a context is current.
    unsafe { result::memcpy_dtoh_sync(&mut bytes, pointer) }.unwrap();
    bytes
}

/// Sends a message that the NIC puts in its CQE, and waits for that without polling.
fn send(rig: &Rig, link: &mut Loop, buffers: &[Slice<'_>], message: &[u8]) {
    link.receives.batch().push(buffers, 1).unwrap();
    link.qp.batch().send(Inline(message)).push().unwrap();
    rig.run();
}

fn outcome(rig: &Rig, link: &mut Loop) -> Outcome {
    let [outcome] = rig.wait(&mut link.cq);
    outcome
}

fn a_region_takes_the_route_that_its_gpu_names(rig: &Rig) {
    let named = Gpu::open(0).unwrap().cpu_route();
    eprintln!("the CPU's copies: {named:?}");
    for len in [1, 2 * MIB] {
        let taken = rig.allocate(len).unwrap().cpu_route();
        assert_eq!(taken.to_string(), named.to_string(), "{taken:?}");
    }
}

fn copies_reach_their_bytes_and_no_others(rig: &Rig) {
    // Memory is mapped in aligned pieces of 32 MiB.
    let (large, small) = (rig.allocate(33 * MIB).unwrap(), rig.allocate(9000).unwrap());
    let seam = (large.pointer() as usize + 1).next_multiple_of(32 * MIB) - large.pointer() as usize;
    let check = |region: &Region, at: usize, len: usize| {
        let around = at.saturating_sub(32)..region.len().min(at + len + 32);
        let look = || seen(region.pointer() + around.start as u64, around.len());
        let (bytes, mut expected) = (pattern(at + len, len), look());
        expected[at - around.start..][..len].copy_from_slice(&bytes);
        region.write(at, &bytes).unwrap();
        assert!(look() == expected, "{len} bytes written at {at}");
        let mut back = vec![0; len];
        region.read(at, &mut back).unwrap();
        assert!(back == bytes, "{len} bytes read at {at}");
    };
    for len in (1..=40).chain([255, 256, 257, 4097]) {
        (0..17).for_each(|at| check(&small, at, len));
        check(&small, small.len() - len, len);
        for at in [0, seam - len, seam - len / 2, seam, large.len() - len] {
            check(&large, at, len);
        }
    }
    for len in [64 << 10, (64 << 10) + 1] {
        check(&large, 3, len);
    }
}

fn messages_of_each_length_reach_memory_that_came_after_the_qp(rig: &Rig) {
    let mut link = rig.looped(None);
    let (region, host) = (
        rig.allocate(200).unwrap(),
        rig.device.allocate(3, Access::LOCAL_WRITE).unwrap(),
    );
    let mut expected = vec![0; 200];
    for len in 1..=40 {
        let message = pattern(len, len);
        send(rig, &mut link, &[region.slice(len..100).unwrap()], &message);
        assert_eq!(outcome(rig, &mut link).unwrap().bytes() as usize, len);
        expected[len..2 * len].copy_from_slice(&message);

        let split = [host.slice(..).unwrap(), region.slice(101..).unwrap()];
        send(rig, &mut link, &split, &message);
        outcome(rig, &mut link).unwrap();
        let (head, tail) = message.split_at(len.min(3));
        expected[101..][..tail.len()].copy_from_slice(tail);
        let mut on_host = vec![0; head.len()];
        host.read(0, &mut on_host).unwrap();

        region.flush().unwrap();
        assert_eq!((&seen(region.pointer(), 200), &*on_host), (&expected, head));
    }
}

fn a_read_and_an_atomic_reach_memory_that_came_after_the_qp(rig: &Rig) {
    let mut link = rig.looped(None);
    let region = rig.allocate(24).unwrap();
    region.write(0, &40u64.to_ne_bytes()).unwrap();
    let (counter, mut batch) = (region.remote().at(0).unwrap(), link.qp.batch());
    let add = batch.fetch_add(region.slice(8..16).unwrap(), counter, 2);
    add.signal(1).push().unwrap();
    let read = batch.read(region.slice(16..).unwrap(), counter);
    read.signal(2).push().unwrap();
    batch.ring();
    let ids = rig.wait(&mut link.cq).map(|done| done.unwrap().id());
    region.flush().unwrap();
    let expected = [42u64, 40, 42].map(u64::to_ne_bytes).concat();
    assert_eq!((ids, seen(region.pointer(), 24)), ([1, 2], expected));
}

fn a_message_for_a_dropped_region_or_qp_is_handed_over(rig: &Rig) {
    let assert_handed_over = |outcome| match outcome {
        Err(CompletionError::Undelivered(it)) => assert_eq!(it.payload(), b"late"),
        other => panic!("{other:?}"),
    };
    // A real NIC has no `run` that tells when it has finished.
    let settle = || std::thread::sleep(std::time::Duration::from_millis(20));
    let (mut link, old) = (rig.looped(None), rig.allocate(4).unwrap());
    send(rig, &mut link, &[old.slice(..).unwrap()], b"late");
    settle();
    drop(old);
    let new = rig.allocate(4).unwrap();
    assert_handed_over(outcome(rig, &mut link));

    send(rig, &mut link, &[new.slice(..).unwrap()], b"late");
    settle();
    drop(link.qp);
    assert_handed_over(rig.wait::<1>(&mut link.cq)[0]);
    assert_eq!(seen(new.pointer(), 4), [0; 4]);
}

fn a_message_reaches_memory_that_another_device_has_shared(rig: &Rig) {
    let options = verbs::DeviceOptions {
        name: Some(rig.device.name().into()),
        ..Default::default()
    };
    let (mut link, other) = (
        rig.looped(None),
        verbs::Device::open_with(&options).unwrap(),
    );
    let first = other.allocate_gpu(&Gpu::open(0).unwrap(), 8, rig.access());
    let first = first.unwrap();
    let shared = first.share_with(&rig.device, rig.access()).unwrap();
    first.write(0, b"one").unwrap();
    drop(first);
    send(rig, &mut link, &[shared.slice(3..).unwrap()], b", two");
    outcome(rig, &mut link).unwrap();
    assert_eq!(seen(shared.pointer(), 8), b"one, two");
}

fn messages_arrive_while_other_threads_register_and_drop(rig: &Rig) {
    let links = [rig.looped(None), rig.looped(None)];
    let (region, done) = (rig.allocate(16).unwrap(), AtomicBool::new(false));
    let receive = |mut link: Loop, at: usize| {
        for round in 0..200u64 {
            let message = (round << 8 | at as u64).to_ne_bytes();
            send(
                rig,
                &mut link,
                &[region.slice(at..at + 8).unwrap()],
                &message,
            );
            outcome(rig, &mut link).unwrap();
            assert_eq!(seen(region.pointer() + at as u64, 8), message);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                rig.allocate(8).unwrap().write(0, b"other").unwrap();
            }
        });
        let [first, second] = links;
        let threads = [(first, 0), (second, 8)].map(|(link, at)| {
            let receive = &receive;
            scope.spawn(move || receive(link, at))
        });
        let results = threads.map(|thread| thread.join());
        done.store(true, Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
}

/// Checks a machine's route, and that only its driver's route costs the driver's copies.
fn assert_route(rig: &Rig, route: &str, reasons: &[&str]) {
    let mut link = rig.looped(None);
    let region = rig.allocate(MIB).unwrap();
    let taken = region.cpu_route();
    assert_eq!(taken.to_string(), route, "{taken:?}");
    let why = format!("{taken:?}");
    assert!(reasons.iter().all(|words| why.contains(words)), "{why}");

    let waits = count("default_stream_waits");
    send(rig, &mut link, &[region.slice(..).unwrap()], b"polled");
    outcome(rig, &mut link).unwrap();
    assert_eq!(count("default_stream_waits"), waits);
    region.write(6, b" and written").unwrap();
    let mut bytes = [0; 18];
    region.read(0, &mut bytes).unwrap();
    assert_eq!(count("default_stream_waits"), waits + 2);
    assert_eq!(&bytes, b"polled and written");
    assert_eq!(seen(region.pointer(), 18), bytes);

    let small = if route == "driver" { 3 } else { 0 };
    assert_eq!(count("copies"), small);
    region.write(0, &vec![1; MIB]).unwrap();
    region.read(0, &mut [0; 4096]).unwrap();
    assert_eq!(count("copies"), small + 2);
}

#[test]
fn each_route_gives_way_to_the_next_and_says_why() {
    let machines: [(_, _, &[_]); 9] = [
        ("mmap=1 gdrdrv=1", "dma-buf", &[]),
        ("gdrdrv=1", "gdrcopy", &[]),
        ("gdrdrv=1 dma_buf=0", "gdrcopy", &[]),
        ("mmap=2 gdrdrv=1", "gdrcopy", &[]),
        ("", "driver", &["CUDA 13.3", "load the gdrdrv module"]),
        ("mmap=2", "driver", &["read-only"]),
        ("mmap=3", "driver", &["only a part"]),
        ("gdrdrv=1 gdr_map=12", "driver", &["gdr_map failed"]),
        (
            "mmap=1 cuMemGetHandleForAddressRange=1 gdrdrv=1 gdr_pin_buffer=12",
            "driver",
            &["ForAddressRange failed", "gdr_pin_buffer failed"],
        ),
    ];
    alone(crate::rig::stand_in(), || {
        for (settings, route, reasons) in machines {
            Rig::with_stand_in(settings, |rig| assert_route(rig, route, reasons));
        }
    });
}

#[test]
fn gdrcopy_need_not_be_installed() {
    let driver = crate::stand_in_cuda::driver_without(&["gdr_open"]);
    alone(Some(driver), || {
        Rig::with_stand_in("gdrdrv=1", |rig| {
            assert_route(rig, "driver", &["libgdrapi.so.2 cannot be loaded"]);
        });
    });
}

#[test]
fn the_environment_chooses_the_first_route_to_try() {
    alone(crate::rig::stand_in(), || {
        for (value, route, reason) in [
            ("", "dma-buf", ""),
            ("dma-buf", "dma-buf", ""),
            ("gdrcopy", "gdrcopy", ""),
            ("driver", "driver", "RINGBELL_CPU_ROUTE rules it out"),
            ("gdr", "driver", "must be dma-buf, gdrcopy or driver"),
        ] {
            // SAFETY: this process runs one test, and no thread of it reads the environment now.
            unsafe { std::env::set_var("RINGBELL_CPU_ROUTE", value) };
            Rig::with_stand_in("mmap=1 gdrdrv=1", |rig| {
                assert_route(rig, route, &[reason]);
                a_region_takes_the_route_that_its_gpu_names(rig);
            });
        }
    });
}

#[test]
fn the_nic_delivers_where_the_driver_cannot() {
    on_stand_in(&["cuMemcpyAsync=1", "cuStreamCreate=1"], |rig| {
        let (mut link, _nic) = (rig.looped(None), rig.sim().spawn());
        let region = rig.allocate(8).unwrap();
        send(rig, &mut link, &[region.slice(1..).unwrap()], b"by NIC");
        outcome(rig, &mut link).unwrap();
        assert_eq!(seen(region.pointer(), 8), b"\0by NIC\0");
    });
}

/// Copies to and from a region of 10,000 bytes, which `look` sees too.
fn assert_reached(
    rig: &Rig,
    link: &mut Loop,
    region: &verbs::DeviceRegion,
    look: impl Fn() -> Vec<u8>,
) {
    let mut expected = pattern(1, 10_000);
    region.write(0, &expected).unwrap();
    send(rig, link, &[region.slice(9995..).unwrap()], b"small");
    outcome(rig, link).unwrap();
    expected[9995..].copy_from_slice(b"small");
    let mut back = vec![0; 9999];
    region.read(1, &mut back).unwrap();
    assert!(look() == expected && back == expected[1..]);
    for (at, len) in [(9999, 2), (10_001, 0), (usize::MAX, 1)] {
        let past_the_end = [
            region.write(at, &back[..len]),
            region.read(at, &mut back[..len]),
        ];
        for result in past_the_end {
            assert_refused!(result, verbs::Error::OutOfRange { .. }, "end");
        }
    }
}

#[test]
fn a_dma_buf_is_mapped_whatever_its_address() {
    on_stand_in(&["mmap=1"], |rig| {
        let (mut link, memory) = (rig.looped(None), rig.allocate(MIB).unwrap());
        let (_context, mut fd) = (CudaContext::new(0).unwrap(), -1);
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: a context is current, and the descriptor that it gives is ours.
        let fd = unsafe {
            let to = (&raw mut fd).cast();
            let exported = sys::cuMemGetHandleForAddressRange(to, memory.pointer(), MIB, kind, 0);
            exported.result().unwrap();
            OwnedFd::from_raw_fd(fd)
        };
        let (at, access) = (0x1_0007, Access::LOCAL_WRITE);
        let region = (rig.device).register_dma_buf(fd.as_fd(), at, 10_000, 7, access);
        let region = region.unwrap();
        drop(fd);
        assert_eq!(region.cpu_route(), CpuRoute::DmaBuf);
        let look = || seen(memory.pointer() + at, 10_000);
        assert_reached(rig, &mut link, &region, look);
        assert_eq!(count("copies"), 0);
    });
}

#[test]
fn the_nic_copies_for_device_memory_that_is_neither_mappable_nor_cudas() {
    alone(None, || {
        let rig = Rig::on_sim(Profile::default());
        let (mut link, _nic) = (rig.looped(None), rig.sim().spawn());
        let memory = rig.sim().device_memory(MIB).unwrap();
        let fd = rig.sim().export_dma_buf(memory.address(), MIB).unwrap();
        let (device, access) = (&rig.device, Access::LOCAL_WRITE);
        let exported = device.register_dma_buf(fd.as_fd(), 7, 10_000, 7, access);
        // SAFETY: the memory outlives the region.
        let by_address = unsafe {
            device.register_peer_memory(memory.address() as u64 + 20_000, 10_000, access)
        };
        for (region, at) in [(exported.unwrap(), 7), (by_address.unwrap(), 20_000)] {
            assert!(matches!(region.cpu_route(), CpuRoute::Nic { .. }));
            assert_reached(&rig, &mut link, &region, || memory.read(at, 10_000));
        }
    });
}

/// Waits up to 20 s for the first byte to be set, and then copies it to the second.
const ECHO: &std::ffi::CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry echo(.param .u64 bytes) {
    .reg .b16 value;
    .reg .b64 at, now, end;
    .reg .pred waits;
    ld.param.u64 at, [bytes];
    mov.u64 end, %globaltimer;
    add.u64 end, end, 20000000000;
again:
    ld.volatile.u8 value, [at];
    mov.u64 now, %globaltimer;
    setp.eq.u16 waits, value, 0;
    setp.lt.and.u64 waits, now, end, waits;
    @waits bra again;
    st.u8 [at+1], value;
    ret;
}";

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn real_gpu_kernel_on_the_default_stream_sees_a_small_message() {
    alone(None, || {
        let rig = Rig::for_real_gpu();
        let (mut link, region) = (rig.looped(None), rig.allocate(2).unwrap());
        let context = CudaContext::new(0).unwrap();
        let (mut module, mut kernel, mut pointer) = (null_mut(), null_mut(), region.pointer());
        let mut arguments = [(&raw mut pointer).cast()];
        // SAFETY: a context is current, and the kernel touches only the region's two bytes.
        let steps = unsafe {
            let (arguments, stream, extra) = (arguments.as_mut_ptr(), null_mut(), null_mut());
            [
                sys::cuModuleLoadData(&mut module, ECHO.as_ptr().cast()),
                sys::cuModuleGetFunction(&mut kernel, module, c"echo".as_ptr()),
                sys::cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, extra),
            ]
        };
        assert_eq!(steps, [sys::CUresult::CUDA_SUCCESS; 3]);
        send(&rig, &mut link, &[region.slice(..1).unwrap()], &[42]);
        outcome(&rig, &mut link).unwrap();
        context.synchronize().unwrap();
        assert_eq!(seen(region.pointer(), 2), [42, 42]);
    });
}
