/*
 * server ADDR [SWITCH...]
 *
 * Offers 64 bytes, whose first word is a counter, to every client. On SIGINT or SIGTERM it prints
 * the counter and exits. Each switch makes one mistake that people make:
 *   --zeroed           accept with a zeroed depth both ways
 *   --grant N          accept with this depth both ways, whatever was asked
 *   --no-qp-access     take the access flags off the queue pair
 *   --no-atomic-right  register without REMOTE_ATOMIC, which the descriptor still claims
 *   --no-descriptor    send no private data
 *   --junk             send private data that means nothing
 *   --truncated        send the descriptor without its key and rights
 *   --length N         claim this length
 *   --misaligned       describe the region from its fifth byte on
 *   --no-receive       post no receives
 *   --silent           never answer a request
 */
#include "common.h"

#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stddef.h>
#include <sys/signalfd.h>

static int grant = -1, length = 64;
static int no_qp_access, no_atomic_right, no_descriptor, junk, truncated, misaligned;
static int no_receive, silent;

static const struct option OPTIONS[] = {
    {"zeroed", no_argument, &grant, 0},
    {"grant", required_argument, NULL, 'g'},
    {"no-qp-access", no_argument, &no_qp_access, 1},
    {"no-atomic-right", no_argument, &no_atomic_right, 1},
    {"no-descriptor", no_argument, &no_descriptor, 1},
    {"junk", no_argument, &junk, 1},
    {"truncated", no_argument, &truncated, 1},
    {"length", required_argument, NULL, 'l'},
    {"misaligned", no_argument, &misaligned, 1},
    {"no-receive", no_argument, &no_receive, 1},
    {"silent", no_argument, &silent, 1},
    {0},
};

enum { RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static uint64_t words[8], inbox[8];
static struct ibv_mr *region, *inbox_region;

static void answer(struct rdma_cm_id *id, const struct rdma_conn_param *request)
{
    create_queue_pair(id, region->pd);
    for (int posted = 0; !no_receive && posted < QUEUE; posted++)
        MUST(!rdma_post_recv(id, NULL, inbox, sizeof inbox, inbox_region));

    struct descriptor descriptor = {
        .address = htobe64((uintptr_t)words + (misaligned ? 4 : 0)),
        .length = htobe64(length),
        .rkey = htobe32(region->rkey),
        .rights = htobe32(RIGHTS),
    };
    struct rdma_conn_param reply = {
        .initiator_depth = grant < 0 ? request->initiator_depth : grant,
        .responder_resources = grant < 0 ? request->responder_resources : grant,
        .rnr_retry_count = grant == 0 ? 0 : 7,
        .private_data = &descriptor,
        .private_data_len = truncated ? offsetof(struct descriptor, rkey) : sizeof descriptor,
    };
    if (junk || no_descriptor) {
        reply.private_data = junk ? JUNK : NULL;
        reply.private_data_len = junk ? sizeof JUNK : 0;
    }
    /* This fails if the client has given up. */
    if (rdma_accept(id, &reply))
        warn("rdma_accept");
}

static void serve_event(struct rdma_event_channel *channel)
{
    struct rdma_cm_event *fetched;
    MUST(!rdma_get_cm_event(channel, &fetched));
    struct rdma_cm_event event = *fetched;
    MUST(!rdma_ack_cm_event(fetched));

    switch (event.event) {
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        puts("request");
        if (!silent)
            answer(event.id, &event.param.conn);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        if (no_qp_access)
            MUST(!ibv_modify_qp(event.id->qp, &(struct ibv_qp_attr){0}, IBV_QP_ACCESS_FLAGS));
        puts("established");
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
        rdma_destroy_qp(event.id);
        MUST(!rdma_destroy_id(event.id));
        break;
    default:
        break;
    }
}

int main(int argc, char **argv)
{
    for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        switch (option) {
        case 'g': grant = atoi(optarg); break;
        case 'l': length = atoi(optarg); break;
        case '?': return 2;
        }
    }
    if (optind != argc - 1)
        errx(2, "give one address");
    struct sockaddr_in address = parse_address(argv[optind]);
    setlinebuf(stdout);

    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    MUST(!sigprocmask(SIG_BLOCK, &signals, NULL));

    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *listener;
    MUST(channel);
    MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    MUST(!rdma_bind_addr(listener, (struct sockaddr *)&address));
    if (!listener->verbs)
        errx(2, "give the address of a device");

    int access = (IBV_ACCESS_LOCAL_WRITE | RIGHTS) & ~(no_atomic_right ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    struct ibv_pd *domain = ibv_alloc_pd(listener->verbs);
    MUST(domain);
    MUST(region = ibv_reg_mr(domain, words, sizeof words, access));
    MUST(inbox_region = ibv_reg_mr(domain, inbox, sizeof inbox, IBV_ACCESS_LOCAL_WRITE));
    MUST(!rdma_listen(listener, 0));
    printf("listening on %s:%d\n", inet_ntoa(address.sin_addr), ntohs(rdma_get_src_port(listener)));

    struct pollfd waits[] = {{signalfd(-1, &signals, 0), POLLIN, 0}, {channel->fd, POLLIN, 0}};
    while (poll(waits, 2, -1) > 0 && !waits[0].revents)
        serve_event(channel);
    printf("counter = %" PRIu64 "\n", words[0]);
    return 0;
}
