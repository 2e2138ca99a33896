#include "base/conf.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

/* A row gives only the fields that its kind of value needs. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
static const struct {
    const char *name;
    int64_t usual, least, most; /* for numbers */
    const char *words;          /* all that it takes, if it takes words */
} settings[SETTING_COUNT] = {
    [SETTING_DEVICE] = {"BRAID_DEVICE", .words = "cpu, gpu"},
    [SETTING_TIMEOUT] = {"BRAID_TIMEOUT", 30, 1, 1000000},
    [SETTING_PATIENCE] = {"BRAID_PATIENCE", 60, 1, 1000000},
    [SETTING_ON_FAILURE] = {"BRAID_ON_FAILURE", .words = "exit, wait"},
    [SETTING_NCCL_VERSION] = {"BRAID_NCCL_VERSION", 22809, 20900, 99999},
    [SETTING_COMM_BLOCKING] = {"NCCL_COMM_BLOCKING", -1, -1, 1},
    [SETTING_MAX_CTAS] = {"NCCL_MAX_CTAS", 0, 0, 1024},
    [SETTING_PACK] = {"BRAID_PACK", .words = "auto, lossless, 8bit, off"},
    [SETTING_DETERMINISTIC] = {"BRAID_DETERMINISTIC", 0, 0, 1},
    [SETTING_ALGO] = {"NCCL_ALGO"},
    [SETTING_LEAF] = {"BRAID_LEAF"},
    [SETTING_SLURM_TOPOLOGY_ADDR] = {"SLURM_TOPOLOGY_ADDR"},
    [SETTING_SLURM_TOPOLOGY_ADDR_PATTERN] = {"SLURM_TOPOLOGY_ADDR_PATTERN"},
    [SETTING_MANAGEMENT] = {"BRAID_MANAGEMENT", .words = "data, control, off"},
    [SETTING_SEAL] = {"BRAID_SEAL", 1, 0, 1},
    [SETTING_TCP_THREADS] = {"BRAID_TCP_THREADS", -1, -1, 16},
    [SETTING_SHM_DIRECT] = {"BRAID_SHM_DIRECT", 1, 0, 1},
    [SETTING_VERBS_DEPTH] = {"BRAID_VERBS_DEPTH", 256, 4, 4096},
    [SETTING_VERBS_RNR_RETRY] = {"BRAID_VERBS_RNR_RETRY", 6, 0, 7},
    [SETTING_JOB] = {"BRAID_JOB"},
    [SETTING_TRACE] = {"BRAID_TRACE"},
    [SETTING_PULSE_DIR] = {"BRAID_PULSE_DIR"},
    [SETTING_STATE_DIR] = {"BRAID_STATE_DIR"},
    [SETTING_ROOT] = {"BRAID_ROOT"},
    [SETTING_PORTS] = {"BRAID_PORTS"},
    [SETTING_KEY_FILE] = {"BRAID_KEY_FILE"},
    [SETTING_COMM_ID] = {"NCCL_COMM_ID"},
    [SETTING_CONF_FILE] = {"NCCL_CONF_FILE"},
    [SETTING_DEBUG] = {"NCCL_DEBUG", .words = "NONE, VERSION, WARN, INFO, ABORT, TRACE"},
    [SETTING_DEBUG_FILE] = {"NCCL_DEBUG_FILE"},
    [SETTING_HOSTID] = {"NCCL_HOSTID"},
    [SETTING_NET] = {"NCCL_NET"},
    [SETTING_NET_PLUGIN] = {"NCCL_NET_PLUGIN"},
    [SETTING_P2P_DISABLE] = {"NCCL_P2P_DISABLE", 0, 0, 1},
    [SETTING_SHM_DISABLE] = {"NCCL_SHM_DISABLE", 0, 0, 1},
    [SETTING_SOCKET_IFNAME] = {"NCCL_SOCKET_IFNAME"},
    [SETTING_SOCKET_FAMILY] = {"NCCL_SOCKET_FAMILY", .words = "AF_INET, AF_INET6"},
    [SETTING_SOCKET_RETRY_CNT] = {"NCCL_SOCKET_RETRY_CNT", 34, 0, 10000},
    [SETTING_SOCKET_RETRY_SLEEP_MSEC] = {"NCCL_SOCKET_RETRY_SLEEP_MSEC", 100, 0, 10000},
    [SETTING_IB_DISABLE] = {"NCCL_IB_DISABLE", 0, 0, 1},
    [SETTING_IB_HCA] = {"NCCL_IB_HCA"},
    [SETTING_IB_GID_INDEX] = {"NCCL_IB_GID_INDEX", -1, -1, 255},
    [SETTING_IB_ADDR_FAMILY] = {"NCCL_IB_ADDR_FAMILY", .words = "AF_INET, AF_INET6"},
    [SETTING_IB_ADDR_RANGE] = {"NCCL_IB_ADDR_RANGE"},
    [SETTING_IB_TC] = {"NCCL_IB_TC", 0, 0, 255},
    [SETTING_IB_SL] = {"NCCL_IB_SL", 0, 0, 15},
    /* The least that a ConnectX takes. */
    [SETTING_IB_TIMEOUT] = {"NCCL_IB_TIMEOUT", 16, 0, 31},
    /* Not 7, which Soft-RoCE takes to mean for ever. */
    [SETTING_IB_RETRY_CNT] = {"NCCL_IB_RETRY_CNT", 6, 0, 7},
};

