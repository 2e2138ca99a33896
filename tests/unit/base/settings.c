/* How settings are read, and that docs/settings.md says the same. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/base.h"
#include "support/test.h"

static void set(enum setting setting, const char *value) {
    assert_int_equal(setenv(setting_name(setting), value, 1), 0);
}

static int64_t number_from(enum setting setting, const char *value) {
    set(setting, value);
    return setting_number(setting);
}

static void an_empty_value_is_unset(void **state) {
    (void)state;
    assert_int_equal(number_from(SETTING_TIMEOUT, ""), 30);
    assert_null(setting_text(SETTING_TIMEOUT));
    assert_false(setting_is(SETTING_TIMEOUT, ""));
}

static void a_word_matches_whole_and_in_any_case(void **state) {
    (void)state;
    set(SETTING_NET, "sOcKeT");
    assert_true(setting_is(SETTING_NET, "Socket"));
    assert_false(setting_is(SETTING_NET, "Sock"));
    assert_false(setting_is(SETTING_NET, "Sockets"));
}

static void a_bad_number_counts_as_unset_and_warns_once(void **state) {
    (void)state;
    static const char *const bad[] = {
        "5s", "1.5", "0x10", "ten", " ", "-1", "0", "1000001", "18446744073709551621"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_int_equal(number_from(SETTING_TIMEOUT, bad[i]), 30);
        assert_string_equal(base_last_error(),
                            "BRAID_TIMEOUT=5s is not a whole number from 1 to 1000000; using 30");
    }
    assert_int_equal(number_from(SETTING_TIMEOUT, "010"), 10);
}

static void a_switch_of_ours_takes_the_usual_words(void **state) {
    (void)state;
    static const char *const words[] = {"0", "1", "false", "true", "No", "YES", "off", "On"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        assert_int_equal(number_from(SETTING_DETERMINISTIC, words[i]), i % 2);
        assert_int_equal(settings_check(), OK);
    }
}

static void a_value_of_ours_that_is_not_understood_is_an_error(void **state) {
    (void)state;
    static const struct {
        enum setting setting;
        const char *value, *error;
    } cases[] = {
        {SETTING_DETERMINISTIC, "2", "BRAID_DETERMINISTIC=2 is none of 1, true, yes, on, 0, "},
        {SETTING_ON_FAILURE, "exit, wait", "BRAID_ON_FAILURE=exit, wait is none of exit, wait"},
        {SETTING_PACK, "loss", "BRAID_PACK=loss is none of auto, lossless, 8bit, off"},
        {SETTING_PATIENCE, "5m", "BRAID_PATIENCE=5m is not a whole number from 1 to 1000000"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        set(cases[i].setting, cases[i].value);
        assert_int_equal(settings_check(), ERR_USAGE);
        assert_non_null(strstr(base_last_error(), cases[i].error));
        set(cases[i].setting, "");
    }
}

static void nccls_own_values_do_no_harm(void **state) {
    (void)state;
    assert_int_equal(number_from(SETTING_IB_TC, "0x6a"), 106);
    assert_int_equal(number_from(SETTING_IB_DISABLE, "true"), 0);
    set(SETTING_SOCKET_FAMILY, "IPv4");
    assert_null(setting_text(SETTING_SOCKET_FAMILY));
    assert_string_equal(base_last_error(),
                        "NCCL_SOCKET_FAMILY=IPv4 is none of AF_INET, AF_INET6; ignoring it");
    assert_int_equal(settings_check(), OK);
}

static int64_t number_after(enum setting setting, int64_t value) {
    char text[32];
    base_format(text, sizeof text, "%" PRId64, value);
    return number_from(setting, text);
}

/* `cells` is the rest of the setting's row: its values, its default and its meaning. */
static void check_row(enum setting setting, const char *cells) {
    char *end;
    int64_t least = strtoll(cells, &end, 10);
    if (end == cells) {
        /* The table gives a setting that is not a number no default, and no range. */
        if (number_from(setting, "") != 0 || number_after(setting, 1) != 0)
            fail_msg("%s is a number, and the page gives no range", setting_name(setting));
        return;
    }
    assert_true(strncmp(end, " to ", 4) == 0 || strncmp(end, " or ", 4) == 0);
    int64_t most = strtoll(end + 4, &end, 10);
    assert_true(strncmp(end, " | ", 3) == 0);
    int64_t usual = strtoll(end + 3, NULL, 10);
    if (number_from(setting, "") != usual || number_after(setting, least) != least ||
        number_after(setting, most) != most || number_after(setting, least - 1) != usual ||
        number_after(setting, most + 1) != usual)
        fail_msg("the page has another range or default for %s", setting_name(setting));
}

static void the_page_lists_each_setting_once_with_its_range_and_default(void **state) {
    (void)state;
    char line[1024];
    int rows[SETTING_COUNT] = {0};
    FILE *page = fopen(SETTINGS_PAGE, "re");
    assert_non_null(page);
    while (fgets(line, sizeof line, page)) {
        char *name_end = strstr(line, "` | ");
        if (strncmp(line, "| `", 3) != 0 || !name_end)
            continue;
        *name_end = '\0';
        enum setting setting = 0;
        while (setting < SETTING_COUNT && strcmp(setting_name(setting), line + 3) != 0)
            setting++;
        if (setting == SETTING_COUNT) {
            fail_msg("the page lists %s, which is not a setting", line + 3);
        } else {
            rows[setting]++;
            check_row(setting, name_end + 4);
        }
    }
    assert_int_equal(fclose(page), 0);
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        if (rows[setting] != 1)
            fail_msg("the page has %d rows for %s", rows[setting], setting_name(setting));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_empty_value_is_unset),
        cmocka_unit_test(a_word_matches_whole_and_in_any_case),
        cmocka_unit_test(a_bad_number_counts_as_unset_and_warns_once),
        cmocka_unit_test(a_switch_of_ours_takes_the_usual_words),
        cmocka_unit_test(a_value_of_ours_that_is_not_understood_is_an_error),
        cmocka_unit_test(nccls_own_values_do_no_harm),
        cmocka_unit_test(the_page_lists_each_setting_once_with_its_range_and_default),
    };
    return RUN_TESTS(tests, argc, argv);
}
