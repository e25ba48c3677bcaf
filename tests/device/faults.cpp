// Many threads post until the sim's fault ends the queue. CAUSE has words that the host must then read.

#include "strict.h"

CASE(a_fault_reaches_every_thread_and_the_host_reads_its_cause)
{
    const char *cause = getenv("CAUSE");
    CHECK(cause);
    bool is_silent = strstr(cause, "timeout passed");
    loop it(128, is_silent ? 1000 : 60000);
    strict_queue q = strict::take(it);
    memory own(1), peer(2), results(8);
    auto post = [=](words own, words peer, words results) {
        u32 nth = threadIdx.x;
        // A silent fault would race this thread's own deadline.
        ringbell::result now = nth || is_silent ? ringbell::ok : q.wait_signal(peer.here.at(8), ~0ull);
        while (now == ringbell::ok) {
            ringbell::ticket sent = q.write_signal(own.here, peer.there, 8, peer.there.at(8));
            now = nth % 2 ? q.wait(sent) : sent.posted;
        }
        results[nth] = now;
    };
    launch(post, 1, 8)(own.view(), peer.view(), results.view());
    cudaDeviceSynchronize();
    for (u32 nth = 0; nth < 8; nth++)
        EQUAL(results[nth], is_silent ? ringbell::timed_out : ringbell::failed);
    CHECK(it.close() != RINGBELL_OK);
    BECAUSE(cause);
}
