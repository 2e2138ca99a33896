/* The dialling side of a rendezvous. It dials all of the id's addresses at once, and keeps the
 * first connection that proves the secret. */
#include "bootstrap/id.h"

#include <errno.h>

#include "base/cause.h"
#include "fabric/diagnose.h"

#define CANCEL_CHECK_EVERY (10 * MILLISECOND)
#define REDIAL_EVERY (250 * MILLISECOND)
#define NOTICE_PATIENCE SECOND

enum {
    DIALS_MAX = 128,
    TUNNEL = DIALS_MAX,      /* in place of a place's number */
    RANK_ZERO_TIMEOUTS = 10, /* how many times BRAID_TIMEOUT it has, to open NCCL_COMM_ID's port */
};

struct join {
    struct bootstrap_loop loop;
    struct bootstrap_id_fields fields;
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    struct fabric fabric;
    struct bootstrap_place places[DIALS_MAX];
    struct fabric_miss misses[DIALS_MAX]; /* how the latest call to each ended */
    bool listed[DIALS_MAX];               /* in `attempts` */
    bool cut_off[DIALS_MAX];              /* no way led there, and it waits to be dialled again */
    uint32_t place_count, dialling, cut_off_count;
    int64_t redial_at;
    int64_t began, timeout, deadline, retries_end;
    /* Neither counts pauses of this process. */
    int64_t silence;  /* of the chosen connection, that counts against the timeout */
    int64_t lateness; /* how long the maker has been silent while its host answered */
    bool tunnelled, is_last_try, waits_for_maker;
    struct bootstrap_claim claim;
    uint32_t reminders;
    bool answered;                 /* by something that is not this rendezvous */
    bool refused;                  /* by another host */
    char untrusted[BASE_TEXT_MAX]; /* what answered, that only a cluster key could vouch for */
    bool was_accepted;             /* a call, when its time ran out */

    uint32_t size, rank;
    const struct writer *peer_info;
    const char *notice; /* why this rank's init was refused; it then only says that, and leaves */
    const atomic_bool *cancel;
    struct bootstrap_roster *roster;
    struct bootstrap_conn *chosen;
    bool done;
    result outcome;
    char attempts[BASE_MESSAGE_MAX / 2];
};

static bootstrap_tunnel_opener *_Atomic open_tunnel;

void bootstrap_use_tunnels(bootstrap_tunnel_opener *open) {
    open_tunnel = open;
}

static void finish(struct join *join, result outcome) {
    join->done = true;
    join->outcome = outcome;
}

static void on_proven(struct bootstrap_conn *conn) {
    struct join *join = conn->owner;
    char why[BASE_TEXT_MAX];
    uint8_t bytes[24 + BOOTSTRAP_PEER_INFO_MAX];
    struct writer request = writer_on(bytes, sizeof bytes);
    /* Peer info holds this process's key, which must reach no stranger. */
    if (join->fields.keyless && !bootstrap_keyless_admits(conn, why)) {
        base_format(join->untrusted, sizeof join->untrusted, "%s", why);
        join->dialling--;
        join->answered = join->refused = true;
        bootstrap_conn_close(conn);
        return;
    }
    join->chosen = conn;
    LIST_EACH (other, join->loop.conns) {
        if (other != conn)
            bootstrap_conn_close(other);
    }
    put_u32(&request, join->size);
    put_u32(&request, join->rank);
    if (join->notice)
        put_text(&request, join->notice);
    else
        put_blob(&request, join->peer_info->bytes, join->peer_info->used);
    if (join->fields.comm_id_env[0])
        put_u64(&request, join->claim.mark);
    bootstrap_conn_send(conn, &request, -1);
}

static result fail_unreadable(const struct join *join) {
    return FAIL(ERR_INTERNAL, "rank %u: the rendezvous gave an answer that could not be read",
                join->rank);
}

static result fail_keyless(const struct join *join, const char *why) {
    return FAIL(
        ERR_USAGE,
        "rank %u needs a cluster key to meet at NCCL_COMM_ID=%s, since %s. " BOOTSTRAP_MAKE_A_KEY,
        join->rank, join->fields.comm_id_env, why);
}

