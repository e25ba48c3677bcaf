//! QP state transitions, and the attributes that each needs and allows.

use super::device::check_port;
use super::qp::ece_options;
use super::{Command, address};
use crate::engine::{Attributes, MAX_MTU};
use crate::error::{Error, Result, require};
use crate::verbs::abi;
use crate::verbs::ioctl::Call;
use crate::wire::MASK_24;
use crate::{Access, QpState, Transport};

bitflags::bitflags! {
    /// `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Mask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

impl Mask {
    pub fn names(self) -> String {
        let mut names: Vec<_> = self
            .iter_names()
            .map(|(name, _)| format!("IBV_QP_{name}"))
            .collect();
        let unknown = self.difference(Self::all());
        names.extend((!unknown.is_empty()).then(|| format!("{:#x}", unknown.bits())));
        names.join(" | ")
    }
}

/// The required and the optional attributes of a transition, if it exists.
pub(super) fn transition(from: QpState, to: QpState, transport: Transport) -> Option<(Mask, Mask)> {
    use QpState::*;
    match transport {
        Transport::DcInitiator => return dc_initiator_transition(from, to),
        Transport::DcTarget => return dc_target_transition(from, to),
        Transport::Ethernet => return ethernet_transition(from, to),
        _ => {}
    }
    let none = Mask::empty();
    let only = |applies: bool, mask: Mask| if applies { mask } else { none };
    let datagram = |mask| only(transport == Transport::Ud, mask);
    let connected = |mask| only(transport != Transport::Ud, mask);
    let reliable = |mask| only(transport.is_reliable(), mask - ignored(transport));
    let rights = datagram(Mask::QKEY) | connected(Mask::ACCESS_FLAGS);
    let initial = rights | Mask::PKEY_INDEX | Mask::PORT;
    let responder = reliable(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
    let requester =
        reliable(Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC);
    let migration = connected(Mask::ALT_PATH | Mask::PATH_MIG_STATE);
    let running = Mask::CUR_STATE | rights | migration | reliable(Mask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (initial, none),
        (Init, Init) => (none, initial),
        (Init, ReadyToReceive) => (
            connected(Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN) | responder,
            rights | Mask::PKEY_INDEX | connected(Mask::ALT_PATH),
        ),
        (ReadyToReceive, ReadyToSend) => (Mask::SQ_PSN | requester, running),
        (ReadyToSend | Draining, ReadyToSend) => (none, running),
        (SendError, ReadyToSend) => (none, Mask::CUR_STATE | rights),
        (ReadyToSend, Draining) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (Draining, Draining) => (
            none,
            rights
                | migration
                | responder
                | requester
                | Mask::PKEY_INDEX
                | connected(Mask::AV)
                | reliable(Mask::PORT),
        ),
        _ => return None,
    })
}

/// The attributes of the half that an XRC QP lacks. The kernel drops them without complaint.
fn ignored(transport: Transport) -> Mask {
    match transport {
        Transport::XrcInitiator => Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER,
        Transport::XrcTarget => Mask::MAX_QP_RD_ATOMIC | Mask::RETRY_CNT | Mask::RNR_RETRY,
        _ => Mask::empty(),
    }
}

fn dc_initiator_transition(from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::*;
    let (none, initial) = (Mask::empty(), Mask::PKEY_INDEX | Mask::PORT);
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (initial, none),
        (Init, Init) => (none, initial),
        (Init, ReadyToReceive) => (Mask::PATH_MTU, Mask::PKEY_INDEX | Mask::AV),
        (ReadyToReceive, ReadyToSend) => (
            retries | Mask::MAX_QP_RD_ATOMIC | Mask::SQ_PSN,
            Mask::MIN_RNR_TIMER,
        ),
        (ReadyToSend, ReadyToSend) => (none, Mask::MIN_RNR_TIMER),
        _ => return None,
    })
}

fn ethernet_transition(from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::*;
    let required = match (from, to) {
        (Reset, Error) => return None,
        (Reset, Init) => Mask::PORT,
        (_, Reset | Error)
        | (Init, ReadyToReceive)
        | (ReadyToReceive | ReadyToSend, ReadyToSend) => Mask::empty(),
        _ => return None,
    };
    Some((required, Mask::empty()))
}

/// A DC target goes to RTR and stays there until it is destroyed.
fn dc_target_transition(from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    let required = match (from, to) {
        (QpState::Reset, QpState::Init) => Mask::ACCESS_FLAGS | Mask::PKEY_INDEX | Mask::PORT,
        (QpState::Init, QpState::ReadyToReceive) => Mask::MIN_RNR_TIMER | Mask::AV | Mask::PATH_MTU,
        _ => return None,
    };
    Some((required, Mask::empty()))
}

pub(super) fn state(value: u8) -> Result<QpState> {
    use QpState::*;
    let found = [Reset, Init, ReadyToReceive, ReadyToSend, Draining, Error]
        .into_iter()
        .find(|&state| state as u8 == value);
    found.ok_or_else(|| crate::Error::invalid(format!("a QP cannot be moved to state {value}")))
}

