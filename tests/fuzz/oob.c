/* Out-of-band messages between ranks: tagged ones, call logs and failures. Each piece is one. */
#include "comm/watchdog.h"
#include "fuzz.h"
#include "link/group.h"

enum { SIZE = 3, COLLECTIVES = 5 };

static struct link_signature signature_of(uint64_t number) {
    return (struct link_signature){{number, 1}};
}

static void fill_call_log(struct exec_status *status) {
    status->collectives = COLLECTIVES;
    for (uint64_t number = 0; number < COLLECTIVES; number++)
        status->call_log[number] = (struct exec_entry){
            .checksum = exec_entry_checksum(number, signature_of(number), number, 1),
            .digest = number,
            .signature = signature_of(number)};
}

bool fuzz_oob(struct reader *input) {
    static struct exec_status status;
    static struct link_peer peer;
    static struct link_pair unopened; /* so that answers go nowhere */
    struct link_group *group = calloc(1, sizeof *group + SIZE * sizeof group->members[0]);
    struct comm comm = {.size = SIZE,
                        .rank = 1,
                        .links = group,
                        .exec = &(struct exec){.status = &status},
                        .inbox = comm_inbox_make(SIZE),
                        .watchdog = comm_watchdog_make(SIZE)};
    FUZZ_CHECK(group && comm.inbox && comm.watchdog);
    for (uint32_t rank = 0; rank < SIZE; rank++)
        group->members[rank] = (struct link_member){.peer = &peer, .pair = &unopened};
    fill_call_log(&status);

    bool good = true;
    link_lock();
    for (struct reader piece; fuzz_get_piece(input, &piece); good &= !piece.failed && !piece.left)
        comm_oob_receive(&comm, get_u8(&piece) & 2, &piece);
    comm_call_log_catch_up(&comm);
    link_unlock();
    comm_inbox_free(comm.inbox);
    comm_notices_free(&comm);
    free(comm.watchdog);
    free(group);
    return good;
}

/* It agrees at first, and then differs. */
static void put_report(struct writer *seed) {
    put_u32(seed, 1);
    put_u32(seed, 1);
    put_u64(seed, 3);
    for (uint64_t number = 1; number < 3; number++) {
        struct link_signature signature = signature_of(number * number);
        put_u64(seed, number);
        put_u64(seed, number * number);
        put_bytes(seed, &signature, sizeof signature);
    }
}

void fuzz_oob_seed(uint32_t number, struct writer *seed) {
    if (number > COMM_OOB_SHRINKS_DIFFER)
        return;
    FUZZ_PIECE (seed) {
        put_u8(seed, 0);
        put_u8(seed, (uint8_t)number);
        for (uint64_t word = 0; word < 4 && number == COMM_OOB_SHRINKS_DIFFER; word++)
            put_u64(seed, word + 2); /* two tickets */
        if (number == COMM_OOB_TAGGED)
            put_bytes(seed, "a subject, and then words", 25);
        else if (number == COMM_OOB_CALL_LOG)
            put_report(seed);
        else if (number != COMM_OOB_DESTROYED)
            put_text(seed, "the cause");
    }
}
