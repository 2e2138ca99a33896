add_library(braid_cable STATIC cable.c)
target_link_libraries(braid_cable PUBLIC braid_job)

braid_test(wire_conformance conformance.c LIBRARIES braid_cable LABELS verbs)
braid_test(wire_processes processes.c LIBRARIES braid_cable LABELS verbs)
braid_test(wire_verbs verbs.c LIBRARIES braid_cable LABELS verbs)
braid_test(wire_framing framing.c LIBRARIES braid_cable)
braid_test(wire_crew crew.c LABELS threads)
