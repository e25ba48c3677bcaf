//! The commands that make, change and destroy objects.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use ringbell_fuzz::{Input, World};
use ringbell_sim::{Sim, Transport};

use crate::abi::*;
use crate::arena::{Arena, DATA};
use crate::file::{Attribute, File, Reply, bytes};
use crate::traffic::{Qp, Ring};

const EXTENDED: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED;

/// Each kind has the number of the command that destroys it.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Kind {
    Pd = IB_USER_VERBS_CMD_DEALLOC_PD,
    Mr = IB_USER_VERBS_CMD_DEREG_MR,
    Window = IB_USER_VERBS_CMD_DEALLOC_MW,
    Xrc = IB_USER_VERBS_CMD_CLOSE_XRCD,
    Ah = IB_USER_VERBS_CMD_DESTROY_AH,
    Cq = IB_USER_VERBS_CMD_DESTROY_CQ,
    Srq = IB_USER_VERBS_CMD_DESTROY_SRQ,
    Qp = IB_USER_VERBS_CMD_DESTROY_QP,
    Wq = EXTENDED | IB_USER_VERBS_EX_CMD_DESTROY_WQ,
    Table = EXTENDED | IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL,
    Flow = EXTENDED | IB_USER_VERBS_EX_CMD_DESTROY_FLOW,
}

pub struct Program<'a> {
    pub file: File,
    pub sim: &'a Sim,
    pub arena: &'a mut Arena,
    pub world: World,
    pub qps: Vec<Qp>,
    pub receive_rings: Vec<Ring>,
    pub device_memory: Vec<usize>,
    objects: Vec<(Kind, u32)>,
    descriptors: Vec<OwnedFd>,
}

impl<'a> Program<'a> {
    /// Starts with a context, a protection domain, a region and a CQ.
    pub fn open(minor: usize, sim: &'a Sim, arena: &'a mut Arena) -> Self {
        let mut program = Self {
            file: File::open(minor),
            sim,
            world: World {
                address: arena.address(),
                ..World::default()
            },
            arena,
            qps: Vec::new(),
            receive_rings: Vec::new(),
            device_memory: Vec::new(),
            objects: Vec::new(),
            descriptors: Vec::new(),
        };
        program.make_descriptor(IB_USER_VERBS_CMD_GET_CONTEXT);
        (0..3).for_each(|choice| program.command(choice, &mut Input::new(&[])));
        program
    }

    fn make_descriptor(&mut self, code: u32) {
        if let Some([[fd, ..], _]) = self.file.command(code, [vec![0; 8], Vec::new()], 64) {
            // SAFETY: the command has just opened it for this program.
            (self.descriptors).push(unsafe { OwnedFd::from_raw_fd(fd as i32) });
        }
    }

    fn handle(&self, kind: Kind, input: &mut Input) -> u32 {
        let of_kind = self.objects.iter().filter(|it| it.0 == kind);
        input.recent(&of_kind.map(|it| it.1).collect::<Vec<_>>())
    }

    fn made(&mut self, kind: Kind, handle: u32) {
        assert!(self.objects.iter().all(|it| it.1 != handle));
        self.objects.push((kind, handle));
    }

    /// Gives a command that may be damaged or cut short. Only `core` may be damaged, since `driver`
    /// has the addresses.
    fn give(&self, input: &mut Input, code: u32, core: Vec<u8>, driver: Vec<u8>) -> Option<Reply> {
        let mut parts = [core, driver];
        input.damage(&mut parts[0]);
        if input.below(64) == 63 {
            parts[input.below(2)].truncate(8 * input.below(8));
        }
        self.file.command(code, parts, input.pick(&[128, 32, 512]))
    }

    /// Gives a command that makes an object, whose handle is word `at` of the reply.
    fn make(&mut self, input: &mut Input, code: u32, core: Vec<u8>, kind: Kind, at: usize) -> u32 {
        let reply = self.give(input, code, core, Vec::new());
        reply
            .inspect(|it| self.made(kind, it[0][at]))
            .map_or(0, |it| it[0][0])
    }

