// Registers memory, and with an argument reads it after freeing it.

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    (void)argv;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(devices[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    char *volatile bytes = malloc(64);
    if (ibv_dereg_mr(ibv_reg_mr(pd, bytes, 64, IBV_ACCESS_LOCAL_WRITE)) || ibv_dealloc_pd(pd))
        return 1;
    printf("registered on %s\n", ibv_get_device_name(devices[0]));
    ibv_close_device(context);
    ibv_free_device_list(devices);
    free(bytes);
    return argc > 1 ? bytes[0] : 0;
}
