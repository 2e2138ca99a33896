/* A config's trafficClass becomes the settings that every queue pair is made with. */
#include <stdlib.h>

#include "unit/bootstrap/ranks.h"

static void init_with_class(int traffic_class, unsigned version) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id;
    ncclComm_t comm;
    config.trafficClass = traffic_class;
    config.version = version ? version : config.version;
    NCCL(ncclGetUniqueId(&id));
    NCCL(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
    NCCL(ncclCommDestroy(comm));
}

static bool has_value(const char *name, const char *expected) {
    const char *value;
    int length;
    NCCL(ncclParamGetParameter(name, &value, &length));
    return strcmp(value, expected) == 0;
}

JOB_TEST(the_first_class_holds_and_another_is_named, 1) {
    init_with_class(106, 0);
    init_with_class(106, 0);
    CHECK(has_value("NCCL_IB_TC", "106") && has_value("NCCL_IB_SL", "0"));
    CHECK(!ncclGetLastError(NULL)[0]);
    init_with_class(5, 0);
    CHECK(has_value("NCCL_IB_TC", "106") && strstr(ncclGetLastError(NULL), "trafficClass is 5"));
}

JOB_TEST(the_environment_overrides_it, 1) {
    setenv("NCCL_IB_TC", "96", true);
    init_with_class(5, 0);
    CHECK(has_value("NCCL_IB_TC", "96") && has_value("NCCL_IB_SL", "5"));
}

JOB_TEST(the_padding_of_an_older_config_is_no_class, 1) {
    init_with_class(106, NCCL_VERSION(2, 25, 1));
    CHECK(has_value("NCCL_IB_TC", "0"));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_class_holds_and_another_is_named),
        cmocka_unit_test(the_environment_overrides_it),
        cmocka_unit_test(the_padding_of_an_older_config_is_no_class),
    };
    return RUN_TESTS(tests, argc, argv);
}
