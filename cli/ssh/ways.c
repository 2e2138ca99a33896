/* The ways by which a remembered node may be reached, in the order in which they are tried. */
#include "ssh/private.h"

#include <stdlib.h>
#include <string.h>

#define PINNED_ALIAS "braid-node"
enum { KNOWN_HOSTS_MAX = 16 << 20 };

/* What a node is known by. */
struct record {
    struct texts keys, addresses;
    struct texts on_fabric; /* for a node whose cables are not remembered */
};

/* Release 0.1.0 remembered only a name. But its `up` put a line in known_hosts for each host key,
 * with the node's names, its management address, and then those on the fabric. */
static struct record record_in_known_hosts(const char *name) {
    struct record record = {0};
    const char *path = cli_format("%s/.ssh/known_hosts", cli_getenv("HOME"));
    bool ours = false;
    ARRAY_EACH (line, texts_split_at(cli_file_read(path, KNOWN_HOSTS_MAX, NULL), "\n")) {
        struct texts words = texts_split_at(*line, " ");
        struct texts names = {0};
        if (**line == '#')
            ours = cli_starts_with(*line, "# Added by `braid up`");
        if (!ours || words.count < 3)
            continue;
        ARRAY_EACH (item, texts_split(words.items[0])) {
            const char *start = *item + (**item == '['); /* as in "[spark1]:2222" */
            *ARRAY_ADD(names) = cli_format("%.*s", (int)strcspn(start, "]"), start);
        }
        if (!ARRAY_FIND(names, name))
            continue;
        *ARRAY_ADD(record.keys) = cli_format("%s %s", words.items[1], words.items[2]);
        ARRAY_EACH (other, names)
            if (remote_is_address(*other) && !ARRAY_FIND(record.addresses, *other))
                (void)ARRAY_PUT(*(record.addresses.count ? &record.on_fabric : &record.addresses),
                                *other);
    }
    return record;
}

static struct record record_of(const struct remote_search *search) {
    const struct cluster_node *entry = search->entry;
    if (!entry->identity.hostname)
        return record_in_known_hosts(remote_without_user(entry->host));
    /* One that was reinstalled has been confirmed, if it has been logged in to. */
    bool met = search->node && search->node->identity.hostname;
    return (struct record){.keys =
                               met ? search->node->identity.host_keys : entry->identity.host_keys,
                           .addresses = entry->addresses};
}

static const char *write_keys(struct remote *remote, struct texts keys) {
    const char *path = cli_format("%s/%u.keys", remote->folder, remote->files_made++);
    FILE *file = fopen(path, "we");
    ARRAY_EACH (key, keys)
        if (file)
            fprintf(file, PINNED_ALIAS " %s\n", *key);
    if (!file || fclose(file) != 0)
        exit(CLI_FAIL(CLI_FAULT, "cannot write %s: %m", path));
    return path;
}

const char *remote_way_text(const struct remote_way *way, const char *host) {
    const char *place = way->address ? way->address : remote_without_user(host);
    return way->through ? cli_format("%s through %s", place, way->neighbour) : place;
}

static void add(struct remote_search *search, struct remote_way way) {
    const char *text = remote_way_text(&way, search->host);
    ARRAY_EACH (other, search->ways)
        if (other->trust == way.trust && strcmp(remote_way_text(other, search->host), text) == 0)
            return;
    way.complaint = search->node ? pairs_value(search->node->strangers, text) : "";
    way.tried = *way.complaint;
    *ARRAY_ADD(search->ways) = way;
}

static struct remote_way way_to(const struct remote_search *search, const char *address) {
    struct remote_way way = search->pinned;
    way.address = address;
    way.port = (uint16_t)search->entry->ssh_port;
    return way;
}

static struct remote_way way_on_fabric(const struct remote_search *search, const char *address) {
    struct remote_way way = way_to(search, address);
    way.direct = way.on_fabric = true;
    return way;
}

static bool is_on(const struct cluster_node *node, int64_t segment) {
    return node && cluster_half_on(node, segment);
}

/* IPv4 comes first, since `up` and `down` can see when they would cut such a login. The link-local
 * addresses are there even when a node has lost its set-up. `neighbour` is NULL for this machine.
 */
static void add_cables(struct remote_search *search, const struct cluster_node *from,
                       const struct remote_search *neighbour, const struct cluster_node *self) {
    for (int link_local = 0; link_local < 2; link_local++) {
        ARRAY_EACH (half, search->entry->halves) {
            const struct cluster_half *near = cluster_half_on(from, half->segment);
            if (!near || (neighbour && is_on(self, half->segment)))
                continue;
            ARRAY_EACH (address, half->addresses) {
                if (cli_starts_with(*address, "fe80:") != link_local)
                    continue;
                struct remote_way way = way_on_fabric(
                    search, link_local ? cli_format("%s%%%s", *address, near->name) : *address);
                way.through = neighbour ? neighbour->socket : NULL;
                way.neighbour = neighbour ? cluster_name_of(from) : NULL;
                add(search, way);
            }
        }
    }
}

bool remote_ways_lead(const struct cluster_node *from, const struct cluster_node *to,
                      const struct cluster_node *self) {
    ARRAY_EACH (half, to->halves)
        if (from != to && is_on(from, half->segment) && !is_on(self, half->segment))
            return true;
    return false;
}

void remote_ways_through(struct remote_search *search, const struct remote_search *neighbour,
                         const struct cluster_node *self) {
    if (search->pinned.keys)
        add_cables(search, neighbour->entry, neighbour, self);
}

/* An address that the user has typed means the machine that has it now, as does any name that is
 * given to `up`, which is how a node is replaced. */
static bool is_literal(const struct remote *remote, const struct remote_node *node) {
    if (!node || node->recalled || node->identity.hostname)
        return false;
    return remote->enrolling ||
           (remote_is_address(remote_without_user(node->host)) && !remote->patient);
}

void remote_ways_list(struct remote *remote, struct remote_search *search,
                      const struct cluster_node *self) {
    const struct cluster_node *entry = search->entry;
    struct record record = record_of(search);
    if (!record.keys.count || is_literal(remote, search->node))
        add(search, (struct remote_way){0});
    if (!record.keys.count)
        return;
    search->pinned = (struct remote_way){.trust = REMOTE_TRUST_PINNED,
                                         .keys = write_keys(remote, record.keys),
                                         .alias = PINNED_ALIAS};
    /* Only nodes reach a control address, which `up` and `down` may take away. */
    bool has_control = self && entry != self && entry->address && !remote->prefers_management;
    if (entry == self) {
        struct remote_way loopback = way_to(search, "127.0.0.1");
        loopback.direct = true;
        add(search, loopback);
    }
    if (has_control && remote->patient)
        add(search, way_on_fabric(search, entry->address));
    if (search->node && search->node->management)
        add(search, way_to(search, search->node->management));
    add(search, search->pinned);
    ARRAY_EACH (address, record.addresses)
        add(search, way_to(search, *address));
    if (has_control)
        add(search, way_on_fabric(search, entry->address));
    ARRAY_EACH (address, record.on_fabric)
        add(search, way_on_fabric(search, *address));
    if (self && entry != self)
        add_cables(search, self, NULL, self);
}