fn apply(
    request: &abi::ib_uverbs_modify_qp,
    command: &mut Command<'_>,
    transport: Transport,
    to: &mut Attributes,
) -> Result<()> {
    let at_most = |name: &str, value: u8, most: u8| {
        require!(
            value <= most,
            "{name} is {value}, above the limit of {most}"
        );
        Ok(value)
    };
    let most_fetches = match transport {
        Transport::DcInitiator => command.limits().dc_fetches,
        _ => command.limits().fetches,
    };
    // The device keeps a depth as its logarithm, which the kernel rounds up.
    let depth = |name, value| -> Result<u8> {
        match at_most(name, value, most_fetches)? {
            0 => Ok(0),
            value => Ok(value.next_power_of_two()),
        }
    };
    for attribute in Mask::from_bits_truncate(request.attr_mask) - ignored(transport) {
        match attribute {
            Mask::EN_SQD_ASYNC_NOTIFY => to.announce_drained = request.en_sqd_async_notify != 0,
            Mask::ACCESS_FLAGS => {
                to.access =
                    Access::from_bits_truncate(request.qp_access_flags) - Access::LOCAL_WRITE
            }
            Mask::PKEY_INDEX => {
                let (index, slots) = (
                    request.pkey_index,
                    command.engine.shared.config.profile.pkeys().len(),
                );
                require!(
                    usize::from(index) < slots,
                    "there is no pkey at index {index}; the table has {slots}"
                );
                to.pkey_index = index;
            }
            Mask::PORT => check_port(request.port_num)?,
            Mask::QKEY => to.qkey = request.qkey,
            Mask::AV if !transport.is_connected() => {
                (to.path, to.source) = address::way_out(command, &request.dest)?
            }
            Mask::AV => (to.path, to.source) = address::path(command, &request.dest)?,
            Mask::ALT_PATH => drop(address::path(command, &request.alt_dest)?),
            Mask::PATH_MTU => {
                require!(
                    (1..=5).contains(&request.path_mtu),
                    "{} is not a value of enum ibv_mtu",
                    request.path_mtu
                );
                to.mtu = 128 << request.path_mtu;
            }
            Mask::TIMEOUT => to.retries.timeout = at_most("timeout", request.timeout, 31)?,
            // The device keeps only the bits that its fields have.
            Mask::RETRY_CNT => to.retries.retry_count = request.retry_cnt & 7,
            Mask::RNR_RETRY => to.retries.rnr_retry = request.rnr_retry & 7,
            Mask::MIN_RNR_TIMER => to.retries.min_rnr_timer = request.min_rnr_timer & 31,
            Mask::RQ_PSN => to.receive_psn = request.rq_psn & MASK_24,
            Mask::SQ_PSN => to.send_psn = request.sq_psn & MASK_24,
            Mask::DEST_QPN => to.peer_qpn = request.dest_qp_num & MASK_24,
            Mask::MAX_QP_RD_ATOMIC => {
                to.max_fetches_out = depth("max_rd_atomic", request.max_rd_atomic)?
            }
            Mask::MAX_DEST_RD_ATOMIC => {
                to.max_fetches_in = depth("max_dest_rd_atomic", request.max_dest_rd_atomic)?
            }
            _ => {}
        }
    }
    Ok(())
}

/// Keeps the attributes that matter only to a query.
fn remember(
    request: &abi::ib_uverbs_modify_qp,
    mask: Mask,
    reported: &mut abi::ib_uverbs_query_qp_resp,
) {
    if mask.contains(Mask::PORT) {
        reported.port_num = request.port_num;
    }
    if mask.contains(Mask::AV) {
        reported.dest = request.dest;
    }
    if mask.contains(Mask::ALT_PATH) {
        reported.alt_dest = request.alt_dest;
        (reported.alt_port_num, reported.alt_timeout) = (request.alt_port_num, request.alt_timeout);
    }
    if mask.contains(Mask::PATH_MIG_STATE) {
        reported.path_mig_state = request.path_mig_state;
    }
}

pub(crate) fn modify(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: abi::ib_uverbs_modify_qp = call.request();
    let qpn = command.qp(request.qp_handle)?.qpn;
    command.engine.catch_up(Some(qpn));
    let qp = command.engine.qp(qpn)?;
    let (from, transport) = (qp.state, qp.setup.transport);
    let mask = Mask::from_bits_retain(request.attr_mask) - ignored(transport);
    let to = if mask.contains(Mask::STATE) {
        state(request.qp_state)?
    } else {
        from
    };
    let what = format!("moving {transport} QP {qpn:#x} from {from} to {to}");
    let (required, optional) = transition(from, to, transport)
        .ok_or_else(|| Error::invalid(format!("{what} is not a valid transition")))?;
    let (missing, extra) = (
        required.difference(mask),
        mask.difference(required | optional | Mask::STATE),
    );
    require!(missing.is_empty(), "{what} needs {}", missing.names());
    require!(extra.is_empty(), "{what} does not take {}", extra.names());
    require!(
        !mask.contains(Mask::CUR_STATE) || request.cur_qp_state == from as u8,
        "cur_qp_state is {}, but the QP is in {from}",
        request.cur_qp_state
    );
    let mut attributes = qp.attributes;
    if transport == Transport::Ud {
        attributes.mtu = MAX_MTU;
    }
    if transport == Transport::DcTarget {
        attributes.max_fetches_in = command.limits().dc_fetches;
    }
    apply(&request, command, transport, &mut attributes)?;
    let wanted = call.driver_request::<abi::mlx5_ib_modify_qp>().ece_options;
    if wanted != 0 {
        attributes.ece = wanted & ece_options(command, transport);
    }
    command.engine.qp(qpn)?.attributes = attributes;
    command.engine.set_qp_state(qpn, to)?;
    command.engine.catch_up(Some(qpn));
    remember(&request, mask, &mut command.qp(request.qp_handle)?.reported);
    let creates_target = (transport, to) == (Transport::DcTarget, QpState::ReadyToReceive);
    let reply = abi::mlx5_ib_modify_qp_resp {
        response_length: call.reply_length::<abi::mlx5_ib_modify_qp_resp>(abi::UVERBS_ATTR_UHW_OUT),
        dctn: if creates_target { qpn } else { 0 },
        ece_options: attributes.ece,
        reserved: 0,
    };
    call.driver_reply(&reply);
    Ok(())
}
