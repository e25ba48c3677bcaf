//! The one DevX command that the kernel takes from any context, and through which libmlx5 learns
//! the limits of DC: `QUERY_HCA_CAP`.

use super::{Command, unsupported};
use crate::error::Result;
use crate::verbs::ioctl::Call;

/// `MLX5_IB_METHOD_DEVX_OTHER`, and its two attributes.
pub(crate) const METHOD: u32 = 0x1000;
const INPUT: u32 = 0x1000;
const OUTPUT: u32 = 0x1001;

const QUERY_HCA_CAP: u32 = 0x100;
const CURRENT_GENERAL_CAPABILITIES: u32 = 1;
/// The words of the reply with `log_max_ra_{req,res}_dc` and `log_max_ra_{req,res}_qp`.
const DC_DEPTHS: usize = 13;
const QP_DEPTHS: usize = 14;

pub(crate) fn query(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let [opcode, modifier] = call.read::<[u32; 2]>(INPUT).map(u32::from_be);
    let is_query =
        (opcode >> 16, modifier & 0xffff) == (QUERY_HCA_CAP, CURRENT_GENERAL_CAPABILITIES);
    if !is_query || !command.arena.platform.capability_query {
        return Err(unsupported("DevX"));
    }
    let limits = command.limits();
    let both_ways = |depth: u8| (depth.ilog2() << 16 | depth.ilog2()).to_be();
    let mut reply = [0u32; 16];
    reply[DC_DEPTHS] = both_ways(limits.dc_fetches);
    reply[QP_DEPTHS] = both_ways(limits.fetches);
    call.write(OUTPUT, &reply);
    Ok(())
}
