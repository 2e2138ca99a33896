/* What `braid up` gives a node beside its fabric's addresses, and so also when it adopts those. */
#include "agent/change.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define SYSCTL_FILE "/etc/sysctl.d/90-braid-extras.conf"
#define LIMITS_FILE "/etc/security/limits.d/90-braid.conf"

static bool control_changed;

const char *node_survey(const struct nothing *request, struct survey *reply) {
    struct rlimit limit;
    struct texts session = texts_split_at(getenv("SSH_CONNECTION"), " ");
    const struct passwd *account = getpwuid(geteuid());
    const char *member =
        account ? node_setting_get(cli_format("docker %s", account->pw_name)) : NULL;
    (void)request;
    reply->in_docker_group = member ? member : "";
    /* systemd would not see the units under another root. */
    reply->systemd = !setting_text(SETTING_ROOT) && node_has("/run/systemd/system");
    reply->memlock_limited =
        getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    reply->session = session.count > 2 ? texts_split_at(session.items[2], "%").items[0] : "";
    return NULL;
}

static const char *sysctl_text(struct pairs sysctls) {
    const char *text = WRITTEN_BY_UP;
    ARRAY_EACH (sysctl, sysctls)
        text = cli_format("%s-net/ipv4/conf/%s = %s\n", text, sysctl->name, sysctl->value);
    return sysctls.count ? text : NULL;
}

/* PAM refuses every login whose limits it cannot set, so root tries first. */
static const char *limits_text(const struct extras_request *request) {
    static const struct rlimit none = {RLIM_INFINITY, RLIM_INFINITY};
    const struct passwd *account = getpwnam(request->user);
    if (!ARRAY_FIND(request->extras.cures, "memlock") || !account ||
        setrlimit(RLIMIT_MEMLOCK, &none) != 0)
        return NULL;
    return cli_format(WRITTEN_BY_UP "%u:%u - memlock unlimited\n", account->pw_uid,
                      account->pw_uid);
}

/* A file is removed only if this journal has written it. */
static const char *list_edits(const struct extras_request *request, const struct journal *journal,
                              struct pairs *edits) {
    struct pairs all = {0};
    if (request->persist) {
        ARRAY_PUT(all, NODE_PATH(SYSCTL_FILE))->value = sysctl_text(request->extras.sysctls);
        ARRAY_PUT(all, NODE_PATH(LIMITS_FILE))->value = limits_text(request);
    }
    NODE_TRY(node_control_edit(request->extras.control, &all));
    ARRAY_EACH (edit, all)
        if (edit->value || (journal && ARRAY_FIND(journal->written, edit->name)))
            *ARRAY_ADD(*edits) = *edit;
    return NULL;
}

static struct pairs list_settings(const struct extras_request *request) {
    struct pairs settings = {0};
    struct texts cures = request->extras.cures;
    ARRAY_EACH (sysctl, request->extras.sysctls)
        ARRAY_PUT(settings, cli_format("sysctl %s", sysctl->name))->value = sysctl->value;
    if (ARRAY_FIND(cures, "linger"))
        ARRAY_PUT(settings, cli_format("linger %s", request->user))->value = "yes";
    if (ARRAY_FIND(cures, "docker"))
        ARRAY_PUT(settings, cli_format("docker %s", request->user))->value = "yes";
    if (ARRAY_FIND(cures, "path") && !node_has("/usr/bin/braid") &&
        node_setting_get("path braid")) {
        ARRAY_PUT(settings, "builds braid")->value = "yes";
        ARRAY_PUT(settings, "path braid")->value = remote_own_build();
    }
    return settings;
}

/* The settings that are no longer wanted, with the values first found. The builds stay until `braid
 * down`, since this very command may be one of them. */
static struct pairs list_released(struct pairs wanted, struct texts cures,
                                  const struct journal *journal) {
    struct pairs released = {0};
    ARRAY_EACH (first, journal ? journal->before.settings : (struct pairs){0}) {
        const char *kind = texts_split_at(first->name, " ").items[0];
        if (!ARRAY_FIND(wanted, first->name) && !ARRAY_FIND(cures, kind) &&
            strcmp(kind, "builds") != 0)
            *ARRAY_ADD(released) = *first;
    }
    return released;
}

const char *node_extras(const struct extras_request *request, struct change_list *reply) {
    static const struct extras none;
    struct pairs edits = {0};
    struct journal *journal;
    NODE_TRY(node_journal_read(NODE_SYSTEM, &journal));
    NODE_TRY(list_edits(request, journal, &edits));
    struct pairs settings = list_settings(request);
    struct pairs released = list_released(settings, request->extras.cures, journal);
    reply->files = node_edits_describe(edits);
    control_changed = false;
    ARRAY_EACH (file, reply->files)
        control_changed |= node_control_owns(file->name);
    const struct extras *last = journal && journal->extras ? journal->extras : &none;
    if (!request->extras.control)
        node_control_describe_removal(last, &reply->actions);
    else if (control_changed || !if_nametoindex(CONTROL_DEVICE))
        node_control_describe(request->extras.control, &reply->actions);
    ARRAY_EACH (setting, settings)
        node_setting_describe(*setting, &reply->actions);
    ARRAY_EACH (setting, released)
        node_setting_describe(*setting, &reply->actions);
    if (request->dry || (!reply->files.count && !reply->actions.count &&
                         schema_equal(&extras_schema, last, &request->extras)))
        return NULL;

    (void)umask(022);
    NODE_TRY(node_journal_record_extras(&request->extras));
    if (control_changed) {
        /* So that to undo the change starts it again. */
        NODE_TRY(node_journal_save_file(NODE_PATH(CONTROL_PLAN)));
        NODE_TRY(node_control_stop());
    }
    ARRAY_EACH (edit, edits)
        NODE_TRY(node_journal_write_file(NODE_SYSTEM, edit->name, edit->value,
                                         node_control_mode(edit->name)));
    ARRAY_EACH (setting, settings)
        NODE_TRY(node_journal_set(*setting));
    /* A sysctl's first value stays, since its half may have been saved later, with Braid's. */
    ARRAY_EACH (setting, released)
        NODE_TRY(cli_starts_with(setting->name, "sysctl ") ? node_journal_set(*setting)
                                                           : node_journal_release(*setting));
    return NULL;
}

static void forget_neighbours(struct texts devices) {
    char *rest = cli_file_read("/proc/net/arp", NODE_FILE_MAX, NULL);
    for (char *line; (line = strsep(&rest, "\n"));) {
        struct sockaddr_in address = {.sin_family = AF_INET};
        struct arpreq entry = {0};
        const char *device = strrchr(line, ' ');
        if (!device || !ARRAY_FIND(devices, device + 1))
            continue;
        /* The columns are the address, the type, the flags and so on. */
        char *flags = strstr(line, "0x");
        flags = flags ? strstr(flags + 1, "0x") : NULL;
        if (!flags || strtoul(flags, NULL, 16) & ATF_PERM ||
            inet_pton(AF_INET, strsep(&line, " "), &address.sin_addr) != 1)
            continue;
        memcpy(&entry.arp_pa, &address, sizeof address);
        base_format(entry.arp_dev, sizeof entry.arp_dev, "%s", device + 1);
        int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        (void)ioctl(fd, SIOCDARP, &entry);
        close(fd);
    }
}

const char *node_settle(const struct settle_request *request, struct nothing *reply) {
    (void)reply;
    forget_neighbours(request->devices);
    return request->control || control_changed ? node_control_start(control_changed) : NULL;
}
