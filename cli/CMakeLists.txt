# The command. Its libraries are linked statically, so that one file can be copied to every node.
find_library(JANSSON_ARCHIVE libjansson.a REQUIRED)
find_library(YAML_ARCHIVE libyaml.a REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c cmd/*/*.c)
add_executable(braid ${sources})
target_include_directories(braid PRIVATE .)
target_link_libraries(braid PRIVATE braid_check braid_core ${JANSSON_ARCHIVE} ${YAML_ARCHIVE} m)
set_target_properties(braid PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# It opens the library at run time.
add_dependencies(braid nccl)

if(BRAID_HAS_CUDA)
    set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/product.fatbin)
    compile_kernels(${CMAKE_CURRENT_SOURCE_DIR}/cmd/doctor/product.cu ${fatbin})
    target_sources(braid PRIVATE ${fatbin})
    set_source_files_properties(cmd/doctor/gpu_rank.c PROPERTIES
        COMPILE_DEFINITIONS PRODUCT_FATBIN="${fatbin}" OBJECT_DEPENDS ${fatbin})
endif()

set(control_script ${CMAKE_CURRENT_SOURCE_DIR}/agent/control.sh)
set_source_files_properties(agent/control.c PROPERTIES
    COMPILE_DEFINITIONS CONTROL_SCRIPT="${control_script}" OBJECT_DEPENDS ${control_script})

set(guard ${CMAKE_CURRENT_SOURCE_DIR}/cmd/serve/braid_guard.py)
set_source_files_properties(cmd/serve/job.c PROPERTIES
    COMPILE_DEFINITIONS SERVE_GUARD="${guard}" OBJECT_DEPENDS ${guard})

add_subdirectory(cmd/lab/connectx)
set(verbs_library ${CMAKE_CURRENT_BINARY_DIR}/cmd/lab/connectx/libibverbs.so.1)
set_source_files_properties(cmd/lab/rdma_library.c PROPERTIES
    COMPILE_DEFINITIONS LAB_VERBS_LIBRARY="${verbs_library}" OBJECT_DEPENDS ${verbs_library})
add_dependencies(braid connectx)
