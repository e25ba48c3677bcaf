/*
 * The verbs datapath calls, on ringbell.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Attaching a CQ, QP or SRQ takes over all posting and polling on it: the calls below, their
 * namesakes in verbs.h, ibv_bind_mw, the ibv_wr_* calls and those of an extended CQ. They keep the
 * signatures and behaviour of verbs. Any other object goes on through libibverbs.
 *
 * To swap a whole source file, define RINGBELL_REPLACE_VERBS before including this. Its calls that
 * create, register, modify, resize and destroy then mean the ones here, and so do those of librdmacm.
 *
 * - Locking. Calls are as thread-safe as verbs, unless the object is attached with
 *   RINGBELL_IBV_SINGLE_THREADED. Nothing else may use an object while it is attached or detached.
 * - Reset and destroy. Use the calls here for every QP of an attached CQ, attached or not. They
 *   remove the QP's completions from the CQ, which libmlx5 no longer does.
 * - A CQ may have QPs that are not attached. Their completions come in order with the others, and
 *   cost more than under libmlx5 alone.
 * - Every QP of an attached SRQ must be attached or created by a call here, after the SRQ.
 * - Create a raw Ethernet QP with a call here if it shares a CQ with attached QPs.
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
// the register gets 8-byte stores under a lock, and libmlx5 must not post to it from another thread.
#define RINGBELL_IBV_BLUEFLAME 2

// The CPU cannot write the region, which has no address in this process: a dma-buf, for one.
#define RINGBELL_IBV_DEVICE_MEMORY 4

// Takes over polling, at any time. A CQ that reports tag matching, VLANs, flow tags or wall-clock
// times is then slower to poll than under libmlx5.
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

// Whether ringbell posts for the QP.
RINGBELL_API bool ringbell_ibv_is_attached(struct ibv_qp *qp);

// Tells of a region that may be GPU memory, or whose `iova` is not its address. libmlx5 crashes when
// a small payload for such a region comes inside a CQE. With this, QPs that are created later get
// none there. For earlier ones it goes through a mapping or the CUDA driver, or the request fails.
RINGBELL_API ringbell_result ringbell_ibv_attach_mr(struct ibv_mr *mr, uint64_t iova, unsigned flags);

// Call it before ibv_dereg_mr, which gives the key to the next region. ringbell_ibv_dereg_mr does both.
RINGBELL_API ringbell_result ringbell_ibv_detach_mr(struct ibv_mr *mr);

// These register memory, and attach the region.
RINGBELL_API struct ibv_mr *ringbell_ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length,
                                                     uint64_t iova, unsigned access);
RINGBELL_API struct ibv_mr *ringbell_ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                                       uint64_t iova, int fd, int access);
RINGBELL_API int ringbell_ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr,
                                       size_t length, int access);

// As ringbell_ibv_reg_mr_iova, for a region that the NIC knows by its pointer.
static inline struct ibv_mr *ringbell_ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, unsigned access)
{
    return ringbell_ibv_reg_mr_iova(pd, addr, length, (uintptr_t)addr, access);
}

// These create a CQ that is attached by its first QP or its first poll, whatever other threads are
// doing with it. It stays with libmlx5 if that drives all the QPs that it has by its first poll.
RINGBELL_API struct ibv_cq *ringbell_ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                                                   struct ibv_comp_channel *channel, int comp_vector);
RINGBELL_API struct ibv_cq_ex *ringbell_ibv_create_cq_ex(struct ibv_context *context,
                                                         struct ibv_cq_init_attr_ex *attr);

// These create a QP on a BlueFlame register that libmlx5 never rings, and attach it and its CQs. The
// domain is a plain one: for a QP in a thread domain of your own, use ringbell_ibv_attach_qp. Locks
// are dropped under MLX5_SINGLE_THREADED=1. A QP that cannot be attached, such as one of another
// device or transport, stays with its provider: ringbell_ibv_is_attached tells.
RINGBELL_API struct ibv_qp *ringbell_ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr);
RINGBELL_API struct ibv_qp *ringbell_ibv_create_qp_ex(struct ibv_context *context,
                                                      struct ibv_qp_init_attr_ex *attr);

// As those, for a QP that another library must create. `create` makes it from `attr`, whose domain may
// be replaced meanwhile, and may make CQs that `attr` lacks. It is called again if its QP was destroyed.
RINGBELL_API struct ibv_qp *ringbell_ibv_create_qp_by(
    struct ibv_qp *(*create)(void *argument, struct ibv_qp_init_attr_ex *attr), void *argument,
    struct ibv_qp_init_attr_ex *attr);

// These take any object. The last four also detach it, if it is attached and the call succeeds.
RINGBELL_API int ringbell_ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask);
RINGBELL_API int ringbell_ibv_resize_cq(struct ibv_cq *cq, int cqe);
RINGBELL_API int ringbell_ibv_destroy_qp(struct ibv_qp *qp);
RINGBELL_API int ringbell_ibv_destroy_cq(struct ibv_cq *cq);
RINGBELL_API int ringbell_ibv_destroy_srq(struct ibv_srq *srq);
RINGBELL_API int ringbell_ibv_dereg_mr(struct ibv_mr *mr);

// The same as ibv_post_send, which reaches ringbell once the QP is attached.
static inline int ringbell_ibv_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr,
                                         struct ibv_send_wr **bad_wr)
{
    return ibv_post_send(qp, wr, bad_wr);
}

// The same as ibv_post_recv, which reaches ringbell once the QP is attached.
static inline int ringbell_ibv_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr,
                                         struct ibv_recv_wr **bad_wr)
{
    return ibv_post_recv(qp, wr, bad_wr);
}

// The same as ibv_post_srq_recv, which reaches ringbell once the SRQ is attached.
static inline int ringbell_ibv_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr,
                                             struct ibv_recv_wr **bad_wr)
{
    return ibv_post_srq_recv(srq, wr, bad_wr);
}

// The same as ibv_poll_cq, which reaches ringbell once the CQ is attached.
static inline int ringbell_ibv_poll_cq(struct ibv_cq *cq, int num_entries, struct ibv_wc *wc)
{
    return ibv_poll_cq(cq, num_entries, wc);
}

// The same as ibv_req_notify_cq, which reaches ringbell once the CQ is attached.
static inline int ringbell_ibv_req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    return ibv_req_notify_cq(cq, solicited_only);
}

#ifdef __cplusplus
}
#endif

#ifdef RINGBELL_REPLACE_VERBS
// librdmacm calls libibverbs by itself. A program that uses none of these need not link it.
#if defined __has_include
#if __has_include(<rdma/rdma_cma.h>)
#include <rdma/rdma_cma.h>

static inline struct ibv_qp *ringbell_rdma_make_qp_(void *argument, struct ibv_qp_init_attr_ex *attr)
{
    struct rdma_cm_id *id = (struct rdma_cm_id *)argument;
    id->qp = NULL;
    return rdma_create_qp_ex(id, attr) ? NULL : id->qp;
}

static inline int ringbell_rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_pd *before = id->pd;
    if (id->qp)
        return rdma_create_qp_ex(id, attr);
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd) {
        attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
        attr->pd = id->pd;
    }
    id->qp = ringbell_ibv_create_qp_by(ringbell_rdma_make_qp_, id, attr);
    id->pd = id->qp ? id->qp->pd : before;
    return id->qp ? 0 : -1;
}

static inline int ringbell_rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd,
                                          struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex whole;
    int result;
    memset(&whole, 0, sizeof whole);
    memcpy(&whole, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    whole.comp_mask = IBV_QP_INIT_ATTR_PD;
    whole.pd = pd;
    result = ringbell_rdma_create_qp_ex(id, &whole);
    memcpy(attr, &whole, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    return result;
}

// The CQs and channels of an id are those that librdmacm made for its QP.
static inline void ringbell_rdma_destroy_qp(struct rdma_cm_id *id)
{
    ringbell_ibv_destroy_qp(id->qp);
    id->qp = NULL;
    if (id->qp_type == IBV_QPT_XRC_RECV && id->srq)
        return;
    if (id->recv_cq) {
        if (id->send_cq && id->send_cq != id->recv_cq)
            ringbell_ibv_destroy_cq(id->send_cq);
        ringbell_ibv_destroy_cq(id->recv_cq);
        id->send_cq = id->recv_cq = NULL;
    }
    if (id->recv_cq_channel) {
        if (id->send_cq_channel && id->send_cq_channel != id->recv_cq_channel)
            ibv_destroy_comp_channel(id->send_cq_channel);
        ibv_destroy_comp_channel(id->recv_cq_channel);
        id->send_cq_channel = id->recv_cq_channel = NULL;
    }
}

static inline void ringbell_rdma_destroy_ep(struct rdma_cm_id *id)
{
    if (id->qp)
        ringbell_rdma_destroy_qp(id);
    rdma_destroy_ep(id);
}

// A listener keeps `attr`, for rdma_get_request.
static inline int ringbell_rdma_create_ep(struct rdma_cm_id **id, struct rdma_addrinfo *res,
                                          struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct rdma_cm_id *made;
    if (!attr || res->ai_flags & RAI_PASSIVE)
        return rdma_create_ep(id, res, pd, attr);
    if (rdma_create_ep(&made, res, pd, NULL))
        return -1;
    attr->qp_type = (enum ibv_qp_type)res->ai_qp_type;
    if (ringbell_rdma_create_qp(made, pd, attr)) {
        int cause = errno;
        rdma_destroy_ep(made);
        errno = cause;
        return -1;
    }
    *id = made;
    return 0;
}

// The QP that librdmacm makes here is on a register of libmlx5's. No peer knows of it yet, so a twin
// on the same CQs takes its place. If no twin can be attached, it stays.
static inline int ringbell_rdma_get_request(struct rdma_cm_id *listener, struct rdma_cm_id **id)
{
    struct ibv_qp_init_attr attr;
    struct ibv_qp_attr state;
    struct rdma_cm_id before;
    if (rdma_get_request(listener, id))
        return -1;
    before = **id;
    if (!before.qp || ibv_query_qp(before.qp, &state, IBV_QP_CAP, &attr))
        return 0;
    // A failure would destroy the CQs that the id owns.
    (*id)->qp = NULL;
    (*id)->send_cq = (*id)->recv_cq = NULL;
    (*id)->send_cq_channel = (*id)->recv_cq_channel = NULL;
    if (!ringbell_rdma_create_qp(*id, before.qp->pd, &attr) && ringbell_ibv_is_attached((*id)->qp)) {
        ringbell_ibv_destroy_qp(before.qp);
    } else {
        if ((*id)->qp)
            ringbell_ibv_destroy_qp((*id)->qp);
        (*id)->qp = before.qp;
    }
    (*id)->send_cq = before.send_cq;
    (*id)->recv_cq = before.recv_cq;
    (*id)->send_cq_channel = before.send_cq_channel;
    (*id)->recv_cq_channel = before.recv_cq_channel;
    return 0;
}

#define rdma_create_qp ringbell_rdma_create_qp
#define rdma_create_qp_ex ringbell_rdma_create_qp_ex
#define rdma_create_ep ringbell_rdma_create_ep
#define rdma_get_request ringbell_rdma_get_request
#define rdma_destroy_qp ringbell_rdma_destroy_qp
#define rdma_destroy_ep ringbell_rdma_destroy_ep
#endif
#endif

#define ibv_create_cq ringbell_ibv_create_cq
#define ibv_create_cq_ex ringbell_ibv_create_cq_ex
#define ibv_create_qp ringbell_ibv_create_qp
#define ibv_create_qp_ex ringbell_ibv_create_qp_ex
#define ibv_modify_qp ringbell_ibv_modify_qp
#define ibv_resize_cq ringbell_ibv_resize_cq
#define ibv_destroy_qp ringbell_ibv_destroy_qp
#define ibv_destroy_cq ringbell_ibv_destroy_cq
#define ibv_destroy_srq ringbell_ibv_destroy_srq
#undef ibv_reg_mr
#undef ibv_reg_mr_iova
#define ibv_reg_mr ringbell_ibv_reg_mr
#define ibv_reg_mr_iova ringbell_ibv_reg_mr_iova
#define ibv_reg_mr_iova2 ringbell_ibv_reg_mr_iova
#define ibv_reg_dmabuf_mr ringbell_ibv_reg_dmabuf_mr
#define ibv_rereg_mr ringbell_ibv_rereg_mr
#define ibv_dereg_mr ringbell_ibv_dereg_mr
#endif

#endif
