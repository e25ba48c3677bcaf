/* Traffic between processes, and their deaths. */
#include "rig.h"
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

struct peer {
	pid_t pid;
	int socket;
	struct card card;
};

static void swap(struct peer *peer, const void *mine, void *theirs, size_t size)
{
	EQUAL(write(peer->socket, mine, size), size);
	EQUAL(read(peer->socket, theirs, size), size);
}

static void meet(struct peer *peer)
{
	swap(peer, "", &(char){0}, 1);
}

/* Forks, and connects `end` to a new one in the child, which sees a pid of 0. */
static struct peer fork_peer(struct end *end)
{
	int sockets[2];
	EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
	struct peer peer = {fork()};
	CHECK(peer.pid >= 0);
	peer.socket = sockets[!peer.pid];
	close(sockets[!!peer.pid]);
	if (!peer.pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		*end = open_end();
	}
	struct card mine = card_of(end);
	swap(&peer, &mine, &peer.card, sizeof mine);
	connect_with(end, attributes_for(peer.card));
	meet(&peer);
	return peer;
}

static void reap(struct peer *peer)
{
	int status;
	EQUAL(waitpid(peer->pid, &status, 0), peer->pid);
	EQUAL(status, 0);
	close(peer->socket);
}

static char pattern(uint32_t at, uint32_t length, int opcode)
{
	return at % 251 + length + opcode + 1;
}

void every_operation_crosses_processes(void)
{
	struct end end = open_end();
	struct peer peer = fork_peer(&end);
	int opcodes[] = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ};
	uint32_t lengths[] = {0, 1, 32, 33, 4097, 65536, 65537, BUFFER - 1};
	for (int test = 0; test < 5 * 8; test++) {
		int opcode = opcodes[test / 8];
		uint32_t length = lengths[test % 8];
		bool is_source = !peer.pid == (opcode == IBV_WR_RDMA_READ);
		memset(end.buffer, 0, BUFFER);
		for (uint32_t at = 0; is_source && at < length; at++)
			end.buffer[at] = pattern(at, length, opcode);
		meet(&peer);
		if (peer.pid) {
			post(&end, opcode, length, peer.card, 0);
			EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
		} else if (opcode != IBV_WR_RDMA_WRITE && opcode != IBV_WR_RDMA_READ) {
			/* Every other receive is late, so that the message is sent again. */
			usleep(test % 2 * 10000);
			post_receive(&end, 0, BUFFER);
			struct ibv_wc wc = next_completion(&end);
			CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == length);
			EQUAL(wc.wc_flags & IBV_WC_WITH_IMM ? be32toh(wc.imm_data) : 0, opcode == IBV_WR_SEND ? 0 : 0x01020304);
		}
		meet(&peer);
		for (uint32_t at = 0; at <= length; at++)
			EQUAL(end.buffer[at], at < length ? pattern(at, length, opcode) : 0);
	}
	if (!peer.pid)
		exit(0);
	reap(&peer);
}

void atomics_from_several_processes_add_up(void)
{
	enum { ADDERS = 4, ADDS = 200 };
	struct end end = open_end();
	struct peer peers[ADDERS];
	for (int i = 0; i < ADDERS; i++) {
		add_qp(&end, IBV_QPT_RC);
		peers[i] = fork_peer(&end);
		if (peers[i].pid)
			continue;
		for (int64_t add = 0, last = -1; add < ADDS; add++, last = *(int64_t *)end.buffer) {
			post(&end, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, peers[i].card, 0);
			EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
			CHECK(last < *(int64_t *)end.buffer && *(int64_t *)end.buffer < ADDERS * ADDS);
		}
		exit(0);
	}
	for (int i = 0; i < ADDERS; i++)
		reap(&peers[i]);
	EQUAL(*(uint64_t *)end.buffer, ADDERS * ADDS);
}

void a_dead_peer_means_retry_exceeded(void)
{
	enum { BEFORE_ANY_TRAFFIC, WITH_WRITES_IN_FLIGHT, WHILE_IT_HAS_NO_RECEIVE, MOMENTS };
	for (int moment = 0; moment < MOMENTS; moment++) {
		struct end end = open_end();
		struct peer peer = fork_peer(&end);
		if (!peer.pid) {
			/* A child of the peer outlives it, and must not make it seem alive. */
			if (fork())
				meet(&peer);
			_exit(read(peer.socket, &(char){0}, 1));
		}
		EQUAL(read(peer.socket, &(char){0}, 1), 1);
		if (moment == WITH_WRITES_IN_FLIGHT) {
			kill(peer.pid, SIGSTOP);
			waitpid(peer.pid, NULL, WUNTRACED);
		}
		if (moment == BEFORE_ANY_TRAFFIC) {
			kill(peer.pid, SIGKILL);
			waitid(P_PID, peer.pid, &(siginfo_t){0}, WEXITED | WNOWAIT);
		}
		for (int i = 0; i < 16; i++)
			post(&end, moment == WHILE_IT_HAS_NO_RECEIVE ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, BUFFER, peer.card, 0);
		usleep(20000);
		kill(peer.pid, SIGKILL);
		for (int i = 0; i < 16; i++)
			EQUAL(next_completion(&end).status, i ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
		waitpid(peer.pid, NULL, 0);
		close(peer.socket);
	}
}

void a_peer_may_exit_as_soon_as_it_has_received(void)
{
	struct end end = open_end();
	for (int round = 0; round < 30; round++) {
		add_qp(&end, IBV_QPT_RC);
		struct peer peer = fork_peer(&end);
		if (!peer.pid) {
			post_receive(&end, 0, 8);
			_exit(next_completion(&end).status);
		}
		post_send(&end, 8, 0);
		EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
		reap(&peer);
	}
}

void a_send_posted_just_before_exit_arrives(void)
{
	struct end end = open_end();
	struct peer peer = fork_peer(&end);
	post_receive(&end, 0, 100);
	meet(&peer);
	if (!peer.pid) {
		strcpy(end.buffer, "last words");
		post_send(&end, 100, 0);
		exit(0);
	}
	EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
	CHECK(!strcmp(end.buffer, "last words"));
	reap(&peer);
}
