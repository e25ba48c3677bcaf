# ringbell_device.cuh. Only test-gpu-kernels needs a GPU. tests/device/check.sh has each check.

.PHONY: test-device test-device-quick device-constants device-tools test-gpu-kernels

TESTS += test-device-quick

DEVICE_DIR := $(abspath $(TARGET_DIR))/device
NVIDIA_DIR := $(abspath $(TARGET_DIR))/nvidia
PINNED_CUDA := $(NVIDIA_DIR)/toolkit/nvidia/cu13
GPUNETIO := nvidia/nccl/include/nccl_device/gin/gdaki/doca_gpunetio
DEVICE = WORK=$(DEVICE_DIR) DRIVER=$(GPU_DIR) LIBRARY=$(LIBRARY_DIR)/libringbell.a \
	RINGBELL=$(TARGET_DIR)/debug/ringbell CUDA=$(PINNED_CUDA)
DEVICE_CHECKS = for check in $(1); do $(DEVICE) tests/device/check.sh $$check || exit; done

$(GPU_DIR)/libcuda.so: tests/stand_in_cuda/kernels.c

# Copies the library's constants into the header.
device-constants:
	$(DEVICE) tests/device/check.sh constants write

test-device-quick: gpu-programs $(GPU_DIR)/libcuda.so
	$(call DEVICE_CHECKS,constants host-compilers bytes protocol kernels)

device-tools:
ifneq ($(DEPS),skip)
	scripts/install-deps.sh python3-pip spin unzip
endif

# The counts and the list of fences are those of this compiler.
$(PINNED_CUDA): | device-tools
	python3 -m pip install --quiet --no-deps --upgrade --target $(NVIDIA_DIR)/toolkit \
		$(patsubst %,nvidia-%==13.0.88,cuda-nvcc cuda-crt cuda-nvrtc nvvm) nvidia-cuda-runtime==13.0.96 \
		nvidia-cuda-cccl==13.0.85 nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76

# The peer's headers, which come with NCCL.
$(NVIDIA_DIR)/$(GPUNETIO): | device-tools
	python3 -m pip download --quiet --no-deps --dest $(NVIDIA_DIR) nvidia-nccl-cu13==2.32.7
	cd $(NVIDIA_DIR) && unzip -qo nvidia_nccl*.whl '$(GPUNETIO)/*' && rm nvidia_nccl*.whl

test-device: test-device-quick $(PINNED_CUDA) $(NVIDIA_DIR)/$(GPUNETIO)
	$(call DEVICE_CHECKS,compilers gpu-programs orderings 'counts $(NVIDIA_DIR)/$(GPUNETIO)' model faults example races)
	$(DEVICE) tests/device/weaken.sh

# The machine's own nvcc suits its driver, if it has one.
OWN_CUDA := $(patsubst %/bin/nvcc,%,$(shell command -v nvcc))
ON_NIC = $(if $(RINGBELL_TEST_DEVICE),,$(GPU_SIM))

test-gpu: test-gpu-kernels
test-gpu-kernels: gpu-programs $(if $(OWN_CUDA),,$(PINNED_CUDA))
	$(DEVICE) $(if $(OWN_CUDA),CUDA=$(OWN_CUDA)) tests/device/check.sh gpu-programs native
	$(ON_NIC) $(DEVICE_DIR)/gpu-kernels
	RINGBELL_RINGER=cpu $(ON_NIC) $(DEVICE_DIR)/gpu-all_to_all 2
	$(ON_NIC) $(DEVICE_DIR)/gpu-all_to_all 2