    pub fn command(&mut self, choice: usize, input: &mut Input) {
        let pd = self.handle(Kind::Pd, input);
        match choice {
            0 => _ = self.make(input, IB_USER_VERBS_CMD_ALLOC_PD, vec![0; 8], Kind::Pd, 0),
            1 => self.register(pd, input),
            2 => self.create_cq(input),
            3 => self.create_srq(pd, input),
            4..8 => self.create_qp(pd, input),
            8 => self.create_wq(pd, input),
            9 => {
                let request = bytes([0, 0, pd, input.mostly(&[2, 1])]);
                let code = IB_USER_VERBS_CMD_ALLOC_MW;
                if let Some([[handle, key, ..], _]) = self.give(input, code, request, Vec::new()) {
                    self.made(Kind::Window, handle);
                    self.world.keys.extend([key, key | 0xff]);
                }
            }
            10 => {
                let fd = input.pick(&[-1, -2, self.descriptors[0].as_raw_fd()]);
                let request = [
                    bytes([0, 0, fd, input.mostly(&[libc::O_CREAT])]),
                    Vec::new(),
                ];
                if let Some(reply) = self.file.command(IB_USER_VERBS_CMD_OPEN_XRCD, request, 8) {
                    self.made(Kind::Xrc, reply[0][0]);
                }
            }
            11 => {
                let mut request = ib_uverbs_create_ah::default();
                (request.pd_handle, request.attr.grh.dgid) = (pd, [1; 16]);
                (request.attr.port_num, request.attr.is_global) = (1, 1);
                self.make(
                    input,
                    IB_USER_VERBS_CMD_CREATE_AH,
                    bytes(request),
                    Kind::Ah,
                    0,
                );
            }
            12 => {
                let code = EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL;
                let request = bytes([0, 0, self.handle(Kind::Wq, input)]);
                self.make(input, code, request, Kind::Table, 2);
            }
            13 => {
                let mut words = [0; 16];
                words[1] = self.handle(input.pick(&[Kind::Qp, Kind::Wq]), input);
                (words[4], words[6]) = (input.below(2) as u32, 0x20);
                let code = EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_FLOW;
                self.make(input, code, bytes(words), Kind::Flow, 1);
            }
            14 if self.descriptors.len() < 4 => self.make_descriptor(input.pick(&[
                IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL,
                IB_USER_VERBS_CMD_GET_CONTEXT,
            ])),
            15 => self.method(pd, input),
            16 | 17 => self.query_or_change(input),
            _ => self.destroy(input),
        }
    }

    fn register(&mut self, pd_handle: u32, input: &mut Input) {
        let start = match input.any() {
            true => self.arena.take(input, 64),
            false => self.arena.address(),
        };
        let (length, hca_va) = (input.mostly(&[DATA as u64, 1, 0]), input.mostly(&[start]));
        let access_flags = input.mostly(&[0x1f, 1, 0, 0x3f]);
        let range = bytes([start, length, hca_va]);
        let rights = bytes([pd_handle, access_flags]);
        if input.any() {
            let which = [0, 0, self.handle(Kind::Mr, input), input.below(9) as u32];
            let request = [[bytes(which), range, rights].concat(), Vec::new()];
            self.file.command(IB_USER_VERBS_CMD_REREG_MR, request, 8);
            return;
        }
        let request = [[vec![0; 8], range, rights].concat(), Vec::new()];
        if let Some([[handle, key, ..], _]) =
            (self.file).command(IB_USER_VERBS_CMD_REG_MR, request, 12)
        {
            self.made(Kind::Mr, handle);
            self.world.keys.push(key);
        }
    }

    fn create_cq(&mut self, input: &mut Input) {
        let (cqe, cqe_size) = (input.mostly(&[63, 1, 0, 7]), input.mostly(&[64, 128]));
        let buf_addr = self.arena.take(input, 8192);
        if input.below(4) == 3 {
            let request = bytes([0, 0, self.handle(Kind::Cq, input), cqe]);
            let driver = bytes([buf_addr, cqe_size.into()]);
            self.give(input, IB_USER_VERBS_CMD_RESIZE_CQ, request, driver);
            return;
        }
        let channel = self.descriptors[self.descriptors.len() - 1].as_raw_fd();
        let core = bytes(ib_uverbs_ex_create_cq {
            cqe,
            comp_channel: input.pick(&[-1, channel]),
            ..Default::default()
        });
        let driver = bytes(mlx5_ib_create_cq {
            buf_addr,
            db_addr: self.arena.take(input, 8),
            cqe_size,
            flags: input.mostly(&[0]),
            ..Default::default()
        });
        let (code, core) = match input.any() {
            true => (IB_USER_VERBS_CMD_CREATE_CQ, [vec![0; 8], core].concat()),
            false => (IB_USER_VERBS_CMD_CREATE_CQ | EXTENDED, core),
        };
        if let Some(reply) = self.give(input, code, core, driver) {
            self.made(Kind::Cq, reply[0][0]);
        }
    }

