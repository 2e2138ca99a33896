/* Communicators that are made of another: by splitting, shrinking or growing it. The parent only
 * carries out-of-band messages, so it may have failed or been revoked. No rank is special.
 *
 * Each rank begins with a tagged message to its partners, and connects once it has theirs. So a
 * rank that is late, or has destroyed the parent, is named. */
#include "comm/private.h"

#include <sodium.h>
#include <stdlib.h>

static result begin(struct comm_init_job *job, uint64_t series, const void *bytes, size_t size) {
    TRY(comm_inbox_listen(job, series));
    comm_notice_withdraw(job->parent);
    comm_oob_tagged_send(job, COMM_TAG_BEGUN, bytes, size);
    return OK;
}

struct split_choice {
    int32_t color, key;
    uint32_t rank;
};

static int by_key_then_rank(const void *left, const void *right) {
    const struct split_choice *a = left;
    const struct split_choice *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return a->rank < b->rank ? -1 : 1;
}

static result begin_split(struct comm_init_job *job) {
    const int32_t choice[] = {job->color, job->key};
    return begin(job, COMM_SPLITS, choice, sizeof choice);
}

/* Keeps the choices of this rank's color. */
static result collect_choices(struct comm_init_job *job, struct split_choice *choices,
                              uint32_t *count) {
    for (uint32_t rank = 0; rank < job->parent->size; rank++) {
        int32_t choice[] = {job->color, job->key};
        if (rank != job->parent->rank)
            TRY(comm_oob_tagged_take(job, rank, choice, sizeof choice));
        if (choice[0] == job->color && job->color >= 0)
            choices[(*count)++] = (struct split_choice){choice[0], choice[1], rank};
    }
    return OK;
}

static result run_split(struct comm_init_job *job) {
    struct comm *parent = job->parent;
    struct split_choice choices[BOOTSTRAP_RANKS_MAX];
    uint32_t size = 0;
    uint32_t own = 0;
    TRY(collect_choices(job, choices, &size));
    if (!size)
        return OK;
    qsort(choices, size, sizeof *choices, by_key_then_rank);
    for (uint32_t rank = 0; rank < size; rank++) {
        job->partners[rank] = choices[rank].rank;
        if (choices[rank].rank == parent->rank)
            own = rank;
    }
    job->partner_count = size;
    TRY(comm_make(parent->device, size, own, &job->target.config, &job->comm));
    return comm_init_job_connect(job, comm_derive);
}

result comm_split(const struct comm_target *target, struct comm *parent, int32_t color,
                  int32_t key) {
    struct comm_init_job *job;
    TRY(comm_init_job_make(target, parent, &job));
    job->function = "ncclCommSplit";
    job->begin = begin_split;
    job->run = run_split;
    job->blocking = parent->config.blocking;
    job->is_split = true;
    job->color = color;
    job->key = key;
    return comm_init_job_submit(job, NULL, 0, 0);
}

/* A rank that is left out may have a list of its own, and wait for this one. */
static void tell_excluded(const struct comm_init_job *job) {
    bool excluded[BOOTSTRAP_RANKS_MAX];
    char text[COMM_NOTICE_MAX];
    memset(excluded, true, sizeof excluded);
    for (uint32_t i = 0; i < job->partner_count; i++)
        excluded[job->partners[i]] = false;
    base_format(text, sizeof text, "rank %u's last call was a shrink that excludes {%s}",
                job->parent->rank, job->left_out);
    comm_notice_send(job->parent, excluded, text);
}

/* Ranks may have been left out of earlier shrinks, so only those with the same survivors count. */
static result begin_shrink(struct comm_init_job *job) {
    uint64_t survivors = comm_hash_bytes(job->partners, job->partner_count * sizeof(uint32_t));
    TRY(begin(job, survivors, job->left_out, sizeof job->left_out));
    tell_excluded(job);
    return OK;
}

static result run_shrink(struct comm_init_job *job) {
    for (uint32_t i = 0; i < job->partner_count; i++)
        if (i != job->comm->rank)
            TRY(comm_oob_tagged_take(job, job->partners[i], &(uint8_t){0}, 0));
    return comm_init_job_connect(job, comm_derive);
}

