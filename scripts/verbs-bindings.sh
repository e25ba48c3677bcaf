#!/bin/sh
# Regenerates src/verbs/bindings.rs. Needs bindgen-cli, libclang and rdma-core's headers.
set -eu
cd "$(dirname "$0")/.."

ibv='get_device_list|free_device_list|open_device|close_device|query_device|query_port'
ibv="$ibv|alloc_pd|dealloc_pd|reg_mr|reg_mr_iova2|dereg_mr|init_ah_from_wc|create_ah|destroy_ah"
ibv="$ibv|create_cq|destroy_cq|create_srq|destroy_srq|query_srq|modify_srq|query_pkey|query_ece|set_ece"
ibv="$ibv|create_qp|destroy_qp|modify_qp|query_qp|qp_to_qp_ex|get_async_event|ack_async_event"
ibv="$ibv|create_comp_channel|destroy_comp_channel|get_cq_event|ack_cq_events|resize_cq|wc_status_str"
mlx5dv='is_supported|query_device|init_obj|create_cq|create_qp|create_wq|get_clock_info|devx_general_cmd'

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
echo '#include <infiniband/mlx5dv.h>' >"$work/verbs.h"

# The pthread types come from libc, because their sizes differ between CPUs.
"${BINDGEN:-bindgen}" "$work/verbs.h" --output src/verbs/bindings.rs \
    --rust-target 1.88 --rust-edition 2024 --use-core --no-layout-tests --no-doc-comments \
    --with-derive-default --no-derive-debug --no-prepend-enum-name --wrap-unsafe-ops \
    --dynamic-loading Api --dynamic-link-require-all \
    --allowlist-function "ibv_($ibv)|_ibv_query_gid_ex|mlx5dv_($mlx5dv)" \
    --allowlist-type 'verbs_context|ibv_qp_ex|ibv_(access|send|wc)_flags|ibv_create_cq_(wc|attr)_flags' \
    --allowlist-type 'ibv_(qp|cq)_init_attr_mask|ibv_qp_attr_mask|ibv_qp_create_send_ops_flags' \
    --allowlist-type 'mlx5dv_(context_flags|obj_type|qp_create_flags|(qp|cq)_init_attr_mask)' \
    --allowlist-type 'ibv_(srq|xrcd)_init_attr_mask|ibv_srq_type|ibv_rereg_mr_flags|ibv_srq_attr_mask|ibv_parent_domain_init_attr_mask|mlx5dv_wq_init_attr.*' \
    --allowlist-type 'mlx5dv_(context_comp_mask|clock_info)|ibv_wq_(attr|init_attr)_mask|ibv_raw_packet_caps' \
    --allowlist-type 'ibv_flow_(spec_eth|attr|flags)|ibv_rx_hash_function_flags|ibv_device_cap_flags|ibv_values_mask' \
    --allowlist-item 'IBV_LINK_LAYER_.*|ibv_gid_type|ib_uverbs_query_port_flags' \
    --blocklist-type 'pthread_.*|__pthread.*|__atomic_wide.*' \
    --raw-line 'use libc::{pthread_cond_t, pthread_mutex_t};'
rustfmt --edition 2024 src/verbs/bindings.rs
