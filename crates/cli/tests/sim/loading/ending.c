/* Takes the steps that its arguments name, for `--stats` to explain. A path is a library to load. */
#include "check.h"
#include <infiniband/verbs.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef OWN_OPTIONS
const char *__asan_default_options(void)
{
	return "detect_leaks=1";
}
#endif

int main(int argc, char **argv)
{
	void *verbs = NULL;
#define CALL(name) ((typeof(&name))dlsym(verbs, #name))
	for (char **step = argv + 1; step < argv + argc; step++) {
		if (!strcmp(*step, "load")) {
			CHECK(verbs = dlopen("libibverbs.so.1", RTLD_NOW));
		} else if (!strcmp(*step, "open") || !strcmp(*step, "open-renamed")) {
			struct ibv_device *device = CALL(ibv_get_device_list)(NULL)[0];
			if (strcmp(*step, "open"))
				strcpy(device->name, "odd\033[2J\n");
			CHECK(CALL(ibv_open_device)(device));
		} else if (!strcmp(*step, "fail-to-open")) {
			CHECK(!CALL(ibv_import_device)(-1));
		} else if (**step == '/') {
			CHECK(dlopen(*step, RTLD_NOW));
		} else if (!strcmp(*step, "fork")) {
			if (!fork())
				exit(0);
			wait(NULL);
		} else if (!strcmp(*step, "close-stderr")) {
			close(2);
		} else if (!strcmp(*step, "kill")) {
			raise(SIGKILL);
		} else {
			CHECK(!strcmp(*step, "_exit"));
			_exit(0);
		}
	}
}
