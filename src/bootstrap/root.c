#include "bootstrap/root.h"

#include <sodium.h>

/* A process whose init was refused may be a stray, or be started again. So its end fails the others
 * only after this long, or after BRAID_TIMEOUT if that is less. */
#define RESTART_PATIENCE (5 * SECOND)

struct bootstrap_guest {
    struct bootstrap_conn *conn;
    struct queue peer_info;
    uint64_t ticket, mark;
};

struct request {
    uint32_t size, rank;
    struct reader peer_info;
    uint64_t ticket, mark;
    bool is_readable;
};

struct bootstrap_root *bootstrap_root_make(const struct bootstrap_secret *secret,
                                           bool comm_id_env) {
    struct bootstrap_root *root = malloc(sizeof *root);
    if (root)
        *root = (struct bootstrap_root){
            .secret = *secret, .comm_id_env = comm_id_env, .heartbeat_at = INT64_MAX};
    return root;
}

static void free_guests(struct bootstrap_root *root) {
    for (uint32_t rank = 0; rank < root->size; rank++)
        queue_free(&root->guests[rank].peer_info);
    free(root->guests);
    root->guests = NULL;
    root->size = root->arrived = 0;
}

static void withdraw_notice(struct bootstrap_root *root, struct bootstrap_notice *notice) {
    if (notice->conn)
        bootstrap_conn_close(notice->conn);
    *notice = root->notices[--root->notice_count];
}

static void withdraw_all_notices(struct bootstrap_root *root) {
    while (root->notice_count)
        withdraw_notice(root, &root->notices[0]);
}

static void tell_all(struct bootstrap_root *root, const struct writer *message, bool last) {
    for (uint32_t rank = 0; rank < root->size; rank++) {
        struct bootstrap_conn *conn = root->guests[rank].conn;
        if (conn)
            bootstrap_conn_send(conn, message, -1);
        if (conn && last) {
            bootstrap_conn_close(conn);
            root->guests[rank].conn = NULL;
        }
    }
}

/* Sends root->reason to the ranks that wait, and to `newcomer` if there is one. */
static void refuse(struct bootstrap_root *root, result failure, struct bootstrap_conn *newcomer) {
    uint8_t bytes[8 + sizeof root->reason];
    struct writer message = writer_on(bytes, sizeof bytes);
    root->failure = failure;
    if (!root->leave_at)
        root->leave_at = base_now() + BOOTSTRAP_FAREWELL;
    put_u8(&message, BOOTSTRAP_REFUSED);
    put_u32(&message, failure);
    put_text(&message, root->reason);
    base_fork_hold(); /* for bootstrap_root_await_refusals. No send blocks */
    tell_all(root, &message, true);
    if (newcomer) {
        bootstrap_conn_send(newcomer, &message, -1);
        bootstrap_conn_close(newcomer);
    }
    base_fork_allow();
    free_guests(root);
    withdraw_all_notices(root);
}

void bootstrap_root_await_refusals(void) {
    base_fork_hold();
    base_fork_allow();
}

void bootstrap_root_fail(struct bootstrap_root *root, result failure, const char *format, ...) {
    if (root->leave_at)
        return;
    va_list arguments;
    va_start(arguments, format);
    base_format_list(root->reason, sizeof root->reason, format, arguments);
    va_end(arguments);
    refuse(root, failure, NULL);
}

static void send_roster(struct bootstrap_root *root) {
    size_t size = 16 + (size_t)root->size * (4 + BOOTSTRAP_PEER_INFO_MAX);
    struct writer message = writer_on(malloc(size), size);
    if (!message.bytes || !bootstrap_parting_begin(&root->parting, root->size)) {
        free(message.bytes);
        bootstrap_root_fail(root, ERR_SYSTEM, "its host ran out of memory");
        return;
    }
    uint64_t group;
    randombytes_buf(&group, sizeof group);
    put_u8(&message, BOOTSTRAP_ROSTER);
    put_u64(&message, group);
    for (uint32_t rank = 0; rank < root->size; rank++) {
        struct queue *peer_info = &root->guests[rank].peer_info;
        put_blob(&message, queue_front(peer_info), queue_length(peer_info));
        queue_free(peer_info);
    }
    withdraw_all_notices(root);
    root->arrived = 0;
    root->rounds++;
    root->heartbeat_at = INT64_MAX;
    root->parting.roster = message;
    for (uint32_t rank = 0; rank < root->size; rank++) {
        struct bootstrap_guest *guest = &root->guests[rank];
        bootstrap_parting_send(&root->parting, rank, guest->ticket, guest->conn);
        guest->conn = NULL;
    }
    if (!root->comm_id_env)
        root->leave_at = base_now() + setting_number(SETTING_TIMEOUT) * SECOND;
}

static void send_notice(struct bootstrap_conn *conn, const struct bootstrap_notice *notice) {
    uint8_t bytes[8 + sizeof notice->text];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, BOOTSTRAP_NOTICE);
    put_text(&message, notice->text);
    if (conn)
        bootstrap_conn_send(conn, &message, -1);
}

