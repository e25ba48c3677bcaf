// Writes a message from one region into another, through a QP that is connected to itself.
//
//     cc first_write.c $(pkg-config --cflags --libs ringbell) -o first_write
//     ringbell sim -- ./first_write

#include "example.h"
#include <string.h>

int main(void)
{
    static const char message[] = "written straight into your memory";

    ringbell_device *device;
    ringbell_cq *cq;
    ringbell_qp *qp;
    SET_UP(ringbell_device_open(NULL, &device));
    SET_UP(ringbell_cq_create(device, 256, 0, &cq));
    SET_UP(ringbell_qp_create(device, cq, NULL, &qp));

    // Two machines would swap their addresses here.
    ringbell_address address;
    SET_UP(ringbell_qp_address(qp, &address));
    SET_UP(ringbell_qp_connect(qp, &address, NULL));

    ringbell_region *outbox, *inbox;
    ringbell_remote_region remote;
    SET_UP(ringbell_region_allocate(device, 4096, 0, &outbox));
    SET_UP(ringbell_region_allocate(device, 4096, RINGBELL_ACCESS_REMOTE_WRITE, &inbox));
    TRY(ringbell_region_remote(inbox, &remote));
    memcpy(ringbell_region_data(outbox), message, sizeof message);

    // Bounds are checked here, once, for any number of requests.
    ringbell_slice data;
    ringbell_remote_address to;
    TRY(ringbell_region_slice(outbox, 0, sizeof message, &data));
    TRY(ringbell_remote_at(&remote, 128, &to));

    TRY(ringbell_write(ringbell_qp_sq(qp), &data, &to, 7, RINGBELL_SIGNAL));
    ringbell_completion done = next_completion(cq);
    printf("request %d is done: %s\n", (int)done.id, (char *)ringbell_region_data(inbox) + 128);

    ringbell_qp_destroy(qp);
    ringbell_region_release(outbox);
    ringbell_region_release(inbox);
    SET_UP(ringbell_cq_destroy(cq));
    ringbell_device_close(device);
    return 0;
}
