/* The file to attach to a bug. It is made of the members that are listed here, so what a node
 * learns to say later stays out until it is listed. It takes no environment, no command line, no
 * text of a network's or a key's file, and nothing that ssh or --rsh printed. */
#include "cmd/doctor/doctor.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { REPORT_MAX = 64 << 20, NAMES_MAX = 100 };

static const char *const from_inventory[] = {
    "hostname",   "product",      "os",      "kernel", "gpu_driver", "container",
    "management", "rdma_devices", "devices", "routes", NULL};
static const char *const from_setup[] = {"manager", "root", "xids", "pending",
                                         "edited",  "plan", NULL};
static const char *const from_health[] = {
    "MemTotal",    "MemAvailable",  "CmaTotal",    "CmaFree", "memlock",
    "verbs_files", "verbs_library", "removes_ipc", "pins",    "installed",
    "gpus",        "nvml_error",    "failures",    NULL};

static json_t *pick(const struct schema *schema, const void *value, const char *const *keys) {
    const json_t *all = cli_json_keep(schema_pack(schema, value));
    json_t *picked = json_object();
    for (; *keys; keys++)
        json_object_set(picked, *keys, json_object_get(all, *keys));
    return picked;
}

static json_t *describe_node(struct doctor *doctor, struct map_node *node) {
    json_t *inventory = pick(&inventory_schema, &node->inventory, from_inventory);
    json_t *setup = pick(&setup_schema, &node->setup, from_setup);
    json_t *profiles = json_array();
    /* In the report, `port` alone marks a half. */
    JSON_EACH (device, json_object_get(inventory, "devices"))
        json_object_del(device, "is_half");
    /* Other networks' profiles may be named for a Wi-Fi. */
    HALVES_OF (half, node)
        if (map_profile(node, half->name))
            json_array_append_new(profiles,
                                  schema_pack(&net_profile_schema, map_profile(node, half->name)));
    cli_set_text(setup, "firewall", map_firewall_of(&doctor->map, node)->kind);
    json_object_set_new(setup, "profiles", profiles);
    return json_pack("{so so so so}", "name", cli_json_text(node->name), "survey", inventory,
                     "setup", setup, "health",
                     pick(&health_schema, &doctor->health[node->index], from_health));
}

/* A login that fails may print its command line, or a URL with a password. So only a phrase from
 * this list stands for what it said. */
static const char *safe_fault(const char *fault) {
    static const char *const phrases[] = {"Permission denied",      "Host key verification failed",
                                          "Could not resolve",      "Connection refused",
                                          "Connection timed out",   "No route to host",
                                          "did not answer in time", "it lacks braid",
                                          "cannot put braid"};
    for (size_t i = 0; i < COUNT_OF(phrases); i++)
        if (strstr(fault, phrases[i]))
            return phrases[i];
    return "the login failed or was lost; its words are left out, since they may hold a password";
}

json_t *doctor_describe(struct doctor *doctor) {
    json_t *verdict = schema_pack(&results_schema, &doctor->results);
    json_object_set_new(verdict, "map", map_describe(&doctor->map));
    return verdict;
}

static json_t *describe_report(struct doctor *doctor) {
    const struct remote_node *remotes = doctor->map.remote.nodes;
    const struct result_finding *findings = doctor->results.findings.items;
    json_t *report = json_pack("{ss}", "braid", remote_own_build());
    json_t *nodes = json_array();
    json_object_update_new(report, doctor_describe(doctor));
    JSON_EACH (finding, json_object_get(report, "findings"))
        if (strcmp(findings[finding_at].code, "unreachable") == 0)
            cli_set_text(finding, "seen", safe_fault(findings[finding_at].seen));
    JSON_EACH (node, json_object_get(json_object_get(report, "map"), "nodes"))
        if (remotes[node_at].fault)
            cli_set_text(node, "fault", safe_fault(remotes[node_at].fault));
    EACH_NODE (node, &doctor->map)
        json_array_append_new(nodes, describe_node(doctor, node));
    json_object_set_new(report, "nodes", nodes);
    json_object_set(report, "logs", doctor->logs);
    return report;
}

/* Whether nothing of the user's is lost by writing there: it is a pipe, say, or an earlier report.
 */
static bool may_replace(const char *path, const struct stat *status) {
    if (!S_ISREG(status->st_mode) || !status->st_size)
        return !S_ISDIR(status->st_mode) && !S_ISBLK(status->st_mode);
    const char *text = cli_file_read(path, REPORT_MAX, NULL);
    const json_t *earlier = text ? cli_json_keep(json_loads(text, 0, NULL)) : NULL;
    return json_object_get(earlier, "braid") && json_object_get(earlier, "findings");
}

int doctor_report_check(const char *path) {
    struct stat status;
    if (path && !*path)
        return CLI_FAIL(CLI_USAGE, "the report's name is empty");
    bool exists = path && stat(path, &status) == 0;
    if (exists && !may_replace(path, &status))
        return CLI_FAIL(
            CLI_USAGE, "%s exists, and is not an earlier report; give --report another name", path);
    const char *folder = path ? dirname(cli_format("%s", path)) : ".";
    if (access(exists ? path : folder, W_OK) != 0)
        return CLI_FAIL(CLI_FAULT, "cannot write %s: %m%s", path ? path : "a report in this folder",
                        path ? "" : "; give --report FILE");
    return CLI_OK;
}

/* Makes a file that was not there, and gives its name. */
static FILE *open_new(const char **path) {
    char when[32];
    struct tm parts;
    (void)strftime(when, sizeof when, "%Y%m%d-%H%M%S", localtime_r(&(time_t){time(NULL)}, &parts));
    for (int number = 1;; number++) {
        *path =
            cli_format("braid-report-%s%s.json", when, number > 1 ? cli_format("-%d", number) : "");
        FILE *file = fopen(*path, "wxe");
        if (file || errno != EEXIST || number == NAMES_MAX)
            return file;
    }
}

const char *doctor_report_write(struct doctor *doctor, const char *path) {
    /* A file may have come there during the soak. The report then gets a name of its own. */
    bool is_free = path && doctor_report_check(path) == CLI_OK;
    FILE *file = is_free ? fopen(path, "we") : open_new(&path);
    if (!file)
        return CLI_FAIL(NULL, "cannot write %s: %m", path);
    int status = cli_json_print(file, describe_report(doctor));
    if (fclose(file) != 0 && status == CLI_OK)
        return CLI_FAIL(NULL, "cannot write %s: %m", path);
    return status == CLI_OK ? path : NULL;
}
