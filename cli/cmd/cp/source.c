/* The sender walks the source. A link stays a link if it will lead to the same thing in DEST, and
 * one that leads out of the source is followed. */
#include "cmd/cp/cp.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

struct folder {
    const char *real; /* with no link in it */
    const char *path; /* below the root */
    uint32_t index;   /* among what was found */
    uint32_t depth;   /* below the root, or the last link that was followed */
    enum cp_choice choice;
};

struct file_id {
    uint64_t device, inode;
};
struct file_ids ARRAY_OF(struct file_id);

struct found {
    struct cp_entry entry;
    struct file_id id; /* of the file that it is, or leads to */
    bool chosen;
};

struct walk {
    const char *root;
    struct ARRAY_OF(struct found) found;
    struct ARRAY_OF(struct folder) folders; /* in the order in which they are read */
    struct ARRAY_OF(struct folder) tops;    /* the root, and the folders that were followed */
    struct file_ids wanted, excluded;       /* what links lead to, by the choice of each link */
};

static struct file_id id_of(const struct stat *status) {
    return (struct file_id){status->st_dev, status->st_ino};
}

static struct found *add(struct walk *walk, const struct folder *folder, const char *path,
                         const struct stat *status) {
    if (walk->found.count == 2 * CP_ENTRIES_MAX)
        cp_fail("there are more than %d files; copy the folder in parts", CP_ENTRIES_MAX);
    struct found *found = ARRAY_ADD(walk->found);
    found->id = id_of(status);
    found->entry =
        (struct cp_entry){.path = path,
                          .target = "",
                          .parent = folder->index,
                          .mode = status->st_mode,
                          .size = S_ISREG(status->st_mode) ? (uint64_t)status->st_size : 0,
                          .modified = status->st_mtim};
    return found;
}

/* In a Hugging Face cache, a snapshot is links into "blobs", where files are named by their hashes.
 * Those may be links in turn, into a "blobs/XX" that all models share. */
static bool holds_blobs(const char *folder) {
    return strcmp(cp_path_name(folder), "blobs") == 0 ||
           strcmp(cp_path_name(cp_path_folder(folder)), "blobs") == 0;
}

static bool is_blob(const char *path) {
    return holds_blobs(cp_path_folder(path));
}

static bool is_in_snapshots(const char *path) {
    return strstr(cli_format("/%s/", path), "/snapshots/") != NULL;
}

/* Whether a link climbs no higher than the copy reaches, and from there only descends. */
static bool stays_in_copy(const char *target, uint32_t depth) {
    bool descends = false;
    if (*target == '/')
        return false;
    ARRAY_EACH (part, texts_split_at(target, "/")) {
        bool climbs = strcmp(*part, "..") == 0;
        if (climbs && (descends || depth == 0))
            return false;
        if (climbs)
            depth--;
        else if (**part && strcmp(*part, ".") != 0)
            descends = true;
    }
    return true;
}

/* The way from a folder to a path, which are both below the root. */
static const char *way_between(const char *folder, const char *path) {
    const char *up = "";
    for (; *folder && !cp_path_below(path, folder); folder = cp_path_folder(folder))
        up = cp_path_join(up, "..");
    const char *way = cp_path_join(up, *folder ? cp_path_below(path, folder) : path);
    return *way ? way : ".";
}

/* Returns the target that a link is to have in DEST. Or NULL, with `real`, if it is to be followed.
 */
static const char *judge_link(const struct walk *walk, const struct folder *folder,
                              const char *link, bool *stray, char real[PATH_MAX]) {
    struct stat status;
    const char *target = cli_link_target(link);
    if (!*target)
        cp_fail("cannot read the link %s: %m", link);
    *stray = stat(link, &status) != 0 || !realpath(link, real);
    const char *why = *stray ? cli_format("it cannot be followed (%m)") : NULL;
    if (stays_in_copy(target, folder->depth))
        return target;
    ARRAY_EACH (top, walk->tops) {
        const char *rest = why ? NULL : cp_path_below(real, top->real);
        if (rest)
            return way_between(folder->path, cp_path_join(top->path, rest));
    }
    if (!why && (cp_path_below(walk->root, real) || cp_path_below(link, real)))
        why = "to follow it would be a loop";
    if (!why && !S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode))
        why = "that is neither a file nor a folder";
    if (!why)
        return NULL;
    *stray = true;
    if (folder->choice == CP_CHOSEN)
        CP_TELL(.remark = cli_format("warning: %s leads to %s, and goes only as a link, since %s",
                                     link, target, why));
    return target;
}