static result take_refusal(const struct join *join, struct reader *message) {
    char text[BASE_TEXT_MAX];
    result failure = get_count(message, ERR_REMOTE);
    get_text(message, text, sizeof text);
    if (message->failed || failure == OK)
        return fail_unreadable(join);
    return FAIL(failure, "rank %u: the rendezvous failed: %s", join->rank, text);
}

static result take_roster(struct join *join, struct reader *message) {
    join->roster->group = get_u64(message);
    struct reader peer_infos = *message;
    for (uint32_t rank = 0; rank < join->size; rank++)
        (void)get_blob(&peer_infos);
    if (peer_infos.failed || peer_infos.left)
        return fail_unreadable(join);
    join->roster->storage = malloc(message->left + 1);
    if (!join->roster->storage)
        return FAIL_MEMORY();
    join->roster->peer_infos =
        reader_on(memcpy(join->roster->storage, message->bytes, message->left), message->left);
    return OK;
}

static void on_message(struct bootstrap_conn *conn, struct reader *message) {
    struct join *join = conn->owner;
    char text[2 * BASE_TEXT_MAX];
    enum bootstrap_reply reply = get_u8(message);
    if (join->notice)
        return;
    if (reply == BOOTSTRAP_NOTICE) {
        get_text(message, text, sizeof text);
        base_warn("rank %u of %u is waiting, and %s", join->rank, join->size, text);
        return;
    }
    if (reply == BOOTSTRAP_WAITING) {
        get_text(message, text, sizeof text);
        join->silence = join->lateness = 0;
        if (text[0])
            base_warn("rank %u of %u is still waiting for these ranks to call init: %s. If one "
                      "has called it, its log says what keeps it away",
                      join->rank, join->size, text);
        return;
    }
    bootstrap_conn_close(conn);
    finish(join,
           reply == BOOTSTRAP_ROSTER    ? take_roster(join, message)
           : reply == BOOTSTRAP_REFUSED ? take_refusal(join, message)
           : reply == BOOTSTRAP_NEEDS_KEY && join->fields.keyless
               ? fail_keyless(
                     join, "rank 0 finds it neither on its fabric, nor its own user's on its host")
               : fail_unreadable(join));
}

static void dial(struct join *join, uint32_t place);

/* Under NCCL_COMM_ID, a host that refuses the connection is alive, and its rank 0 is late. */
static bool waits_for_rank_zero(struct join *join) {
    int64_t timeouts = (base_now() - join->began) / join->timeout;
    if (!join->fields.comm_id_env[0] || join->answered || timeouts >= RANK_ZERO_TIMEOUTS)
        return false;
    if (timeouts > join->reminders) {
        join->reminders++;
        base_warn("rank %u of %u is still waiting for rank 0 to listen at NCCL_COMM_ID=%s",
                  join->rank, join->size, join->fields.comm_id_env);
    }
    join->deadline = base_now() + join->timeout;
    return true;
}

static const char *name_place(const struct join *join, const struct bootstrap_conn *conn,
                              char text[FABRIC_ADDRESS_TEXT_MAX]) {
    if (conn->label == TUNNEL)
        return "the end of a relay";
    const struct bootstrap_place *place = &join->places[conn->label];
    return place->local ? "this host" : fabric_address_text(&place->address, text);
}

/* As when a cable is out, at either end or between. */
static bool is_cut_off(int error) {
    return error == EHOSTUNREACH || error == ENETUNREACH || error == ENETDOWN ||
           error == EADDRNOTAVAIL;
}

