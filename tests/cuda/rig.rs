//! A NIC and a CUDA driver. A process loads only one driver, so each test gets its own process.

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use ringbell::cuda::cudarc::driver::sys::culib;
use ringbell::cuda::{Gpu, Region};
use ringbell::verbs::{CompletionQueue, Device, DeviceOptions, QueuePair, ReceiveQueue};
use ringbell::{Access, Outcome, RC};
use ringbell_sim::verbs::GpuCalls;
use ringbell_sim::{Profile, Sim};

/// Runs the calling test again, with libcuda from `driver` or else the machine's. In that second
/// process it returns `None`.
pub fn rerun(driver: Option<PathBuf>) -> Option<Output> {
    const MARK: &str = "RINGBELL_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return None;
    }
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.args(["--include-ignored", "--nocapture", "--exact"]);
    test.arg(std::thread::current().name().unwrap());
    if let Some(directory) = driver {
        // Only a library that is preloaded sees `mmap`.
        if directory.join("libgdrapi.so.2").exists() {
            test.env("LD_PRELOAD", directory.join("libcuda.so"));
        }
        test.env("LD_LIBRARY_PATH", directory);
        test.env_remove("RINGBELL_CPU_ROUTE");
    }
    Some(test.env(MARK, "1").output().unwrap())
}

/// Runs `test` in a process of its own, as [`rerun`] does.
pub fn alone(driver: Option<PathBuf>, test: impl FnOnce()) {
    let Some(output) = rerun(driver) else {
        return test();
    };
    let [report, notes] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    eprint!("{notes}");
    assert!(report.contains("ok. 1 passed"), "{}{report}", output.status);
}

pub fn stand_in() -> Option<PathBuf> {
    Some(crate::stand_in_cuda::driver_without(&[]))
}

/// Runs `test` once on each of the stand-in's `settings`, and checks that it leaks nothing.
pub fn on_stand_in(settings: &[&str], test: impl Fn(&Rig)) {
    alone(stand_in(), || {
        (settings.iter()).for_each(|words| Rig::with_stand_in(words, &test));
    });
}

/// Makes two tests of each function: one on the stand-in, and an ignored one on a real GPU.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        const ONE_MACHINE: [&str; 1] = [""];
        on_both!(on ONE_MACHINE: $($test),*);
    };
    (on $machines:ident: $($test:ident),* $(,)?) => {
        mod stand_in {$(
            #[test]
            fn $test() {
                crate::rig::on_stand_in(&super::$machines, super::$test);
            }
        )*}
        mod real_gpu {$(
            #[test]
            #[ignore = "needs a GPU: make test-gpu"]
            fn $test() {
                crate::rig::alone(None, || super::$test(&crate::rig::Rig::for_real_gpu()));
            }
        )*}
    };
}

/// Asserts that a result is an error of the given shape, whose text has the given words.
macro_rules! assert_refused {
    ($result:expr, $shape:pat, $words:expr) => {{
        let error = $result.map(drop).unwrap_err();
        assert!(matches!(error, $shape), "{error:?}");
        assert!(error.to_string().contains($words), "{error}");
    }};
}

/// Fields drop in order.
pub struct Rig {
    pub device: Device,
    nic: Option<ringbell_sim::verbs::Device>,
    is_real_gpu_on_sim: bool,
}

/// A QP that is connected to itself.
pub struct Loop {
    pub qp: QueuePair<RC>,
    pub receives: ReceiveQueue,
    pub cq: CompletionQueue,
}

fn open(name: &str) -> Device {
    let options = DeviceOptions {
        name: Some(name.into()),
        ..Default::default()
    };
    Device::open_with(&options).unwrap_or_else(|error| panic!("{error}"))
}

/// Starts the stand-in afresh, with the memory of `calls`.
pub fn reset_stand_in(settings: &str, calls: &'static GpuCalls) {
    type Reset = unsafe extern "C" fn(*const c_char, *const GpuCalls);
    let settings = CString::new(settings).unwrap();
    // SAFETY: that is the function's type.
    unsafe { culib().get::<Reset>("stand_in_reset").unwrap()(settings.as_ptr(), calls) };
}

/// One of the stand-in's counters.
pub fn count(what: &str) -> i32 {
    let name = format!("stand_in_{what}");
    // SAFETY: every counter has this type.
    unsafe { culib().get::<extern "C" fn() -> i32>(&name).unwrap()() }
}

impl Rig {
    pub fn on_sim(profile: Profile) -> Self {
        let nic = ringbell_sim::verbs::Device::attach(profile).unwrap();
        let device = open(nic.name());
        let nic = Some(nic);
        Self {
            device,
            nic,
            is_real_gpu_on_sim: false,
        }
    }

