#include "bootstrap/search.h"

#include <errno.h>

#define REDIAL_EVERY (250 * MILLISECOND)

static bootstrap_tunnel_opener *_Atomic open_tunnel;

void bootstrap_use_tunnels(bootstrap_tunnel_opener *open) {
    open_tunnel = open;
}

static const struct bootstrap_handler handler;

/* Those that have passed to the owner stay. */
static void end_calls(struct bootstrap_search *search, const struct bootstrap_conn *spared) {
    LIST_EACH (conn, search->loop.conns) {
        if (conn != spared && conn->handler == &handler)
            bootstrap_conn_close(conn);
    }
}

static void on_proven(struct bootstrap_conn *conn) {
    struct bootstrap_search *search = conn->owner;
    char why[BASE_TEXT_MAX];
    /* Peer info holds this process's key, which must reach no stranger. */
    if (search->fields.keyless && !bootstrap_keyless_admits(&search->fields, conn, why)) {
        base_format(search->untrusted, sizeof search->untrusted, "%s", why);
        search->dialling--;
        search->answered = search->refused = true;
        bootstrap_conn_close(conn);
        return;
    }
    search->chosen = conn;
    search->is_moving = false;
    end_calls(search, conn);
    conn->handler = search->handler;
    conn->owner = search->owner;
    conn->handler->proven(conn);
}

static void dial(struct bootstrap_search *search, uint32_t place);

/* Under NCCL_COMM_ID, a host that refuses the connection is alive, and its rank 0 is late. */
static bool waits_for_rank_zero(struct bootstrap_search *search) {
    int64_t timeouts = (base_now() - search->began) / search->timeout;
    if (!search->fields.comm_id_env[0] || search->answered ||
        timeouts >= BOOTSTRAP_RANK_ZERO_TIMEOUTS)
        return false;
    if (timeouts > search->reminders) {
        search->reminders++;
        base_warn("rank %u of %u is still waiting for rank 0 to listen at NCCL_COMM_ID=%s",
                  search->rank, search->size, search->fields.comm_id_env);
    }
    search->deadline = base_now() + search->timeout;
    return true;
}

const char *bootstrap_search_name(const struct bootstrap_search *search,
                                  const struct bootstrap_conn *conn,
                                  char text[FABRIC_ADDRESS_TEXT_MAX]) {
    if (conn->label == BOOTSTRAP_TUNNEL)
        return "the end of a relay";
    const struct bootstrap_place *place = &search->places[conn->label];
    return place->local ? "this host" : fabric_address_text(&place->address, text);
}

/* As when a cable is out, at either end or between. */
static bool is_cut_off(int error) {
    return error == EHOSTUNREACH || error == ENETUNREACH || error == ENETDOWN ||
           error == EADDRNOTAVAIL;
}

/* Whether this process, or else the place, is in a container with a network of its own. */
static bool crosses_a_container(const struct bootstrap_search *search,
                                const struct bootstrap_place *place) {
    const struct fabric *fabric = &search->fabric;
    for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++)
        if (nic->joins_containers && fabric_nic_has_on_link(nic, &place->address))
            return true;
    return fabric->is_isolated;
}

