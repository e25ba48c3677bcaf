/* One object's part of lookups.c. Each object defines `everywhere`, so RTLD_NEXT finds another one from each. */
#include "check.h"
#include <stdbool.h>

#ifndef PROBE
#define PROBE probe
#endif

void everywhere(void)
{
}

#ifdef PRIVATE
void only_private(void)
{
}
#endif

static const struct {
	const char *name, *version;
	/* Whether ringbell stands in front of it. */
	bool hooked;
} NAMES[] = {
	{"everywhere", NULL, false},
	{"only_private", NULL, false},
	{"nowhere", NULL, false},
	{"", NULL, false},
	{"puts", NULL, false},
	{"puts", "NO_SUCH_1.0", false},
	{"strlen", NULL, false},
	{"ibv_alloc_pd", NULL, false},
	{"ibv_create_qp_", NULL, false},
	{"ibv_create_qp", "IBVERBS_1.0", false},
	{"ibv_create_qp", "IBVERBS_1.99", false},
	{"mlx5dv_init_obj", "MLX5_1.0", false},
	{"ibv_create_qp", NULL, true},
	{"ibv_create_qp", "IBVERBS_1.1", true},
	{"mlx5dv_init_obj", "MLX5_1.2", true},
	/* Only a recent rdma-core has it. */
	{"ibv_reg_mr_ex", NULL, true},
	{"ibv_reg_mr_ex", "IBVERBS_1.15", true},
};

static void look_up(const char *who, const char *where, void *handle)
{
	for (size_t at = 0; at < sizeof NAMES / sizeof *NAMES; at++) {
		const char *name = NAMES[at].name, *version = NAMES[at].version;
		errno = EDOM;
		void *found = version ? dlvsym(handle, name, version) : dlsym(handle, name);
		int after = errno;
		const char *error = dlerror();
		printf("%s in %s, %s@%s, errno %d: ", who, where, name, version ? version : "", after);
		Dl_info info;
		if (found && dladdr(found, &info))
			printf("%s", basename(info.dli_fname));
		/* The object that the message starts with may be ringbell's. */
		if (error && NAMES[at].hooked)
			error = strstr(error, "undefined symbol");
		printf(" %s%s\n", error ? error : "no error", found && NAMES[at].hooked ? " (hooked)" : "");
	}
}

void PROBE(const char *who, void *verbs)
{
	look_up(who, "RTLD_DEFAULT", RTLD_DEFAULT);
	look_up(who, "RTLD_NEXT", RTLD_NEXT);
	look_up(who, "the program's handle", dlopen(NULL, RTLD_NOW));
	look_up(who, "libc's handle", dlopen("libc.so.6", RTLD_NOW));
	if (verbs)
		look_up(who, "libmlx5's handle", verbs);
}
