# `braid serve`, on a lab. tests/nodes/serve.py has Docker, systemd and the faults.
if(BRAID_SANITIZE)
    return()
endif()
find_program(BRAID_PYTHON python3 REQUIRED)

foreach(name plans models)
    add_test(NAME serve_${name} COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}.py -v)
    set_tests_properties(serve_${name} PROPERTIES
        LABELS native TIMEOUT 900 SKIP_RETURN_CODE 77 ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR}")
endforeach()
