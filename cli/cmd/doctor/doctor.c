/* `braid doctor`: its options, and the order of its checks. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { SOAK_SECONDS = 120, SOAK_SECONDS_MAX = 24 * 3600 };

static const struct check {
    const char *name;
    doctor_check *run;
    bool active; /* it sends traffic, or loads the GPU */
    bool deep;
} checks[] = {
    {"logins", doctor_logins, .active = false},
    {"links", doctor_links, .active = false},
    {"PCIe", doctor_pcie, .active = false},
    {"addresses", doctor_addresses, .active = false},
    {"packets", doctor_packets, .active = true},
    /* These two come before the bandwidth, which is measured over what they leave. */
    {"firewall", doctor_firewall, .active = true},
    {"RDMA", doctor_rdma, .active = false},
    {"bandwidth", doctor_bandwidth, .active = true},
    {"versions", doctor_versions, .active = false},
    {"settings", doctor_settings, .active = false},
    {"reboot", doctor_reboot, .active = false},
    {"changes", doctor_drift, .active = false},
    {"GPUs", doctor_gpus, .active = false},
    /* These come before any job of the whole cluster, which could not tell where its fault lies. */
    {"GPU speed", doctor_gpu_speed, .active = true, .deep = true},
    {"writes", doctor_writes, .active = true, .deep = true},
    {"path soak", doctor_soak_paths, .active = true, .deep = true},
    {"collective", doctor_collective, .active = true},
    {"full soak", doctor_soak_cluster, .active = true, .deep = true},
    {"timings", doctor_timings, .active = true, .deep = true},
    {"NCCL", doctor_nccl, .active = true, .deep = true},
};

static void check_options(struct doctor *doctor) {
    if (doctor->deep && doctor->passive)
        cli_refuse("--deep sends traffic, so it cannot go with --passive");
    if (!doctor->deep && (doctor->soak_seconds || doctor->nccl))
        cli_refuse("--soak and --nccl need --deep");
    if (doctor->nccl && *doctor->nccl != '/' && strcmp(doctor->nccl, "none") != 0)
        cli_refuse("--nccl takes the library's full path on the nodes, or none");
    if (!doctor->soak_seconds)
        doctor->soak_seconds = SOAK_SECONDS;
}

/* Returns why only passive checks are made, or NULL. */
static const char *read_cluster(struct doctor *doctor) {
    struct map *map = &doctor->map;
    remote_offer_root(&map->remote,
                      "to follow the cables, and to read the network's files and the kernel's log");
    map_read_nodes(map);
    const char *job = doctor->force ? NULL : map_find_job(map);
    const char *passive =
        job ? cli_format("a job is running, %s; --force tries anyway", job) : NULL;
    passive = doctor->passive ? "--passive was given" : passive;
    EACH_NODE (node, map)
        node->remote->request = REQUEST("health", health_request, node->remote->user);
    doctor->health = map_ask(map, "Looking at the nodes", false, EACH_ITS_OWN, &health_schema);
    if (passive) {
        map_infer(map);
    } else {
        map_find_cables(map, false, 0);
        (void)map_serve(map);
    }
    return passive;
}

static struct result_check run_check(struct doctor *doctor, const struct check *check,
                                     const char *passive) {
    doctor->check = check->name;
    doctor->summary = NULL;
    doctor->skipped = check->active ? passive : NULL;
    if (!map_next_node(&doctor->map, NULL) && check != checks)
        doctor->skipped = "no node was reached";
    if (!doctor->skipped)
        check->run(doctor);
    const char *outcome = doctor->skipped ? "skipped" : "ok";
    outcome = doctor_count(doctor, DOCTOR_ADVICE, check->name) ? "advice" : outcome;
    outcome = doctor_count(doctor, DOCTOR_FAULT, check->name) ? "fault" : outcome;
    return (struct result_check){check->name, outcome,
                                 doctor->skipped ? doctor->skipped : doctor->summary};
}

