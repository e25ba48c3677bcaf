//! The `ringbell-c` path: C loops that are compiled from the header, and the shared library.

use super::cache::{self, HotRing};
use super::carried;
use super::case::{Case, Form, Operation, ROUND, TABLE};
use super::endpoint::{self, Delivery, Endpoint, Poll};
use super::meter::Meter;
use super::native::queues::{Queues, hot};
use anyhow::{Result, ensure};
use ringbell::{Simd, Storage};
use ringbell_sim::{self as sim, Memory, Sim};
use std::ffi::c_int;

/// The C side's queues and tables.
type State = *mut Storage;

#[repr(C)]
struct Ring([usize; 2], [u32; 2]);

#[repr(C)]
struct Buffer(*mut u8, u64, [u32; 2]);

#[repr(C)]
struct Plan {
    rings: [Ring; 4],
    buffers: [Buffer; 2],
    doorbell: usize,
    half: u32,
    qp_number: u32,
    max_inline: u32,
    table: [[u64; 6]; TABLE],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Brief {
    id: u64,
    bytes: u32,
    result: c_int,
}

pub fn has_calls_for(case: &Case) -> bool {
    case.qps == 1
        && !case.shared_receives
        && case.operation != Operation::Datagram
        && case.form != Form::Sliced
}

fn done(call: &str, result: c_int) -> Result<()> {
    ensure!(result == 0, "{call} gave the ringbell_result {result}");
    Ok(())
}

fn plan(case: &Case, queues: &Queues, buffers: [&Memory; 2]) -> Result<Plan> {
    let qp = queues.qps[0];
    let ring = |ring: sim::Ring, record| Ring([ring.address, record], [ring.count, ring.stride]);
    let [sends, receives] = queues.cqs.map(|cq| ring(cq.ring, cq.record));
    let buffer = |memory: &Memory| {
        let keys = queues.register_keys(memory)?;
        anyhow::Ok(Buffer(
            memory.as_ptr(),
            keys.address,
            [keys.local_key.0, keys.remote_key.0],
        ))
    };
    let table = case.table();
    Ok(Plan {
        rings: [
            ring(qp.sq, qp.record + 4),
            ring(qp.rq, qp.record),
            sends,
            receives,
        ],
        buffers: [buffer(buffers[0])?, buffer(buffers[1])?],
        doorbell: qp.register.address,
        half: qp.register.blueflame_size,
        qp_number: qp.qpn,
        max_inline: case.max_inline(),
        table: std::array::from_fn(|index| {
            let of = table[index];
            [
                of.id,
                of.receive_id,
                of.local as u64,
                of.remote as u64,
                of.len as u64,
                of.addend,
            ]
        }),
    })
}

pub fn open(case: &Case) -> Result<Endpoint> {
    let sim = Sim::new(endpoint::sim_config());
    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    let (queues, loops, case) = (Queues::new(&sim, case)?, carried::c_loops()?, *case);
    let kind: c_int = match (case.form, case.operation) {
        (Form::Inline, _) if case.bytes == (8, 8) => 7,
        (Form::Inline, _) if case.bytes == (64, 64) => 8,
        (Form::Inline, _) => 1,
        (Form::Bulk, _) => 5,
        (Form::Pages, _) => 6,
        (_, Operation::Write) => 0,
        (_, Operation::Read) => 2,
        (_, Operation::FetchAdd) => 3,
        (_, Operation::Send | Operation::Datagram) => 4,
    };
    // SAFETY: each type is that of loops.c. The state is leaked, and the rings and buffers live as
    // long as the endpoint's sim.
    unsafe {
        let size = **loops.get::<*const usize>(b"queues_size")?;
        let lines = size.div_ceil(size_of::<Storage>());
        let state: State = vec![Storage::EMPTY; lines].leak().as_mut_ptr();
        let attach = loops.get::<unsafe extern "C" fn(State, &Plan) -> c_int>(b"attach")?;
        done(
            "attaching",
            attach(state, &plan(&case, &queues, [&local, &remote])?),
        )?;
        let send =
            *loops.get::<unsafe extern "C" fn(State, c_int, usize) -> c_int>(b"post_sends")?;
        let receive =
            *loops.get::<unsafe extern "C" fn(State, bool, usize) -> c_int>(b"post_receives")?;
        let uses_simd = loops.get::<unsafe extern "C" fn(State) -> bool>(b"uses_simd")?(state);
        let poller = |receives: bool| {
            anyhow::Ok(Box::new(Poller {
                state,
                receives,
                ring: hot(queues.cqs[usize::from(receives)].ring).of_completions(&case),
                take: *loops.get(b"take")?,
                find_nothing: *loops.get(b"find_nothing")?,
            }))
        };
        let operands: unsafe extern "C" fn(State, c_int, bool, &mut usize) -> *const u8 =
            *loops.get(b"operands")?;
        let warm = move |receives| {
            let mut size = 0;
            let first = operands(state, kind, receives, &mut size);
            cache::warm(std::slice::from_raw_parts(first, size));
        };
        let (qp, source, mut filled) = (queues.qps[0], local.clone(), false);
        let (send_ring, mut receive_ring) = (hot(qp.sq), hot(qp.rq));
        Ok(Endpoint {
            post_sends: Box::new(move |meter| {
                if case.form == Form::Inline {
                    cache::warm(std::slice::from_raw_parts(source.as_ptr(), source.size()));
                }
                send_ring.warm_all();
                warm(false);
                done(
                    "posting",
                    meter.measure(|| send(state, kind, case.post_batch())),
                )
            }),
            post_receives: Box::new(move |meter| {
                receive_ring.warm_next(ROUND);
                warm(true);
                let again = std::mem::replace(&mut filled, true) && case.form == Form::Again;
                done(
                    "posting",
                    meter.measure(|| receive(state, again, case.batch)),
                )
            }),
            send_cq: poller(false)?,
            receive_cq: poller(true)?,
            register: std::ptr::with_exposed_provenance(qp.register.address),
            simd: (case.form.is_bulk() && uses_simd)
                .then(|| format!("{:?}", Simd::detect()).to_lowercase()),
            sim,
            local,
            remote,
            _owner: Box::new(()),
        })
    }
}

struct Poller {
    state: State,
    receives: bool,
    ring: HotRing,
    take: unsafe extern "C" fn(State, bool, *mut Brief, usize, c_int) -> bool,
    find_nothing: unsafe extern "C" fn(State) -> bool,
}

impl Poll for Poller {
    fn take(&mut self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        let mut briefs = vec![Brief::default(); count];
        self.ring.warm_next(count);
        let out = briefs.as_mut_ptr();
        // SAFETY: the state is attached, and there is room for `count`, which is whole batches.
        let whole = meter.measure(|| unsafe {
            (self.take)(self.state, self.receives, out, count, batch as c_int)
        });
        ensure!(whole, "a poll gave fewer than {batch} completions");
        let delivery = |Brief { id, bytes, result }| {
            done("a request", result).map(|()| Delivery { id, bytes })
        };
        briefs.into_iter().map(delivery).collect()
    }

    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()> {
        // SAFETY: the state is attached.
        let empty = meter.measure(|| unsafe { (self.find_nothing)(self.state) });
        ensure!(empty, "there is a completion too many");
        Ok(())
    }
}
