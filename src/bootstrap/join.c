/* A rank's side of a rendezvous: its request, the answers, and the wait for a maker that is late.
 */
#include "bootstrap/search.h"

#include <errno.h>
#include <sodium.h>

#define MOVE_EVERY SECOND

struct join {
    struct bootstrap_search search;
    struct bootstrap_claim claim;
    uint64_t ticket;
    int64_t move_at;
    /* Neither counts pauses of this process. */
    int64_t silence;  /* of the chosen connection, that counts against the timeout */
    int64_t lateness; /* how long the maker has been silent while its host answered */
    bool waits_for_maker;
    char notice[2 * BASE_TEXT_MAX]; /* the latest; or empty */

    const struct writer *peer_info;
    const atomic_bool *cancel;
    struct bootstrap_roster *roster;
    bool done;
    result outcome;
};

static void finish(struct join *join, result outcome) {
    join->done = true;
    join->outcome = outcome;
}

static void on_proven(struct bootstrap_conn *conn) {
    const struct join *join = conn->owner;
    uint8_t bytes[32 + BOOTSTRAP_PEER_INFO_MAX];
    struct writer request = writer_on(bytes, sizeof bytes);
    put_u32(&request, join->search.size);
    put_u32(&request, join->search.rank);
    put_blob(&request, join->peer_info->bytes, join->peer_info->used);
    put_u64(&request, join->ticket);
    if (join->search.fields.comm_id_env[0])
        put_u64(&request, join->claim.mark);
    bootstrap_conn_send(conn, &request, -1);
}

static result fail_unreadable(const struct join *join) {
    return FAIL(ERR_INTERNAL, "rank %u: the rendezvous gave an answer that could not be read",
                join->search.rank);
}

static result take_refusal(const struct join *join, struct reader *message) {
    char text[BOOTSTRAP_REASON_MAX];
    result failure = get_count(message, ERR_REMOTE);
    get_text(message, text, sizeof text);
    if (message->failed || failure == OK)
        return fail_unreadable(join);
    return FAIL(failure, "rank %u: the rendezvous failed: %s", join->search.rank, text);
}