static void on_ended(struct bootstrap_conn *conn) {
    struct join *join = conn->owner;
    char address[FABRIC_ADDRESS_TEXT_MAX];
    if (conn == join->chosen && join->notice) {
        finish(join, OK);
        return;
    }
    if (conn == join->chosen) {
        finish(join,
               FAIL(ERR_REMOTE,
                    "rank %u lost the rendezvous (at %s: %s); the process that made the id must "
                    "live until all ranks have called init, and an id serves only once",
                    join->rank, name_place(join, conn, address), conn->why));
        return;
    }
    join->dialling--;
    if (conn->label == TUNNEL) {
        /* Under NCCL_COMM_ID, rank 0 may only be late. */
        join->tunnelled = !join->fields.comm_id_env[0];
        join->refused |= join->tunnelled;
        if (!join->tunnelled && base_now() < join->deadline)
            (void)waits_for_rank_zero(join);
        return;
    }
    const struct bootstrap_place *place = &join->places[conn->label];
    /* A call that the deadline cuts short says less than the one before it did. */
    if (conn->error != ETIMEDOUT || !join->listed[conn->label])
        join->misses[conn->label] = (struct fabric_miss){place->address, conn->error};
    /* A listener with very many callers turns some away. */
    bool turned_away = conn->error == ECONNRESET || conn->error == EPIPE || conn->error == EAGAIN;
    join->answered |= !conn->error;
    bool again = turned_away ? base_now() + 100 * MILLISECOND < join->deadline
                             : conn->error == ECONNREFUSED && waits_for_rank_zero(join);
    if (again || (conn->error && base_now() < join->retries_end)) {
        base_sleep(10 * MILLISECOND);
        dial(join, conn->label);
        return;
    }
    /* The id may hold an address that every host has, such as Docker's. */
    join->refused |= (!conn->error || conn->error == ECONNREFUSED) &&
                     !fabric_has_address(&join->fabric, &place->address);
    if (is_cut_off(conn->error)) {
        join->cut_off[conn->label] = true;
        join->cut_off_count++;
    }
    if (join->listed[conn->label])
        return;
    join->listed[conn->label] = true;
    base_append(join->attempts, sizeof join->attempts, "%s%s%s%s: %s",
                join->attempts[0] ? "; " : "", name_place(join, conn, address),
                place->through ? " from " : "", place->through ? place->through->name : "",
                conn->why);
}

static const struct bootstrap_handler handler = {on_proven, on_message, on_ended};

static void dial(struct join *join, uint32_t place) {
    struct bootstrap_conn *conn = bootstrap_loop_dial(&join->loop, &join->places[place], join->key,
                                                      INT64_MAX, &handler, join);
    if (conn) {
        conn->label = place;
        join->dialling++;
        bootstrap_conn_watch_host(conn);
    }
}

static void try_tunnel(struct join *join) {
    const struct bootstrap_id_fields *fields = &join->fields;
    bootstrap_tunnel_opener *open = open_tunnel;
    if (!open || join->tunnelled || join->chosen)
        return;
    int fd =
        open(&(struct bootstrap_maker){fields->namespace, fields->addresses, fields->address_count,
                                       bootstrap_id_local_name(fields)});
    struct bootstrap_conn *conn =
        fd < 0 ? NULL : bootstrap_loop_dial_over(&join->loop, fd, join->key, &handler, join);
    if (conn) {
        conn->label = TUNNEL;
        join->dialling++;
        join->tunnelled = true;
    }
}

/* A host that nothing reaches gets BRAID_TIMEOUT. One that has refused a call needs no more. */
static bool may_redial(const struct join *join) {
    return join->cut_off_count && !join->chosen && !join->refused && base_now() < join->deadline;
}

static void redial(struct join *join) {
    if (base_now() < join->redial_at)
        return;
    join->redial_at = base_now() + REDIAL_EVERY;
    try_tunnel(join);
    if (!may_redial(join))
        return;
    join->cut_off_count = 0;
    for (uint32_t place = 0; place < join->place_count; place++) {
        if (join->cut_off[place])
            dial(join, place);
        join->cut_off[place] = false;
    }
}

static void add_place(struct join *join, const struct fabric_address *address,
                      const struct fabric_nic *through) {
    if (join->place_count < DIALS_MAX)
        join->places[join->place_count++] =
            (struct bootstrap_place){.address = *address,
                                     .port = join->fields.port,
                                     .through = through,
                                     .packet_max = BOOTSTRAP_SAFE_PACKET};
}

