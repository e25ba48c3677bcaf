//! Standing in for perftest 6.29: its programs' names, and the options that do nothing here.

use super::options::{Connection, Operation, name_of};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, ValueEnum};
use std::ffi::OsString;
use std::path::Path;

/// Each option is its long name, with `X,` before it for a letter and `=` after it for a value.
/// None of these can change a result, since ringbell always does what they ask.
const IGNORED: &str = "F,CPU-freq no_lock perform_warm_up dont_xchg_versions ipv6-addr \
    disable_dynamic_polling no_enhanced_reorder";

/// Options as above, and why they are refused.
const REFUSED: &[(&str, &str)] = &[
    (
        "C,report-cycles",
        "times come from the monotonic clock, in microseconds",
    ),
    ("U,report-unsorted", "only the distribution is kept: use -H"),
    (
        "O,dualport report-per-port",
        "a test has one port: run one on each, with -i",
    ),
    (
        "report-both",
        "-b gives the sum: run each direction alone for its share",
    ),
    (
        "reversed",
        "the client sends: start the server on the other machine",
    ),
    (
        "cpu_util",
        "only the time in post and poll is measured: use mpstat",
    ),
    (
        "W,report-counters=",
        "read the port's counters with `rdma statistic`",
    ),
    (
        "data_validation data_validation_debug",
        "use --verify, which checks every byte",
    ),
    (
        "z,comm_rdma_cm com_rdma_cm",
        "the sides meet over TCP: -R connects the QPs by rdma_cm",
    ),
    (
        "bind_source_ip= j,source_ip=",
        "the routing table picks a client's address: a server has --bind",
    ),
    (
        "ipv6",
        "choose the GID with -x: `ringbell doctor` lists them",
    ),
    (
        "dlid= force-link=",
        "each port gives its own LID and link layer",
    ),
    (
        "flow_label=",
        "the flow label is 0, from which the driver derives one for each QP",
    ),
    ("g,mcg M,MGID= connectionless", "ringbell has no multicast"),
    ("X,vector=", "events use completion vector 0"),
    (
        "recv_post_list= cqe_poll=",
        "a poll takes up to 16 completions, whose receives are posted again together",
    ),
    (
        "latency_gap= reply_every=",
        "each message follows the answer to the last at once",
    ),
    (
        "rate_limit= rate_units= rate_limit_type= burst_size= typical_pkt_size=",
        "there is no rate limiter",
    ),
    (
        "wait_destroy=",
        "the queues are destroyed as soon as the test ends",
    ),
    (
        "payload_file_path= gpu_touch=",
        "the payload is zeros, or the pattern of --verify",
    ),
    (
        "mr_per_qp use-null-mr odp mmap= mmap-offset= use_ib_dm_dmabuf=",
        "all QPs share two ordinary pinned regions",
    ),
    (
        "tph_mem= cpu_id= ph=",
        "regions have no TLP processing hints",
    ),
    (
        "cuda_mem_type= use_cuda_pcie_mapping use_data_direct",
        "GPU buffers are device memory, reached by the default mapping",
    ),
    (
        "use_rocm= use_rocm_dmabuf use_musa= use_musa_bus_id= use_musa_dmabuf use_musa_pcie_mapping \
         use_neuron= use_neuron_dmabuf use_hl= use_mlu= use_mlu_dmabuf use_opencl= opencl_platform_id=",
        "ringbell knows only NVIDIA's GPUs",
    ),
    (
        "use_ooo",
        "out-of-order placement would break the order that ringbell promises",
    ),
    (
        "unsolicited_write",
        "each WRITE with immediate takes a receive here",
    ),
    (
        "log_dci_streams= log_active_dci_streams=",
        "a DC initiator has one stream",
    ),
    (
        "inline_recv=",
        "a ConnectX always puts a small message for host memory in its CQE",
    ),
    ("congest_type=", "congestion control is left to the device"),
    (
        "aes_xts encrypt_on_tx sig_before aes_block_size= data_enc_keys_number= kek_path= \
         credentials_path= data_enc_key_app_path= sig_offload",
        "ringbell has no crypto or signature offload",
    ),
    (
        "B,source_mac= E,dest_mac= J,dest_ip= K,dest_port= k,source_port= Y,ethertype= Z,server \
         P,client v,mac_fwd G,use_rss remote_mac= local_mac= remote_ip= local_ip= remote_port= \
         local_port= tcp raw_ipv6 promiscuous sniffer raw_mcast flows= flows_burst= vlan_en vlan_pcp=",
        "it belongs to perftest's raw Ethernet programs",
    ),
];

fn hidden(spelling: &'static str) -> Arg {
    let (letter, name) = spelling.split_once(',').unwrap_or(("", spelling));
    let action = match name.ends_with('=') {
        true => ArgAction::Append,
        false => ArgAction::SetTrue,
    };
    // An id of its own, since the name may be that of a field.
    (Arg::new(spelling).long(name.trim_end_matches('=')))
        .short(letter.chars().next())
        .action(action)
        .hide(true)
}

/// Those of perftest's options that are ignored or refused. They are defined, and hidden, so that an
/// abbreviation means what it does there.
pub struct Others;

impl clap::Args for Others {
    fn augment_args(command: Command) -> Command {
        let lists = REFUSED.iter().map(|(options, _)| *options).chain([IGNORED]);
        command.args(lists.flat_map(str::split_whitespace).map(hidden))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Others {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let typed = Some(clap::parser::ValueSource::CommandLine);
        for (options, reason) in REFUSED {
            let mut options = options.split_whitespace();
            if let Some(option) = options.find(|it| matches.value_source(it) == typed) {
                let option = hidden(option);
                let letter = (option.get_short()).map_or(String::new(), |it| format!("-{it}, "));
                let name = option.get_long().unwrap_or_default();
                let text = format!("perftest's {letter}--{name} is not offered: {reason}");
                return Err(clap::Error::raw(ErrorKind::ArgumentConflict, text));
            }
        }
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}

/// The words that a program's name stands for, if that is such as `ib_write_bw`.
pub fn words_for(program: &Path) -> Option<[OsString; 4]> {
    let name = program.file_name()?.to_str()?.strip_prefix("ib_")?;
    let (operation, command) = name.split_once('_')?;
    Operation::from_str(operation, false).ok()?;
    let words = ["ringbell", command, operation, "--just-perftest-columns"];
    (["bw", "lat"].contains(&command)).then(|| words.map(OsString::from))
}

/// The line of perftest's help from which scripts learn an operation's transports.
pub fn transports_line(operation: &str) -> Option<String> {
    let operation = Operation::from_str(operation, false).ok()?;
    let all = Connection::value_variants().iter().copied();
    let names: Vec<_> = all.filter(|it| it.has(operation)).map(name_of).collect();
    Some(format!(
        "Its transports: --connection=<{}>",
        names.join("/")
    ))
}

/// Names the options that an unknown one abbreviates, if there are several.
pub fn ambiguity(command: &Command, error: &clap::Error) -> Option<String> {
    use clap::error::{ContextKind, ContextValue};
    let ContextValue::String(typed) = error.get(ContextKind::InvalidArg)? else {
        return None;
    };
    let start = typed.strip_prefix("--")?;
    let names = command.get_arguments().filter_map(Arg::get_long);
    let meant: Vec<_> = names.filter(|name| name.starts_with(start)).collect();
    (error.kind() == ErrorKind::UnknownArgument && meant.len() > 1)
        .then(|| format!("{typed} is ambiguous: it could be --{}", meant.join(", --")))
}