static result take_roster(struct join *join, struct reader *message) {
    join->roster->group = get_u64(message);
    struct reader peer_infos = *message;
    for (uint32_t rank = 0; rank < join->search.size; rank++)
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

static result take_outcome(struct join *join, enum bootstrap_reply reply, struct reader *message) {
    if (reply == BOOTSTRAP_ROSTER)
        return take_roster(join, message);
    if (reply == BOOTSTRAP_REFUSED)
        return take_refusal(join, message);
    if (reply == BOOTSTRAP_NEEDS_KEY && join->search.fields.keyless)
        return bootstrap_search_fail_keyless(
            &join->search, "rank 0 finds it neither on its fabric, nor its own user's on its host");
    return fail_unreadable(join);
}

static void on_message(struct bootstrap_conn *conn, struct reader *message) {
    struct join *join = conn->owner;
    const struct bootstrap_search *search = &join->search;
    char missing[BASE_TEXT_MAX];
    enum bootstrap_reply reply = get_u8(message);
    if (join->done)
        return;
    if (reply == BOOTSTRAP_NOTICE) {
        get_text(message, join->notice, sizeof join->notice);
        base_warn("rank %u of %u is waiting, and %s", search->rank, search->size, join->notice);
    } else if (reply == BOOTSTRAP_WAITING) {
        get_text(message, missing, sizeof missing);
        join->silence = join->lateness = 0;
        if (missing[0])
            base_warn("rank %u of %u is still waiting for these ranks to call init: %s. If one "
                      "has called it, its log says what keeps it away",
                      search->rank, search->size, missing);
    } else {
        bootstrap_conn_close(conn);
        finish(join, take_outcome(join, reply, message));
    }
}

/* The rendezvous keeps only one of a rank's connections, and hangs up on the others. */
static void on_ended(struct bootstrap_conn *conn) {
    struct join *join = conn->owner;
    char address[FABRIC_ADDRESS_TEXT_MAX];
    LIST_EACH (other, join->search.loop.conns) {
        if (other->state == BOOTSTRAP_PROVEN) {
            join->search.chosen = other;
            return;
        }
    }
    if (join->done)
        return;
    finish(join, FAIL(ERR_REMOTE,
                      "rank %u lost the rendezvous (at %s: %s); the process that made the id must "
                      "live until all ranks have called init, and an id serves only once%s%s",
                      join->search.rank, bootstrap_search_name(&join->search, conn, address),
                      conn->why, join->notice[0] ? ". Before that, " : "", join->notice));
}

static result fail_silent(const struct join *join) {
    char address[FABRIC_ADDRESS_TEXT_MAX];
    return FAIL(ERR_REMOTE,
                "rank %u: the process that made the id (usually rank 0; at %s) has been silent for "
                "%d s (BRAID_TIMEOUT); see whether it is stopped, and check its cables",
                join->search.rank,
                bootstrap_search_name(&join->search, join->search.chosen, address),
                (int)(join->search.timeout / SECOND));
}

/* Whether the maker's host holds a connection for it. Under NCCL_COMM_ID, what has not yet proved
 * the key may be some other program, which is not waited for for ever. A tunnel shows nothing of
 * that host, but the links end it if the host stays silent. */
static bool is_held(const struct join *join, bool by_tunnel) {
    bool is_unsure = join->search.fields.comm_id_env[0] && !join->search.chosen &&
                     join->lateness > BOOTSTRAP_RANK_ZERO_TIMEOUTS * join->search.timeout;
    LIST_EACH (conn, is_unsure ? NULL : join->search.loop.conns) {
        if (by_tunnel && join->search.chosen && conn->state != BOOTSTRAP_PROVEN)
            continue;
        if ((conn->label == BOOTSTRAP_TUNNEL) == by_tunnel && bootstrap_conn_is_accepted(conn) &&
            bootstrap_conn_host_answers(conn))
            return true;
    }
    return false;
}

/* Of a turn's time, only so much can have passed with this process running. */
static void count_time(struct join *join, int64_t passed) {
    int64_t ran = MIN(passed, 4 * BOOTSTRAP_SEARCH_TURN);
    join->search.deadline += passed - ran;
    bool host_answers = is_held(join, false);
    join->waits_for_maker = !setting_text(SETTING_TIMEOUT) && (host_answers || is_held(join, true));
    if (!join->waits_for_maker) {
        join->silence += join->search.chosen ? ran : 0;
        return;
    }
    if (join->lateness < BOOTSTRAP_LATE_AFTER && join->lateness + ran >= BOOTSTRAP_LATE_AFTER)
        base_warn("rank %u waits for the process that made the id (usually rank 0), which has not "
                  "answered for %d s. %s; BRAID_TIMEOUT, if it is set, ends such a wait",
                  join->search.rank, (int)(BOOTSTRAP_LATE_AFTER / SECOND),
                  host_answers ? "Its host answers, so it is stopped or starved"
                               : "It is stopped or starved, or its host is cut off");
    join->lateness += ran;
    join->silence = 0;
    if (host_answers)
        join->search.deadline = MAX(join->search.deadline, base_now() + join->search.timeout);
}

static void end_overdue_calls(struct join *join) {
    LIST_EACH (conn, join->search.chosen || base_now() < join->search.deadline
                         ? NULL
                         : join->search.loop.conns) {
        join->search.was_accepted |=
            conn->label != BOOTSTRAP_TUNNEL && bootstrap_conn_is_accepted(conn);
        if (conn->label != BOOTSTRAP_TUNNEL || !join->waits_for_maker)
            bootstrap_conn_fail(conn, ETIMEDOUT);
    }
}

/* The earlier connection stays open, or the rendezvous might take its end for this rank's. */
static void move_if_cut_off(struct join *join) {
    if (join->done || !join->search.chosen || base_now() < join->move_at || is_held(join, false) ||
        is_held(join, true))
        return;
    join->move_at = base_now() + MOVE_EVERY;
    bootstrap_search_move(&join->search);
}

static result run(struct join *join, const struct bootstrap_id *id) {
    struct bootstrap_search *search = &join->search;
    TRY(bootstrap_search_read_id(search, id));
    randombytes_buf(&join->ticket, sizeof join->ticket);
    if (search->fields.comm_id_env[0])
        TRY(bootstrap_claim_take(&join->claim, search->fields.port, search->rank));
    TRY(bootstrap_search_begin(search, id));
    for (int64_t before = search->began; !join->done && bootstrap_search_has_hope(search);) {
        if (join->cancel && *join->cancel)
            return FAIL(ERR_USAGE, "rank %u: the communicator was aborted during its init",
                        search->rank);
        errno = search->chosen ? 0 : bootstrap_root_starvation(id);
        if (errno)
            return FAIL(ERR_SYSTEM, "rank %u: the rendezvous cannot accept its connection: %m",
                        search->rank);
        if (search->chosen && join->silence > search->timeout)
            return fail_silent(join);
        bootstrap_search_turn(search);
        int64_t now = base_now();
        count_time(join, now - before);
        before = now;
        end_overdue_calls(join);
        move_if_cut_off(join);
    }
    return join->done ? join->outcome : bootstrap_search_fail(search);
}

result bootstrap_join(const struct bootstrap_id *id, uint32_t size, uint32_t rank,
                      const struct writer *peer_info, const atomic_bool *cancel,
                      struct bootstrap_roster *roster) {
    static const struct bootstrap_handler handler = {on_proven, on_message, on_ended};
    if (size > BOOTSTRAP_RANKS_MAX || rank >= size)
        return FAIL(ERR_ARGUMENT, "there is no rank %u of %u: a job has from 1 to %d ranks", rank,
                    size, BOOTSTRAP_RANKS_MAX);
    if (peer_info->failed || peer_info->used > BOOTSTRAP_PEER_INFO_MAX)
        return FAIL(ERR_INTERNAL, "rank %u's peer info is longer than %d bytes", rank,
                    BOOTSTRAP_PEER_INFO_MAX);
    struct join *join = calloc(1, sizeof *join);
    if (!join)
        return FAIL_MEMORY();
    join->search.handler = &handler;
    join->search.owner = join;
    join->search.size = size;
    join->search.rank = rank;
    join->search.timeout = setting_number(SETTING_TIMEOUT) * SECOND;
    join->peer_info = peer_info;
    join->cancel = cancel;
    join->roster = roster;
    bootstrap_notice_withdraw(id);
    result outcome = run(join, id);
    if (outcome != OK)
        bootstrap_root_await_refusals();
    bootstrap_loop_close(&join->search.loop);
    bootstrap_claim_release(&join->claim);
    free(join);
    return outcome;
}
