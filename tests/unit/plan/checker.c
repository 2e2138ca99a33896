/* Each of the checker's checks can fail: schedules with one planted bug, beside their sound twins.
 *
 * A script has ranks parted by '/', lanes by '|' and steps by ';'. A step is sources, '>', then
 * destinations: i and o are the input and the output, with an optional offset; a number is a peer.
 * '!' finishes a reduction, and =N gives the step N bytes in place of the call's. */
#include <stdlib.h>

#include "plan/builder.h"
#include "world.h"

enum { SMALL = 64, TWO_CHUNKS = 32 << 10, HALF_A_RING = 2 << 20, TWO_RINGS = 8 << 20 };

#define EXCHANGE "i>1; i 1>o! / i>0; 0 i>o!"

static void add_word(struct plan_builder *builder, bool source, char kind, uint64_t number) {
    if (kind == '=')
        builder->schedule->steps[builder->schedule->step_count - 1].bytes = number;
    else if (kind == 'i')
        from_input(builder, number);
    else if (kind == 'o')
        (source ? from_output : to_output)(builder, number);
    else
        (source ? from_peer : to_peer)(builder, (uint32_t)number);
}

static const char *add_step(struct plan_builder *builder, const char *at) {
    bool source = true;
    build_step(builder, builder->bytes);
    while (!strchr(";|/", *at)) {
        char kind = *at;
        at += strchr("io=>! ", kind) != NULL;
        source = source && kind != '>';
        if (kind == '!')
            build_finish(builder);
        if (strchr(">! ", kind))
            continue;
        size_t digits = strspn(at, "0123456789");
        add_word(builder, source, kind, digits ? strtoull(at, NULL, 10) : 0);
        at += digits;
    }
    return at;
}

static struct world script(enum plan_operation operation, uint64_t bytes, enum placing placing,
                           const char *text) {
    uint32_t size = 1;
    for (const char *at = text; *at; at++)
        size += *at == '/';
    struct world world = world_open(size, (struct plan_call){operation, 0, bytes, false}, placing);
    char after = '/';
    for (uint32_t rank = 0; after; rank += after == '/') {
        struct plan_builder builder = {.call = &world.calls[rank],
                                       .size = size,
                                       .rank = rank,
                                       .bytes = bytes,
                                       .scale = 1,
                                       .schedule = &world.schedules[rank]};
        do {
            if (after != ';')
                build_lane(&builder, bytes);
            text = add_step(&builder, text);
            after = *text++;
        } while (after == ';');
    }
    return world;
}

/* `complaint` is NULL for a sound world. */
static void expect_in_mode(struct world world, bool deterministic, const char *complaint) {
    char why[BASE_TEXT_MAX];
    bool passed = plan_check(world.schedules, world.calls, world.size, deterministic, why);
    world_close(&world);
    if (complaint ? passed || !strstr(why, complaint) : !passed)
        fail_msg("expected \"%s\", and got \"%s\"", complaint ? complaint : "", why);
}

static void expect(struct world world, const char *complaint) {
    expect_in_mode(world, false, complaint);
}

static void all_reduce(const char *text, const char *complaint) {
    expect(script(PLAN_ALL_REDUCE, SMALL, APART, text), complaint);
}

static void an_input_that_is_missing_or_repeated_is_found(void **state) {
    (void)state;
    all_reduce(EXCHANGE, NULL);
    all_reduce("i>1; 1>o! / i>0; 0 i>o!", "rank 0: output byte 0 lacks rank 0's input");
    all_reduce("i>1; i i>o! / 0 i>o!", "has rank 0's input twice");
    all_reduce("i>1; i i 1>o! / i>0; 0 i>o!", "more inputs than there are ranks");
    all_reduce("i 1>o! / i>0", "rank 1: output byte 0 is never written");
    all_reduce("i 1>o 1! =48 / i>0 =48; 0>o =48", "output byte 48 is never written");
}

static void ranks_that_would_get_different_bits_are_found(void **state) {
    (void)state;
    all_reduce("i>1; i 1>o! / i>0; i 0>o!", "rank 1: output byte 0 is reduced or rounded");
    all_reduce("i>1; i 1 2>o 2! / i>0; 0 i 2>o! / i>0 1; 0>o", NULL);
    /* The same order, with one more rounding. */
    all_reduce("i>1; i 1 2>o 2! / i>0; 0 i>o; o 2>o! / i>0 1; 0>o", "reduced or rounded");
}

