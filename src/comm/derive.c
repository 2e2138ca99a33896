/* Communicators that are made of another: by splitting, shrinking or growing it. The parent's part
 * is mail alone, so it may have failed or been revoked, and no rank is special.
 *
 * Each rank begins with a letter to its partners, and connects once it has theirs. So a rank that
 * is late, or has given the parent up, is named. */
#include "comm/private.h"

#include <sodium.h>
#include <stdlib.h>

enum lineage { SPLIT, SHRINK, GROW };

static uint64_t hash_of(const void *bytes, size_t size) {
    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, bytes, size, NULL, 0);
    return digest[0];
}

static uint64_t name_of(enum lineage lineage, uint64_t number, uint64_t detail) {
    const uint64_t parts[] = {lineage, number, detail};
    return hash_of(parts, sizeof parts);
}

struct ballot {
    int32_t color, key;
    uint32_t rank;
};

static int by_key_then_rank(const void *left, const void *right) {
    const struct ballot *a = left;
    const struct ballot *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return a->rank < b->rank ? -1 : 1;
}

static result begin_split(struct comm_birth *birth) {
    const int32_t choice[] = {birth->color, birth->key};
    birth->name = name_of(SPLIT, birth->parent->split_count++, 0);
    comm_letter_send(birth, birth->name, choice, sizeof choice);
    return OK;
}

/* Keeps the ballots of this rank's color. */
static result collect_ballots(struct comm_birth *birth, struct ballot *ballots, uint32_t *count) {
    for (uint32_t rank = 0; rank < birth->parent->size; rank++) {
        int32_t choice[] = {birth->color, birth->key};
        if (rank != birth->parent->rank)
            TRY(comm_letter_take(birth, rank, choice, sizeof choice));
        if (choice[0] == birth->color && birth->color >= 0)
            ballots[(*count)++] = (struct ballot){choice[0], choice[1], rank};
    }
    return OK;
}

static result run_split(struct comm_birth *birth) {
    struct comm *parent = birth->parent;
    struct ballot ballots[BOOTSTRAP_RANKS_MAX];
    uint32_t size = 0;
    uint32_t own = 0;
    TRY(collect_ballots(birth, ballots, &size));
    if (!size)
        return OK;
    qsort(ballots, size, sizeof *ballots, by_key_then_rank);
    for (uint32_t rank = 0; rank < size; rank++) {
        birth->partners[rank] = ballots[rank].rank;
        own = ballots[rank].rank == parent->rank ? rank : own;
    }
    birth->partner_count = size;
    TRY(comm_make(parent->device, size, own, &birth->order.config, &birth->comm));
    return comm_birth_connect(birth, comm_derive);
}

result comm_split(const struct comm_order *order, struct comm *parent, int32_t color, int32_t key) {
    struct comm_birth *birth;
    TRY(comm_birth_make(order, parent, &birth));
    birth->function = "ncclCommSplit";
    birth->begin = begin_split;
    birth->run = run_split;
    birth->blocking = parent->config.blocking;
    birth->is_split = true;
    birth->color = color;
    birth->key = key;
    return comm_birth_submit(birth, NULL, 0, 0);
}

/* Ranks may have been left out of earlier shrinks, so only those with the same survivors count. */
static result begin_shrink(struct comm_birth *birth) {
    struct comm *parent = birth->parent;
    uint64_t survivors = hash_of(birth->partners, birth->partner_count * sizeof(uint32_t));
    uint32_t number = 0;
    for (uint32_t i = 0; i < parent->shrink_count; i++)
        number += parent->shrinks[i] == survivors;
    birth->name = name_of(SHRINK, number, survivors);
    comm_letter_send(birth, birth->name, NULL, 0);
    if (!RESERVE(parent->shrinks, parent->shrink_capacity, parent->shrink_count + 1))
        return FAIL_MEMORY();
    parent->shrinks[parent->shrink_count++] = survivors;
    return OK;
}

static result run_shrink(struct comm_birth *birth) {
    for (uint32_t i = 0; i < birth->partner_count; i++)
        if (i != birth->comm->rank)
            TRY(comm_letter_take(birth, birth->partners[i], &(uint8_t){0}, 0));
    return comm_birth_connect(birth, comm_derive);
}

result comm_shrink(const struct comm_order *order, struct comm *parent, const bool *excluded) {
    struct comm_birth *birth;
    uint32_t size = 0;
    uint32_t own = 0;
    TRY(comm_birth_make(order, parent, &birth));
    birth->function = "ncclCommShrink";
    birth->begin = begin_shrink;
    birth->run = run_shrink;
    birth->blocking = parent->config.blocking;
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        own = rank == parent->rank ? size : own;
        if (!excluded[rank])
            birth->partners[size++] = rank;
    }
    birth->partner_count = size;
    return comm_birth_submit(birth, parent->device, size, own);
}

/* An id is a secret and mail is not encrypted, so it travels sealed with the parent's. */
struct sealed_id {
    uint8_t present;
    uint8_t nonce[crypto_secretbox_NONCEBYTES];
    uint8_t box[crypto_secretbox_MACBYTES + BOOTSTRAP_ID_BYTES];
};

_Static_assert(sizeof(struct sealed_id) <= COMM_LETTER_MAX, "an id fits in a letter");
_Static_assert(COMM_SECRET_BYTES == crypto_secretbox_KEYBYTES, "a secret serves as a key");

static result begin_grow(struct comm_birth *birth) {
    struct sealed_id sealed = {.present = birth->has_id};
    birth->name = name_of(GROW, birth->parent->grow_count++, 0);
    if (birth->has_id) {
        randombytes_buf(sealed.nonce, sizeof sealed.nonce);
        crypto_secretbox_easy(sealed.box, birth->id.bytes, sizeof birth->id.bytes, sealed.nonce,
                              birth->parent->secret);
    }
    comm_letter_send(birth, birth->name, &sealed, sizeof sealed);
    return OK;
}

static result take_id(struct comm_birth *birth, uint32_t from) {
    struct sealed_id sealed;
    struct bootstrap_id id;
    TRY(comm_letter_take(birth, from, &sealed, sizeof sealed));
    if (!sealed.present)
        return OK;
    if (crypto_secretbox_open_easy(id.bytes, sealed.box, sizeof sealed.box, sealed.nonce,
                                   birth->parent->secret) != 0)
        return FAIL(ERR_REMOTE, "ncclCommGrow: the id was damaged on its way to rank %u",
                    birth->parent->rank);
    if (birth->has_id && memcmp(&id, &birth->id, sizeof id) != 0)
        return FAIL(ERR_USAGE, "ncclCommGrow: rank %u passed another uniqueId than other members",
                    from);
    birth->id = id;
    birth->has_id = true;
    return OK;
}

static result run_grow(struct comm_birth *birth) {
    for (uint32_t rank = 0; rank < birth->parent->size; rank++)
        if (rank != birth->parent->rank)
            TRY(take_id(birth, rank));
    if (!birth->has_id)
        return FAIL(ERR_USAGE, "ncclCommGrow: no member passed a uniqueId; the one that called "
                               "ncclCommGetUniqueId must");
    return comm_birth_connect(birth, comm_join);
}

result comm_grow(const struct comm_order *order, struct comm *parent, const struct bootstrap_id *id,
                 uint32_t size) {
    struct comm_birth *birth;
    TRY(comm_birth_make(order, parent, &birth));
    birth->function = "ncclCommGrow";
    birth->begin = begin_grow;
    birth->run = run_grow;
    birth->has_id = id;
    if (id)
        birth->id = *id;
    return comm_birth_submit(birth, parent->device, size, parent->rank);
}
