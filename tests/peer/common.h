/* What the C client and server share. They use librdmacm alone, and exit on any failure. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <endian.h>
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

enum { QUEUE = 16 };

/* Big-endian, at the start of the accept's private data. */
struct descriptor {
    uint64_t address, length;
    uint32_t rkey, rights;
};

/* Private data that means nothing. It fills a request. */
static const char JUNK[56] = "GET /index.html HTTP/1.1\r\nUser-Agent: not a descriptor\r\n";

/* "IP" or "IP:PORT", in IPv4. */
static inline struct sockaddr_in parse_address(const char *text)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    char ip[16];
    uint16_t port = 0;
    if (sscanf(text, "%15[0-9.]:%" SCNu16, ip, &port) < 1 || !inet_aton(ip, &address.sin_addr))
        errx(2, "%s is not an IPv4 address", text);
    address.sin_port = htons(port);
    return address;
}

/* librdmacm adds the completion queues, as id->send_cq and id->recv_cq, and their channels. */
static inline void create_queue_pair(struct rdma_cm_id *id, struct ibv_pd *domain)
{
    struct ibv_qp_init_attr attributes = {
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = QUEUE, .max_recv_wr = QUEUE, .max_send_sge = 1, .max_recv_sge = 1},
    };
    MUST(!rdma_create_qp(id, domain, &attributes));
}
