/* Braid's block in one of the user's ssh files. The marks only say where it is. What is removed is
 * the lines that Braid wrote, since people paste keys between the marks, and lose the marks too. */
#include "agent/change.h"

#include <fnmatch.h>
#include <string.h>

#define START "# Added by `braid up`, from here"
#define END "# to here. `braid down` removes it."

struct line {
    const char *bare, *whole; /* the first has no blanks at its ends */
    bool inside, dropped;
};
struct lines ARRAY_OF(struct line);

static bool is_mark(const struct line *line) {
    return strcmp(line->bare, START) == 0 || strcmp(line->bare, END) == 0;
}

/* A block that has lost its end goes on to the end of the file. */
static struct lines split(const char *text) {
    struct lines lines = {0};
    bool inside = false;
    while (*text) {
        size_t size = strcspn(text, "\n");
        size += text[size] == '\n';
        struct line *line = ARRAY_ADD(lines);
        line->whole = cli_format("%.*s", (int)size, text);
        line->bare = cli_trim(cli_format("%s", line->whole));
        line->dropped = is_mark(line);
        if (line->dropped)
            inside = strcmp(line->bare, START) == 0;
        line->inside = inside;
        text += size;
    }
    return lines;
}

static bool looks_like(const struct line *line, const char *pattern) {
    return fnmatch(pattern, line->bare, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool begins_section(const struct line *line) {
    return looks_like(line, "@(Host|Match)[ \t=]*");
}

static bool is_option(const struct line *line) {
    return *line->bare && *line->bare != '#' && !begins_section(line);
}

/* Release 0.1.0 kept no copy of its blocks, so their lines are known by their form. */
static struct lines recognise(struct lines lines) {
    struct lines ours = {0};
    const char *names = "";
    bool in_section = false;
    for (uint32_t i = 0; i < lines.count; i++) {
        const struct line *line = &lines.items[i];
        const struct line *next = &lines.items[MIN(i + 1, lines.count - 1)];
        if (begins_section(line)) {
            bool has_key = looks_like(next, "IdentityFile ~/.ssh/braid_ed25519");
            in_section = has_key || (looks_like(next, "HostName *") &&
                                     cli_starts_with(names, cli_format("%s ", line->bare)));
            names = has_key ? line->bare : "";
        }
        bool of_section =
            in_section && (begins_section(line) || looks_like(line, "@(Port|HostName) *") ||
                           looks_like(line, "IdentityFile ~/.ssh/@(braid_ed25519|id_ed25519|"
                                            "id_ecdsa|id_rsa)"));
        /* ssh itself puts no more than a name and an address before a host's key. */
        if (line->inside && (of_section || looks_like(line, "ssh-ed25519 +([! ]) braid") ||
                             looks_like(line, "[!#]*,*,* @(ssh|ecdsa)-+([! ]) +([! ])")))
            *ARRAY_ADD(ours) = *line;
    }
    return ours;
}

/* One that is no longer between the marks, as after `sort`, is taken from where it is. */
static void drop_keys(struct lines lines, struct lines ours) {
    ARRAY_EACH (own, ours) {
        bool found = false;
        ARRAY_EACH (line, lines)
            if (line->inside && strcmp(line->bare, own->bare) == 0)
                found = line->dropped = true;
        if (!found && ARRAY_FIND(lines, own->bare))
            ARRAY_FIND(lines, own->bare)->dropped = true;
    }
}

/* A Host line stays above an option of the user's, which would otherwise apply to other hosts. */
static void drop_sections(struct lines lines, struct lines ours) {
    bool marked = ARRAY_FIND(lines, START);
    struct line *host = NULL;
    ARRAY_EACH (line, lines) {
        bool own = (line->inside || !marked) && ARRAY_FIND(ours, line->bare);
        if (begins_section(line))
            host = own ? line : NULL;
        if (host && own)
            line->dropped = true;
        else if (host && is_option(line))
            host->dropped = false;
    }
}

/* Where the old block ended, but never above an option, which would become one of our last host. */
static uint32_t place_of_block(struct lines lines, bool has_sections) {
    uint32_t place = lines.count;
    for (uint32_t i = 0; i < lines.count; i++)
        if (strcmp(lines.items[i].bare, END) == 0)
            place = i;
    for (uint32_t i = place; has_sections && i < lines.count; i++) {
        if (begins_section(&lines.items[i]))
            break;
        if (is_option(&lines.items[i]))
            place = i + 1;
    }
    return place;
}

const char *node_block_replace(const char *text, const char *old_block, const char *block) {
    struct lines lines = split(text);
    struct lines ours = old_block ? split(old_block) : recognise(lines);
    struct texts kept = {0};
    bool has_sections = false;
    ARRAY_EACH (own, ours)
        has_sections |= begins_section(own);
    if (has_sections)
        drop_sections(lines, ours);
    else
        drop_keys(lines, ours);
    uint32_t place = place_of_block(lines, has_sections);
    for (uint32_t i = 0; i <= lines.count; i++) {
        bool unended = kept.count && !cli_ends_with(kept.items[kept.count - 1], "\n");
        if (i == place && *block)
            TEXTS_ADD(&kept, unended ? "\n" : "", START "\n", block, END "\n");
        if (i < lines.count && !lines.items[i].dropped)
            *ARRAY_ADD(kept) = lines.items[i].whole;
    }
    return texts_join(kept, "");
}

const char *node_block_of(const struct journal *journal, const char *path) {
    const struct pair *block = journal ? ARRAY_FIND(journal->blocks, path) : NULL;
    return block ? block->value : NULL;
}

const char *node_block_found(const char *text) {
    struct texts lines = {0};
    ARRAY_EACH (line, recognise(split(text)))
        *ARRAY_ADD(lines) = line->whole;
    return texts_join(lines, "");
}
