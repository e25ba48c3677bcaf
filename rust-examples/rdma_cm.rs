//! Connects with rdma_cm, and then posts and polls through ringbell. The server's private data says
//! where the client may write.
//!
//! ```text
//! cargo build --features rdma-sys --example rdma_cm
//! rdma_cm            and, on the client,     rdma_cm HOST
//! ```

use std::error::Error;
use std::ffi::{CString, c_int};
use std::mem::zeroed;
use std::ptr::{null, null_mut};

use rdma_sys::*;
use ringbell::verbs::{
    Access, Capacity, Completion, CompletionQueue, Device, Doorbell, FromRdmaSys, Inline, RC,
    RemoteRegion,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn done(call: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(format!("{call}: {}", std::io::Error::last_os_error()).into()),
    }
}

fn next(cq: &mut CompletionQueue) -> Result<Completion> {
    loop {
        let mut outcome = None;
        cq.poll(1, |next| outcome = Some(next));
        if let Some(outcome) = outcome {
            return Ok(outcome?);
        }
    }
}

/// An id that has a QP and is not connected yet. It lasts as long as the process.
fn endpoint(server: Option<&CString>) -> Result<*mut rdma_cm_id> {
    // SAFETY: all zeros is a valid request, and each result is checked before its use.
    unsafe {
        let (mut hints, mut found, mut id): (rdma_addrinfo, _, _) =
            (zeroed(), null_mut(), null_mut());
        hints.ai_port_space = rdma_port_space::RDMA_PS_TCP as c_int;
        hints.ai_flags = if server.is_none() {
            RAI_PASSIVE as c_int
        } else {
            0
        };
        let host = server.map_or(null(), |host| host.as_ptr());
        done(
            "rdma_getaddrinfo",
            rdma_getaddrinfo(host, c"7471".as_ptr(), &hints, &mut found),
        )?;
        let mut shape: ibv_qp_init_attr = zeroed();
        (shape.cap.max_send_wr, shape.cap.max_inline_data) = (16, 64);
        (shape.cap.max_recv_wr, shape.cap.max_recv_sge) = (16, 1);
        let created = rdma_create_ep(&mut id, found, null_mut(), &mut shape);
        rdma_freeaddrinfo(found);
        done("rdma_create_ep", created)?;
        if server.is_none() {
            done("rdma_listen", rdma_listen(id, 1))?;
            done("rdma_get_request", rdma_get_request(id, &mut id))?;
        }
        Ok(id)
    }
}

fn run(server: Option<CString>) -> Result<()> {
    let id = endpoint(server.as_ref())?;
    // SAFETY: the objects are new and are never destroyed. With no other QP, nobody else rings the
    // register.
    let (device, mut qp, receives, mut sent, mut arrived) = unsafe {
        let device = Device::adopt((*id).pd.for_ringbell(), &Default::default())?;
        // rdma_cm gives each CQ just the entries that its queue can use.
        let adopt =
            |cq: *mut ibv_cq| device.adopt_completion_queue(cq.for_ringbell(), Capacity::Reserved);
        let (mut sent, mut arrived) = (adopt((*id).send_cq)?, adopt((*id).recv_cq)?);
        let adoption = ringbell::verbs::Adoption {
            receive_cq: Some(&mut arrived),
            ..Default::default()
        };
        let alone = |register, half_bytes| Doorbell::blueflame(register, half_bytes);
        let (qp, receives) = device.adopt_queue_pair::<RC, _>(
            (*id).qp.for_ringbell(),
            &mut sent,
            adoption,
            alone,
        )?;
        (device, qp, receives, sent, arrived)
    };
    // SAFETY: all zeros is a valid set of parameters.
    let mut parameters: rdma_conn_param = unsafe { zeroed() };
    (parameters.retry_count, parameters.rnr_retry_count) = (7, 7);

    if server.is_some() {
        // SAFETY: the id is live. It keeps the event, whose private data is longer than this.
        let inbox = unsafe {
            done("rdma_connect", rdma_connect(id, &mut parameters))?;
            RemoteRegion::from_bytes(&*(*(*id).event).param.conn.private_data.cast())
        };
        // rdma_cm has moved the QP to RTS behind ringbell's back.
        qp.refresh()?;
        let greeting = Inline(b"connected by rdma_cm");
        (qp.batch()
            .write(greeting, inbox.at(0)?)
            .immediate(0)
            .signal(1))
        .push()?;
        next(&mut sent)?;
        // SAFETY: the id is live.
        return done("rdma_disconnect", unsafe { rdma_disconnect(id) });
    }

    let inbox = device.allocate(64, Access::REMOTE_WRITE)?;
    (receives.ok_or("the QP has no receive queue")?.batch()).push(inbox.slice(0..0)?, 1)?;
    let place = inbox.remote().to_bytes();
    (parameters.private_data, parameters.private_data_len) =
        (place.as_ptr().cast(), place.len() as u8);
    // SAFETY: the id is live, and the private data is as long as it says.
    done("rdma_accept", unsafe { rdma_accept(id, &mut parameters) })?;
    let mut greeting = vec![0; next(&mut arrived)?.bytes() as usize];
    inbox.read(0, &mut greeting)?;
    println!("arrived: {}", String::from_utf8_lossy(&greeting));
    // SAFETY: the id is live. This waits for the client to hang up.
    done("rdma_get_cm_event", unsafe {
        rdma_get_cm_event((*id).channel, &mut null_mut())
    })
}

fn main() {
    let server = std::env::args()
        .nth(1)
        .and_then(|host| CString::new(host).ok());
    if let Err(error) = run(server) {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
