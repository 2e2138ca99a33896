/* One listener and one thread serve all the ids that a process has made, and end with the last of
 * them. An id that nobody has come with yet is only its secret: a caller's hello says which it has.
 *
 * NCCL_COMM_ID has a server of its own. That stays, so no other process can become a rank 0 there.
 */
#include "bootstrap/root.h"

#include <errno.h>
#include <sodium.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { FAILED_ROOTS_MAX = 64 }; /* that stay to give their reason */

struct server {
    /* These do not change once it is listed. */
    pid_t maker;
    int wake_fd;
    struct bootstrap_id_fields fields; /* the port, and the name of the local socket */
    struct bootstrap_id comm_id_env;   /* or zeros */
    uint64_t conditions;               /* under which its listeners were opened */

    /* Guarded by base_fork_hold. Only its own thread takes from `roots`. */
    struct server *next;
    struct bootstrap_secret *unused;
    uint32_t unused_count, unused_capacity;
    struct bootstrap_root *_Atomic roots; /* the newest first */

    struct bootstrap_loop loop;
    bool warned, warned_of_no_key;
};

/* Those that listen. A forked child has its parent's entries, but not their threads. */
static struct server *servers;

static bool is_for_comm_id_env(const struct server *server) {
    return server->fields.comm_id_env[0];
}

/* What a search knows of an id: its fingerprint, or else the first `length` bytes of its secret. */
struct clue {
    uint64_t fingerprint;
    const uint8_t *bytes;
    size_t length;
};

static bool matches(const struct bootstrap_secret *secret, struct clue clue) {
    return clue.bytes ? sodium_memcmp(secret->bytes, clue.bytes, clue.length) == 0
                      : secret->fingerprint == clue.fingerprint;
}

/* With the list held. */
static struct bootstrap_secret *find_unused(const struct server *server, struct clue clue) {
    for (uint32_t i = server->unused_count; i-- > 0;)
        if (matches(&server->unused[i], clue))
            return &server->unused[i];
    return NULL;
}

static struct bootstrap_root *find_root(const struct server *server, struct clue clue) {
    LIST_EACH (root, server->roots) {
        if (is_for_comm_id_env(server) || matches(&root->secret, clue))
            return root;
    }
    return NULL;
}

/* Begins the rendezvous if this is its first caller. NULL if the id is spent, or memory is. */
static struct bootstrap_root *open_root(struct server *server, struct clue clue) {
    base_fork_hold();
    struct bootstrap_root *root = find_root(server, clue);
    struct bootstrap_secret *secret = root ? NULL : find_unused(server, clue);
    if (secret && (root = bootstrap_root_make(secret, false))) {
        *secret = server->unused[--server->unused_count];
        root->next = server->roots;
        server->roots = root;
    }
    base_fork_allow();
    return root;
}

static struct clue clue_of(const struct bootstrap_conn *conn) {
    return (struct clue){.fingerprint = bootstrap_cipher_fingerprint(conn->cipher.key)};
}

/* A caller whose id is not known here meets the loop's own key, which nobody has. */
static void choose_key(struct bootstrap_conn *conn) {
    const struct server *server = conn->owner;
    struct clue clue = {.fingerprint = bootstrap_cipher_caller_fingerprint(&conn->cipher)};
    struct bootstrap_id_fields fields = {0};
    base_fork_hold();
    const struct bootstrap_root *root = find_root(server, clue);
    const struct bootstrap_secret *secret = root ? &root->secret : find_unused(server, clue);
    if (secret)
        memcpy(fields.secret, secret->bytes, sizeof fields.secret);
    base_fork_allow();
    if (secret)
        bootstrap_id_derive(&fields, conn->cipher.key);
}

static void choose_host_key(struct bootstrap_conn *conn) {
    const struct server *server = conn->owner;
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    if (bootstrap_keyless_host_key(&server->fields, key) &&
        bootstrap_cipher_fingerprint(key) == bootstrap_cipher_caller_fingerprint(&conn->cipher))
        memcpy(conn->cipher.key, key, sizeof key);
}

