//! The C files beside this one, as Rust calls.

use libloading::Library;
use ringbell_sim::verbs::Device;
use ringbell_sim::{Config, Memory, Sim};
use std::ffi::{CString, c_void};
use std::process::Command;
use std::sync::LazyLock;

pub const SUCCESS: i32 = 0;
pub const WR_FLUSH_ERR: i32 = 5;
pub const REM_INV_REQ_ERR: i32 = 9;
pub const REM_ACCESS_ERR: i32 = 10;
pub const RETRY_EXC_ERR: i32 = 12;
pub const RNR_RETRY_EXC_ERR: i32 = 13;

pub const WRITE: u32 = 0;
pub const SEND: u32 = 2;
pub const READ: u32 = 4;

/// Local write, remote write and remote read.
pub const RIGHTS: u32 = 7;

static USER: LazyLock<Library> = LazyLock::new(|| {
    let library = format!(
        "{}/user-{}.so",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let built = Command::new("cc")
        .args([
            "-shared",
            "-fPIC",
            "-Wall",
            "-o",
            &library,
            "user.c",
            "ends.c",
            "objects.c",
            "-libverbs",
            "-lmlx5",
        ])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stock_library"))
        .status();
    assert!(
        built.expect("cannot run cc").success(),
        "install libibverbs-dev and ibverbs-providers"
    );
    // SAFETY: the library's initialisers are those of rdma-core.
    let loaded = unsafe { Library::new(&library) }.unwrap();
    std::fs::remove_file(library).unwrap();
    loaded
});

macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let name = stringify!($name).as_bytes();
        // SAFETY: the types are those in the C files, and the arguments are live.
        unsafe { USER.get::<unsafe extern "C" fn($($type),*) -> $result>(name).unwrap()($($argument),*) }
    }};
}

pub struct User(*mut c_void);

impl User {
    pub fn open(name: &str) -> Option<Self> {
        let name = CString::new(name).unwrap();
        let user = call!(user_open(name.as_ptr().cast() => *const u8) -> *mut c_void);
        (!user.is_null()).then(|| Self(user))
    }

    pub fn is_mlx5(&self) -> bool {
        call!(user_is_mlx5(self.0 => *mut c_void) -> i32) != 0
    }

    pub fn register(&self, memory: &Memory) -> Result<u32, i32> {
        let key = call!(user_register(self.0 => *mut c_void, memory.address() => usize, memory.size() => usize) -> i64);
        u32::try_from(key).map_err(|_| -key as i32)
    }

    pub fn connect(&self) -> u32 {
        call!(user_connect(self.0 => *mut c_void) -> u32)
    }

    pub fn write(&self, from: &Memory, to: &Memory, length: u32) {
        let (lkey, rkey) = (self.register(from).unwrap(), self.register(to).unwrap());
        call!(user_write(self.0 => *mut c_void, from.address() => usize, lkey => u32, to.address() => usize, rkey => u32, length => u32) -> ());
    }

    pub fn poll(&self) -> i32 {
        call!(user_poll(self.0 => *mut c_void) -> i32)
    }
}

impl Drop for User {
    fn drop(&mut self) {
        call!(user_close(self.0 => *mut c_void) -> ());
    }
}

/// Calls a function that gives a number, or minus an `errno`.
macro_rules! try_call {
    ($($call:tt)*) => {{
        let result = call!($($call)* -> i64);
        usize::try_from(result).map_err(|_| -result as i32)
    }};
}

/// The devices of a profile, each of them open.
pub struct Machine {
    pub users: Vec<User>,
    pub sim: Sim,
    pub device: Device,
}

impl Machine {
    pub fn new(config: impl Into<Config>) -> Self {
        let device = Device::attach(config).unwrap();
        let users = device.names().iter().map(|name| User::open(name).unwrap());
        Self {
            users: users.collect(),
            sim: device.sim().clone(),
            device,
        }
    }