static bool is_loopback(const struct fabric_address *address) {
    return fabric_address_on_link(&fabric_loopback, address) ||
           memcmp(address->bytes, (uint8_t[16]){[15] = 1}, sizeof address->bytes) == 0;
}

/* Link-local addresses, and subnets that several devices share, have to be tried from each one. */
static void add_places(struct join *join, const struct fabric_address *address) {
    const struct fabric_nic *ways[FABRIC_NICS_MAX];
    uint32_t count = 0;
    for (uint32_t i = 0; i < join->fabric.count; i++) {
        const struct fabric_nic *nic = &join->fabric.nics[i];
        bool on_link = false;
        for (uint32_t a = 0; a < nic->address_count && !nic->infiniband; a++)
            on_link |= fabric_address_on_link(&nic->addresses[a], address);
        if (on_link)
            ways[count++] = nic;
    }
    /* For any other address the kernel takes the default route, which is the management network. */
    bool routable = count || is_loopback(address) || !setting_is(SETTING_MANAGEMENT, "off");
    if (routable && !fabric_address_is_scoped(address))
        add_place(join, address, NULL);
    for (uint32_t i = 0; i < count && (count > 1 || fabric_address_is_scoped(address)); i++)
        add_place(join, address, ways[i]);
}

static result read_id(struct join *join, const struct bootstrap_id *id) {
    struct bootstrap_id_fields *fields = &join->fields;
    result outcome = bootstrap_id_decode(id, fields);
    if (outcome == ERR_USAGE)
        bootstrap_foreign_decline(id);
    if (outcome != OK || !fields->comm_id_env[0])
        return outcome;
    TRY(bootstrap_comm_id_env_resolve(fields));
    if (!join->notice)
        TRY(bootstrap_claim_take(&join->claim, fields->port, join->rank));
    return join->rank == 0 ? bootstrap_root_serve_comm_id_env(id, fields) : OK;
}

/* Under NCCL_COMM_ID, an address of this host means this host. In an id it may be a duplicate. */
static bool is_own(const struct join *join, const struct bootstrap_place *place) {
    return is_loopback(&place->address) ||
           (join->fields.comm_id_env[0] && !join->fabric.is_isolated &&
            fabric_has_address(&join->fabric, &place->address));
}

static void explain_unreached(const struct join *join, char *text, size_t size) {
    const char *ended = join->fields.comm_id_env[0]
                            ? "rank 0 must run there, with Braid and not NCCL itself, and with the "
                              "same cluster key"
                            : "the process that made the id must still be running, and an id "
                              "serves only once";
    bool is_here = join->place_count && (join->places[0].local || is_own(join, &join->places[0]));
    enum fabric_cause cause =
        fabric_diagnose(&join->fabric, join->misses, join->place_count, join->fields.port, text);
    bool is_starved = false;
    for (uint32_t place = 0; place < join->place_count; place++)
        is_starved |= fabric_error_is_local(join->misses[place].error);
    if (is_starved) {
        base_format(text, size, "this process has run out of descriptors or memory");
    } else if (is_here || cause >= FABRIC_REFUSED || (join->refused && cause < FABRIC_DROPPED)) {
        base_format(text, size, "%s", ended);
        if (!is_here && join->fabric.is_isolated) {
            base_append(text, size, ". If that is so, this process is " FABRIC_CONTAINER);
        } else if (!is_here && cause == FABRIC_REFUSED) {
            base_append(text, size, ". If that is so, a firewall refuses the port; ");
            fabric_advise_on_firewall(join->fields.port, text, size);
        }
    } else if (join->was_accepted) {
        base_format(text, size,
                    "its host takes the call, and it does not answer; see whether it "
                    "is stopped");
    }
}

static result fail_unreached(const struct join *join) {
    if (join->untrusted[0])
        return fail_keyless(join, join->untrusted);
    char cause[2 * BASE_TEXT_MAX];
    const char *attempts = join->attempts[0] ? join->attempts : "no call was made";
    explain_unreached(join, cause, sizeof cause);
    if (join->fields.comm_id_env[0])
        return FAIL(ERR_SYSTEM, "rank %u cannot reach rank 0 at NCCL_COMM_ID=%s: %s (%s)",
                    join->rank, join->fields.comm_id_env, cause, attempts);
    return FAIL(ERR_SYSTEM, "rank %u cannot reach the rendezvous on port %u: %s (%s)", join->rank,
                join->fields.port, cause, attempts);
}

