# For bench/cabling_verbs.
add_library(cabling_counts MODULE
    ${PROJECT_SOURCE_DIR}/bench/cabling_counts.c ${PROJECT_SOURCE_DIR}/bench/verbs_tap.c)
target_link_libraries(cabling_counts PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(cabling_counts PROPERTIES
    C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_library(rig_doze MODULE doze.c)
target_include_directories(rig_doze PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
set_target_properties(rig_doze PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(label_verbs rig_doze)
