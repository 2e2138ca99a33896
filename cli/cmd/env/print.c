/* The forms of `braid env`'s output. */
#include "cmd/env/env.h"
#include "launch/launch.h"

#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

/* Where a container has the library. The loader finds "libnccl.so", which TensorRT-LLM opens, in
 * the system's folder: flags cannot add to an image's LD_LIBRARY_PATH. Docker follows a link there,
 * so the image's own NCCL is covered too. The loader sees one file, and loads it once. */
static struct texts targets_of(struct env_library library) {
    struct texts targets = {0};
    TEXTS_ADD(&targets, LAUNCH_MOUNTED_LIBRARY);
    ARRAY_EACH (machine, library.machines)
        TEXTS_ADD(&targets, cli_format("/usr/lib/%s-linux-gnu/libnccl.so", *machine));
    return targets;
}

static struct texts preloading(const char *library, struct texts settings) {
    struct texts all = {0};
    TEXTS_ADD(&all, cli_format("LD_PRELOAD=%s", library));
    texts_add_all(&all, settings);
    return all;
}

static const char *quote_value(const char *setting) {
    const char *value = strchr(setting, '=') + 1;
    return cli_format("%.*s%s", (int)(value - setting), setting, cli_quote(value));
}

/* It keeps what the two lists hold, and changes nothing when it is evaluated again. */
void env_print_shell(struct texts settings, struct env_library library) {
    const char *path = library.path;
    const char *folder = cli_format("%.*s", (int)(strrchr(path, '/') - path), path);
    const char *const lists[][2] = {{"LD_PRELOAD", path}, {"LD_LIBRARY_PATH", folder}};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const char *name = lists[i][0];
        const char *first = cli_quote(lists[i][1]);
        printf("case \":${%s-}:\" in :%s:*) ;; *) %s=%s${%s:+:$%s} ;; esac; export %s;\n", name,
               first, name, first, name, name, name);
    }
    ARRAY_EACH (setting, settings)
        printf("export %s;\n", quote_value(*setting));
}

void env_print_file(struct texts settings, struct env_library library) {
    puts(texts_join(preloading(library.path, settings), "\n"));
}

int env_print_json(struct texts settings, struct env_library library) {
    json_t *object = json_object();
    ARRAY_EACH (setting, preloading(library.path, settings)) {
        char *value = cli_format("%s", *setting);
        const char *name = strsep(&value, "=");
        cli_set_text(object, name, value);
    }
    return cli_json_print(stdout, object);
}

/* No value here needs quotes, so that $(braid env --docker) works without eval. */
static void print_docker_settings(struct texts settings, const char *target) {
    printf("-e LD_PRELOAD=%s", target);
    ARRAY_EACH (setting, settings)
        printf(" -e %s", quote_value(*setting));
    putchar('\n');
}

/* Where not even root may raise the limit, Docker refuses a container that asks it to. */
static bool may_lock_all(void) {
    struct rlimit limit;
    return prctl(PR_CAPBSET_READ, CAP_SYS_RESOURCE) == 1 ||
           (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_max == RLIM_INFINITY);
}

void env_print_docker(struct texts settings, struct env_library library) {
    printf("--network host --ipc host%s --cap-add IPC_LOCK%s%s ",
           may_lock_all() ? " --ulimit memlock=-1:-1" : "",
           access("/dev/nvidiactl", F_OK) == 0 ? " --gpus all" : "",
           access("/dev/infiniband", F_OK) == 0 ? " --device /dev/infiniband" : "");
    ARRAY_EACH (target, targets_of(library))
        printf("-v %s ", cli_quote(cli_format("%s:%s:ro", library.path, *target)));
    print_docker_settings(settings, LAUNCH_MOUNTED_LIBRARY);
}

/* On a node that lacks the file, --mount fails. -v would make a folder, and the job run on NCCL. */
void env_print_docker_extras(struct texts settings, struct env_library library) {
    ARRAY_EACH (target, targets_of(library))
        printf("--mount type=bind,source=%s,target=%s,readonly ", library.path, *target);
    print_docker_settings(settings, LAUNCH_MOUNTED_LIBRARY);
}

void env_print_sparkrun(void) {
    static const char target[] = "/cache/huggingface/braid/libnccl.so.2";
    struct texts settings = {0};
    launch_settings_for_library(&settings, target);
    print_docker_settings(settings, target);
}

/* YAML's single quotes, in which Compose would still expand a lone dollar. */
static const char *for_compose(const char *text) {
    const char *doubled = "";
    for (; *text; text++)
        doubled = cli_format("%s%c%.*s", doubled, *text, strchr("'$", *text) != NULL, text);
    return cli_format("'%s'", doubled);
}

void env_print_compose(struct texts settings, struct env_library library, const char *service) {
    printf("services:\n  %s:\n    volumes:\n", for_compose(service));
    ARRAY_EACH (target, targets_of(library))
        printf(
            "      - type: bind\n        source: %s\n        target: %s\n        read_only: true\n"
            "        bind: {create_host_path: false}\n",
            for_compose(library.path), *target);
    puts("    environment:");
    ARRAY_EACH (setting, preloading(LAUNCH_MOUNTED_LIBRARY, settings))
        printf("      - %s\n", for_compose(*setting));
}
