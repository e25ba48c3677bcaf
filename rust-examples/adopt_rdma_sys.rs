//! Keeps a program's `rdma-sys` set-up code, and gives ringbell the posting and polling.
//!
//! ```text
//! cargo run --features rdma-sys --example adopt_rdma_sys
//! ```

use std::error::Error;
use std::ptr::null_mut;

use rdma_sys::*;
use ringbell::verbs::{Access, Capacity, Device, Doorbell, FromRdmaSys, Inline, RC};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn made<T>(call: &str, object: *mut T) -> Result<*mut T> {
    match object.is_null() {
        true => Err(format!("{call}: {}", std::io::Error::last_os_error()).into()),
        false => Ok(object),
    }
}

/// # Safety
/// The QP is new, completes on `cq`, and is the only one of its device.
unsafe fn greet(pd: *mut ibv_pd, cq: *mut ibv_cq, qp: *mut ibv_qp) -> Result<String> {
    // SAFETY: the objects outlive this call. With no other QP, nobody else rings the register.
    let (device, mut cq, mut qp) = unsafe {
        let device = Device::adopt(pd.for_ringbell(), &Default::default())?;
        let mut cq = device.adopt_completion_queue(cq.for_ringbell(), Capacity::Reserved)?;
        let alone = |register, half_bytes| Doorbell::blueflame(register, half_bytes);
        let (qp, _) = device.adopt_queue_pair::<RC, _>(
            qp.for_ringbell(),
            &mut cq,
            Default::default(),
            alone,
        )?;
        (device, cq, qp)
    };
    qp.connect(&qp.address())?;

    let (message, inbox) = (
        b"through an adopted QP",
        device.allocate(64, Access::REMOTE_WRITE)?,
    );
    (qp.batch()
        .write(Inline(message), inbox.remote().at(0)?)
        .signal(1))
    .push()?;
    let mut outcome = None;
    while cq.poll(1, |next| outcome = Some(next)) == 0 {}
    outcome.transpose()?;

    let mut arrived = vec![0; message.len()];
    inbox.read(0, &mut arrived)?;
    Ok(String::from_utf8(arrived)?)
}

fn run() -> Result<String> {
    // SAFETY: each object is checked before its use, and destroyed after those that need it.
    unsafe {
        let devices = made("ibv_get_device_list", ibv_get_device_list(null_mut()))?;
        let first = (*devices).as_mut().ok_or("no device: try `ringbell sim`")?;
        let context = made("ibv_open_device", ibv_open_device(first))?;
        ibv_free_device_list(devices);
        let pd = made("ibv_alloc_pd", ibv_alloc_pd(context))?;
        let cq = made(
            "ibv_create_cq",
            ibv_create_cq(context, 64, null_mut(), null_mut(), 0),
        )?;
        let mut request: ibv_qp_init_attr = std::mem::zeroed();
        (request.send_cq, request.recv_cq) = (cq, cq);
        (request.cap.max_send_wr, request.cap.max_inline_data) = (16, 64);
        request.qp_type = ibv_qp_type::IBV_QPT_RC;
        let qp = made("ibv_create_qp", ibv_create_qp(pd, &mut request))?;

        let arrived = greet(pd, cq, qp);
        ibv_destroy_qp(qp);
        ibv_destroy_cq(cq);
        ibv_dealloc_pd(pd);
        ibv_close_device(context);
        arrived
    }
}

fn main() {
    match run() {
        Ok(arrived) => println!("arrived: {arrived}"),
        Err(error) => {
            eprintln!("error: {error}");
            std::process::exit(1);
        }
    }
}
