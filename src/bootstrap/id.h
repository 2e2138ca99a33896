/* What a unique id holds, and the messages of the rendezvous. Private to this folder. */
#pragma once

#include "bootstrap/bootstrap.h"

enum {
    BOOTSTRAP_SECRET_BYTES = 16,
    BOOTSTRAP_TOKEN_BYTES =
        8, /* the start of the secret, by which a rank of another library is known */
    BOOTSTRAP_ADDRESSES_MAX = 18,
    BOOTSTRAP_COMM_ID_ENV_MAX = 106,
    BOOTSTRAP_REASON_MAX = 3 * BASE_TEXT_MAX, /* for which a rendezvous has failed */
};

#define BOOTSTRAP_ONE_SET                                                                          \
    "NCCL_COMM_ID serves one set of ranks, one init at a time: make other communicators with "     \
    "ncclCommSplit, or unset it"

#define BOOTSTRAP_MAKE_A_KEY                                                                       \
    "`braid up` gives every node a key. Or run `mkdir -p ~/.config/braid && (umask 077; set -C; "  \
    "echo "                                                                                        \
    "braid-key-1 $(od -vAn -N32 -tx1 /dev/urandom | tr -dc 0-9a-f) "                               \
    ">~/.config/braid/cluster.key)` "                                                              \
    "on one node, unless one has that file, and copy it to the others"

/* How an id begins, in every release. NCCL reads the first two fields as its own: it dials the
 * address and sends the token, and so the rendezvous learns of a rank that runs NCCL. */
struct bootstrap_id_head {
    uint8_t token[BOOTSTRAP_TOKEN_BYTES];
    struct {
        uint16_t family, port; /* as in sockaddr_in. The family is 0 under NCCL_COMM_ID */
        uint8_t address[4];    /* zeros if the maker has none */
    } place;
    char magic[4];
    uint16_t protocol;
};

struct bootstrap_id_fields {
    uint8_t secret[BOOTSTRAP_SECRET_BYTES];
    uint64_t namespace; /* of the maker; ranks that share it dial a local socket */
    uint32_t listener;  /* random: names that socket, which serves all the maker's ids */
    uint16_t port;
    uint32_t address_count;
    struct fabric_address addresses[BOOTSTRAP_ADDRESSES_MAX];
    /* The value of NCCL_COMM_ID, or empty. An id that has one holds nothing else. */
    char comm_id_env[BOOTSTRAP_COMM_ID_ENV_MAX];
    bool numeric; /* it gives an address, and not a name */
    bool keyless; /* there is no cluster key, so anyone can work out the secret */
};

/* A rank sends its communicator's size, its rank, its peer info and a random ticket; and under
 * NCCL_COMM_ID its process's mark. It sends the same again on any further connection. One whose
 * init was refused sends a notice instead: a size of 0, the rank that it passed, one of these, and
 * the cause. */
enum bootstrap_notice_kind { BOOTSTRAP_OWN_REFUSAL, BOOTSTRAP_PASSED_ON };

/* A rank is answered with these. */
enum bootstrap_reply {
    BOOTSTRAP_ROSTER,    /* the group, then every peer info */
    BOOTSTRAP_WAITING,   /* text: who is missing, or none in a heartbeat */
    BOOTSTRAP_REFUSED,   /* a result, and text */
    BOOTSTRAP_NEEDS_KEY, /* nothing more */
    BOOTSTRAP_NOTICE,    /* text: whose init was refused, and why */
    BOOTSTRAP_NOTED,     /* to a notice, whose connection stays open; nothing more */
};

/* Writes as many of the addresses as fit, the first ones first. */
void bootstrap_id_encode(const struct bootstrap_id_fields *fields, struct bootstrap_id *id);
/* Whether this protocol made it. Unlike decoding, this logs nothing. */
bool bootstrap_id_is_ours(const struct bootstrap_id *id);
result bootstrap_id_decode(const struct bootstrap_id *id, struct bootstrap_id_fields *fields);
/* Any bytes will do: those of another kind of id give a secret that no id has. */
void bootstrap_id_secret(const struct bootstrap_id *id, uint8_t secret[BOOTSTRAP_SECRET_BYTES]);
uint64_t bootstrap_id_local_name(const struct bootstrap_id_fields *fields);
/* Gives the key of the rendezvous, and returns that name. */
uint64_t bootstrap_id_derive(const struct bootstrap_id_fields *fields,
                             uint8_t key[BOOTSTRAP_KEY_BYTES]);

/* Tells the maker of an id of another protocol that this rank cannot come. */
void bootstrap_foreign_decline(const struct bootstrap_id *id);
/* Says what a caller runs, whose hello was not understood. False if it is nothing that we know. */
bool bootstrap_foreign_describe(const struct bootstrap_conn *conn, char text[BASE_TEXT_MAX]);

/* All zeros if there is no key file. */
result bootstrap_key_load(uint8_t key[BOOTSTRAP_KEY_BYTES]);
/* Whether the other end may take part although there is no key; else `why` says what it is. */
bool bootstrap_keyless_admits(const struct bootstrap_id_fields *fields,
                              const struct bootstrap_conn *conn, char why[BASE_TEXT_MAX]);
/* A key that only this host's processes can work out. False if the id has a cluster key, or the
 * host gives nothing to make one from. */
bool bootstrap_keyless_host_key(const struct bootstrap_id_fields *fields,
                                uint8_t key[BOOTSTRAP_KEY_BYTES]);

/* This process is about to join, so its end no longer follows from a notice that it has sent. */
void bootstrap_notice_withdraw(const struct bootstrap_id *id);

result bootstrap_comm_id_env_parse(const char *text, char host[BOOTSTRAP_COMM_ID_ENV_MAX],
                                   uint16_t *port);
/* Fills in the rest of an id that has `comm_id_env`. */
result bootstrap_comm_id_env_resolve(struct bootstrap_id_fields *fields);
result bootstrap_comm_id_env_listen(const struct bootstrap_id_fields *fields,
                                    struct bootstrap_loop *loop);
/* Has this process listen for an id with that secret, and fills in where. */
result bootstrap_server_add(const struct fabric *fabric, struct bootstrap_id_fields *fields);
/* Whether it listens for that id. */
bool bootstrap_server_has(const struct bootstrap_id *id);
/* Waits while a rendezvous in this process is telling its ranks that it has failed. A rank of the
 * same process may be told first, and its program may then exit. */
void bootstrap_root_await_refusals(void);
/* Why this process, if it listens for the id, cannot accept connections: an errno value, or 0. */
int bootstrap_root_starvation(const struct bootstrap_id *id);
/* Has this process listen for such an id from now on, unless it does already. */
result bootstrap_root_serve_comm_id_env(const struct bootstrap_id *id,
                                        const struct bootstrap_id_fields *fields);

/* A join under NCCL_COMM_ID that is in progress. Return it even if taking it has failed. */
struct bootstrap_claim {
    struct bootstrap_claim *next;
    uint16_t port;
    uint32_t rank;
    uint64_t mark; /* random, and this process's own */
};
result bootstrap_claim_take(struct bootstrap_claim *claim, uint16_t port, uint32_t rank);
void bootstrap_claim_release(struct bootstrap_claim *claim);
