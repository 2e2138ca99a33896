# libFuzzer is clang's. Other builds compile the targets too, so that they keep up with the product.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(braid_fuzz OBJECT ${sources})
target_link_libraries(braid_fuzz PUBLIC braid_core)

if("$CACHE{BRAID_SANITIZE}" MATCHES fuzzer)
    # The arithmetic runs only on blocks of a fixed size, and instrumenting it takes longer than all the rest.
    foreach(isa sse2 avx2 avx512 neon)
        if(TARGET braid_loops_${isa})
            target_compile_options(braid_loops_${isa} PRIVATE -O0 -fno-sanitize=all)
        endif()
    endforeach()
    add_executable(fuzz_all)
    target_link_libraries(fuzz_all PRIVATE braid_fuzz)
    target_link_options(fuzz_all PRIVATE -fsanitize=fuzzer)
    set_target_properties(fuzz_all PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
elseif(BRAID_SANITIZE OR CMAKE_CROSSCOMPILING)
    set_target_properties(braid_fuzz PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
