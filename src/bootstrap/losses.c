/* What the kernel knows of a call's packets. Apart from the rest, since only the kernel's own
 * header has the whole of tcp_info, and it clashes with libc's. */
#include "bootstrap/board.h"

#include <linux/tcp.h>
#include <netinet/in.h>

bool bootstrap_call_is_losing_packets(const struct bootstrap_call *call) {
    struct tcp_info info = {0};
    return getsockopt(call->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           (info.tcpi_retransmits > 1 || info.tcpi_rcv_ooopack);
}