const char *setting_name(enum setting setting) {
    return settings[setting].name;
}

bool setting_is_numeric(enum setting setting) {
    return settings[setting].least < settings[setting].most;
}

bool setting_is_ours(enum setting setting) {
    return strncmp(settings[setting].name, "BRAID_", strlen("BRAID_")) == 0;
}

/* NCCL reads `true` as 0, so its own switches take no words: a recipe would change its meaning. */
static bool is_switch(enum setting setting) {
    return setting_is_ours(setting) && settings[setting].least == 0 && settings[setting].most == 1;
}

static bool is_among(const char *words, const char *text) {
    for (size_t length; *words; words += length + strspn(words + length, ", ")) {
        length = strcspn(words, ",");
        if (strlen(text) == length && strncasecmp(words, text, length) == 0)
            return true;
    }
    return false;
}

static bool parse_number(enum setting setting, const char *text, int64_t *value) {
    *value = is_among("true, yes, on", text);
    if (is_switch(setting) && (*value || is_among("false, no, off", text)))
        return true;
    bool hexadecimal = !setting_is_ours(setting) && strncasecmp(text, "0x", 2) == 0;
    char *end;
    errno = 0;
    *value = strtoll(text, &end, hexadecimal ? 16 : 10);
    return !errno && !*end && *value >= settings[setting].least && *value <= settings[setting].most;
}

static bool is_understood(enum setting setting, const char *text) {
    int64_t value;
    if (setting_is_numeric(setting))
        return parse_number(setting, text, &value);
    return !settings[setting].words || is_among(settings[setting].words, text);
}

static const char *given_text(enum setting setting) {
    const char *value = getenv(settings[setting].name);
    if (!value)
        value = conf_entry_of(setting)->value;
    return value && *value ? value : NULL;
}

bool setting_is_given(enum setting setting) {
    return given_text(setting);
}

void setting_describe(enum setting setting, char *text, size_t size) {
    const char *value = given_text(setting);
    const struct conf_entry *entry = conf_entry_of(setting);
    base_format(text, size, "%s=%.200s", settings[setting].name, value ? value : "");
    if (value && value == entry->value)
        base_append(text, size, " (%s:%u)", entry->path, entry->line);
}

static void describe_fault(enum setting setting, char text[BASE_MESSAGE_MAX]) {
    setting_describe(setting, text, BASE_MESSAGE_MAX);
    if (is_switch(setting))
        base_append(text, BASE_MESSAGE_MAX, " is none of 1, true, yes, on, 0, false, no, off");
    else if (setting_is_numeric(setting))
        base_append(text, BASE_MESSAGE_MAX, " is not a whole number from %" PRId64 " to %" PRId64,
                    settings[setting].least, settings[setting].most);
    else
        base_append(text, BASE_MESSAGE_MAX, " is none of %s", settings[setting].words);
}

const char *setting_text(enum setting setting) {
    static atomic_bool warned[SETTING_COUNT];
    const char *value = given_text(setting);
    if (!value || is_understood(setting, value))
        return value;
    if (atomic_exchange(&warned[setting], true))
        return NULL;
    char fault[BASE_MESSAGE_MAX];
    describe_fault(setting, fault);
    if (setting_is_numeric(setting))
        base_warn("%s; using %" PRId64, fault, settings[setting].usual);
    else
        base_warn("%s; ignoring it", fault);
    return NULL;
}

bool setting_is(enum setting setting, const char *word) {
    const char *value = setting_text(setting);
    return value && strcasecmp(value, word) == 0;
}

int64_t setting_number(enum setting setting) {
    const char *text = setting_text(setting);
    int64_t value;
    return text && setting_is_numeric(setting) && parse_number(setting, text, &value)
               ? value
               : settings[setting].usual;
}

result setting_check(enum setting setting) {
    const char *value = given_text(setting);
    if (!value || is_understood(setting, value))
        return OK;
    char fault[BASE_MESSAGE_MAX];
    describe_fault(setting, fault);
    return FAIL(ERR_USAGE, "%s", fault);
}

/* Other programs may have names that begin as ours do, so only a near miss is remarked on. */
static void warn_of_misspelt_variables(void) {
    for (char **variable = environ; variable && *variable; variable++) {
        char name[BASE_TEXT_MAX];
        base_format(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        enum setting meant = setting_nearest(name);
        /* Kubernetes gives every pod BRAID_PORT=tcp://... if a service is called braid. */
        if (meant != SETTING_COUNT && !getenv(setting_name(meant)) && !strstr(*variable, "=tcp://"))
            base_warn("%s is in the environment, and is not a setting; did you mean %s?", name,
                      setting_name(meant));
    }
}

result settings_check(void) {
    static atomic_flag looked = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&looked))
        warn_of_misspelt_variables();
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        if (setting_is_ours(setting))
            TRY(setting_check(setting));
    return OK;
}