    fn create_srq(&mut self, pd_handle: u32, input: &mut Input) {
        let core = bytes(ib_uverbs_create_xsrq {
            srq_type: input.below(2) as u32,
            pd_handle,
            max_wr: 7,
            max_sge: 1,
            xrcd_handle: self.handle(Kind::Xrc, input),
            cq_handle: self.handle(Kind::Cq, input),
            ..Default::default()
        });
        let (address, record) = (self.arena.take(input, 256), self.arena.take(input, 8));
        let (code, core) = match input.any() {
            true => (
                IB_USER_VERBS_CMD_CREATE_SRQ,
                bytes([0, 0, 0, 0, pd_handle, 7, 1, 0]),
            ),
            false => (IB_USER_VERBS_CMD_CREATE_XSRQ, core),
        };
        if let Some([reply, _]) = self.give(input, code, core, bytes([address, record, 0, 0])) {
            self.made(Kind::Srq, reply[0]);
            self.world.srqs.push(reply[3]);
            (self.receive_rings).push(Ring::new(address, record, 8, 32).linked());
        }
    }

    fn create_qp(&mut self, pd: u32, input: &mut Input) {
        let (transport, qp_type, flags) = input.pick(&[
            (Transport::Rc, IB_UVERBS_QPT_RC, 0),
            (Transport::Uc, IB_UVERBS_QPT_UC, 0),
            (Transport::Ud, IB_UVERBS_QPT_UD, 0),
            (Transport::Ethernet, IB_UVERBS_QPT_RAW_PACKET, 0),
            (Transport::XrcInitiator, IB_UVERBS_QPT_XRC_INI, 0),
            (Transport::XrcTarget, IB_UVERBS_QPT_XRC_TGT, 0),
            (
                Transport::DcInitiator,
                IB_UVERBS_QPT_DRIVER,
                MLX5_QP_FLAG_TYPE_DCI,
            ),
            (
                Transport::DcTarget,
                IB_UVERBS_QPT_DRIVER,
                MLX5_QP_FLAG_TYPE_DCT,
            ),
        ]);
        let mut core = bytes(ib_uverbs_ex_create_qp {
            pd_handle: match transport {
                Transport::XrcTarget => self.handle(Kind::Xrc, input),
                _ => pd,
            },
            send_cq_handle: self.handle(Kind::Cq, input),
            recv_cq_handle: self.handle(Kind::Cq, input),
            srq_handle: self.handle(Kind::Srq, input),
            is_srq: input.any::<bool>().into(),
            sq_sig_all: input.any::<bool>().into(),
            qp_type: qp_type as u8,
            comp_mask: u32::from(input.below(8) == 7),
            rwq_ind_tbl_handle: self.handle(Kind::Table, input),
            ..Default::default()
        });
        let (address, record) = (self.arena.take(input, 1536), self.arena.take(input, 8));
        let mut driver = mlx5_ib_create_qp {
            buf_addr: address,
            db_addr: record,
            sq_wqe_count: input.mostly(&[16, 1, 0]),
            rq_wqe_count: input.mostly(&[8, 0]),
            rq_wqe_shift: input.mostly(&[6, 0]),
            flags: flags | input.mostly(&[0, MLX5_QP_FLAG_SCATTER_CQE]),
            ..Default::default()
        };
        // An Ethernet QP's send ring, and a DC target's key.
        let sends = address.wrapping_add(512);
        driver.__bindgen_anon_1.access_key = sends;
        let mut code = IB_USER_VERBS_CMD_CREATE_QP | EXTENDED;
        if input.any() {
            (code, core) = (code - EXTENDED, [vec![0; 8], core].concat());
        }
        if let Some([[handle, number, ..], _]) = self.give(input, code, core, bytes(driver)) {
            self.made(Kind::Qp, handle);
            self.receive_rings.push(Ring::new(address, record, 8, 64));
            self.qps.push(Qp {
                handle,
                number,
                transport,
                sends: Ring::new(sends, record.wrapping_add(4), 16, 64),
            });
        }
    }

