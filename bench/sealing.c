/* How fast a sealed path is beside one in the clear: two processes, one TCP stream on the loopback,
 * and slots of 128 KiB. Every slot's bytes differ, and all are checked.
 *
 *   sealing [SECONDS]     for each case; BRAID_TCP_THREADS sets the cipher's threads */
#include <netinet/in.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "transport/transport.h"

enum { SLOTS = 32, SLOT_BYTES = 128 << 10, WORDS = SLOT_BYTES / 8, STRIDE = 512 };

#define HEARTBEAT (5 * MILLISECOND)

/* In memory that both processes share. */
struct tally {
    _Atomic uint64_t landed;
    double gigabits;
    int64_t longest_silence; /* between control messages */
};

struct end {
    struct tally *tally;
    int64_t heard_at;
    uint64_t out[SLOTS][WORDS], in[SLOTS][WORDS];
};

static void must(bool held, const char *what) {
    if (held)
        return;
    (void)fprintf(stderr, "sealing: %s\n", what);
    _exit(1);
}

static void stamp(uint64_t *slot, uint64_t number) {
    for (size_t i = 0; i < WORDS; i += STRIDE)
        slot[i] = number + i;
}

static uint8_t *locate(void *owner, uint32_t tag, uint32_t length) {
    struct end *end = owner;
    return tag < SLOTS && length == SLOT_BYTES ? (uint8_t *)end->in[tag] : NULL;
}

/* Between the stamps, both ends' slots have the same random bytes. */
static void on_put(void *owner, uint32_t tag, uint32_t length) {
    struct end *end = owner;
    must(tag == end->tally->landed % SLOTS && length == SLOT_BYTES, "a slot came out of turn");
    for (size_t i = 0; i < WORDS; i += STRIDE)
        must(end->in[tag][i] == end->tally->landed + i &&
                 memcmp(&end->in[tag][i + 1], &end->out[tag][i + 1], (STRIDE - 1) * 8UL) == 0,
             "a slot is wrong");
    end->tally->landed++;
}

static void on_ctrl_msg(void *owner, const uint8_t *ctrl_msg, uint32_t length) {
    struct end *end = owner;
    int64_t now = base_now();
    must(length == 1 && *ctrl_msg == '.', "a heartbeat is wrong");
    end->tally->longest_silence = MAX(end->tally->longest_silence, now - end->heard_at);
    end->heard_at = now;
}

static void run_end(struct transport_path *path, bool sends, int64_t duration, struct tally *own,
                    const struct tally *peer) {
    static struct end end;
    struct transport_sink sink = {locate, on_put, on_ctrl_msg, &end};
    randombytes_buf_deterministic(end.out, sizeof end.out, (uint8_t[randombytes_SEEDBYTES]){0});
    int64_t began = base_now();
    int64_t now = began;
    int64_t beat_at = began;
    end.tally = own;
    end.heard_at = began;
    for (uint64_t sent = 0; now - began < duration && !transport_is_broken(path);
         now = base_now()) {
        if (now >= beat_at && path->ops->ctrl_msg(path, (const uint8_t *)".", 1))
            beat_at = now + HEARTBEAT;
        for (; sends && now < beat_at && sent - peer->landed < SLOTS; sent++) {
            uint32_t tag = sent % SLOTS;
            stamp(end.out[tag], sent);
            struct transport_put put = {.bytes = (uint8_t *)end.out[tag], SLOT_BYTES, tag};
            if (!path->ops->put(path, &put))
                break;
        }
        path->ops->flush(path);
        path->ops->poll(path, &sink, false);
    }
    must(!strstr(path->fault, "message"), path->fault);
    own->gigabits = (double)own->landed * SLOT_BYTES * 8 / (double)(now - began);
}

static void connect_loopback(int sockets[2]) {
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = fabric_address_to_socket(&fabric_loopback, 0, 0, &storage);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
    must(bind(listener, address, size) == 0 && listen(listener, 1) == 0 &&
             getsockname(listener, address, &size) == 0 && connect(sockets[0], address, size) == 0,
         "cannot connect on the loopback");
    sockets[1] = accept(listener, NULL, NULL);
    close(listener);
}

static void run_case(bool sealed, bool both_ways, int64_t duration) {
    int sockets[2];
    struct tally *tallies =
        mmap(NULL, 2 * sizeof *tallies, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    must(tallies != MAP_FAILED, "out of memory");
    connect_loopback(sockets);
    for (uint8_t side = 0; side < 2; side++) {
        pid_t child = fork();
        must(child >= 0, "cannot fork");
        if (child)
            continue;
        struct transport_path *path =
            sealed ? transport_tcp_open_sealed(sockets[side],
                                               &(struct transport_tcp_keys){{side}, {!side}})
                   : transport_tcp_open(sockets[side], (struct transport_tcp_stream){0}, NULL);
        must(path, "out of memory");
        run_end(path, both_ways || !side, duration, &tallies[side], &tallies[!side]);
        _exit(0);
    }
    for (int status; wait(&status) > 0;)
        must(status == 0, "an end failed");
    printf("%-8s %-10s %6.1f Gb/s %s; heartbeats at most %.0f ms apart\n",
           sealed ? "sealed" : "clear", both_ways ? "both ways" : "one way",
           both_ways ? MIN(tallies[0].gigabits, tallies[1].gigabits) : tallies[1].gigabits,
           both_ways ? "in the slower direction" : "received",
           (double)MAX(tallies[0].longest_silence, tallies[1].longest_silence) / MILLISECOND);
    close(sockets[0]);
    close(sockets[1]);
    munmap(tallies, 2 * sizeof *tallies);
}

static void time_the_cipher(int64_t duration) {
    static uint8_t slot[SLOT_BYTES + crypto_aead_chacha20poly1305_ietf_ABYTES];
    static const uint8_t key[TRANSPORT_KEY_BYTES];
    uint64_t count[2] = {0}; /* and the nonce */
    int64_t began = base_now();
    for (; base_now() - began < duration; count[0]++)
        crypto_aead_chacha20poly1305_ietf_encrypt(slot, NULL, slot, SLOT_BYTES, NULL, 0, NULL,
                                                  (uint8_t *)count, key);
    printf("libsodium %s seals %.1f Gb/s on one of %u cores\n", sodium_version_string(),
           (double)count[0] * SLOT_BYTES * 8 / (double)(base_now() - began), base_core_count());
}

int main(int argc, char **argv) {
    double seconds = argc > 1 ? strtod(argv[1], NULL) : 1;
    if (argc > 2 || !(seconds > 0 && seconds <= 600)) {
        (void)fputs("usage: sealing [SECONDS], up to 600\n", stderr);
        return 2;
    }
    int64_t duration = (int64_t)(seconds * SECOND);
    must(sodium_init() >= 0, "libsodium did not start");
    time_the_cipher(duration / 4);
    for (int i = 0; i < 4; i++)
        run_case(i % 2, i / 2, duration);
    return 0;
}
