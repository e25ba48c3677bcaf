//! The settings that a row was measured with, under perftest's JSON keys and in its words.

use super::figures::Figures;
use super::options::{Measure, Operation};
use super::session::Side;
use ringbell::verbs::LinkLayer;
use serde_json::{Value, json};

fn name_of_test(side: &Side, row: &Figures) -> String {
    let (test, word) = (&side.test, |text, applies| if applies { text } else { "" });
    let operation = match test.operation {
        Operation::Write => "RDMA_Write",
        Operation::Send => "Send",
        Operation::Read => "RDMA_Read",
        Operation::FetchAdd => "Atomic_FETCH_AND_ADD",
        Operation::CompareSwap => "Atomic_CMP_AND_SWAP",
    };
    let is_bw = test.command == Measure::Bw;
    let parts = [
        operation,
        word("_imm", test.immediate),
        word("_Bidirectional", test.bidirectional),
        word("_Post_List", row.batch > 1),
        if is_bw { "_BW_Test" } else { "_Latency_Test" },
    ];
    parts.concat()
}

pub fn test_info(side: &Side, row: &Figures, unit: &str) -> Value {
    let Side {
        device,
        test,
        tuning,
        limits,
    } = side;
    let (port, on) = (device.port(), |is_on| if is_on { "ON" } else { "OFF" });
    let (datapath, reason) = super::datapath_of(device);
    let batch = row.batch.min(tuning.tx_depth);
    let mut info = json!({
        "test": name_of_test(side, row),
        "Dual_port": "OFF",
        "Device": device.name(),
        "Number_of_qps": test.qp,
        "Transport_type": if device.is_iwarp() { "IW" } else { "IB" },
        "Connection_type": test.connection,
        "Using_SRQ": on(tuning.srq),
        "PCIe_relax_order": on(tuning.relaxed_ordering),
        "TX_depth": tuning.tx_depth,
        "RX_depth": tuning.rx_depth,
        "Post_List": row.batch,
        "Mtu": limits.mtu,
        "Link_type": if port.link_layer == LinkLayer::Ethernet { "Ethernet" } else { "IB" },
        "GID_index": port.gid_index,
        "rdma_cm_QPs": on(test.rdma_cm),
        "Data_ex_method": "Ethernet",
        "pkey_index": port.pkey_index,
        "BW_unit": unit,
        "simulated": crate::doctor::is_simulated(device.name()),
        "datapath": datapath.to_string(),
        "datapath_reason": reason,
        "verified": test.verify,
    });
    match test.operation.fetches() {
        true => info["Outstand_reads"] = limits.outs.into(),
        false => info["Max_inline_data"] = tuning.inline_size.into(),
    }
    if test.command == Measure::Bw {
        info["CQ_Moderation"] = tuning.signal_every(test, row.size, batch).into();
    }
    if test.rdma_cm && tuning.path.traffic_class != 0 {
        info["TOS"] = tuning.path.traffic_class.into();
    }
    if let Some(gpu) = tuning.gpu {
        info["cuda_device"] = gpu.into();
    }
    info
}
