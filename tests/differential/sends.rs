//! Send requests: the same bytes in the ring, the record and the register.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use ringbell::verbs::sys::*;
use ringbell::{
    Access, Batch, Connected, Destination, Inline, InlineGather, Operation, PostError, RC,
    RemoteAddress, RemoteKey, RemoteRegion, Transport, UC, UD,
};
use ringbell_sim::Ring;

use crate::rig::{bytes_at, ring_bytes};
use crate::stock::Stock;
use crate::twins::{Buffers, Twins, assert_same_record, piece, pieces};

#[derive(Debug)]
pub struct Request {
    pub operation: Operation,
    pub pieces: Vec<Range<usize>>,
    pub flags: ibv_send_flags,
    id: u64,
    immediate: Option<u32>,
    /// An address and key, or a datagram's QP and queue key.
    remote: (u64, u32),
    operands: [u64; 2],
}

/// A request that both sides have accepted.
pub struct Sent {
    pub request: Request,
    pub blocks: Range<u32>,
}

#[derive(Default)]
pub struct Sends {
    pub head: u32,
    pub outstanding: VecDeque<Sent>,
}

impl Request {
    fn random<T: Post>(random: &mut Rng, limits: &ibv_qp_cap) -> Self {
        let operation = *random.choice(T::OPERATIONS).unwrap();
        let is_message = matches!(operation, Operation::Send | Operation::Write);
        let mut flags = random.u32(..) & (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
        let mut bytes = 4096;
        if is_message && random.bool() {
            (flags, bytes) = (flags | IBV_SEND_INLINE, limits.max_inline_data as usize);
        }
        Self {
            operation,
            pieces: match operation {
                Operation::CompareSwap | Operation::FetchAdd => vec![piece(random, 8)],
                _ => pieces(random, limits.max_send_sge, bytes),
            },
            flags,
            id: random.u64(..),
            immediate: (is_message && random.bool()).then(|| random.u32(..)),
            remote: (random.u64(..) & !7, random.u32(..)),
            operands: [random.u64(..), random.u64(..)],
        }
    }

    /// Makes a message one slice or one inline byte larger than the queue allows.
    fn oversize(&mut self, random: &mut Rng, limits: &ibv_qp_cap) {
        self.operation = Operation::Send;
        self.pieces = match self.flags & IBV_SEND_INLINE {
            0 => vec![piece(random, 1); limits.max_send_sge as usize + 1],
            _ => vec![piece(random, limits.max_inline_data as usize + 1)],
        };
    }

    fn target(&self) -> RemoteAddress {
        let region = RemoteRegion {
            address: self.remote.0,
            len: 4096,
            key: RemoteKey(self.remote.1),
            access: Access::all(),
        };
        region.at(0).unwrap()
    }

    fn peer_qp(&self) -> u32 {
        (self.remote.0 >> 40) as u32
    }

    fn to_verbs<T: Transport>(&self, list: &mut [ibv_sge], stock: &Stock) -> ibv_send_wr {
        let mut request = ibv_send_wr {
            wr_id: self.id,
            sg_list: list.as_mut_ptr(),
            num_sge: list.len() as i32,
            send_flags: self.flags,
            opcode: match (self.operation, self.immediate) {
                (Operation::Send, None) => IBV_WR_SEND,
                (Operation::Send, _) => IBV_WR_SEND_WITH_IMM,
                (Operation::Write, None) => IBV_WR_RDMA_WRITE,
                (Operation::Write, _) => IBV_WR_RDMA_WRITE_WITH_IMM,
                (Operation::Read, _) => IBV_WR_RDMA_READ,
                (Operation::CompareSwap, _) => IBV_WR_ATOMIC_CMP_AND_SWP,
                _ => IBV_WR_ATOMIC_FETCH_AND_ADD,
            },
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = self.immediate.unwrap_or(0).to_be();
        let fields = &mut request.wr;
        if T::DATAGRAM {
            fields.ud.ah = stock.address_handle;
            (fields.ud.remote_qpn, fields.ud.remote_qkey) = (self.peer_qp(), self.remote.1);
        } else if matches!(self.operation, Operation::CompareSwap | Operation::FetchAdd) {
            (fields.atomic.remote_addr, fields.atomic.rkey) = self.remote;
            [fields.atomic.compare_add, fields.atomic.swap] = self.operands;
        } else {
            (fields.rdma.remote_addr, fields.rdma.rkey) = self.remote;
        }
        request
    }
}

/// Pushes `$builder` with the flags and id of `$request`.
macro_rules! push {
    ($request:expr, $builder:expr) => {{
        let (has, mut builder) = (|flag| $request.flags & flag != 0, $builder.id($request.id));
        if has(IBV_SEND_FENCE) {
            builder = builder.fence();
        }
        if has(IBV_SEND_SOLICITED) {
            builder = builder.solicit();
        }
        if has(IBV_SEND_SIGNALED) {
            builder = builder.signal($request.id);
        }
        builder.push()
    }};
}

/// Pushes a SEND or a WRITE, with its immediate, from the kind of source that suits its data.
macro_rules! push_message {
    ($request:expr, $buffers:expr, $batch:ident.$method:ident($($to:expr)?)) => {{
        macro_rules! from {
            ($data:expr) => {
                match $request.immediate {
                    Some(value) => push!($request, $batch.$method($data $(, $to)?).immediate(value)),
                    None => push!($request, $batch.$method($data $(, $to)?)),
                }
            };
        }
        let copy = |piece: &Range<usize>| $buffers.ours.read(piece.start, piece.len());
        if $request.flags & IBV_SEND_INLINE != 0 {
            let copies: Vec<_> = $request.pieces.iter().map(copy).collect();
            match copies.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
                [one] => from!(Inline(one)),
                ref many => from!(InlineGather(many)),
            }
        } else {
            match $buffers.slices(&$request.pieces)[..] {
                [one] => from!(one),
                ref many => from!(many),
            }
        }
    }};
}

type Pushed = Result<(), PostError>;

/// How a transport takes a [`Request`].
pub trait Post: Transport + Sized {
    const OPERATIONS: &[Operation];
    fn push(
        batch: &mut Batch<'_, Self>,
        request: &Request,
        from: &Buffers,
        stock: &Stock,
    ) -> Pushed;
}

fn push_connected<T: Connected>(
    batch: &mut Batch<'_, T>,
    request: &Request,
    from: &Buffers,
) -> Pushed {
    match request.operation {
        Operation::Send => push_message!(request, from, batch.send()),
        _ => push_message!(request, from, batch.write(request.target())),
    }
}

impl Post for RC {
    const OPERATIONS: &[Operation] = {
        use Operation::*;
        &[Send, Send, Write, Write, Read, Read, CompareSwap, FetchAdd]
    };

