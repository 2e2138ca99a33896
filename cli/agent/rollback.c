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

/* Lists what going back does to a file. One that someone else has changed since keeps those changes
 * if only a block of it is ours. Returns whether there is anything to do. */
static bool review_file(const struct journal *journal, const struct journal *target,
                        struct saved_file *file, struct rollback_reply *reply) {
    const char *digest = node_path_digest(file->path);
    if (strcmp(digest, node_file_digest(file->state)) == 0)
        return true;
    if (was_edited(journal, file->path, digest)) {
        if (!ARRAY_FIND(journal->shared, file->path)) {
            *ARRAY_ADD(reply->edited) = file->path;
        } else if (!node_journal_merge(journal, target, file)) {
            ARRAY_PUT(reply->actions, cli_format("leave   %s,", file->path))->value =
                "which cannot be read as text; take Braid's lines out yourself";
            return false;
        }
    }
    ARRAY_PUT(reply->files, file->path)->value = file->state ? "restore" : "remove";
    return true;
}

/* Ubuntu's NetworkManager moves a profile to netplan's folder when anything saves it. It is still
 * ours there, even if a later `braid up` has retired it as another's. */
static void follow_moved_profiles(struct journal *journal) {
    ARRAY_EACH (device, journal->before.devices) {
        const char *path = node_keyfile_moved(device->name);
        ARRAY_PUT(journal->before.files, path)->state = NULL;
        ARRAY_PUT(journal->written, path)->value = node_path_digest(path);
    }
}

static void review_devices(const struct snapshot *target, struct rollback_reply *reply) {
    struct inventory_devices links = node_links();
    reply->devices = target->devices;
    ARRAY_EACH (device, target->devices) {
        const struct inventory_device *link = ARRAY_FIND(links, device->name);
        struct device_state unset = {.name = device->name};
        ARRAY_EACH (setting, device->settings)
            if (!ARRAY_FIND(target->settings,
                            cli_format("sysctl %s/%s", device->name, setting->name)))
                *ARRAY_ADD(unset.settings) = *setting;
        node_settings_describe(&unset, &reply->actions);
        ARRAY_EACH (entry,
                    device->entries ? device->entries->addresses : (struct netlink_addresses){0})
            if (link && !entry->of_note &&
                !inventory_has_address(link, texts_split_at(entry->address, "/").items[0]))
                ARRAY_PUT(reply->actions, cli_format("give    %s back to", entry->address))->value =
                    device->name;
    }
    ARRAY_EACH (setting, target->settings)
        node_setting_describe(*setting, &reply->actions);
}

/* Returns the snapshot as it is to be restored. */
static struct snapshot review(struct journal *journal, const struct snapshot *target, bool wholly,
                              struct rollback_reply *reply) {
    if (wholly)
        follow_moved_profiles(journal);
    struct snapshot reviewed = *target;
    reviewed.files = (__typeof__(reviewed.files)){0};
    reply->needed = true;
    reply->pending = journal->pending;
    ARRAY_EACH (saved, target->files) {
        struct saved_file file = *saved;
        if (review_file(journal, wholly ? NULL : journal->pending->previous, &file, reply))
            *ARRAY_ADD(reviewed.files) = file;
    }
    if (wholly)
        node_control_describe_removal(journal->extras, &reply->actions);
    review_devices(target, reply);
    return reviewed;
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
    if (!target)
        return NULL;
    struct snapshot reviewed = review(journal, target, request->wholly, reply);
    if (request->dry)
        return NULL;
    if (reply->edited.count && !request->force)
        return "a file was edited just now";
    if (!request->wholly)
        return node_journal_undo(scope, journal);
    NODE_TRY(node_snapshot_restore(&reviewed));
    return node_journal_remove(scope);
}
