use crate::mlx5::wqe::*;

fn bytes([low, high]: [u64; 2]) -> u128 {
    (u128::from(low) | u128::from(high) << 64).swap_bytes()
}

#[test]
fn control_fields_land_on_their_bytes() {
    let control = Control {
        opcode: opcode::RDMA_WRITE_IMM,
        ds: 3,
        fm_ce_se: flag::CQ_UPDATE | flag::FENCE,
        imm: 0x0102_0304,
    };
    let parts = [
        control.encode(),
        control_qp(0xa1_b2c3),
        control_index(0x7_1234),
    ];
    let whole = parts
        .into_iter()
        .fold([0, 0], |a, b| [a[0] | b[0], a[1] | b[1]]);
    assert_eq!(bytes(whole), 0x00123409_a1b2c303_00000088_01020304);
    assert_eq!(Control::decode(whole), control);
}

#[test]
fn the_fence_after_a_umr_keeps_the_one_that_was_asked_for() {
    let asked = [0x08, 0x28, 0x48, 0x68, 0x88];
    assert_eq!(asked.map(flag::after_umr), [0x28, 0x28, 0x88, 0x68, 0x88]);
}

#[test]
fn pointers_are_big_endian() {
    let data = Data {
        byte_count: 0x0102_0304,
        lkey: 0x0506_0708,
        addr: 0x1112_1314_1516_1718,
    };
    assert_eq!(bytes(data.encode()), 0x01020304_05060708_11121314_15161718);
    assert_eq!(Data::decode(data.encode()), data);
    let remote = remote_address(data.addr, data.lkey);
    assert_eq!(bytes(remote), 0x11121314_15161718_05060708_00000000);
    assert_eq!(bytes(link(0x0102)), 0x00000102_00000000_00000000_00000000);
}

#[test]
fn inline_data_counts_its_header() {
    assert_eq!(
        [0, 1, 12, 13, 28, 29].map(inline_segments),
        [0, 1, 1, 2, 2, 3]
    );
    assert!((1..1024).all(|len| some_inline_segments(len) == inline_segments(len)));
}