    /// A sender on the first device, connected to a receiver on the last.
    pub fn pair(&self, kinds: [Kind; 2], paths: [Path; 2]) -> Pair<'_> {
        let users = [&self.users[0], self.users.last().unwrap()];
        let ends = [0, 1].map(|side| users[side].end(kinds[side]).unwrap());
        for side in [0, 1] {
            let far_gid = paths[1 - side].gid_index;
            ends[side]
                .connect(&ends[1 - side], paths[side], far_gid)
                .unwrap();
        }
        let memory = self.sim.host_memory(1 << 14).unwrap();
        let regions = users.map(|user| user.region(&memory, 0x7000_0000, RIGHTS).unwrap());
        Pair {
            sim: &self.sim,
            ends,
            regions,
            _memory: memory,
        }
    }
}

pub struct Pair<'a> {
    sim: &'a Sim,
    pub ends: [End; 2],
    pub regions: [Region; 2],
    _memory: Memory,
}

impl Pair<'_> {
    pub fn post(&self, opcode: u32, length: u32) {
        let [local, remote] =
            [0, 1].map(|side| self.regions[side].part(8192 * side as u64, length));
        self.ends[0].post(opcode, local, remote);
    }

    pub fn receive(&self) {
        self.ends[1].receive(self.regions[1].part(8192, 8192));
    }

    /// The statuses of a SEND and of its receive. It must be too long to arrive in a CQE, since
    /// libmlx5 would take the iova for a pointer.
    pub fn send(&self, length: u32) -> [Option<i32>; 2] {
        self.receive();
        self.post(SEND, length);
        self.sim.run();
        [0, 1].map(|side| self.ends[side].poll())
    }
}

/// An `ibv_sge`, which serves for remote memory too.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Part {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

pub struct Region {
    mr: usize,
    iova: u64,
    pub key: u32,
}

impl Region {
    pub fn part(&self, offset: u64, length: u32) -> Part {
        Part {
            address: self.iova + offset,
            length,
            key: self.key,
        }
    }

    pub fn deregister(&self) -> Result<(), i32> {
        try_call!(mr_deregister(self.mr => usize)).map(drop)
    }
}

pub struct Window(usize);

impl Window {
    pub fn dealloc(self) {
        try_call!(mw_dealloc(self.0 => usize)).unwrap();
    }
}

impl User {
    pub fn region(&self, memory: &Memory, iova: u64, flags: u32) -> Result<Region, i32> {
        self.region_on(-1, memory.address(), memory.size(), iova, flags)
    }

    pub fn region_on(
        &self,
        dma_buf: i32,
        start: usize,
        size: usize,
        iova: u64,
        flags: u32,
    ) -> Result<Region, i32> {
        let mr = try_call!(mr_register(self.0 => *mut c_void, dma_buf => i32, start => usize, size => usize, iova => u64, flags => u32))?;
        let key = try_call!(mr_key(mr => usize))? as u32;
        Ok(Region { mr, iova, key })
    }

    pub fn null_region(&self) -> Region {
        let mr = try_call!(mr_alloc_null(self.0 => *mut c_void)).unwrap();
        let key = try_call!(mr_key(mr => usize)).unwrap() as u32;
        Region { mr, iova: 0, key }
    }

    pub fn window(&self) -> Window {
        Window(try_call!(mw_alloc(self.0 => *mut c_void)).unwrap())
    }

    pub fn dealloc_pd(&self) -> Result<(), i32> {
        try_call!(pd_dealloc(self.0 => *mut c_void)).map(drop)
    }

    pub fn alloc_register(&self, blueflame: bool) -> Result<(), i32> {
        try_call!(uar_alloc(self.0 => *mut c_void, blueflame => bool)).map(drop)
    }

    pub fn has_blueflame(&self) -> bool {
        try_call!(device_has_blueflame(self.0 => *mut c_void)) == Ok(1)
    }

    /// The port's MTU, and the READ depths of RC and of DC.
    pub fn limits(&self) -> Result<[u32; 3], i32> {
        let mut limits = [0; 3];
        try_call!(device_limits(self.0 => *mut c_void, limits.as_mut_ptr() => *mut u32))?;
        Ok(limits)
    }

    pub fn pkeys(&self) -> Vec<usize> {
        let pkey = |index| try_call!(port_pkey(self.0 => *mut c_void, index => i32)).ok();
        (0..).map_while(pkey).collect()
    }