static void send_notices(const struct bootstrap_root *root, struct bootstrap_conn *conn) {
    for (uint32_t i = 0; i < root->notice_count; i++)
        send_notice(conn, &root->notices[i]);
}

static struct bootstrap_notice *find_notice_of(const struct bootstrap_root *root, uint32_t rank) {
    for (uint32_t i = 0; i < root->notice_count; i++)
        if (root->notices[i].rank == rank)
            return &root->notices[i];
    return NULL;
}

static struct bootstrap_notice *find_notice_by(const struct bootstrap_root *root,
                                               const struct bootstrap_conn *conn) {
    for (uint32_t i = 0; i < root->notice_count; i++)
        if (root->notices[i].conn == conn)
            return &root->notices[i];
    return NULL;
}

static struct bootstrap_notice read_notice(struct bootstrap_conn *conn, struct reader *message) {
    char cause[2 * BASE_TEXT_MAX];
    char address[FABRIC_ADDRESS_TEXT_MAX];
    struct bootstrap_notice notice = {.rank = get_u32(message)};
    bool is_own = get_u8(message) == BOOTSTRAP_OWN_REFUSAL;
    get_text(message, cause, sizeof cause);
    if (is_own) {
        notice.conn = conn;
        base_format(notice.text, sizeof notice.text,
                    "an init as rank %d (at %s) was refused: ", (int)notice.rank,
                    fabric_address_text(&conn->caller, address));
    }
    base_append(notice.text, sizeof notice.text, "%s", cause);
    return notice;
}

/* Returns whether it keeps the connection. */
static bool take_notice(struct bootstrap_root *root, struct bootstrap_conn *conn,
                        struct reader *message) {
    struct bootstrap_notice notice = read_notice(conn, message);
    struct bootstrap_notice *earlier = find_notice_of(root, notice.rank);
    root->has_only_notices = !root->size && !root->leave_at && !root->comm_id_env;
    if (message->failed || root->leave_at || (earlier && earlier->conn && !notice.conn))
        return false;
    /* A program may repeat one mistake in a loop. */
    bool is_new = !earlier || strcmp(earlier->text, notice.text) != 0;
    for (uint32_t rank = 0; rank < root->size && is_new; rank++)
        send_notice(root->guests[rank].conn, &notice);
    if (earlier)
        withdraw_notice(root, earlier);
    if (root->notice_count == BOOTSTRAP_NOTICES_MAX ||
        !RESERVE(root->notices, root->notice_capacity, root->notice_count + 1))
        return false;
    root->notices[root->notice_count++] = notice;
    return notice.conn;
}

static int64_t heartbeat_interval(void) {
    return MIN(setting_number(SETTING_TIMEOUT) * SECOND / 4, SECOND);
}

static struct request read_request(const struct bootstrap_root *root, struct reader *message) {
    struct request request = {.size = get_count(message, BOOTSTRAP_RANKS_MAX)};
    request.rank = get_u32(message);
    request.peer_info = get_blob(message);
    request.ticket = get_u64(message);
    request.mark = root->comm_id_env ? get_u64(message) : 0;
    request.is_readable = !message->failed && request.rank < request.size &&
                          request.peer_info.left <= BOOTSTRAP_PEER_INFO_MAX;
    return request;
}

/* Returns whether it is from a rank that has come before, and now comes by another way. */
static bool take_back(struct bootstrap_root *root, struct bootstrap_conn *conn,
                      const struct request *request) {
    if (!request->is_readable)
        return false;
    if (bootstrap_parting_has(&root->parting, request->rank, request->ticket)) {
        bootstrap_parting_send(&root->parting, request->rank, request->ticket, conn);
        return true;
    }
    struct bootstrap_guest *guest =
        request->rank < root->size ? &root->guests[request->rank] : NULL;
    if (!guest || !guest->conn || guest->conn == conn || guest->ticket != request->ticket)
        return false;
    bootstrap_conn_close(guest->conn);
    guest->conn = conn;
    return true;
}

static result admit(struct bootstrap_root *root, struct bootstrap_conn *conn,
                    const struct request *request) {
    uint32_t size = request->size;
    uint32_t rank = request->rank;
    struct reader peer_info = request->peer_info;
    if (!root->guests && request->is_readable &&
        (root->guests = calloc(size, sizeof *root->guests)))
        root->size = size;
    if (!request->is_readable || !root->guests)
        base_format(root->reason, sizeof root->reason, "a rank's request could not be read");
    else if (root->rounds && (size != root->size || request->mark != root->guests[rank].mark))
        base_format(root->reason, sizeof root->reason,
                    "rank %u of %u was not that in the first communicator. " BOOTSTRAP_ONE_SET,
                    rank, size);
    else if (size != root->size)
        base_format(root->reason, sizeof root->reason,
                    "rank %u passed nranks %u, but an earlier rank passed %u", rank, size,
                    root->size);
    else if (root->guests[rank].conn)
        base_format(root->reason, sizeof root->reason, "two callers both passed rank %u", rank);
    else if (!queue_push(&root->guests[rank].peer_info, peer_info.bytes, peer_info.left))
        base_format(root->reason, sizeof root->reason, "its host ran out of memory");
    if (root->reason[0])
        return ERR_USAGE;
    root->guests[rank].conn = conn;
    root->guests[rank].ticket = request->ticket;
    root->guests[rank].mark = request->mark;
    struct bootstrap_notice *notice = find_notice_of(root, rank);
    if (notice)
        withdraw_notice(root, notice);
    if (!root->arrived++) {
        root->heartbeat_at = base_now() + heartbeat_interval();
        root->remind_at = base_now() + setting_number(SETTING_PATIENCE) * SECOND;
    }
    return OK;
}