static void a_right_sum_in_another_order_is_not_deterministic(void **state) {
    static const char *const others[] = {"1 i 2>o! / i>0 / i>0", "i 1>o; o 2>o! / i>0 / i>0",
                                         "i 1>o! / i 2>0 / i>1"};
    (void)state;
    expect_in_mode(script(PLAN_REDUCE, SMALL, APART, "i 1 2>o! / i>0 / i>0"), true, NULL);
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        expect(script(PLAN_REDUCE, SMALL, APART, others[i]), NULL);
        expect_in_mode(script(PLAN_REDUCE, SMALL, APART, others[i]), true, "deterministic mode");
    }
}

static void the_prologue_and_the_epilogue_apply_once(void **state) {
    (void)state;
    all_reduce("i>1; i 1>o / i>0; 0 i>o", "never gets the operator's epilogue");
    all_reduce("i 1>o 1! / i>0; 0>o!", "already finished");
    all_reduce("i 1>o 1! / i>0!; 0>o", "already finished");
    expect(script(PLAN_ALL_REDUCE, SMALL, IN_PLACE, "o 1>o 1! / i>0; 0>o"), "nothing has written");
    expect(script(PLAN_BROADCAST, SMALL, APART, "i>o 1 / 0>o!"), "the call has no operator");
}

static void data_in_the_wrong_place_is_found(void **state) {
    (void)state;
    expect(script(PLAN_ALL_GATHER, SMALL, APART, "i>o 1; 1>o64 / i>o64 0; 0>o"), NULL);
    expect(script(PLAN_ALL_GATHER, SMALL, APART, "i>o 1; 1>o64 / i>o 0; 0>o64"),
           "comes from rank 1, not 0");
    expect(script(PLAN_REDUCE_SCATTER, SMALL, APART, "i64>1; i 1>o! / i>0; 0 i64>o!"), NULL);
    expect(script(PLAN_REDUCE_SCATTER, SMALL, APART, EXCHANGE), "from input byte 0, not 64");
    expect(script(PLAN_REDUCE_SCATTER, SMALL, APART, "i>1; i 1>o! / i>0; 0 i64>o!"),
           "reduces input byte 0 with byte 64");
    all_reduce("i>o! =36; i36>o36! =28", "middle of an element");
    all_reduce("i>o =32; i32>o32! =32; o>o", "parts of several results");
    all_reduce("i>o; o>o16 =32", "over part of another of its operands");
}

static void what_only_goes_wrong_in_place_is_found(void **state) {
    static const char *const scripts[][2] = {
        {"i>1 | i 1>o! / i>0; 0 i>o!", "races with lane 0, step 0, chunk 0, which reads"},
        {"i 1>o!; i>1 / i>0; 0 i>o!", "overwritten in place"}};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(scripts); i++) {
        all_reduce(scripts[i][0], NULL);
        expect(script(PLAN_ALL_REDUCE, SMALL, IN_PLACE, scripts[i][0]), scripts[i][1]);
    }
    /* Lanes are ordered by what passes through a peer. */
    expect(script(PLAN_ALL_REDUCE, TWO_RINGS, IN_PLACE, "i>1 | 1>o / 0 i>o 0!"), NULL);
}

static void races_are_found_though_one_worker_would_get_it_right(void **state) {
    (void)state;
    expect(script(PLAN_BROADCAST, SMALL, APART, "i>o | o>1 / 0>o"), "which writes");
    expect(script(PLAN_BROADCAST, SMALL, APART, "i>o | i>o 1 / 0>o"), "which writes");
    /* Chunk 0 of the second step reads what chunk 1 of the first wrote. */
    expect(script(PLAN_BROADCAST, TWO_CHUNKS, APART, "i>o; o16384>o16384 =16384"),
           "races with lane 0, step 0, chunk 1");
}

