//! Another Rust static library, with a standard library and a panic strategy of its own.

#[unsafe(no_mangle)]
extern "C" fn neighbour() {
    let caught = std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new("its own panic")));
    let payload = caught.unwrap_err();
    println!(
        "the neighbour caught {}",
        payload.downcast_ref::<&str>().unwrap()
    );
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = neighbour;