static void add_folder(struct walk *walk, const struct folder *parent, struct folder folder,
                       const struct stat *status, bool followed) {
    folder.index = walk->found.count;
    folder.depth = followed ? 0 : parent->depth + 1;
    struct found *found = add(walk, parent, folder.path, status);
    found->entry.followed = followed;
    found->chosen = folder.choice == CP_CHOSEN;
    *ARRAY_ADD(walk->folders) = folder;
    if (followed)
        *ARRAY_ADD(walk->tops) = folder;
    if (followed && found->chosen)
        CP_TELL(.remark = cli_format("following %s to %s", folder.path, folder.real));
}

/* What is not chosen still counts if it tells which blobs are wanted, or may be such a blob. */
static bool is_worth_a_look(const char *path, bool is_folder, enum cp_choice choice) {
    if (choice == CP_CHOSEN || (is_folder && is_in_snapshots(path)))
        return true;
    if (choice == CP_EXCLUDED)
        return false;
    if (!is_folder)
        return is_blob(path);
    return holds_blobs(path) || cp_filter_may_choose_below(path);
}

static void add_file(struct walk *walk, const struct folder *folder, const char *path,
                     const struct stat *end, bool chosen, bool followed) {
    struct found *found = add(walk, folder, path, end);
    found->chosen = chosen;
    found->entry.followed = followed;
}

/* Returns the folder or file to copy in the link's place, or NULL if the link itself goes. */
static const char *add_link(struct walk *walk, const struct folder *folder, const char *path,
                            const struct stat *own, const struct stat *end, bool chosen) {
    char real[PATH_MAX];
    bool stray = false;
    const char *link = cp_path_join(folder->real, cp_path_name(path));
    const char *target = judge_link(walk, folder, link, &stray, real);
    if (!target)
        return cli_format("%s", real);
    struct found *found = add(walk, folder, path, own);
    found->id = id_of(end);
    found->chosen = chosen;
    found->entry.stray = stray;
    found->entry.target = target;
    found->entry.target_version = S_ISREG(end->st_mode) ? cp_version(end) : 0;
    return NULL;
}

static void visit(struct walk *walk, const struct folder *folder, const char *name) {
    struct stat own;
    struct stat end; /* of what it leads to */
    const char *real = cp_path_join(folder->real, name);
    const char *path = cp_path_join(folder->path, name);
    if (lstat(real, &own) != 0) {
        if (errno != ENOENT)
            cp_fail("cannot read %s: %m", real);
        return;
    }
    bool is_link = S_ISLNK(own.st_mode);
    if (!is_link || stat(real, &end) != 0)
        end = own;
    enum cp_choice choice = cp_filter_choose(path, S_ISDIR(end.st_mode), folder->choice);
    if (is_link && !is_blob(path) && choice != CP_UNMATCHED) {
        struct file_ids *ids = choice == CP_CHOSEN ? &walk->wanted : &walk->excluded;
        *ARRAY_ADD(*ids) = id_of(&end);
    }
    if (!is_worth_a_look(path, S_ISDIR(end.st_mode), choice))
        return;
    if (is_link)
        real = add_link(walk, folder, path, &own, &end, choice == CP_CHOSEN);
    if (!real)
        return;
    if (S_ISDIR(end.st_mode))
        add_folder(walk, folder, (struct folder){real, path, .choice = choice}, &end, is_link);
    else if (S_ISREG(end.st_mode))
        add_file(walk, folder, path, &end, choice == CP_CHOSEN, is_link);
    else
        CP_TELL(.remark =
                    cli_format("warning: %s is left out, being no file, folder or link", real));
}

