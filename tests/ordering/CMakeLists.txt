# The model takes the sanitizer's place, and has nothing to gain from another processor.
if(BRAID_SANITIZE OR CMAKE_CROSSCOMPILING)
    return()
endif()
enable_language(CXX)

set(protocol health.c ctrl_msg.c loss.c pair.c session.c stream.c stripe.c)
list(TRANSFORM protocol PREPEND ${PROJECT_SOURCE_DIR}/src/link/protocol/)
add_library(braid_modelled OBJECT tcp_pool.c shm.c slots.c ${protocol}
    ${PROJECT_SOURCE_DIR}/src/link/sleep.c)
target_link_libraries(braid_modelled PUBLIC braid_core)
target_compile_options(braid_modelled PRIVATE -fsanitize=thread -O1 -U_FORTIFY_SOURCE)
target_compile_definitions(braid_modelled PRIVATE memcpy=__tsan_memcpy)

add_library(braid_relacy OBJECT relacy.cc)
# The project's warnings are C's.
set_target_properties(braid_relacy PROPERTIES CXX_STANDARD 14 COMPILE_OPTIONS
    "SHELL:-include \"${PROJECT_SOURCE_DIR}/src/base/libc.h\";-Wall;-O1;-U_FORTIFY_SOURCE")

add_executable(ordering_model main.c)
target_link_libraries(ordering_model PRIVATE braid_modelled braid_relacy)
set_target_properties(ordering_model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME ordering_model COMMAND ordering_model)
set_tests_properties(ordering_model PROPERTIES TIMEOUT 600)
