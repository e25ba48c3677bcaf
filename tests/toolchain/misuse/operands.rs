use ringbell::{Batch, Destination, Inline, InlineGather, ReceiveQueue, Region, RemoteRegion};

pub fn keys(region: &Region, remote: &mut RemoteRegion) {
    remote.key = region.registration().remote_key;
    remote.key = region.registration().local_key; //~ E0308 expected `RemoteKey`, found `LocalKey`
}

pub fn targets(batch: &mut Batch, region: &Region, datagram: Destination) {
    let (local, remote) = (region.slice(..).unwrap(), region.remote().at(0).unwrap());
    let _ = batch.write(local, remote);
    let _ = batch.write(local, local); //~ E0308 expected `RemoteAddress`, found `Slice
    let _ = batch.write(local, datagram); //~ E0308 expected `RemoteAddress`, found `Destination`
    let _ = batch.read(local, datagram); //~ E0308 expected `RemoteAddress`, found `Destination`
    let _ = batch.send(remote); //~ E0277 is not data that can be sent
    let _ = batch.send(b"unregistered"); //~ E0277 is not data that can be sent
    let _ = batch.read(local, remote).immediate(1); //~ E0277 only a SEND or a WRITE carries
}

pub fn inline_sinks(batch: &mut Batch, receives: &mut ReceiveQueue, remote: &RemoteRegion) {
    let from = remote.at(0).unwrap();
    let _ = batch.read(Inline(&[0; 8]), from); //~ E0277 the NIC cannot write into `Inline
    let _ = batch.read(InlineGather(&[]), from); //~ E0277 the NIC cannot write into `InlineGather
    let _ = batch.fetch_add(Inline(&[0; 8]), from, 1); //~ E0308 found `Inline
    let _ = receives.batch().push(Inline(&[0; 8]), 0); //~ E0277 the NIC cannot write into `Inline
}
