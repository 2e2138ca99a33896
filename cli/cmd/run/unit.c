/* --print-unit. The launcher ends the whole job at any failure, so restarting it restarts all. */
#include "cmd/run/run.h"

#include <limits.h>
#include <pwd.h>
#include <unistd.h>

/* One word, by systemd.syntax(7). Only a command line expands '$'. */
static void print_word(const char *word, bool in_command) {
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)word; *at; at++) {
        if (*at < ' ' || *at >= 0x7f)
            printf("\\x%02x", *at);
        else if (*at == '"' || *at == '\\')
            printf("\\%c", *at);
        else if (*at == '%' || (*at == '$' && in_command))
            printf("%c%c", *at, *at);
        else
            putchar(*at);
    }
    putchar('"');
}

static void print_environment(const struct launch_job *job) {
    struct texts settings = {0};
    const char *const own[] = {"PATH", setting_name(SETTING_STATE_DIR), "XDG_CONFIG_HOME"};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        if (getenv(own[i]))
            TEXTS_ADD(&settings, cli_format("%s=%s", own[i], getenv(own[i])));
    launch_settings_inherit(&settings);
    ARRAY_EACH (setting, settings) {
        fputs("Environment=", stdout);
        print_word(*setting, false);
        putchar('\n');
    }
    if (!job->unlisted.count)
        return;
    /* Every user can read a unit, and such values are often secrets. */
    printf("EnvironmentFile=/etc/braid/%s.env\n", job->name);
    cli_say("put NAME=VALUE for %s in /etc/braid/%s.env, with mode 600", texts_quote(job->unlisted),
            job->name);
}

/* This setting takes no quotes or escapes. */
static void print_folder(void) {
    char folder[PATH_MAX];
    if (!getcwd(folder, sizeof folder) || strcmp(folder, cli_printable(folder)) != 0 ||
        strchr("\\ ", folder[strlen(folder) - 1]))
        return;
    fputs("WorkingDirectory=", stdout);
    for (const char *at = folder; *at; at++)
        printf(*at == '%' ? "%c%%" : "%c", *at);
    putchar('\n');
}

int run_unit_print(const struct launch_job *job, struct texts arguments) {
    const struct passwd *user = getpwuid(getuid());
    printf("# Save as /etc/systemd/system/braid-%s.service on this machine, and then:\n"
           "#   sudo systemctl enable --now braid-%s\n"
           "# It needs ssh keys with no passphrase for the other nodes.\n"
           "[Unit]\n"
           "Description=Braid job %s\n"
           "Wants=network-online.target\n"
           "After=network-online.target%s\n"
           "# After a power cut, the other nodes may take any time to return.\n"
           "StartLimitIntervalSec=0\n\n"
           "[Service]\n"
           "User=%s\n",
           job->name, job->name, job->name, job->image ? " docker.service" : "",
           user ? user->pw_name : cli_format("%u", getuid()));
    print_folder();
    print_environment(job);
    fputs("ExecStart=", stdout);
    print_word(remote_own_command(), true);
    fputs(" run", stdout);
    ARRAY_EACH (argument, arguments) {
        putchar(' ');
        print_word(*argument, true);
    }
    printf("\nRestart=on-failure\n"
           "RestartSec=10\n"
           "# The launcher ends its ranks by itself.\n"
           "KillMode=mixed\n"
           "LimitMEMLOCK=infinity\n\n"
           "[Install]\n"
           "WantedBy=multi-user.target\n");
    return cli_flush(stdout, "unit");
}
