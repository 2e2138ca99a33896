/* What every kind of TCP path does with its socket. */
#include "transport/tcp/tcp.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

/* BBR keeps slowing down to probe, which on a cable with no other traffic only costs time. */
static void avoid_pacing(int fd) {
    char name[16] = "";
    socklen_t size = sizeof name - 1;
    if (getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &size) == 0 && strcmp(name, "bbr") == 0 &&
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", 5) != 0)
        (void)setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

void tcp_socket_tune(int fd) {
    (void)setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    (void)setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){TCP_UNSENT_BYTES}, sizeof(int));
    avoid_pacing(fd);
}

void tcp_socket_close(int fd) {
    /* A forked child may hold the socket too; this tells the peer all the same. */
    shutdown(fd, SHUT_WR);
    close(fd);
}
