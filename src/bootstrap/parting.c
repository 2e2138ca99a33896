#include "bootstrap/parting.h"

struct bootstrap_leaver {
    struct bootstrap_conn *conn; /* or NULL */
    uint64_t ticket;
};

static void hang_up(struct bootstrap_parting *parting, struct bootstrap_leaver *leaver) {
    if (!leaver->conn)
        return;
    bootstrap_conn_close(leaver->conn);
    leaver->conn = NULL;
    parting->open--;
}

bool bootstrap_parting_begin(struct bootstrap_parting *parting, uint32_t size) {
    bootstrap_parting_end(parting);
    parting->leavers = calloc(size, sizeof *parting->leavers);
    parting->size = parting->leavers ? size : 0;
    return parting->leavers;
}

void bootstrap_parting_send(struct bootstrap_parting *parting, uint32_t rank, uint64_t ticket,
                            struct bootstrap_conn *conn) {
    struct bootstrap_leaver *leaver = &parting->leavers[rank];
    hang_up(parting, leaver);
    *leaver = (struct bootstrap_leaver){conn, ticket};
    parting->open++;
    bootstrap_conn_send(conn, &parting->roster, -1);
    if (fabric_address_is_loopback(&conn->caller))
        hang_up(parting, leaver);
}

bool bootstrap_parting_has(const struct bootstrap_parting *parting, uint32_t rank,
                           uint64_t ticket) {
    return rank < parting->size && parting->leavers[rank].ticket == ticket;
}

bool bootstrap_parting_lose(struct bootstrap_parting *parting, const struct bootstrap_conn *conn) {
    for (uint32_t rank = 0; rank < parting->size && parting->open; rank++) {
        if (parting->leavers[rank].conn != conn)
            continue;
        parting->leavers[rank].conn = NULL;
        parting->open--;
        return true;
    }
    return false;
}

void bootstrap_parting_end(struct bootstrap_parting *parting) {
    for (uint32_t rank = 0; rank < parting->size; rank++)
        hang_up(parting, &parting->leavers[rank]);
    free(parting->leavers);
    free(parting->roster.bytes);
    *parting = (struct bootstrap_parting){0};
}
