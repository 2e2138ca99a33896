set(cli ${PROJECT_SOURCE_DIR}/cli)
add_library(top_stragglers STATIC ${cli}/cmd/top/stragglers.c ${cli}/util/array.c
    ${cli}/util/output.c ${cli}/util/schema.c ${cli}/util/text.c)
target_include_directories(top_stragglers PUBLIC ${cli})
target_link_libraries(top_stragglers PUBLIC braid_core ${JANSSON_ARCHIVE})
# clang-tidy 14 misjudges va_list in a file that it reads twice. The command's flags serve for these.
set_target_properties(top_stragglers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
braid_test(telemetry_stragglers stragglers.c LIBRARIES top_stragglers)
