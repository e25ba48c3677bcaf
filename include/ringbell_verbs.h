/*
 * The verbs datapath calls, on ringbell.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Attaching a CQ, QP or SRQ takes over all posting and polling on it: the calls below, their
 * namesakes in verbs.h, ibv_bind_mw, the ibv_wr_* calls and those of an extended CQ. They keep the
 * signatures and behaviour of verbs. Any other object goes on through libibverbs.
 *
 * To swap a whole source file, define RINGBELL_REPLACE_VERBS before including this. Its calls that
 * create, modify, resize and destroy then mean the ones here.
 *
 * - Locking. Calls are as thread-safe as verbs, unless the object is attached with
 *   RINGBELL_IBV_SINGLE_THREADED. Nothing else may use an object while it is attached or detached.
 * - Reset and destroy. Use the calls here for every QP of an attached CQ, attached or not. They
 *   remove the QP's completions from the CQ, which libmlx5 no longer does.
 * - A CQ may have QPs that are not attached. Their completions come in order with the others, and
 *   cost more than under libmlx5 alone.
 * - Every QP of an attached SRQ must be attached, after the SRQ.
 *
 * ringbell_last_error() gives the cause of a failure. Under `ringbell run`, which takes over all
 * that it can, attaching and detaching do nothing.
 */
#ifndef RINGBELL_VERBS_H
#define RINGBELL_VERBS_H

#include <infiniband/verbs.h>
#include <ringbell.h>

#ifdef __cplusplus
extern "C" {
#endif

// One thread at a time uses the object, so it takes no lock. With RINGBELL_IBV_BLUEFLAME, that holds
// for all the QPs of its register together, as in a thread domain.
#define RINGBELL_IBV_SINGLE_THREADED 1

// Only attached QPs ring this QP's doorbell register, so lone requests go by BlueFlame. Without it
// the register gets 8-byte stores, and libmlx5 must not post to it from another thread.
#define RINGBELL_IBV_BLUEFLAME 2

// The CPU cannot write the region, which has no address in this process: a dma-buf, for one.
#define RINGBELL_IBV_DEVICE_MEMORY 4

// Takes over polling, at any time. A CQ that reports tag matching, VLANs, flow tags or wall-clock
// times is refused.
RINGBELL_API ringbell_result ringbell_ibv_attach_cq(struct ibv_cq *cq, unsigned flags);

// Gives the CQ and its waiting completions back to libmlx5. Its QPs must be detached first.
RINGBELL_API ringbell_result ringbell_ibv_detach_cq(struct ibv_cq *cq);

// Takes over posting to a basic SRQ that has never been posted to.
RINGBELL_API ringbell_result ringbell_ibv_attach_srq(struct ibv_srq *srq, unsigned flags);

// Parts with an SRQ whose QPs are gone. It can then only be destroyed.
RINGBELL_API ringbell_result ringbell_ibv_detach_srq(struct ibv_srq *srq);

// Takes over posting to an RC, UC or UD QP whose CQs are attached. It must not have been posted to
// since its creation or its last reset, nor have been created with mlx5dv operations.
RINGBELL_API ringbell_result ringbell_ibv_attach_qp(struct ibv_qp *qp, unsigned flags);

// Resets the QP and gives it back to libmlx5. One from ringbell_ibv_create_qp can only be destroyed.
RINGBELL_API ringbell_result ringbell_ibv_detach_qp(struct ibv_qp *qp);

RINGBELL_API bool ringbell_ibv_is_attached(struct ibv_qp *qp);

// Tells of a region that may be GPU memory, or whose `iova` is not its address. libmlx5 crashes when
// a small payload for such a region comes inside a CQE. With this, QPs that are created later get
// none there. For earlier ones it goes through the CUDA driver, or the request fails.
RINGBELL_API ringbell_result ringbell_ibv_attach_mr(struct ibv_mr *mr, uint64_t iova, unsigned flags);

// Call it before ibv_dereg_mr.
RINGBELL_API ringbell_result ringbell_ibv_detach_mr(struct ibv_mr *mr);

// These create a QP on a BlueFlame register that libmlx5 never rings, and attach it and its CQs. The
// domain is a plain one: for a QP in a thread domain of your own, use ringbell_ibv_attach_qp. Locks
// are dropped under MLX5_SINGLE_THREADED=1. A QP that cannot be attached, such as one of another
// device or transport, is created by libibverbs: ringbell_ibv_is_attached tells.
RINGBELL_API struct ibv_qp *ringbell_ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr);
RINGBELL_API struct ibv_qp *ringbell_ibv_create_qp_ex(struct ibv_context *context,
                                                      struct ibv_qp_init_attr_ex *attr);

// These take any object. The last three detach it first, if it is attached.
RINGBELL_API int ringbell_ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask);
RINGBELL_API int ringbell_ibv_resize_cq(struct ibv_cq *cq, int cqe);
RINGBELL_API int ringbell_ibv_destroy_qp(struct ibv_qp *qp);
RINGBELL_API int ringbell_ibv_destroy_cq(struct ibv_cq *cq);
RINGBELL_API int ringbell_ibv_destroy_srq(struct ibv_srq *srq);

static inline int ringbell_ibv_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr,
                                         struct ibv_send_wr **bad_wr)
{
    return ibv_post_send(qp, wr, bad_wr);
}

static inline int ringbell_ibv_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr,
                                         struct ibv_recv_wr **bad_wr)
{
    return ibv_post_recv(qp, wr, bad_wr);
}

static inline int ringbell_ibv_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr,
                                             struct ibv_recv_wr **bad_wr)
{
    return ibv_post_srq_recv(srq, wr, bad_wr);
}

static inline int ringbell_ibv_poll_cq(struct ibv_cq *cq, int num_entries, struct ibv_wc *wc)
{
    return ibv_poll_cq(cq, num_entries, wc);
}

static inline int ringbell_ibv_req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    return ibv_req_notify_cq(cq, solicited_only);
}

#ifdef RINGBELL_REPLACE_VERBS
#define ibv_create_qp ringbell_ibv_create_qp
#define ibv_create_qp_ex ringbell_ibv_create_qp_ex
#define ibv_modify_qp ringbell_ibv_modify_qp
#define ibv_resize_cq ringbell_ibv_resize_cq
#define ibv_destroy_qp ringbell_ibv_destroy_qp
#define ibv_destroy_cq ringbell_ibv_destroy_cq
#define ibv_destroy_srq ringbell_ibv_destroy_srq
#endif

#ifdef __cplusplus
}
#endif

#endif
