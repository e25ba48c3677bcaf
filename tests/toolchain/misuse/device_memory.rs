use ringbell::{Batch, DeviceMemory, Inline, Region};

pub fn touch(batch: &mut Batch, gpu: &Region<DeviceMemory>) {
    let slice = gpu.slice(..).unwrap();
    batch.send(slice).push().unwrap();

    let _ = gpu.read(0, &mut [0]); //~ E0599 no method named `read`
    let _ = gpu.write(0, &[0]); //~ E0599 no method named `write`
    let _ = gpu.as_ptr(); //~ E0599 no method named `as_ptr`
    let _ = unsafe { gpu.bytes(..) }; //~ E0599 no method named `bytes`
    let _ = batch.send(Inline(slice)); //~ E0308 expected `&[u8]`, found `Slice
    let _ = batch.send(Inline(&slice)); //~ E0308 expected `&[u8]`, found `&Slice
    let _ = batch.send(Inline(gpu)); //~ E0308 expected `&[u8]`, found `&Region
    let _: &Region = gpu; //~ E0308 DeviceMemory
}
