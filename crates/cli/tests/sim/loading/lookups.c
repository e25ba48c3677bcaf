/* Prints what many lookups find, from the program and from builds of probe.c: one that is linked, one that is loaded
 * privately, and a group that links libibverbs, with a member that does not. It does so without rdma-core, with it
 * loaded privately, and with it loaded for all.
 *
 * Usage: lookups PRIVATE GROUP */
#define PROBE probe_program
#include "probe.c"

void probe(const char *who, void *verbs);

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	void *plugin = dlopen(argv[1], RTLD_NOW), *verbs = NULL, *group;
	CHECK(plugin);
	for (int stage = 0; stage < 3; stage++) {
		printf("stage %d\n", stage);
		if (stage) {
			CHECK(verbs = dlopen("libmlx5.so.1", RTLD_NOW | (stage == 1 ? RTLD_LOCAL : RTLD_GLOBAL)));
			CHECK(group = dlopen(argv[2], RTLD_NOW));
			((typeof(&probe))dlsym(group, "probe"))("group", verbs);
			((typeof(&probe))dlsym(group, "probe_member"))("member", verbs);
		}
		probe_program("program", verbs);
		probe("linked", verbs);
		((typeof(&probe))dlsym(plugin, "probe"))("private", verbs);
	}
	puts("done");
}
