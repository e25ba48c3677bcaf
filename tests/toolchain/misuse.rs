//! Each file in `misuse/` has lines that end in `//~ CODE words`. Just those lines must be refused,
//! each with that error code and a message that holds those words.

use crate::{ROOT, compile};

fn assert_refused(name: &str) {
    let file = format!("misuse/{name}.rs");
    let source = std::fs::read_to_string(format!("{ROOT}/tests/toolchain/{file}")).unwrap();
    let arguments = [
        "--crate-type=lib",
        "--error-format=short",
        "--emit=metadata",
    ];
    let output = compile(&file, &arguments).expect_err("the misuse compiles");
    for (number, line) in (1..).zip(source.lines()) {
        let place = format!("{file}:{number}:");
        let mut errors =
            (output.lines()).filter(|error| error.contains(&place) && error.contains(": error"));
        let Some((_, expected)) = line.split_once("//~ ") else {
            assert_eq!(errors.next(), None, "this line is meant to compile");
            continue;
        };
        let (code, words) = expected.split_once(' ').unwrap();
        let found = errors.any(|error| error.contains(code) && error.contains(words));
        assert!(found, "{place} is not refused with `{expected}`:\n{output}");
    }
}

#[test]
fn the_cpu_cannot_reach_device_memory() {
    assert_refused("device_memory");
}

#[test]
fn keys_addresses_and_payloads_cannot_be_mixed_up() {
    assert_refused("operands");
}

#[test]
fn a_transport_offers_only_its_own_operations() {
    assert_refused("transports");
}

#[test]
fn safe_code_holds_no_reference_into_a_region() {
    assert_refused("references");
}

#[test]
fn regions_storage_and_doorbells_outlive_their_users() {
    assert_refused("lifetimes");
}

#[test]
fn a_doorbell_or_a_batch_has_one_user_at_a_time() {
    assert_refused("exclusivity");
    assert_refused("threads");
}
