# map, up, down and doctor, run as a user runs them, on lab clusters.
if(BRAID_SANITIZE OR CMAKE_CROSSCOMPILING)
    return()
endif()
find_program(BRAID_PYTHON python3 REQUIRED)

add_library(setup_nvml MODULE nvml.c)
set_target_properties(setup_nvml PROPERTIES
    OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(label_native braid setup_nvml)

foreach(name hosts up undoing owners files formats doctor silence cabling deep ssh)
    add_test(NAME setup_${name} COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}.py)
    set_tests_properties(setup_${name} PROPERTIES
        LABELS native TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR}")
endforeach()
# On two cores its soaks starve other tests' ranks for over 10 s, and those ranks then warn of it.
set_tests_properties(setup_deep PROPERTIES RUN_SERIAL ON)
