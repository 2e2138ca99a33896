/* The requests by which other commands start, read and stop the jobs of this node. */
#include "agent/node.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "service/private.h"

/* How long "job-log" waits for news. */
#define LOG_PATIENCE SECOND

static const char *check_name(const char *name) {
    return service_name_is_valid(name) ? NULL : "the job's name is not valid";
}

static bool save_environment(const char *name) {
    struct queue text = {0};
    for (char **setting = environ; *setting; setting++)
        channel_append(&text, *setting, strlen(*setting) + 1);
    bool saved = cli_file_write(store_path(name, "environment"), queue_front(&text),
                                queue_length(&text), 0600);
    queue_free(&text);
    return saved;
}

static const char *write_job(const struct job_record *record, const char *spec) {
    const char *name = record->name;
    struct job_ledger earlier;
    int lock;
    if (!store_lock(name, &lock))
        return errno == EAGAIN
                   ? cli_format("a job called %s is running; `braid stop %s` ends it", name, name)
                   : cli_format("cannot lock %s: %m", store_path(name, "lock"));
    if (store_load(name, &earlier))
        keeper_retire(&earlier.record);
    bool written = keeper_prepare(*record) && save_environment(name) &&
                   cli_file_write(store_path(name, "spec.json"), spec, strlen(spec), 0600);
    const char *why = written ? NULL : cli_format("cannot write in %s: %m", store_path(name, ""));
    close(lock);
    return why;
}

static const char *start_keeper(const struct job_record *record) {
    if (record->unit) {
        NODE_TRY(unit_start(record->name));
    } else if (keeper_detach()) {
        cli_signals_restore();
        execl(remote_own_command(), "braid", "run-keeper", record->name, NULL);
        _Exit(127);
    }
    if (keeper_await(record->name))
        return NULL;
    return record->unit
               ? cli_format("the job's keeper has not started; see `journalctl --user -u %s`",
                            record->unit)
               : "the job's keeper has not started";
}

static const char *keep(const struct keep_request *request, struct keep_reply *reply) {
    struct job_record record = request->record;
    const char *lack = unit_prepare(&reply->remarks);
    if (lack && record.at_boot)
        return cli_format("nothing there can start the job at boot, since %s", lack);
    if (lack && record.service)
        TEXTS_ADD(
            &reply->remarks,
            cli_format("warning: the service will not outlive a reboot of this node, since %s",
                       lack));
    record.unit = lack ? NULL : unit_name(record.name);
    record.started_ms = record.since_ms = cli_time_ms();
    NODE_TRY(write_job(&record, request->spec));
    const char *why = start_keeper(&record);
    if (why)
        keeper_retire(&record);
    return why;
}

/* The job's own lock passes from this process to the keeper, so another guards the whole. */
const char *job_keep(const struct keep_request *request, struct keep_reply *reply) {
    NODE_TRY(check_name(request->record.name));
    const char *folder = cli_state_folder("jobs");
    int turn = folder ? open(folder, O_RDONLY | O_CLOEXEC) : -1;
    if (turn < 0)
        return cli_format("cannot make a folder for the log: %m; see BRAID_STATE_DIR");
    (void)flock(turn, LOCK_EX);
    const char *why = keep(request, reply);
    close(turn);
    return why;
}

const char *job_list(const struct nothing *request, struct list_reply *reply) {
    (void)request;
    *reply = store_list();
    return NULL;
}

const char *job_log(const struct log_cursor *request, struct log_reply *reply) {
    const char *first_state = NULL;
    NODE_TRY(check_name(request->name));
    for (int64_t deadline = base_now() + LOG_PATIENCE;; base_sleep(JOB_TICK)) {
        const struct job_record *record = &reply->ledger.record;
        if (!store_look(request->name, &reply->ledger))
            return cli_format("no job is called %s", request->name);
        log_read(request, reply);
        const char *state = cli_format("%s %jd", record->state, reply->ledger.starts);
        first_state = first_state ? first_state : state;
        if (*reply->bytes || !request->waits || !record->running ||
            strcmp(state, first_state) != 0 || base_now() > deadline)
            return NULL;
    }
}

const char *job_stop(const struct stop_request *request, struct stop_reply *reply) {
    struct job_ledger ledger;
    NODE_TRY(check_name(request->name));
    if (request->leaves_word)
        store_leave_word_to_stop(request->name);
    if (request->ranks)
        return store_end_ranks(request->name, request->started_ms, &reply->was_running);
    if (!store_load(request->name, &ledger))
        return NULL;
    keeper_retire(&ledger.record);
    NODE_TRY(store_end_keeper(request->name, &reply->was_running));
    /* A keeper that was killed has not written this. */
    if (store_load(request->name, &ledger) && ledger.record.running) {
        store_set_state(&ledger.record, "stopped");
        (void)store_save(&ledger);
    }
    return NULL;
}
