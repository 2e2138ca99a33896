# The lab's stand-in for libibverbs, which the command carries inside itself. It is loaded into any
# program, so it cannot depend on a sanitizer's runtime.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(connectx SHARED ${sources})
set_target_properties(connectx PROPERTIES
    OUTPUT_NAME ibverbs SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_options(connectx PRIVATE -fno-sanitize=all -g1)
# nodelete: its threads outlive a dlclose.
target_link_options(connectx PRIVATE -fno-sanitize=all -pthread
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
    LINKER:-z,nodelete LINKER:-z,now LINKER:-Bsymbolic LINKER:--no-undefined)
