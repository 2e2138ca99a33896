/* Many logins run at once, and there is one terminal. So each ssh has this command for its
 * SSH_ASKPASS, which hands the question to the command that started it, over a socket in a private
 * folder. Questions are asked in turn, and a password stays in memory. */
#include "ssh/private.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define CONTACT "BRAID_PROMPT" /* "NODE FOLDER" */

struct question {
    uint32_t node;
    char text[4096];
};

static struct sockaddr_un address_in(const char *folder) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    base_format(address.sun_path, sizeof address.sun_path, "%s/prompts", folder);
    return address;
}

void remote_prompt_listen(struct remote *remote) {
    struct sockaddr_un address = address_in(remote->folder);
    /* With no terminal, ssh is left to the user's own SSH_ASKPASS, or to fail. */
    remote->prompts = cli_has_terminal() ? socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0) : -1;
    if (remote->prompts >= 0 &&
        (bind(remote->prompts, (struct sockaddr *)&address, sizeof address) != 0 ||
         listen(remote->prompts, REMOTE_NODES_MAX) != 0))
        exit(CLI_FAIL(CLI_FAULT, "cannot listen on %s: %m", address.sun_path));
}

void remote_prompt_direct(const struct remote *remote, const struct remote_node *node) {
    if (remote->prompts < 0 || node->local)
        return;
    setenv(CONTACT, cli_format("%td %s", node - remote->nodes, remote->folder), 1);
    setenv("SSH_ASKPASS", cli_format("%s/askpass", remote->folder), 1);
    setenv("SSH_ASKPASS_REQUIRE", "force", 1);
}

void remote_prompt_forward(int argc, char **argv) {
    struct question question = {0};
    char answer[sizeof question.text];
    char *folder = getenv(CONTACT);
    if (argc != 2 || !folder || !cli_ends_with(argv[0], "/askpass"))
        return;
    /* A notice, such as to touch a security key, which ssh takes down by itself. */
    const char *kind = getenv("SSH_ASKPASS_PROMPT");
    if (kind && strcmp(kind, "none") == 0)
        _Exit(CLI_OK);
    question.node = (uint32_t)strtoul(folder, &folder, 10);
    base_format(question.text, sizeof question.text, "%s", argv[1]);
    struct sockaddr_un address = address_in(folder + (*folder == ' '));
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    ssize_t size = -1;
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0 &&
        send(fd, &question, sizeof question, 0) > 0)
        size = recv(fd, answer, sizeof answer, 0);
    _Exit(size > 0 && write(STDOUT_FILENO, answer, (size_t)size) == size ? CLI_OK : CLI_FAULT);
}

/* A node gets the latest password once. If it asks again, so does this. */
static const char *answer_for(struct remote *remote, struct remote_node *node, const char *text) {
    if (remote->unattended)
        return cli_ends_with(text, "assword: ") && !node->passwords_tried++ ? remote->password
                                                                            : NULL;
    if (strstr(text, "(yes/no") || strstr(text, "'yes'"))
        return cli_ask(text, false);
    if (!cli_ends_with(text, "assword: "))
        return cli_ask(text, true);
    if (node->passwords_tried++ || !remote->password)
        remote->password = cli_ask(
            remote->count > 1 ? cli_format("(It is tried on the other nodes too.) %s", text) : text,
            true);
    return remote->password;
}

void remote_prompt_answer(struct remote *remote) {
    struct question question;
    int fd = accept4(remote->prompts, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0)
        return;
    if (recv(fd, &question, sizeof question, 0) == sizeof question &&
        question.node < remote->count) {
        question.text[sizeof question.text - 1] = '\0';
        const char *answer = answer_for(remote, &remote->nodes[question.node], question.text);
        if (answer)
            dprintf(fd, "%s\n", answer);
    }
    close(fd);
}
