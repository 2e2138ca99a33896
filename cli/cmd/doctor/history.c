/* What a reboot will bring, and what has changed since `braid up`. */
#include "cmd/doctor/doctor.h"

/* An old fragment that gives a half a second subnet, or its subnet to another device. */
static void check_fragments(struct doctor *doctor, struct map_half *half) {
    ARRAY_EACH (profile, half->node->setup.profiles) {
        if (profile->manual || ARRAY_FIND(profile->devices, half->name))
            continue;
        ARRAY_EACH (address, profile->addresses)
            if (subnet_overlaps(subnet_parse(*address), half->address))
                FIND(doctor, "old-fragment",
                     .key = cli_format("%s %s", half->node->name, profile->file), .half = half,
                     .seen = cli_format(
                         "%s gives %s to %s, which will take this half's traffic once it is up",
                         profile->file, *address, profile->name),
                     .mend = ON(half->node, "take %s out of %s", profile->name,
                                cli_quote(profile->file)),
                     .confirm = ON(half->node, "sudo netplan get; nmcli connection"));
    }
}

void doctor_reboot(struct doctor *doctor) {
    doctor->skipped = "there is neither netplan nor NetworkManager to ask";
    EACH_NODE (node, &doctor->map) {
        const char *trouble = node->setup.profile_trouble;
        if (!*node->setup.manager)
            continue;
        doctor->skipped =
            trouble && !node->setup.root ? "only root can read the network's files" : NULL;
        if (trouble && !doctor->skipped)
            FIND(doctor, "bad-network-file", .node = node, .seen = trouble,
                 .mend = ON(node,
                            "correct that file, or at boot no device gets an address from netplan"),
                 .confirm = ON(node, "sudo netplan get"));
        HALVES_OF (half, node) {
            if (trouble || !doctor_is_sound(half) || !half->address.prefix)
                continue;
            check_fragments(doctor, half);
            if (map_boot_trouble(half))
                FIND(doctor, "not-persistent", .key = "", .half = half,
                     .seen =
                         cli_format("it will not be so after a reboot: %s", map_boot_trouble(half)),
                     .mend = "braid up", .confirm = ON(node, "sudo netplan get; nmcli connection"));
        }
    }
}

static const char *drift_of(const struct map_half *half, const struct device_state *planned) {
    const struct inventory *inventory = &half->node->inventory;
    ARRAY_EACH (address, planned->addresses)
        if (!ARRAY_FIND(half->device->addresses, *address))
            return cli_format("%s has lost %s", doctor_name(half), *address);
    ARRAY_EACH (wanted, planned->routes) {
        bool found = inventory->routes_trouble || ARRAY_FIND(inventory->routes, wanted->to);
        if (!found || !half->device->forwarding)
            return cli_format("%s no longer routes to %s", doctor_name(half), wanted->to);
    }
    return half->mtu == planned->mtu ? NULL
                                     : cli_format("the MTU of %s was %jd, and is %jd",
                                                  doctor_name(half), planned->mtu, half->mtu);
}

void doctor_drift(struct doctor *doctor) {
    const char *unread = NULL;
    bool any = false;
    EACH_NODE (node, &doctor->map) {
        const char *trouble = node->setup.journal_trouble;
        any |= node->setup.plan != NULL;
        if (trouble)
            unread = node->setup.root ? trouble : "only root can read the journal";
        if (node->setup.pending)
            FIND(doctor, "up-cut-short", .key = "", .node = node,
                 .seen = "a `braid up` is under way, or was cut short", .mend = "braid up",
                 .confirm = ON(node, "pgrep -af 'braid node'; sudo grep -c '\"pending\"' "
                                     "/var/lib/braid/journal.json"));
        ARRAY_EACH (path, node->setup.edited)
            FIND(doctor, "file-edited", DOCTOR_ADVICE, node->name, node,
                 .seen = cli_format("%s has changed since `braid up`", *path),
                 .mend = "nothing, if that was meant; `braid down` will stop at it",
                 .confirm = ON(node, "ls -l %s", cli_quote(*path)));
        HALVES_OF (half, node)
            if (doctor_is_sound(half) && map_planned(half) && drift_of(half, map_planned(half)))
                FIND(doctor, "changed-since-up", .key = "", .half = half,
                     .seen = drift_of(half, map_planned(half)), .mend = "braid up",
                     .confirm = ON(node, "ip address; ip route"));
    }
    doctor->skipped = any || unread ? unread : "`braid up` has not changed these nodes' network";
}
