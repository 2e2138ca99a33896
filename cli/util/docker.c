#include "util/docker.h"

#include <unistd.h>

/* Docker prints "[]" before or after its complaint. */
static const char *last_line(char *text) {
    while (cli_ends_with(text, "\n") || cli_ends_with(text, "\n[]"))
        *strrchr(text, '\n') = '\0';
    return cli_printable(strrchr(text, '\n') ? strrchr(text, '\n') + 1 : text);
}

static const char *inspect(const char *name, struct docker_image *image) {
    /* The name is quoted, and the options were checked not to let it pass for a flag. */
    FILE *docker = popen( // NOLINT(cert-env33-c)
        cli_format("docker image inspect %s 2>&1 </dev/null", cli_quote(name)), "re");
    if (!docker)
        return cli_format("%m");
    char *text = cli_read_all(dup(fileno(docker)), 64 << 20, NULL);
    const char *list = text ? strchr(text, '[') : NULL;
    if (pclose(docker) != 0 || !list)
        return text ? last_line(text) : "its output cannot be read";
    json_t *images = cli_json_keep(json_loads(list, JSON_DISABLE_EOF_CHECK, NULL));
    return schema_unpack(&docker_image_schema, json_array_get(images, 0), image);
}

const char *docker_tag_for(const char *name) {
    const char *digest = strstr(name, "@sha256:");
    if (!digest)
        return NULL;
    char *repository = cli_format("%.*s", (int)(digest - name), name);
    char *tag = strrchr(repository, ':');
    /* A colon before a slash begins the registry's port. */
    if (tag && !strchr(tag, '/'))
        *tag = '\0';
    return cli_format("%s:braid-sha256-%s", repository, strchr(digest, ':') + 1);
}

/* Docker's own words for these name a socket, and no cure. */
static const char *with_cure(const char *why) {
    if (strcasestr(why, "permission denied") && strstr(why, "docker.sock"))
        return "this user may not use Docker; add it to the group with `sudo usermod -aG docker "
               "$USER` and log in again, or run `braid up`";
    if (strstr(why, "Cannot connect to the Docker daemon"))
        return "the Docker daemon is not running; start it with `sudo systemctl start docker`";
    return cli_ends_with(why, "not found") && strstr(why, " docker: ") ? "Docker is not installed"
                                                                       : why;
}

const char *docker_inspect(const char *name, struct docker_image *image) {
    const char *why = inspect(name, image);
    const char *tag = docker_tag_for(name);
    bool by_tag = why && tag && !inspect(tag, image);
    image->name = by_tag ? tag : name;
    return by_tag || !why ? NULL : with_cure(why);
}
