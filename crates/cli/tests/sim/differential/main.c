/* Usage: program SEED STEPS */
#include "program.h"
#include <fcntl.h>

struct world world;
static uint64_t random_state;
static unsigned char seen[MEMORY];
/* In a context of its own. */
static struct ibv_cq *spare;

void fail(const char *file, int line, const char *what)
{
	printf("\n%s:%d: %s (errno: %s)\n", file, line, what, strerror(errno));
	exit(1);
}

/* splitmix64 */
unsigned below(unsigned limit)
{
	uint64_t bits = random_state += 0x9e3779b97f4a7c15;
	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
	return (bits ^ bits >> 31) % limit;
}

bool one_in(unsigned count)
{
	return !below(count);
}

bool careless(void)
{
	return one_in(world.care);
}

/* Each run of changed lines of 64 bytes, with an FNV-1a hash of it. */
static void print_changes(void)
{
	for (int first = 0, end; first < MEMORY; first = end + 64) {
		uint64_t hash = 0xcbf29ce484222325;
		for (end = first; end < MEMORY && memcmp(seen + end, world.memory + end, 64); end += 64)
			for (int at = end; at < end + 64; at++)
				hash = (hash ^ (seen[at] = world.memory[at])) * 0x100000001b3;
		if (end > first)
			printf("  bytes %d..%d changed, to %016lx\n", first, end, hash);
	}
}

static void print_events(void)
{
	struct ibv_async_event event;
	while (!ibv_get_async_event(world.context, &event)) {
		printf("  event: %s\n", ibv_event_type_str(event.event_type));
		ibv_ack_async_event(&event);
	}
	struct ibv_cq *cq;
	void *record;
	while (!ibv_get_cq_event(world.channel, &cq, &record)) {
		printf("  event on cq%td\n", (struct cq *)record - world.cqs);
		ibv_ack_cq_events(cq, 1);
	}
}

/* Before it resizes a CQ the sim gives every queue a turn, in the calling thread, and a turn finishes at least one
 * request. No QP here waits for a timer. So the outcome does not depend on when the device's own thread runs. */
void settle(unsigned requests)
{
	for (unsigned turn = 0; turn < requests + 2; turn++)
		CHECK(!ibv_resize_cq(spare, spare->cqe == 1 ? 3 : 1));
	print_events();
	print_changes();
}

static void find_path(void)
{
	struct ibv_port_attr port;
	CHECK(!ibv_query_port(world.context, 1, &port));
	world.path = (struct ibv_ah_attr){.dlid = port.lid, .sl = below(4), .port_num = 1};
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET || one_in(2)) {
		world.path.is_global = world.path.grh.hop_limit = 1;
		CHECK(!ibv_query_gid(world.context, 1, 0, &world.path.grh.dgid));
	}
	CHECK(world.ah = ibv_create_ah(world.pds[0], &world.path));
}

static void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0] && (world.context = ibv_open_device(devices[0])));
	struct ibv_context *other = ibv_open_device(devices[0]);
	CHECK(other && (spare = ibv_create_cq(other, 1, NULL, NULL, 0)));
	CHECK(world.pds[0] = ibv_alloc_pd(world.context));
	struct ibv_parent_domain_init_attr parent = {.pd = world.pds[0]};
	CHECK(parent.td = ibv_alloc_td(world.context, &(struct ibv_td_init_attr){0}));
	CHECK(world.pds[1] = ibv_alloc_parent_domain(world.context, &parent));
	CHECK(world.channel = ibv_create_comp_channel(world.context));
	CHECK(!fcntl(world.channel->fd, F_SETFL, O_NONBLOCK) && !fcntl(world.context->async_fd, F_SETFL, O_NONBLOCK));
	find_path();

	CHECK(world.memory = aligned_alloc(MEMORY, MEMORY));
	for (int at = 0; at < MEMORY; at++)
		seen[at] = world.memory[at] = below(256);
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;
	CHECK(world.writable = ibv_reg_mr(world.pds[0], world.memory, MEMORY, rights));
	CHECK(world.read_only = ibv_reg_mr(world.pds[0], world.memory, MEMORY, IBV_ACCESS_REMOTE_READ));
	CHECK(world.null = ibv_alloc_null_mr(world.pds[0]));
	CHECK(world.window = ibv_alloc_mw(world.pds[0], IBV_MW_TYPE_2));
	CHECK(world.old_window = ibv_alloc_mw(world.pds[0], IBV_MW_TYPE_1));
}

static const struct {
	unsigned weight;
	void (*take)(void);
} STEPS[] = {
	{4, create_cq},   {2, create_srq},  {8, create_qps},
	{3, modify_qp},   {8, reconnect},   {1, limit_srq},   {3, resize_cq},     {1, expose_cq},
	{3, destroy_qp},  {1, destroy_cq},  {1, destroy_srq},
	{30, post_sends}, {30, post_batch}, {2, bind_window}, {8, post_receives}, {5, post_shared_receives},
	{35, poll_some},  {5, arm},
};

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	/* A crash must not take its last steps with it. */
	setvbuf(stdout, NULL, _IOLBF, 0);
	random_state = strtoull(argv[1], NULL, 10);
	world.mixed = one_in(4);
	world.care = ONE_OF(15, 60, 400);
	open_device();

	unsigned total = 0;
	for (size_t kind = 0; kind < sizeof STEPS / sizeof *STEPS; kind++)
		total += STEPS[kind].weight;
	for (int step = atoi(argv[2]); step > 0; step--) {
		size_t kind = 0;
		for (unsigned lot = below(total); lot >= STEPS[kind].weight; kind++)
			lot -= STEPS[kind].weight;
		STEPS[kind].take();
	}
	for (int place = 0; place < CQS; place++)
		drain(&world.cqs[place]);
	if (one_in(2))
		destroy_all();
	printf("the end, %s: %lu %lu %lu\n", world.mixed ? "mixed" : "plain", world.sends, world.receives,
	       world.completions);
}
