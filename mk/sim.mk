# Targets of the software ConnectX. Run them from the repository root.

BINDGEN ?= bindgen
MICROMAMBA ?= micromamba
SIM_CONDA := $(abspath $(or $(CARGO_TARGET_DIR),target))/sim-conda-forge

.PHONY: sim-bindings bench-sim test-sim-conda test-profiles

TESTS += test-profiles

# Without the examples the dependencies would get other features, and be built again.
test-profiles:
	cargo build --workspace --features ringbell/verbs --lib --bins --examples
	tests/packaging/profiles.sh $(TARGET_DIR)/debug

bench-sim:
	cargo bench --package ringbell-cli --bench sim

# The tests of `ringbell sim` again, on a recent rdma-core, UCX and libfabric. perftest, fi_pingpong and MPI stay the
# system's, and load those libraries.
test-sim-conda: $(SIM_CONDA)/lib/libfabric.so.1
	RDMA_PREFIX=$(SIM_CONDA) cargo test --package ringbell-cli --test sim -- --include-ignored

$(SIM_CONDA)/lib/libfabric.so.1:
	@command -v $(MICROMAMBA) >/dev/null || { echo "this needs micromamba: https://mamba.readthedocs.io" >&2; exit 1; }
	$(MICROMAMBA) create --yes --quiet --prefix $(SIM_CONDA) --override-channels --channel conda-forge rdma-core=65 ucx=1.22 libfabric=2.6

# Needs bindgen-cli, clang and the kernel's headers (linux-libc-dev).
sim-bindings:
	$(BINDGEN) crates/sim/src/verbs/kernel_abi.h -o crates/sim/src/verbs/kernel_bindings.rs \
		--rust-target 1.85 --rust-edition 2024 --use-core --with-derive-default --no-layout-tests --no-doc-comments \
		--no-prepend-enum-name --no-derive-debug \
		--allowlist-type 'ib_uverbs_(ex_)?(get_context|query_(device|port|qp|srq)|(de)?alloc_pd|(re|de)?reg_mr)(_resp)?' \
		--allowlist-type 'ib_uverbs_(ex_)?(create|destroy|modify|resize)_(comp_channel|cq|qp|x?srq|ah)(_resp)?' \
		--allowlist-type 'ib_uverbs_(alloc_mw(_resp)?|open_xrcd|ex_(create|modify)_wq(_resp)?)|mlx5_ib_create_wq' \
		--allowlist-type 'ib_uverbs_(ioctl_hdr|write_cmds|ex_create_cq_flags|access_flags|qp_type|device_cap_flags)' \
		--allowlist-type 'uverbs_(default_objects|methods_device|methods_mr|attrs_reg_dmabuf_mr_cmd_attr_ids|attrs_invoke_write_cmd_attr_ids)' \
		--allowlist-type 'mlx5_ib_(alloc_ucontext_(req_v2|resp|resp_mask)|alloc_uctx_v2_flags|alloc_pd_resp|query_device_resp)' \
		--allowlist-type 'mlx5_ib_((create|modify|resize)_(cq|qp|srq|ah)(_resp|_flags)?|clock_info|mmap_cmd)' \
		--allowlist-type 'mlx5_ib_(objects|uar_.*)|mlx5_user_cmds_supp_uhw' \
		--allowlist-type 'rdma_ucm_(cmd_hdr|(create|destroy|migrate)_id|(bind|resolve)_ip|connect|accept|reject|port_space)' \
		--allowlist-type 'rdma_ucm_(query|query_route_resp|init_qp_attr|event_resp|set_option)|ib_uverbs_qp_attr' \
		--allowlist-var 'RDMA_USER_CM_CMD_.*' \
		--allowlist-var 'IB_USER_VERBS_EX_CMD_MODIFY_CQ' \
		--allowlist-var 'UVERBS_ATTR_(UHW_.*|F_.*)|MLX5_QP_FLAG_.*|IB_USER_VERBS_CMD_FLAG_EXTENDED|RDMA_IOCTL_MAGIC'
	rustfmt --edition 2024 crates/sim/src/verbs/kernel_bindings.rs
