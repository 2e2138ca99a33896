/* What the kernel knows of a connection's packets. Apart from the rest, since only the kernel's own
 * header has the whole of tcp_info, and it clashes with libc's. */
#include "bootstrap/loop.h"

#include <linux/tcp.h>
#include <netinet/in.h>

bool bootstrap_conn_is_losing_packets(const struct bootstrap_conn *conn) {
    struct tcp_info info = {0};
    return getsockopt(conn->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           (info.tcpi_retransmits > 1 || info.tcpi_rcv_ooopack);
}