void bootstrap_root_take(struct bootstrap_root *root, struct bootstrap_conn *conn,
                         struct reader *message) {
    /* A rank has nothing more to say on a connection by which it has had the roster. */
    if (bootstrap_parting_lose(&root->parting, conn)) {
        bootstrap_conn_close(conn);
        return;
    }
    struct bootstrap_notice *released = find_notice_by(root, conn);
    struct reader notice = *message;
    struct request request = read_request(root, message);
    bool is_notice = get_u32(&notice) == 0 && !notice.failed;
    if (released) {
        released->conn = NULL;
    } else if (is_notice && take_notice(root, conn, &notice)) {
        bootstrap_conn_send_byte(conn, BOOTSTRAP_NOTED);
        return;
    }
    if (!released && take_back(root, conn, &request))
        return;
    if (released || is_notice || (root->leave_at && !root->failure)) {
        bootstrap_conn_close(conn);
        return;
    }
    root->has_only_notices = false;
    result outcome = root->failure ? root->failure : admit(root, conn, &request);
    if (outcome != OK)
        refuse(root, outcome, conn);
    else if (root->arrived == root->size)
        send_roster(root);
    else
        send_notices(root, conn);
}

void bootstrap_root_lose(struct bootstrap_root *root, const struct bootstrap_conn *conn) {
    char address[FABRIC_ADDRESS_TEXT_MAX];
    struct bootstrap_notice *notice = find_notice_by(root, conn);
    (void)bootstrap_parting_lose(&root->parting, conn);
    if (notice) {
        notice->conn = NULL;
        notice->ended_at = base_now();
    }
    for (uint32_t rank = 0; rank < root->size; rank++) {
        if (root->guests[rank].conn != conn)
            continue;
        root->guests[rank].conn = NULL;
        bootstrap_root_fail(root, ERR_REMOTE,
                            "rank %u went away while waiting for the others (at %s: %s)", rank,
                            fabric_address_text(&conn->caller, address), conn->why);
    }
}

/* Shows the ranks that wait that this process is alive, and now and then says who is missing. */
static void send_heartbeat(struct bootstrap_root *root) {
    char missing[BASE_TEXT_MAX] = "";
    uint8_t bytes[2 * BASE_TEXT_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    bool remind = base_now() >= root->remind_at;
    for (uint32_t rank = 0; rank < root->size && remind; rank++)
        if (!root->guests[rank].conn)
            base_append(missing, sizeof missing, "%s%u", missing[0] ? ", " : "", rank);
    put_u8(&message, BOOTSTRAP_WAITING);
    put_text(&message, missing);
    tell_all(root, &message, false);
    for (uint32_t rank = 0; rank < root->size && remind; rank++)
        send_notices(root, root->guests[rank].conn);
    root->heartbeat_at = base_now() + heartbeat_interval();
    if (remind)
        root->remind_at = base_now() + setting_number(SETTING_PATIENCE) * SECOND;
}

/* Until a rank waits, nobody is there to be told. */
static void fail_if_abandoned(struct bootstrap_root *root) {
    int64_t patience = MIN(RESTART_PATIENCE, setting_number(SETTING_TIMEOUT) * SECOND);
    for (uint32_t i = 0; i < root->notice_count && root->arrived; i++) {
        const struct bootstrap_notice *notice = &root->notices[i];
        if (notice->ended_at && base_now() - notice->ended_at > patience)
            bootstrap_root_fail(root, ERR_REMOTE, "%s; and its process has ended", notice->text);
    }
}

int64_t bootstrap_root_tend(struct bootstrap_root *root) {
    fail_if_abandoned(root);
    if (root->leave_at && !root->failure && !root->parting.open)
        root->leave_at = base_now();
    if (!root->leave_at && base_now() >= root->heartbeat_at)
        send_heartbeat(root);
    return root->leave_at ? root->leave_at : root->heartbeat_at;
}

void bootstrap_root_free(struct bootstrap_root *root) {
    free_guests(root);
    withdraw_all_notices(root);
    bootstrap_parting_end(&root->parting);
    free(root->notices);
    free(root);
}