static bool is_readable(const struct walk *walk, const char *path, int how) {
    if (access(path, how) == 0)
        return true;
    if (errno == ENOENT)
        return false;
    if (errno != EACCES)
        cp_fail("cannot read %s: %m", path);
    struct cp_left left = cp_path_denied(path, walk->root);
    CP_TELL(.left = &left);
    return false;
}

static void read_folder(struct walk *walk, struct folder folder) {
    struct dirent **names;
    if (folder.choice == CP_EXCLUDED && access(folder.real, R_OK | X_OK) != 0)
        return;
    if (!is_readable(walk, folder.real, R_OK | X_OK)) {
        walk->found.items[folder.index].chosen = false;
        return;
    }
    int count = scandir(folder.real, &names, NULL, alphasort);
    if (count < 0)
        cp_fail("cannot read %s: %m", folder.real);
    for (int i = 0; i < count; i++) {
        const char *name = names[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && strcmp(name, CP_PARTIAL) != 0)
            visit(walk, &folder, name);
        free(names[i]);
    }
    free(names);
}

static int by_id(const void *a, const void *b) {
    return memcmp(a, b, sizeof(struct file_id));
}

static void sort_ids(struct file_ids *ids) {
    if (ids->count)
        qsort(ids->items, ids->count, sizeof *ids->items, by_id);
}

static bool has_id(const struct file_ids *ids, struct file_id id) {
    return ids->count && bsearch(&id, ids->items, ids->count, sizeof id, by_id);
}

/* A blob shares the fate of its links, and a folder goes if anything in it does. */
static void settle_choices(struct walk *walk) {
    sort_ids(&walk->excluded);
    sort_ids(&walk->wanted);
    for (uint32_t i = walk->found.count; i-- > 1;) {
        struct found *found = &walk->found.items[i];
        const struct cp_entry *entry = &found->entry;
        if (!S_ISDIR(entry->mode) && is_blob(entry->path))
            found->chosen = has_id(&walk->wanted, found->id) ||
                            (found->chosen && !has_id(&walk->excluded, found->id));
        if (found->chosen && S_ISREG(entry->mode))
            found->chosen = is_readable(walk, cp_path_join(walk->root, entry->path), R_OK);
        if (found->chosen)
            walk->found.items[entry->parent].chosen = true;
    }
    walk->found.items[0].chosen = true;
}

void cp_source_list(struct cp_list *list) {
    char real[PATH_MAX];
    char host[HOST_NAME_MAX + 1] = "";
    struct stat source;
    struct stat root;
    if (stat(cp_asked.source, &source) != 0)
        cp_fail("cannot read %s: %m", cp_asked.source);
    bool one_file = !S_ISDIR(source.st_mode);
    const char *name = one_file ? cp_path_name(cp_asked.source) : "";
    if (!realpath(one_file ? cp_path_folder(cp_asked.source) : cp_asked.source, real) ||
        (list->root = open(real, O_PATH | O_CLOEXEC)) < 0 || fstat(list->root, &root) != 0)
        cp_fail("cannot read %s: %m", cp_asked.source);
    gethostname(host, sizeof host - 1);
    base_format(list->source.name, sizeof list->source.name, "%s:%s", host,
                cp_path_join(real, name));
    cp_identify(&root, list->source.identity);
    list->source.one_file = one_file;

    struct walk walk = {.root = real};
    struct folder top = {real, "", .choice = cp_asked.included.count ? CP_UNMATCHED : CP_CHOSEN};
    cp_filter_start();
    add(&walk, &top, "", &root);
    if (one_file) {
        bool chosen = cp_filter_choose(name, false, top.choice) == CP_CHOSEN;
        add_file(&walk, &top, name, &source, chosen, true);
    } else {
        *ARRAY_ADD(walk.tops) = top;
        *ARRAY_ADD(walk.folders) = top;
    }
    for (uint32_t i = 0; i < walk.folders.count; i++)
        read_folder(&walk, walk.folders.items[i]);
    cp_filter_warn_of_unused();
    settle_choices(&walk);

    uint32_t *places = cli_new(walk.found.count, sizeof *places);
    ARRAY_EACH (found, walk.found) {
        places[found - walk.found.items] = list->entries.count;
        found->entry.parent = places[found->entry.parent];
        if (found->chosen)
            cp_list_add(list, found->entry);
    }
}
