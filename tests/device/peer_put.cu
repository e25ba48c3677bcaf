// The same put by GPUNetIO's low-level calls, with its ringer and its kind of CQ fixed.
#include <doca_gpunetio_device.h>

extern "C" __global__ void put(doca_gpu_dev_verbs_qp *qp, doca_gpu_dev_verbs_addr from, doca_gpu_dev_verbs_addr to, unsigned bytes)
{
    constexpr auto shared = DOCA_GPUNETIO_VERBS_RESOURCE_SHARING_MODE_GPU;
    constexpr auto ringer = DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB;
    uint64_t at = doca_gpu_dev_verbs_reserve_wq_slots<shared, DOCA_GPUNETIO_VERBS_QP_SQ, DOCA_GPUNETIO_VERBS_CQ_64B>(qp, 1);
    doca_gpu_dev_verbs_wqe_prepare_write(qp, doca_gpu_dev_verbs_get_wqe_ptr(qp, at), at, DOCA_GPUNETIO_IB_MLX5_OPCODE_RDMA_WRITE,
                                         DOCA_GPUNETIO_IB_MLX5_WQE_CTRL_CQ_UPDATE, 0, to.addr, to.key, from.addr, from.key, bytes);
    doca_gpu_dev_verbs_mark_wqes_ready<shared, DOCA_GPUNETIO_VERBS_QP_SQ, DOCA_GPUNETIO_VERBS_READY_MODE_ATOMIC_CAS, ringer>(qp, at, at);
    // Marking them ready has fenced.
    doca_gpu_dev_verbs_submit<shared, DOCA_GPUNETIO_VERBS_SYNC_SCOPE_THREAD, ringer>(qp, at + 1);
}
