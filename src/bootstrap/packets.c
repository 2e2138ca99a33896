/* What the kernel knows of a connection's packets. Apart from the rest, since only the kernel's own
 * header has the whole of tcp_info, and it clashes with libc's. */
#include "bootstrap/loop.h"

#include <linux/tcp.h>
#include <netinet/in.h>

enum { KEEPALIVE_SECONDS = 1, KEEPALIVES_MAX = 127, ANSWER_MILLISECONDS = 3000 };

/* All zeros for a local socket. */
static struct tcp_info info_of(const struct bootstrap_conn *conn) {
    struct tcp_info info = {0};
    (void)getsockopt(conn->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

bool bootstrap_conn_is_losing_packets(const struct bootstrap_conn *conn) {
    struct tcp_info info = info_of(conn);
    return info.tcpi_retransmits > 1 || info.tcpi_rcv_ooopack;
}

void bootstrap_conn_watch_host(const struct bootstrap_conn *conn) {
    static const int options[][2] = {{TCP_KEEPIDLE, KEEPALIVE_SECONDS},
                                     {TCP_KEEPINTVL, KEEPALIVE_SECONDS},
                                     {TCP_KEEPCNT, KEEPALIVES_MAX}};
    for (size_t i = 0; i < COUNT_OF(options); i++)
        (void)setsockopt(conn->fd, IPPROTO_TCP, options[i][0], &options[i][1], sizeof(int));
}

bool bootstrap_conn_host_answers(const struct bootstrap_conn *conn) {
    return info_of(conn).tcpi_last_ack_recv < ANSWER_MILLISECONDS;
}

uint32_t bootstrap_conn_path_mtu(const struct bootstrap_conn *conn) {
    return info_of(conn).tcpi_pmtu;
}
