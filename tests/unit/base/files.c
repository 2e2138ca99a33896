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

static void read_a_file_as_people_type_it(void) {
    write_file(".nccl.conf",
               "\xef\xbb\xbf"
               "BRAID_TIMEOUT=7\r\nexport  BRAID_PORTS=\"5000-5009\" # open\r\n"
               "BRAID_JOB='a #1'\rBRAID_PATIENCE=9\t# seconds\nBRAID_LEAF=a#b\nNCCL_NET_PLUGIN=x\n"
               "BRAID_PACK= # lossless\n",
               0);
    CHECK(setting_number(SETTING_TIMEOUT) == 7 && setting_number(SETTING_PATIENCE) == 9);
    CHECK(setting_is(SETTING_PORTS, "5000-5009") && setting_is(SETTING_JOB, "a #1"));
    CHECK(setting_is(SETTING_LEAF, "a#b") && settings_check() == OK && !base_last_error()[0]);
}

static const struct fault {
    const char *file, *variable, *message;
    result outcome;
} faults[] = {
    {"\nBRAID_PORT=1-2", NULL, "conf:2: BRAID_PORT is not a setting; did you mean BRAID_PORTS", OK},
    {"nccl_ib_hca=a", NULL, "conf:1: nccl_ib_hca is not a setting; did you mean NCCL_IB_HCA", OK},
    {"BRAID_FIREWALL=1", NULL, "conf:1: BRAID_FIREWALL is not a setting", OK},
    {"#\r\nNCCL_IB_TC: 5", NULL, "conf:2: the line is ignored, because it is not NAME=value", OK},
    {"set BRAID_TIMEOUT=5", NULL, "conf:1: the line is ignored", OK},
    {"\n\nBRAID_PACK=1", NULL, "conf:3) is none of auto, lossless, 8bit, off", ERR_USAGE},
    {"", "BRAID_PORT", "BRAID_PORT is in the environment, and is not a setting; did you", OK},
    {"", "BRIAD_DETERMINISTIC", "did you mean BRAID_DETERMINISTIC?", OK},
};

static void read_a_fault(int rank, void *argument) {
    const struct fault *fault = argument;
    (void)rank;
    write_file(".nccl.conf", fault->file, 0);
    if (fault->variable)
        setenv(fault->variable, "1", true);
    CHECK(settings_check() == fault->outcome && strstr(base_last_error(), fault->message));
}

static void a_setting_that_does_not_hold_is_named_with_its_place(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        job_run(1, read_a_fault, (void *)&faults[i]);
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
IN_A_PROCESS(a_file_may_be_written_as_a_script_is, read_a_file_as_people_type_it)
IN_A_PROCESS(a_named_file_replaces_the_users, read_a_named_file)
IN_A_PROCESS(a_named_file_that_is_missing_is_reported, read_a_missing_file)
IN_A_PROCESS(a_file_that_is_too_long_is_reported, read_a_long_file)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_line_counts_and_the_environment_wins),
        cmocka_unit_test(a_file_may_be_written_as_a_script_is),
        cmocka_unit_test(a_setting_that_does_not_hold_is_named_with_its_place),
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
