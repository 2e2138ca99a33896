#include "cluster/health.h"

#define SETUP(...) SCHEMA_FIELD(setup, __VA_ARGS__)

const struct schema setup_schema = SCHEMA_STRUCT(
    setup, SETUP(root, &flag_schema), SETUP(manager, &text_schema), SETUP(firewall, &text_schema),
    SETUP(profiles, SCHEMA_ARRAY(&net_profile_schema)),
    SETUP(plan, SCHEMA_POINTER(&net_plan_schema), SCHEMA_OPTIONAL),
    SETUP(profile_trouble, &text_schema, SCHEMA_OPTIONAL),
    SETUP(journal_trouble, &text_schema, SCHEMA_OPTIONAL), SETUP(pending, &flag_schema),
    SETUP(edited, &texts_schema), SETUP(jobs, &texts_schema),
    SETUP(xids, SCHEMA_POINTER(SCHEMA_ARRAY(&number_schema)), SCHEMA_OPTIONAL));

static const struct schema pin_schema =
    SCHEMA_STRUCT(health_pin, SCHEMA_FIELD(health_pin, value, &text_schema),
                  SCHEMA_FIELD(health_pin, where, &text_schema));

static const struct schema image_schema =
    SCHEMA_STRUCT(health_image, SCHEMA_FIELD(health_image, layers, &text_schema),
                  SCHEMA_FIELD(health_image, cuda, &flag_schema));

#define GPU(member)                                                                                \
    SCHEMA_FIELD(health_gpu, member, SCHEMA_POINTER(&number_schema), SCHEMA_OPTIONAL)

static const struct schema gpu_schema = SCHEMA_STRUCT(
    health_gpu, GPU(clock), GPU(max_clock), GPU(celsius), GPU(replays), GPU(busy), GPU(throttling));

#define HEALTH(...) SCHEMA_FIELD(health, __VA_ARGS__)
/* The report has these under their names in /proc/meminfo. */
#define MEMINFO(member, name)                                                                      \
    { .key = (name), .offset = offsetof(struct health, member), .schema = &number_schema }

const struct schema health_schema = SCHEMA_STRUCT(
    health, MEMINFO(memory_total, "MemTotal"), MEMINFO(memory_available, "MemAvailable"),
    MEMINFO(cma_total, "CmaTotal"), MEMINFO(cma_free, "CmaFree"), HEALTH(memlock, &number_schema),
    HEALTH(verbs_files, &flag_schema), HEALTH(verbs_library, &flag_schema),
    HEALTH(removes_ipc, &flag_schema), HEALTH(installed, &text_schema),
    HEALTH(pins, SCHEMA_MAP(health_pin, 0, &pin_schema)),
    HEALTH(images, SCHEMA_MAP(health_image, 0, &image_schema)),
    HEALTH(gpus, SCHEMA_ARRAY(&gpu_schema)), HEALTH(nvml_error, &number_schema),
    HEALTH(failures, &pairs_schema));

static const struct schema counter_schema =
    SCHEMA_STRUCT(loss_counter, SCHEMA_FIELD(loss_counter, device, &text_schema),
                  SCHEMA_FIELD(loss_counter, name, &text_schema),
                  SCHEMA_FIELD(loss_counter, value, &number_schema));

const struct schema loss_counters_schema = SCHEMA_STRUCT(
    loss_counters, SCHEMA_FIELD(loss_counters, counters, SCHEMA_ARRAY(&counter_schema)));

const struct schema nccl_location_schema =
    SCHEMA_STRUCT(nccl_location, SCHEMA_FIELD(nccl_location, path, &text_schema, SCHEMA_DEFAULTED));
