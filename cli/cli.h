/* What the subcommands share. To add one, write its function and give it a row below. */
#pragma once

#include <errno.h>
#include <jansson.h>
#include <signal.h>
#include <stdio.h>

#include "base/base.h"

/* So "%jd" prints an int64_t, and "%ju" a uint64_t. */
_Static_assert(_Generic((int64_t)0, intmax_t : true, default : false), "int64_t is intmax_t");

enum { CLI_OK = 0, CLI_FAULT = 1, CLI_USAGE = 2 };

/* The name, the function, and the line in the help, which those for other commands lack. */
#define CLI_COMMANDS(X)                                                                            \
    X("map", cli_map, "Find which port is cabled to which, and draw the cluster")                  \
    X("up", cli_up, "Give the fabric addresses that fit its cables, and prove them")               \
    X("down", cli_down, "Put back what `braid up` found")                                          \
    X("doctor", cli_doctor, "Find a cluster's faults, and say how to mend them")                   \
    X("doctor-rank", cli_doctor_rank, NULL)                                                        \
    X("bench", cli_bench, "Time and check a collective operation")                                 \
    X("cp", cli_cp, "Send a folder or a container image to every node at once")                    \
    X("cp-rank", cli_cp_rank, NULL)                                                                \
    X("env", cli_env, "Print the settings that put Braid in NCCL's place")                         \
    X("logs", cli_logs, "Print the output of a detached job or a service")                         \
    X("run", cli_run, "Start a program on every node")                                             \
    X("run-rank", cli_run_rank, NULL)                                                              \
    X("serve", cli_serve, "Serve a model from every node, at an endpoint that stays up")           \
    X("run-keeper", cli_run_keeper, NULL)                                                          \
    X("status", cli_status, "List the cluster's jobs and services")                                \
    X("stop", cli_stop, "End a job or a service")                                                  \
    X("top", cli_top, "Watch the running jobs, the halves and the GPUs")                           \
    X("lab", cli_lab, "Run a command on an emulated cluster")                                      \
    X("node", cli_node, NULL)                                                                      \
    X("plan", cli_plan, "Show the schedule and predicted time for a topology and size")

/* Each takes its own arguments, with "braid NAME" as the first, and returns the exit status. */
#define CLI_COMMAND(name, run, summary) int run(int argc, char **argv);
CLI_COMMANDS(CLI_COMMAND)

/* Prints one line on stderr, after the subcommand's name, in a single write. */
void cli_say(const char *format, ...) PRINTF_LIKE(1, 2);
/* Says why, and gives the status to return. */
#define CLI_FAIL(status, ...) (cli_say(__VA_ARGS__), (status))
/* Zeroed memory. The command ends if there is none. */
void *cli_allocate(size_t count, size_t size);

/* These take the whole text or nothing: no sign, no spaces, and no overflow. */

bool cli_parse_number(const char *text, uint64_t *number);
/* Bytes, such as 512, 8K, 1MiB or 2G. The units are powers of 1024. */
bool cli_parse_size(const char *text, uint64_t *bytes);
/* Bits a second, such as 400M, 400Mbit or 10G. The units are powers of 1000. */
bool cli_parse_rate(const char *text, uint64_t *bits);

/* The name that is nearest to what was typed, or NULL if none is near. Names may be NULL. */
const char *cli_suggest(const char *typed, const char *const *names, size_t count);

/* A JSON string of any bytes. Where they are not UTF-8, those above 127 become '?'. */
json_t *cli_json_text(const char *text);
/* Prints a value and a newline, whole even among threads, and releases it. `flags` are jansson's.
 */
bool cli_json_line(FILE *file, json_t *value, size_t flags);
/* Returns the exit status after printing `what`: a full disk is a fault. */
int cli_flush(FILE *file, const char *what);
/* Prints a report and releases it. Returns the exit status likewise. */
int cli_json_print(FILE *file, json_t *report);

/* fork, with pipes for the child's stdin, stdout and stderr; the parent's ends of the last two do
 * not block. The child has a session of its own, and no signal blocked. */
pid_t cli_fork_with_pipes(int *in, int *out, int *err);
/* Handles the signals that ask for an end, unless they are ignored. `flags` are sigaction's. */
void cli_signals_catch(void (*handler)(int number), int flags);
/* From now on, SIGCHLD and the signals that ask for an end only make a descriptor readable. Returns
 * it, or ends the command. */
int cli_signals_take(void);
/* Empties it. Returns a signal that asks for an end, or 0 if none has come. */
int cli_signals_read(int signals);
/* In a child: undoes cli_signals_take. */
void cli_signals_restore(void);
/* How a child ended, from its wait status: "exited with status 3", "was killed by SIGSEGV". */
const char *cli_ending_text(int status);
/* Ends this process by a signal that it had put off, so that its shell sees the interruption. */
_Noreturn void cli_end_by_signal(int number);