/* Returns the number of faults. */
static uint32_t run_checks(struct doctor *doctor) {
    struct remote *remote = &doctor->map.remote;
    const char *passive = read_cluster(doctor);
    for (const struct check *check = checks; check < checks + COUNT_OF(checks); check++) {
        if (check->deep && !doctor->deep)
            continue;
        /* So that an interrupt waits for the ranks to end, and leaves the GPUs free. */
        if (check->deep)
            remote_defer_signals(remote, SA_RESTART);
        struct result_check entry = run_check(doctor, check, passive);
        if (remote->interruption)
            break;
        *ARRAY_ADD(doctor->results.checks) = entry;
        const char *remark = entry.note ? entry.note : "";
        if (!doctor->json)
            printf("%-8s %-*s%s\n", entry.outcome, *remark ? 12 : 0, entry.check,
                   cli_printable(remark));
        (void)fflush(stdout);
    }
    doctor->check = checks->name;
    doctor_logins(doctor); /* for a node that was lost on the way */
    /* Otherwise a soak that never ran would count as passed. */
    if (doctor->deep && passive)
        FIND(doctor, "job-running", .seen = cli_format("nothing was soaked, since %s", passive),
             .mend = "wait for the job to end, or give --force", .confirm = "braid top");
    return doctor_count(doctor, DOCTOR_FAULT, NULL);
}

static int examine(struct doctor *doctor) {
    uint32_t faults = run_checks(doctor);
    if (doctor->map.remote.interruption)
        return CLI_FAULT;
    doctor->results.healthy = !faults;
    bool reports = doctor->report || doctor->deep;
    const char *report = reports ? doctor_report_write(doctor, doctor->report) : NULL;
    int status = faults || (reports && !report) ? CLI_FAULT : CLI_OK;
    if (doctor->json) {
        json_t *verdict = doctor_describe(doctor);
        if (report)
            cli_set_text(verdict, "report", report);
        return status | cli_json_print(stdout, verdict);
    }
    if (doctor->deep)
        doctor_print_tables(doctor, stdout);
    doctor_print_findings(doctor, stdout);
    puts(faults ? cli_format("\n%u fault%s.", faults, faults == 1 ? "" : "s")
                : "\nNo fault was found.");
    if (report)
        printf("The report, for attaching to a bug, is %s\n", cli_printable(report));
    return status;
}

int cli_doctor(int argc, char **argv) {
    static struct doctor doctor;
    static const struct cli_option options[] = {
        {"--json", "Print JSON in place of the text", .flag = &doctor.json},
        {"--report=FILE", "Write all that was seen, with no secrets, for a bug report",
         .text = &doctor.report},
        {"--force", "Send traffic even while a job runs", .flag = &doctor.force},
        {"--passive", "Send no traffic, as while a job runs", .flag = &doctor.passive},
        {"--deep",
         "Also soak every path with checked data, time the GPUs and collectives, and write a "
         "report. It takes a few minutes",
         .flag = &doctor.deep},
        {"--soak=SECONDS", "With --deep, the length of all soaks together (120)",
         .number = {&doctor.soak_seconds, 1, SOAK_SECONDS_MAX}},
        {"--nccl=LIB", "With --deep, the NCCL to time, or none (the one installed)",
         .text = &doctor.nccl},
        REMOTE_OPTIONS(&doctor.map.remote),
        {0}};
    static const struct cli_syntax syntax = {
        .options = options,
        .help = "Find a cluster's faults, from the cables up to a real collective. It changes "
                "nothing.\v"
                "The exit status is 1 for a fault, and 0 for advice or none.\n\n"
                "Examples:\n  braid doctor --hosts spark1,spark2 --report doctor.json\n"
                "  braid doctor --deep"};
    struct remote *remote = &doctor.map.remote;
    cli_parse(&syntax, argc, argv);
    check_options(&doctor);

    doctor.logs = cli_json_keep(json_array());
    if (doctor.deep)
        doctor.results.deep = cli_new(1, sizeof(struct result_deep));
    /* Now, and not after the minutes of a soak. */
    int status = doctor.report || doctor.deep ? doctor_report_check(doctor.report) : CLI_OK;
    if (status != CLI_OK)
        return status;
    remote->hushed = true;
    status = remote_gather(remote, false);
    status = status == CLI_OK ? examine(&doctor) : status;
    remote_close(remote);
    if (remote->interruption)
        cli_end_by_signal(remote->interruption);
    return status;
}
