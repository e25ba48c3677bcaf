//! Copies `ringbell_device.cuh` from standard input to standard output, with its constants as the
//! library has them. See `make device-constants`.

#[allow(dead_code)]
#[path = "../../src/mlx5/mod.rs"]
mod mlx5;

#[allow(dead_code)]
#[path = "../../src/cuda/kernel/layout.rs"]
mod layout;

use core::mem::offset_of;

use layout::{awaited, flag, state};
use mlx5::cqe::{self, Cqe, Tail};
use mlx5::wqe::{self, Control};

/// Where a field of the control segment starts, within its 32-bit word.
fn shift(set_to_one: impl FnOnce(&mut Control)) -> u32 {
    let mut control = Control::default();
    set_to_one(&mut control);
    let [low, high] = control.encode();
    (low | high).trailing_zeros() % 32
}

/// The last four bytes of a CQE, which are all that a kernel reads.
fn last_word(tail: Tail) -> u32 {
    u32::from(tail.op_own()) << 24 | u32::from(tail.wqe_counter().to_be())
}

fn main() {
    let kind = |opcode| last_word(Tail::plain(opcode));
    let blank = Tail::plain(0);
    let tail_at = offset_of!(Cqe, tail) + size_of::<Tail>() - size_of::<u32>();
    let constants = [
        ("segment_bytes", wqe::SEGMENT_BYTES as u32),
        ("block_bytes", wqe::BLOCK_BYTES as u32),
        ("max_message", wqe::MAX_MESSAGE),
        ("max_inline", wqe::inline_room(wqe::SEGMENTS_PER_BLOCK - 2)),
        ("inline_segment", wqe::INLINE_SEG),
        ("opcode_nop", wqe::opcode::NOP.into()),
        ("opcode_write", wqe::opcode::RDMA_WRITE.into()),
        ("opcode_read", wqe::opcode::RDMA_READ.into()),
        ("opcode_fetch_add", wqe::opcode::ATOMIC_FA.into()),
        ("flag_signalled", wqe::flag::CQ_UPDATE.into()),
        ("flag_fence", wqe::flag::FENCE.into()),
        ("opcode_shift", shift(|control| control.opcode = 1)),
        ("segments_shift", shift(|control| control.ds = 1)),
        ("flags_shift", shift(|control| control.fm_ce_se = 1)),
        ("cqe_bytes", cqe::CQE_BYTES as u32),
        ("cqe_tail_at", tail_at as u32),
        ("cqe_counter", last_word(blank.expanded(u16::MAX))),
        ("cqe_owner", last_word(blank.with_owner(Tail::OWNER))),
        ("cqe_opcode", kind(0xf)),
        ("cqe_success", kind(cqe::opcode::REQ)),
        ("cqe_invalid", kind(cqe::opcode::INVALID)),
        ("handle_bytes", size_of::<layout::KernelHandle>() as u32),
        ("least_depth", layout::LEAST_DEPTH),
        ("has_atomics", flag::HAS_ATOMICS),
        ("needs_flush", flag::NEEDS_FLUSH),
        ("reserved_at", state::RESERVED_AT),
        ("ready_at", state::READY_AT),
        ("done_at", state::DONE_AT),
        ("error_at", state::ERROR_AT),
        ("awaited_room", awaited::ROOM),
        ("awaited_turn", awaited::TURN),
        ("awaited_completion", awaited::COMPLETION),
        ("awaited_signal", awaited::SIGNAL),
    ];

    let header = std::io::read_to_string(std::io::stdin()).expect("the header is text");
    let mark = "`make device-constants`.\nenum : u32 {\n";
    let (before, rest) = header.split_once(mark).expect("the header has the mark");
    let (_, after) = rest.split_once("};").expect("the enum ends");
    print!("{before}{mark}");
    for (name, value) in constants {
        println!("    {name} = {value:#x},");
    }
    print!("}};{after}");
}