static result fail_silent(const struct join *join) {
    char address[FABRIC_ADDRESS_TEXT_MAX];
    return FAIL(ERR_REMOTE,
                "rank %u: the process that made the id (usually rank 0; at %s) has been silent for "
                "%d s (BRAID_TIMEOUT); see whether it is stopped, and check its cables",
                join->rank, name_place(join, join->chosen, address), (int)(join->timeout / SECOND));
}

/* Whether the maker's host holds a connection for it. Under NCCL_COMM_ID, what has not yet proved
 * the key may be some other program, which is not waited for for ever. A tunnel shows nothing of
 * that host, but the links end it if the host stays silent. */
static bool is_held(const struct join *join, bool by_tunnel) {
    bool is_unsure = join->fields.comm_id_env[0] && !join->chosen &&
                     join->lateness > RANK_ZERO_TIMEOUTS * join->timeout;
    LIST_EACH (conn, is_unsure ? NULL : join->loop.conns) {
        if ((conn->label == TUNNEL) == by_tunnel && bootstrap_conn_is_accepted(conn) &&
            bootstrap_conn_host_answers(conn))
            return true;
    }
    return false;
}

/* Of a turn's time, only so much can have passed with this process running. */
static void count_time(struct join *join, int64_t passed) {
    int64_t ran = MIN(passed, 4 * CANCEL_CHECK_EVERY);
    join->deadline += passed - ran;
    bool host_answers = is_held(join, false);
    join->waits_for_maker = !setting_text(SETTING_TIMEOUT) && (host_answers || is_held(join, true));
    if (!join->waits_for_maker) {
        join->silence += join->chosen ? ran : 0;
        return;
    }
    if (join->lateness < BOOTSTRAP_LATE_AFTER && join->lateness + ran >= BOOTSTRAP_LATE_AFTER)
        base_warn("rank %u waits for the process that made the id (usually rank 0), which has not "
                  "answered for %d s. %s; BRAID_TIMEOUT, if it is set, ends such a wait",
                  join->rank, (int)(BOOTSTRAP_LATE_AFTER / SECOND),
                  host_answers ? "Its host answers, so it is stopped or starved"
                               : "It is stopped or starved, or its host is cut off");
    join->lateness += ran;
    join->silence = 0;
    if (host_answers)
        join->deadline = MAX(join->deadline, base_now() + join->timeout);
}

static void end_overdue_calls(struct join *join) {
    LIST_EACH (conn, join->chosen || base_now() < join->deadline ? NULL : join->loop.conns) {
        join->was_accepted |= conn->label != TUNNEL && bootstrap_conn_is_accepted(conn);
        if (conn->label != TUNNEL || !join->waits_for_maker)
            bootstrap_conn_fail(conn, ETIMEDOUT);
    }
}

/* As long as NCCL would go on dialling, if either of its settings is given: each wait is longer
 * than the one before by the same step. */
static int64_t time_of_retries(void) {
    int64_t count = setting_number(SETTING_SOCKET_RETRY_CNT);
    if (!setting_text(SETTING_SOCKET_RETRY_CNT) && !setting_text(SETTING_SOCKET_RETRY_SLEEP_MSEC))
        return 0;
    return count * (count + 1) / 2 * setting_number(SETTING_SOCKET_RETRY_SLEEP_MSEC) * MILLISECOND;
}

static bool has_hope(struct join *join) {
    if (!join->dialling && !may_redial(join) && base_now() < join->deadline && !join->is_last_try) {
        join->is_last_try = true;
        try_tunnel(join);
    }
    return join->dialling || may_redial(join);
}

