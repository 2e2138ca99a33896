#include "unit/transport/cable.h"

#include <netinet/in.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "transport/tcp/tcp.h"

enum { REGION_BYTES = CABLE_INBOX_BYTES + CABLE_SOURCE_BYTES, GAP = 3 };

const struct cable_kind cable_shm = {.name = "shm", .transport = CABLE_SHM};
const struct cable_kind cable_tcp = {.name = "tcp", .transport = CABLE_TCP};
const struct cable_kind cable_pooled = {.name = "tcp with threads", .transport = CABLE_POOLED};
const struct cable_kind cable_sealed = {.name = "sealed tcp", .transport = CABLE_SEALED};
const struct cable_kind cable_verbs = {"verbs", CABLE_VERBS, {"near0", "far0"}, {256, 256}, false};
const struct cable_kind cable_verbs_link_local = {
    "verbs over IPv6 link-local", CABLE_VERBS, {"near0", "far0"}, {256, 256}, true};
const struct cable_kind cable_verbs_tiny = {
    "verbs with queues of 4", CABLE_VERBS, {"near0", "far0"}, {4, 4}, false};
/* The deep end is owed more credits than one message can return. */
const struct cable_kind cable_verbs_uneven = {
    "verbs with unequal MTUs and queues", CABLE_VERBS, {"near1", "far1"}, {5, 1024}, false};

bool cable_is_in_lab(void) {
    return getenv("BRAID_LAB_NODE");
}

void cable_require(const struct cable_kind *kind) {
    if (kind->transport == CABLE_VERBS && !getenv("BRAID_TEST_VERBS") && !cable_is_in_lab()) {
        print_message("this needs RDMA; it runs again in a lab, and on Soft-RoCE in a guest\n");
        skip();
    }
}

static void *map_shared(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED);
    return memory;
}

/* Buffers that are far smaller than the largest put, so that it has to leave in pieces. */
static int small_socket(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    int size = 128 << 10;
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size), 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size), 0);
    return fd;
}

static void connect_loopback(int sockets[2]) {
    struct sockaddr_storage address;
    socklen_t size = fabric_address_to_socket(&fabric_loopback, 0, 0, &address);
    int listener = small_socket();
    sockets[0] = small_socket();
    assert_int_equal(bind(listener, (struct sockaddr *)&address, size), 0);
    assert_int_equal(listen(listener, 1), 0);
    assert_int_equal(getsockname(listener, (struct sockaddr *)&address, &size), 0);
    assert_int_equal(connect(sockets[0], (struct sockaddr *)&address, size), 0);
    sockets[1] = accept(listener, NULL, NULL);
    assert_true(sockets[1] >= 0);
    close(listener);
}

/* Random, with no zero byte, so that any byte which lands in an inbox shows. */
static const uint8_t *source_bytes(void) {
    static uint8_t bytes[CABLE_SOURCE_BYTES];
    if (!bytes[0]) {
        randombytes_buf_deterministic(bytes, sizeof bytes, (uint8_t[randombytes_SEEDBYTES]){0});
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] |= 1;
    }
    return bytes;
}

struct cable *cable_lay(const struct cable_kind *kind) {
    cable_require(kind);
    assert_true(sodium_init() >= 0);
    int sockets[2] = {-1, -1};
    struct cable *cable = map_shared(sizeof *cable);
    cable->kind = kind;
    cable->memfd = -1;
    cable->options = transport_verbs_options_from_settings();
    /* So a message that finds no receive posted fails the test. */
    cable->options.rnr_retries = 0;
    if (kind->transport != CABLE_SHM && kind->transport != CABLE_VERBS)
        connect_loopback(sockets);
    if (kind->transport == CABLE_SHM) {
        cable->memfd = memfd_create("cable", 0);
        assert_int_equal(ftruncate(cable->memfd, TRANSPORT_SHM_BYTES), 0);
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    }
    for (int side = 0; side < 2; side++) {
        struct cable_end *end = &cable->ends[side];
        end->peer = &cable->ends[!side];
        end->socket = sockets[side];
        end->inbox = map_shared(REGION_BYTES);
        end->region = (struct transport_region){.base = end->inbox, .size = REGION_BYTES};
        memcpy(end->inbox + CABLE_INBOX_BYTES, source_bytes(), CABLE_SOURCE_BYTES);
    }
    return cable;
}

void cable_shorten_retries(struct cable *cable) {
    cable->options.timeout = 16;
    cable->options.retries = 4;
}

