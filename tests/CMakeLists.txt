# Each folder lists its own tests. Those under unit/ are named as the folders of src/.

find_library(CMOCKA_LIBRARY cmocka REQUIRED)

# A GPU machine may have no cmocka, and programs that are copied there find it beside them.
get_filename_component(cmocka_file ${CMOCKA_LIBRARY} REALPATH)
configure_file(${cmocka_file} libcmocka.so.0 COPYONLY)
set(CMAKE_BUILD_RPATH $ORIGIN)

add_library(braid_omit OBJECT omit.c)
target_include_directories(braid_omit PRIVATE .)

# `label_NAME` builds what the tests with that label need.
foreach(label gpu native threads verbs)
    add_custom_target(label_${label})
endforeach()

# braid_test(NAME SOURCES... [LIBRARIES ...] [LABELS ...]) builds build/tests/NAME, a cmocka program.
# Labels choose where it also runs: `threads` under TSan, `verbs` in the Soft-RoCE guest, and `gpu`
# from `make test-gpu`. `native` keeps it from qemu-user.
function(braid_test name)
    cmake_parse_arguments(PARSE_ARGV 1 test "" "" "LIBRARIES;LABELS")
    add_executable(${name} ${test_UNPARSED_ARGUMENTS})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(${name} PRIVATE
        braid_omit ${test_LIBRARIES} braid_core ${CMOCKA_LIBRARY} m)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS "${test_LABELS}" TIMEOUT 600)
    foreach(label ${test_LABELS})
        if(NOT TARGET label_${label})
            message(FATAL_ERROR "${name} has the label '${label}', which no stage knows")
        endif()
        add_dependencies(label_${label} ${name})
    endforeach()
endfunction()

file(GLOB lists CONFIGURE_DEPENDS
    */CMakeLists.txt unit/*/CMakeLists.txt e2e/*/CMakeLists.txt e2e/cli/*/CMakeLists.txt)
foreach(list ${lists})
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
endforeach()

# For scripts/test-gpu. CTest's own files hold this folder's path, and so cannot be copied.
get_target_property(gpu_programs label_gpu MANUALLY_ADDED_DEPENDENCIES)
list(JOIN gpu_programs "\n" gpu_lines)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/gpu-programs "${gpu_lines}\n")