/* Anyone may be the caller, so turning it away must not fail the job. */
static void on_proven(struct bootstrap_conn *conn) {
    struct server *server = conn->owner;
    char why[BASE_TEXT_MAX];
    if (!server->fields.keyless || bootstrap_keyless_admits(&server->fields, conn, why))
        return;
    if (!server->warned_of_no_key)
        base_warn(
            "the rendezvous at NCCL_COMM_ID=%s turned a caller away, since there is no cluster "
            "key and %s. " BOOTSTRAP_MAKE_A_KEY,
            server->fields.comm_id_env, why);
    server->warned_of_no_key = true;
    bootstrap_conn_send_byte(conn, BOOTSTRAP_NEEDS_KEY);
    bootstrap_conn_close(conn);
}

static void on_message(struct bootstrap_conn *conn, struct reader *message) {
    struct bootstrap_root *root = open_root(conn->owner, clue_of(conn));
    if (root)
        bootstrap_root_take(root, conn, message);
    else
        bootstrap_conn_close(conn);
}

/* Only the token shows that the caller has the id. Without it, anyone could end the job so. */
static void notice_foreigner(struct server *server, const struct bootstrap_conn *conn) {
    char text[BASE_TEXT_MAX];
    if (!bootstrap_foreign_describe(conn, text))
        return;
    struct clue token = {.bytes = conn->cipher.hellos[BOOTSTRAP_CALLER],
                         .length = BOOTSTRAP_TOKEN_BYTES};
    struct bootstrap_root *root = is_for_comm_id_env(server) ? NULL : open_root(server, token);
    if (root) {
        bootstrap_root_fail(root, ERR_USAGE, "%s", text);
    } else if (!server->warned && server->loop.listener_count) {
        server->warned = true;
        base_warn("the rendezvous turned a caller away. If it is one of this job's: %s", text);
    }
}

static void on_ended(struct bootstrap_conn *conn) {
    struct server *server = conn->owner;
    notice_foreigner(server, conn);
    struct bootstrap_root *root = find_root(server, clue_of(conn));
    if (root)
        bootstrap_root_lose(root, conn);
}

/* Returns when it must be called again. */
static int64_t tend_roots(struct server *server) {
    int64_t due = INT64_MAX;
    uint32_t failed = 0;
    LIST_EACH (root, server->roots) {
        /* Ranks that wait hold their descriptors until all have come, so waiting mends nothing. */
        errno = server->loop.starved;
        if (errno && root->arrived)
            bootstrap_root_fail(root, ERR_SYSTEM, "its process cannot accept all %u ranks: %m",
                                root->size);
        if (root->is_given_up)
            bootstrap_root_fail(root, ERR_REMOTE, "the process that made the id gave it up: %s",
                                root->makers_cause);
        bool discarded = root->discarded;
        if (discarded)
            bootstrap_root_fail(root, ERR_REMOTE, "the process that made the id gave it up");
        failed += root->failure != OK;
        if (discarded || (root->failure != OK && failed > FAILED_ROOTS_MAX))
            root->leave_at = base_now();
        int64_t root_due = bootstrap_root_tend(root);
        due = MIN(due, root_due);
    }
    return due;
}

/* With the list held. The port is free before any thread can find the server gone. */
static void unlist(struct server *server) {
    struct server **at = &servers;
    while (*at != server)
        at = &(*at)->next;
    *at = server->next;
    bootstrap_loop_stop_listening(&server->loop);
}

