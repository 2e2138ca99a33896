/* --exclude and --include. A pattern with no slash but a last one matches a name at any depth. Any
 * other matches a path from the source's root. A last slash makes it match only folders. */
#include "cmd/cp/cp.h"

#include <fnmatch.h>

struct pattern {
    const char *typed, *option;
    char *text;
    bool includes, anchored, only_folders, used;
};

static struct ARRAY_OF(struct pattern) patterns;

static void add(const char *typed, bool includes) {
    const char *start = cli_starts_with(typed, "./") ? typed + 1 : typed;
    struct pattern *pattern = ARRAY_ADD(patterns);
    *pattern = (struct pattern){.typed = typed,
                                .option = includes ? "--include" : "--exclude",
                                .text = cli_format("%s", start + strspn(start, "/")),
                                .includes = includes,
                                .only_folders = cli_ends_with(typed, "/")};
    while (cli_ends_with(pattern->text, "/"))
        *strrchr(pattern->text, '/') = '\0';
    pattern->anchored = *start == '/' || strchr(pattern->text, '/');
}

void cp_filter_start(void) {
    ARRAY_EACH (typed, cp_asked.excluded)
        add(*typed, false);
    ARRAY_EACH (typed, cp_asked.included)
        add(*typed, true);
}

enum cp_choice cp_filter_choose(const char *path, bool is_folder, enum cp_choice folder) {
    enum cp_choice choice = folder;
    ARRAY_EACH (pattern, patterns) {
        const char *subject = pattern->anchored ? path : cp_path_name(path);
        if ((pattern->only_folders && !is_folder) ||
            fnmatch(pattern->text, subject, FNM_PATHNAME) != 0)
            continue;
        pattern->used = true;
        if (choice != CP_EXCLUDED)
            choice = pattern->includes ? CP_CHOSEN : CP_EXCLUDED;
    }
    return choice;
}

static bool leads_through(const struct pattern *pattern, const char *folder) {
    for (const char *slash = pattern->text; (slash = strchr(slash, '/')); slash++) {
        char start[PATH_MAX];
        base_format(start, sizeof start, "%.*s", (int)(slash - pattern->text), pattern->text);
        if (fnmatch(start, folder, FNM_PATHNAME) == 0)
            return true;
    }
    return false;
}

bool cp_filter_may_choose_below(const char *folder) {
    ARRAY_EACH (pattern, patterns)
        if (pattern->includes && (!pattern->anchored || leads_through(pattern, folder)))
            return true;
    return false;
}

void cp_filter_warn_of_unused(void) {
    ARRAY_EACH (pattern, patterns)
        if (!pattern->used)
            CP_TELL(.remark = cli_format("warning: %s %s matches nothing in the source",
                                         pattern->option, cli_quote(pattern->typed)));
}