    /// The RoCE version in each slot, or 0.
    pub fn gid_versions(&self) -> [usize; 8] {
        std::array::from_fn(|index| {
            try_call!(port_gid_version(self.0 => *mut c_void, index as i32 => i32)).unwrap_or(0)
        })
    }

    /// The unread asynchronous events.
    pub fn events(&self) -> Vec<usize> {
        std::iter::from_fn(|| try_call!(event_next(self.0 => *mut c_void)).ok()).collect()
    }

    pub fn end(&self, kind: Kind) -> Result<End, i32> {
        self.end_with(kind, false, 64)
    }

    pub fn end_with(&self, kind: Kind, srq: bool, completions: i32) -> Result<End, i32> {
        try_call!(end_create(self.0 => *mut c_void, kind => Kind, srq => bool, completions => i32))
            .map(End)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum Kind {
    Rc,
    Uc,
    Ud,
    DcInitiator,
    DcTarget,
    XrcInitiator,
    XrcTarget,
}

pub const RC: [Kind; 2] = [Kind::Rc; 2];
pub const UC: [Kind; 2] = [Kind::Uc; 2];
pub const UD: [Kind; 2] = [Kind::Ud; 2];
pub const DC: [Kind; 2] = [Kind::DcInitiator, Kind::DcTarget];
pub const XRC: [Kind; 2] = [Kind::XrcInitiator, Kind::XrcTarget];

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Path {
    pub pkey_index: u32,
    pub gid_index: u32,
    pub mtu: u32,
    pub reads_out: u32,
    pub reads_in: u32,
    pub timeout: u32,
    pub retries: u32,
    pub rnr_retries: u32,
    pub traffic_class: u32,
    pub ece: u32,
}

pub const USUAL: Path = Path {
    pkey_index: 0,
    gid_index: 0,
    mtu: 1024,
    reads_out: 2,
    reads_in: 2,
    timeout: 14,
    retries: 7,
    rnr_retries: 0,
    traffic_class: 0,
    ece: 0,
};

/// A QP with a CQ of its own.
pub struct End(usize);

impl End {
    pub fn connect(&self, peer: &Self, path: Path, far_gid: u32) -> Result<(), i32> {
        try_call!(end_connect(self.0 => usize, peer.0 => usize, &path => *const Path, far_gid => u32)).map(drop)
    }

    pub fn query(&self, with_retries: bool) -> Result<Path, i32> {
        let mut path = USUAL;
        try_call!(end_query(self.0 => usize, &mut path => *mut Path, with_retries => bool))?;
        Ok(path)
    }

    pub fn number(&self) -> u32 {
        try_call!(end_number(self.0 => usize)).unwrap() as u32
    }

    pub fn fail(&self) -> Result<(), i32> {
        const ERR: u32 = 6;
        try_call!(end_move(self.0 => usize, ERR => u32)).map(drop)
    }

    pub fn receive(&self, into: Part) {
        try_call!(end_receive(self.0 => usize, &into => *const Part)).unwrap();
    }

    pub fn post(&self, opcode: u32, local: Part, remote: Part) {
        try_call!(end_post(self.0 => usize, opcode => u32, &local => *const Part, &remote => *const Part)).unwrap();
    }

    /// Returns the window's new key.
    pub fn bind(&self, window: &Window, region: &Region, range: Part, zero_based: bool) -> u32 {
        let key = try_call!(end_bind(self.0 => usize, window.0 => usize, region.mr => usize, &range => *const Part, zero_based => bool));
        key.unwrap() as u32
    }

    pub fn poll(&self) -> Option<i32> {
        try_call!(end_poll(self.0 => usize))
            .ok()
            .map(|status| status as i32)
    }

    pub fn statuses(&self) -> Vec<i32> {
        std::iter::from_fn(|| self.poll()).collect()
    }

    pub fn set_srq_limit(&self, limit: u32) {
        try_call!(end_set_srq_limit(self.0 => usize, limit => u32)).unwrap();
    }

    pub fn destroy(self) -> Result<(), i32> {
        try_call!(end_destroy(self.0 => usize)).map(drop)
    }
}
