//! Links `freestanding.rs`, which has no allocator, and whose panic handler calls a function that
//! does not exist. It links only if the optimiser has shown that nothing can panic.

use crate::compile;

fn link(variant: &str) -> Result<(), String> {
    let optimised = [
        "-Copt-level=3",
        "-Clto",
        "-Cpanic=abort",
        "-Ccodegen-units=1",
    ];
    let variant = format!("--cfg={variant}");
    compile("freestanding.rs", &[&optimised[..], &[&variant]].concat())
}

#[test]
fn the_datapath_links_with_no_allocator_and_no_way_to_panic() {
    link("unchanged").unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn the_proof_fails_if_a_poll_can_panic() {
    let errors = link("adds_a_panic").unwrap_err();
    assert!(errors.contains("the_datapath_can_panic"), "{errors}");
}

#[test]
fn the_proof_fails_if_anything_allocates() {
    let errors = link("adds_an_allocation").unwrap_err();
    assert!(errors.contains("no global memory allocator"), "{errors}");
}