static void on_ended(struct bootstrap_conn *conn) {
    struct bootstrap_search *search = conn->owner;
    char address[FABRIC_ADDRESS_TEXT_MAX];
    search->dialling--;
    if (search->is_moving)
        return;
    if (conn->label == BOOTSTRAP_TUNNEL) {
        /* Under NCCL_COMM_ID, rank 0 may only be late. */
        search->tunnelled = !search->fields.comm_id_env[0];
        search->refused |= search->tunnelled;
        if (!search->tunnelled && base_now() < search->deadline)
            (void)waits_for_rank_zero(search);
        return;
    }
    const struct bootstrap_place *place = &search->places[conn->label];
    /* A call that the deadline cuts short says less than the one before it did. */
    if (conn->error != ETIMEDOUT || !search->listed[conn->label])
        search->misses[conn->label] = (struct fabric_miss){place->address, conn->error};
    /* A listener with very many callers turns some away. */
    bool turned_away = conn->error == ECONNRESET || conn->error == EPIPE || conn->error == EAGAIN;
    search->answered |= !conn->error;
    if (!conn->error && search->fields.keyless && crosses_a_container(search, place) &&
        bootstrap_cipher_protocol(conn->cipher.hellos[BOOTSTRAP_LISTENER]) == BOOTSTRAP_PROTOCOL)
        base_format(search->untrusted, sizeof search->untrusted,
                    "a container's network lies between, and the process at %s is on another host "
                    "or has a key",
                    bootstrap_search_name(search, conn, address));
    bool again = turned_away ? base_now() + 100 * MILLISECOND < search->deadline
                             : conn->error == ECONNREFUSED && waits_for_rank_zero(search);
    if (again || (conn->error && base_now() < search->retries_end)) {
        base_sleep(10 * MILLISECOND);
        dial(search, conn->label);
        return;
    }
    /* The id may hold an address that every host has, such as Docker's. */
    search->refused |= (!conn->error || conn->error == ECONNREFUSED) &&
                       !fabric_has_address(&search->fabric, &place->address);
    if (is_cut_off(conn->error)) {
        search->cut_off[conn->label] = true;
        search->cut_off_count++;
    }
    if (search->listed[conn->label])
        return;
    search->listed[conn->label] = true;
    base_append(search->attempts, sizeof search->attempts, "%s%s%s%s: %s",
                search->attempts[0] ? "; " : "", bootstrap_search_name(search, conn, address),
                place->through ? " from " : "", place->through ? place->through->name : "",
                conn->why);
}

static const struct bootstrap_handler handler = {.proven = on_proven, .ended = on_ended};

static void dial(struct bootstrap_search *search, uint32_t place) {
    uint8_t host_key[BOOTSTRAP_KEY_BYTES];
    bool by_host_key = crosses_a_container(search, &search->places[place]) &&
                       bootstrap_keyless_host_key(&search->fields, host_key);
    struct bootstrap_conn *conn =
        bootstrap_loop_dial(&search->loop, &search->places[place],
                            by_host_key ? host_key : search->key, INT64_MAX, &handler, search);
    if (conn) {
        conn->label = place;
        search->dialling++;
        bootstrap_conn_watch_host(conn);
    }
}

static void try_tunnel(struct bootstrap_search *search) {
    const struct bootstrap_id_fields *fields = &search->fields;
    bootstrap_tunnel_opener *open = open_tunnel;
    if (!open || search->tunnelled || (search->chosen && !search->is_moving))
        return;
    int fd =
        open(&(struct bootstrap_maker){fields->namespace, fields->addresses, fields->address_count,
                                       bootstrap_id_local_name(fields)});
    struct bootstrap_conn *conn =
        fd < 0 ? NULL : bootstrap_loop_dial_over(&search->loop, fd, search->key, &handler, search);
    if (conn) {
        conn->label = BOOTSTRAP_TUNNEL;
        search->dialling++;
        search->tunnelled = true;
    }
}

/* A host that nothing reaches gets BRAID_TIMEOUT. One that has refused a call needs no more. */
static bool may_redial(const struct bootstrap_search *search) {
    return search->cut_off_count && !search->chosen && !search->refused &&
           base_now() < search->deadline;
}

static void redial(struct bootstrap_search *search) {
    if (base_now() < search->redial_at)
        return;
    search->redial_at = base_now() + REDIAL_EVERY;
    try_tunnel(search);
    if (!may_redial(search))
        return;
    search->cut_off_count = 0;
    for (uint32_t place = 0; place < search->place_count; place++) {
        if (search->cut_off[place])
            dial(search, place);
        search->cut_off[place] = false;
    }
}

static void add_place(struct bootstrap_search *search, const struct fabric_address *address,
                      const struct fabric_nic *through) {
    if (search->place_count < BOOTSTRAP_DIALS_MAX)
        search->places[search->place_count++] =
            (struct bootstrap_place){.address = *address,
                                     .port = search->fields.port,
                                     .through = through,
                                     .packet_max = BOOTSTRAP_SAFE_PACKET};
}

