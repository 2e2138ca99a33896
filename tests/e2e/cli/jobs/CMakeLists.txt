# Daily work, done as a user does it. Most files run themselves inside a lab.
# A library that was built with a sanitizer cannot be preloaded into Python.
if(BRAID_SANITIZE)
    return()
endif()
find_program(BRAID_PYTHON python3 REQUIRED)

foreach(name nvml other_nccl profiler)
    add_library(daily_${name} MODULE ${name}.c)
    set_target_properties(daily_${name} PROPERTIES
        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${name})
    add_dependencies(label_native daily_${name})
endforeach()
set_target_properties(daily_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1)
set_target_properties(daily_other_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2.19.3)
if(BRAID_HAS_CUDA)
    target_include_directories(daily_profiler SYSTEM PRIVATE ${BRAID_CUDA_INCLUDE})
endif()

foreach(name cables cp cp_keeps help journey launchers make man manual names packages run services top)
    add_test(NAME daily_${name} COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}.py -v)
    set_tests_properties(daily_${name} PROPERTIES
        LABELS native TIMEOUT 900 SKIP_RETURN_CODE 77
        ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};HAS_CUDA=${BRAID_HAS_CUDA}")
endforeach()

add_library(daily_slow_clock MODULE slow_clock.c)
set_target_properties(daily_slow_clock PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(label_native daily_slow_clock)
