/*
 * tuned IP:PORT ADDS WINDOW [spin]
 *
 * The yardstick: adds 1 to the word of a counter_server as fast as plain verbs can. A window of
 * requests is built once and posted as one chain, of which only the last is signalled. Polling
 * yields to the kernel, which on Soft-RoCE with one CPU is four times as fast as `spin`.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <endian.h>
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

/* The send queue, and the most that either depth is asked to be: tokio-rdma's defaults. */
enum { QUEUE = 128 };

/* Big-endian, at the start of the accept's private data. */
struct descriptor {
    uint64_t address, length;
    uint32_t rkey, rights;
};

static uint64_t priors[QUEUE];
static struct ibv_sge segments[QUEUE];
static struct ibv_send_wr requests[QUEUE];

static int least(int a, int b) { return a < b ? a : b; }

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static struct rdma_cm_id *connect_to(const char *text, struct descriptor *word)
{
    struct sockaddr_in server = {.sin_family = AF_INET};
    char ip[16];
    uint16_t port;
    if (sscanf(text, "%15[0-9.]:%" SCNu16, ip, &port) != 2 || !inet_aton(ip, &server.sin_addr))
        errx(2, "%s is not an IPv4 address and a port", text);
    server.sin_port = htons(port);

    /* Without a channel, each call waits for its event and leaves it in id->event. */
    struct rdma_cm_id *id;
    MUST(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&server, 10000));
    MUST(!rdma_resolve_route(id, 10000));

    struct ibv_cq *queue = ibv_create_cq(id->verbs, QUEUE, NULL, NULL, 0);
    MUST(queue);
    struct ibv_qp_init_attr attributes = {
        .qp_type = IBV_QPT_RC,
        .send_cq = queue,
        .recv_cq = queue,
        .cap = {.max_send_wr = QUEUE, .max_send_sge = 1},
    };
    MUST(!rdma_create_qp(id, NULL, &attributes));

    struct ibv_device_attr device;
    MUST(!(errno = ibv_query_device(id->verbs, &device)));
    struct rdma_conn_param parameters = {
        .initiator_depth = least(device.max_qp_init_rd_atom, QUEUE),
        .responder_resources = least(device.max_qp_rd_atom, QUEUE),
        .retry_count = 6,
    };
    MUST(!rdma_connect(id, &parameters));

    const struct rdma_conn_param *reply = &id->event->param.conn;
    MUST(reply->private_data_len >= sizeof *word);
    memcpy(word, reply->private_data, sizeof *word);
    printf("depths: initiator_depth %d, responder_resources %d\n", reply->initiator_depth,
           reply->responder_resources);
    printf("word: %" PRIu64 " %" PRIu32 "\n", be64toh(word->address), be32toh(word->rkey));
    return id;
}

int main(int argc, char **argv)
{
    int spin = argc == 5 && !strcmp(argv[4], "spin");
    argc -= spin;
    long adds = argc == 4 ? atol(argv[2]) : 0;
    int window = argc == 4 ? atoi(argv[3]) : 0;
    if (adds < 1 || window < 1 || window > QUEUE)
        errx(2, "give IP:PORT, the number of adds, and a window of 1 to %d", QUEUE);

    struct descriptor word;
    struct rdma_cm_id *id = connect_to(argv[1], &word);
    struct ibv_mr *cells = ibv_reg_mr(id->pd, priors, sizeof priors, IBV_ACCESS_LOCAL_WRITE);
    MUST(cells);
    for (int i = 0; i < window; i++) {
        int last = i == window - 1;
        segments[i] = (struct ibv_sge){(uintptr_t)&priors[i], 8, cells->lkey};
        requests[i] = (struct ibv_send_wr){
            .next = last ? NULL : &requests[i + 1],
            .sg_list = &segments[i],
            .num_sge = 1,
            .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
            .send_flags = last ? IBV_SEND_SIGNALED : 0,
            .wr.atomic = {.remote_addr = be64toh(word.address),
                          .compare_add = 1,
                          .rkey = be32toh(word.rkey)},
        };
    }

    uint64_t start_value = 0, sum = 0;
    double start = now();
    for (long done = 0; done < adds;) {
        int first = adds - done < window ? window - (adds - done) : 0, polled;
        struct ibv_send_wr *bad;
        struct ibv_wc completion;
        MUST(!(errno = ibv_post_send(id->qp, &requests[first], &bad)));
        while (!(polled = ibv_poll_cq(id->qp->send_cq, 1, &completion)))
            if (!spin)
                sched_yield();
        MUST(polled == 1);
        if (completion.status != IBV_WC_SUCCESS)
            errx(1, "fetch-and-add: %s", ibv_wc_status_str(completion.status));
        if (!done)
            start_value = priors[first];
        for (int i = first; i < window; i++)
            sum += priors[i] - start_value - done++;
    }
    double elapsed = now() - start;

    if (sum)
        errx(1, "the prior values are not consecutive: does another client use the word?");
    printf("adds = %ld, ops/s = %.0f\n", adds, adds / elapsed);
    return 0;
}
