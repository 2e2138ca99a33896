/* NCCL_COMM_ID: a rendezvous at an address that every rank knows beforehand. */
#include "bootstrap/id.h"

#include <errno.h>
#include <netdb.h>
#include <sodium.h>
#include <unistd.h>

result bootstrap_comm_id_env_parse(const char *text, char host[BOOTSTRAP_COMM_ID_ENV_MAX],
                                   uint16_t *port) {
    const char *colon = strrchr(text, ':');
    if (strlen(text) >= BOOTSTRAP_COMM_ID_ENV_MAX)
        return FAIL(ERR_ARGUMENT, "NCCL_COMM_ID is longer than %d characters; give an address",
                    BOOTSTRAP_COMM_ID_ENV_MAX - 1);
    size_t length = colon ? (size_t)(colon - text) : 0;
    size_t bracket = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    base_format(host, BOOTSTRAP_COMM_ID_ENV_MAX, "%.*s", (int)(length - 2 * bracket),
                text + bracket);
    const char *end = colon ? bootstrap_port_parse(colon + 1, port) : NULL;
    if (!end || *end || !host[0] || strpbrk(host, bracket ? "[] " : "[] :"))
        return FAIL(ERR_ARGUMENT,
                    "NCCL_COMM_ID=%s must be IPV4:PORT, [IPV6]:PORT or HOST:PORT, with a port from "
                    "1 to 65535",
                    text);
    return OK;
}

static result look_up(const char *host, struct bootstrap_id_fields *fields) {
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST};
    struct addrinfo *found;
    int error = getaddrinfo(host, NULL, &wanted, &found);
    fields->numeric = !error;
    wanted.ai_flags = 0;
    if (error)
        error = BASE_MAY_OPEN(getaddrinfo(host, NULL, &wanted, &found));
    if (error)
        return FAIL(ERR_SYSTEM, "NCCL_COMM_ID=%s: cannot look up the host: %s", fields->comm_id_env,
                    gai_strerror(error));
    for (struct addrinfo *at = found; at && fields->address_count < BOOTSTRAP_ADDRESSES_MAX;
         at = at->ai_next)
        fields->address_count +=
            fabric_address_from_socket(at->ai_addr, &fields->addresses[fields->address_count]);
    freeaddrinfo(found);
    return OK;
}

result bootstrap_comm_id_env_resolve(struct bootstrap_id_fields *fields) {
    char host[BOOTSTRAP_COMM_ID_ENV_MAX];
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    TRY(bootstrap_comm_id_env_parse(fields->comm_id_env, host, &fields->port));
    TRY(look_up(host, fields));
    TRY(bootstrap_key_load(key));
    fields->keyless = sodium_is_zero(key, sizeof key);
    /* The host is left out, since ranks may spell it differently. */
    crypto_generichash(fields->secret, sizeof fields->secret, (const uint8_t *)&fields->port,
                       sizeof fields->port, key, sizeof key);
    sodium_memzero(key, sizeof key);
    uint32_t digest[crypto_generichash_BYTES_MIN / 4];
    crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)"listener", 8,
                       fields->secret, sizeof fields->secret);
    fields->listener = fields->keyless ? 0 : digest[0]; /* see local_name_is_public */
    return OK;
}

/* True too where that cannot be told; listening or dialling will then say what is wrong. */
static bool is_here(const struct fabric_address *address) {
    struct sockaddr_storage place;
    socklen_t size = fabric_address_to_socket(address, 0, 0, &place);
    int fd = BASE_OPEN(socket(place.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return errno != EAFNOSUPPORT;
    bool here = bind(fd, (struct sockaddr *)&place, size) == 0 || errno != EADDRNOTAVAIL;
    close(fd);
    return here;
}

result bootstrap_comm_id_env_listen(const struct bootstrap_id_fields *fields,
                                    struct bootstrap_loop *loop) {
    bool here = false;
    for (uint32_t i = 0; i < fields->address_count; i++)
        here |= is_here(&fields->addresses[i]);
    if (!here)
        return FAIL(
            ERR_USAGE,
            "NCCL_COMM_ID=%s is not an address of this host, where rank 0 runs. " BOOTSTRAP_ONE_SET,
            fields->comm_id_env);
    /* A host's own name often leads to loopback there, and to a real address everywhere else. */
    bool exact = fields->numeric && !fabric_address_is_scoped(&fields->addresses[0]);
    if (bootstrap_loop_listen_at(loop, exact ? &fields->addresses[0] : NULL, fields->port))
        return OK;
    if (errno != EADDRINUSE)
        return FAIL(ERR_SYSTEM, "rank 0 cannot listen at NCCL_COMM_ID=%s: %m", fields->comm_id_env);
    return FAIL(ERR_USAGE,
                "rank 0 cannot listen at NCCL_COMM_ID=%s: another program, job or rank 0 has the "
                "port. " BOOTSTRAP_ONE_SET,
                fields->comm_id_env);
}

/* Guarded by base_fork_hold. */
static struct bootstrap_claim *claims;
static uint64_t own_mark;
static pid_t marked;

result bootstrap_claim_take(struct bootstrap_claim *claim, uint16_t port, uint32_t rank) {
    bool taken = false;
    base_fork_hold();
    if (marked != getpid()) {
        marked = getpid();
        claims = NULL;
        randombytes_buf(&own_mark, sizeof own_mark);
    }
    LIST_EACH (other, claims)
        taken |= other->port == port && other->rank == rank;
    *claim = (struct bootstrap_claim){claims, port, rank, own_mark};
    claims = claim;
    base_fork_allow();
    if (!taken)
        return OK;
    return FAIL(ERR_USAGE,
                "rank %u began two inits at once under NCCL_COMM_ID, whose ids cannot be told "
                "apart. " BOOTSTRAP_ONE_SET,
                rank);
}

void bootstrap_claim_release(struct bootstrap_claim *claim) {
    base_fork_hold();
    struct bootstrap_claim **at = &claims;
    while (*at && *at != claim)
        at = &(*at)->next;
    if (*at)
        *at = claim->next;
    base_fork_allow();
}