    fn push(batch: &mut Batch<'_>, request: &Request, from: &Buffers, _: &Stock) -> Pushed {
        let (at, [first, second]) = (request.target(), request.operands);
        match (request.operation, &from.slices(&request.pieces)[..]) {
            (Operation::Read, &[one]) => push!(request, batch.read(one, at)),
            (Operation::Read, many) => push!(request, batch.read(many, at)),
            (Operation::FetchAdd, &[one]) => push!(request, batch.fetch_add(one, at, first)),
            (Operation::CompareSwap, &[one]) => {
                push!(request, batch.compare_swap(one, at, first, second))
            }
            _ => push_connected(batch, request, from),
        }
    }
}

impl Post for UC {
    const OPERATIONS: &[Operation] = &[Operation::Send, Operation::Write];

    fn push(batch: &mut Batch<'_, UC>, request: &Request, from: &Buffers, _: &Stock) -> Pushed {
        push_connected(batch, request, from)
    }
}

impl Post for UD {
    const OPERATIONS: &[Operation] = &[Operation::Send];

    fn push(batch: &mut Batch<'_, UD>, request: &Request, from: &Buffers, stock: &Stock) -> Pushed {
        let to = Destination::new(stock.address_vector, request.peer_qp(), request.remote.1);
        push_message!(request, from, batch.send_to(&to))
    }
}

fn fill(address: usize, len: usize, byte: u8) {
    // SAFETY: callers name a free block of a ring, or a register, and no NIC runs.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(byte, len) };
}

/// The WQE that starts at `index`, unwrapped, and as long as it says it is.
fn wqe(ring: &[u8], index: u32) -> Vec<u8> {
    let start = index as usize * 64 % ring.len();
    let len = usize::from(ring[start + 7]) * 16;
    let end = ring.len().min(start + len);
    [&ring[start..end], &ring[..start + len - end]].concat()
}

impl<T: Post> Twins<T> {
    /// Posts a batch that may be longer than the room there is.
    pub fn post_sends(&mut self) {
        let (limits, random) = (self.stock.limits, &mut self.random);
        let most = random.choice([1, 1, 3, limits.max_send_wr + 1]).unwrap();
        let count = random.u32(1..=most);
        let mut requests: Vec<_> = (0..count)
            .map(|_| Request::random::<T>(random, &limits))
            .collect();
        // Difference: after refusing a later request of a list, libmlx5 may ring with its remains.
        if count == 1 && random.u8(..20) == 0 {
            requests[0].oversize(random, &limits);
        }
        self.prepare(self.stock.qp.sq);

        let (stock, buffers) = (&self.stock, &self.buffers);
        let mut lists: Vec<_> = requests
            .iter()
            .map(|r| buffers.entries(&r.pieces))
            .collect();
        let chain = requests.iter().zip(&mut lists);
        let mut chain: Vec<_> = chain
            .map(|(r, list)| r.to_verbs::<T>(list, stock))
            .collect();
        let accepted = stock.post_send(&mut chain);
        let mut batch = self.qp.sq.batch();
        let push = |request: &&Request| T::push(&mut batch, request, buffers, stock).is_ok();
        assert_eq!(
            requests.iter().take_while(push).count(),
            accepted,
            "{requests:x?}"
        );
        if self.random.bool() {
            batch.ring();
        } else {
            drop(batch);
        }

        let [theirs, ours] = [self.stock.qp.sq, self.qp.raw.sq].map(ring_bytes);
        let mut last_len = 0;
        for request in requests.into_iter().take(accepted) {
            let start = self.sends.head;
            last_len = wqe(&theirs, start).len();
            self.sends.head += last_len.div_ceil(64) as u32;
            let blocks = start..self.sends.head;
            self.sends.outstanding.push_back(Sent { request, blocks });
        }
        for Sent { request, blocks } in &self.sends.outstanding {
            let [theirs, ours] = [&theirs, &ours].map(|ring| wqe(ring, blocks.start));
            assert!(
                theirs == ours,
                "{request:x?}\nlibmlx5  {theirs:02x?}\nringbell {ours:02x?}"
            );
        }
        assert_same_record(self.stock.qp.record + 4, self.qp.raw.record + 4);
        self.compare_registers((accepted == 1).then_some(last_len));
    }

