/* The table of settings, as NCCL's parameters. */
#include "nccl/entry.h"

#include <inttypes.h>
#include <stdio.h>

/* A handle is the address of a setting's entry here. */
static const uint8_t handles[SETTING_COUNT];

enum { NUMBER_TEXT_MAX = 24 };

static result find(const char *function, const char *key, enum setting *setting) {
    TRY(entry_check_pointer(function, "key", key));
    for (*setting = 0; *setting < SETTING_COUNT; ++*setting)
        if (strcmp(key, setting_name(*setting)) == 0)
            return OK;
    return FAIL(ERR_ARGUMENT, "%s: Braid has no setting called %.100s", function, key);
}

static result open_handle(const char *function, ncclParamHandle_t handle, const void *out,
                          enum setting *setting) {
    uintptr_t index = (uintptr_t)handle - (uintptr_t)handles;
    if (index >= SETTING_COUNT)
        return FAIL(ERR_ARGUMENT, "%s: the handle did not come from ncclParamBind", function);
    *setting = (enum setting)index;
    return entry_check_pointer(function, "out", out);
}

static const char *text_of(enum setting setting, char storage[NUMBER_TEXT_MAX]) {
    if (!setting_is_numeric(setting))
        return setting_text(setting) ? setting_text(setting) : "";
    base_format(storage, NUMBER_TEXT_MAX, "%" PRId64, setting_number(setting));
    return storage;
}

TWIN(ncclParamBind);
ncclResult_t pncclParamBind(ncclParamHandle_t *out, const char *key) {
    enum setting setting;
    result outcome = entry_check_pointer("ncclParamBind", "out", (void *)out);
    if (outcome == OK)
        outcome = find("ncclParamBind", key, &setting);
    if (outcome == OK)
        *out = (ncclParamHandle_t)&handles[setting];
    return (ncclResult_t)outcome;
}

static result get_number(const char *function, ncclParamHandle_t handle, void *out, size_t size,
                         int64_t least, int64_t most) {
    enum setting setting;
    TRY(open_handle(function, handle, out, &setting));
    if (!setting_is_numeric(setting))
        return FAIL(ERR_ARGUMENT, "%s: %s is text", function, setting_name(setting));
    int64_t value = setting_number(setting);
    if (value < least || value > most)
        return FAIL(ERR_ARGUMENT, "%s: %s is %" PRId64 ", which does not fit", function,
                    setting_name(setting), value);
    memcpy(out, &value, size);
    return OK;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` is a type */
#define GET_NUMBER(name, type, least, most)                                                        \
    TWIN(name);                                                                                    \
    ncclResult_t p##name(ncclParamHandle_t h, type *out) {                                         \
        return (ncclResult_t)get_number(#name, h, out, sizeof *out, least, most);                  \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

GET_NUMBER(ncclParamGetI8, int8_t, INT8_MIN, INT8_MAX)
GET_NUMBER(ncclParamGetI16, int16_t, INT16_MIN, INT16_MAX)
GET_NUMBER(ncclParamGetI32, int32_t, INT32_MIN, INT32_MAX)
GET_NUMBER(ncclParamGetI64, int64_t, INT64_MIN, INT64_MAX)
GET_NUMBER(ncclParamGetU8, uint8_t, 0, UINT8_MAX)
GET_NUMBER(ncclParamGetU16, uint16_t, 0, UINT16_MAX)
GET_NUMBER(ncclParamGetU32, uint32_t, 0, UINT32_MAX)
GET_NUMBER(ncclParamGetU64, uint64_t, 0, INT64_MAX)

TWIN(ncclParamGetStr);
ncclResult_t pncclParamGetStr(ncclParamHandle_t h, const char **out) {
    static _Thread_local char storage[NUMBER_TEXT_MAX];
    enum setting setting;
    result outcome = open_handle("ncclParamGetStr", h, (const void *)out, &setting);
    if (outcome == OK)
        *out = text_of(setting, storage);
    return (ncclResult_t)outcome;
}

static result get_raw(ncclParamHandle_t handle, void *out, int room, int *length) {
    enum setting setting;
    TRY(open_handle("ncclParamGet", handle, out, &setting));
    TRY(entry_check_pointer("ncclParamGet", "len", length));
    bool numeric = setting_is_numeric(setting);
    int64_t number = numeric ? setting_number(setting) : 0;
    char storage[NUMBER_TEXT_MAX];
    const char *text = text_of(setting, storage);
    *length = (int)(numeric ? sizeof number : strlen(text) + 1);
    if (*length > room)
        return FAIL(ERR_ARGUMENT, "ncclParamGet: %s takes %d bytes, and maxLen is %d",
                    setting_name(setting), *length, room);
    memcpy(out, numeric ? (const void *)&number : text, (size_t)*length);
    return OK;
}

TWIN(ncclParamGet);
ncclResult_t pncclParamGet(ncclParamHandle_t h, void *out, int maxLen, int *len) {
    return (ncclResult_t)get_raw(h, out, maxLen, len);
}

static result get_by_key(const char *key, const char **value, int *length) {
    static const char function[] = "ncclParamGetParameter";
    static _Thread_local char storage[NUMBER_TEXT_MAX];
    enum setting setting;
    TRY(entry_check_pointer(function, "value", (const void *)value));
    TRY(entry_check_pointer(function, "valueLen", length));
    TRY(find(function, key, &setting));
    *value = text_of(setting, storage);
    *length = (int)strlen(*value);
    return OK;
}

TWIN(ncclParamGetParameter);
ncclResult_t pncclParamGetParameter(const char *key, const char **value, int *valueLen) {
    return (ncclResult_t)get_by_key(key, value, valueLen);
}

static result list_keys(const char ***table, int *length) {
    static _Thread_local const char *keys[SETTING_COUNT];
    TRY(entry_check_pointer("ncclParamGetAllParameterKeys", "table", (const void *)table));
    TRY(entry_check_pointer("ncclParamGetAllParameterKeys", "tableLen", length));
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        keys[setting] = setting_name(setting);
    *table = keys;
    *length = SETTING_COUNT;
    return OK;
}

TWIN(ncclParamGetAllParameterKeys);
ncclResult_t pncclParamGetAllParameterKeys(const char ***table, int *tableLen) {
    return (ncclResult_t)list_keys(table, tableLen);
}

TWIN(ncclParamDumpAll);
void pncclParamDumpAll(void) {
    char storage[NUMBER_TEXT_MAX];
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        (void)printf("%s=%s\n", setting_name(setting), text_of(setting, storage));
    (void)fflush(stdout);
}
