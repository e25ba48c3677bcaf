use ringbell::{Region, Slice};

pub fn by_call(region: &Region) {
    let _ = unsafe { region.bytes(..) };
    let _ = region.bytes(..); //~ E0133 call to unsafe function
    let _ = &*region.as_ptr(); //~ E0133 dereference of raw pointer
}

pub fn by_coercion(region: &Region, slice: &Slice) {
    let _: &[u8] = region; //~ E0308 expected `&[u8]`
    let _: &[u8] = slice; //~ E0308 expected `&[u8]`
    let _ = &region[..]; //~ E0608 cannot index
}
