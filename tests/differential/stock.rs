//! One QP and its queues, made and driven by the stock libmlx5.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::LazyLock;

use fastrand::Rng;
use ringbell::Transport;
use ringbell::verbs::sys::{self, *};
use ringbell_sim::verbs::Device;
use ringbell_sim::{Cq, LinkLayer, Profile, Qp, Register, Ring, Srq};

static API: LazyLock<sys::Api> = LazyLock::new(|| {
    // SAFETY: the library's initialisers are those of rdma-core.
    unsafe { sys::Api::new("libmlx5.so.1") }.unwrap_or_else(|error| {
        panic!("this test needs rdma-core: install libibverbs1 and ibverbs-providers ({error})")
    })
});

static MLX5: LazyLock<sys::Mlx5> = LazyLock::new(|| {
    // SAFETY: `API` has loaded the library already.
    unsafe { sys::Mlx5::new("libmlx5.so.1") }.unwrap()
});

/// The rdma-core release in use: the 44 of `libmlx5.so.1.24.44.0`.
fn release() -> u32 {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let version = maps
        .split("/libmlx5.so.")
        .nth(1)
        .expect("libmlx5 is loaded");
    let release = version.split('.').nth(2).and_then(|part| part.parse().ok());
    release.expect("libmlx5's file name holds its release")
}

pub struct Setup {
    pub profile: Profile,
    pub cqe_bytes: u16,
    pub shared: bool,
    pub signal_all: bool,
    pub limits: ibv_qp_cap,
}

impl Setup {
    /// Any 32 in a row hold every combination of modes.
    pub fn nth<T: Transport>(nth: u32, random: &mut Rng) -> Self {
        let [roce, plain, long, shared, signal_all] = [1, 2, 4, 8, 16].map(|bit| nth & bit != 0);
        Self {
            profile: Profile {
                blueflame: !plain,
                ..if roce {
                    Profile::ROCE
                } else {
                    Profile::INFINIBAND
                }
            },
            cqe_bytes: if long { 128 } else { 64 },
            // Verbs offers no shared receive queue for UC.
            shared: shared && (T::RELIABLE || T::DATAGRAM),
            signal_all,
            limits: ibv_qp_cap {
                max_send_wr: random.u32(1..=40),
                max_recv_wr: random.u32(1..=40),
                max_send_sge: random.u32(1..=28),
                max_recv_sge: random.u32(1..=8),
                max_inline_data: random.u32(..=440),
            },
        }
    }
}

pub struct Stock {
    pub release: u32,
    pub limits: ibv_qp_cap,
    pub qp: Qp,
    pub cq: Cq,
    pub srq: Option<Srq>,
    pub address_handle: *mut ibv_ah,
    pub address_vector: [u8; 48],
    handle: *mut ibv_qp,
    pub device: Device,
}

#[track_caller]
fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", std::io::Error::last_os_error());
    object
}

fn ring<T>(buffer: *mut T, count: u32, stride: u32) -> Ring {
    Ring {
        address: buffer.expose_provenance(),
        count,
        stride,
    }
}

fn open(name: &str) -> *mut ibv_context {
    let mut count = 0;
    // SAFETY: the list holds `count` devices with terminated names, and is freed after its last use.
    unsafe {
        let list = made(API.ibv_get_device_list(&mut count));
        let mut devices = (0..count as usize).map(|nth| *list.add(nth));
        let device = devices.find(|&d| CStr::from_ptr((*d).name.as_ptr()).to_str() == Ok(name));
        let context = made(API.ibv_open_device(device.expect("libibverbs finds the sim")));
        API.ibv_free_device_list(list);
        context
    }
}