/* Link-local addresses, and subnets that several devices share, have to be tried from each one. */
static void add_places(struct bootstrap_search *search, const struct fabric_address *address) {
    const struct fabric_nic *ways[FABRIC_NICS_MAX];
    uint32_t count = 0;
    for (uint32_t i = 0; i < search->fabric.count; i++) {
        const struct fabric_nic *nic = &search->fabric.nics[i];
        if (fabric_nic_has_on_link(nic, address))
            ways[count++] = nic;
    }
    /* For any other address the kernel takes the default route, which is the management network. */
    bool routable =
        count || fabric_address_is_loopback(address) || !setting_is(SETTING_MANAGEMENT, "off");
    if (routable && !fabric_address_is_scoped(address))
        add_place(search, address, NULL);
    for (uint32_t i = 0; i < count && (count > 1 || fabric_address_is_scoped(address)); i++)
        add_place(search, address, ways[i]);
}

/* Under NCCL_COMM_ID, an address of this host means this host. In an id it may be a duplicate. */
bool bootstrap_search_is_own(const struct bootstrap_search *search,
                             const struct bootstrap_place *place) {
    return fabric_address_is_loopback(&place->address) ||
           (search->fields.comm_id_env[0] && !search->fabric.is_isolated &&
            fabric_has_address(&search->fabric, &place->address));
}

/* As long as NCCL would go on dialling, if either of its settings is given: each wait is longer
 * than the one before by the same step. */
static int64_t time_of_retries(void) {
    int64_t count = setting_number(SETTING_SOCKET_RETRY_CNT);
    if (!setting_text(SETTING_SOCKET_RETRY_CNT) && !setting_text(SETTING_SOCKET_RETRY_SLEEP_MSEC))
        return 0;
    return count * (count + 1) / 2 * setting_number(SETTING_SOCKET_RETRY_SLEEP_MSEC) * MILLISECOND;
}

bool bootstrap_search_has_hope(struct bootstrap_search *search) {
    if (!search->dialling && !may_redial(search) && base_now() < search->deadline &&
        !search->is_last_try) {
        search->is_last_try = true;
        try_tunnel(search);
    }
    return search->chosen || search->dialling || may_redial(search);
}

result bootstrap_search_read_id(struct bootstrap_search *search, const struct bootstrap_id *id) {
    TRY(bootstrap_cipher_init());
    result outcome = bootstrap_id_decode(id, &search->fields);
    if (outcome == ERR_USAGE)
        bootstrap_foreign_decline(id);
    if (outcome != OK || !search->fields.comm_id_env[0])
        return outcome;
    return bootstrap_comm_id_env_resolve(&search->fields);
}

result bootstrap_search_begin(struct bootstrap_search *search, const struct bootstrap_id *id) {
    if (search->fields.comm_id_env[0] && search->rank == 0)
        TRY(bootstrap_root_serve_comm_id_env(id, &search->fields));
    uint64_t local = bootstrap_id_derive(&search->fields, search->key);
    if (!search->fields.comm_id_env[0] && search->fields.namespace == fabric_namespace()) {
        search->places[search->place_count++] = (struct bootstrap_place){.local = local};
    } else {
        TRY(fabric_scan_all(&search->fabric));
        for (uint32_t i = 0; i < search->fields.address_count; i++)
            add_places(search, &search->fields.addresses[i]);
    }
    search->began = base_now();
    search->retries_end = search->began + time_of_retries();
    search->deadline = search->retries_end + search->timeout;
    for (uint32_t place = 0; place < search->place_count; place++)
        dial(search, place);
    search->redial_at = search->began + REDIAL_EVERY;
    return OK;
}

void bootstrap_search_move(struct bootstrap_search *search) {
    end_calls(search, NULL);
    search->is_moving = true;
    search->tunnelled = false;
    search->dialling = 0;
    for (uint32_t place = 0; place < search->place_count; place++)
        dial(search, place);
    search->redial_at = base_now() + REDIAL_EVERY;
}

void bootstrap_search_turn(struct bootstrap_search *search) {
    redial(search);
    bootstrap_loop_serve(&search->loop, -1, base_now() + BOOTSTRAP_SEARCH_TURN);
}
