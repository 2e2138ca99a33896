/* Ranks that cannot take part: they run NCCL itself, or another protocol. Either kind dials the
 * address at the head of the id and sends its token, and then a word that tells which it is. */
#include "bootstrap/id.h"
#include "bootstrap/socket.h"

#include <poll.h>
#include <unistd.h>

enum {
    NCCL_BOOTSTRAP = 1,   /* the kind of socket that NCCL says it has opened */
    DECLINE = 0x21445242, /* "BRD!"; the protocol follows */
};
#define DECLINE_PATIENCE SECOND

void bootstrap_foreign_decline(const struct bootstrap_id *id) {
    struct bootstrap_id_head head;
    struct sockaddr_in place = {0};
    uint8_t hello[BOOTSTRAP_HELLO_BYTES] = {0};
    struct writer writer = writer_on(hello, sizeof hello);
    memcpy(&head, id->bytes, sizeof head);
    memcpy(&place, &head.place, sizeof head.place);
    put_bytes(&writer, head.token, sizeof head.token);
    put_u32(&writer, DECLINE);
    put_u32(&writer, BOOTSTRAP_PROTOCOL);
    struct pollfd conn = {place.sin_family == AF_INET ? open_socket(AF_INET) : -1, POLLOUT, 0};
    if (conn.fd < 0)
        return;
    (void)connect(conn.fd, (struct sockaddr *)&place, sizeof place);
    int64_t deadline = base_now() + DECLINE_PATIENCE;
    for (int64_t left = DECLINE_PATIENCE; left > 0 && !conn.revents; left = deadline - base_now())
        base_poll(&conn, 1, left);
    if (conn.revents)
        (void)send(conn.fd, hello, sizeof hello, MSG_NOSIGNAL);
    close(conn.fd);
}

bool bootstrap_foreign_describe(const struct bootstrap_conn *conn, char text[BASE_TEXT_MAX]) {
    const uint8_t *hello = conn->cipher.hellos[BOOTSTRAP_CALLER];
    struct reader reader =
        reader_on(hello + BOOTSTRAP_TOKEN_BYTES, BOOTSTRAP_HELLO_BYTES - BOOTSTRAP_TOKEN_BYTES);
    uint32_t protocol = bootstrap_cipher_protocol(hello);
    uint32_t word = protocol ? 0 : get_u32(&reader);
    if (protocol == BOOTSTRAP_PROTOCOL || (!protocol && word != NCCL_BOOTSTRAP && word != DECLINE))
        return false;
    char address[FABRIC_ADDRESS_TEXT_MAX];
    const char *from = fabric_address_text(&conn->caller, address);
    if (word == NCCL_BOOTSTRAP)
        base_format(text, BASE_TEXT_MAX,
                    "a rank at %s runs NCCL itself; preload Braid in every process of the job",
                    from);
    else
        base_format(text, BASE_TEXT_MAX,
                    "a rank at %s runs a Braid with protocol %u, and this job has protocol %d; "
                    "install one release on every node",
                    from, protocol ? protocol : get_u32(&reader), BOOTSTRAP_PROTOCOL);
    return true;
}