/* Frees the roots that have ended. Returns whether the server still has an id. */
static bool sweep(struct server *server) {
    int64_t now = base_now();
    base_fork_hold();
    for (struct bootstrap_root *_Atomic *at = &server->roots; *at;) {
        struct bootstrap_root *root = *at;
        if (root->leave_at && root->leave_at <= now) {
            *at = root->next;
            bootstrap_root_free(root);
        } else {
            at = &root->next;
        }
    }
    bool is_needed = server->roots || server->unused_count;
    if (!is_needed)
        unlist(server);
    base_fork_allow();
    return is_needed;
}

static void free_server(struct server *server) {
    if (server->roots)
        bootstrap_root_free(server->roots);
    bootstrap_loop_close(&server->loop);
    if (server->wake_fd >= 0)
        close(server->wake_fd);
    free(server->unused);
    free(server);
}

static void *serve(void *argument) {
    struct server *server = argument;
    eventfd_t count;
    for (int64_t due = tend_roots(server); sweep(server); due = tend_roots(server)) {
        bootstrap_loop_serve(&server->loop, server->wake_fd, due);
        (void)eventfd_read(server->wake_fd, &count);
    }
    /* The last answers may still be queued. */
    int64_t deadline = base_now() + BOOTSTRAP_FAREWELL;
    while (server->loop.conns && base_now() < deadline)
        bootstrap_loop_serve(&server->loop, -1, deadline);
    free_server(server);
    return NULL;
}

static result make_server(struct server **server) {
    static const struct bootstrap_handler handler = {on_proven, on_message, on_ended};
    *server = malloc(sizeof **server);
    if (!*server)
        return FAIL_MEMORY();
    **server = (struct server){.maker = getpid(),
                               .wake_fd = BASE_OPEN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
                               .loop = {.handler = &handler, .owner = *server}};
    return (*server)->wake_fd >= 0 ? OK : FAIL(ERR_SYSTEM, "cannot make an eventfd: %m");
}

/* The thread waits for the list, so no other id is given to a server that then has no thread. */
static result start(struct server *server) {
    pthread_t thread;
    base_fork_hold();
    int error = base_thread_try("braid-meet", serve, server, &thread);
    if (!error) {
        pthread_detach(thread);
        server->next = servers;
        servers = server;
    }
    base_fork_allow();
    return error ? base_thread_fail("braid-meet", error) : OK;
}

/* With the list held, unless the server is new. False if memory has run out. */
static bool add_id(struct server *server, struct bootstrap_id_fields *fields) {
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    if (!RESERVE(server->unused, server->unused_capacity, server->unused_count + 1))
        return false;
    struct bootstrap_secret *secret = &server->unused[server->unused_count++];
    bootstrap_id_derive(fields, key);
    memcpy(secret->bytes, fields->secret, sizeof secret->bytes);
    secret->fingerprint = bootstrap_cipher_fingerprint(key);
    fields->port = server->fields.port;
    fields->listener = server->fields.listener;
    return true;
}

static result listen_afresh(struct server *server, const struct fabric *fabric,
                            struct bootstrap_id_fields *fields) {
    server->conditions = bootstrap_listen_conditions(fabric);
    server->loop.choose_key = choose_key;
    randombytes_buf(server->loop.key, sizeof server->loop.key);
    randombytes_buf(&server->fields.listener, sizeof server->fields.listener);
    TRY(bootstrap_loop_listen(&server->loop, fabric, &server->fields.port));
    TRY(bootstrap_loop_listen_local(&server->loop, bootstrap_id_local_name(&server->fields)));
    return add_id(server, fields) ? start(server) : FAIL_MEMORY();
}

result bootstrap_server_add(const struct fabric *fabric, struct bootstrap_id_fields *fields) {
    uint64_t conditions = bootstrap_listen_conditions(fabric);
    base_fork_hold();
    struct server *server = servers;
    while (server && (server->maker != getpid() || is_for_comm_id_env(server) ||
                      server->conditions != conditions))
        server = server->next;
    bool added = server && add_id(server, fields);
    base_fork_allow();
    if (server)
        return added ? OK : FAIL_MEMORY();
    result outcome = make_server(&server);
    if (outcome == OK)
        outcome = listen_afresh(server, fabric, fields);
    if (outcome != OK && server)
        free_server(server);
    return outcome;
}

