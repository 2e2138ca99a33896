/* Telling a rendezvous why an init was refused. The process then keeps that connection open, so
 * that its end shows the ranks which wait that no corrected init will come from it. */
#include "bootstrap/search.h"

#include <unistd.h>

#include "base/cause.h"

#define NOTICE_PATIENCE SECOND

struct notice {
    struct bootstrap_search search;
    struct bootstrap_id id;
    const char *text;
    enum bootstrap_notice_kind kind;
    bool is_over;
    pid_t sender;
};

/* The latest, whose connection is still open; or NULL. Guarded by base_fork_hold. */
static struct notice *standing;

static void on_proven(struct bootstrap_conn *conn) {
    const struct notice *notice = conn->owner;
    uint8_t bytes[16 + BASE_MESSAGE_MAX];
    struct writer request = writer_on(bytes, sizeof bytes);
    put_u32(&request, 0);
    put_u32(&request, notice->search.rank);
    put_u8(&request, (uint8_t)notice->kind);
    put_text(&request, notice->text);
    bootstrap_conn_send(conn, &request, -1);
}

/* The rendezvous answers or hangs up once it has the notice, so no corrected init overtakes it. */
static void on_message(struct bootstrap_conn *conn, struct reader *message) {
    struct notice *notice = conn->owner;
    notice->is_over = true;
    if (get_u8(message) != BOOTSTRAP_NOTED) {
        notice->search.chosen = NULL;
        bootstrap_conn_close(conn);
    }
}

static void on_ended(struct bootstrap_conn *conn) {
    struct notice *notice = conn->owner;
    notice->is_over = true;
    notice->search.chosen = NULL;
}

/* Any further message says that the hang-up which follows is not the end of this process. */
static void withdraw(struct notice *notice) {
    if (notice->search.chosen)
        bootstrap_conn_send_byte(notice->search.chosen, 0);
    bootstrap_loop_close(&notice->search.loop);
    free(notice);
}

/* With `only`, it leaves a notice for another id alone. */
static void replace_standing(struct notice *notice, const struct bootstrap_id *only) {
    base_fork_hold();
    struct notice *earlier = standing;
    bool stays = earlier && only && memcmp(&earlier->id, only, sizeof *only) != 0;
    if (!stays)
        standing = notice;
    base_fork_allow();
    /* A forked child has its parent's entry, but not the socket. */
    if (earlier && !stays && earlier->sender == getpid())
        withdraw(earlier);
}

void bootstrap_notice_withdraw(const struct bootstrap_id *id) {
    replace_standing(NULL, id);
}

static result deliver(struct notice *notice) {
    struct bootstrap_search *search = &notice->search;
    TRY(bootstrap_search_read_id(search, &notice->id));
    TRY(bootstrap_search_begin(search, &notice->id));
    while (!notice->is_over && bootstrap_search_has_hope(search) &&
           base_now() < search->began + NOTICE_PATIENCE)
        bootstrap_search_turn(search);
    return OK;
}

static result tell(const struct bootstrap_id *id, int rank, enum bootstrap_notice_kind kind,
                   const char *text) {
    static const struct bootstrap_handler handler = {on_proven, on_message, on_ended};
    struct notice *notice = calloc(1, sizeof *notice);
    if (!notice)
        return OK;
    notice->search.handler = &handler;
    notice->search.owner = notice;
    notice->search.rank = (uint32_t)rank;
    notice->search.timeout = BOOTSTRAP_LATE_AFTER; /* BRAID_TIMEOUT may be what was refused */
    notice->id = *id;
    notice->text = text;
    notice->kind = kind;
    notice->sender = getpid();
    result outcome = deliver(notice);
    /* The end of the process that serves the id shows by itself. */
    if (notice->search.chosen && kind == BOOTSTRAP_OWN_REFUSAL && !bootstrap_server_has(id))
        replace_standing(notice, NULL);
    else
        withdraw(notice);
    return outcome;
}

result bootstrap_tell_refusal(const struct bootstrap_id *id, int rank, result outcome) {
    if (outcome == OK || !id || !bootstrap_id_is_ours(id) || base_fork_has_inherited())
        return outcome;
    struct base_cause cause;
    (void)base_catch(outcome, &cause);
    result told = tell(id, rank, BOOTSTRAP_OWN_REFUSAL, cause.text);
    /* The caller's last error must be the refusal. */
    return told == OK ? outcome : FAIL(outcome, "%s", cause.text);
}

void bootstrap_pass_on(const struct bootstrap_id *id, uint32_t rank, const char *notice) {
    if (bootstrap_id_is_ours(id))
        (void)tell(id, (int)rank, BOOTSTRAP_PASSED_ON, notice);
}
