/* What the kernel has counted of one socket's packets. The C library's tcp_info ends too soon. */
#include "transport/tcp/tcp.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stddef.h>

/* A segment that the receiver says it had already was late, or its acknowledgement was lost. */
bool tcp_count(const struct transport_path *path, struct transport_packets *packets) {
    struct tcp_info info;
    socklen_t size = sizeof info;
    if (getsockopt(path->fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
        size < offsetof(struct tcp_info, tcpi_dsack_dups) + sizeof info.tcpi_dsack_dups)
        return false;
    packets->sent = info.tcpi_data_segs_out;
    packets->lost = info.tcpi_total_retrans - info.tcpi_dsack_dups;
    packets->since_acknowledged = info.tcpi_last_ack_recv * MILLISECOND;
    return true;
}