static void deadlocks_are_found_at_the_real_number_of_slots(void **state) {
    static const char sends_thrice[] = "i>1; i>1; i>1; 1>o; 1>o; i 1>o! /"
                                       "i>0; i>0; i>0; 0>o; 0>o; 0 i>o!";
    (void)state;
    all_reduce("i 1>o!; i>1 / 0 i>o!; i>0", "deadlock: rank 0, lane 0, step 0");
    expect(script(PLAN_ALL_REDUCE, 5 * LINK_SMALL_PAYLOAD, APART, sends_thrice), NULL);
    expect(script(PLAN_ALL_REDUCE, 6 * LINK_SMALL_PAYLOAD, APART, sends_thrice),
           "step 2, chunk 4 waits for ever for room in the ring to rank 1");
    expect(script(PLAN_ALL_REDUCE, HALF_A_RING, APART, sends_thrice), "step 2, chunk 0 waits");
}

static void ends_of_a_ring_that_disagree_are_found(void **state) {
    (void)state;
    all_reduce("i>1; i>1; i 1>o! / i>0; 0 i>o!", "2 slots are sent and 1 received");
    all_reduce("i>1; i 1>o! / 0 i>o!", "from rank 1 to rank 0: only one end");
    all_reduce("i>1 =32; i 1>o! / i>0; 0 i>o!", "expects 64 bytes from rank 0, and gets 32");
    all_reduce("i>1 | i>1 / 0>o; 0>o", "two ports share one end");
}

static void schedules_that_no_executor_could_run_are_found(void **state) {
    (void)state;
    all_reduce("i>", "0 destinations");
    all_reduce("i i i i i i i i i i i i i i i i i>o", "17 sources");
    all_reduce("i16>o!", "past the end of the input");
    all_reduce("i>o16!", "past the end of the output");
    all_reduce("i>0", "rank 0 is not a peer");
    all_reduce("i>1", "rank 1 is not a peer");
    all_reduce("i>o | i>o | i>o | i>o", "too many lanes");
    all_reduce("i>o =16385", "longer than the lane's chunks");
}

#define SPOILED(text, change, complaint)                                                           \
    do {                                                                                           \
        struct world world = script(PLAN_ALL_REDUCE, SMALL, APART, text);                          \
        world.schedules->change;                                                                   \
        expect(world, complaint);                                                                  \
    } while (0)

static void a_spoiled_field_is_found(void **state) {
    (void)state;
    SPOILED(EXCHANGE, lanes[0].width = 0, "a width of 1 to");
    SPOILED(EXCHANGE, lanes[0].steps++, "steps or ports lie outside");
    SPOILED(EXCHANGE, lanes[0].chunks = 1ULL << 40, "at most");
    SPOILED(EXCHANGE, lanes[0].chunk_bytes++, "does not fit a slot");
    SPOILED(EXCHANGE, steps[1].first_operand++, "operands lie outside");
    SPOILED(EXCHANGE, ports[0].channel = LINK_MESSAGE_SMALL, "not for this operation");
    SPOILED(EXCHANGE, ports[0].channel = LINK_COLLECTIVE_BULK, "only one end");
    SPOILED(EXCHANGE, ports[0].uses++, "count other uses");
    SPOILED(EXCHANGE, operands[1].port = 2, "not its lane's");
    SPOILED(EXCHANGE, operands[1].port = 1, "is not declared");
    SPOILED(EXCHANGE, operands[1].at = 1, "is not declared");
    SPOILED(EXCHANGE, operands[4].place = PLAN_INPUT, "writes the input");
    SPOILED("i>1; i>1 / 0>o; 0>o", operands[3].at = 0, "fills a slot for the second time");
    SPOILED("1>o; 1>o / i>0; i>0", operands[2].at = 0, "takes a slot for the second time");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_input_that_is_missing_or_repeated_is_found),
        cmocka_unit_test(ranks_that_would_get_different_bits_are_found),
        cmocka_unit_test(a_right_sum_in_another_order_is_not_deterministic),
        cmocka_unit_test(the_prologue_and_the_epilogue_apply_once),
        cmocka_unit_test(data_in_the_wrong_place_is_found),
        cmocka_unit_test(what_only_goes_wrong_in_place_is_found),
        cmocka_unit_test(races_are_found_though_one_worker_would_get_it_right),
        cmocka_unit_test(deadlocks_are_found_at_the_real_number_of_slots),
        cmocka_unit_test(ends_of_a_ring_that_disagree_are_found),
        cmocka_unit_test(schedules_that_no_executor_could_run_are_found),
        cmocka_unit_test(a_spoiled_field_is_found),
    };
    return RUN_TESTS(tests, argc, argv);
}