static result begin(struct join *join, const struct bootstrap_id *id) {
    TRY(read_id(join, id));
    uint64_t local = bootstrap_id_derive(&join->fields, join->key);
    if (!join->fields.comm_id_env[0] && join->fields.namespace == fabric_namespace()) {
        join->places[join->place_count++] = (struct bootstrap_place){.local = local};
    } else {
        TRY(fabric_scan_all(&join->fabric));
        for (uint32_t i = 0; i < join->fields.address_count; i++)
            add_places(join, &join->fields.addresses[i]);
    }
    join->began = base_now();
    join->retries_end = join->began + time_of_retries();
    join->deadline = join->retries_end + join->timeout;
    for (uint32_t place = 0; place < join->place_count; place++)
        dial(join, place);
    join->redial_at = join->began + REDIAL_EVERY;
    return OK;
}

static result run(struct join *join, const struct bootstrap_id *id) {
    join->timeout = setting_number(SETTING_TIMEOUT) * SECOND;
    TRY(begin(join, id));
    for (int64_t before = join->began; !join->done && has_hope(join);) {
        if (join->cancel && *join->cancel)
            return FAIL(ERR_USAGE, "rank %u: the communicator was aborted during its init",
                        join->rank);
        errno = join->chosen ? 0 : bootstrap_root_starvation(id);
        if (errno)
            return FAIL(ERR_SYSTEM, "rank %u: the rendezvous cannot accept its connection: %m",
                        join->rank);
        if (join->chosen && join->silence > join->timeout)
            return fail_silent(join);
        redial(join);
        bootstrap_loop_serve(&join->loop, -1, base_now() + CANCEL_CHECK_EVERY);
        int64_t now = base_now();
        count_time(join, now - before);
        before = now;
        end_overdue_calls(join);
    }
    return join->done ? join->outcome : fail_unreached(join);
}

result bootstrap_join(const struct bootstrap_id *id, uint32_t size, uint32_t rank,
                      const struct writer *peer_info, const atomic_bool *cancel,
                      struct bootstrap_roster *roster) {
    if (size > BOOTSTRAP_RANKS_MAX || rank >= size)
        return FAIL(ERR_ARGUMENT, "there is no rank %u of %u: a job has from 1 to %d ranks", rank,
                    size, BOOTSTRAP_RANKS_MAX);
    if (peer_info->failed || peer_info->used > BOOTSTRAP_PEER_INFO_MAX)
        return FAIL(ERR_INTERNAL, "rank %u's peer info is longer than %d bytes", rank,
                    BOOTSTRAP_PEER_INFO_MAX);
    TRY(bootstrap_cipher_init());
    struct join *join = calloc(1, sizeof *join);
    if (!join)
        return FAIL_MEMORY();
    join->size = size;
    join->rank = rank;
    join->peer_info = peer_info;
    join->cancel = cancel;
    join->roster = roster;
    result outcome = run(join, id);
    bootstrap_loop_close(&join->loop);
    bootstrap_claim_release(&join->claim);
    free(join);
    return outcome;
}

/* The rendezvous hangs up once it has the notice, so a corrected init cannot overtake that. */
static result deliver_notice(struct join *join, const struct bootstrap_id *id) {
    join->timeout = BOOTSTRAP_LATE_AFTER; /* not BRAID_TIMEOUT, which may be what was refused */
    TRY(bootstrap_cipher_init());
    TRY(begin(join, id));
    while (!join->done && has_hope(join) && base_now() < join->began + NOTICE_PATIENCE) {
        redial(join);
        bootstrap_loop_serve(&join->loop, -1, base_now() + CANCEL_CHECK_EVERY);
    }
    return OK;
}

result bootstrap_tell_refusal(const struct bootstrap_id *id, int rank, result outcome) {
    if (outcome == OK || !id || !bootstrap_id_is_ours(id) || base_fork_has_inherited())
        return outcome;
    struct base_cause cause;
    struct join *join = calloc(1, sizeof *join);
    if (!join)
        return outcome;
    (void)base_catch(outcome, &cause);
    join->rank = (uint32_t)rank;
    join->notice = cause.text;
    result told = deliver_notice(join, id);
    bootstrap_loop_close(&join->loop);
    free(join);
    /* The caller's last error must be the refusal. */
    return told == OK ? outcome : FAIL(outcome, "%s", cause.text);
}
