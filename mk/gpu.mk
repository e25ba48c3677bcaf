# GPU regions. `make test` runs their tests on a stand-in libcuda.

.PHONY: test-gpu test-gpu-from-c test-gpu-verbs test-gpu-transfers gpu-programs

TESTS += test-gpu-from-c test-gpu-verbs test-gpu-transfers

GPU_DIR := $(abspath $(TARGET_DIR))/gpu
GPU_SIM = $(TARGET_DIR)/debug/ringbell sim --fabric gpu-$$$$ --
# Only a library that is preloaded sees `mmap`.
STAND_IN = LD_LIBRARY_PATH=$(GPU_DIR) LD_PRELOAD=$(GPU_DIR)/libcuda.so

$(GPU_DIR)/libcuda.so: tests/stand_in_cuda/libcuda.c tests/stand_in_cuda/mappings.c
	mkdir -p $(@D)
	$(CC) -shared -fPIC -Wall -Wextra -Werror -Wl,-soname,libcuda.so.1 -o $@ $<
	ln -sf libcuda.so $@.1
	ln -sf libcuda.so $(@D)/libgdrapi.so.2

gpu-programs: library
	cargo build --workspace --features ringbell/verbs --bins --examples
	mkdir -p $(GPU_DIR)
	$(CC) -Wall -Wextra -Werror -Iinclude -o $(GPU_DIR)/from_c tests/cuda/from_c.c \
		$(LIBRARY_DIR)/libringbell.a -lpthread -ldl
	$(CC) -Wall -Wextra -Werror -o $(GPU_DIR)/verbs_user tests/cuda/verbs_user.c -libverbs -ldl
	$(CC) -Wall -Wextra -Werror -Iinclude -DRINGBELL_REPLACE_VERBS -include ringbell_verbs.h -o $(GPU_DIR)/swapped \
		tests/cuda/verbs_user.c -L$(LIBRARY_DIR) -Wl,-rpath,$(LIBRARY_DIR) -lringbell -libverbs -ldl

test-gpu-from-c: gpu-programs $(GPU_DIR)/libcuda.so
	for machine in any ordering=0 ordering=100 'dma_buf=0 host_flush=0' 'dma_buf=0 peermem=0' \
		'mmap=1 cuMemcpyAsync=1' 'gdrdrv=1 cuMemcpyAsync=1' gpus=0 cuInit=34 cuMemAlloc_v2=1; do \
		$(STAND_IN) STAND_IN_CUDA="$$machine" $(GPU_SIM) $(GPU_DIR)/from_c "$$machine" || exit; \
	done

UNDER_RUN = $(GPU_SIM) $(TARGET_DIR)/debug/ringbell run -- $(GPU_DIR)/verbs_user
SWAPPED = $(GPU_SIM) $(GPU_DIR)/swapped

# Status 139 is libmlx5's crash, and 2 a completion with an error. With cuMemcpyAsync=1 the driver cannot copy.
test-gpu-verbs: gpu-programs $(GPU_DIR)/libcuda.so
	ulimit -c 0; $(STAND_IN) $(GPU_SIM) $(GPU_DIR)/verbs_user memory-first; test $$? = 139
	set -e; for program in "$(UNDER_RUN)" "$(SWAPPED)"; do \
		on() { echo "$$program $$2, on '$$1'"; $(STAND_IN) STAND_IN_CUDA="$$1" $$program $$2; }; \
		fails() { status=0; on "$$@" 2>$(GPU_DIR)/said || status=$$?; test $$status = 2; \
			grep -q 'register device memory before creating the QP' $(GPU_DIR)/said; }; \
		for memory in pointer dma-buf-at-0; do on cuMemcpyAsync=1 "memory-first $$memory"; done; \
		for machine in '' 'mmap=1 cuMemcpyAsync=1' 'gdrdrv=1 cuMemcpyAsync=1'; do \
			for memory in pointer dma-buf reregistered; do on "$$machine" "qp-first $$memory"; done; \
			fails "$$machine" 'qp-first deregistered'; \
		done; \
		on mmap=1 'qp-first dma-buf-at-0'; \
		fails '' 'qp-first dma-buf-at-0'; \
		fails cuMemcpyAsync=1 qp-first; \
	done

GPU_TRANSFERS = sh -ec '$(TARGET_DIR)/debug/examples/kv_cache >$(GPU_DIR)/said; \
	grep -c "the cache is on" $(GPU_DIR)/said | grep -x 2; grep "verified 100000 pages" $(GPU_DIR)/said; \
	$(TARGET_DIR)/debug/ringbell selftest --use_cuda 0'

test-gpu-transfers: gpu-programs $(GPU_DIR)/libcuda.so
	$(STAND_IN) $(subst --fabric,--profile two-devices --fabric,$(GPU_SIM)) $(GPU_TRANSFERS)
	grep 'over 2 NICs' $(GPU_DIR)/said

# Needs an NVIDIA GPU. The NIC is the sim, unless RINGBELL_TEST_DEVICE names a real one.
test-gpu: gpu-programs
	cargo test --package ringbell --features cuda --test cuda -- --ignored --skip cpu_access
	$(if $(RINGBELL_TEST_DEVICE),,$(GPU_SIM)) $(GPU_DIR)/from_c
	$(UNDER_RUN) memory-first
	$(SWAPPED) memory-first
	set -e; for route in dma-buf gdrcopy driver; do \
		export RINGBELL_CPU_ROUTE=$$route; \
		cargo test --package ringbell --features cuda --test cuda cpu_access -- --ignored --nocapture; \
		$(UNDER_RUN) qp-first; \
		$(SWAPPED) qp-first; \
	done
	$(if $(RINGBELL_TEST_DEVICE),,$(GPU_SIM)) $(GPU_TRANSFERS)