/* Where this process keeps an id: nowhere, or in a server and one of the other two. */
struct place {
    struct server *server;
    struct bootstrap_secret *unused;
    struct bootstrap_root *root;
};

/* With the list held. */
static struct place find(const struct bootstrap_id *id) {
    uint8_t secret[BOOTSTRAP_SECRET_BYTES];
    struct clue clue = {.bytes = secret, .length = sizeof secret};
    bootstrap_id_secret(id, secret);
    LIST_EACH (server, servers) {
        if (server->maker != getpid() ||
            (is_for_comm_id_env(server) && memcmp(&server->comm_id_env, id, sizeof *id) != 0))
            continue;
        struct bootstrap_root *root = find_root(server, clue);
        struct bootstrap_secret *unused = root ? NULL : find_unused(server, clue);
        if (root || unused)
            return (struct place){server, unused, root};
    }
    return (struct place){0};
}

void bootstrap_id_fail(const struct bootstrap_id *id, const char *cause, bool only_if_unused) {
    base_fork_hold();
    struct place place = find(id);
    struct bootstrap_root *root = place.root;
    if (place.unused)
        root = open_root(place.server, (struct clue){.fingerprint = place.unused->fingerprint});
    if (root && !root->is_given_up && (!only_if_unused || place.unused || root->has_only_notices)) {
        base_format(root->makers_cause, sizeof root->makers_cause, "%s", cause);
        root->is_given_up = true;
        (void)eventfd_write(place.server->wake_fd, 1);
    }
    base_fork_allow();
}

void bootstrap_id_discard(const struct bootstrap_id *id) {
    for (;; base_sleep(100 * MICROSECOND)) {
        base_fork_hold();
        struct place place = find(id);
        if (place.unused)
            *place.unused = place.server->unused[--place.server->unused_count];
        if (place.unused || (place.root && !atomic_exchange(&place.root->discarded, true)))
            (void)eventfd_write(place.server->wake_fd, 1);
        base_fork_allow();
        if (!place.root)
            return;
    }
}

bool bootstrap_server_has(const struct bootstrap_id *id) {
    base_fork_hold();
    bool has = find(id).server;
    base_fork_allow();
    return has;
}

int bootstrap_root_starvation(const struct bootstrap_id *id) {
    base_fork_hold();
    const struct server *server = find(id).server;
    int error = server ? server->loop.starved : 0;
    base_fork_allow();
    return error;
}

static result listen_comm_id_env(struct server *server, const struct bootstrap_id *id,
                                 const struct bootstrap_id_fields *fields) {
    server->fields = *fields;
    server->comm_id_env = *id;
    server->roots = bootstrap_root_make(&(struct bootstrap_secret){0}, true);
    if (!server->roots)
        return FAIL_MEMORY();
    bootstrap_id_derive(fields, server->loop.key);
    server->loop.choose_key = choose_host_key;
    TRY(bootstrap_comm_id_env_listen(fields, &server->loop));
    /* Only tunnels need it. Another job may have the name, with this port on another address. */
    (void)bootstrap_loop_try_local(&server->loop, bootstrap_id_local_name(fields));
    return start(server);
}

result bootstrap_root_serve_comm_id_env(const struct bootstrap_id *id,
                                        const struct bootstrap_id_fields *fields) {
    struct server *server;
    base_fork_hold();
    const struct bootstrap_root *root = find(id).root;
    bool serving = root && root->failure == OK;
    base_fork_allow();
    if (serving)
        return OK;
    bootstrap_id_discard(id);
    result outcome = make_server(&server);
    if (outcome == OK)
        outcome = listen_comm_id_env(server, id, fields);
    if (outcome != OK && server)
        free_server(server);
    return outcome;
}
