/* nccl.conf. A process reads it once, so each test has a process of its own. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/base.h"
#include "support/job.h"
#include "support/test.h"

static char home[] = "/tmp/braid-home-XXXXXX";

static void write_file(const char *name, const char *text, int padding) {
    FILE *file = fopen(name, "we");
    CHECK(file && fprintf(file, "%s%*s", text, padding, "") >= 0 && fclose(file) == 0);
}

static void read_the_users_file(void) {
    write_file(".nccl.conf",
               "# BRAID_TIMEOUT=5\n\nnonsense\nNCCL_ALGO=Ring\n BRAID_TIMEOUT = 7 \r\n"
               "BRAID_TIMEOUT=8\nNCCL_NET=IB\nNCCL_HOSTID=a\nNCCL_IB_HCA==mlx5_0",
               0);
    setenv("NCCL_NET", "Socket", true);
    setenv("NCCL_HOSTID", "", true);
    CHECK(setting_number(SETTING_TIMEOUT) == 7 && !getenv("BRAID_TIMEOUT"));
    CHECK(setting_is(SETTING_IB_HCA, "=mlx5_0"));
    CHECK(setting_is(SETTING_NET, "Socket") && !setting_text(SETTING_HOSTID));
    CHECK(!base_last_error()[0]);
}

static void read_a_named_file(void) {
    write_file(".nccl.conf", "BRAID_TIMEOUT=7\nNCCL_HOSTID=a\n", 0);
    write_file("named", "BRAID_TIMEOUT=9\n", 0);
    setenv("NCCL_CONF_FILE", "named", true);
    CHECK(setting_number(SETTING_TIMEOUT) == 9 && !setting_text(SETTING_HOSTID));
}

static void read_a_missing_file(void) {
    setenv("NCCL_CONF_FILE", "missing", true);
    CHECK(setting_number(SETTING_TIMEOUT) == 30);
    CHECK(strstr(base_last_error(), "in missing are ignored: No such file"));
}

static void read_a_long_file(void) {
    write_file(".nccl.conf", "BRAID_TIMEOUT=7\n", 64 << 10);
    CHECK(setting_number(SETTING_TIMEOUT) == 30 && strstr(base_last_error(), "longer than 64 KiB"));
}

static void call(int rank, void *body) {
    (void)rank;
    (*(void (**)(void))body)();
}

#define IN_A_PROCESS(name, body)                                                                   \
    static void name(void **state) {                                                               \
        (void)state;                                                                               \
        job_run(1, call, &(void (*)(void)){body});                                                 \
    }

IN_A_PROCESS(the_first_line_counts_and_the_environment_wins, read_the_users_file)
IN_A_PROCESS(a_named_file_replaces_the_users, read_a_named_file)
IN_A_PROCESS(a_named_file_that_is_missing_is_reported, read_a_missing_file)
IN_A_PROCESS(a_file_that_is_too_long_is_reported, read_a_long_file)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_line_counts_and_the_environment_wins),
        cmocka_unit_test(a_named_file_replaces_the_users),
        cmocka_unit_test(a_named_file_that_is_missing_is_reported),
        cmocka_unit_test(a_file_that_is_too_long_is_reported),
    };
    CHECK(mkdtemp(home) && chdir(home) == 0 && setenv("HOME", home, true) == 0);
    int failed = RUN_TESTS(tests, argc, argv);
    unlink(".nccl.conf");
    unlink("named");
    return rmdir(home) || failed;
}
