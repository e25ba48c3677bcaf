# GPU regions. `make test` runs their tests on a stand-in libcuda.

.PHONY: test-gpu test-gpu-from-c test-gpu-under-run test-gpu-transfers gpu-programs

TESTS += test-gpu-from-c test-gpu-under-run test-gpu-transfers

GPU_DIR := $(abspath $(TARGET_DIR))/gpu
GPU_SIM = $(TARGET_DIR)/debug/ringbell sim --fabric gpu-$$$$ --
STAND_IN = LD_LIBRARY_PATH=$(GPU_DIR)

$(GPU_DIR)/libcuda.so: tests/stand_in_cuda/libcuda.c
	mkdir -p $(@D)
	$(CC) -shared -fPIC -Wall -Wextra -Werror -Wl,-soname,libcuda.so.1 -o $@ $<
	ln -sf libcuda.so $@.1

gpu-programs: library
	cargo build --workspace --features ringbell/verbs --bins --examples
	mkdir -p $(GPU_DIR)
	$(CC) -Wall -Wextra -Werror -Iinclude -o $(GPU_DIR)/from_c tests/cuda/from_c.c \
		$(LIBRARY_DIR)/libringbell.a -lpthread -ldl
	$(CC) -Wall -Wextra -Werror -o $(GPU_DIR)/verbs_user tests/cuda/verbs_user.c -libverbs -ldl

test-gpu-from-c: gpu-programs $(GPU_DIR)/libcuda.so
	for machine in any ordering=0 ordering=100 'dma_buf=0 host_flush=0' 'dma_buf=0 peermem=0' \
		gpus=0 cuInit=34 cuMemAlloc_v2=1; do \
		$(STAND_IN) STAND_IN_CUDA="$$machine" $(GPU_SIM) $(GPU_DIR)/from_c "$$machine" || exit; \
	done

UNDER_RUN = $(GPU_SIM) $(TARGET_DIR)/debug/ringbell run -- $(GPU_DIR)/verbs_user

# Status 139 is libmlx5's crash, and 2 a completion with an error.
test-gpu-under-run: gpu-programs $(GPU_DIR)/libcuda.so
	ulimit -c 0; $(STAND_IN) $(GPU_SIM) $(GPU_DIR)/verbs_user memory-first; test $$? = 139
	$(STAND_IN) STAND_IN_CUDA=cuMemcpyAsync=1 $(UNDER_RUN) memory-first
	$(STAND_IN) $(UNDER_RUN) qp-first
	$(STAND_IN) STAND_IN_CUDA=cuMemcpyAsync=1 $(UNDER_RUN) qp-first 2>$(GPU_DIR)/said; test $$? = 2
	grep 'register device memory before creating the QP' $(GPU_DIR)/said

GPU_TRANSFERS = sh -ec '$(TARGET_DIR)/debug/examples/kv_cache >$(GPU_DIR)/said; \
	grep -c "the cache is on" $(GPU_DIR)/said | grep -x 2; grep "verified 100000 pages" $(GPU_DIR)/said; \
	$(TARGET_DIR)/debug/ringbell selftest --use_cuda 0'

test-gpu-transfers: gpu-programs $(GPU_DIR)/libcuda.so
	$(STAND_IN) $(subst --fabric,--profile two-devices --fabric,$(GPU_SIM)) $(GPU_TRANSFERS)
	grep 'over 2 NICs' $(GPU_DIR)/said

# Needs an NVIDIA GPU. The NIC is the sim, unless RINGBELL_TEST_DEVICE names a real one.
test-gpu: gpu-programs
	cargo test --package ringbell --features cuda --test cuda -- --ignored
	$(if $(RINGBELL_TEST_DEVICE),,$(GPU_SIM)) $(GPU_DIR)/from_c
	$(UNDER_RUN) memory-first
	$(UNDER_RUN) qp-first
	$(if $(RINGBELL_TEST_DEVICE),,$(GPU_SIM)) $(GPU_TRANSFERS)