    /// The NIC that `RINGBELL_TEST_DEVICE` names, or else the sim.
    pub fn for_real_gpu() -> Self {
        match std::env::var("RINGBELL_TEST_DEVICE") {
            Ok(name) if !name.is_empty() => Self {
                device: open(&name),
                nic: None,
                is_real_gpu_on_sim: false,
            },
            _ => Self {
                is_real_gpu_on_sim: true,
                ..Self::on_sim(Profile::default())
            },
        }
    }

    /// Runs `test` on a new sim and a stand-in with these settings, and checks for leaks.
    pub fn with_stand_in(settings: &str, test: impl FnOnce(&Rig)) {
        eprintln!("stand-in settings: {settings:?}");
        let rig = Self::on_sim(Profile::default());
        reset_stand_in(settings, Box::leak(GpuCalls::new(rig.sim())));
        test(&rig);
        assert_eq!((count("leaks"), open_dma_bufs()), (0, 0));
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!mappings.contains("stand-in-gpu-memory"), "{mappings}");
    }

    pub fn sim(&self) -> &Sim {
        self.nic.as_ref().unwrap().sim()
    }

    pub fn limit_memlock(&self, bytes: u64) {
        self.nic.as_ref().unwrap().set_memlock_limit(bytes);
    }

    pub fn allocate(&self, len: usize) -> Result<Region, ringbell::cuda::Error> {
        (self.device).allocate_gpu(&Gpu::open(0)?, len, self.access())
    }

    /// Every right that a dma-buf takes. The sim can find a real GPU's only by its pointer.
    pub fn access(&self) -> Access {
        let mut access = Access::all() - Access::WINDOWS;
        access.set(Access::VIRTUAL_ADDRESS, self.is_real_gpu_on_sim);
        access
    }

    pub fn looped(&self, scatter_to_cqe: Option<bool>) -> Loop {
        let mut cq = self.device.completion_queue(256).unwrap();
        let mut builder = self.device.queue_pair::<RC>().receive_slices(2);
        if let Some(on) = scatter_to_cqe {
            builder = builder.scatter_to_cqe(on);
        }
        let (mut qp, receives) = builder.create(&mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        Loop { qp, receives, cq }
    }

    /// Lets the NIC do all that it can.
    pub fn run(&self) {
        if let Some(nic) = &self.nic {
            nic.sim().run();
            assert_eq!(nic.sim().violations(), []);
        }
    }

    /// Runs `step` until it says that it is done.
    pub fn until(&self, mut step: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !step() {
            assert!(Instant::now() < deadline, "the NIC did not finish");
            self.run();
        }
    }

    /// The next `N` outcomes.
    pub fn wait<const N: usize>(&self, cq: &mut CompletionQueue) -> [Outcome; N] {
        let mut outcomes = Vec::new();
        self.until(|| {
            cq.poll(N - outcomes.len(), |outcome| outcomes.push(outcome));
            outcomes.len() == N
        });
        outcomes.try_into().unwrap()
    }

    /// Has the NIC write `bytes` at `offset`, with no flush.
    pub fn deliver<M>(&self, region: &ringbell::Region<'_, M>, offset: usize, bytes: &[u8]) {
        let source = self.device.allocate(bytes.len(), Access::empty()).unwrap();
        source.write(0, bytes).unwrap();
        let Loop { mut qp, mut cq, .. } = self.looped(None);
        let target = region.remote().at(offset as u64).unwrap();
        let mut batch = qp.batch();
        let write = batch.write(source.slice(..).unwrap(), target);
        write.signal(1).push().unwrap();
        batch.ring();
        let [done] = self.wait(&mut cq);
        done.unwrap();
    }

    /// Checks that the NIC's writes and the driver's reads meet in the same bytes.
    pub fn assert_reaches<O>(&self, region: &Region<O>) {
        let bytes = pattern(region.len(), region.len());
        self.deliver(region, 0, &bytes);
        region.flush().unwrap();
        assert!(contents(region) == bytes, "{region:?} has other bytes");
    }
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

pub fn contents<O>(region: &Region<O>) -> Vec<u8> {
    let mut bytes = vec![0xee; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// The process's descriptors of dma-bufs, the sim's or the kernel's.
pub fn open_dma_bufs() -> usize {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
    let files = descriptors.filter_map(|entry| entry.ok()?.path().read_link().ok());
    files
        .filter(|file| file.to_string_lossy().replace('-', "").contains("dmabuf"))
        .count()
}
