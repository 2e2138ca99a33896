set(cli ${PROJECT_SOURCE_DIR}/cli)
braid_test(telemetry_stragglers stragglers.c ${cli}/cmd/top/stragglers.c ${cli}/util/array.c
    ${cli}/util/output.c ${cli}/util/schema.c ${cli}/util/text.c LIBRARIES ${JANSSON_ARCHIVE})
target_include_directories(telemetry_stragglers PRIVATE ${cli})
