use crate::mlx5::cqe::*;

fn tail_of(word: u64) -> Tail {
    // SAFETY: a tail is a word.
    unsafe { std::mem::transmute(word) }
}

#[test]
fn a_tail_captured_from_hardware_decodes() {
    // A READ that failed with a remote access error, from ofiwg/libfabric#4283.
    let tail = tail_of(0x1001_2abe_0dd0_c1d3_u64.swap_bytes());
    assert_eq!((tail.qp_number(), tail.wqe_counter()), (0x1_2abe, 0xdd0));
    assert_eq!(tail.opcode(), opcode::REQ_ERR);
    assert_eq!(tail.format(), Format::Plain);
    assert!(tail.has_owner(Tail::OWNER) && !tail.has_owner(0));
}

#[test]
fn the_quick_tests_agree_with_the_fields_for_every_last_byte() {
    for last in 0..=255 {
        let tail = tail_of(last << 56 | 0x00ff_ffff_ffff_ffff);
        let (pattern, plain) = (tail.pattern(), tail.format() == Format::Plain);
        assert_eq!(pattern.is_plain_requester(), plain && tail.opcode() == 0);
        let responder = (1..=4).contains(&tail.opcode());
        assert_eq!(pattern.is_plain_responder(), plain && responder);
        assert_eq!(pattern.is_plain(), plain);
        let is_small = tail.format() == Format::Payload32;
        assert_eq!(pattern.toggle_payload_32(true).is_plain(), is_small);
        assert_eq!(pattern.qp_number(), tail.qp_number());
    }
}

#[test]
fn a_vacant_entry_is_invalid_and_of_the_other_lap() {
    for owner in [0, Tail::OWNER] {
        let vacant = Tail::vacant(owner);
        assert!(vacant.opcode() == opcode::INVALID && !vacant.has_owner(owner));
    }
}
