/* A node's control address: the files from which systemd keeps it. control.sh does the work. */
#include "agent/change.h"

#include <fnmatch.h>

#define SCRIPT "/usr/local/libexec/braid-control"
#define UNIT "/etc/systemd/system/braid-control"
#define AT_BOOT "/etc/systemd/system/multi-user.target.d/braid-control.conf"
#define HOOK "/etc/NetworkManager/dispatcher.d/90-braid"
#define DESCRIPTION WRITTEN_BY_UP "[Unit]\nDescription=Braid's control address\n"

__asm__(".pushsection .rodata\n"
        "control_script: .incbin \"" CONTROL_SCRIPT "\"\n"
        ".byte 0\n"
        ".popsection");
extern const char control_script[] __attribute__((visibility("hidden")));

static const char service[] =
    DESCRIPTION "Wants=braid-control.path braid-control.socket\nAfter=network-pre.target\n"
                "Before=network.target\nStartLimitIntervalSec=0\n\n"
                "[Service]\nExecStartPre=" SCRIPT " set\nExecStart=" SCRIPT " check\n";

/* networkd rewrites a file there whenever a device changes. NetworkManager runs a script. */
static const char watch[] = DESCRIPTION "\n[Path]\nPathChanged=/run/systemd/netif/links\n";
static const char hook[] =
    "#!/bin/sh\n" WRITTEN_BY_UP "systemctl --quiet is-active braid-control.path || exit 0\n"
    "exec systemctl --no-block restart braid-control.service\n";

/* The script gives these to `ip` as words. */
static const char *add_line(const char **text, struct texts words) {
    ARRAY_EACH (word, words)
        if (!**word || fnmatch("*[!A-Za-z0-9._:/-]*", *word, 0) == 0)
            return cli_format("the control address cannot use the name '%s'; rename the device, or "
                              "give --without control",
                              cli_printable(*word));
    *text = cli_format("%s%s\n", *text, texts_join(words, " "));
    return NULL;
}

static const char *plan_text(const struct control_plan *plan, const char **text) {
    *text = WRITTEN_BY_UP;
    NODE_TRY(add_line(
        text, TEXTS_OF("address", plan->address, plan->block, cli_format("%jd", plan->mtu))));
    ARRAY_EACH (route, plan->fabric)
        NODE_TRY(add_line(text, TEXTS_OF("fabric", route->to, route->device, route->via,
                                         cli_format("%jd", route->metric))));
    ARRAY_EACH (route, plan->lan)
        NODE_TRY(add_line(text, TEXTS_OF("lan", route->to, route->device, route->via)));
    ARRAY_EACH (device, plan->forwarding)
        NODE_TRY(add_line(text, TEXTS_OF("forward", *device)));
    return NULL;
}

const char *node_control_edit(const struct control_plan *plan, struct pairs *edits) {
    const char *text = NULL;
    if (plan)
        NODE_TRY(plan_text(plan, &text));
    const struct pair files[] = {
        {SCRIPT, control_script},
        {CONTROL_PLAN, text},
        {UNIT ".service", service},
        {UNIT ".path", watch},
        {HOOK, node_has("/etc/NetworkManager") ? hook : NULL},
        {UNIT ".socket", cli_format(DESCRIPTION "\n[Socket]\nListenDatagram=%s:%d\nFreeBind=yes\n"
                                                "FlushPending=yes\n",
                                    plan ? plan->address : "", CONTROL_PORT)},
        {AT_BOOT, WRITTEN_BY_UP "[Unit]\nWants=braid-control.service\n"}};
    for (size_t i = 0; i < COUNT_OF(files); i++)
        ARRAY_PUT(*edits, NODE_PATH("%s", files[i].name))->value = plan ? files[i].value : NULL;
    return NULL;
}

void node_control_describe(const struct control_plan *plan, struct pairs *actions) {
    ARRAY_PUT(*actions, "give    " CONTROL_DEVICE " the control address")->value =
        cli_format("%s, with routes over the fabric%s", plan->address,
                   plan->lan.count ? cli_format(", or else %s", plan->lan.items->device) : "");
    if (plan->forwarding.count)
        ARRAY_PUT(*actions, "accept  in iptables' FORWARD chain")->value = cli_format(
            "what comes by %s, from and to %s", texts_join(plan->forwarding, " "), plan->block);
}

void node_control_describe_removal(const struct extras *last, struct pairs *actions) {
    if (last && last->control)
        ARRAY_PUT(*actions, "remove  " CONTROL_DEVICE ", with the routes and rules of")->value =
            last->control->address;
}

bool node_control_owns(const char *path) {
    struct pairs files = {0};
    (void)node_control_edit(NULL, &files);
    return ARRAY_FIND(files, path);
}

mode_t node_control_mode(const char *path) {
    return cli_ends_with(path, SCRIPT) || cli_ends_with(path, HOOK) ? 0755 : 0644;
}

/* After a power cut, only some of the files may be there. */
const char *node_control_stop(void) {
    (void)node_run("systemctl stop braid-control.path braid-control.socket braid-control.service",
                   180 * SECOND);
    return node_has(SCRIPT) && node_has(CONTROL_PLAN) ? node_must_run("bash " SCRIPT " remove")
                                                      : NULL;
}

const char *node_control_start(bool reload) {
    if (reload)
        NODE_TRY(node_must_run("systemctl daemon-reload"));
    if (!node_has(AT_BOOT) || !node_must_run("systemctl restart braid-control.service"))
        return NULL;
    return "cannot set the control address; see `journalctl -u braid-control`, or give --without "
           "control";
}
