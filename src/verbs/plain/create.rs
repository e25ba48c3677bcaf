//! Creating a QP on a device whose limit on inline data no query tells.

use crate::mlx5::wqe::MAX_RING_ENTRIES;
use crate::verbs::create::LIMITS_REFUSED;
use crate::verbs::error::in_range;
use crate::verbs::handle::Handle;
use crate::verbs::{Device, Error, sys};

/// Has `create` make a QP with `wanted` inline bytes, or unless that `is_chosen` with as many as it
/// can. Each gives the bytes that its QP has, since some providers lower them in silence.
fn fit_inline<Q>(
    (wanted, is_chosen): (u32, bool),
    mut create: impl FnMut(u32) -> Result<(Q, u32), Error>,
) -> Result<(Q, u32), Error> {
    let mut inline = wanted;
    let (qp, given) = loop {
        match create(inline) {
            Err(error) if error.errno() == Some(libc::EINVAL) && inline != 0 => {
                inline = (inline - 1) / 16 * 16;
            }
            made => break made?,
        }
    };
    if is_chosen {
        in_range("max_inline", wanted, 0, given.into())?;
    }
    Ok((qp, given))
}

/// Leaves the inline bytes that the QP has in `request`.
pub(in crate::verbs) fn create_qp(
    device: &Device,
    request: &mut sys::ibv_qp_init_attr_ex,
    inline_is_chosen: bool,
) -> Result<Handle<sys::ibv_qp>, Error> {
    let (api, asked) = (device.0.api, request.cap);
    in_range(
        "receive_depth",
        asked.max_recv_wr,
        0,
        MAX_RING_ENTRIES.into(),
    )?;
    let create = |max_inline_data| {
        let mut classic = sys::ibv_qp_init_attr {
            send_cq: request.send_cq,
            recv_cq: request.recv_cq,
            srq: request.srq,
            qp_type: request.qp_type,
            cap: sys::ibv_qp_cap {
                max_inline_data,
                // Not every driver makes a QP without a receive queue of either kind.
                max_recv_wr: asked.max_recv_wr.max(request.srq.is_null().into()),
                max_recv_sge: asked.max_recv_sge.max(1).next_power_of_two(),
                ..asked
            },
            ..Default::default()
        };
        // SAFETY: all that the request names is live and of this device, and the QP is ours alone.
        let made = unsafe {
            // libbnxt_re refuses a transport or a limit without setting it.
            *libc::__errno_location() = libc::EINVAL;
            Handle::own(
                api.ibv_create_qp(request.pd, &mut classic),
                api.ibv_destroy_qp,
            )
        };
        let made = made.ok_or_else(|| device.qp_refusal("ibv_create_qp"))?;
        Ok((made, classic.cap.max_inline_data))
    };
    let fitted = fit_inline((asked.max_inline_data, inline_is_chosen), create);
    let (qp, inline) = fitted.map_err(|error| match (error.errno(), request.qp_type) {
        (Some(libc::EOPNOTSUPP), sys::IBV_QPT_UD) => Error::Unsupported("UD QPs"),
        (Some(libc::EOPNOTSUPP), sys::IBV_QPT_UC) => Error::Unsupported("UC QPs"),
        (Some(libc::EOPNOTSUPP), sys::IBV_QPT_RC) => {
            Error::Unsupported("RC QPs: on an EFA, use the SRD queues of the `efa` feature")
        }
        (Some(libc::EINVAL), sys::IBV_QPT_UC) => {
            Error::Unsupported("UC QPs, or not with these limits")
        }
        (Some(libc::EINVAL), _) => LIMITS_REFUSED,
        _ => error,
    })?;
    request.cap.max_inline_data = inline;
    Ok(qp)
}

#[cfg(test)]
mod tests {
    use std::string::{String, ToString};

    use super::*;

    /// On a device that refuses more than `most` bytes, or else clips them.
    fn fitted(asked: (u32, bool), most: u32, clips: bool) -> Result<u32, String> {
        let (call, refusal) = ("ibv_create_qp", || {
            std::io::Error::from_raw_os_error(libc::EINVAL)
        });
        let create = |inline: u32| match inline <= most || clips {
            true => Ok(((), inline.min(most))),
            false => Err(Error::Call {
                call,
                error: refusal(),
            }),
        };
        fit_inline(asked, create)
            .map(|it| it.1)
            .map_err(|it| it.to_string())
    }

    #[test]
    fn the_default_fits_the_device_and_a_choice_beyond_it_is_refused() {
        for clips in [false, true] {
            for most in [0, 48, 64] {
                assert_eq!(fitted((64, false), most, clips), Ok(most));
            }
            assert_eq!(fitted((40, true), 48, clips), Ok(40));
            let refusal = "max_inline is 100, but must be from 0 to 48";
            assert_eq!(fitted((100, true), 48, clips), Err(refusal.into()));
        }
    }
}
