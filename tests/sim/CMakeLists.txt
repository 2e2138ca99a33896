include(${PROJECT_SOURCE_DIR}/cmake/mutate.cmake)

add_library(braid_sim OBJECT check.c dial.c fault.c job.c loss.c main.c ring.c transport.c trial.c world.c)
target_link_libraries(braid_sim PUBLIC braid_core)

function(add_simulator name)
    add_executable(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE braid_sim)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

if(BRAID_SANITIZE OR CMAKE_CROSSCOMPILING)
    set(seeds 500)
else()
    set(seeds 10000)
endif()
add_simulator(link_sim)
add_test(NAME link_sim COMMAND link_sim ${seeds})
set_tests_properties(link_sim PROPERTIES TIMEOUT 600)
add_test(NAME link_sim_drops_a_stale_relay COMMAND link_sim 1 57025)
add_test(NAME link_sim_admits_no_ghost COMMAND link_sim 1 124003)
add_test(NAME link_sim_refuses_an_ended_session_by_relay COMMAND link_sim 1 324177)
add_test(NAME link_sim_makes_no_relay_that_is_fenced_already COMMAND link_sim 1 386738)
foreach(seed 595515 928533)
    add_test(NAME link_sim_outlasts_a_gap_in_the_map_${seed} COMMAND link_sim 1 ${seed})
endforeach()
foreach(seed 256928 519723 753091)
    add_test(NAME link_sim_spares_slow_relays_heartbeats_${seed} COMMAND link_sim 1 ${seed})
endforeach()

if(BRAID_SANITIZE OR CMAKE_CROSSCOMPILING)
    return()
endif()

# Links the simulator with a copy of one file in which `right` has become `wrong`, and expects a
# seed to fail with `symptom`, and to fail alike when it is replayed.
function(plant name file right wrong symptom)
    braid_mutate(src/link/protocol/${file} "${right}" "${wrong}" ${name}.c)
    add_simulator(link_sim_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
    set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${name}.c PROPERTIES COMPILE_OPTIONS -w)
    add_test(NAME link_sim_catches_${name} COMMAND
        ${CMAKE_CURRENT_SOURCE_DIR}/expect-failure $<TARGET_FILE:link_sim_${name}> 200000 ${symptom})
    set_tests_properties(link_sim_catches_${name} PROPERTIES TIMEOUT 600)
endfunction()

set(stray_write "written while its reader had it|written after it was quiet")
plant(a_fence_at_one_end_only session.c
    "    if (path)\n        transport_break(" "    if (false)\n        transport_break(" "${stray_write}|not due")
plant(a_ring_reused_too_soon pair.c
    "path->acknowledged < pair->left_at" "false" "${stray_write}|not due")
plant(a_resend_of_what_had_arrived stream.c
    "== path && !arrived" "== path" "${stray_write}|not due")
plant(a_resend_that_misses_the_last_slot stream.c
    "out->received); sequence < out->sent;" "out->received); sequence + 1 < out->sent;" "not finish")
plant(a_credit_lost_with_its_path stream.c
    "in->credit_due = session->credits_due = true;" "" "not finish")
plant(a_timeout_that_runs_while_nobody_waits liveness.c
    "if (only_holds_rings(session))" "if (true)" "which lives")
plant(a_refusal_that_is_always_believed liveness.c
    "return contact->session.commands_acknowledged < mark;" "return true;" "which lives")
plant(a_stopped_relay_taken_for_a_dead_host liveness.c
    "is_behind_a_suspect(contact);" "false;" "which lives")
plant(a_lossy_half_that_is_never_tried_again loss.c
    "        retry_lossy_halves(session);" "        ;" "still taken for lossy")
plant(a_loss_that_one_end_keeps_to_itself loss.c "    tell_figures(session);" "" "disagree")
plant(a_command_that_leaves_its_pair_asleep pair.c
    "    link_pair_wake(pair);\n    switch" "    switch" "not finish")
plant(a_relayed_heartbeat_that_wakes_its_relays relay.c
    "relay->base.hushed ? IS_HUSHED : 0" "0" "no rest")
plant(a_relayed_slot_that_wakes_nobody transit.c "if (!frame->is_hushed)" "if (false)" "hushed a slot")
plant(a_late_credit_that_wakes_nobody ctrl_msg.c
    " || are_for_a_communicator(credits, count)" "" "was hushed")
plant(a_close_that_nobody_answers pair.c "if (pair->claimed)" "if (true)" "not finish")