result comm_shrink(const struct comm_target *target, struct comm *parent, const bool *excluded,
                   bool stop) {
    struct comm_init_job *job;
    uint32_t size = 0;
    uint32_t own = 0;
    /* A parent that has failed holds its streams, which the child is about to need. */
    if (stop || parent->error != OK)
        (void)comm_stop(parent, COMM_ON_STOP, "it stopped its communicator in order to shrink it");
    TRY(comm_init_job_make(target, parent, &job));
    job->function = "ncclCommShrink";
    job->begin = begin_shrink;
    job->run = run_shrink;
    job->blocking = parent->config.blocking;
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        if (rank == parent->rank)
            own = size;
        if (!excluded[rank]) {
            job->partners[size++] = rank;
            continue;
        }
        comm_watchdog_exclude(parent, rank);
        base_append(job->left_out, sizeof job->left_out, "%s%u", job->left_out[0] ? ", " : "",
                    rank);
    }
    comm_count_call(parent);
    job->partner_count = size;
    return comm_init_job_submit(job, parent->device, size, own);
}

/* Out-of-band messages are not encrypted, so an id travels sealed with the parent's secret. */
struct sealed_id {
    uint8_t present;
    uint8_t nonce[crypto_secretbox_NONCEBYTES];
    uint8_t box[crypto_secretbox_MACBYTES + BOOTSTRAP_ID_BYTES];
};

_Static_assert(sizeof(struct sealed_id) <= COMM_OOB_TAGGED_MAX, "an id fits in a tagged message");
_Static_assert(COMM_SECRET_BYTES == crypto_secretbox_KEYBYTES, "a secret serves as a key");

static result begin_grow(struct comm_init_job *job) {
    struct sealed_id sealed = {.present = job->has_id};
    if (job->has_id) {
        randombytes_buf(sealed.nonce, sizeof sealed.nonce);
        crypto_secretbox_easy(sealed.box, job->id.bytes, sizeof job->id.bytes, sealed.nonce,
                              job->parent->secret);
    }
    return begin(job, COMM_GROWS, &sealed, sizeof sealed);
}

static result take_id(struct comm_init_job *job, uint32_t from) {
    struct sealed_id sealed;
    struct bootstrap_id id;
    TRY(comm_oob_tagged_take(job, from, &sealed, sizeof sealed));
    if (!sealed.present)
        return OK;
    if (crypto_secretbox_open_easy(id.bytes, sealed.box, sizeof sealed.box, sealed.nonce,
                                   job->parent->secret) != 0)
        return FAIL(ERR_REMOTE, "ncclCommGrow: the id was damaged on its way to rank %u",
                    job->parent->rank);
    if (job->has_id && memcmp(&id, &job->id, sizeof id) != 0)
        return FAIL(ERR_USAGE, "ncclCommGrow: rank %u passed another uniqueId than other members",
                    from);
    job->id = id;
    job->has_id = true;
    return OK;
}

static result run_grow(struct comm_init_job *job) {
    for (uint32_t rank = 0; rank < job->parent->size; rank++)
        if (rank != job->parent->rank)
            TRY(take_id(job, rank));
    if (!job->has_id)
        return FAIL(ERR_USAGE, "ncclCommGrow: no member passed a uniqueId; the one that called "
                               "ncclCommGetUniqueId must");
    return comm_init_job_connect(job, comm_join);
}

result comm_grow_id_create(struct comm *comm, struct bootstrap_id *id) {
    /* Never NCCL_COMM_ID's, which serves only the ranks that first met there. */
    TRY(bootstrap_id_create_fresh(id));
    comm->grow_id = *id;
    comm->has_grow_id = true;
    return OK;
}

const struct bootstrap_id *comm_grow_id(const struct comm *comm) {
    return comm->has_grow_id ? &comm->grow_id : NULL;
}

result comm_grow(const struct comm_target *target, struct comm *parent,
                 const struct bootstrap_id *id, uint32_t size) {
    struct comm_init_job *job;
    parent->has_grow_id = false;
    if (!id && parent->size == 1)
        return FAIL(ERR_ARGUMENT,
                    "ncclCommGrow: uniqueId is NULL, and no other member can have it");
    TRY(comm_init_job_make(target, parent, &job));
    job->function = "ncclCommGrow";
    job->begin = begin_grow;
    job->run = run_grow;
    job->has_id = id;
    if (id)
        job->id = *id;
    return comm_init_job_submit(job, parent->device, size, parent->rank);
}
