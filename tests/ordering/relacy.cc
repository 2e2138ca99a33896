/* The hooks that instrumented code calls, in terms of Relacy's variables. */
#include <cstring>
#include <iostream>

#include "model.h"

#include <relacy/relacy.hpp>

namespace {

enum { ARENA_BYTES = 4 << 20, NAMES_MAX = 16, ATOMICS_MAX = 512, BYTES_MAX = 8192 };

/* Gives each address that a run touches one of a fixed number of Relacy's variables. They all exist
 * before the threads do, as Relacy would take a later construction for a race. */
template <typename Cell, unsigned COUNT> struct Shadow {
    Cell cells[COUNT];
    const volatile void *keys[2 * COUNT] = {};
    unsigned numbers[2 * COUNT];
    unsigned used = 0;

    Cell &at(const volatile void *address) {
        size_t place = ((uintptr_t)address * 0x9e3779b97f4a7c15 >> 40) % (2 * COUNT);
        while (keys[place] && keys[place] != address)
            place = (place + 1) % (2 * COUNT);
        if (!keys[place]) {
            if (used == COUNT)
                abort();
            keys[place] = address;
            numbers[place] = used++;
        }
        return cells[numbers[place]];
    }
};

struct Name {
    const char *first, *end, *name;
};

struct Run;
alignas(4096) char arena[ARENA_BYTES];
size_t arena_used;
Name names[NAMES_MAX];
unsigned name_count;
const model_scenario *scenario;
model_weakening weakening;
Run *run; /* while its threads live */

struct Run : rl::test_suite<Run, MODEL_THREADS> {
    /* A cell holds the difference from the word in real memory, which keeps its first value. */
    Shadow<rl::atomic<uint32_t>, ATOMICS_MAX> atomics;
    Shadow<rl::var<char>, BYTES_MAX> bytes;

    void before() {
        run = nullptr;
        for (auto &cell : atomics.cells)
            cell.store(0, rl::mo_relaxed, $);
        for (auto &cell : bytes.cells)
            cell($) = 0;
        arena_used = name_count = 0;
        scenario->before();
        run = this;
    }

    void thread(unsigned index) {
        if (scenario->threads[index])
            scenario->threads[index]();
    }

    void after() {
        run = nullptr;
        if (scenario->after)
            scenario->after();
    }
};

bool is_modelled(const volatile void *address) {
    return run && (uintptr_t)address - (uintptr_t)arena < ARENA_BYTES;
}

void touch(const void *address, size_t size, bool writes) {
    for (size_t i = 0; i < size && is_modelled(address); i++) {
        rl::var<char> &cell = run->bytes.at((const char *)address + i);
        if (writes)
            cell($) = 0;
        else
            (void)(char)cell($);
    }
}

rl::memory_order order_of(const volatile void *word, int order, bool stores) {
    static const rl::memory_order orders[] = {rl::mo_relaxed, rl::mo_consume, rl::mo_acquire,
                                              rl::mo_release, rl::mo_acq_rel, rl::mo_seq_cst};
    for (const Name *name = names; weakening.name && name < names + name_count; name++)
        if (stores == weakening.stores && word >= name->first && word < name->end &&
            strcmp(name->name, weakening.name) == 0)
            return rl::mo_relaxed;
    return orders[order & 7];
}

template <typename T> T load(const volatile T *word, int order) {
    if (!is_modelled(word))
        return *word;
    return (T)(*word + run->atomics.at(word).load(order_of(word, order, false), $));
}

template <typename T> void store(volatile T *word, T value, int order) {
    if (is_modelled(word))
        run->atomics.at(word).store((uint32_t)(value - *word), order_of(word, order, true), $);
    else
        *word = value;
}

template <typename T> T add(volatile T *word, T value, int order) {
    if (is_modelled(word))
        return *word +
               run->atomics.at(word).fetch_add((uint32_t)value, order_of(word, order, true), $);
    return (*word = *word + value) - value;
}

} // namespace

extern "C" {

const char *model_check(const model_scenario *checked, unsigned runs, model_weakening weakened) {
    std::ostream unwanted(nullptr);
    rl::test_params parameters;
    parameters.iteration_count = runs;
    parameters.execution_depth_limit = 200000;
    parameters.progress_stream = &unwanted;
    parameters.output_stream = &unwanted;
    scenario = checked;
    weakening = weakened;
    bool sound = rl::simulate<Run>(parameters);
    if (!sound && !weakened.name) {
        parameters.output_stream = &std::cout;
        parameters.initial_state = "";
        rl::simulate<Run>(parameters);
    }
    run = nullptr;
    return sound ? nullptr : rl::test_result_str(parameters.test_result);
}

void *model_allocate(size_t size, size_t zeroed) {
    char *memory = arena + arena_used;
    arena_used += (size + 127) / 128 * 128;
    if (arena_used > ARENA_BYTES)
        abort();
    return memset(memory, 0, zeroed);
}

void model_name(const void *words, size_t size, const char *name) {
    if (name_count == NAMES_MAX)
        abort();
    names[name_count++] = {(const char *)words, (const char *)words + size, name};
}

void model_assert(bool claim) {
    RL_ASSERT(claim);
}

void model_yield() {
    rl::yield(1, $);
}

unsigned model_below(unsigned bound) {
    return rl::rand(bound);
}

/* The build renames memcpy to this. */
void *__tsan_memcpy(void *to, const void *from, size_t size) {
    touch(from, size, false);
    touch(to, size, true);
    return memcpy(to, from, size);
}

void *__tsan_memset(void *to, int byte, size_t size) {
    touch(to, size, true);
    return memset(to, byte, size);
}

void __tsan_init() {}

void __tsan_func_entry(void *) {}

void __tsan_func_exit() {}

void __tsan_read_range(void *address, size_t size) {
    touch(address, size, false);
}

void __tsan_write_range(void *address, size_t size) {
    touch(address, size, true);
}

#define PLAIN(kind, size)                                                                          \
    void __tsan_##kind##read##size(void *address) {                                                \
        touch(address, size, false);                                                               \
    }                                                                                              \
    void __tsan_##kind##write##size(void *address) {                                               \
        touch(address, size, true);                                                                \
    }
#define PLAIN_SIZES(kind)                                                                          \
    PLAIN(kind, 1) PLAIN(kind, 2) PLAIN(kind, 4) PLAIN(kind, 8) PLAIN(kind, 16)
PLAIN_SIZES()
PLAIN_SIZES(unaligned_)

#define ATOMIC(bits)                                                                               \
    uint##bits##_t __tsan_atomic##bits##_load(const volatile uint##bits##_t *word, int order) {    \
        return load(word, order);                                                                  \
    }                                                                                              \
    void __tsan_atomic##bits##_store(volatile uint##bits##_t *word, uint##bits##_t value,          \
                                     int order) {                                                  \
        store(word, value, order);                                                                 \
    }
ATOMIC(8)
ATOMIC(32)
ATOMIC(64) /* only hints, and what lies outside the arena */

uint32_t __tsan_atomic32_fetch_add(volatile uint32_t *word, uint32_t value, int order) {
    return add(word, value, order);
}

uint64_t __tsan_atomic64_fetch_add(volatile uint64_t *word, uint64_t value, int order) {
    return add(word, value, order);
}

uint8_t __tsan_atomic8_exchange(volatile uint8_t *word, uint8_t value, int order) {
    rl::atomic<uint32_t> &cell = run->atomics.at(word);
    rl::memory_order as_either = order_of(word, order, weakening.stores);
    return (uint8_t)(*word + cell.exchange((uint32_t)(value - *word), as_either, $));
}
}
