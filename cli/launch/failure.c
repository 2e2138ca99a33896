/* How a job fails. */
#include "launch/private.h"

#include <time.h>

#include "telemetry/telemetry.h"

/* After a failure, for the other ranks to say what they saw of it. */
#define REPORTING_TIME (SECOND / 2)
/* A request may take this long, however short BRAID_TIMEOUT is. */
#define LEAST_PATIENCE (10 * SECOND)

void launch_end_job(struct launcher *launcher, int status, int64_t delay) {
    if (launcher->status != LAUNCH_GO_ON)
        return;
    launcher->status = status;
    launcher->terminate_at = base_now() + delay;
    launcher->give_up_at = launcher->terminate_at + 4 * JOB_GRACE;
}

void launch_fail_job(struct launcher *launcher, int status, const char *why) {
    char when[32];
    if (launcher->status != LAUNCH_GO_ON)
        return;
    cli_say("%s", why);
    launch_end_job(launcher, status, REPORTING_TIME);
    strftime(when, sizeof when, "%FT%TZ", gmtime(&(time_t){time(NULL)}));
    const char *folder = cli_state_folder(TELEMETRY_FAILURES);
    const char *text = cli_format("%s: job %s, of %u ranks on %u nodes: %s\n", when,
                                  launcher->job->name, launcher->ranks, launcher->count, why);
    if (folder)
        cli_file_write(cli_format("%s/launcher.txt", folder), text, strlen(text), 0644);
}

bool launch_ask(struct launcher *launcher) {
    struct remote *remote = launcher->job->remote;
    int64_t patience = MAX(setting_number(SETTING_TIMEOUT) * SECOND, LEAST_PATIENCE);
    remote->hushed = true;
    (void)remote_ask(remote, NULL, false, EACH_ITS_OWN, patience);
    if (remote->interruption)
        launch_end_job(launcher, 128 + remote->interruption, 0);
    LAUNCH_EACH (node, launcher)
        if (node->remote->fault)
            launch_fail_job(launcher, CLI_FAULT,
                            cli_format("lost %s: %s", node->remote->name,
                                       node->remote->fault + strlen(REMOTE_LOST)));
    return launcher->status == LAUNCH_GO_ON;
}
