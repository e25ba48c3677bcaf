/* Another preloaded library, with no symbol versions. It wraps a verbs call, and finds the real one as FIND says. With
 * WRAPS_DLSYM it passes on lookups too. */
#include "check.h"

void *ibv_create_cq(void *context, int entries, void *user, void *channel, int vector)
{
	puts("traced");
	return ((typeof(&ibv_create_cq))FIND)(context, entries, user, channel, vector);
}

#ifdef WRAPS_DLSYM
void *dlsym(void *handle, const char *name)
{
	if (!strcmp(name, "ibv_alloc_pd"))
		puts("looked up");
	return ((typeof(&dlsym))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"))(handle, name);
}
#endif