struct fabric_nic cable_find_nic(const struct cable_kind *kind, int side,
                                 struct fabric_address *address) {
    static struct fabric fabric;
    /* In a lab, both ends are on one half. */
    const char *name = cable_is_in_lab() ? "enp1s0f0np0" : kind->nics[side];
    if (!fabric.count)
        assert_int_equal(fabric_scan(&fabric), OK);
    for (const struct fabric_nic *nic = fabric.nics; nic < fabric.nics + fabric.count; nic++) {
        for (uint32_t a = 0; a < nic->address_count && !strcmp(nic->name, name); a++) {
            *address = nic->addresses[a];
            if (fabric_address_is_scoped(address) == kind->link_local &&
                address->gid_index != FABRIC_NO_GID)
                return *nic;
        }
    }
    fail_msg("there is no RDMA port on %s for %s", name, kind->name);
    return (struct fabric_nic){0};
}

static struct transport_path *open_verbs(struct cable *cable, int side) {
    char why[BASE_TEXT_MAX];
    struct cable_end *end = &cable->ends[side];
    struct fabric_address address;
    struct fabric_nic nic = cable_find_nic(cable->kind, side, &address);
    struct transport_verbs_options options = cable->options;
    struct writer offer = writer_on(end->offer, sizeof end->offer);
    options.depth = cable->kind->depths[side];
    struct transport_path *path = transport_verbs_open(&nic, &address, &options, &offer, why);
    if (!path)
        fail_msg("%s", why);
    assert_false(offer.failed);
    end->offer_length = offer.used;
    if (!cable->unregistered[side])
        assert_true(transport_region_register(&end->region, transport_verbs_device(path), why));
    return path;
}

void cable_open(struct cable *cable, int side) {
    struct cable_end *end = &cable->ends[side];
    if (cable->kind->transport == CABLE_SHM)
        end->path = transport_shm_open(
            cable->memfd, side ? TRANSPORT_SHM_SECOND : TRANSPORT_SHM_FIRST, end->socket);
    else if (cable->kind->transport == CABLE_TCP)
        end->path = tcp_plain_open(end->socket);
    else if (cable->kind->transport == CABLE_POOLED)
        end->path = tcp_pooled_open(end->socket, (uint32_t)side, !side);
    else if (cable->kind->transport == CABLE_SEALED)
        end->path = transport_tcp_open_sealed(
            end->socket, &(struct transport_tcp_keys){{(uint8_t)side}, {!side}});
    else
        end->path = open_verbs(cable, side);
    assert_non_null(end->path);
    end->target = transport_region_target(&end->region, end->inbox);
    end->opened = true;
}

void cable_connect(struct cable *cable, int side) {
    struct cable_end *end = &cable->ends[side];
    for (int64_t deadline = base_now() + CABLE_HANG_GUARD; !end->peer->opened;
         base_sleep(MILLISECOND))
        assert_true(base_now() < deadline);
    struct reader offer = reader_on(end->peer->offer, end->peer->offer_length);
    if (cable->kind->transport == CABLE_VERBS)
        transport_verbs_connect(end->path, &offer);
    assert_string_equal(end->path->fault, "");
    end->connected = true;
}

void cable_join(struct cable *cable) {
    cable_open(cable, 0);
    cable_open(cable, 1);
    cable_connect(cable, 0);
    cable_connect(cable, 1);
}

struct cable *cable_make(const struct cable_kind *kind) {
    struct cable *cable = cable_lay(kind);
    cable_join(cable);
    return cable;
}

void cable_close(struct cable_end *end) {
    if (end->path)
        end->path->ops->close(end->path);
    end->path = NULL;
}

void cable_free(struct cable *cable) {
    cable_close(&cable->ends[0]);
    cable_close(&cable->ends[1]);
    for (int side = 0; side < 2; side++) {
        transport_region_forget(&cable->ends[side].region, TRANSPORT_ALL_DEVICES);
        munmap(cable->ends[side].inbox, REGION_BYTES);
    }
    if (cable->memfd >= 0)
        close(cable->memfd);
    munmap(cable, sizeof *cable);
}

static uint32_t next_source(const struct cable_end *end) {
    return end->sent * 31 % 4096;
}

struct transport_put cable_next_put(const struct cable_end *end, uint32_t length) {
    /* The tag's spare bits vary too, up to the highest. */
    uint32_t spare = end->sent % ((1 << TRANSPORT_TAG_BITS) / CABLE_INBOX_BYTES);
    assert_true(end->next_place + length + GAP <= CABLE_INBOX_BYTES);
    return (struct transport_put){.bytes = end->inbox + CABLE_INBOX_BYTES + next_source(end),
                                  .length = length,
                                  .tag = spare * CABLE_INBOX_BYTES + end->next_place,
                                  .region = &end->region,
                                  .target = &end->peer->target,
                                  .offset = end->next_place};
}

