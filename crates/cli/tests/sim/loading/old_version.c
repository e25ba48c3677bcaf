/* A program of the first ABI, whose structures are not today's. */
#include "check.h"

void **get_device_list(int *count), *open_device(void *device), *alloc_pd(void *context);
void *create_cq(void *context, int entries, void *user, void *channel, int vector);
int destroy_cq(void *cq), dealloc_pd(void *pd), close_device(void *context);

#define OLD(name) __asm__(".symver " #name ", ibv_" #name "@IBVERBS_1.0")
OLD(get_device_list);
OLD(open_device);
OLD(alloc_pd);
OLD(create_cq);
OLD(destroy_cq);
OLD(dealloc_pd);
OLD(close_device);

int main(void)
{
	void **devices = get_device_list(NULL), *context, *pd, *cq;
	CHECK(devices && devices[0] && (context = open_device(devices[0])));
	CHECK((pd = alloc_pd(context)) && (cq = create_cq(context, 8, NULL, NULL, 0)));
	CHECK(!destroy_cq(cq) && !dealloc_pd(pd) && !close_device(context));
	puts("done");
}