    fn create_wq(&mut self, pd_handle: u32, input: &mut Input) {
        let core = bytes(ib_uverbs_ex_create_wq {
            pd_handle,
            cq_handle: self.handle(Kind::Cq, input),
            ..Default::default()
        });
        let (address, record) = (self.arena.take(input, 256), self.arena.take(input, 8));
        let striding = input.any();
        let mut sizes = bytes([8, 5, 0, 0, u32::from(striding), 6, 3, 0]);
        input.damage(&mut sizes);
        let driver = [bytes([address, record]), sizes].concat();
        let code = EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_WQ;
        if let Some([reply, _]) = self.give(input, code, core, driver) {
            self.made(Kind::Wq, reply[2]);
            let ring = Ring::new(address, record, 8, 32);
            (self.receive_rings).push(if striding { ring.linked() } else { ring });
        }
    }

    /// The commands that have a method of their own.
    fn method(&mut self, pd: u32, input: &mut Input) {
        let word = |id, word: u64| (id, Attribute::Word(word));
        match input.below(3) {
            0 => {
                let list = [
                    word(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, 0),
                    (
                        MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET,
                        Attribute::Out(input.below(12)),
                    ),
                ];
                (self.file).call([MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC], &list)
            }
            1 => {
                let list = [word(
                    MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE,
                    input.below(16) as u64,
                )];
                (self.file).call([MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY], &list)
            }
            _ => {
                let memory = self.sim.device_memory(1 << 16).unwrap();
                let exported = self.sim.export_dma_buf(memory.address(), 1 << 16).unwrap();
                let fd = input.pick(&[exported.as_raw_fd(), self.descriptors[0].as_raw_fd(), -1]);
                let list = [
                    word(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, pd.into()),
                    word(UVERBS_ATTR_REG_DMABUF_MR_FD, fd as u64),
                    word(UVERBS_ATTR_REG_DMABUF_MR_OFFSET, input.mostly(&[0, 4096])),
                    word(UVERBS_ATTR_REG_DMABUF_MR_LENGTH, input.mostly(&[8192, 0])),
                    word(UVERBS_ATTR_REG_DMABUF_MR_IOVA, input.mostly(&[0, 4096])),
                    word(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, input.mostly(&[7])),
                ];
                let method = [UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR];
                self.device_memory.push(memory.address());
                self.file.call(method, &list)
            }
        };
    }

    fn query_or_change(&mut self, input: &mut Input) {
        let [cq, srq, qp, wq] =
            [Kind::Cq, Kind::Srq, Kind::Qp, Kind::Wq].map(|kind| self.handle(kind, input));
        let value = input.mostly(&[1, 0, 2, 7]);
        let (code, words) = input.pick(&[
            (IB_USER_VERBS_CMD_QUERY_DEVICE, [0; 4]),
            (IB_USER_VERBS_CMD_QUERY_DEVICE | EXTENDED, [0; 4]),
            (IB_USER_VERBS_CMD_QUERY_PORT, [0, 0, value, 0]),
            (IB_USER_VERBS_CMD_QUERY_QP, [0, 0, qp, 0]),
            (IB_USER_VERBS_CMD_QUERY_SRQ, [0, 0, srq, 0]),
            (IB_USER_VERBS_CMD_MODIFY_SRQ, [srq, 2, 0, value]),
            (IB_USER_VERBS_EX_CMD_MODIFY_CQ | EXTENDED, [cq, 1, value, 0]),
            (IB_USER_VERBS_EX_CMD_MODIFY_WQ | EXTENDED, [1, wq, value, 0]),
            (IB_USER_VERBS_CMD_POST_SEND, [0; 4]),
        ]);
        let mut request = bytes(words);
        input.damage(&mut request);
        (self.file).command(code, [request, Vec::new()], 2 * input.below(256));
    }

    fn destroy(&mut self, input: &mut Input) {
        if self.objects.is_empty() {
            return;
        }
        let (kind, handle) = input.pick(&self.objects);
        let request = match kind {
            Kind::Cq | Kind::Srq | Kind::Qp => bytes([0, 0, handle, 0]),
            Kind::Wq | Kind::Table | Kind::Flow => bytes([0, handle]),
            _ => bytes(handle),
        };
        let destroy = || (self.file).command(kind as u32, [request.clone(), Vec::new()], 16);
        if destroy().is_some() {
            assert!(destroy().is_none(), "handle {handle} was destroyed twice");
            self.objects.retain(|it| it.1 != handle);
        }
    }
}
