use ringbell::{Batch, Destination, Region, RemoteAddress, Slice, UC, UD};

pub fn uc(batch: &mut Batch<UC>, local: Slice, at: RemoteAddress, region: &Region) {
    let _ = batch.write(local, at);
    let _ = batch.read(local, at); //~ E0599 no method named `read`
    let _ = batch.read_bulk(region, &region.remote(), &[], 0); //~ E0599 no method named `read_bulk`
    let _ = batch.fetch_add(local, at, 1); //~ E0599 no method named `fetch_add`
    let _ = batch.compare_swap(local, at, 0, 1); //~ E0599 no method named `compare_swap`
}

pub fn ud(batch: &mut Batch<UD>, local: Slice, at: RemoteAddress, region: &Region, to: &Destination) {
    let _ = batch.send_to(local, to);
    let _ = batch.send_to(local, &at); //~ E0308 expected `&Destination`
    let _ = batch.read(local, at); //~ E0599 no method named `read`
    let _ = batch.fetch_add(local, at, 1); //~ E0599 no method named `fetch_add`
    let _ = batch.compare_swap(local, at, 0, 1); //~ E0599 no method named `compare_swap`
    let _ = batch.send(local); //~ E0599 `send`
    let _ = batch.write(local, at); //~ E0599 `write`
    let _ = batch.write_bulk(region, &region.remote(), &[], 0); //~ E0599 `write_bulk`
}

pub fn rc(batch: &mut Batch, local: Slice, to: &Destination) {
    let _ = batch.send_to(local, to); //~ E0599 no method named `send_to`
}
