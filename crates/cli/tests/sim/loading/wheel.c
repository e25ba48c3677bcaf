/* A library that makes a hooked call as it is loaded, with an error that only libibverbs would give. */
#include "check.h"
#include <infiniband/verbs.h>

__attribute__((constructor)) static void start(void)
{
	CHECK(!ibv_import_device(-1) && errno != EOPNOTSUPP);
	printf("errno %d\ndone\n", errno);
}