/// A path whose fields are all unlike one another.
fn path(link_layer: LinkLayer) -> ibv_ah_attr {
    let mut path = ibv_ah_attr {
        dlid: 0x1234,
        sl: 5,
        is_global: (link_layer == LinkLayer::Roce).into(),
        port_num: 1,
        ..Default::default()
    };
    path.grh.dgid.raw = 0xfe80_0000_0000_0000_0202_c9ff_fe11_2233_u128.to_be_bytes();
    (path.grh.hop_limit, path.grh.traffic_class) = (63, 0x28);
    path
}

/// Takes a QP to RTS, since libmlx5 refuses requests before that.
///
/// # Safety
/// `qp` is live and of transport `T`.
unsafe fn start<T: Transport>(qp: *mut ibv_qp, ah_attr: ibv_ah_attr) {
    let mut masks = [IBV_QP_PKEY_INDEX | IBV_QP_PORT, 0, IBV_QP_SQ_PSN];
    if T::DATAGRAM {
        masks[0] |= IBV_QP_QKEY;
    } else {
        masks[0] |= IBV_QP_ACCESS_FLAGS;
        masks[1] |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    }
    if T::RELIABLE {
        masks[1] |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        masks[2] |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    }
    for (qp_state, mask) in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
        .into_iter()
        .zip(masks)
    {
        let mut attributes = ibv_qp_attr {
            qp_state,
            ah_attr,
            port_num: 1,
            path_mtu: IBV_MTU_4096,
            ..Default::default()
        };
        // SAFETY: the QP is live, and the attributes outlive the call.
        let code =
            unsafe { API.ibv_modify_qp(qp, &mut attributes, (mask | IBV_QP_STATE) as c_int) };
        assert_eq!(code, 0, "moving to state {qp_state}");
    }
}

/// Chains `requests`, posts them, and counts those accepted.
macro_rules! post_list {
    ($requests:expr, $post:expr, $queue:expr) => {{
        let (first, count, mut refused) = ($requests.as_mut_ptr(), $requests.len(), null_mut());
        // SAFETY: the queue is live, the chain stays within the slice, and its lists are live.
        unsafe {
            (1..count).for_each(|nth| (*first.add(nth - 1)).next = first.add(nth));
            match $post.unwrap()($queue, first, &mut refused) {
                0 => count,
                _ => refused.offset_from_unsigned(first),
            }
        }
    }};
}

