//! EFA completions in any order and of any bytes, while QPs come and go, against the tests' model.
#![no_main]

#[path = "../../tests/efa/device.rs"]
#[allow(dead_code)]
mod device;
#[path = "../../tests/efa/model.rs"]
#[allow(dead_code)]
mod model;

use ringbell_fuzz::Input;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (mut input, mut model) = (Input::new(data), model::Model::new(true));
    while !input.is_empty() {
        model.step(8, &mut |end| input.below(end));
    }
    model.finish();
});