static void log_next(struct cable_end *end, bool is_ctrl_msg, uint32_t tag, uint32_t length) {
    assert_true(end->sent < CABLE_LOG_MAX);
    end->log[end->sent] = (struct cable_message){is_ctrl_msg, tag, length, next_source(end)};
}

bool cable_try_put(struct cable_end *end, uint32_t length) {
    struct transport_put put = cable_next_put(end, length);
    log_next(end, false, put.tag, length);
    if (!end->path->ops->put(end->path, &put))
        return false;
    end->next_place += length + GAP;
    end->sent++;
    return true;
}

bool cable_try_ctrl_msg(struct cable_end *end, uint32_t length) {
    /* A control message's bytes are the caller's again at once. */
    static uint8_t ctrl_msg[2 * TRANSPORT_CTRL_MSG_MAX];
    memcpy(ctrl_msg, source_bytes() + next_source(end), length);
    log_next(end, true, 0, length);
    bool taken = end->path->ops->ctrl_msg(end->path, ctrl_msg, length);
    memset(ctrl_msg, 0, length);
    end->sent += taken;
    return taken;
}

static uint8_t *locate(void *owner, uint32_t tag, uint32_t length) {
    struct cable_end *end = owner;
    assert_true(tag % CABLE_INBOX_BYTES + length <= CABLE_INBOX_BYTES);
    return end->withdrawn ? NULL : end->inbox + tag % CABLE_INBOX_BYTES;
}

static void arrive(struct cable_end *end, bool is_ctrl_msg, uint32_t tag, uint32_t length,
                   const uint8_t *bytes) {
    const struct cable_message *due = &end->peer->log[end->arrived];
    assert_int_equal(is_ctrl_msg, due->is_ctrl_msg);
    assert_int_equal(tag, due->tag);
    assert_int_equal(length, due->length);
    assert_true(!bytes || memcmp(bytes, source_bytes() + due->from, length) == 0);
    end->arrived++;
    if (end->refusing)
        transport_break(end->path, "the sink refused it");
}

static void on_put(void *owner, uint32_t tag, uint32_t length) {
    const uint8_t *place = locate(owner, tag, length);
    arrive(owner, false, tag, length, place);
    for (uint32_t i = 0; place && i < GAP; i++)
        assert_int_equal(place[length + i], 0);
}

static void on_ctrl_msg(void *owner, const uint8_t *ctrl_msg, uint32_t length) {
    arrive(owner, true, 0, length, ctrl_msg);
}

bool cable_turn(struct cable_end *end) {
    struct transport_sink sink = {locate, on_put, on_ctrl_msg, end};
    end->path->ops->flush(end->path);
    transport_progress_sends(base_now());
    transport_progress_receives(base_now());
    bool moved = end->path->ops->poll(end->path, &sink, true);
    /* Soft-RoCE's work is done by kernel threads, which need the core. */
    if (!moved)
        base_sleep(20 * MICROSECOND);
    return moved;
}

void cable_drain(struct cable *cable) {
    struct cable_end *a = &cable->ends[0];
    struct cable_end *b = &cable->ends[1];
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    do {
        cable_turn(a);
        cable_turn(b);
        assert_string_equal(a->path->fault, "");
        assert_string_equal(b->path->fault, "");
        assert_true(base_now() < deadline);
    } while (a->arrived < b->sent || b->arrived < a->sent);
    assert_int_equal(a->arrived, b->sent);
    assert_int_equal(b->arrived, a->sent);
}

void cable_await_fault(struct cable_end *end, bool beating, const char *words) {
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    for (cable_turn(end); !transport_is_broken(end->path); cable_turn(end)) {
        assert_true(base_now() < deadline);
        if (beating)
            (void)end->path->ops->ctrl_msg(end->path, source_bytes(), 1);
        base_sleep(MILLISECOND);
    }
    if (!strstr(end->path->fault, words))
        fail_msg("\"%s\" lacks \"%s\"", end->path->fault, words);
}

bool cable_inbox_is_untouched(const struct cable_end *end) {
    return !end->inbox[0] && memcmp(end->inbox, end->inbox + 1, CABLE_INBOX_BYTES - 1) == 0;
}
