/* The processes that use the store. Each starts at a random time, and makes random choices. */
#ifndef TESTS_SIMULATION_ACTORS_H
#define TESTS_SIMULATION_ACTORS_H

#include "tests/simulation/request.h"

/* Starts a process whose clock may be off, and whose catalog may work. */
struct process *actor_start(const char *role, void *(*act)(void *), void *arg);

/* Waits for about as long as that many calls to the store take. */
void actor_idle(uint64_t calls);

/* A training job or an importer, of one or more ranks. Jobs of one run overlap, so the later one
 * preempts the earlier. Half are restarts of the run's script, and have its policy. */
void job_start(int run, struct keeping script_rules);

void *act_as_reader(void *arg);
void *act_as_editor(void *arg); /* tags, scores, removes, prunes and changes policies */
void *act_as_collector(void *arg);
void *act_as_vandal(void *arg); /* deletes packs, rots them, and puts some back */

/* Brings the log near the end of its first folder, or its first snapshot, and dies. */
void *act_as_founder(void *arg);

/* Cleans up, alone in the store, and checks all that is left. */
void *act_as_auditor(void *arg);

#endif