impl Stock {
    pub fn new<T: Transport>(setup: &Setup) -> Self {
        let device = Device::attach(setup.profile).unwrap();
        let (context, mut path) = (open(device.name()), path(setup.profile.link_layer));
        let mut cq_attributes = ibv_cq_init_attr_ex {
            cqe: 31,
            ..Default::default()
        };
        let mut cqe_size = mlx5dv_cq_init_attr {
            comp_mask: MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE.into(),
            cqe_size: setup.cqe_bytes,
            ..Default::default()
        };
        let mut shared = ibv_srq_init_attr::default();
        shared.attr.max_wr = setup.limits.max_recv_wr;
        shared.attr.max_sge = setup.limits.max_recv_sge;
        let mut initial = ibv_qp_init_attr {
            cap: setup.limits,
            sq_sig_all: setup.signal_all.into(),
            qp_type: match (T::RELIABLE, T::DATAGRAM) {
                (true, _) => IBV_QPT_RC,
                (_, true) => IBV_QPT_UD,
                _ => IBV_QPT_UC,
            },
            ..Default::default()
        };
        let (mut qp, mut cq, mut srq, mut ah) = Default::default();
        let mut request = mlx5dv_obj::default();
        (request.qp.out, request.cq.out) = (&raw mut qp, &raw mut cq);
        (request.srq.out, request.ah.out) = (&raw mut srq, &raw mut ah);
        let mut kinds = MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_AH;

        // SAFETY: each object is checked before it is used, and the outputs are zeroed.
        let (qpn, address_vector) = unsafe {
            let pd = made(API.ibv_alloc_pd(context));
            request.cq.in_ =
                made(MLX5.mlx5dv_create_cq(context, &mut cq_attributes, &mut cqe_size)).cast();
            if setup.shared {
                request.srq.in_ = made(API.ibv_create_srq(pd, &mut shared));
                kinds |= MLX5DV_OBJ_SRQ;
            }
            (initial.send_cq, initial.recv_cq) = (request.cq.in_, request.cq.in_);
            initial.srq = request.srq.in_;
            request.qp.in_ = made(API.ibv_create_qp(pd, &mut initial));
            start::<T>(request.qp.in_, path);
            request.ah.in_ = made(API.ibv_create_ah(pd, &mut path));
            assert_eq!(MLX5.mlx5dv_init_obj(&mut request, kinds.into()), 0);
            ((*request.qp.in_).qp_num, ah.av.cast::<[u8; 48]>().read())
        };
        Self {
            release: release(),
            limits: initial.cap,
            qp: Qp {
                qpn,
                sq: ring(qp.sq.buf, qp.sq.wqe_cnt, qp.sq.stride),
                rq: ring(qp.rq.buf, qp.rq.wqe_cnt, qp.rq.stride),
                record: qp.dbrec.expose_provenance(),
                register: Register {
                    address: qp.bf.reg.expose_provenance(),
                    blueflame_size: qp.bf.size,
                },
            },
            cq: Cq {
                cqn: cq.cqn,
                ring: ring(cq.buf, cq.cqe_cnt, cq.cqe_size),
                record: cq.dbrec.expose_provenance(),
                uar: cq.cq_uar.addr(),
            },
            srq: setup.shared.then(|| Srq {
                srqn: srq.srqn,
                ring: ring(srq.buf, srq.tail + 1, srq.stride),
                record: srq.dbrec.expose_provenance(),
                head: srq.head,
                tail: srq.tail,
            }),
            address_handle: request.ah.in_,
            address_vector,
            handle: request.qp.in_,
            device,
        }
    }

    fn objects(&self) -> (&ibv_context_ops, *mut ibv_cq, *mut ibv_srq) {
        // SAFETY: the QP and its context live as long as `self`.
        unsafe {
            let qp = &*self.handle;
            (&(*qp.context).ops, qp.send_cq, qp.srq)
        }
    }

    /// Has `ibv_compat` serve the CQ and the SRQ from here on.
    #[cfg(feature = "ibv-compat")]
    pub fn attach_receives(&self) {
        use ringbell::ibv_compat::attach;

        let (_, cq, srq) = self.objects();
        // SAFETY: both are live and unused, and this QP alone joins them.
        unsafe {
            attach::context_ops::take((*cq).context).unwrap();
            attach::cq::attach(cq, false).unwrap();
            attach::srq::attach(srq, false, &[(cq, self.qp.qpn)]).unwrap();
        }
    }

    pub fn post_send(&self, requests: &mut [ibv_send_wr]) -> usize {
        post_list!(requests, self.objects().0.post_send, self.handle)
    }

    pub fn post_receive(&self, requests: &mut [ibv_recv_wr]) -> usize {
        let (ops, _, srq) = self.objects();
        match self.srq {
            Some(_) => post_list!(requests, ops.post_srq_recv, srq),
            None => post_list!(requests, ops.post_recv, self.handle),
        }
    }

    pub fn poll(&self, max: usize) -> Vec<ibv_wc> {
        let ((ops, cq, _), mut found) = (self.objects(), vec![ibv_wc::default(); max]);
        // SAFETY: the queue is live, and `found` has room.
        let count = unsafe { ops.poll_cq.unwrap()(cq, max as c_int, found.as_mut_ptr()) };
        found.truncate(count.try_into().expect("libmlx5 accepts the CQE"));
        found
    }
}

impl Drop for Stock {
    fn drop(&mut self) {
        // SAFETY: nothing uses the context again. Closing it destroys its objects on the device.
        unsafe { API.ibv_close_device((*self.handle).context) };
    }
}
