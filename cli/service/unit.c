/* Units: the user's own, in which a head runs a keeper, and the system's, which --print-unit gives.
 */
#include "service/private.h"

#include <limits.h>
#include <pwd.h>
#include <unistd.h>

#include "agent/node.h"

#define USER_SYSTEMCTL "XDG_RUNTIME_DIR=/run/user/$(id -u) systemctl --user"

/* One word, by systemd.syntax(7). Only a command line expands '$'. */
static void print_word(FILE *file, const char *word, bool in_command) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)word; *at; at++) {
        if (*at < ' ' || *at >= 0x7f)
            fprintf(file, "\\x%02x", *at);
        else if (*at == '"' || *at == '\\')
            fprintf(file, "\\%c", *at);
        else if (*at == '%' || (*at == '$' && in_command))
            fprintf(file, "%c%c", *at, *at);
        else
            fputc(*at, file);
    }
    fputc('"', file);
}

static void print_settings(FILE *file, struct texts names, struct texts settings) {
    struct texts all = {0};
    ARRAY_EACH (name, names)
        if (getenv(*name))
            TEXTS_ADD(&all, cli_format("%s=%s", *name, getenv(*name)));
    texts_add_all(&all, settings);
    ARRAY_EACH (setting, all) {
        fputs("Environment=", file);
        print_word(file, *setting, false);
        fputc('\n', file);
    }
}

static void print_command(FILE *file, struct texts words) {
    fputs("ExecStart=", file);
    print_word(file, remote_own_command(), true);
    ARRAY_EACH (word, words) {
        fputc(' ', file);
        print_word(file, *word, true);
    }
    fputc('\n', file);
}

const char *unit_name(const char *job) {
    return cli_format("braid-%s.service", job);
}

static const char *user_unit_path(const char *folder, const char *job) {
    return cli_format("%s/.config/systemd/user/%s%s", cli_getenv("HOME"), folder, unit_name(job));
}

const char *unit_prepare(struct texts *remarks) {
    const struct passwd *user = getpwuid(getuid());
    if (!user || !node_has("/run/systemd/system"))
        return "it has no systemd";
    const char *name = cli_format("%s", user->pw_name);
    if (!node_has(cli_format("/var/lib/systemd/linger/%s", name))) {
        if (node_must_run(
                cli_format("loginctl --no-ask-password enable-linger %s", cli_quote(name))))
            return cli_format("%s's systemd ends there at logout; `sudo loginctl enable-linger %s` "
                              "keeps it",
                              name, name);
        TEXTS_ADD(
            remarks,
            cli_format("turned lingering on for %s, so that the job outlives its logins", name));
    }
    /* Lingering starts the manager, but does not wait for it. */
    return node_must_run("for i in $(seq 50); do " USER_SYSTEMCTL " show-environment && exit; "
                         "sleep 0.2; done; exit 1")
               ? cli_format("%s's systemd does not answer there", name)
               : NULL;
}

/* Every kept job's unit starts at boot. The keeper then decides whether the job goes on. */
const char *unit_start(const char *job) {
    const char *path = user_unit_path("", job);
    char *text = NULL;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    if (!file)
        return cli_format("%m");
    fprintf(file,
            "# braid wrote this, and removes it when the job ends or at `braid stop %s`.\n"
            "[Unit]\n"
            "Description=Braid job %s\n"
            "# Nodes may share a home folder.\n"
            "ConditionHost=%s\n"
            "StartLimitIntervalSec=0\n\n"
            "[Service]\n",
            job, job, cli_hostname());
    print_settings(file, TEXTS_OF(setting_name(SETTING_STATE_DIR), "XDG_STATE_HOME"),
                   (struct texts){0});
    print_command(file, TEXTS_OF("run-keeper", job));
    fputs("Restart=on-failure\n"
          "RestartSec=2\n"
          "# The keeper outlives a rank that the kernel kills for memory, and says so.\n"
          "OOMPolicy=continue\n"
          "LimitMEMLOCK=infinity\n\n"
          "[Install]\n"
          "WantedBy=default.target\n",
          file);
    fclose(file);
    if (!cli_file_write(path, cli_keep(text), size, 0644))
        return cli_format("cannot write %s: %m", path);
    return node_must_run(cli_format(USER_SYSTEMCTL " -q enable %s && " USER_SYSTEMCTL " restart %s",
                                    cli_quote(path), unit_name(job)));
}

void unit_remove(const char *job) {
    unlink(user_unit_path("default.target.wants/", job));
    if (unlink(user_unit_path("", job)) == 0)
        (void)node_run(USER_SYSTEMCTL " daemon-reload", 10 * SECOND);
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

static void print_environment(const struct launch_job *job) {
    struct texts settings = {0};
    launch_settings_inherit(&settings);
    launch_settings_inherit_places(&settings);
    print_settings(
        stdout,
        TEXTS_OF("PATH", setting_name(SETTING_STATE_DIR), "XDG_CONFIG_HOME", "XDG_STATE_HOME"),
        settings);
    if (!job->unlisted.count)
        return;
    /* Every user can read a unit, and such values are often secrets. */
    printf("EnvironmentFile=/etc/braid/%s.env\n", job->name);
    cli_say("put NAME=VALUE for %s in /etc/braid/%s.env, with mode 600", texts_quote(job->unlisted),
            job->name);
}

int service_print_unit(const struct launch_job *job, struct texts arguments) {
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
    print_command(stdout, arguments);
    fputs("Restart=on-failure\n"
          "RestartSec=10\n"
          "# The keeper ends its ranks by itself.\n"
          "KillMode=mixed\n"
          "OOMPolicy=continue\n"
          "LimitMEMLOCK=infinity\n\n"
          "[Install]\n"
          "WantedBy=multi-user.target\n",
          stdout);
    return cli_flush(stdout, "unit");
}
