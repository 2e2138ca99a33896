/* Going back by a journal: wholly for `braid down`, or from a change that lost its guardian too, as
 * in a power cut. */
#include "agent/change.h"

#include <string.h>

static bool was_edited(const struct journal *journal, const char *path, const char *digest) {
    const char *written = pairs_value(journal->written, path);
    if (strcmp(digest, written) == 0)
        return false;
    if (!journal->pending || strcmp(written, JOURNAL_EDITED) == 0)
        return true;
    /* The power may have failed between the journal and the file. */
    const struct saved_file *unwritten = ARRAY_FIND(journal->pending->undo.files, path);
    return !unwritten || strcmp(digest, node_file_digest(unwritten->state)) != 0;
}

static struct file_state *without_block(struct file_state *state) {
    size_t size;
    if (state && state->bytes) {
        const char *text = node_block_replace(base64_decode(state->bytes, &size), "");
        state->bytes = base64_encode(text, strlen(text));
    }
    return state;
}

/* Lists what going back does to a file. One that someone else has changed since keeps those
 * changes if only a block of it is ours. */
static void review_file(const struct journal *journal, struct saved_file *file,
                        struct rollback_reply *reply) {
    struct file_state *now;
    const char *digest = node_path_digest(file->path);
    if (strcmp(digest, node_file_digest(file->state)) == 0)
        return;
    if (was_edited(journal, file->path, digest)) {
        if (ARRAY_FIND(journal->shared, file->path) && node_file_read(file->path, &now))
            file->state = without_block(now);
        else
            *ARRAY_ADD(reply->edited) = file->path;
    }
    ARRAY_PUT(reply->files, file->path)->value = file->state ? "restore" : "remove";
}

/* NULL if there is nothing to go back to. */
static struct snapshot *target_of(struct journal *journal, bool wholly) {
    if (!journal)
        return NULL;
    if (wholly)
        return &journal->before;
    return journal->pending ? &journal->pending->undo : NULL;
}

const char *node_roll_back(const struct rollback_request *request, struct rollback_reply *reply) {
    struct journal *journal;
    enum node_scope scope = request->user ? NODE_USER : NODE_SYSTEM;
    NODE_TRY(node_journal_read(scope, &journal));
    if (!request->dry && target_of(journal, request->wholly)) {
        NODE_TRY(node_journal_lock(scope));
        /* Whoever held the lock may have changed the journal. */
        NODE_TRY(node_journal_read(scope, &journal));
    }
    struct snapshot *target = target_of(journal, request->wholly);
    if (target) {
        reply->needed = true;
        reply->pending = journal->pending;
        reply->devices = target->devices;
        ARRAY_EACH (file, target->files)
            review_file(journal, file, reply);
    }
    if (!target || request->dry)
        return NULL;
    if (reply->edited.count && !request->force)
        return "a file was edited just now";
    if (!request->wholly)
        return node_journal_undo(scope, journal->pending);
    NODE_TRY(node_snapshot_restore(target));
    return node_journal_remove(scope);
}
