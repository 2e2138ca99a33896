/* Choosing the fast cores, on sysfs trees shaped like a GB10's and like an x86's. */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/base.h"
#include "support/test.h"

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

/* Masks have a bit for each of six cores. A capacity of 0 has no file. */
static unsigned kept_of(unsigned allowed, const int capacities[6]) {
    char root[] = "/tmp/braid-cores-XXXXXX";
    char path[BASE_TEXT_MAX];
    cpu_set_t cores;
    CPU_ZERO(&cores);
    assert_true(mkdtemp(root) && chdir(root) == 0);
    assert_false(mkdir("devices", 0700) || mkdir("devices/system", 0700) ||
                 mkdir("devices/system/cpu", 0700));
    for (size_t core = 0; core < 6; core++) {
        if (allowed >> core & 1)
            CPU_SET(core, &cores);
        base_format(path, sizeof path, "devices/system/cpu/cpu%zu", core);
        assert_int_equal(mkdir(path, 0700), 0);
        base_append(path, sizeof path, "/cpu_capacity");
        FILE *file = capacities[core] ? fopen(path, "we") : NULL;
        assert_true(!file || (fprintf(file, "%d\n", capacities[core]) > 0 && fclose(file) == 0));
    }
    base_keep_fast_cores(root, &cores);
    assert_true(chdir("/") == 0 && nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
    unsigned kept = 0;
    for (size_t core = 0; core < 6; core++)
        kept |= (unsigned)!!CPU_ISSET(core, &cores) << core;
    return kept;
}

static void the_fastest_of_the_allowed_cores_are_kept(void **state) {
    (void)state;
    static const int mixed[6] = {718, 997, 997, 731, 1017, 1024};
    assert_int_equal(kept_of(0x3f, mixed), 0x36);
    assert_int_equal(kept_of(0x03, mixed), 0x02);
    assert_int_equal(kept_of(0x09, mixed), 0x09);
}

static void with_no_capacities_all_are_kept(void **state) {
    (void)state;
    assert_int_equal(kept_of(0x2d, (const int[6]){0}), 0x2d);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fastest_of_the_allowed_cores_are_kept),
        cmocka_unit_test(with_no_capacities_all_are_kept),
    };
    return RUN_TESTS(tests, argc, argv);
}