    /// Marks both registers, and zeroes the free blocks of libmlx5's ring.
    ///
    /// Difference: libmlx5 leaves inline padding and a fetch-add's compare word stale, where
    /// ringbell writes zeros. Zeroing its ring alone means that no byte of a WQE needs a mask.
    fn prepare(&self, ring: Ring) {
        let oldest = self.sends.outstanding.front();
        let end = oldest.map_or(self.sends.head, |sent| sent.blocks.start) + ring.count;
        for index in self.sends.head..end {
            fill(ring.address + (index % ring.count) as usize * 64, 64, 0);
        }
        fill(self.stock.qp.register.address, 512, 0xee);
        fill(self.qp.raw.register.address, 512, 0xee);
    }

    /// `lone` is the length of the WQE, if the batch had just one.
    fn compare_registers(&self, lone: Option<usize>) {
        let half = self.stock.qp.register.blueflame_size as usize;
        let stale = match lone.filter(|&len| len <= half) {
            // Difference: libmlx5 rings for a bare control segment, and ringbell copies its block.
            Some(16) => 8..64,
            // A copy ends with whatever the rest of its last block held.
            Some(len) => len..len.next_multiple_of(64),
            None => 0..0,
        };
        let [theirs, ours] = [self.stock.qp, self.qp.raw].map(|qp| {
            let mut bytes = bytes_at(qp.register.address, 512);
            let written = bytes.chunks_mut(256).filter(|half| half[0] != 0xee);
            written.for_each(|half| half[stale.clone()].fill(0));
            bytes
        });
        assert!(
            theirs == ours,
            "registers\nlibmlx5  {theirs:02x?}\nringbell {ours:02x?}"
        );
    }
}
