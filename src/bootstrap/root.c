/* The listening side of a rendezvous: a thread that lives until every rank has its answer. Under
 * NCCL_COMM_ID it stays for the next, and so no other process can become a rank 0 there. */
#include "bootstrap/id.h"

#include <errno.h>
#include <sodium.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define FAREWELL_FOR (10 * SECOND)

struct guest {
    struct bootstrap_conn *conn;
    struct queue peer_info;
    uint64_t mark;
};

struct root {
    struct root *next;
    struct bootstrap_id id;
    pid_t maker;
    int wake_fd; /* an eventfd, written once `discarded` is set */
    atomic_bool discarded;

    struct bootstrap_loop loop;
    bool comm_id_env, warned;
    uint32_t size, arrived, rounds;
    struct guest *guests;
    int64_t heartbeat_at, remind_at;
    int64_t leave_at; /* not 0 once the rendezvous has ended, well or badly */
    _Atomic result failure;
    char reason[BASE_TEXT_MAX];
};

/* Guarded by base_fork_hold. A forked child has its parent's entries, but not their threads. */
static struct root *roots;

static void tell_all(struct root *root, const struct writer *message, bool last) {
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
static void refuse(struct root *root, result failure, struct bootstrap_conn *newcomer) {
    uint8_t bytes[2 * BASE_TEXT_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    root->failure = failure;
    if (!root->leave_at)
        root->leave_at = base_now() + FAREWELL_FOR;
    put_u8(&message, BOOTSTRAP_REFUSED);
    put_u32(&message, failure);
    put_text(&message, root->reason);
    tell_all(root, &message, true);
    if (newcomer) {
        bootstrap_conn_send(newcomer, &message, -1);
        bootstrap_conn_close(newcomer);
    }
}

static void send_roster(struct root *root) {
    size_t size = 16 + (size_t)root->size * (4 + BOOTSTRAP_PEER_INFO_MAX);
    struct writer message = writer_on(malloc(size), size);
    if (!message.bytes) {
        base_format(root->reason, sizeof root->reason, "its host ran out of memory");
        refuse(root, ERR_SYSTEM, NULL);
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
    root->arrived = 0;
    root->rounds++;
    root->heartbeat_at = INT64_MAX;
    if (!root->comm_id_env) {
        bootstrap_loop_stop_listening(&root->loop);
        root->leave_at = base_now() + FAREWELL_FOR;
    }
    tell_all(root, &message, true);
    free(message.bytes);
}

static int64_t heartbeat_interval(void) {
    return MIN(setting_number(SETTING_TIMEOUT) * SECOND / 4, SECOND);
}

static result admit(struct root *root, struct bootstrap_conn *conn, struct reader *message) {
    uint32_t size = get_count(message, BOOTSTRAP_RANKS_MAX);
    uint32_t rank = get_u32(message);
    struct reader peer_info = get_blob(message);
    uint64_t mark = root->comm_id_env ? get_u64(message) : 0;
    if (!root->guests && !message->failed && rank < size &&
        (root->guests = calloc(size, sizeof *root->guests)))
        root->size = size;
    if (message->failed || rank >= size || peer_info.left > BOOTSTRAP_PEER_INFO_MAX ||
        !root->guests)
        base_format(root->reason, sizeof root->reason, "a rank's request could not be read");
    else if (root->rounds && (size != root->size || mark != root->guests[rank].mark))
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
    root->guests[rank].mark = mark;
    if (!root->arrived++) {
        root->heartbeat_at = base_now() + heartbeat_interval();
        root->remind_at = base_now() + setting_number(SETTING_PATIENCE) * SECOND;
    }
    return OK;
}

static void on_message(struct bootstrap_conn *conn, struct reader *message) {
    struct root *root = conn->owner;
    if (root->leave_at && !root->failure) {
        bootstrap_conn_close(conn);
        return;
    }
    result outcome = root->failure ? root->failure : admit(root, conn, message);
    if (outcome != OK)
        refuse(root, outcome, conn);
    else if (root->arrived == root->size)
        send_roster(root);
}

/* Only the token shows that the caller has the id. Without it, anyone could end the job so. */
static void notice_foreigner(struct root *root, const struct bootstrap_conn *conn) {
    char text[BASE_TEXT_MAX];
    if (root->leave_at || !bootstrap_foreign_describe(conn, text))
        return;
    if (!root->comm_id_env && sodium_memcmp(conn->cipher.hellos[BOOTSTRAP_CALLER], root->id.bytes,
                                            BOOTSTRAP_TOKEN_BYTES) == 0) {
        memcpy(root->reason, text, sizeof text);
        refuse(root, ERR_USAGE, NULL);
    } else if (!root->warned) {
        root->warned = true;
        base_warn("the rendezvous turned a caller away. If it is one of this job's: %s", text);
    }
}

/* Ranks that wait hold their descriptors until all have come, so waiting would mend nothing. */
static void notice_starvation(struct root *root) {
    if (!root->loop.starved || root->leave_at || !root->arrived)
        return;
    errno = root->loop.starved;
    base_format(root->reason, sizeof root->reason, "its process cannot accept all %u ranks: %m",
                root->size);
    refuse(root, ERR_SYSTEM, NULL);
}

static void on_ended(struct bootstrap_conn *conn) {
    struct root *root = conn->owner;
    char address[FABRIC_ADDRESS_TEXT_MAX];
    notice_foreigner(root, conn);
    for (uint32_t rank = 0; rank < root->size; rank++) {
        if (root->guests[rank].conn == conn) {
            root->guests[rank].conn = NULL;
            base_format(root->reason, sizeof root->reason,
                        "rank %u went away while waiting for the others (at %s: %s)", rank,
                        fabric_address_text(&conn->caller, address), conn->why);
            refuse(root, ERR_REMOTE, NULL);
        }
    }
}

/* Shows the ranks that wait that this process is alive, and now and then says who is missing. */
static void send_heartbeat(struct root *root) {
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
    root->heartbeat_at = base_now() + heartbeat_interval();
    if (remind)
        root->remind_at = base_now() + setting_number(SETTING_PATIENCE) * SECOND;
}

static void free_root(struct root *root) {
    bootstrap_loop_close(&root->loop);
    base_fork_hold();
    for (struct root **at = &roots; *at; at = &(*at)->next) {
        if (*at == root) {
            *at = root->next;
            break;
        }
    }
    if (root->wake_fd >= 0)
        close(root->wake_fd);
    base_fork_allow();
    for (uint32_t rank = 0; rank < root->size; rank++)
        queue_free(&root->guests[rank].peer_info);
    free(root->guests);
    free(root);
}

/* After a failure it stays a while, to give the reason to ranks that are still on their way. */
static bool is_finished(const struct root *root) {
    return root->leave_at &&
           (base_now() >= root->leave_at || (!root->failure && !root->loop.conns));
}

static void *serve(void *argument) {
    struct root *root = argument;
    while (!is_finished(root) && !root->discarded) {
        bootstrap_loop_serve(&root->loop, root->wake_fd,
                             root->leave_at ? root->leave_at : root->heartbeat_at);
        notice_starvation(root);
        if (!root->leave_at && base_now() >= root->heartbeat_at)
            send_heartbeat(root);
    }
    if (!root->leave_at) {
        base_format(root->reason, sizeof root->reason, "the process that made the id gave it up");
        refuse(root, ERR_REMOTE, NULL);
    }
    free_root(root);
    return NULL;
}

/* Only so many addresses fit. IPv4 ones are short, so they come first; and among each kind the
 * management network leads, as it is the one that joins every node of a ring. */
static void choose_addresses(const struct fabric *fabric, struct bootstrap_id_fields *fields) {
    static const enum fabric_role order[] = {FABRIC_MANAGEMENT, FABRIC_DATA, FABRIC_LAST_RESORT};
    for (size_t pass = 0; pass < 2 * COUNT_OF(order); pass++) {
        for (uint32_t i = 0; i < fabric->count; i++) {
            const struct fabric_nic *nic = &fabric->nics[i];
            if (nic->infiniband || nic->role != order[pass % COUNT_OF(order)])
                continue;
            for (uint32_t a = 0; a < nic->address_count; a++) {
                if (fabric_address_is_v4(&nic->addresses[a]) == (pass < COUNT_OF(order)) &&
                    fields->address_count < BOOTSTRAP_ADDRESSES_MAX) {
                    fields->addresses[fields->address_count++] = nic->addresses[a];
                    break;
                }
            }
        }
    }
}

static result listen_afresh(struct root *root) {
    struct fabric fabric;
    struct bootstrap_id_fields fields = {.namespace = fabric_namespace()};
    randombytes_buf(fields.secret, sizeof fields.secret);
    TRY(fabric_scan_all(&fabric));
    choose_addresses(&fabric, &fields);
    TRY(bootstrap_loop_listen(&root->loop, &fabric, &fields.port));
    TRY(bootstrap_loop_listen_local(&root->loop, bootstrap_id_derive(&fields, root->loop.key)));
    bootstrap_id_encode(&fields, &root->id);
    return OK;
}

static result listen_comm_id_env(struct root *root, const struct bootstrap_id_fields *fields) {
    root->comm_id_env = true;
    bootstrap_id_derive(fields, root->loop.key);
    bootstrap_id_encode(fields, &root->id);
    return bootstrap_comm_id_env_listen(fields, &root->loop);
}

static result start(struct root *root, const struct bootstrap_id_fields *comm_id_env,
                    struct bootstrap_id *id) {
    pthread_t thread;
    TRY(comm_id_env ? listen_comm_id_env(root, comm_id_env) : listen_afresh(root));
    root->wake_fd = eventfd(0, EFD_CLOEXEC);
    if (root->wake_fd < 0)
        return FAIL(ERR_SYSTEM, "cannot make an eventfd: %m");
    *id = root->id;
    root->maker = getpid();
    base_fork_hold();
    root->next = roots;
    roots = root;
    base_fork_allow();
    TRY(base_thread_start("braid-meet", serve, root, &thread));
    pthread_detach(thread);
    return OK;
}

static result open_root(const struct bootstrap_id_fields *comm_id_env, struct bootstrap_id *id) {
    static const struct bootstrap_handler handler = {.message = on_message, .ended = on_ended};
    TRY(bootstrap_cipher_init());
    struct root *root = malloc(sizeof *root);
    if (!root)
        return FAIL_MEMORY();
    *root = (struct root){
        .loop = {.handler = &handler, .owner = root}, .wake_fd = -1, .heartbeat_at = INT64_MAX};
    result outcome = start(root, comm_id_env, id);
    if (outcome != OK)
        free_root(root);
    return outcome;
}

result bootstrap_id_create_fresh(struct bootstrap_id *id) {
    return open_root(NULL, id);
}

result bootstrap_id_create(struct bootstrap_id *id) {
    struct bootstrap_id_fields fields = {0};
    char host[BOOTSTRAP_COMM_ID_ENV_MAX];
    const char *comm_id_env = setting_text(SETTING_COMM_ID);
    if (!comm_id_env)
        return bootstrap_id_create_fresh(id);
    TRY(bootstrap_comm_id_env_parse(comm_id_env, host, &fields.port));
    base_format(fields.comm_id_env, sizeof fields.comm_id_env, "%s", comm_id_env);
    bootstrap_id_encode(&fields, id);
    return OK;
}

/* With the list held. */
static struct root *find(const struct bootstrap_id *id) {
    LIST_EACH (root, roots) {
        if (root->maker == getpid() && memcmp(&root->id, id, sizeof *id) == 0)
            return root;
    }
    return NULL;
}

void bootstrap_id_discard(const struct bootstrap_id *id) {
    for (;; base_sleep(100 * MICROSECOND)) {
        base_fork_hold();
        struct root *root = find(id);
        if (root && !atomic_exchange(&root->discarded, true))
            (void)eventfd_write(root->wake_fd, 1);
        base_fork_allow();
        if (!root)
            return;
    }
}

int bootstrap_root_starvation(const struct bootstrap_id *id) {
    base_fork_hold();
    const struct root *root = find(id);
    int error = root ? root->loop.starved : 0;
    base_fork_allow();
    return error;
}

result bootstrap_root_serve_comm_id_env(const struct bootstrap_id *id,
                                        const struct bootstrap_id_fields *fields) {
    struct bootstrap_id same;
    base_fork_hold();
    const struct root *root = find(id);
    bool serving = root && root->failure == OK;
    base_fork_allow();
    if (serving)
        return OK;
    bootstrap_id_discard(id);
    return open_root(fields, &same);
}
