/* What a reboot will bring, and what has changed since `braid up`. */
#include "cmd/doctor/doctor.h"

#include <string.h>

/* An old fragment that gives a half a second subnet, or its subnet to another device. */
static void check_fragments(struct doctor *doctor, struct map_half *half) {
    JSON_EACH (profile, json_object_get(half->node->setup, "profiles")) {
        bool own = cli_json_lists(json_object_get(profile, "devices"), half->name);
        JSON_EACH (address, own || cli_flag_at(profile, "manual")
                                ? NULL
                                : json_object_get(profile, "addresses"))
            if (json_is_string(address) &&
                subnet_overlaps(subnet_parse(json_string_value(address)), half->address))
                FIND(doctor, "old-fragment",
                     .key = cli_format("%s %s", half->node->name, cli_text_at(profile, "file")),
                     .half = half,
                     .seen = cli_format(
                         "%s gives %s to %s, which will take this half's traffic once it is up",
                         cli_text_at(profile, "file"), json_string_value(address),
                         cli_text_at(profile, "name")),
                     .mend =
                         doctor_on(half->node, "take %s out of %s", cli_text_at(profile, "name"),
                                   cli_quote(cli_text_at(profile, "file"))),
                     .confirm = doctor_on(half->node, "sudo netplan get; nmcli connection"));
    }
}

void doctor_reboot(struct doctor *doctor) {
    doctor->skipped = "there is neither netplan nor NetworkManager to ask";
    EACH_NODE (node, &doctor->map) {
        const char *trouble = cli_text_at(node->setup, "profile_trouble");
        if (!*cli_text_at(node->setup, "manager"))
            continue;
        doctor->skipped = *trouble && !cli_flag_at(node->setup, "root")
                              ? "only root can read the network's files"
                              : NULL;
        if (*trouble && !doctor->skipped)
            FIND(doctor, "bad-network-file", .node = node, .seen = trouble,
                 .mend = doctor_on(
                     node, "correct that file, or at boot no device gets an address from netplan"),
                 .confirm = doctor_on(node, "sudo netplan get"));
        HALVES_OF (half, node) {
            if (*trouble || !doctor_is_sound(half) || !half->address.prefix)
                continue;
            check_fragments(doctor, half);
            if (map_boot_trouble(half))
                FIND(doctor, "not-persistent", .key = "", .half = half,
                     .seen =
                         cli_format("it will not be so after a reboot: %s", map_boot_trouble(half)),
                     .mend = "braid up",
                     .confirm = doctor_on(node, "sudo netplan get; nmcli connection"));
        }
    }
}

static const char *drift_of(const struct map_half *half, const json_t *planned) {
    JSON_EACH (address, json_object_get(planned, "addresses"))
        if (json_is_string(address) &&
            !cli_json_lists(json_object_get(half->facts, "addresses"), json_string_value(address)))
            return cli_format("%s has lost %s", doctor_name(half), json_string_value(address));
    JSON_EACH (wanted, json_object_get(planned, "routes")) {
        bool found = false;
        JSON_EACH (route, json_object_get(half->node->survey, "routes"))
            found |= json_equal(json_object_get(route, "to"), json_object_get(wanted, "to"));
        if (!found || !cli_number_at(half->facts, "forwarding"))
            return cli_format("%s no longer routes to %s", doctor_name(half),
                              cli_text_at(wanted, "to"));
    }
    return half->mtu == cli_number_at(planned, "mtu")
               ? NULL
               : cli_format("the MTU of %s was %jd, and is %jd", doctor_name(half),
                            (intmax_t)cli_number_at(planned, "mtu"), (intmax_t)half->mtu);
}

void doctor_drift(struct doctor *doctor) {
    const char *unread = NULL;
    bool any = false;
    EACH_NODE (node, &doctor->map) {
        const char *trouble = cli_text_at(node->setup, "journal_trouble");
        any |= json_object_get(node->setup, "plan") != NULL;
        if (*trouble)
            unread = cli_flag_at(node->setup, "root") ? trouble : "only root can read the journal";
        if (cli_flag_at(node->setup, "pending"))
            FIND(doctor, "up-cut-short", .key = "", .node = node,
                 .seen = "a `braid up` is under way, or was cut short", .mend = "braid up",
                 .confirm = doctor_on(node, "pgrep -af 'braid node'; sudo grep -c '\"pending\"' "
                                            "/var/lib/braid/journal.json"));
        JSON_EACH (path, json_object_get(node->setup, "edited"))
            FIND(doctor, "file-edited", DOCTOR_ADVICE, node->name, node,
                 .seen = cli_format("%s has changed since `braid up`", json_string_value(path)),
                 .mend = "nothing, if that was meant; `braid down` will stop at it",
                 .confirm = doctor_on(node, "ls -l %s", cli_quote(json_string_value(path))));
        HALVES_OF (half, node)
            if (doctor_is_sound(half) && map_planned(half) && drift_of(half, map_planned(half)))
                FIND(doctor, "changed-since-up", .key = "", .half = half,
                     .seen = drift_of(half, map_planned(half)), .mend = "braid up",
                     .confirm = doctor_on(node, "ip address; ip route"));
    }
    doctor->skipped = any || unread ? unread : "`braid up` has not changed these nodes' network";
}
